//! Catching up for one request of a service, which must neither fail nor wait long.
//!
//! The invariant: when a call here returns, each cache either has the commits, or is stale until it does. A stale cache
//! reads from the database. Mirrors cannot, so one that is late is left as it is, within its own staleness bound.
//!
//! A receipt comes from a client, so it can only spare a wait, and never lengthen one: any read of the log that began
//! after the request came has all that a true receipt could stand for. Concurrent requests share that read.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::Instant;

use super::Database;
use crate::cache::{Monitored, Progress};
use crate::engine::Dialect;
use crate::model::LogPosition;
use crate::{Checkpoint, Receipt, task};

/// `None` if no such checkpoint came in time. It does not wait for a feed that is known to be down.
async fn reach(
    progress: &Progress,
    asked: Instant,
    test: impl Fn(&Checkpoint) -> bool,
    timeout: Duration,
) -> Option<Checkpoint> {
    match progress.latest().filter(&test) {
        None if progress.is_broken() || progress.is_stalled() => None,
        None => task::timeout(timeout, progress.wait_since(asked, test)).await.ok()?.ok(),
        passed => passed,
    }
}

/// Brings a cache up to `asked`, or up to the receipts, if there are any and that is sooner.
async fn catch_up_or_go_stale(cache: &dyn Monitored, asked: Instant, receipts: &[LogPosition], timeout: Duration) {
    let Some(progress) = cache.progress() else { return };
    // Another feed's times go by another machine's clock, so a place in the log goes first for it.
    let goes_by_time = !cache.has_own_feed() || receipts.is_empty();
    let has_commits = |at: &Checkpoint| {
        goes_by_time && at.as_of > asked || !receipts.is_empty() && receipts.iter().all(|commit| at.covers(*commit))
    };
    tokio::select! {
        biased;
        reached = reach(progress, asked, has_commits, timeout) => if reached.is_none() && cache.can_read_through() {
            progress.stale_until_past(asked);
        },
        () = cache.until_refused() => {}
    }
}

impl<DB: Dialect> Database<DB> {
    /// Names the database in its receipts.
    pub(crate) fn id(&self) -> u64 {
        self.0.runner.database_id.load(Ordering::Relaxed)
    }

    /// Lets later reads see what these receipts stand for. It ignores those of other databases.
    pub(crate) async fn honour_receipts(&self, receipts: &[Receipt], timeout: Duration) {
        let positions = receipts.iter().filter_map(|receipt| receipt.position);
        let ours: Vec<LogPosition> = positions.filter(|position| position.database == self.id()).collect();
        if !ours.is_empty() {
            self.catch_up_each(Instant::now(), &ours, timeout).await;
        }
    }

    /// Lets later reads see what had committed at this instant.
    pub(crate) async fn honour_writes_before(&self, instant: Instant, timeout: Duration) {
        self.catch_up_each(instant, &[], timeout).await;
    }

    /// Lets later reads see what has committed by now, and gives a receipt for it, unless there is no change log.
    ///
    /// While this process follows the log, that costs one shared read of it, and no statement of its own.
    pub(crate) async fn acknowledge_writes(&self, timeout: Duration) -> Option<Receipt> {
        self.0.runner.ensure_change_log().ok()?;
        let (asked, feed) = (Instant::now(), &self.0.hub.progress);
        let left = || timeout.saturating_sub(asked.elapsed());
        self.0.runner.wakeups.wake_other_processes();
        let receipt = match feed.latest() {
            Some(_) => reach(feed, asked, |at| at.as_of > asked, timeout).await.as_ref().map(Receipt::up_to),
            None => task::timeout(timeout, self.receipt()).await.ok().and_then(Result::ok),
        };
        let position = receipt.as_ref().and_then(|receipt| receipt.position);
        self.catch_up_each(asked, position.as_slice(), left()).await;
        // No cache has passed this one, so whoever is given it reads the log first.
        Some(receipt.unwrap_or_else(|| Receipt::unplaced(self.id())))
    }

    async fn catch_up_each(&self, asked: Instant, receipts: &[LogPosition], timeout: Duration) {
        let caches = self.0.hub.caches();
        let waits = caches.iter().map(|cache| catch_up_or_go_stale(&**cache, asked, receipts, timeout));
        join_all(waits.collect::<Vec<_>>()).await;
    }
}
