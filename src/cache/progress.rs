//! How far a feed has got, in time and in the log.
//!
//! A checkpoint's instant is taken before the read that it ends. So every commit made before that instant has been
//! applied, and a cache is fresh for as long as the instant is within its bound.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::{Health, Status};
use crate::model::{Kind, LogPosition};
use crate::{Checkpoint, Error, Receipt, Result, task};

/// The feed has not started, has failed, has ended or is overdue.
const NEVER: i64 = i64::MIN;
/// The feed says nothing of time, so its silence means that nothing changed.
const ALWAYS: i64 = i64::MAX;

/// More than the coarse clock's step on any system.
const COARSE_ERROR_MILLIS: i64 = 50;

/// How often subscribers are woken for a checkpoint that has not moved.
const IDLE_CHECKPOINTS: Duration = Duration::from_millis(500);

/// A round that takes longer is behind a bulk write, or has stalled.
const LONGEST_ROUND: Duration = Duration::from_millis(100);

/// How far one feed has got.
pub(crate) struct Progress {
    origin: Instant,
    /// Nanoseconds from `origin` to the instant that the feed is complete up to.
    as_of: AtomicI64,
    /// The last checkpoint's instant on the coarse clock, in milliseconds.
    coarse_as_of: AtomicI64,
    checkpoints: watch::Sender<Option<Checkpoint>>,
    faults: Mutex<Faults>,
    /// Cloned by each caller that waits for a checkpoint, since those must hear of every one.
    waiters: Arc<()>,
    /// False for a feed of plain deltas.
    has_checkpoints: bool,
    pub ended: CancellationToken,
    /// When a caller last began to wait, which asks a feed that polls to do so.
    wanted_at: watch::Sender<Option<Instant>>,
    /// The reader that this feed is one store's share of.
    parent: Option<Arc<Self>>,
}

struct Faults {
    broken: bool,
    last_error: Option<Error>,
    last_announced: Instant,
    overdue: Option<Overdue>,
}

/// A reader needs commits that the feed has yet to bring, and waits no longer. Until they come, the feed is stale.
struct Overdue {
    /// They were made before this.
    commits_before: Instant,
    /// No checkpoint has come since the reader gave up.
    is_stalled: bool,
}

fn nanos(time: Duration) -> i64 {
    i64::try_from(time.as_nanos()).unwrap_or(i64::MAX)
}

#[inline]
fn coarse_millis() -> i64 {
    coarsetime::Duration::from_ticks(coarsetime::Instant::now_without_cache_update().as_ticks())
        .as_millis()
        .cast_signed()
}

impl Progress {
    pub fn new(has_checkpoints: bool) -> Self {
        let origin = Instant::now();
        Self {
            origin,
            as_of: AtomicI64::new(NEVER),
            coarse_as_of: AtomicI64::new(NEVER),
            checkpoints: watch::Sender::new(None),
            faults: Mutex::new(Faults { broken: false, last_error: None, last_announced: origin, overdue: None }),
            waiters: Arc::new(()),
            has_checkpoints,
            ended: CancellationToken::new(),
            wanted_at: watch::Sender::new(None),
            parent: None,
        }
    }

    /// One store's share of this feed. It moves by itself, and has this feed's faults as well as its own.
    pub fn child(self: &Arc<Self>) -> Self {
        let (ended, wanted_at) = (self.ended.child_token(), self.wanted_at.clone());
        Self { ended, wanted_at, parent: Some(Arc::clone(self)), ..Self::new(true) }
    }

    /// Whether it is that feed, or a share of it.
    pub fn is_part_of(&self, feed: &Self) -> bool {
        std::ptr::eq(self.parent.as_deref().unwrap_or(self), feed)
    }

    /// Whether the feed is broken now, and its latest error. A present cause goes before a past one.
    fn trouble(&self) -> (bool, Option<Error>) {
        let (parent_broken, parents) = self.parent.as_ref().map_or((false, None), |parent| parent.trouble());
        let Faults { broken, last_error, .. } = &*self.faults.lock();
        if parent_broken { (true, parents) } else { (*broken, last_error.clone().or(parents)) }
    }

    pub fn is_broken(&self) -> bool {
        self.trouble().0
    }

    /// Reads the clock rather than trust a timer, which a paused process would run too late.
    #[inline]
    pub fn is_within(&self, bound: Duration) -> bool {
        match self.as_of.load(Ordering::Acquire) {
            NEVER => false,
            ALWAYS => true,
            as_of => self.is_well_within(bound) || self.is_precisely_within(as_of, bound),
        }
    }

