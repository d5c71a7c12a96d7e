//! Reading and writing an adopted table. Putting values is in `put`.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_stream::stream;
use derive_where::derive_where;
use futures::future::BoxFuture;
use futures::{Stream, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::search::{Search, StoredRow};
use super::serializable;
use super::stand_ins::of_locked;
use crate::capture::ChangeLog;
use crate::codec::format::Format;
use crate::codec::{Stored, row};
use crate::engine::{
    Column, Dialect, Fields, Loads, Paging, Put, Query, Row, SqlTx, Statements, TableInfo, code_of, is_bad_data,
};
use crate::model::Kind;
use crate::schema::{Fit, Plan, Sought, rows};
use crate::store::{Backend, Expect, KeyRead, KeyTest};
use crate::table::open_store::StoredRows;
use crate::table::transaction::Enlistment;
use crate::{CacheLoader, Error, Key, Loaded, Result, SavepointStep, Staged, Versioned, task};

#[derive(Debug, thiserror::Error)]
#[error("the table's row-level security hides rows from this connection's role")]
struct RowsHidden;

fn is_hidden(error: &Error) -> bool {
    error.downcast_ref::<RowsHidden>().is_some()
}

/// A hidden row must not read as absent.
pub(crate) fn ensure_not_hidden(row: &Row) -> Result<()> {
    if row.starts_with_null() { Err(Error::caused_by(Kind::Invalid, RowsHidden)) } else { Ok(()) }
}

pub(crate) fn none_hidden(rows: Vec<Row>) -> Result<Vec<Row>> {
    rows.iter().try_for_each(ensure_not_hidden).map(|()| rows)
}

/// Whether a look-up failed only because its columns' types refuse the value, which no row can then have.
async fn is_refused_value<DB: Dialect>(
    via: &dyn Statements,
    error: &Error,
    columns: &[&Column],
    value: &Fields,
) -> bool {
    let Some(convert) = DB::convert(columns, value).filter(|_| is_bad_data(error)) else { return false };
    via.all(convert).await.is_err_and(|error| is_bad_data(&error))
}

/// The rows that SQL finds `by` these columns. They have no versions, so it reads none of our tables.
pub(crate) async fn select_group<DB: Dialect>(
    via: &dyn Statements,
    (table, columns): (&TableInfo<DB::Extra>, &[&Column]),
    (by, spellings): (&[&Column], &[Fields]),
) -> Result<Vec<Row>> {
    let Some(value) = spellings.first() else { return Ok(Vec::new()) };
    match via.all(DB::select_group(table, columns, by, spellings)).await {
        Err(error) if is_refused_value::<DB>(via, &error, by, value).await => Ok(Vec::new()),
        rows => none_hidden(rows?),
    }
}

fn sought<K: Key + Serialize, DB: Dialect>(
    plan: &Plan<DB::Extra>,
    key: &K,
    parse: fn(&str, &str) -> Result<K>,
) -> Result<Sought> {
    Sought::of::<K, DB>(&Vec::from_iter(&plan.table.key), key, |json| parse(json, row::NAME))
}

#[derive_where(Clone)]
pub(crate) struct AdoptedTable<K, V, DB: Dialect> {
    pub log: Arc<ChangeLog<DB>>,
    pub loads: Arc<Loads<DB>>,
    pub fit: Arc<Fit<DB>>,
    pub format: Arc<Format<K, V>>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> AdoptedTable<K, V, DB> {
    pub async fn plan_to_write(&self) -> Result<Arc<Plan<DB::Extra>>> {
        self.fit.plan_to_write().await
    }

    pub fn sought(&self, plan: &Plan<DB::Extra>, key: &K) -> Result<Sought> {
        sought::<K, DB>(plan, key, self.format.parse_key)
    }

    pub fn search<'k>(&self, plan: &Plan<DB::Extra>, keys: impl IntoIterator<Item = &'k K>) -> Result<Search<'k, K>> {
        keys.into_iter().map(|key| Ok((key, self.sought(plan, key)?))).collect::<Result<_>>().map(Search::new)
    }

    /// Runs a read. If that fails, the table may have changed: its new plan then gives the answer, or names the change.
    pub async fn with_plan<T, F: Future<Output = Result<T>>>(
        &self,
        read: impl Fn(Arc<Plan<DB::Extra>>) -> F,
    ) -> Result<T> {
        match read(self.fit.plan_to_load().await?).await {
            Err(error) if is_hidden(&error) || code_of(&error).is_some() && !error.is_retryable() => {
                read(self.fit.look().await?).await
            }
            done => done,
        }
    }

    /// A key that its columns' types refuse is absent, and must not fail the others.
    async fn select(via: &dyn Statements, plan: &Plan<DB::Extra>, keys: &[Fields]) -> Result<Vec<Row>> {
        let key_columns: Vec<&Column> = plan.table.key.iter().collect();
        let (mut rows, mut batches) = (Vec::new(), vec![keys]);
        while let Some(keys) = batches.pop() {
            for query in DB::select(&plan.table, &plan.columns(), keys) {
                match (via.all(query).await, keys) {
                    (Ok(found), _) => rows.extend(found),
                    (Err(error), [_, _, ..]) if is_bad_data(&error) => {
                        batches.extend(keys.chunks(keys.len().div_ceil(2)))
                    }
                    (Err(error), [key]) if is_refused_value::<DB>(via, &error, &key_columns, key).await => {}
                    (Err(error), _) => return Err(error),
                }
            }
        }
        none_hidden(rows)
    }

    async fn page(self, after: Option<String>) -> Result<Vec<Row>> {
        let (loads, after) = (&self.loads, after.as_deref());
        let page = |plan: Arc<Plan<DB::Extra>>| async move {
            let after = after.map(|key| plan.table.key_fields(key)).transpose()?;
            none_hidden(loads.all(DB::page(&plan.table, &plan.columns(), after.as_ref())).await?)
        };
        self.with_plan(page).await
    }

    pub async fn value_of(&self, row: &StoredRow<K>) -> Result<Versioned<V>> {
        Ok(Versioned::new(self.format.value(&row.key_json, Stored::new(row::NAME, &row.json)).await?, row.version))
    }

    async fn read_row(&self, row: Row) -> Result<(K, Versioned<V>)> {
        let row = StoredRow::read(row, &self.format)?;
        let entry = self.value_of(&row).await?;
        Ok((row.key, entry))
    }

    /// What a load of `asked` gives, which found this row.
    async fn loaded(&self, asked: &K, row: &StoredRow<K>) -> Loaded<V> {
        let kind = if row.key == *asked { Loaded::Present } else { Loaded::Respelled };
        self.value_of(row).await.map_or_else(Loaded::Failed, kind)
    }

    /// Locks the keys, and gives the row of each that has one.
    async fn locked_rows(&self, tx: &mut SqlTx<'_, DB>, keys: &[K]) -> Result<HashMap<K, StoredRow<K>>> {
        let plan = self.plan_to_write().await?;
        let mut search = self.search(&plan, keys)?;
        while let Some(fields) = search.next_batch() {
            // Apart, since a statement that waited for a lock would join the new row to its old version.
            let attempt =
                |_| vec![DB::lock_rows(&plan.table, &fields), DB::select_locked(&plan.table, &plan.columns(), &fields)];
            let none_was_inserted = |_, answers: &[Vec<Row>]| answers[1].len() <= answers[0].len();
            let rows = self.in_key_order(tx, fields.len(), attempt, none_was_inserted).await?;
            let rows = self.with_versions(tx, &plan, &fields, none_hidden(rows)?).await?;
            let log = &self.log;
            let connection = Enlistment::statement(log, tx).await?;
            let rows = of_locked(&log.inspector, connection, &plan.table, rows).await?;
            search.take(StoredRow::by_key(rows, &self.format)?);
        }
        Ok(search.found)
    }

    pub async fn run_in(&self, tx: &mut SqlTx<'_, DB>, queries: Vec<Query>) -> Result<Vec<Row>> {
        tx.may_fire_triggers = true;
        let connection = Enlistment::statement(&self.log, tx).await?;
        let mut rows = Vec::new();
        for query in queries {
            rows.extend(query.all::<DB>(connection).await?);
        }
        Ok(rows)
    }

    /// Adds their versions to locked rows that came without.
    async fn with_versions(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        keys: &[Fields],
        rows: Vec<Row>,
    ) -> Result<Vec<Row>> {
        let Some(found) = serializable::keys_without_versions(&rows)? else { return Ok(rows) };
        let (log, select) = (&self.log, || DB::select(&plan.table, &plan.columns(), keys));
        let apart = match (DB::versions_apart(&plan.table, keys, found), select().pop()) {
            (Some(apart), _) => {
                serializable::with_versions(&log.runner, Enlistment::statement(log, tx).await?, apart, rows).await?
            }
            (None, Some(select)) => serializable::read_again(&log.runner, select, rows).await?,
            (None, None) => None,
        };
        match apart {
            Some(rows) => Ok(rows),
            None => none_hidden(self.run_in(tx, select()).await?),
        }
    }

    pub async fn ensure_session_fits(
        &self,
        tx: &mut SqlTx<'_, DB>,
        plan: &Plan<DB::Extra>,
        rows: &[Fields],
    ) -> Result<()> {
        let Some(query) = DB::unfit_session(&plan.table, rows) else { return Ok(()) };
        let why = self.run_in(tx, vec![query]).await?.pop();
        tx.end_statement(Ok(()))?;
        why.map_or(Ok(()), |mut why| Err(Error::invalid(why.text()?)))
    }

    pub async fn insert(&self, tx: &mut SqlTx<'_, DB>, row: Fields) -> Result<Staged<K, V>> {
        let plan = self.plan_to_write().await?;
        let is_changed = |column: &&Column| DB::changed_number(column, row[&column.name].get()).is_some();
        if let Some(column) = plan.table.columns_of(&row).into_iter().find(is_changed) {
            return Err(rows::number_refused(column));
        }
        self.ensure_session_fits(tx, &plan, std::slice::from_ref(&row)).await?;
        let stored = self.run_in(tx, DB::put(&plan.table, &plan.columns(), &[row], Put::Insert)).await?.pop();
        let (key, entry) =
            self.read_row(stored.ok_or_else(|| Error::invalid("the database did not store the row"))?).await?;
        Ok(Staged::new(key, Some(entry.value), None))
    }

    /// Inserts a row, and takes it back unless `approve` passes it. The transaction then goes on.
    pub async fn insert_if(
        &self,
        tx: &mut SqlTx<'_, DB>,
        row: Fields,
        approve: impl FnOnce(&Staged<K, V>) -> Result<()>,
    ) -> Result<Staged<K, V>> {
        self.savepoint(tx, SavepointStep::Create).await?;
        let staged = self.insert(tx, row).await?;
        let verdict = approve(&staged);
        self.savepoint(tx, if verdict.is_ok() { SavepointStep::Release } else { SavepointStep::Rollback }).await?;
        tx.end_statement(Ok(()))?;
        verdict.map(|()| staged)
    }

    /// Runs `attempt` until it gives an answer. With several keys, each failed one is rolled back.
    ///
    /// Batches lock their rows in key order, so they cannot deadlock. But a row that is inserted
    /// while a batch waits was missed in that order, and the batch must let go of the later ones
    /// before it waits for it.
    pub async fn in_key_order(
        &self,
        tx: &mut SqlTx<'_, DB>,
        keys: usize,
        attempt: impl Fn(usize) -> Vec<Vec<Query>>,
        is_whole: impl Fn(usize, &[Vec<Row>]) -> bool,
    ) -> Result<Vec<Row>> {
        let can_deadlock = keys > 1 && DB::LOCKS_ROWS;
        for tries in 0.. {
            if can_deadlock {
                self.savepoint(tx, SavepointStep::Create).await?;
            }
            let mut answers = Vec::new();
            for queries in attempt(tries) {
                answers.push(self.run_in(tx, queries).await?);
            }
            let is_whole = !DB::LOCKS_ROWS || is_whole(tries, &answers);
            if can_deadlock {
                self.savepoint(tx, if is_whole { SavepointStep::Release } else { SavepointStep::Rollback }).await?;
            }
            if is_whole {
                return Ok(answers.pop().unwrap_or_default());
            }
        }
        unreachable!("the range has no end")
    }

    /// Depth 0 is free: the caller's savepoints count from 1.
    async fn savepoint(&self, tx: &mut SqlTx<'_, DB>, step: fn(usize) -> SavepointStep) -> Result<()> {
        DB::script(Enlistment::statement(&self.log, tx).await?, step(0).sql()).await
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> CacheLoader<K, V> for AdoptedTable<K, V, DB> {
    async fn load(&self, key: &K) -> Result<Loaded<V>> {
        Ok(self.load_all(std::slice::from_ref(key)).await?.remove(key).unwrap_or(Loaded::Absent))
    }

    async fn load_all(&self, keys: &[K]) -> Result<HashMap<K, Loaded<V>>> {
        self.with_plan(|plan| async move {
            // A key of the wrong shape fails alone.
            let (mut sought, mut found) = (Vec::new(), HashMap::with_capacity(keys.len()));
            for key in keys {
                match self.sought(&plan, key) {
                    Ok(spellings) => sought.push((key, spellings)),
                    Err(error) => drop(found.insert(key.clone(), Loaded::Failed(error))),
                }
            }
            let mut search = Search::new(sought);
            while let Some(fields) = search.next_batch() {
                search.take(StoredRow::by_key(Self::select(&*self.loads, &plan, &fields).await?, &self.format)?);
            }
            for (key, row) in search.found {
                let loaded = self.loaded(&key, &row).await;
                found.insert(key, loaded);
            }
            Ok(found)
        })
        .await
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        self.scan().map_ok(|(key, _)| key)
    }

    fn scan(&self) -> impl Stream<Item = Result<(K, Versioned<V>)>> + Send {
        stream! {
            let mut paging = Paging::new();
            let start = |paging: &mut Paging| paging.next_page().map(|after| task::spawn(self.clone().page(after)));
            let mut next = start(&mut paging);
            while let Some(page) = next {
                let rows = page?.await.map_err(Error::other)??;
                rows.iter().try_for_each(|row| paging.count(row))?;
                // The database reads the next page while this one is decoded.
                next = start(&mut paging);
                for row in rows {
                    yield self.read_row(row).await;
                }
            }
        }
    }

    fn exact_keys(&self) -> Option<KeyTest<K>> {
        // Weak, since the store's streams hold this, and must not keep a database running.
        let (fit, parse) = (Arc::downgrade(&self.fit), self.format.parse_key);
        Some(Arc::new(move |key| {
            let plan = fit.upgrade().and_then(|fit| fit.plan().ok());
            plan.is_some_and(|plan| sought::<K, DB>(&plan, key, parse).is_ok_and(|sought| sought.is_exact))
        }))
    }
}

impl<K: Key + Serialize, V: Serialize + DeserializeOwned + Send + Sync + 'static, DB: Dialect>
    Backend<K, V, DB::Connection> for AdoptedTable<K, V, DB>
{
    fn write<'a>(
        &'a self,
        tx: &'a mut SqlTx<'_, DB>,
        entries: Vec<(K, V)>,
        expect: Expect,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(self.put(tx, entries, expect))
    }

    fn delete<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(async move {
            let plan = self.plan_to_write().await?;
            let sought = keys.iter().map(|key| self.sought(&plan, key)).collect::<Result<Vec<_>>>()?;
            let (doomed, mut stored) = if sought.iter().any(Sought::may_be_respelled) {
                let stored = self.locked_rows(tx, &keys).await?;
                (stored.values().map(|row| plan.table.key_fields(&row.key_json)).collect::<Result<Vec<_>>>()?, stored)
            } else {
                (sought.into_iter().flat_map(|sought| sought.spellings).collect(), HashMap::new())
            };
            if !doomed.is_empty() {
                self.run_in(tx, DB::delete(&plan.table, &doomed)).await?;
            }
            let staged = keys.into_iter().map(|key| match stored.remove(&key) {
                Some(row) => Staged::new(key, None, None).stored_as(row.key),
                None => Staged::new(key, None, None),
            });
            Ok(staged.collect())
        })
    }

    fn lock<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<Loaded<V>>>> {
        Box::pin(async move {
            let (rows, mut found) = (self.locked_rows(tx, keys).await?, Vec::with_capacity(keys.len()));
            for key in keys {
                found.push(if let Some(row) = rows.get(key) { self.loaded(key, row).await } else { Loaded::Absent });
            }
            Ok(found)
        })
    }

    fn stored_keys<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<K>>> {
        Box::pin(async move {
            let mut rows = self.locked_rows(tx, &keys).await?;
            Ok(keys.into_iter().map(|key| rows.remove(&key).map_or(key, |row| row.key)).collect())
        })
    }

    /// Never waited for: an adopted table always has a feed.
    fn wait_until_settled<'a>(&'a self, _: &'a [K]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> StoredRows<K, V, DB> for AdoptedTable<K, V, DB> {
    fn log(&self) -> &Arc<ChangeLog<DB>> {
        &self.log
    }

    fn is_adopted(&self) -> bool {
        true
    }

    fn ensure_fits(&self) -> Result<()> {
        self.fit.plan().map(drop)
    }

    fn may_refuse(&self, key: &K) -> bool {
        let may_refuse = |plan: Arc<Plan<DB::Extra>>| {
            self.sought(&plan, key).is_ok_and(|sought| !sought.spellings.iter().all(|key| plan.table.surely_takes(key)))
        };
        DB::ERROR_ABORTS && self.fit.plan().is_ok_and(may_refuse)
    }

    fn get_in<'a>(&'a self, via: &'a dyn Statements, key: &'a K) -> BoxFuture<'a, Result<KeyRead<V>>> {
        Box::pin(async move {
            // From memory, since a new look would wait for a second connection.
            let plan = self.fit.plan()?;
            let (Sought { spellings, is_exact }, by) = (self.sought(&plan, key)?, Vec::from_iter(&plan.table.key));
            let rows = select_group::<DB>(via, (&plan.table, &plan.columns()), (&by, &spellings)).await?;
            let Some(row) = rows.into_iter().next() else { return Ok(KeyRead { value: None, is_exact }) };
            let (stored, entry) = self.read_row(row).await?;
            Ok(KeyRead { value: Some(entry.value), is_exact: stored == *key })
        })
    }

    fn get_many_in<'a>(&'a self, via: &'a dyn Statements, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<KeyRead<V>>>> {
        Box::pin(async move {
            let plan = self.fit.plan()?;
            let mut search = self.search(&plan, HashSet::<&K>::from_iter(keys))?;
            while let Some(fields) = search.next_batch() {
                search.take(StoredRow::by_key(Self::select(via, &plan, &fields).await?, &self.format)?);
            }
            let mut found = Vec::with_capacity(keys.len());
            for key in keys {
                found.push(match search.found.get(key) {
                    Some(row) => KeyRead { value: Some(self.value_of(row).await?.value), is_exact: row.key == *key },
                    None => KeyRead { value: None, is_exact: self.sought(&plan, key)?.is_exact },
                });
            }
            Ok(found)
        })
    }
}
