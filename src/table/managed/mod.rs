//! Stores that flowstore keeps in `flowstore_entries`.

mod drop_store;
mod schemas;
mod undone;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_stream::try_stream;
use derive_where::derive_where;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt, TryStreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::schemas::SchemaTable;
use self::undone::Undoable;
use super::open_store::StoredRows;
use super::transaction::{Enlistment, LoggedAs};
use super::{SqlStore, begin_to_write, open_store};
use crate::capture::ChangeLog;
use crate::codec::format::{Format, in_time};
use crate::codec::{Codec, Json, Opening, Stored};
use crate::engine::{
    Batch, Dialect, LARGEST_STATEMENT, Loads, PAGE, Paging, Query, Row, SqlTx, Statements, StoreKind, StoreRow,
    code_of, is_cancelled, validate_name, without_transaction,
};
use crate::listen::ToJson;
use crate::model::{Entry, Kind, ParticipantId};
use crate::store::{Backend, Expect, KeyRead};
use crate::{CacheLoader, Error, Key, Loaded, Result, Staged, StoreBuilder, Version, Versioned};
pub(crate) use drop_store::drop_managed_store;

const LONGEST_KEY: usize = 2 * 1024;
const LARGEST_VALUE: usize = 64 * 1024 * 1024;
/// Where a [`Database::store`](crate::Database::store) lives. `D` is its codec.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
pub struct Managed<DB: Dialect, D = Json> {
    log: Arc<ChangeLog<DB>>,
    codec: D,
}

impl<DB: Dialect> Managed<DB> {
    pub(crate) fn new(log: Arc<ChangeLog<DB>>) -> Self {
        Self { log, codec: Json }
    }
}

impl<K: Key, V: Send + Sync + 'static, DB: Dialect, D> StoreBuilder<K, V, DB::Connection, Managed<DB, D>> {
    /// Encodes values with this codec, in place of JSON.
    pub fn codec<E: Codec<V>>(self, codec: E) -> StoreBuilder<K, V, DB::Connection, Managed<DB, E>> {
        StoreBuilder { settings: self.settings, source: Managed { log: self.source.log, codec } }
    }

    /// Logs each change's old value, for [`change_set`](crate::sql::LoggedCommit::change_set). That costs
    /// a locking read for each write. It holds for good, in every process that opens the store later.
    pub fn record_old_values(mut self) -> Self
    where
        K: Serialize,
        V: Serialize,
    {
        self.settings.old_values = Some(ToJson::new());
        self
    }

    /// Opens the store, and creates it if it is new.
    ///
    /// # Errors
    /// The database's; a bad name or setting; the name is an adopted table's; the codec refuses,
    /// as Avro does a schema that is incompatible with the stored ones.
    pub async fn open(self) -> Result<SqlStore<K, V, DB>>
    where
        K: Serialize + DeserializeOwned,
        D: Codec<V>,
    {
        let Self { settings, source: Managed { log, codec } } = self;
        let name = Arc::clone(&settings.cache.name);
        validate_name(&name)?;
        settings.validate()?;
        log.runner.ensure_set_up()?;
        if codec.name().is_empty()
            || !codec.name().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+/".contains(&byte))
        {
            return Err(Error::invalid("a codec's name must be of ASCII letters, digits and `._-+/`").in_store(&name));
        }
        let opened = async {
            let with_old = register(&log, &name, settings.old_values.is_some()).await?;
            let schemas = SchemaTable { runner: Arc::clone(&log.runner), store: Arc::clone(&name) };
            let schemas = Some(Arc::new(schemas) as _);
            let mut opening = Opening { store: Arc::clone(&name), schemas, writes: true, migrated: Vec::new() };
            in_time(codec.open(&mut opening)).await??;

            let codec = Arc::new(codec);
            let format = Arc::new(Format::new(Arc::clone(&name), Arc::clone(&codec)));
            let loads = Loads::new(&log.runner, settings.cache.load_timeout);
            let table = ManagedTable { log: log.clone(), loads, format: Arc::clone(&format), codec, with_old };
            open_store::open(&log, settings, table, format).await
        };
        opened.await.map_err(|error| error.in_store(&name))
    }
}

