use std::collections::HashMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use crate::{Error, Key, Loaded, Result, Versioned};

/// Reads committed entries for a store. Implement it with plain `async fn`.
///
/// Read the primary, or tell the store how far the replica may lag with
/// [`replica_lag`](crate::StoreBuilder::replica_lag). Any call may be cancelled.
pub trait CacheLoader<K: Key, V: Send + Sync + 'static>: Send + Sync + 'static {
    /// Reads one key.
    fn load(&self, key: &K) -> impl Future<Output = Result<Loaded<V>>> + Send;

    /// Reads several keys; those left out of the answer are absent. By default, one by one.
    fn load_all(&self, keys: &[K]) -> impl Future<Output = Result<HashMap<K, Loaded<V>>>> + Send {
        async move {
            let mut found = HashMap::with_capacity(keys.len());
            for key in keys {
                found.insert(key.clone(), self.load(key).await.unwrap_or_else(Loaded::Failed));
            }
            Ok(found)
        }
    }

    /// Lists the keys that have a value, for `warm`. By default, an error.
    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        stream::iter([Err(Error::invalid("the loader does not implement `load_all_keys`"))])
    }

    /// Lists every entry, for `view`. An [undecodable](Error::undecodable) item skips one entry;
    /// any other error fails the scan. By default, loads each of `load_all_keys`.
    fn scan(&self) -> impl Stream<Item = Result<(K, Versioned<V>)>> + Send {
        self.load_all_keys().try_filter_map(move |key| async move {
            Ok(self.load(&key).await?.into_entry()?.map(|entry| (key, entry)))
        })
    }

    /// Tells the keys that no other spelling can name. `None` if that is all of them.
    #[doc(hidden)]
    fn exact_keys(&self) -> Option<KeyTest<K>> {
        None
    }
}

pub(crate) type KeyTest<K> = Arc<dyn Fn(&K) -> bool + Send + Sync>;

/// [`CacheLoader`] behind a pointer.
pub(crate) trait DynLoader<K, V>: Send + Sync {
    fn load<'a>(&'a self, key: &'a K) -> BoxFuture<'a, Result<Loaded<V>>>;
    fn load_all<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<HashMap<K, Loaded<V>>>>;
    fn load_all_keys(&self) -> BoxStream<'_, Result<K>>;
    fn scan(&self) -> BoxStream<'_, Result<(K, Versioned<V>)>>;
    fn exact_keys(&self) -> Option<KeyTest<K>>;
}

impl<K: Key, V: Send + Sync + 'static, L: CacheLoader<K, V>> DynLoader<K, V> for L {
    fn load<'a>(&'a self, key: &'a K) -> BoxFuture<'a, Result<Loaded<V>>> {
        Box::pin(CacheLoader::load(self, key))
    }

    fn load_all<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<HashMap<K, Loaded<V>>>> {
        Box::pin(CacheLoader::load_all(self, keys))
    }

    fn load_all_keys(&self) -> BoxStream<'_, Result<K>> {
        CacheLoader::load_all_keys(self).boxed()
    }

    fn scan(&self) -> BoxStream<'_, Result<(K, Versioned<V>)>> {
        CacheLoader::scan(self).boxed()
    }

    fn exact_keys(&self) -> Option<KeyTest<K>> {
        CacheLoader::exact_keys(self)
    }
}
