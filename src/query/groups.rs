//! Reads an adopted table's rows by other columns than its key.

use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use foldhash::HashMap;
use foldhash::quality::RandomState;
use futures::FutureExt;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

use super::Group;
use super::group::{GroupRow, KeyPart};
use crate::capture::{Request, install};
use crate::codec::columns::RawRow;
use crate::codec::{Json, Stored, row};
use crate::engine::{Column, Dialect, Fields, Row, RowSecurity, Statements, TableInfo, code_of, join};
use crate::model::Kind;
use crate::schema::{Fit, Needs, Plan, Selection, Sought, keys};
use crate::table::{AdoptedStore, none_hidden, select_group};
use crate::{Error, Health, Key, Result, WhenStale};

pub(crate) type ByValue<I, K, V> = Vec<(I, Group<K, V>)>;

/// Gives a row's value for an index, or `None` if a part is NULL.
pub(crate) type ValueReader<I> = Box<dyn Fn(&[u8]) -> Result<Option<I>> + Send + Sync>;

/// One table's groups by some columns, whatever its database.
pub(crate) trait Groups<I, K, V>: Send + Sync {
    fn load<'a>(&'a self, value: &'a I) -> BoxFuture<'a, Result<Group<K, V>>>;

    fn load_in<'a>(&'a self, snapshot: &'a dyn Statements, value: &'a I) -> BoxFuture<'a, Result<Group<K, V>>>;

    /// Loads those of the groups that are exact, in one statement, from the pool or else in a snapshot.
    fn load_many<'a>(
        &'a self,
        snapshot: Option<&'a dyn Statements>,
        values: &'a [I],
    ) -> BoxFuture<'a, Result<ByValue<I, K, V>>>;

    fn columns(&self) -> &[String];

    fn value_reader(&self) -> ValueReader<I>;

    /// Reads a row that may have other columns too, as it would have been loaded.
    ///
    /// Fails if a load of the value that it reads as might not find it.
    fn row(&self, key: &str, json: &[u8]) -> Result<Arc<GroupRow<K, V>>>;

    /// Why groups cannot be cached for now: the table does not fit, or is not captured.
    fn bypass(&self) -> Option<(Health, Error)>;
}

/// A row's value for these columns, or `None` if one is NULL.
fn value_in<'r, I: DeserializeOwned>(row: &RawRow<'r>, columns: &'r [String]) -> Result<Option<I>> {
    row.value_of(columns)?.map(|json| row::decode(json.as_bytes())).transpose()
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
    ) -> Result<Arc<dyn Groups<I, K, V>>> {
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
        Ok(Arc::new(ByColumns { store: self, names, fit, value: PhantomData }))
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
    /// Takes the JSON of just the plan's columns.
    fn decode(&self, plan: &Plan<DB::Extra>, key: &str, json: &[u8]) -> Result<Arc<GroupRow<K, V>>> {
        static DIGESTS: LazyLock<RandomState> = LazyLock::new(RandomState::default);
        let format = &self.store.table.format;
        let value = format.value(key, Stored::new(row::NAME, json)).now_or_never();
        let value = Arc::new(value.unwrap_or_else(|| Err(Error::invalid("a row's codec must not wait")))?);
        let (digest, order) = (DIGESTS.hash_one(json), order_of::<DB>(&plan.table.key, key));
        Ok(Arc::new(GroupRow { stored_key: key.into(), key: format.key(key, row::NAME)?, value, digest, order }))
    }

    /// Takes a row that may have other columns too.
    fn decode_wider(&self, plan: &Plan<DB::Extra>, key: &str, row: &RawRow<'_>) -> Result<Arc<GroupRow<K, V>>> {
        self.decode(plan, key, &row.only(plan.columns.iter().map(|column| &*column.name))?)
    }

    fn sought(&self, plan: &Plan<DB::Extra>, value: &I) -> Result<Sought> {
        Sought::of::<I, DB>(&columns_named(&plan.table.columns, &self.names)?, value, |json| {
            row::decode(json.as_bytes())
        })
    }

    /// A type may read more than SQL finds by it, as an enum does an alias, or an integer its digits in quotes.
    fn is_found_by_its_value(&self, plan: &Plan<DB::Extra>, row: &RawRow<'_>) -> Result<bool> {
        let Some(stored) = row.value_of(&self.names)? else { return Ok(false) };
        let value: I = row::decode(stored.as_bytes())?;
        if Json::to_text(&value)? == stored {
            return Ok(true);
        }
        let by = columns_named(&plan.table.columns, &self.names)?;
        let stored = keys::fields_of(&by, &stored)?;
        let finds = |spelling: &Fields, column: &Column| {
            DB::only_match(column, spelling[&column.name].get()).is_some_and(|only| only == stored[&column.name].get())
        };
        Ok(self.sought(plan, &value)?.spellings.iter().any(|spelling| by.iter().all(|column| finds(spelling, column))))
    }

    async fn read(&self, via: &dyn Statements, plan: &Plan<DB::Extra>, value: &I) -> Result<Group<K, V>> {
        self.fit.plan()?;
        let (by, Sought { spellings, is_exact }) =
            (columns_named(&plan.table.columns, &self.names)?, self.sought(plan, value)?);
        let rows = select_group::<DB>(via, (&plan.table, &plan.columns()), (&by, &spellings)).await?;
        let decode = |mut row: Row| self.decode(plan, &row.text()?, &row.bytes()?.unwrap_or_default());
        Ok(Group::new(rows.into_iter().map(decode).collect::<Result<_>>()?, is_exact))
    }

    async fn read_many(&self, via: &dyn Statements, plan: &Plan<DB::Extra>, values: &[I]) -> Result<ByValue<I, K, V>> {
        self.fit.plan()?;
        let (mut groups, mut spellings) = (HashMap::default(), Vec::new());
        for value in values {
            let sought = self.sought(plan, value)?;
            if sought.is_exact && groups.insert(value, Vec::new()).is_none() {
                spellings.extend(sought.spellings);
            }
        }
        if !spellings.is_empty() {
            let columns = plan.table.key_and(|name| {
                self.names.iter().chain(plan.columns.iter().map(|column| &column.name)).any(|known| known == name)
            });
            let select =
                DB::select_group(&plan.table, &columns, &columns_named(&plan.table.columns, &self.names)?, &spellings);
            // With several columns, it also finds mixtures of the values' parts.
            for mut row in none_hidden(via.all(select).await?)? {
                let (key, json) = (row.text()?, row.bytes()?.unwrap_or_default());
                let row = RawRow::parse(&json)?;
                if let Some(rows) = value_in::<I>(&row, &self.names)?.and_then(|value| groups.get_mut(&value)) {
                    rows.push(self.decode_wider(plan, &key, &row)?);
                }
            }
        }
        Ok(groups.into_iter().map(|(value, rows)| (value.clone(), Group::new(rows, true))).collect())
    }
}

