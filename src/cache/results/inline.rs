//! Runs that their reader makes itself, as a query cache's are. They share and keep results by the same rules as the others.

use std::sync::Arc;

use tokio::time::Instant;

use super::graph::Notes;
use super::{Computed, Ran, Results, current_result};
use crate::cache::hot_set::Trust;
use crate::cache::{Drops, Flight, Known, Miss};
use crate::{Error, Key, task};

/// What a reader that missed is to do.
pub(crate) enum Claim<'a, K: Key, V: Send + Sync + 'static> {
    /// Take another reader's result.
    Found(Arc<Computed<V>>),
    /// Make the run that others wait for.
    Lead(Lead<'a, K, V>),
    /// Read the database, and then call `read_apart`.
    Alone,
}

/// If it is dropped, another of the key's readers takes over.
pub(crate) struct Lead<'a, K: Key, V: Send + Sync + 'static> {
    results: &'a Arc<Results<K, V>>,
    key: &'a K,
    flight: Arc<Flight<Computed<V>>>,
}

impl<K: Key, V: Send + Sync + 'static> Results<K, V> {
    /// Waits for two runs at most. A result that the reader does not `accept` is dropped.
    pub async fn claim<'a>(self: &'a Arc<Self>, key: &'a K, accepts: impl Fn(&Computed<V>) -> bool) -> Claim<'a, K, V> {
        let (hot_set, mut waits) = (&self.cache.hot_set, 0);
        while let trust @ (Trust::All | Trust::AnyAge) = self.cache.trust()
            && waits < 2
        {
            let flight = match hot_set.miss(key, trust) {
                Miss::Lead(flight) => return Claim::Lead(Lead { results: self, key, flight }),
                Miss::Join(flight) => flight,
                Miss::Found(found) => match current_result(Some(found)).filter(|found| accepts(found)) {
                    Some(found) => return Claim::Found(found),
                    None => {
                        hot_set.evict(key);
                        continue;
                    }
                },
            };
            // Its leader's future may not be polled.
            let Ok(ended) = task::timeout(self.cache.settings.load_timeout, flight.result.wait()).await else {
                hot_set.give_up_on_load(key);
                break;
            };
            let found = match ended {
                Some(Err(_)) => break,
                ended => ended.iter().flatten().find_map(|known| known.value.as_ref()),
            };
            // A second run began after this read did.
            let is_newest =
                |found: &Computed<V>| waits == 1 || !found.registration.is_outdated() && !flight.is_overtaken();
            if let Some(found) = found.filter(|found| found.is_followed && accepts(found) && is_newest(found)) {
                return Claim::Found(Arc::clone(found));
            }
            waits += 1;
        }
        Claim::Alone
    }

    /// A reader has had the database's answer, so no older result may be served.
    pub fn read_apart(&self, key: &K) {
        self.cache.hot_set.replace(key, None, None);
    }
}

impl<K: Key, V: Send + Sync + 'static> Lead<'_, K, V> {
    /// Call it just before the run's snapshot is taken.
    pub fn begin(&self) -> Notes {
        self.results.graph.start_notes()
    }

    /// Keeps the result if it may be, and gives it to those who wait. `drops` counts its drop too.
    pub fn finish(self, began: Instant, notes: Notes, ran: Ran<V>, drops: Arc<Drops>) -> Arc<Computed<V>> {
        let concluded = self.results.conclude(self.key, began, notes, Ok(ran), Some(drops));
        let computed = self.results.keep(self.key, Some(&self.flight), concluded);
        let _ = self.flight.result.set(Some(Ok(Known { value: Some(Arc::clone(&computed)), version: None })));
        computed
    }

    /// Has each of those who wait read for itself. The run failed, or its result is not theirs to take.
    pub fn dismiss(self) {
        self.results.cache.hot_set.abandon(self.key, &self.flight);
        let _ = self.flight.result.set(Some(Err(Error::retryable("the run's result is not shared"))));
    }
}

impl<K: Key, V: Send + Sync + 'static> Drop for Lead<'_, K, V> {
    fn drop(&mut self) {
        if !self.flight.result.initialized() {
            self.results.cache.hot_set.abandon(self.key, &self.flight);
            let _ = self.flight.result.set(None);
        }
    }
}
