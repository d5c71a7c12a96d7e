//! Watching one key. A change only wakes its watchers, which then read through the store.

use std::sync::Arc;

use async_stream::stream;
use foldhash::HashMap;
use futures::Stream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Read, until_too_old};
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

pub(crate) fn watch<K: Key, V: Send + Sync + 'static>(
    watchers: Arc<Watchers<K>>,
    store: Arc<dyn Read<K, V>>,
    key: K,
) -> impl Stream<Item = Result<Option<Versioned<V>>>> + Send + 'static {
    stream! {
        let mut registration = Registration::new(watchers, key);
        let mut yielded = None;
        let mut backoff = Backoff::new();
        let mut confirming = false;
        loop {
            let (rereads, key) = (*registration.rereads.borrow_and_update(), &registration.key);
            let cached = store.cached(key);
            // A replica may lack what woke the watch, and nothing would wake it again.
            let needs_confirming = cached.is_none() && !confirming && !store.replica_lag().is_zero();
            let read = match cached {
                Some(known) => Ok(known),
                None if confirming => Arc::clone(&store).afresh(vec![key.clone()]).await.and_then(|mut one| one.remove(0)),
                None => Arc::clone(&store).read_through(key.clone()).await,
            };
            let read_at = Instant::now();
            match read {
                Ok(known) => {
                    backoff = Backoff::new();
                    let entry = known.into_entry();
                    let state = Some(entry.as_ref().map(|entry| (entry.version, rereads)));
                    if state != yielded {
                        yielded = state;
                        yield Ok(entry);
                    }
                }
                Err(_) if store.is_dropped() => return,
                Err(error) => {
                    // An undecodable value stays so until it changes.
                    let retry = !error.is_undecodable() && registration.rereads.has_changed().is_ok();
                    yielded = None;
                    yield Err(error);
                    if retry {
                        confirming = false;
                        backoff.wait().await;
                        continue;
                    }
                }
            }
            tokio::select! {
                biased;
                changed = registration.rereads.changed() => match changed {
                    Ok(()) => confirming = false,
                    Err(_) => return,
                },
                () = async { tokio::time::sleep(store.replica_lag()).await }, if needs_confirming => confirming = true,
                () = until_too_old(&*store, read_at) => confirming = false,
            }
        }
    }
}
