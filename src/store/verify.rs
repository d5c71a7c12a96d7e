//! Measuring coherence: the hot set against the database.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::MissedTickBehavior;

use super::reader::Reader;
use crate::cache::Known;
use crate::{Key, Result, StoreEvent};

/// What [`verify`](crate::FlowStore::verify) found.
#[derive(Clone, Debug)]
pub struct Verification<K> {
    pub(crate) checked: usize,
    pub(crate) stale: Vec<K>,
}

impl<K> Verification<K> {
    /// How many cached entries were compared.
    pub fn checked(&self) -> usize {
        self.checked
    }

    /// The keys that were stale. They have been dropped, and subscribers told of a gap.
    pub fn stale(&self) -> &[K] {
        &self.stale
    }
}

pub(crate) type Equality<V> = fn(&V, &V) -> bool;

pub(super) async fn verify<K: Key, V: Send + Sync + 'static>(
    reader: &Reader<K, V>,
    sample: usize,
    equal: Equality<V>,
) -> Result<Verification<K>> {
    let dispatcher = &reader.dispatcher;
    let resident = dispatcher.hot_set.sample(sample).into_iter();
    let (keys, cached): (Vec<K>, Vec<Known<V>>) =
        resident.filter_map(|key| dispatcher.hot_set.settled_entry(&key).map(|cached| (key, cached))).unzip();
    if !reader.replica_lag.is_zero() {
        tokio::time::sleep(reader.replica_lag).await;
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
        dispatcher.hot_set.settled_entry(key).is_some_and(|now| is_same_entry(cached, &now))
    };
    match &reader.freshness {
        Some(feed) => {
            feed.wait_out(&mut suspects, is_unchanged).await.map_err(|error| error.in_store(&dispatcher.name))?
        }
        None => suspects.retain(is_unchanged),
    }

    // "No row" looks the same after a create and a delete, so it is suspect only if still wrong.
    let absent: Vec<K> =
        suspects.iter().filter(|(_, cached)| cached.version.is_none()).map(|(key, _)| key.clone()).collect();
    let mut reloaded = reader.load_past_cache(&absent).await?.into_iter();
    suspects.retain(|(_, cached)| {
        cached.version.is_some() || !matches!(reloaded.next(), Some(Ok(Known { value: None, .. })))
    });

    let stale: Vec<K> = suspects.into_iter().map(|(key, _)| key).collect();
    if !stale.is_empty() {
        tracing::warn!(store = &*dispatcher.name, stale = stale.len(), checked, "dropped stale entries");
        dispatcher.telemetry.repairs.add(stale.len() as u64);
        stale.iter().for_each(|key| dispatcher.invalidate(key));
        dispatcher.publish(&StoreEvent::Lagged);
    }
    Ok(Verification { checked, stale })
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

pub(super) async fn keep_verifying<K: Key, V: Send + Sync + 'static>(
    reader: Arc<Reader<K, V>>,
    period: Duration,
    sample: usize,
    equal: Equality<V>,
) {
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        if let Err(error) = verify(&reader, sample, equal).await {
            tracing::warn!(store = &*reader.dispatcher.name, kind = ?error.kind(), "could not verify");
        }
    }
}