    #[inline(never)]
    fn is_precisely_within(&self, as_of: i64, bound: Duration) -> bool {
        nanos(self.origin.elapsed()).saturating_sub(as_of) <= nanos(bound)
    }

    /// Spares most hits the precise clock, which stalls the processor for longer than the rest of a hit.
    #[inline]
    fn is_well_within(&self, bound: Duration) -> bool {
        let age = coarse_millis().saturating_sub(self.coarse_as_of.load(Ordering::Relaxed));
        u128::from(age.saturating_add(COARSE_ERROR_MILLIS).unsigned_abs()) <= bound.as_millis()
    }

    /// The feed works, and is complete up to this instant, or with `None` for as long as it works.
    pub fn advance(&self, as_of: Option<Instant>) {
        let mut faults = self.faults.lock();
        faults.overdue.take_if(|overdue| {
            overdue.is_stalled = false;
            as_of.is_none_or(|as_of| as_of > overdue.commits_before)
        });
        let as_of = as_of.map_or(ALWAYS, |instant| nanos(instant - self.origin) - nanos(self.origin - instant));
        if std::mem::take(&mut faults.broken) {
            tracing::info!("feed reconnected");
        }
        if !self.ended.is_cancelled() && faults.overdue.is_none() {
            self.as_of.store(as_of, Ordering::Release);
        }
    }

    pub fn reach(&self, checkpoint: Checkpoint) {
        let coarse_as_of = coarse_millis() - nanos(checkpoint.as_of.elapsed()) / 1_000_000;
        self.coarse_as_of.store(coarse_as_of, Ordering::Relaxed);
        self.advance(Some(checkpoint.as_of));
        self.checkpoints.send_if_modified(|last| {
            let last_announced = &mut self.faults.lock().last_announced;
            let moved = last.as_ref().is_none_or(|last| last.cursor != checkpoint.cursor);
            let announce =
                moved || Arc::strong_count(&self.waiters) > 1 || last_announced.elapsed() >= IDLE_CHECKPOINTS;
            if announce {
                *last_announced = Instant::now();
            }
            *last = Some(checkpoint);
            announce
        });
    }

    /// Records a fault that cost no change.
    pub fn report(&self, error: Error) {
        self.faults.lock().last_error = Some(error);
    }

    /// The feed is down, and will resume where it stopped.
    pub fn interrupt(&self, error: Error) {
        tracing::warn!(kind = ?error.kind(), "feed interrupted");
        let mut faults = self.faults.lock();
        faults.broken = true;
        faults.last_error = Some(error);
    }

    /// The feed may be losing changes.
    pub fn fail(&self, error: Error) {
        self.interrupt(error);
        self.as_of.store(NEVER, Ordering::Release);
    }

    /// Makes the feed stale until it has every commit that was made before this instant. That costs a hit nothing.
    pub fn stale_until_past(&self, instant: Instant) {
        // In the order of `reach`. A checkpoint that is between its two steps is missed, and the next one ends this.
        let latest = self.checkpoints.borrow();
        if !self.has_checkpoints || latest.as_ref().is_some_and(|at| at.as_of > instant) {
            return;
        }
        let mut faults = self.faults.lock();
        let commits_before = faults.overdue.as_ref().map_or(instant, |earlier| earlier.commits_before.max(instant));
        if faults.overdue.replace(Overdue { commits_before, is_stalled: true }).is_none() && !faults.broken {
            faults.last_error = Some(Error::retryable("the feed did not bring a client's own write in time"));
        }
        self.as_of.store(NEVER, Ordering::Release);
        drop((faults, latest));
        self.wanted_at.send_modify(|at| *at = Some(Instant::now()));
    }

    /// Whether it has given no sign since a reader gave up on it, so that the next need not wait.
    pub fn is_stalled(&self) -> bool {
        self.faults.lock().overdue.as_ref().is_some_and(|overdue| overdue.is_stalled)
    }

    pub fn end(&self) {
        let _no_advance_meanwhile = self.faults.lock();
        self.ended.cancel();
        self.as_of.store(NEVER, Ordering::Release);
    }

    pub fn checkpoints(&self) -> Option<watch::Receiver<Option<Checkpoint>>> {
        self.has_checkpoints.then(|| self.checkpoints.subscribe())
    }

    pub fn latest(&self) -> Option<Checkpoint> {
        self.checkpoints.borrow().clone()
    }