/// Whether the store logs old values. Writes nothing if it need not, so that a reader's role will do.
async fn register<DB: Dialect>(log: &Arc<ChangeLog<DB>>, name: &str, old_values: bool) -> Result<bool> {
    let mut found = StoreRow::find(&log.runner, name).await?;
    if found.is_none_or(|found| found.kind == StoreKind::Managed && old_values && !found.old_values) {
        let upsert = Query::new(
            "INSERT INTO flowstore_stores AS st (name, kind, old_values) VALUES ($1, 'managed', $2) ON CONFLICT (name) \
             DO UPDATE SET kind = 'managed', old_values = st.old_values | excluded.old_values \
             WHERE st.kind IN ('managed', 'gone') RETURNING kind, old_values",
        );
        found = StoreRow::read(log.runner.run(upsert.bind(name).bind(i64::from(old_values))).await?.pop())?;
    }
    match found {
        Some(StoreRow { kind: StoreKind::Managed, old_values }) => Ok(old_values && log.runner.options.change_log),
        Some(StoreRow { kind: StoreKind::Tracked, .. }) => {
            Err(Error::invalid("it is a tracked table: open it with `adopt`"))
        }
        _ => Err(Error::invalid("it is an adopted table: open it with `adopt`")),
    }
}

#[derive_where(Clone)]
struct ManagedTable<K, V, DB: Dialect, D> {
    log: Arc<ChangeLog<DB>>,
    loads: Arc<Loads<DB>>,
    format: Arc<Format<K, V>>,
    codec: Arc<D>,
    with_old: bool,
}

