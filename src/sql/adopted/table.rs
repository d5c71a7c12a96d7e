//! Reading and writing an adopted table.

use std::collections::HashMap;
use std::sync::Arc;

use async_stream::stream;
use futures::future::BoxFuture;
use futures::{Stream, TryStreamExt};
use serde::Serialize;

use super::{Fields, Put, TableInfo, join};
use crate::codec::format::Format;
use crate::codec::{Json, Stored, row};
use crate::error::Kind;
use crate::sql::enlistment::Enlistment;
use crate::sql::managed::PAGE;
use crate::sql::pool::Loads;
use crate::sql::query::{Query, Row};
use crate::sql::{Database, Dialect, SqlTx};
use crate::store::{Backend, Expect};
use crate::{CacheLoader, Error, Key, Loaded, Result, SavepointStep, Staged, Version, Versioned};

pub(super) struct Table<K, V, DB: Dialect> {
    pub database: Database<DB>,
    pub loads: Arc<Loads<DB>>,
    pub info: Arc<TableInfo<DB::Extra>>,
    pub format: Arc<Format<K, V>>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> Table<K, V, DB> {
    fn keys_fields(&self, keys: &[K]) -> Result<Vec<Fields>> {
        keys.iter().map(|key| self.info.key_fields(&Json::to_text(key)?)).collect()
    }

    async fn read_row(&self, mut row: Row) -> Result<(K, Loaded<V>)> {
        let (key, json, version) = (row.text()?, row.bytes()?.unwrap_or_default(), Version::new(row.int()?));
        let value = self.format.value(&key, Stored::new(row::NAME, &json)).await;
        Ok((
            self.format.key(&key, row::NAME)?,
            value.map_or_else(Loaded::Failed, |value| Loaded::Present(Versioned::new(value, version))),
        ))
    }

    /// By each row's own key. A row that SQL finds under another spelling, say without regard to
    /// case, is left out: its deltas would never reach the entry cached for that spelling.
    async fn read_rows(&self, rows: Vec<Row>) -> Result<HashMap<K, Loaded<V>>> {
        let mut found = HashMap::with_capacity(rows.len());
        for row in rows {
            let (key, loaded) = self.read_row(row).await?;
            found.insert(key, loaded);
        }
        Ok(found)
    }

    async fn run_in(&self, tx: &mut SqlTx<'_, DB>, queries: Vec<Query>) -> Result<Vec<Row>> {
        tx.may_fire_triggers = true;
        let connection = Enlistment::statement(self.database.shared(), tx).await?;
        let mut rows = Vec::new();
        for query in queries {
            rows.extend(query.all::<DB>(connection).await?);
        }
        Ok(rows)
    }

    pub async fn insert(&self, tx: &mut SqlTx<'_, DB>, row: Fields) -> Result<Staged<K, V>> {
        let stored = self.run_in(tx, DB::put(&self.info, &[row], Put::Insert)).await?.pop();
        let (key, loaded) =
            self.read_row(stored.ok_or_else(|| Error::invalid("the database did not store the row"))?).await?;
        Ok(Staged { key, value: loaded.into_entry()?.map(|entry| entry.value), version: None })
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
    async fn in_key_order(
        &self,
        tx: &mut SqlTx<'_, DB>,
        keys: usize,
        attempt: impl Fn(usize) -> Vec<Vec<Query>>,
        is_whole: impl Fn(usize, &[Vec<Row>]) -> bool,
    ) -> Result<Vec<Row>> {
        let can_deadlock = keys > 1 && !DB::SINGLE_WRITER;
        for tries in 0.. {
            if can_deadlock {
                self.savepoint(tx, SavepointStep::Create).await?;
            }
            let mut answers = Vec::new();
            for queries in attempt(tries) {
                answers.push(self.run_in(tx, queries).await?);
            }
            let is_whole = DB::SINGLE_WRITER || is_whole(tries, &answers);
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
        DB::script(Enlistment::statement(self.database.shared(), tx).await?, step(0).sql()).await
    }

    fn row_fields(&self, key: &K, value: &V) -> Result<Fields>
    where
        V: Serialize,
    {
        let key = Json::to_text(key)?;
        let mut fields = self.info.value_fields(value).map_err(|error| error.at_key(&key))?;
        for (column, part) in self.info.key_fields(&key)? {
            if fields.get(&column).is_some_and(|field| field.get() != part.get() && field.get() != "null") {
                return Err(Error::invalid(format!("the value's {column:?} differs from the key")).at_key(&key));
            }
            fields.insert(column, part);
        }
        Ok(fields)
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> CacheLoader<K, V> for Table<K, V, DB> {
    async fn load(&self, key: &K) -> Result<Loaded<V>> {
        Ok(self.load_all(std::slice::from_ref(key)).await?.remove(key).unwrap_or(Loaded::Absent))
    }

    async fn load_all(&self, keys: &[K]) -> Result<HashMap<K, Loaded<V>>> {
        let mut rows = Vec::new();
        for query in DB::select(&self.info, &self.keys_fields(keys)?) {
            rows.extend(self.loads.all(query).await?);
        }
        self.read_rows(rows).await
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        self.scan().map_ok(|(key, _)| key)
    }

    fn scan(&self) -> impl Stream<Item = Result<(K, Versioned<V>)>> + Send {
        stream! {
            let mut after: Option<String> = None;
            loop {
                let bound = after.as_ref().map(|key| self.info.key_fields(key)).transpose()?;
                let rows = self.loads.all(DB::page(&self.info, bound.as_ref())).await?;
                let last = rows.get(PAGE - 1).map(|last| last.clone().text()).transpose()?;
                if last.is_some() && last == after {
                    Err(Error::invalid("a key column holds blobs, and is not declared BLOB"))?;
                }
                after = last;
                for row in rows {
                    let entry = self.read_row(row).await.and_then(|(key, loaded)| Ok(Some(key).zip(loaded.into_entry()?)));
                    if let Some(entry) = entry.transpose() {
                        yield entry;
                    }
                }
                if after.is_none() {
                    return;
                }
            }
        }
    }
}

impl<K: Key + Serialize, V: Serialize + Send + Sync + 'static, DB: Dialect> Backend<K, V, DB::Connection>
    for Table<K, V, DB>
{
    fn write<'a>(
        &'a self,
        tx: &'a mut SqlTx<'_, DB>,
        entries: Vec<(K, V)>,
        expect: Expect,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(async move {
            let mut rows =
                entries.iter().map(|(key, value)| self.row_fields(key, value)).collect::<Result<Vec<_>>>()?;
            // By key too, so that batches insert new rows in one order.
            let key_of = |row: &Fields| join(&self.info.key, ",", |column| row[&column.name].to_string());
            rows.sort_by_cached_key(key_of);
            rows.sort_by(|a, b| a.keys().cmp(b.keys()));
            // A short answer can also be a trigger's doing, so the last try takes what it gets.
            let how = |tries| match expect {
                Expect::Absent => Put::IfAbsent,
                Expect::Anything if rows.len() > 1 && tries < 3 => Put::UpsertUnlessRaced,
                Expect::Anything => Put::Upsert,
            };
            let attempt = |tries| {
                let alike = rows.chunk_by(|a, b| a.keys().eq(b.keys()));
                vec![alike.flat_map(|rows| DB::put(&self.info, rows, how(tries))).collect()]
            };
            let is_whole =
                |tries, stored: &[Vec<Row>]| how(tries) != Put::UpsertUnlessRaced || stored[0].len() == rows.len();
            let stored = self.in_key_order(tx, rows.len(), attempt, is_whole).await?;
            if stored.is_empty() && expect == Expect::Absent {
                tx.end_statement(Ok(()))?;
                return Err(Error::new(Kind::Conflict, "expected no value, found a row"));
            }
            let mut stored = self.read_rows(stored).await?;
            let staged = entries.into_iter().map(|(key, _)| {
                let Some(entry) = stored.remove(&key).map(Loaded::into_entry).transpose()?.flatten() else {
                    return Err(Error::invalid("the database stored the row under another key, or not at all")
                        .at_key(&Json::to_text(&key)?));
                };
                Ok(Staged { key, value: Some(entry.value), version: None })
            });
            staged.collect()
        })
    }

    fn delete<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(async move {
            self.run_in(tx, DB::delete(&self.info, &self.keys_fields(&keys)?)).await?;
            Ok(keys.into_iter().map(|key| Staged { key, value: None, version: None }).collect())
        })
    }

    fn lock<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<Loaded<V>>>> {
        Box::pin(async move {
            let fields = self.keys_fields(keys)?;
            // Apart, since a statement that waited for a lock would join the new row to its old version.
            let attempt = |_| vec![DB::lock_rows(&self.info, &fields), DB::select(&self.info, &fields)];
            let none_was_inserted = |_, answers: &[Vec<Row>]| answers[1].len() <= answers[0].len();
            let rows = self.in_key_order(tx, keys.len(), attempt, none_was_inserted).await?;
            let mut found = self.read_rows(rows).await?;
            Ok(keys.iter().map(|key| found.remove(key).unwrap_or(Loaded::Absent)).collect())
        })
    }

    /// Never waited for: an adopted table always has a feed.
    fn wait_until_settled<'a>(&'a self, _: &'a [K]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

impl<K, V, DB: Dialect> Clone for Table<K, V, DB> {
    fn clone(&self) -> Self {
        Self {
            database: self.database.clone(),
            loads: Arc::clone(&self.loads),
            info: Arc::clone(&self.info),
            format: Arc::clone(&self.format),
        }
    }
}
