//! Recent changes, for a loader that reads a lagging replica.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::Known;
use crate::Key;

/// Changes remembered by each stripe.
const CAPACITY: usize = 1024;

pub(super) struct Window<K, V> {
    lag: Duration,
    recent: HashMap<K, Recent<V>>,
    arrivals: VecDeque<(Instant, K)>,
    /// When a change was last forgotten too early. Loads that may predate it are not cached.
    blind_since: Option<Instant>,
}

struct Recent<V> {
    newest: Known<V>,
    arrivals: usize,
    /// There was a change whose value is unknown.
    incomplete: bool,
}

impl<K: Key, V> Window<K, V> {
    pub fn new(lag: Duration) -> Self {
        // The replica may also lack changes from before the store existed.
        let blind_since = (!lag.is_zero()).then(Instant::now);
        Self { lag, recent: HashMap::default(), arrivals: VecDeque::new(), blind_since }
    }

    /// Remembers a change, or with `None` that there was one.
    pub fn note(&mut self, key: &K, change: Option<&Known<V>>) {
        if self.lag.is_zero() {
            return;
        }
        let now = Instant::now();
        while let Some((arrived, _)) = self.arrivals.front() {
            if now - *arrived <= self.lag {
                if self.arrivals.len() < CAPACITY {
                    break;
                }
                self.blind_since = Some(*arrived).max(self.blind_since);
            }
            self.forget_oldest();
        }
        let new = || Recent { newest: Known::ABSENT, arrivals: 0, incomplete: false };
        let recent = self.recent.entry(key.clone()).or_insert_with(new);
        recent.arrivals += 1;
        match change {
            Some(change) => recent.newest.advance(change),
            None => recent.incomplete = true,
        }
        self.arrivals.push_back((now, key.clone()));
    }

    fn forget_oldest(&mut self) {
        let Some((_, key)) = self.arrivals.pop_front() else { return };
        if let Some(recent) = self.recent.get_mut(&key) {
            recent.arrivals -= 1;
            if recent.arrivals == 0 {
                self.recent.remove(&key);
            }
        }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.lag);
    }

    /// The state as of a load that starts now, and whether it is complete enough to cache.
    pub fn recall(&mut self, key: &K) -> (Known<V>, bool) {
        if self.lag.is_zero() {
            return (Known::ABSENT, true);
        }
        while self.arrivals.front().is_some_and(|(arrived, _)| arrived.elapsed() > self.lag) {
            self.forget_oldest();
        }
        let sighted = self.blind_since.is_none_or(|since| since.elapsed() > self.lag);
        match self.recent.get(key) {
            Some(recent) => (recent.newest.clone(), sighted && !recent.incomplete),
            None => (Known::ABSENT, sighted),
        }
    }
}