/// A write on its way to the database.
struct Encoded<K, V> {
    text: String,
    bytes: Option<Vec<u8>>,
    staged: Staged<K, V>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect, D: Codec<V>> ManagedTable<K, V, DB, D> {
    /// The key's text, if it is one that can be stored.
    fn writable_key(&self, key: &K) -> Result<String> {
        let text = Json::to_text(key).map_err(|error| error.context("the key"))?;
        if text.len() > LONGEST_KEY {
            let why = format!("the key takes {} bytes as JSON, and the limit is {LONGEST_KEY}", text.len());
            return Err(Error::invalid(why).at_key(&text));
        }
        if self.format.key(&text, "").ok().as_ref() != Some(key) {
            return Err(Error::invalid("the key would not read back as itself").at_key(&text));
        }
        Ok(text)
    }

    async fn encode(&self, key: K, value: Option<V>) -> Result<Encoded<K, V>> {
        let text = self.writable_key(&key)?;
        let bytes = value.map(|value| self.codec.encode(&value)).transpose().map_err(|error| error.at_key(&text))?;
        let mut staged = Staged::new(key, None, None);
        if let Some(bytes) = &bytes {
            if bytes.len() > LARGEST_VALUE {
                let why = format!("the value takes {} bytes, and the limit is {LARGEST_VALUE}", bytes.len());
                return Err(Error::invalid(why).at_key(&text));
            }
            // Publishing what reads back makes this process agree with all the others.
            let read_back = self.format.value(&text, Stored::new(self.codec.name(), bytes)).await;
            let refuse = |error: Error| error.with_kind(Kind::Invalid).context("the value would not read back");
            staged.value = Some(Arc::new(read_back.map_err(refuse)?));
        }
        Ok(Encoded { text, bytes, staged })
    }

    async fn send(&self, tx: &mut SqlTx<'_, DB>, writes: Vec<(K, Option<V>)>) -> Result<Vec<Staged<K, V>>> {
        let mut encoded = Vec::with_capacity(writes.len());
        for (key, value) in writes {
            encoded.push(self.encode(key, value).await?);
        }
        // Locking rows in one order keeps batches from deadlocking.
        let mut sorted: Vec<&mut Encoded<K, V>> = encoded.iter_mut().collect();
        sorted.sort_unstable_by(|a, b| a.text.cmp(&b.text));
        let mut size = 0;
        let pieces = sorted.split_inclusive_mut(|write| {
            size += write.text.len() + write.bytes.as_ref().map_or(0, Vec::len);
            let full = size >= LARGEST_STATEMENT;
            size = if full { 0 } else { size };
            full
        });
        for piece in pieces {
            self.send_piece(tx, piece).await?;
        }
        let versions =
            encoded.iter_mut().filter_map(|write| Some((std::mem::take(&mut write.text), write.staged.version?)));
        Undoable::record(&self.log, &self.format.store, tx, versions);
        Ok(encoded.into_iter().map(|write| write.staged).collect())
    }

    async fn send_piece(&self, tx: &mut SqlTx<'_, DB>, piece: &mut [&mut Encoded<K, V>]) -> Result<()> {
        let (log, store) = (&self.log, &*self.format.store);
        let (keys, values): (Vec<_>, Vec<_>) =
            piece.iter_mut().map(|write| (write.text.clone(), write.bytes.take())).unzip();
        let connection = Enlistment::statement(log, tx).await?;
        if self.with_old && DB::LOCKS_ROWS {
            DB::lock(&log.runner.home, store, keys.clone()).all::<DB>(connection).await?;
        }
        let (codec, logged) = (self.codec.name(), log.runner.options.change_log);
        let rows =
            DB::write(Batch { home: &log.runner.home, store, codec, keys, values, logged, with_old: self.with_old })
                .all::<DB>(connection)
                .await?;
        if rows.is_empty() {
            tx.end_statement(Ok(()))?;
            return Err(Error::invalid("the store has been dropped: open it again to create it afresh"));
        }
        let may_have_logged = tx.may_fire_triggers;
        let enlistment = Enlistment::of(log, tx);
        let is_first_write = !std::mem::replace(&mut enlistment.wrote, true) && !may_have_logged;
        for mut row in rows {
            let (key, version) = (row.text()?, Version::new(row.int()?));
            enlistment.logged_as = LoggedAs::read(&mut row)?;
            if let Ok(place) = piece.binary_search_by(|write| write.text.cmp(&key)) {
                piece[place].staged.version = Some(version);
            }
            enlistment.changes.add(std::iter::once_with(|| Entry::key_only(store, key, codec, version)));
        }
        if let Some(first) = piece.iter().filter_map(|write| write.staged.version).min().filter(|_| is_first_write) {
            enlistment.began_after = first.get() - 1;
        }
        Ok(())
    }

    fn select_one(&self, key: &str) -> Query {
        let home = &self.log.runner.home;
        let sql = format!("SELECT version, codec, value FROM {home}.flowstore_entries WHERE store = $1 AND key = $2");
        Query::new(sql).bind(&*self.format.store).bind(key)
    }

    async fn read_one(&self, key: &str, row: Option<Row>) -> Result<Loaded<V>> {
        let Some(row) = row else { return Ok(Loaded::Absent) };
        self.read_value(key, row).await
    }

    /// Reads version, codec and value.
    async fn read_value(&self, key: &str, mut row: Row) -> Result<Loaded<V>> {
        let (version, codec) = (Version::new(row.int()?), row.text()?);
        Ok(match row.bytes()? {
            // A placeholder, left by a lock.
            None if version.get() == 0 => Loaded::Absent,
            None => Loaded::Removed(version),
            Some(bytes) => match self.format.value(key, Stored::new(&codec, &bytes)).await {
                Ok(value) => Loaded::Present(Versioned::new(value, version)),
                Err(error) => Loaded::Failed(error),
            },
        })
    }

    /// Reads the key, and then its value.
    async fn read_row(&self, mut row: Row) -> Result<(String, Loaded<V>)> {
        let key = row.text()?;
        let loaded = self.read_value(&key, row).await?;
        Ok((key, loaded))
    }

    async fn read_rows(&self, rows: Vec<Row>, keys: &[String]) -> Result<Vec<Loaded<V>>> {
        let mut found = HashMap::with_capacity(rows.len());
        for row in rows {
            let (key, loaded) = self.read_row(row).await?;
            found.insert(key, loaded);
        }
        Ok(keys.iter().map(|key| found.remove(key).unwrap_or(Loaded::Absent)).collect())
    }

    /// Every row, key first, with no connection held between pages.
    fn pages(&self, columns: &'static str) -> impl Stream<Item = Result<Row>> + Send {
        // Asking for `store = $1` inside would tempt the planner to sort the whole store for each page.
        let home = &self.log.runner.home;
        let sql = format!(
            "SELECT key, {columns} FROM (SELECT * FROM {home}.flowstore_entries WHERE (store, key) > ($1, $2) \
             ORDER BY store, key LIMIT {PAGE}) AS page WHERE store = $1 ORDER BY key"
        );
        try_stream! {
            let mut paging = Paging::new();
            while let Some(after) = paging.next_page() {
                for row in self.loads.all(Query::new(sql.clone()).bind(&*self.format.store).bind(after.unwrap_or_default())).await? {
                    paging.count(&row)?;
                    yield row;
                }
            }
        }
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect, D: Codec<V>> CacheLoader<K, V>
    for ManagedTable<K, V, DB, D>
{
    async fn load(&self, key: &K) -> Result<Loaded<V>> {
        let key = Json::to_text(key)?;
        self.read_one(&key, self.loads.one(self.select_one(&key)).await?).await
    }

    async fn load_all(&self, keys: &[K]) -> Result<HashMap<K, Loaded<V>>> {
        let texts = keys.iter().map(Json::to_text).collect::<Result<Vec<_>>>()?;
        let query = Query::new(DB::load_all(&self.log.runner.home));
        let rows = self.loads.all(query.bind(&*self.format.store).bind(texts.clone())).await?;
        Ok(keys.iter().cloned().zip(self.read_rows(rows, &texts).await?).collect())
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        self.pages("removed_in").try_filter_map(move |mut row| async move {
            let key = row.text()?;
            row.optional_int()?.is_none().then(|| self.format.key(&key, "")).transpose()
        })
    }

    fn scan(&self) -> impl Stream<Item = Result<(K, Versioned<V>)>> + Send {
        let rows = self.pages("version, codec, value").boxed();
        rows.try_filter_map(move |row| async move {
            let (key, loaded) = self.read_row(row).await?;
            loaded.into_entry()?.map(|entry| Ok((self.format.key(&key, "")?, entry))).transpose()
        })
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect, D: Codec<V>> Backend<K, V, DB::Connection>
    for ManagedTable<K, V, DB, D>
{
    fn write<'a>(
        &'a self,
        tx: &'a mut SqlTx<'_, DB>,
        entries: Vec<(K, V)>,
        _: Expect,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(self.send(tx, entries.into_iter().map(|(key, value)| (key, Some(value))).collect()))
    }

    fn delete<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(self.send(tx, keys.into_iter().map(|key| (key, None)).collect()))
    }

    fn lock<'a>(&'a self, tx: &'a mut SqlTx<'_, DB>, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<Loaded<V>>>> {
        Box::pin(async move {
            let texts = keys.iter().map(|key| self.writable_key(key)).collect::<Result<Vec<_>>>()?;
            let mut sorted = texts.clone();
            sorted.sort_unstable();
            let log = &self.log;
            let connection = Enlistment::statement(log, tx).await?;
            self.read_rows(DB::lock(&log.runner.home, &self.format.store, sorted).all::<DB>(connection).await?, &texts)
                .await
        })
    }

    fn wait_until_settled<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut tx = begin_to_write(&self.log).await?;
            self.lock(&mut tx, keys).await?;
            tx.rollback().await
        })
    }

