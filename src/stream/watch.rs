//! Watching one key. A change only wakes its watchers, which then read through the store.

use std::sync::Arc;

use foldhash::HashMap;
use futures::Stream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::Read;
use crate::cache::{Known, Sighting, Watch, keep_watching};
use crate::sync::Mutex;
use crate::{Key, Result, Versioned};

pub(crate) struct Watchers<K> {
    /// So that a commit costs nothing for watchers of other keys. `None` once closed.
    by_key: Mutex<Option<HashMap<K, Watched>>>,
    /// For watchers of a key that a change may name by another spelling.
    any_change: watch::Sender<()>,
}

struct Watched {
    /// Counts the times that the version may have stayed while the value changed.
    rereads: watch::Sender<u64>,
    watchers: usize,
}

impl<K: Key> Watchers<K> {
    pub fn new() -> Self {
        Self { by_key: Mutex::new(Some(HashMap::default())), any_change: watch::Sender::new(()) }
    }

    pub fn wake<'a>(&self, keys: impl Iterator<Item = &'a K>) {
        if let Some(watched) = self.by_key.lock().as_ref().filter(|watched| !watched.is_empty()) {
            self.any_change.send_replace(());
            keys.filter_map(|key| watched.get(key)).for_each(|key| key.rereads.send_modify(|_| {}));
        }
    }

    /// Wakes the watchers of one key, or of all, and has them yield even an unchanged version.
    pub fn reread(&self, key: Option<&K>) {
        let Some(watched) = &*self.by_key.lock() else { return };
        self.any_change.send_replace(());
        let reread = |key: &Watched| key.rereads.send_modify(|rereads| *rereads += 1);
        match key {
            Some(key) => watched.get(key).into_iter().for_each(reread),
            None => watched.values().for_each(reread),
        }
    }

    pub fn close(&self) {
        self.by_key.lock().take();
    }
}

struct WatchedKey<K: Key> {
    watchers: Arc<Watchers<K>>,
    key: K,
    rereads: watch::Receiver<u64>,
}

impl<K: Key> WatchedKey<K> {
    fn new(watchers: Arc<Watchers<K>>, key: K) -> Self {
        let rereads = match &mut *watchers.by_key.lock() {
            Some(watched) => {
                let new = || Watched { rereads: watch::Sender::new(0), watchers: 0 };
                let watched = watched.entry(key.clone()).or_insert_with(new);
                watched.watchers += 1;
                watched.rereads.subscribe()
            }
            None => watch::channel(0).1,
        };
        Self { watchers, key, rereads }
    }
}

impl<K: Key> Drop for WatchedKey<K> {
    fn drop(&mut self) {
        if let Some(all) = &mut *self.watchers.by_key.lock()
            && let Some(watched) = all.get_mut(&self.key)
        {
            watched.watchers -= 1;
            if watched.watchers == 0 {
                all.remove(&self.key);
            }
        }
    }
}

struct KeyWatch<K: Key, V> {
    registration: WatchedKey<K>,
    store: Arc<dyn Read<K, V>>,
    /// The entry and the count of rereads of the last item, unless that was an error. The inner `None` is no value.
    given: Option<Option<(Versioned<V>, u64)>>,
    read_at: Instant,
    /// Set while the key may have a row under another spelling.
    any_change: Option<watch::Receiver<()>>,
    confirmation: Confirmation,
}

/// A replica may lack what woke the watch, and nothing would wake it again. So one `replica_lag` after a load, it
/// reads past the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Confirmation {
    Needless,
    Awaited,
    Due,
}

pub(crate) fn watch<K: Key, V: Send + Sync + 'static>(
    watchers: Arc<Watchers<K>>,
    store: Arc<dyn Read<K, V>>,
    key: K,
) -> impl Stream<Item = Result<Option<Versioned<V>>>> + Send + Unpin + 'static {
    let (registration, confirmation) = (WatchedKey::new(watchers, key), Confirmation::Needless);
    keep_watching(KeyWatch {
        registration,
        store,
        given: None,
        read_at: Instant::now(),
        any_change: None,
        confirmation,
    })
}

impl<K: Key, V: Send + Sync + 'static> Watch for KeyWatch<K, V> {
    type Item = Option<Versioned<V>>;

    async fn read(&mut self) -> Option<Sighting<Self::Item>> {
        // Marked as seen first, so that a change during the read wakes it again.
        let (rereads, key) = (*self.registration.rereads.borrow_and_update(), &self.registration.key);
        let (store, cache) = (Arc::clone(&self.store), self.store.cache());
        self.any_change = (!store.is_exact(key)).then(|| self.registration.watchers.any_change.subscribe());
        let (read, may_lag) = match cache.hit(key) {
            Some(known) => (Ok(known), false),
            // Only a plain load finds a row under another spelling.
            None if self.confirmation == Confirmation::Due && self.any_change.is_some() => {
                (store.read_through(key.clone()).await, false)
            }
            None if self.confirmation == Confirmation::Due => {
                (store.afresh(vec![key.clone()]).await.and_then(|mut one| one.remove(0)), false)
            }
            None => (store.read_through(key.clone()).await, !cache.settings.replica_lag.is_zero()),
        };
        self.read_at = Instant::now();
        // It is cached only under the row's own spelling, which changes name.
        self.any_change.take_if(|_| cache.hot_set.settled_entry(key).is_some());
        self.confirmation = if may_lag { Confirmation::Awaited } else { Confirmation::Needless };
        match read.map(Known::into_entry) {
            Ok(entry) => {
                let is_news = match (self.given.replace(entry.clone().map(|entry| (entry, rereads))), &entry) {
                    (Some(Some((then, rereads_then))), Some(now)) => {
                        (then.version, rereads_then) != (now.version, rereads)
                            || !Arc::ptr_eq(&then.value, &now.value) && self.store.differ(&then.value, &now.value)
                    }
                    (then, now) => !matches!((then, now), (Some(None), None)),
                };
                Some(Sighting { news: is_news.then_some(Ok(entry)), may_pass: false })
            }
            Err(_) if cache.tasks.are_stopped() => None,
            Err(error) => {
                self.given = None;
                // An undecodable value stays so until it changes.
                Some(Sighting { may_pass: !error.is_undecodable(), news: Some(Err(error)) })
            }
        }
    }

    async fn until_due(&mut self) -> bool {
        let (cache, read_at) = (self.store.cache(), self.read_at);
        let too_old = async {
            // The default is spread, like the entries' own ages.
            let spread = cache.settings.max_age.backstop().map(|age| age.mul_f64(0.5 + fastrand::f64() / 2.0));
            tokio::time::sleep_until(read_at + cache.settings.max_age.exact().or(spread)?).await;
            Some(())
        };
        let lag = async { tokio::time::sleep(cache.settings.replica_lag).await };
        let any_change = async { self.any_change.as_mut()?.changed().await.ok() };
        tokio::select! {
            biased;
            changed = self.registration.rereads.changed() => return changed.is_ok(),
            Some(()) = any_change => {}
            () = lag, if self.confirmation == Confirmation::Awaited => self.confirmation = Confirmation::Due,
            () = cache.until_in_doubt(read_at) => {}
            Some(()) = too_old => {}
        }
        true
    }
}
