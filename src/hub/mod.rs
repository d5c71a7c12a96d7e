//! What is open on a database, and the route by which commits, resets, checkpoints and DDL reach it.
//!
//! Each store has up to three [`Receiver`]s: its `Inbox`, its `OpenStore`, and on an adopted table its `Fit`.
//! Indexes and derived values hear through [`Dependents`], which comes first, except after DDL.
//!
//! | Job | Files |
//! |---|---|
//! | The route of each event, a reset included | this one |
//! | Applying a commit to every cache, and then announcing it | `delivery` |
//! | What is open | `registry`, `dependents` |
//! | Where events come from, and retrying | `source` |

pub(crate) mod delivery;
mod dependents;
mod registry;
mod source;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use self::delivery::deliver;
use self::registry::Registry;
use crate::cache::{DEFAULT_MAX_STALENESS, Monitored, Progress};
use crate::model::{Entry, Event, by_store};
use crate::{Checkpoint, Result};
pub(crate) use delivery::Delivery;
pub(crate) use dependents::{Dependents, Interest, OwnChanges, Patcher};
pub(crate) use registry::{Receiver, Share, TableNews, of_type};
pub(crate) use source::{EventSource, Retrying};

pub(crate) struct Hub {
    registry: RwLock<Registry>,
    pub dependents: Arc<Dependents>,
    pub progress: Arc<Progress>,
    /// A cache was opened without waiting for the source. If that had no place yet, it starts after the cache's loads.
    has_opened_unfollowed: AtomicBool,
    /// Where there is a single writer, the last version that the source or `drop_ahead` has dealt with.
    dropped_up_to: Mutex<u64>,
}

/// What is open.
impl Hub {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            registry: RwLock::default(),
            dependents: Dependents::new(),
            progress: Arc::new(Progress::new(true)),
            has_opened_unfollowed: false.into(),
            dropped_up_to: 0.into(),
        })
    }

    pub fn add(&self, receiver: &Arc<impl Receiver>) {
        self.registry.write().add(receiver);
    }

    /// Adds a receiver, unless `admit` refuses it beside those of its type that its store has.
    pub fn add_if<R: Receiver>(&self, receiver: &Arc<R>, admit: impl FnOnce(&[Arc<R>]) -> Result<()>) -> Result<()> {
        let mut registry = self.registry.write();
        admit(&of_type(registry.of_store(receiver.store()))).map(|()| registry.add(receiver))
    }

    pub fn add_cache(&self, cache: Weak<dyn Monitored>) {
        self.registry.write().add_cache(cache);
    }

    pub fn all(&self) -> Vec<Arc<dyn Receiver>> {
        self.registry.read().all()
    }

    pub fn of_store(&self, store: &str) -> Vec<Arc<dyn Receiver>> {
        self.registry.read().of_store(store)
    }

    pub fn of_tables(&self) -> Vec<Arc<dyn Receiver>> {
        self.registry.read().of_tables()
    }

    pub fn caches(&self) -> Vec<Arc<dyn Monitored>> {
        self.registry.read().caches()
    }

    /// The stores that something is open on.
    pub fn open_stores(&self) -> Vec<String> {
        self.registry.read().stores()
    }

    fn followers(&self) -> impl Iterator<Item = Arc<dyn Receiver>> {
        self.all().into_iter().filter(|receiver| receiver.progress().is_some())
    }
}

/// The route.
impl Hub {
    /// Delivers the source's events for as long as it lasts.
    pub async fn follow(self: Arc<Self>, source: impl EventSource) {
        let _however_it_stops = EndsOnDrop(&self);
        let (mut events, mut last_end) = (Retrying::new(source, Some(Arc::clone(&self.progress))), None);
        // Only the end of a round is a state that the database had.
        let mut round = None;
        while let Some(event) = events.next().await {
            if matches!(event, Ok(Event::Reset(_) | Event::Commit(_))) {
                round.get_or_insert_with(|| self.dependents.applying());
            }
            match event {
                Ok(Event::Reset(_)) => self.reset(),
                Ok(Event::Commit(commit)) => self.commit(commit.entries, last_end),
                Ok(Event::Checkpoint(at)) => {
                    if last_end.replace(at.as_of).is_none() && self.has_opened_unfollowed.load(Ordering::SeqCst) {
                        self.reset();
                    }
                    self.checkpoint(&at);
                    round = None;
                    self.progress.reach(at);
                }
                Err(error) => self.progress.interrupt(error),
            }
            // Lets subscribers keep up with a backlog.
            tokio::task::consume_budget().await;
        }
    }