    pub fn status(&self, bound: Duration) -> Status {
        let latest = self.latest();
        let (broken, last_error) = self.trouble();
        let health = match () {
            () if self.ended.is_cancelled() => Health::Ended,
            () if !self.is_within(bound) => Health::Stale,
            () if broken => Health::Interrupted,
            () => Health::Live,
        };
        let lag = match self.as_of.load(Ordering::Acquire) {
            NEVER if self.faults.lock().overdue.is_some() => latest.as_ref().map(|at| at.as_of.elapsed()),
            NEVER | ALWAYS => None,
            as_of => Some(Duration::from_nanos((nanos(self.origin.elapsed()) - as_of).max(0).unsigned_abs())),
        };
        Status { health, lag, last_error, cursor: latest.map(|at| at.cursor) }
    }

    /// Returns once a caller has begun to wait since this instant. A read that began then served all earlier ones.
    pub async fn until_wanted_after(&self, read_began: Instant) {
        drop(self.wanted_at.subscribe().wait_for(|at| *at >= Some(read_began)).await);
    }

    /// Waits for a checkpoint that passes `test`.
    pub async fn wait_until(&self, test: impl FnMut(&Checkpoint) -> bool) -> Result<Checkpoint> {
        self.wait_since(Instant::now(), test).await
    }

    /// The same, where any read that began after `asked` will do. So one that is under way spares another.
    pub async fn wait_since(&self, asked: Instant, mut test: impl FnMut(&Checkpoint) -> bool) -> Result<Checkpoint> {
        let no_checkpoints = || Error::invalid("a feed of plain deltas cannot tell which commits it has passed");
        let mut checkpoints = self.checkpoints().ok_or_else(no_checkpoints)?;
        let _waiting = Arc::clone(&self.waiters);
        if self.latest().is_none_or(|latest| !test(&latest)) {
            self.wanted_at.send_modify(|at| *at = Some(asked).max(*at));
        }
        let passed = checkpoints.wait_for(|latest| latest.as_ref().is_some_and(&mut test));
        let passed = self.ended.run_until_cancelled(async { passed.await.ok()?.clone() }).await;
        passed.flatten().ok_or_else(|| Error::invalid("the feed has ended"))
    }

    /// The instant that the feed is complete up to, if it has checkpoints.
    pub fn as_of(&self) -> Option<Instant> {
        self.checkpoints.borrow().as_ref().map(|checkpoint| checkpoint.as_of)
    }

    /// Waits until the feed has brought every commit made before this instant. False if the database would answer sooner.
    pub async fn has_passed_soon(&self, instant: Instant) -> bool {
        let passed = || task::timeout(LONGEST_ROUND, self.wait_since(instant, move |at| at.as_of > instant));
        self.as_of() > Some(instant) || !self.is_broken() && matches!(passed().await, Ok(Ok(_)))
    }

    pub async fn wait_for_receipt(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let commit =
            receipt.position.ok_or_else(|| Error::invalid("the receipt has no place in a change log to wait for"))?;
        let late = |_| Err(Error::new(Kind::Retryable, format!("the commit did not arrive within {timeout:?}")));
        task::timeout(timeout, self.wait_for(commit)).await.unwrap_or_else(late)
    }

    async fn wait_for(&self, commit: LogPosition) -> Result<()> {
        let is_foreign = |checkpoint: &Checkpoint| !checkpoint.cursor.is_in_log_of(commit);
        let checkpoint = self.wait_until(|at| is_foreign(at) || at.covers(commit)).await?;
        if is_foreign(&checkpoint) { Err(Error::invalid("the receipt is from another database")) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_overdue_feed_is_stale_until_a_read_that_began_later() {
        let (progress, bound) = (Progress::new(true), Duration::from_secs(3600));
        let state = || (progress.is_within(bound), progress.is_stalled());
        let earlier = Checkpoint::now();
        progress.reach(earlier.clone());
        progress.stale_until_past(Instant::now());
        assert_eq!(state(), (false, true));
        progress.reach(earlier.clone());
        assert_eq!(state(), (false, false), "readers wait again, or each would put off its recovery");
        tokio::time::advance(Duration::from_millis(1)).await;
        assert_eq!(progress.status(bound).lag, Some(Duration::from_millis(1)));
        progress.reach(Checkpoint::now());
        progress.stale_until_past(earlier.as_of);
        assert_eq!(state(), (true, false));
    }
}
