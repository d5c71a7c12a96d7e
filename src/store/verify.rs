//! Compares a store's entries with what its loader gives.

use std::sync::Arc;

use super::reader::Reader;
use crate::cache::{Equality, Known};
use crate::{Key, Result, StoreEvent, Verification};

pub(super) async fn verify<K: Key, V: Send + Sync + 'static>(
    reader: Arc<Reader<K, V>>,
    sample: usize,
    equal: Equality<V>,
) -> Result<Verification<K>> {
    let dispatcher = &reader.dispatcher;
    let resident = dispatcher.cache.hot_set.sample(sample).into_iter();
    let (keys, cached): (Vec<K>, Vec<Known<V>>) =
        resident.filter_map(|key| dispatcher.cache.hot_set.settled_entry(&key).map(|cached| (key, cached))).unzip();
    if !reader.cache.settings.replica_lag.is_zero() {
        tokio::time::sleep(reader.cache.settings.replica_lag).await;
    }
    let (checked, loaded) = (keys.len(), reader.load_past_cache(&keys).await?);

    let mut suspects = Vec::new();
    for ((key, cached), loaded) in keys.into_iter().zip(cached).zip(loaded) {
        match loaded {
            Ok(loaded) if agree(&cached, &loaded, equal) => {}
            Err(error) if !error.is_undecodable() => return Err(error),
            _ => suspects.push((key, cached)),
        }
    }
    let is_unchanged = |(key, cached): &(K, Known<V>)| {
        dispatcher.cache.hot_set.settled_entry(key).is_some_and(|now| is_same_entry(cached, &now))
    };
    reader
        .cache
        .wait_out(&mut suspects, is_unchanged)
        .await
        .map_err(|error| error.in_store(&dispatcher.cache.settings.name))?;
    // "No row" looks the same after a create and a delete, so it is suspect only if still wrong.
    let absent: Vec<K> =
        suspects.iter().filter(|(_, cached)| cached.version.is_none()).map(|(key, _)| key.clone()).collect();
    let mut reloaded = reader.load_past_cache(&absent).await?.into_iter();
    suspects.retain(|(_, cached)| {
        cached.version.is_some() || !matches!(reloaded.next(), Some(Ok(Known { value: None, .. })))
    });

    let stale: Vec<K> = suspects.into_iter().map(|(key, _)| key).collect();
    if !stale.is_empty() {
        stale.iter().for_each(|key| dispatcher.invalidate(key));
        dispatcher.publish(&StoreEvent::Lagged);
    }
    Ok(reader.cache.verified(checked, stale))
}

fn agree<V>(cached: &Known<V>, loaded: &Known<V>, equal: Equality<V>) -> bool {
    match (&cached.value, &loaded.value) {
        // A value with a NaN equals nothing, so only its version can be compared.
        (Some(old), Some(new)) => cached.version == loaded.version && (equal(old, new) || !equal(new, new)),
        (old, new) => old.is_none() && new.is_none(),
    }
}

fn is_same_entry<V>(before: &Known<V>, now: &Known<V>) -> bool {
    before.version == now.version && before.value.as_ref().map(Arc::as_ptr) == now.value.as_ref().map(Arc::as_ptr)
}
