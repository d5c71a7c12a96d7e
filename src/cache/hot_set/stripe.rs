//! The rules of the version gate, for the keys under one lock.
//!
//! The invariant: what a read is given is never older than a change that this stripe had been told of when the
//! read began.
//!
//! Comparing a change with the cached entry is not enough for that. A load reads its row at some moment, and
//! arrives later. By then a newer change may have come while the key was not cached, or its entry may have been
//! evicted. So each change is also noted on the key's load and pin in flight, and those end with the newer of the two.
//!
//! | A key is known as | Version | Ordered against |
//! |---|---|---|
//! | a value | its write's | any other version |
//! | a tombstone | its removal's | the same, which is why a slow load cannot undo a removal |
//! | no row | none | nothing: the row may be yet to come, or deleted and pruned |
//!
//! Where two states cannot be ordered, neither is kept, and the key is loaded again. That is always safe.

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use foldhash::HashMap;
use hashbrown::HashTable;
use parking_lot::Mutex;
use tokio::sync::{SetOnce, watch};
use tokio::time::Instant;

use super::backstop::due_tick;
use super::in_flight::InFlight;
use super::window::Window;
use super::{Bounds, Clear, Epoch, Flight, Known, Miss, Trust};
use crate::cache::Stats;
use crate::sync::Hasher;
use crate::{Key, Version};

/// Hits that Moka has yet to hear of, by their keys' hashes.
///
/// Telling Moka costs many times the hit, and matters only when entries compete for room. So hits
/// wait here for the next admission, and an entry is noted again only after half the stripe has turned over.
#[derive(Default)]
pub(super) struct Uses {
    hashes: [u64; 16],
    count: usize,
}

impl Uses {
    pub fn hashes(&self) -> &[u64] {
        &self.hashes[..self.count]
    }
}

pub(super) struct Slot<K, V> {
    key: K,
    value: Option<Arc<V>>,
    /// Flattens `Option<Version>`, to save eight bytes an entry.
    version: Version,
    has_version: bool,
    /// The stripe's admissions when a hit was last noted.
    noted_at: u32,
    /// Ties the entry to its ticket. With an exact maximum age, it is also the time of storing.
    /// Otherwise its upper half is the tick at which the entry is due.
    stamp: u64,
}

impl<K, V> Slot<K, V> {
    fn version(&self) -> Option<Version> {
        self.has_version.then_some(self.version)
    }

    #[inline]
    fn is_due(&self, tick: u32) -> bool {
        // The tick stays 0 without a backstop.
        tick > 0 && (self.stamp >> 32) as u32 <= tick
    }

    fn known(&self) -> Known<V> {
        Known { value: self.value.clone(), version: self.version() }
    }
}

/// An entry that Moka has yet to hear of.
pub(super) struct Admission<V> {
    pub stamp: u64,
    pub value: Option<Arc<V>>,
}

pub(super) struct Stripe<K, V> {
    slots: HashTable<Slot<K, V>>,
    admissions: u32,
    hits: u64,
    pub tick: u32,
    pub uses: Uses,
    /// The maximum age, and the instant that stamps count from.
    expiry: Option<(Duration, Instant)>,
    /// A new value changes an entry's weight or age, so it needs a new ticket.
    readmit_on_change: bool,
    last_stamp: u64,
    evictions: u64,
    hasher: Hasher,
    /// When each resident key's last load began. A delta does not count, since it may be a late one.
    /// Apart from the slots, which stay small for the many stores that never fill this.
    loaded_at: HashMap<K, Instant>,
    window: Window<K, V>,
    epoch: Epoch,
    /// The epoch that the last reset began. Versions from before it cannot be compared with today's.
    last_reset: Epoch,
    pub in_flight: InFlight<K, V>,
    pub admission: Option<Admission<V>>,
}

fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

#[inline]
fn is_expired(stamp: u64, expiry: Option<(Duration, Instant)>) -> bool {
    expiry.is_some_and(|(max_age, origin)| nanos(origin.elapsed()).saturating_sub(stamp) >= nanos(max_age))
}

impl<K: Key, V> Stripe<K, V> {
    pub fn new(bounds: &Bounds<K, V>, hasher: Hasher) -> Self {
        Self {
            slots: HashTable::new(),
            admissions: 0,
            uses: Uses::default(),
            hits: 0,
            tick: 0,
            expiry: bounds.max_age.exact().map(|max_age| (max_age, Instant::now())),
            readmit_on_change: bounds.max_age.exact().is_some() || bounds.weigher.is_some(),
            last_stamp: 0,
            evictions: 0,
            hasher,
            loaded_at: HashMap::default(),
            window: Window::new(bounds.replica_lag),
            epoch: Epoch(0),
            last_reset: Epoch(0),
            in_flight: InFlight::new(),
            admission: None,
        }
    }

