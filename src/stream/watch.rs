//! Watching one key. A change only wakes its watchers, which then read through the store.

use std::sync::Arc;

use foldhash::HashMap;
use futures::{Stream, StreamExt};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Read;
use crate::cache::Known;
use crate::sync::Mutex;
use crate::task::Backoff;
use crate::{Key, Result, Versioned};

/// Keyed, so that a commit costs nothing for watchers of other keys. `None` once closed.
pub(crate) struct Watchers<K>(Mutex<Option<HashMap<K, Watched>>>);

struct Watched {
    /// Counts the times that the version may have stayed while the value changed.
    rereads: watch::Sender<u64>,
    watchers: usize,
}

impl<K: Key> Watchers<K> {
    pub fn new() -> Self {
        Self(Mutex::new(Some(HashMap::default())))
    }

    pub fn wake<'a>(&self, keys: impl Iterator<Item = &'a K>) {
        if let Some(watched) = self.0.lock().as_ref().filter(|watched| !watched.is_empty()) {
            keys.filter_map(|key| watched.get(key)).for_each(|key| key.rereads.send_modify(|_| {}));
        }
    }

    /// Wakes the watchers of one key, or of all, and has them yield even an unchanged version.
    pub fn reread(&self, key: Option<&K>) {
        let Some(watched) = &*self.0.lock() else { return };
        let reread = |key: &Watched| key.rereads.send_modify(|rereads| *rereads += 1);
        match key {
            Some(key) => watched.get(key).into_iter().for_each(reread),
            None => watched.values().for_each(reread),
        }
    }

    pub fn close(&self) {
        self.0.lock().take();
    }
}

struct Registration<K: Key> {
    watchers: Arc<Watchers<K>>,
    key: K,
    rereads: watch::Receiver<u64>,
}

impl<K: Key> Registration<K> {
    fn new(watchers: Arc<Watchers<K>>, key: K) -> Self {
        let rereads = match &mut *watchers.0.lock() {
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

impl<K: Key> Drop for Registration<K> {
    fn drop(&mut self) {
        if let Some(all) = &mut *self.watchers.0.lock()
            && let Some(watched) = all.get_mut(&self.key)
        {
            watched.watchers -= 1;
            if watched.watchers == 0 {
                all.remove(&self.key);
            }
        }
    }
}

enum State {
    Reading,
    /// It reads past the cache, one `replica_lag` after a load that may have lacked what woke it.
    Confirming,
    Waiting {
        read_at: Instant,
        must_confirm: bool,
    },
    /// The read may succeed with no change to the key.
    Failed,
    Ended,
}

struct Watch<K: Key, V> {
    registration: Registration<K>,
    store: Arc<dyn Read<K, V>>,
    /// The entry and the count of rereads of the last item, unless that was an error. The inner `None` is no value.
    given: Option<Option<(Versioned<V>, u64)>>,
    backoff: Backoff,
}

type Item<V> = Result<Option<Versioned<V>>>;

pub(crate) fn watch<K: Key, V: Send + Sync + 'static>(
    watchers: Arc<Watchers<K>>,
    store: Arc<dyn Read<K, V>>,
    key: K,
) -> impl Stream<Item = Item<V>> + Send + 'static {
    let watch = Watch { registration: Registration::new(watchers, key), store, given: None, backoff: Backoff::new() };
    let items = futures::stream::unfold((watch, State::Reading), |(mut watch, mut state)| async move {
        loop {
            match watch.step(state).await {
                (next, Some(item)) => return Some((item, (watch, next))),
                (State::Ended, None) => return None,
                (next, None) => state = next,
            }
        }
    });
    items.fuse()
}

impl<K: Key, V: Send + Sync + 'static> Watch<K, V> {
    async fn step(&mut self, state: State) -> (State, Option<Item<V>>) {
        match state {
            State::Reading => self.read(false).await,
            State::Confirming => self.read(true).await,
            State::Waiting { read_at, must_confirm } => (self.wait(read_at, must_confirm).await, None),
            State::Failed => {
                self.backoff.wait().await;
                (State::Reading, None)
            }
            State::Ended => (State::Ended, None),
        }
    }

    async fn read(&mut self, is_confirming: bool) -> (State, Option<Item<V>>) {
        // Marked as seen first, so that a change during the read wakes it again.
        let (rereads, key) = (*self.registration.rereads.borrow_and_update(), &self.registration.key);
        let (store, cached) = (Arc::clone(&self.store), self.store.cached(key));
        // A replica may lack what woke the watch, and nothing would wake it again.
        let must_confirm = cached.is_none() && !is_confirming && !store.replica_lag().is_zero();
        let read = match cached {
            Some(known) => Ok(known),
            None if is_confirming => store.afresh(vec![key.clone()]).await.and_then(|mut one| one.remove(0)),
            None => store.read_through(key.clone()).await,
        };
        let waiting = State::Waiting { read_at: Instant::now(), must_confirm };
        match read.map(Known::into_entry) {
            Ok(entry) => {
                self.backoff = Backoff::new();
                let is_news = match (self.given.replace(entry.clone().map(|entry| (entry, rereads))), &entry) {
                    (Some(Some((then, rereads_then))), Some(now)) => {
                        (then.version, rereads_then) != (now.version, rereads)
                            || !Arc::ptr_eq(&then.value, &now.value) && self.store.differ(&then.value, &now.value)
                    }
                    (then, now) => !matches!((then, now), (Some(None), None)),
                };
                (waiting, is_news.then_some(Ok(entry)))
            }
            Err(_) if self.store.is_dropped() => (State::Ended, None),
            Err(error) => {
                self.given = None;
                // An undecodable value stays so until it changes.
                let may_pass = !error.is_undecodable() && self.registration.rereads.has_changed().is_ok();
                (if may_pass { State::Failed } else { waiting }, Some(Err(error)))
            }
        }
    }

    async fn wait(&mut self, read_at: Instant, must_confirm: bool) -> State {
        let store = &*self.store;
        let is_due = async {
            // Spread, like the entries' own ages.
            tokio::time::sleep_until(read_at + store.backstop()?.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            Some(())
        };
        tokio::select! {
            biased;
            changed = self.registration.rereads.changed() => changed.map_or(State::Ended, |()| State::Reading),
            () = async { tokio::time::sleep(store.replica_lag()).await }, if must_confirm => State::Confirming,
            () = store.until_in_doubt(read_at) => State::Reading,
            Some(()) = is_due => State::Reading,
        }
    }
}
