//! The cached entries and the version gate. Synchronous, with no I/O.
//!
//! Entries live in lock-striped tables, beside a record of the loads and commits in flight, so
//! one lock orders everything that happens to a key. Moka holds a ticket for each entry and
//! decides which stay. It can only cause an eviction, which is always safe, and it is never
//! called with a stripe locked, so its listener may take that lock.

mod backstop;
mod in_flight;
mod known;
mod stripe;
mod window;

use std::borrow::Borrow;
use std::hash::{BuildHasher, Hash};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use moka::notification::RemovalCause;
use tokio::time::Instant;

use self::stripe::{Admission, Stripe};
use super::Stats;
use crate::sync::{Hasher, Mutex, MutexGuard, lock_in_callback};
use crate::{Key, Version};
pub(crate) use backstop::{DEFAULT_MAX_AGE, MaxAge, count_ticks};
pub(crate) use in_flight::Flight;
pub(crate) use known::Known;

/// Unit tests explore interleavings, and each stripe adds steps to a clear.
const STRIPES: usize = if cfg!(test) { 2 } else { 64 };

pub(crate) type Weigher<K, V> = Box<dyn Fn(&K, Option<&V>) -> u32 + Send + Sync>;

pub(crate) struct Bounds<K, V> {
    /// Entries, or total weight if there is a weigher.
    pub capacity: u64,
    pub weigher: Option<Weigher<K, V>>,
    pub max_age: MaxAge,
    pub replica_lag: Duration,
}

/// Stands for an entry in Moka, which knows it by its key's hash.
#[derive(Clone, Copy)]
struct Ticket {
    stamp: u64,
    weight: u32,
}

/// Counts clears. What was read before one must not be cached after it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Epoch(u64);

/// Why the hot set is emptied.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Clear {
    /// Changes may have been missed. Versions go on rising.
    Gap,
    /// Versions may also have gone back.
    Reset,
}

#[repr(align(128))]
struct Padded<T>(Mutex<T>);

pub(crate) struct HotSet<K, V> {
    stripes: Arc<[Padded<Stripe<K, V>>]>,
    residency: moka::sync::Cache<u64, Ticket, Hasher>,
    hasher: Hasher,
    weigher: Option<Weigher<K, V>>,
    /// Rises before a clear begins; each stripe takes it on as it is cleared.
    epoch: AtomicU64,
    /// When a load or an own commit last stored an entry. Those can be ahead of the feed.
    ahead_at: parking_lot::Mutex<Option<Instant>>,
}

/// What a read may take in place of a load of its own.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Trust {
    /// Any entry that is not due and any load in flight, since the feed keeps both up to date.
    All,
    /// A due entry too.
    AnyAge,
    /// An entry or a load in flight, if the load began within this time.
    LoadedWithin(Duration),
    /// No entry and no load in flight, which may have begun before the reader's own write.
    Nothing,
}

/// What a read that found no usable entry does next.
pub(crate) enum Miss<V> {
    /// An entry arrived meanwhile.
    Found(Known<V>),
    /// Load the key, then `settle` or `abandon` the flight.
    Lead(Arc<Flight<V>>),
    /// Wait for another read's load.
    Join(Arc<Flight<V>>),
}

fn stripe_index(hash: u64) -> usize {
    // The tables use the lowest and the highest bits.
    (hash >> 40) as usize % STRIPES
}

