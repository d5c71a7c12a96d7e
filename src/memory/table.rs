use std::sync::Arc;

use derive_where::derive_where;
use foldhash::HashMap;
use futures::{Stream, stream};
use parking_lot::Mutex;

use super::{MemoryConnection, MemoryDatabase};
use crate::{CacheLoader, CacheWriter, Key, Loaded, Result, Version, Versioned, Written};

/// A table of a [`MemoryDatabase`]: a loader and writer to build stores on.
#[derive_where(Clone, Debug)]
#[derive_where(skip_inner(Debug))]
pub struct MemoryTable<K, V> {
    database: MemoryDatabase,
    rows: Arc<Mutex<Rows<K, V>>>,
}

/// No value is a tombstone.
type Row<V> = (Option<Arc<V>>, Version);

struct Rows<K, V> {
    committed: HashMap<K, Row<V>>,
    /// The latest writes of the one transaction that holds the lock.
    uncommitted: HashMap<K, Row<V>>,
}

fn loaded<V>(row: Option<&Row<V>>) -> Loaded<V> {
    match row {
        Some((Some(value), version)) => Loaded::Present(Versioned { value: Arc::clone(value), version: *version }),
        Some((None, version)) => Loaded::Removed(*version),
        None => Loaded::Absent,
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> MemoryTable<K, V> {
    pub(super) fn new(database: MemoryDatabase) -> Self {
        let rows = Rows { committed: HashMap::default(), uncommitted: HashMap::default() };
        Self { database, rows: Arc::new(Mutex::new(rows)) }
    }

    async fn stage(&self, connection: &mut MemoryConnection, key: &K, value: Option<Arc<V>>) -> Result<Version> {
        let version = connection.next_version(&self.database).await?;
        let replaced = self.rows.lock().uncommitted.insert(key.clone(), (value, version));
        let (rows, key) = (Arc::clone(&self.rows), key.clone());
        connection.on_end(move |keep| {
            let mut rows = rows.lock();
            match (rows.uncommitted.remove(&key), replaced) {
                (Some(latest), _) if keep => rows.committed.insert(key, latest),
                (_, Some(replaced)) if !keep => rows.uncommitted.insert(key, replaced),
                _ => None,
            };
        });
        Ok(version)
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> CacheLoader<K, V> for MemoryTable<K, V> {
    async fn load(&self, key: &K) -> Result<Loaded<V>> {
        let _whole = self.database.visibility.read();
        Ok(loaded(self.rows.lock().committed.get(key)))
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        let _whole = self.database.visibility.read();
        let rows = self.rows.lock();
        let present = rows.committed.iter().filter(|(_, (value, _))| value.is_some());
        stream::iter(present.map(|(key, _)| Ok(key.clone())).collect::<Vec<_>>())
    }
}

impl<K: Key, V: Clone + Send + Sync + 'static> CacheWriter<K, V> for MemoryTable<K, V> {
    type Connection = MemoryConnection;

    async fn write(&self, connection: &mut MemoryConnection, key: &K, value: &V) -> Result<Written<V>> {
        let stored = Arc::new(value.clone());
        let version = self.stage(connection, key, Some(Arc::clone(&stored))).await?;
        Ok(Written { version, stored: Some(stored) })
    }

    async fn delete(&self, connection: &mut MemoryConnection, key: &K) -> Result<Option<Version>> {
        self.stage(connection, key, None).await.map(Some)
    }

    async fn load_for_update(&self, connection: &mut MemoryConnection, key: &K) -> Result<Loaded<V>> {
        connection.lock(&self.database).await?;
        let rows = self.rows.lock();
        Ok(loaded(rows.uncommitted.get(key).or_else(|| rows.committed.get(key))))
    }

    async fn wait_until_settled(&self, _keys: &[K]) -> Result<()> {
        self.database.transaction().lock(&self.database).await.map(drop)
    }
}
