//! What a derived value's function reads of a store, when it runs from memory.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{FlowStore, Key, Result};

pub(crate) struct KeyRead<V> {
    pub value: Option<Arc<V>>,
    /// Every change that matters to this answer names the key, and not another spelling.
    pub is_exact: bool,
}

impl<K: Key, V: Send + Sync + 'static> FlowStore<K, V> {
    /// Each key's value, and what the log must pass
    /// for those not to be ahead of it. `None` unless the store follows its database's log, and has got as far as `as_of`.
    pub(crate) async fn read_as_of(
        &self,
        keys: &[K],
        as_of: Option<Instant>,
    ) -> Option<(Result<Vec<KeyRead<V>>>, Option<Instant>)> {
        let (reader, cache) = (&self.0.reader, &self.0.reader.cache);
        let feed = cache.freshness.as_ref().filter(|feed| feed.is_of_log() && cache.is_trusted())?;
        (feed.progress.as_of() >= as_of).then_some(())?;
        let hits: Option<Vec<_>> =
            keys.iter().map(|key| Some(KeyRead { value: cache.hot_set.get(key)?.value, is_exact: true })).collect();
        if let Some(hits) = hits {
            return Some((Ok(hits), cache.hot_set.ahead_at()));
        }
        let is_exact = |key: &K| reader.dispatcher.is_exact(key) || cache.hot_set.settled_entry(key).is_some();
        let found = reader
            .get_many(keys)
            .await
            .into_iter()
            .zip(keys)
            .map(|(value, key)| Ok(KeyRead { value: value?, is_exact: is_exact(key) }));
        Some((found.collect(), Some(Instant::now())))
    }
}
