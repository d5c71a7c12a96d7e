//! Reading a whole store: `warm`, and the snapshots of views.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use async_stream::stream;
use futures::{Stream, StreamExt};

use super::reader::{BATCH, Reader};
use crate::cache::Known;
use crate::model::Kind;
use crate::stream::ViewScan;
use crate::{Error, Key, Result, Versioned};

/// How many times `warm` waits one `replica_lag` for a batch.
const LAGS_TO_WAIT: usize = 3;
/// How many times a view doubles its wait for an entry, after scans that timed out.
const MOST_DOUBLINGS: u32 = 5;

pub(super) async fn warm<K: Key, V: Send + Sync + 'static>(reader: &Reader<K, V>, capacity: u64) -> Result<u64> {
    let capacity = usize::try_from(capacity).unwrap_or(usize::MAX);
    let loader = reader.loader()?;
    let keys = stream! {
        for await key in loader.load_all_keys().take(capacity) {
            yield key;
        }
    };
    let mut batches =
        reader.cache.tasks.clone().drive(each_within(reader.cache.settings.load_timeout, keys, || {})).chunks(BATCH);
    let (mut warmed, evicted_before) = (0, reader.cache.stats().evictions);
    while let Some(batch) = batches.next().await {
        let keys = without_undecodable(batch).map_err(|error| error.in_store(&reader.cache.settings.name))?;
        let keys = wait_until_cacheable(reader, keys).await?;
        warmed += without_undecodable(reader.get_many::<K>(&keys).await)?.len() as u64;
        if reader.cache.stats().evictions > evicted_before {
            break;
        }
    }
    Ok(warmed)
}

/// After a start, a gap or an invalidation, loads from a replica are not cached for one lag.
/// Waits that out, and leaves out the keys for which it keeps happening.
async fn wait_until_cacheable<K: Key, V: Send + Sync + 'static>(
    reader: &Reader<K, V>,
    mut keys: Vec<K>,
) -> Result<Vec<K>> {
    let is_cacheable = |key: &K| reader.cache.hot_set.would_cache_load(key);
    for _ in 0..LAGS_TO_WAIT {
        if reader.cache.settings.replica_lag.is_zero() || keys.iter().all(is_cacheable) {
            return Ok(keys);
        }
        tokio::time::sleep(reader.cache.settings.replica_lag + Duration::from_millis(1)).await;
    }
    keys.retain(is_cacheable);
    if keys.is_empty() {
        let why = "no load can be cached: each `replica_lag` brings a gap, or more changes than can be remembered";
        return Err(Error::new(Kind::Retryable, why).in_store(&reader.cache.settings.name));
    }
    Ok(keys)
}

fn without_undecodable<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    results.into_iter().filter(|result| !result.as_ref().is_err_and(Error::is_undecodable)).collect()
}

/// Ends a scan with an error once it has given no item for `limit`.
fn each_within<T>(
    limit: Duration,
    items: impl Stream<Item = Result<T>>,
    on_timeout: impl FnOnce(),
) -> impl Stream<Item = Result<T>> {
    stream! {
        let mut items = Box::pin(items);
        while let Ok(item) = tokio::time::timeout(limit, items.next()).await {
            let Some(item) = item else { return };
            yield item;
        }
        drop(items);
        on_timeout();
        yield Err(Error::new(Kind::Retryable, format!("the scan timed out after {limit:?} with no entry")));
    }
}

/// The query of a view that has none of its own.
pub(super) fn of_loader<K: Key, V: Send + Sync + 'static>(
    reader: &Arc<Reader<K, V>>,
) -> impl FnMut() -> ViewScan<K, V> + Send + use<K, V> {
    let reader = Arc::clone(reader);
    move || {
        let reader = Arc::clone(&reader);
        Box::pin(stream! {
            let loader = reader.loader()?;
            for await entry in loader.scan() {
                yield entry;
            }
        })
    }
}

/// Runs a view's query on each call, and tells the hot set what it found.
pub(super) fn snapshots<K: Key, V: Send + Sync + 'static, F, S>(
    reader: &Arc<Reader<K, V>>,
    mut query: F,
) -> impl FnMut() -> ViewScan<K, V> + Send + use<K, V, F, S>
where
    F: FnMut() -> S + Send + 'static,
    S: Stream<Item = Result<(K, Versioned<V>)>> + Send + 'static,
{
    let reader = Arc::clone(reader);
    let timeouts = Arc::new(AtomicU32::new(0));
    move || {
        // A query that is only slow to give its first row must not be cut off on every try.
        let limit =
            reader.cache.settings.load_timeout * 2_u32.pow(timeouts.load(Ordering::Relaxed).min(MOST_DOUBLINGS));
        let timeouts = Arc::clone(&timeouts);
        let (dispatcher, epoch) = (Arc::clone(&reader.dispatcher), reader.cache.hot_set.epoch());
        let entries = each_within(limit, query(), move || _ = timeouts.fetch_add(1, Ordering::Relaxed));
        let observed = stream! {
            for await entry in entries {
                if let Ok((key, entry)) = &entry {
                    dispatcher.cache.hot_set.observe(key, Known::of_entry(entry.clone()), epoch);
                }
                yield entry.map_err(|error| error.in_store(&dispatcher.cache.settings.name));
            }
        };
        reader.cache.tasks.clone().drive(observed)
    }
}
