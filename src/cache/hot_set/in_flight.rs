//! What is in flight for a stripe's keys, whether or not they are resident.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio::time::Instant;

use super::window::Recent;
use super::{Epoch, Known, Miss, Trust};
use crate::{Key, Result};

/// One load, shared by the reads that wait for it.
pub(crate) struct Flight<V> {
    pub(super) epoch: Epoch,
    pub(super) began: Instant,
    /// The store may go by the entry's age, so `began` is to be kept with it.
    pub(super) dates_entry: bool,
    /// Since it began, another load has given an answer with no version, and may have read later.
    /// Changes only under the stripe's lock.
    pub(super) is_overtaken: AtomicBool,
    /// What a lagging replica may have lacked when the load began.
    pub(super) recent: Recent<V>,
    /// The newest change seen since the load began.
    pub(super) newest: Mutex<Known<V>>,
    /// `None` tells the waiters to start over.
    pub result: SetOnce<Option<Result<Known<V>>>>,
    /// Where a load may have to queue, those who wait for it subscribe to this.
    pub readers: watch::Sender<()>,
}

impl<V> Flight<V> {
    pub fn is_overtaken(&self) -> bool {
        self.is_overtaken.load(Ordering::Relaxed)
    }
}

/// Commits to one key that are about to be sent or published.
pub(super) struct Pin<V> {
    count: usize,
    /// The newest change seen meanwhile, or `None` after one that has no version.
    newest: Option<Known<V>>,
}

pub(super) struct InFlight<K, V> {
    flights: HashMap<K, Arc<Flight<V>>>,
    pins: HashMap<K, Pin<V>>,
    doubts: HashMap<K, usize>,
}

/// Keeps one large batch from holding memory for good.
fn release_if_empty<K, T>(map: &mut HashMap<K, T>) {
    if map.is_empty() && map.capacity() > 64 {
        *map = HashMap::default();
    }
}

impl<K: Key, V> InFlight<K, V> {
    pub fn new() -> Self {
        Self { flights: HashMap::default(), pins: HashMap::default(), doubts: HashMap::default() }
    }

    /// Joins the key's load, or else starts one. That cuts off a load that is too old to trust.
    pub fn join_or_start_load(&mut self, key: &K, trust: Trust, new: impl FnOnce() -> Flight<V>) -> Miss<V> {
        // With the feed down, a slow load would give a late reader the row as it was long ago.
        let is_trusted = |flight: &&Arc<Flight<V>>| match trust {
            Trust::All | Trust::AnyAge => true,
            Trust::LoadedWithin(bound) => flight.began.elapsed() <= bound,
            Trust::Nothing => false,
        };
        if let Some(flight) = self.flights.get(key).filter(is_trusted) {
            return Miss::Join(Arc::clone(flight));
        }
        let flight = Arc::new(new());
        self.flights.insert(key.clone(), Arc::clone(&flight));
        Miss::Lead(flight)
    }

    /// Removes the flight. False if it was cut off earlier, and so has missed changes.
    pub fn end_load(&mut self, key: &K, flight: &Arc<Flight<V>>) -> bool {
        let current = self.flights.get(key).is_some_and(|other| Arc::ptr_eq(other, flight));
        if current {
            self.flights.remove(key);
            release_if_empty(&mut self.flights);
        }
        current
    }

    /// Lets the next read start a load of its own.
    pub fn cut_off_flight(&mut self, key: &K) {
        self.flights.remove(key);
    }

    pub fn note(&mut self, key: &K, change: &Known<V>) {
        if let Some(flight) = self.flights.get(key) {
            flight.newest.lock().advance(change);
        }
        if let Some(Pin { newest: Some(newest), .. }) = self.pins.get_mut(key) {
            newest.advance(change);
        }
    }

    /// A load's answer has no version, as "no row" has none. So no value in flight can be ordered against it.
    pub fn note_unordered(&mut self, key: &K) {
        if let Some(flight) = self.flights.get(key) {
            flight.is_overtaken.store(true, Ordering::Relaxed);
        }
        if let Some(pin) = self.pins.get_mut(key) {
            pin.newest = None;
        }
    }

    /// The key changed in a way that cannot be ordered against what is in flight.
    pub fn lose_track(&mut self, key: &K) {
        self.cut_off_flight(key);
        if let Some(pin) = self.pins.get_mut(key) {
            pin.newest = None;
        }
    }

    pub fn lose_track_of_all(&mut self) {
        self.flights.clear();
        self.pins.values_mut().for_each(|pin| pin.newest = None);
    }

    pub fn pin(&mut self, key: &K) {
        self.pins.entry(key.clone()).or_insert(Pin { count: 0, newest: Some(Known::ABSENT) }).count += 1;
    }

    /// The newest change seen while pinned, or `None` if track was lost.
    pub fn unpin(&mut self, key: &K) -> Option<Known<V>> {
        let pin = self.pins.get_mut(key)?;
        pin.count -= 1;
        if pin.count > 0 {
            return pin.newest.clone();
        }
        let newest = self.pins.remove(key)?.newest;
        release_if_empty(&mut self.pins);
        newest
    }

    pub fn is_pinned(&self, key: &K) -> bool {
        self.pins.contains_key(key)
    }

    pub fn set_in_doubt(&mut self, key: &K, in_doubt: bool) {
        let count = self.doubts.remove(key).unwrap_or(0);
        let count = if in_doubt { count + 1 } else { count.saturating_sub(1) };
        if count > 0 {
            self.doubts.insert(key.clone(), count);
        }
    }

    pub fn is_in_doubt(&self, key: &K) -> bool {
        self.doubts.contains_key(key)
    }
}