    #[inline]
    pub fn hit<Q: Eq + ?Sized>(&mut self, hash: u64, key: &Q, trust: Trust) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        let turnover = self.slots.len() / 2;
        let slot = self.slots.find_mut(hash, |slot| slot.key.borrow() == key)?;
        if is_expired(slot.stamp, self.expiry) || slot.is_due(self.tick) && trust != Trust::AnyAge {
            return None;
        }
        self.hits += 1;
        if let Some(free) = self.uses.hashes.get_mut(self.uses.count)
            && self.admissions.wrapping_sub(slot.noted_at) as usize > turnover
        {
            (*free, slot.noted_at) = (hash, self.admissions);
            self.uses.count += 1;
        }
        Some(slot.known())
    }

    pub fn trusts_entry<Q: Hash + Eq + ?Sized>(&self, key: &Q, trust: Trust) -> bool
    where
        K: Borrow<Q>,
    {
        match trust {
            Trust::All | Trust::AnyAge => true,
            Trust::LoadedWithin(limit) => self.loaded_at.get(key).is_some_and(|began| began.elapsed() <= limit),
            Trust::Nothing => false,
        }
    }

    pub fn peek(&self, hash: u64, key: &K) -> Option<Known<V>> {
        let slot = self.slots.find(hash, |slot| slot.key == *key)?;
        (!is_expired(slot.stamp, self.expiry)).then(|| slot.known())
    }

    pub fn is_due(&self, hash: u64, key: &K) -> bool {
        self.slots.find(hash, |slot| slot.key == *key).is_some_and(|slot| slot.is_due(self.tick))
    }

    pub fn would_cache_load(&mut self, key: &K) -> bool {
        !self.window.recall(key).in_doubt
    }

    pub fn join_or_start_load(&mut self, key: &K, trust: Trust) -> Miss<V> {
        let (window, epoch) = (&mut self.window, self.epoch);
        self.in_flight.join_or_start_load(key, trust, || Flight {
            epoch,
            began: Instant::now(),
            dates_entry: !matches!(trust, Trust::All | Trust::AnyAge),
            is_overtaken: AtomicBool::new(false),
            recent: window.recall(key),
            newest: Mutex::new(Known::ABSENT),
            result: SetOnce::new(),
            readers: watch::Sender::new(()),
        })
    }

    /// Ends a load with the state to give its readers, or `None` if the key must be loaded again.
    pub fn settle(&mut self, hash: u64, key: &K, flight: &Arc<Flight<V>>, mut loaded: Known<V>) -> Option<Known<V>> {
        // A load that was cut off has missed changes since. Its readers all came before that, so it
        // may answer them, but it must not be cached.
        let tracked = self.in_flight.end_load(key, flight);
        if flight.epoch != self.epoch {
            // A clear came during the load, and versions may have gone back.
            return None;
        }
        let (meanwhile, recent) = (flight.newest.lock(), &flight.recent);
        if loaded.version.max(meanwhile.version).max(recent.newest.version) < recent.floor {
            // The replica lacks a change that was announced without its value.
            return None;
        }
        if loaded.version.is_some() {
            // A change that arrived during the load wins: the load's snapshot may predate it.
            loaded.advance(&meanwhile);
            loaded.advance(&recent.newest);
            if loaded.value.is_some() && flight.is_overtaken() {
                // The earlier load may have read later, so this row may be one that was since deleted.
                return None;
            }
            self.window.note_read(key, &loaded);
            if !tracked {
                // No later read may be older than this answer.
                self.advance(hash, key, &loaded);
                return Some(loaded);
            }
            // A commit that is about to be published may be older than what the load saw.
            self.in_flight.note(key, &loaded);
        } else if meanwhile.value.is_some() {
            // That upsert either came after the load, or is a late copy of one since deleted.
            return None;
        } else if recent.newest.value.is_some() {
            // Most likely the replica lags, but it cannot be proved.
            return Some(recent.newest.clone());
        } else {
            // A value that is on its way, or cached by a later load, may be one that was since deleted.
            self.in_flight.note_unordered(key);
            if !tracked {
                self.remove(hash, key);
                return Some(loaded);
            }
        }
        if recent.in_doubt {
            // The replica may lack a change that no delta will bring.
            self.remove(hash, key);
        } else {
            // Only a load makes an entry young again, since a delta may be a late one.
            if self.is_due(hash, key) {
                self.remove_slot(hash, key);
            }
            // Every change since the load began was noted on it, and is in `loaded`.
            self.store(hash, key, &loaded);
            if flight.dates_entry && self.peek(hash, key).is_some() {
                self.loaded_at.insert(key.clone(), flight.began);
            }
        }
        Some(loaded)
    }

    pub fn replace(&mut self, hash: u64, key: &K, flight: Option<&Arc<Flight<V>>>, loaded: Option<&Known<V>>) {
        let is_newest = flight.is_some_and(|flight| self.in_flight.end_load(key, flight) && !flight.is_overtaken());
        // Cutting that load off would let a second begin, and each would end by cutting off the next.
        self.in_flight.note_unordered(key);
        self.remove(hash, key);
        if let Some(loaded) = loaded.filter(|_| is_newest) {
            self.store(hash, key, loaded);
        }
    }

    pub fn apply(&mut self, hash: u64, key: &K, change: &Known<V>) -> bool {
        self.window.note_change(key, change);
        self.advance(hash, key, change)
    }

    fn advance(&mut self, hash: u64, key: &K, change: &Known<V>) -> bool {
        self.in_flight.note(key, change);
        match self.slots.find(hash, |slot| slot.key == *key).map(Slot::version) {
            Some(Some(version)) if Some(version) >= change.version => return false,
            Some(Some(_)) => self.store(hash, key, change),
            // "No row" cannot be ordered against an upsert: only a load can tell which is later.
            Some(None) if change.value.is_some() => self.remove(hash, key),
            Some(None) | None => {}
        }
        true
    }

    pub fn observe(&mut self, hash: u64, key: &K, mut found: Known<V>, since: Epoch) -> Known<V> {
        // A scan that outlasts a mere gap still counts: it may have read later than a load since.
        if since >= self.last_reset {
            found.advance(&self.window.recall(key).newest);
            if found.version.is_some() {
                self.window.note_read(key, &found);
                self.advance(hash, key, &found);
            }
        }
        found
    }

    pub fn invalidate(&mut self, hash: u64, key: &K, changed_at: Option<Version>) {
        let cached = self.slots.find(hash, |slot| slot.key == *key).and_then(Slot::version);
        if changed_at.is_none() || cached < changed_at {
            self.window.note_unknown(key, changed_at);
            self.in_flight.lose_track(key);
            self.remove(hash, key);
        }
    }

    pub fn unpin(&mut self, hash: u64, key: &K, committed: Option<&Known<V>>) {
        let meanwhile = self.in_flight.unpin(key);
        let Some(committed) = committed else { return };
        let Some(mut newest) = meanwhile else {
            // A change with no version came during the commit, and may be the later of the two.
            self.window.note_change(key, committed);
            return self.invalidate(hash, key, committed.version);
        };
        // Another process's later commit can arrive before our COMMIT's reply does.
        newest.advance(committed);
        self.in_flight.note(key, &newest);
        self.window.note_change(key, &newest);
        self.store(hash, key, &newest);
    }

    fn store(&mut self, hash: u64, key: &K, known: &Known<V>) {
        if self.in_flight.is_in_doubt(key) {
            return;
        }
        let (version, has_version) = (known.version.unwrap_or(Version::new(0)), known.version.is_some());
        if !self.readmit_on_change
            && let Some(slot) = self.slots.find_mut(hash, |slot| slot.key == *key)
        {
            (slot.value, slot.version, slot.has_version) = (known.value.clone(), version, has_version);
            return;
        }
        self.remove_slot(hash, key);
        let now = self.expiry.map_or(0, |(_, origin)| nanos(origin.elapsed()));
        self.last_stamp = now.max(self.last_stamp + 1);
        let stamp = match self.expiry {
            Some(_) => self.last_stamp,
            None => u64::from(due_tick(self.tick)) << 32 | u64::from(self.last_stamp as u32),
        };
        self.admissions = self.admissions.wrapping_add(1);
        let slot = Slot {
            key: key.clone(),
            value: known.value.clone(),
            version,
            has_version,
            // Long ago, so that the first hit is noted.
            noted_at: self.admissions.wrapping_sub(u32::MAX / 2),
            stamp,
        };
        self.slots.insert_unique(hash, slot, |slot| self.hasher.hash_one(&slot.key));
        self.admission = Some(Admission { stamp, value: known.value.clone() });
    }

    pub fn remove(&mut self, hash: u64, key: &K) {
        self.loaded_at.remove(key);
        self.remove_slot(hash, key);
    }

    fn remove_slot(&mut self, hash: u64, key: &K) {
        if let Ok(entry) = self.slots.find_entry(hash, |slot| slot.key == *key) {
            entry.remove();
        }
    }

    pub fn evict(&mut self, hash: u64, stamp: u64) {
        if let Ok(entry) = self.slots.find_entry(hash, |slot| slot.stamp == stamp) {
            let (slot, _) = entry.remove();
            if !self.loaded_at.is_empty() {
                self.loaded_at.remove(&slot.key);
            }
            self.evictions += 1;
        }
    }

    /// Gives the entries back, to be dropped outside the lock.
    pub fn clear(&mut self, epoch: Epoch, why: Clear) -> HashTable<Slot<K, V>> {
        self.epoch = self.epoch.max(epoch);
        if why == Clear::Reset {
            self.last_reset = self.last_reset.max(epoch);
        }
        self.in_flight.lose_track_of_all();
        self.window.note_gap(why == Clear::Reset);
        self.loaded_at = HashMap::default();
        std::mem::take(&mut self.slots)
    }

    pub fn sample(&self, count: usize, keys: &mut Vec<K>) {
        let count = count.min(self.slots.len());
        if count > 0 {
            let from_anywhere = self.slots.iter().cycle().skip(fastrand::usize(..self.slots.len()));
            keys.extend(from_anywhere.take(count).map(|slot| slot.key.clone()));
        }
    }

    pub fn add_to(&self, stats: &mut Stats) {
        stats.entries += self.slots.len() as u64;
        stats.hits += self.hits;
        stats.evictions += self.evictions;
    }
}
