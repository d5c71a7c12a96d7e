use std::sync::Arc;
use std::time::Duration;

use super::CacheLoader;
use crate::{Error, Key, Loaded, Result, Version};

/// What the database made of one write.
#[derive(Debug)]
pub struct Written<V> {
    pub(crate) version: Version,
    pub(crate) stored: Option<Arc<V>>,
}

impl<V> Written<V> {
    /// The value was stored as given, at this version.
    pub fn at(version: Version) -> Self {
        Self { version, stored: None }
    }

    /// The database stored this instead, say with defaults filled in. It is what gets published.
    #[must_use]
    pub fn with_value(self, stored: V) -> Self {
        Self { stored: Some(Arc::new(stored)), ..self }
    }
}

/// Writes entries on the caller's transaction. Implement it with plain `async fn`.
///
/// A writer never commits. Each key's versions must rise in commit order, across a delete and a
/// re-create too: draw the version while the row is locked, and keep a tombstone. Any error fails
/// the transaction, or its innermost savepoint.
pub trait CacheWriter<K: Key, V: Send + Sync + 'static>: Send + Sync + 'static {
    /// The driver's connection.
    type Connection: Send + 'static;

    /// Creates or replaces one entry.
    fn write(
        &self,
        connection: &mut Self::Connection,
        key: &K,
        value: &V,
    ) -> impl Future<Output = Result<Written<V>>> + Send;

    /// Removes one entry, and gives the removal's version, or `None` if it changed nothing.
    fn delete(
        &self,
        connection: &mut Self::Connection,
        key: &K,
    ) -> impl Future<Output = Result<Option<Version>>> + Send;

    /// Locks one key against other writers, even if it is absent, and reads it as this
    /// transaction sees it. `get_for_update`, compare-and-set and listeners need it. By default,
    /// an error.
    fn load_for_update(
        &self,
        _connection: &mut Self::Connection,
        _key: &K,
    ) -> impl Future<Output = Result<Loaded<V>>> + Send {
        async { Err(Error::invalid("the writer does not implement `load_for_update`")) }
    }

    /// Writes entries with distinct keys, and answers in their order. By default, one by one.
    fn write_all(
        &self,
        connection: &mut Self::Connection,
        entries: &[(K, V)],
    ) -> impl Future<Output = Result<Vec<Written<V>>>> + Send {
        async move {
            let mut written = Vec::with_capacity(entries.len());
            for (key, value) in entries {
                written.push(self.write(connection, key, value).await?);
            }
            Ok(written)
        }
    }

    /// Removes distinct keys, and answers in their order. By default, one by one.
    fn delete_all(
        &self,
        connection: &mut Self::Connection,
        keys: &[K],
    ) -> impl Future<Output = Result<Vec<Option<Version>>>> + Send {
        async move {
            let mut versions = Vec::with_capacity(keys.len());
            for key in keys {
                versions.push(self.delete(connection, key).await?);
            }
            Ok(versions)
        }
    }

    /// What [`Transaction::ensure_open`](crate::Transaction::ensure_open) does, for a
    /// [borrowed](crate::TxContext::borrowed) context. On PostgreSQL any statement will do, since
    /// all fail once one has. By default, passes.
    fn ensure_open(&self, _connection: &mut Self::Connection) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Called after a commit of unknown outcome. Returns once the database has either committed
    /// or rolled back the writes to these keys; until then they are not cached. Locking them on a
    /// new connection does that. By default, waits one minute.
    ///
    /// A call that takes over 90 seconds is cancelled and made again, with twice as long each time.
    fn wait_until_settled(&self, _keys: &[K]) -> impl Future<Output = Result<()>> + Send {
        async {
            tokio::time::sleep(Duration::from_secs(60)).await;
            Ok(())
        }
    }
}

/// Both a [`CacheLoader`] and a [`CacheWriter`]. Implemented for every type that is both.
pub trait CacheLoaderWriter<K: Key, V: Send + Sync + 'static>: CacheLoader<K, V> + CacheWriter<K, V> {}

impl<K: Key, V: Send + Sync + 'static, T: CacheLoader<K, V> + CacheWriter<K, V>> CacheLoaderWriter<K, V> for T {}
