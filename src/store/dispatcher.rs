use std::sync::Arc;

use super::KeyTest;
use crate::cache::{Cache, Clear, Known};
use crate::hub::{Delivery, delivery};
use crate::stream::{Broadcast, Buffer, Watchers};
use crate::{Commit, Key, StoreEvent, VersionedMapEvent};

/// Where every change to a store enters: the hot set first, then watchers, then subscribers.
pub(crate) struct Dispatcher<K, V> {
    pub cache: Arc<Cache<K, V>>,
    pub watchers: Arc<Watchers<K>>,
    pub broadcast: Broadcast<K, V>,
    exact_keys: Option<KeyTest<K>>,
}

impl<K: Key, V: Send + Sync + 'static> Dispatcher<K, V> {
    pub fn new(cache: Arc<Cache<K, V>>, buffer: Buffer, exact_keys: Option<KeyTest<K>>) -> Self {
        Self { cache, watchers: Arc::new(Watchers::new()), broadcast: Broadcast::new(buffer), exact_keys }
    }

    /// Whether every change that matters to the key names it. If not, its row may be stored under another
    /// spelling. So it is cached only while it has a row under its own.
    pub fn is_exact(&self, key: &K) -> bool {
        self.exact_keys.as_ref().is_none_or(|is_exact| is_exact(key))
    }

    /// `None` for a removal that may only be a change of spelling.
    fn known_from(&self, delta: &VersionedMapEvent<K, V>) -> Option<Known<V>> {
        (delta.value().is_some() || self.is_exact(delta.key())).then(|| Known::of_delta(delta))
    }

    /// Takes an item of a feed that serves this store alone.
    pub fn follow(self: &Arc<Self>, event: &StoreEvent<K, V>) {
        delivery::deliver(&mut [self.followed(vec![event.clone()])]);
    }

    /// This store's share of a followed commit.
    pub fn followed(self: &Arc<Self>, events: Vec<StoreEvent<K, V>>) -> impl Delivery + use<K, V> {
        Followed { dispatcher: Arc::clone(self), events }
    }

    fn apply(&self, event: &StoreEvent<K, V>) {
        match event {
            StoreEvent::Commit(commit) => {
                let mut rejected = 0;
                for delta in commit.deltas() {
                    match self.known_from(delta) {
                        Some(known) => rejected += u64::from(!self.cache.hot_set.apply(delta.key(), &known)),
                        None => self.cache.hot_set.invalidate(delta.key(), Some(delta.version())),
                    }
                }
                if rejected > 0 {
                    self.cache.telemetry.rejected_deltas.add(rejected);
                }
                self.invalidate_unavailable(commit);
            }
            StoreEvent::Lagged | StoreEvent::Reset => {
                let lagged = matches!(event, StoreEvent::Lagged);
                tracing::warn!(store = &*self.cache.settings.name, lagged, "reset");
                self.cache.telemetry.resets.add(1);
                self.cache.hot_set.clear(if lagged { Clear::Gap } else { Clear::Reset });
            }
            StoreEvent::Checkpoint(_) => {}
        }
    }

    fn announce(&self, event: &StoreEvent<K, V>) {
        match event {
            StoreEvent::Commit(commit) => self.watchers.wake(commit.keys()),
            StoreEvent::Lagged | StoreEvent::Reset => self.watchers.reread(None),
            // Subscribers take checkpoints from the feed's progress.
            StoreEvent::Checkpoint(_) => return,
        }
        self.publish(event);
    }

    /// Applies the store's own commit, whose deltas' keys are pinned.
    pub fn admit(&self, commit: &Commit<K, V>) {
        for delta in commit.deltas() {
            let known = self.known_from(delta);
            self.cache.hot_set.unpin(delta.key(), known.as_ref());
            if known.is_none() {
                self.cache.hot_set.invalidate(delta.key(), Some(delta.version()));
            }
        }
        self.invalidate_unavailable(commit);
    }

    fn invalidate_unavailable(&self, commit: &Commit<K, V>) {
        for (key, version) in commit.unavailable() {
            self.cache.hot_set.invalidate(key, Some(*version));
        }
    }

    pub fn publish(&self, event: &StoreEvent<K, V>) {
        let lags = self.broadcast.send(event);
        if lags > 0 {
            self.cache.telemetry.subscriber_lags.add(lags);
        }
    }

    pub fn invalidate(&self, key: &K) {
        self.cache.hot_set.invalidate(key, None);
        self.watchers.reread(Some(key));
    }

    /// Has everything that was read from the database read again. Subscribers missed nothing.
    pub fn reread_all(&self, why: Clear) {
        self.cache.hot_set.clear(why);
        self.watchers.reread(None);
        self.broadcast.restart_views();
    }

    /// Ends every stream.
    pub fn close(&self) {
        self.watchers.close();
        self.broadcast.close();
    }
}

struct Followed<K, V> {
    dispatcher: Arc<Dispatcher<K, V>>,
    events: Vec<StoreEvent<K, V>>,
}

impl<K: Key, V: Send + Sync + 'static> Delivery for Followed<K, V> {
    fn apply(&mut self) {
        self.events.iter().for_each(|event| self.dispatcher.apply(event));
    }

    fn announce(&mut self) {
        self.events.iter().for_each(|event| self.dispatcher.announce(event));
    }
}
