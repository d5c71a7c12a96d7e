//! The runs of one index or derived value: who shares one, and when each may begin.
//!
//! As many may go at once as the pool has connections, and the rest queue. A run's time limit starts when it leaves
//! the queue, or under overload each would begin just before its deadline. One that nobody waits for never begins.
//!
//! The invariant: a key has one *shared* run at a time, and only that one is cached. So its results never go back.

use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use crate::Key;

pub(crate) struct Runs<K, T> {
    shared: Mutex<HashMap<K, SharedRun<T>>>,
    places: Arc<Semaphore>,
    /// Watches take half of the places at most, and never queue for more. So a `get` goes first.
    pub for_watches: Semaphore,
}

struct SharedRun<T> {
    result: watch::Sender<Option<T>>,
    /// A lone run of its key has ended since it began, and may have read later.
    is_overtaken: bool,
}

/// Gives a run's result, or closes if the run was stopped.
pub(crate) type Ticket<T> = watch::Receiver<Option<T>>;

/// One run, from its place in the queue to its end. However that comes, its readers are told.
pub(crate) struct Turn<K: Key, T> {
    runs: Arc<Runs<K, T>>,
    pub key: K,
    result: watch::Sender<Option<T>>,
    place: Option<OwnedSemaphorePermit>,
    is_shared: bool,
}

impl<K: Key, T> Runs<K, T> {
    pub fn new(connections: u32) -> Arc<Self> {
        let places = (connections as usize).min(Semaphore::MAX_PERMITS);
        Arc::new(Self {
            shared: Mutex::default(),
            places: Arc::new(Semaphore::new(places)),
            for_watches: Semaphore::new(places.div_ceil(2)),
        })
    }

    /// Joins the key's shared run, or else gives the turn to make one.
    pub fn share(self: &Arc<Self>, key: &K) -> (Ticket<T>, Option<Turn<K, T>>) {
        let mut shared = self.shared.lock();
        if let Some(run) = shared.get(key) {
            return (run.result.subscribe(), None);
        }
        let (ticket, mut turn) = self.alone(key);
        shared.insert(key.clone(), SharedRun { result: turn.result.clone(), is_overtaken: false });
        turn.is_shared = true;
        (ticket, Some(turn))
    }

    /// A run for one reader.
    pub fn alone(self: &Arc<Self>, key: &K) -> (Ticket<T>, Turn<K, T>) {
        let ((result, ticket), place) = (watch::channel(None), Arc::clone(&self.places).try_acquire_owned().ok());
        (ticket, Turn { runs: Arc::clone(self), key: key.clone(), result, place, is_shared: false })
    }
}

impl<K: Key, T> Turn<K, T> {
    /// Waits in the queue. False if its readers left first.
    pub async fn begin(&mut self) -> bool {
        let mut place = std::pin::pin!(Arc::clone(&self.runs.places).acquire_owned());
        while self.place.is_none() {
            tokio::select! {
                biased;
                () = self.result.closed() => if self.leave_if_unwanted() { return false },
                place = &mut place => self.place = place.ok(),
            }
        }
        true
    }

    /// Under the lock, since a reader may have joined since the last one left.
    fn leave_if_unwanted(&mut self) -> bool {
        let mut shared = self.runs.shared.lock();
        let is_unwanted = self.result.is_closed();
        if is_unwanted && std::mem::take(&mut self.is_shared) {
            shared.remove(&self.key);
        }
        is_unwanted
    }

    /// `settle` updates the cache and gives the result. It is told whether that is the key's newest, and so may be cached.
    pub fn end(mut self, settle: impl FnOnce(&K, bool) -> T) {
        // Held throughout, so that no other run of the key ends in between.
        let mut shared = self.runs.shared.lock();
        let is_newest = if std::mem::take(&mut self.is_shared) {
            shared.remove(&self.key).is_some_and(|run| !run.is_overtaken)
        } else {
            shared.get_mut(&self.key).into_iter().for_each(|run| run.is_overtaken = true);
            false
        };
        self.result.send_replace(Some(settle(&self.key, is_newest)));
    }
}

impl<K: Key, T> Drop for Turn<K, T> {
    fn drop(&mut self) {
        if self.is_shared {
            self.runs.shared.lock().remove(&self.key);
        }
    }
}