impl<K: Key, V: Send + Sync + 'static> HotSet<K, V> {
    pub fn new(bounds: Bounds<K, V>) -> Self {
        let hasher = Hasher::default();
        let stripes: Arc<[_]> =
            (0..STRIPES).map(|_| Padded(Mutex::new(Stripe::new(&bounds, hasher.clone())))).collect();
        let evict_from = Arc::downgrade(&stripes);
        let mut residency = moka::sync::Cache::builder()
            .max_capacity(bounds.capacity)
            .weigher(|_, ticket: &Ticket| ticket.weight)
            .eviction_listener(move |hash: Arc<u64>, ticket: Ticket, _: RemovalCause| {
                if let Some(stripes) = evict_from.upgrade() {
                    lock_in_callback(&stripes[stripe_index(*hash)].0).evict(*hash, ticket.stamp);
                }
            });
        if let Some(max_age) = bounds.max_age.exact() {
            residency = residency.time_to_live(max_age);
        }
        let residency = residency.build_with_hasher(Hasher::default());
        Self { stripes, residency, hasher, weigher: bounds.weigher, epoch: AtomicU64::new(0), ahead_at: None.into() }
    }

    #[inline]
    fn lock<Q: Hash + ?Sized>(&self, key: &Q) -> (u64, MutexGuard<'_, Stripe<K, V>>) {
        let hash = self.hasher.hash_one(key);
        (hash, self.stripes[stripe_index(hash)].0.lock())
    }

    /// Changes a key's stripe, then tells Moka of the entry that this stored, if any.
    fn update<T>(&self, key: &K, change: impl FnOnce(&mut Stripe<K, V>, u64) -> T) -> T {
        let (hash, mut stripe) = self.lock(key);
        let result = change(&mut stripe, hash);
        let admission = stripe.admission.take().map(|admission| (admission, std::mem::take(&mut stripe.uses)));
        drop(stripe);
        if let Some((Admission { stamp, value }, uses)) = admission {
            for used in uses.hashes() {
                self.residency.get(used);
            }
            let weight = self.weigher.as_ref().map_or(1, |weigh| {
                // A panic here could stop a commit halfway through publishing.
                catch_unwind(AssertUnwindSafe(|| weigh(key, value.as_deref()).max(1))).unwrap_or(u32::MAX)
            });
            self.residency.insert(hash, Ticket { stamp, weight });
            if self.weigher.is_some() {
                // Moka evicts in batches, and a batch of heavy values could be many times the bound.
                self.residency.run_pending_tasks();
            }
        }
        result
    }

    #[inline]
    pub fn get<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        let (hash, mut stripe) = self.lock(key);
        stripe.hit(hash, key, Trust::All)
    }

    pub fn get_if_trusted<Q: Hash + Eq + ?Sized>(&self, key: &Q, trust: Trust) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        let (hash, mut stripe) = self.lock(key);
        stripe.trusts_entry(key, trust).then(|| stripe.hit(hash, key, trust))?
    }

    pub fn miss(&self, key: &K, trust: Trust) -> Miss<V> {
        // Moka admits by how often a key was asked for.
        self.residency.get(&self.hasher.hash_one(key));
        self.update(key, |stripe, hash| {
            let is_usable = stripe.trusts_entry(key, trust) && (trust == Trust::AnyAge || !stripe.is_due(hash, key));
            match is_usable.then(|| stripe.peek(hash, key)).flatten() {
                Some(known) => Miss::Found(known),
                None => stripe.join_or_start_load(key, trust),
            }
        })
    }

    /// Ends a load with the newer of its result and what happened meanwhile. `None` if the two
    /// cannot be ordered, so that the key must be loaded again.
    pub fn settle(&self, key: &K, flight: &Arc<Flight<V>>, loaded: Known<V>) -> Option<Known<V>> {
        self.go_ahead();
        self.update(key, |stripe, hash| stripe.settle(hash, key, flight, loaded))
    }

    /// Ends a load whose result cannot be merged with anything. It drops the entry, and overtakes any other load.
    /// `loaded` is stored if the load was shared, and was not overtaken itself.
    pub fn replace(&self, key: &K, flight: Option<&Arc<Flight<V>>>, loaded: Option<&Known<V>>) {
        self.update(key, |stripe, hash| stripe.replace(hash, key, flight, loaded));
    }

    /// Drops the entry, and leaves its load alone.
    pub fn evict(&self, key: &K) {
        self.update(key, |stripe, hash| stripe.remove(hash, key));
    }

    pub fn abandon(&self, key: &K, flight: &Arc<Flight<V>>) {
        self.lock(key).1.in_flight.end_load(key, flight);
    }

    /// Stops reads from joining a load that has stalled, say because its leader is not being polled.
    pub fn give_up_on_load(&self, key: &K) {
        self.lock(key).1.in_flight.cut_off_flight(key);
    }

    /// Applies a change to a resident key and to whatever is in flight for it. It never adds a key.
    /// False if the entry was already as new.
    pub fn apply(&self, key: &K, change: &Known<V>) -> bool {
        self.update(key, |stripe, hash| stripe.apply(hash, key, change))
    }

    /// Applies what a scan or other direct read found, so that no later read is older. Gives the
    /// newest state known, which differs only if the read may have lagged.
    pub fn observe(&self, key: &K, found: Known<V>, since: Epoch) -> Known<V> {
        self.go_ahead();
        self.update(key, |stripe, hash| stripe.observe(hash, key, found, since))
    }

    /// Drops a key that changed at this version, or at an unknown one.
    pub fn invalidate(&self, key: &K, changed_at: Option<Version>) {
        self.update(key, |stripe, hash| stripe.invalidate(hash, key, changed_at));
    }

    pub fn clear(&self, why: Clear) {
        let epoch = Epoch(self.epoch.fetch_add(1, Ordering::SeqCst) + 1);
        self.residency.invalidate_all();
        for stripe in self.stripes.iter() {
            let entries = stripe.0.lock().clear(epoch, why);
            drop(entries);
        }
    }

    /// Takes the count of [`count_ticks`].
    pub fn tick(&self, now: u32) {
        self.stripes.iter().for_each(|stripe| stripe.0.lock().tick = now);
    }

    fn go_ahead(&self) {
        let mut ahead_at = self.ahead_at.lock();
        *ahead_at = Some(Instant::now());
    }

    /// Once the feed has passed this, no entry that was read before this call is ahead of it.
    pub fn ahead_at(&self) -> Option<Instant> {
        *self.ahead_at.lock()
    }

    pub fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(Ordering::SeqCst))
    }

    /// Starts tracking a key that a transaction is about to commit. End with `unpin`.
    pub fn pin(&self, key: &K) {
        self.lock(key).1.in_flight.pin(key);
    }

    /// Ends a pin, with the change if it committed. That enters the hot set.
    pub fn unpin(&self, key: &K, committed: Option<&Known<V>>) {
        self.go_ahead();
        self.update(key, |stripe, hash| stripe.unpin(hash, key, committed));
    }

    /// Starts or ends a time in which a key is not cached, as a commit to it may yet land.
    pub fn set_in_doubt(&self, key: &K, in_doubt: bool) {
        self.update(key, |stripe, hash| {
            stripe.in_flight.set_in_doubt(key, in_doubt);
            stripe.invalidate(hash, key, None);
        });
    }

    /// The entry, unless a commit to it is in flight. Does not count as a use.
    pub fn settled_entry(&self, key: &K) -> Option<Known<V>> {
        let (hash, stripe) = self.lock(key);
        stripe.peek(hash, key).filter(|_| !stripe.in_flight.is_pinned(key))
    }

    /// False while a replica may lack a change to the key that no delta will bring.
    pub fn would_cache_load(&self, key: &K) -> bool {
        self.lock(key).1.would_cache_load(key)
    }

    /// Up to `count` resident keys, from a random place.
    pub fn sample(&self, count: usize) -> Vec<K> {
        let first = fastrand::usize(..STRIPES);
        let mut keys = Vec::new();
        for offset in 0..STRIPES {
            self.stripes[(first + offset) % STRIPES].0.lock().sample(count - keys.len(), &mut keys);
        }
        keys
    }

    pub fn add_to(&self, stats: &mut Stats) {
        self.residency.run_pending_tasks();
        self.stripes.iter().for_each(|stripe| stripe.0.lock().add_to(stats));
    }
}
