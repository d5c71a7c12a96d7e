//! Reads an adopted table's rows by other columns than its key.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, Hash, Hasher};
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use foldhash::quality::RandomState;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::capture::{Request, install};
use crate::codec::{Stored, row};
use crate::engine::{Column, Dialect, RowSecurity, Statements, TableInfo, code_of, join};
use crate::model::Kind;
use crate::schema::{Fit, Needs, Plan, Selection, Sought, keys};
use crate::table::{AdoptedStore, select_group};
use crate::{Error, Health, Key, Result, WhenStale};

pub(crate) struct GroupRows<K, V> {
    pub rows: Vec<(K, Arc<V>)>,
    /// A hash of the rows as they are stored.
    pub digest: u64,
    /// The group has just the rows whose value is its own by Rust's `==`. Otherwise SQL's `=` may take
    /// in others, as it does in a case-blind column, and any change of the table may matter.
    pub is_exact: bool,
}

/// One table's groups by some columns, whatever its database.
pub(crate) trait Groups<I, K, V>: Send + Sync {
    fn load<'a>(&'a self, value: &'a I) -> BoxFuture<'a, Result<GroupRows<K, V>>>;

    fn load_in<'a>(&'a self, snapshot: &'a dyn Statements, value: &'a I) -> BoxFuture<'a, Result<GroupRows<K, V>>>;

    /// Why groups cannot be cached for now: the table does not fit, or is not captured.
    fn bypass(&self) -> Option<(Health, Error)>;
}

/// A row's value for these columns, or `None` if one is NULL.
pub(crate) fn value_in<I: DeserializeOwned>(row: &[u8], columns: &[String]) -> Result<Option<I>> {
    let row: BTreeMap<String, &RawValue> = serde_json::from_slice(row).map_err(Error::undecodable)?;
    let part =
        |name: &String| row.get(name).map(|part| part.get()).ok_or_else(|| Error::undecodable("a column is missing"));
    match &columns.iter().map(part).collect::<Result<Vec<_>>>()?[..] {
        parts if parts.contains(&"null") => Ok(None),
        [only] => row::decode(only.as_bytes()).map(Some),
        several => row::decode(format!("[{}]", several.join(",")).as_bytes()).map(Some),
    }
}

struct ByColumns<I, K, V, DB: Dialect> {
    store: AdoptedStore<K, V, DB>,
    names: Vec<String>,
    /// Follows those columns through DDL, and has them fetched where the log lacks them.
    fit: Arc<Fit<DB>>,
    value: PhantomData<fn(I)>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> AdoptedStore<K, V, DB> {
    pub(crate) async fn groups<I: Key + Serialize + DeserializeOwned>(
        self,
        names: Vec<String>,
        max_staleness: Duration,
    ) -> Result<Box<dyn Groups<I, K, V>>> {
        let log = &self.table.log;
        let table = Arc::clone(&self.table.fit.look().await?.table);
        let sees_every_row = self.table.fit.needs.sees_every_row || table.row_security != RowSecurity::Off;
        let needs = Needs::of::<Value, Value>(Selection::Named(names.clone()), sees_every_row)?;
        let by = columns_named(&table.columns, &names)?;
        keys::check_index_type::<I>(&by)?;
        ensure_comparable::<DB>(&*self.table.loads, &table, &by).await?;

        let request = Request { needs: needs.clone(), old_values: false, cap: None, replaces: false };
        if let Err(error) = install::install(&log.runner, &table, &request).await {
            tracing::warn!(store = table.store, kind = ?error.kind(), "an index's columns are not logged, and will be fetched");
        }
        let fit = Arc::new(Fit::new(
            &log.inspector,
            &table.store,
            needs,
            Arc::default(),
            max_staleness,
            WhenStale::ReadThrough,
            true,
        ));
        log.hub.add(&fit);
        fit.look().await?;
        Ok(Box::new(ByColumns { store: self, names, fit, value: PhantomData }))
    }
}

/// Some types have no `=`. Looking for NULL tries that, and finds no rows.
async fn ensure_comparable<DB: Dialect>(
    via: &dyn Statements,
    table: &TableInfo<DB::Extra>,
    by: &[&Column],
) -> Result<()> {
    if by.iter().all(|column| column.is_exact || !column.readable) {
        return Ok(());
    }
    let nulls = by.iter().map(|column| (column.name.clone(), RawValue::NULL.to_owned())).collect();
    match select_group::<DB>(via, (table, &table.key_and(|_| false)), (by, &[nulls])).await {
        Err(error) if code_of(&error).is_some() && !error.is_retryable() => {
            Err(error.with_kind(Kind::Invalid).context("SQL cannot look rows up by these columns"))
        }
        tried => tried.map(drop),
    }
}

fn columns_named<'t>(columns: &'t [Column], names: &[String]) -> Result<Vec<&'t Column>> {
    let find = |(place, name): (usize, &String)| match columns.iter().find(|column| column.name == *name) {
        _ if names[..place].contains(name) => Err(Error::invalid(format!("the column {name:?} is named twice"))),
        Some(column) => Ok(column),
        None => {
            let known = join(columns, ", ", |column| column.name.clone());
            Err(Error::invalid(format!("the table has no column {name:?}; it has {known}")))
        }
    };
    names.iter().enumerate().map(find).collect()
}

impl<I: Key + Serialize + DeserializeOwned, K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect>
    ByColumns<I, K, V, DB>
{
    async fn read(&self, via: &dyn Statements, plan: &Plan<DB::Extra>, value: &I) -> Result<GroupRows<K, V>> {
        static DIGESTS: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        self.fit.plan()?;
        let by = columns_named(&plan.table.columns, &self.names)?;
        let Sought { spellings, is_exact } = Sought::of::<I, DB>(&by, value, |json| row::decode(json.as_bytes()))?;
        let (format, mut rows, mut digest) = (&self.store.table.format, Vec::new(), DIGESTS.build_hasher());
        for mut row in select_group::<DB>(via, (&plan.table, &plan.columns()), (&by, &spellings)).await? {
            let (key, json) = (row.text()?, row.bytes()?.unwrap_or_default());
            json.hash(&mut digest);
            rows.push((
                format.key(&key, row::NAME)?,
                Arc::new(format.value(&key, Stored::new(row::NAME, &json)).await?),
            ));
        }
        Ok(GroupRows { rows, digest: digest.finish(), is_exact })
    }
}

impl<I: Key + Serialize + DeserializeOwned, K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> Groups<I, K, V>
    for ByColumns<I, K, V, DB>
{
    fn load<'a>(&'a self, value: &'a I) -> BoxFuture<'a, Result<GroupRows<K, V>>> {
        let table = &self.store.table;
        Box::pin(table.with_plan(move |plan| async move {
            self.fit.plan_to_load().await?;
            self.read(&*table.loads, &plan, value).await
        }))
    }

    fn load_in<'a>(&'a self, snapshot: &'a dyn Statements, value: &'a I) -> BoxFuture<'a, Result<GroupRows<K, V>>> {
        Box::pin(async move { self.read(snapshot, &*self.store.table.fit.plan()?, value).await })
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        self.store.table.fit.bypass().or_else(|| self.fit.bypass())
    }
}
