//! Recent changes, for a loader that reads a lagging replica.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::Known;
use crate::{Key, Version};

/// Changes remembered by each stripe, and as many reads.
const CAPACITY: usize = 1024;

/// What the replica may lack of one key.
pub(super) struct Recent<V> {
    pub newest: Known<V>,
    /// The version of the newest change whose value is unknown. An older load is of no use.
    pub floor: Option<Version>,
    /// There may have been a change of unknown version, so a load must not be cached.
    pub in_doubt: bool,
}

impl<V> Recent<V> {
    const NOTHING: Self = Self { newest: Known::ABSENT, floor: None, in_doubt: false };
}

/// Facts about keys, each kept until the key's last arrival is forgotten.
struct Memory<K, V> {
    keys: HashMap<K, (Recent<V>, usize)>,
    arrivals: VecDeque<(Instant, K)>,
}

impl<K: Key, V> Memory<K, V> {
    fn new() -> Self {
        Self { keys: HashMap::default(), arrivals: VecDeque::new() }
    }

    fn get(&self, key: &K) -> Option<&Recent<V>> {
        self.keys.get(key).map(|(recent, _)| recent)
    }

    fn arrive(&mut self, key: &K) -> &mut Recent<V> {
        self.arrivals.push_back((Instant::now(), key.clone()));
        let (recent, arrivals) = self.keys.entry(key.clone()).or_insert((Recent::NOTHING, 0));
        *arrivals += 1;
        recent
    }

    /// Forgets what is older than `lag`.
    fn expire(&mut self, lag: Duration) {
        while self.arrivals.front().is_some_and(|(arrived, _)| arrived.elapsed() > lag) {
            self.forget_oldest();
        }
    }

    /// Makes room for an arrival, and gives the time of the one that had to go early, if any.
    fn make_room(&mut self, lag: Duration) -> Option<Instant> {
        self.expire(lag);
        (self.arrivals.len() >= CAPACITY).then(|| self.forget_oldest())?
    }

    fn forget_oldest(&mut self) -> Option<Instant> {
        let (arrived, key) = self.arrivals.pop_front()?;
        let (_, arrivals) = self.keys.get_mut(&key)?;
        *arrivals -= 1;
        if *arrivals == 0 {
            self.keys.remove(&key);
        }
        Some(arrived)
    }
}

pub(super) struct Window<K, V> {
    lag: Duration,
    changes: Memory<K, V>,
    /// Keeps one replica's answer from being undone by another's. Apart, so that a scan cannot
    /// push changes out.
    reads: Memory<K, V>,
    /// When a change was last missed or forgotten too early.
    blind_since: Option<Instant>,
}

impl<K: Key, V> Window<K, V> {
    pub fn new(lag: Duration) -> Self {
        // The replica may also lack changes from before the store existed.
        let blind_since = (!lag.is_zero()).then(Instant::now);
        Self { lag, changes: Memory::new(), reads: Memory::new(), blind_since }
    }

    fn change(&mut self, key: &K) -> Option<&mut Recent<V>> {
        if self.lag.is_zero() {
            return None;
        }
        self.blind_since = self.changes.make_room(self.lag).max(self.blind_since);
        Some(self.changes.arrive(key))
    }

    pub fn note_change(&mut self, key: &K, change: &Known<V>) {
        if let Some(recent) = self.change(key) {
            recent.newest.advance(change);
        }
    }

    /// The key changed to an unknown value, at this version or at an unknown one.
    pub fn note_unknown(&mut self, key: &K, changed_at: Option<Version>) {
        if let Some(recent) = self.change(key) {
            recent.floor = recent.floor.max(changed_at);
            recent.in_doubt |= changed_at.is_none();
        }
    }

    pub fn note_read(&mut self, key: &K, found: &Known<V>) {
        if !self.lag.is_zero() && self.reads.get(key).is_none_or(|recent| recent.newest.version < found.version) {
            self.reads.make_room(self.lag);
            self.reads.arrive(key).newest.advance(found);
        }
    }

    /// Changes were missed. With `versions_restart`, those that were seen no longer count either.
    pub fn note_gap(&mut self, versions_restart: bool) {
        let fresh = Self::new(self.lag);
        if versions_restart {
            *self = fresh;
        } else {
            self.blind_since = fresh.blind_since;
        }
    }

    /// The state as of a load that starts now.
    pub fn recall(&mut self, key: &K) -> Recent<V> {
        let mut all = Recent::NOTHING;
        if self.lag.is_zero() {
            return all;
        }
        all.in_doubt = self.blind_since.is_some_and(|since| since.elapsed() <= self.lag);
        for memory in [&mut self.changes, &mut self.reads] {
            memory.expire(self.lag);
            if let Some(recent) = memory.get(key) {
                all.newest.advance(&recent.newest);
                all.floor = all.floor.max(recent.floor);
                all.in_doubt |= recent.in_doubt;
            }
        }
        all
    }
}
