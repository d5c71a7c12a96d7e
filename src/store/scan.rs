//! Reading a whole store: `warm`, and the snapshots of views.

use std::sync::Arc;

use async_stream::stream;
use futures::{Stream, StreamExt};

use super::consumer::BATCH;
use super::reader::Reader;
use crate::hot_set::Known;
use crate::stream::view::Snapshot;
use crate::{Error, FlowStore, Key, Result, Versioned};

pub(super) async fn warm<K: Key, V: Send + Sync + 'static>(store: &FlowStore<K, V>) -> Result<u64> {
    let capacity = usize::try_from(store.0.capacity).unwrap_or(usize::MAX);
    let mut batches = store.0.loader.load_all_keys().take(capacity).chunks(BATCH);
    let (mut warmed, evicted_before) = (0, store.stats().evictions);
    while let Some(batch) = batches.next().await {
        let keys = without_undecodable(batch).map_err(|error| error.in_store(store.name()))?;
        warmed += without_undecodable(store.get_many::<K>(&keys).await)?.len() as u64;
        if store.stats().evictions > evicted_before {
            break;
        }
    }
    Ok(warmed)
}

fn without_undecodable<T>(results: Vec<Result<T>>) -> Result<Vec<T>> {
    results.into_iter().filter(|result| !result.as_ref().is_err_and(Error::is_undecodable)).collect()
}

/// The query of a view that has none of its own.
pub(super) fn of_loader<K: Key, V: Send + Sync + 'static>(
    reader: &Arc<Reader<K, V>>,
) -> impl FnMut() -> Snapshot<K, V> + Send + use<K, V> {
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
) -> impl FnMut() -> Snapshot<K, V> + Send + use<K, V, F, S>
where
    F: FnMut() -> S + Send + 'static,
    S: Stream<Item = Result<(K, Versioned<V>)>> + Send + 'static,
{
    let reader = Arc::clone(reader);
    move || {
        let (gate, epoch, entries) = (Arc::clone(&reader.gate), reader.gate.hot_set.epoch(), query());
        let observed = stream! {
            for await entry in entries {
                if let Ok((key, entry)) = &entry {
                    gate.hot_set.observe(key, Known::of_entry(entry.clone()), epoch);
                }
                yield entry.map_err(|error| error.in_store(&gate.name));
            }
        };
        reader.stream_tasks.clone().drive(observed)
    }
}