    fn without_transaction(&self, database: ParticipantId) -> Option<BoxFuture<'_, Result<SqlTx<'static, DB>>>> {
        let log = &self.log;
        // Old values take several statements. A pooler needs a transaction to keep one on a server.
        let is_one_statement = DB::WRITES_IN_ONE_STATEMENT && !self.with_old && !log.runner.options.transaction_pooler;
        (is_one_statement && log.runner.options.change_log && log.runner.participant == database).then(|| {
            async move {
                let mut tx = without_transaction(&log.runner).await?;
                Enlistment::of(log, &mut tx);
                Ok(tx)
            }
            .boxed()
        })
    }

    fn proves_rollback(&self, error: &Error) -> bool {
        code_of(error).is_some_and(|code| DB::proves_rollback(&code)) || is_cancelled(error)
    }

    fn may_have_written(&self) {
        self.log.hub.dependents.reset_table(&self.format.store);
        self.log.runner.wakeups.wake_readers();
    }
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect, D: Codec<V>> StoredRows<K, V, DB>
    for ManagedTable<K, V, DB, D>
{
    fn log(&self) -> &Arc<ChangeLog<DB>> {
        &self.log
    }

    fn is_adopted(&self) -> bool {
        false
    }

    fn get_in<'a>(&'a self, via: &'a dyn Statements, key: &'a K) -> BoxFuture<'a, Result<KeyRead<V>>> {
        Box::pin(async move {
            let key = Json::to_text(key)?;
            let loaded = self.read_one(&key, via.all(self.select_one(&key)).await?.pop()).await?;
            Ok(KeyRead { value: loaded.into_entry()?.map(|entry| entry.value), is_exact: true })
        })
    }

    fn get_many_in<'a>(&'a self, via: &'a dyn Statements, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<KeyRead<V>>>> {
        Box::pin(async move {
            let distinct = Vec::from_iter(HashSet::<&K>::from_iter(keys));
            let texts = distinct.iter().map(Json::to_text).collect::<Result<Vec<_>>>()?;
            let rows =
                via.all(Query::new(DB::load_all(&self.log.runner.home)).bind(&*self.format.store).bind(texts.clone()));
            let mut found = HashMap::with_capacity(keys.len());
            for (key, loaded) in distinct.into_iter().zip(self.read_rows(rows.await?, &texts).await?) {
                found.insert(key, loaded.into_entry()?.map(|entry| entry.value));
            }
            Ok(keys.iter().map(|key| KeyRead { value: found.get(key).cloned().flatten(), is_exact: true }).collect())
        })
    }
}