    fn commit(&self, entries: Vec<Entry>, not_before: Option<Instant>) {
        let shares: Vec<Arc<[Entry]>> = by_store(entries).into_iter().map(Arc::from).collect();
        let mut commit: Vec<Box<dyn Delivery>> = Vec::new();
        if self.dependents.is_open() {
            commit.push(Box::new(self.dependents.take(shares.clone())));
        }
        for entries in shares {
            let followers =
                self.of_store(entries[0].store()).into_iter().filter(|receiver| receiver.progress().is_some());
            let share = Share { entries, not_before };
            commit.extend(followers.filter_map(|receiver| receiver.commit(share.clone())));
        }
        deliver(&mut commit);
    }

    fn checkpoint(&self, at: &Checkpoint) {
        // First, since the dependents then forget which of these commits were this process's own.
        let mut dropped_up_to = self.dropped_up_to.lock();
        *dropped_up_to = at.cursor.position().read.next.saturating_sub(1).max(*dropped_up_to);
        drop(dropped_up_to);
        self.dependents.reach(at.as_of);
        self.followers().for_each(|receiver| receiver.checkpoint(at));
    }

    fn reset(&self) {
        let _applying = self.dependents.applying();
        *self.dropped_up_to.lock() = 0;
        self.dependents.reset();
        self.followers().for_each(|receiver| receiver.reset());
    }

    pub fn end(&self) {
        self.progress.end();
        self.followers().for_each(|receiver| receiver.end());
    }

    pub fn table_seen(&self, news: &TableNews<'_>) {
        self.of_store(news.store).iter().for_each(|receiver| receiver.table_seen(news));
        // The one case in which they come last: whatever is run again must find the stores' new plans.
        if news.has_changed {
            self.dependents.reset_table(news.store);
        }
    }

    /// This process has emptied a store. If that `is_logged`, subscribers hear of it from there.
    pub fn store_emptied(&self, store: &str, is_logged: bool) {
        let _applying = self.dependents.applying();
        self.dependents.reset_table(store);
        self.of_store(store).iter().for_each(|receiver| if is_logged { receiver.reread() } else { receiver.reset() });
    }

    /// Drops from every cache the keys that the source has yet to bring, or with `None`, every key.
    pub fn drop_ahead(&self, entries: Option<Vec<Entry>>) {
        let _applying = self.dependents.applying();
        let Some(mut entries) = entries else {
            self.dependents.reset();
            return self.all().iter().for_each(|receiver| receiver.drop_ahead(None));
        };
        // The source may have brought some since they were listed.
        let mut dropped_up_to = self.dropped_up_to.lock();
        entries.retain(|entry| entry.version().get().cast_unsigned() > *dropped_up_to);
        let Some(last) = entries.last().map(Entry::version) else { return };
        let shares: Vec<Arc<[Entry]>> = by_store(entries).into_iter().map(Arc::from).collect();
        self.dependents.drop_ahead(&shares);
        for entries in &shares {
            self.of_store(entries[0].store()).iter().for_each(|receiver| receiver.drop_ahead(Some(entries)));
        }
        *dropped_up_to = last.get().cast_unsigned();
    }

    pub fn dropped_up_to(&self) -> u64 {
        *self.dropped_up_to.lock()
    }

    /// Waits for a read of the source that began after now. An earlier one may leave out what has just been opened.
    ///
    /// It gives up on a source that cannot be read. What was opened is then stale, so its reads go to the database.
    pub async fn until_followed(&self, progress: &Progress, limit: Duration) -> Result<()> {
        let now = Instant::now();
        let is_down = || self.progress.is_broken() && !self.progress.is_within(DEFAULT_MAX_STALENESS);
        let until_down = async {
            while !is_down() && now.elapsed() < limit {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            followed = progress.wait_until(|at| at.as_of > now) => followed.map(drop),
            () = until_down => {
                self.has_opened_unfollowed.store(true, Ordering::SeqCst);
                Ok(())
            }
        }
    }
}

/// Ends the receivers' feed when dropped, by a panic too.
struct EndsOnDrop<'a>(&'a Hub);

impl Drop for EndsOnDrop<'_> {
    fn drop(&mut self) {
        self.0.end();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Version;
    use crate::cache::Dependencies;

    #[test]
    fn a_change_that_the_source_has_brought_is_not_dropped_again() {
        let (hub, mut read) = (Hub::new(), Dependencies::default());
        read.add_table("likes");
        let result = hub.dependents.graph.start_notes().register(read, |_| {});
        let outdates = |version| {
            hub.drop_ahead(Some(vec![Entry::key_only("likes", "1".into(), "json", Version::new(version))]));
            result.is_outdated()
        };
        hub.checkpoint(&Checkpoint { cursor: "c1.1.1.20.19.19.6".parse().unwrap(), ..Checkpoint::now() });
        assert!(!outdates(19) && outdates(20));
    }
}