fn order_of<DB: Dialect>(key: &[Column], json: &str) -> Option<Box<[KeyPart]>> {
    let parts = match serde_json::from_str(json).ok()? {
        Value::Array(parts) if key.len() > 1 => parts,
        only => vec![only],
    };
    let part = |(column, part): (&Column, Value)| match part {
        Value::String(text) if DB::sorts_by_bytes(column) => match text.strip_prefix("\\x").map(hex::decode) {
            // In a column that is not meant for bytes, this may be either.
            Some(Ok(bytes)) => column.binary.then_some(KeyPart::Bytes(bytes)),
            _ => Some(KeyPart::Text(text)),
        },
        other => other.as_i64().map(KeyPart::Integer),
    };
    key.iter().zip(parts).map(part).collect()
}

impl<I: Key + Serialize + DeserializeOwned, K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> Groups<I, K, V>
    for ByColumns<I, K, V, DB>
{
    fn load<'a>(&'a self, value: &'a I) -> BoxFuture<'a, Result<Group<K, V>>> {
        let table = &self.store.table;
        Box::pin(table.with_plan(move |plan| async move {
            self.fit.plan_to_load().await?;
            self.read(&*table.loads, &plan, value).await
        }))
    }

    fn load_in<'a>(&'a self, snapshot: &'a dyn Statements, value: &'a I) -> BoxFuture<'a, Result<Group<K, V>>> {
        Box::pin(async move { self.read(snapshot, &*self.store.table.fit.plan()?, value).await })
    }

    fn load_many<'a>(
        &'a self,
        snapshot: Option<&'a dyn Statements>,
        values: &'a [I],
    ) -> BoxFuture<'a, Result<ByValue<I, K, V>>> {
        let table = &self.store.table;
        match snapshot {
            Some(snapshot) => Box::pin(async move { self.read_many(snapshot, &*table.fit.plan()?, values).await }),
            None => {
                Box::pin(table.with_plan(move |plan| async move { self.read_many(&*table.loads, &plan, values).await }))
            }
        }
    }

    fn columns(&self) -> &[String] {
        &self.names
    }

    fn value_reader(&self) -> ValueReader<I> {
        let names = self.names.clone();
        Box::new(move |json| value_in(&RawRow::parse(json)?, &names))
    }

    fn row(&self, key: &str, json: &[u8]) -> Result<Arc<GroupRow<K, V>>> {
        let (plan, row) = (self.store.table.fit.plan()?, RawRow::parse(json)?);
        if !self.is_found_by_its_value(&plan, &row)? {
            return Err(Error::undecodable("the row spells the index's value in its own way"));
        }
        self.decode_wider(&plan, key, &row)
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        self.store.table.fit.bypass().or_else(|| self.fit.bypass())
    }
}
