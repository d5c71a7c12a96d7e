use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures::Stream;
use futures::future::BoxFuture;
use tokio::sync::watch;

use super::MirrorSnapshot;
use super::snapshot::MirrorState;
use crate::cache::{CacheKind, CacheStatus, Monitored, Progress, RunScope, Sighting, Watch, keep_watching};
use crate::model::{Kind, are_alike};
use crate::task::Task;
use crate::{Error, Health, Receipt, Result, Status};

/// Whole tables in memory, all at one point of the database's history, from [`Database::mirror`](crate::Database::mirror).
///
/// Clones share everything. Dropping the last one stops it.
#[derive(Clone)]
pub struct Mirror(Arc<MirrorHandle>);

struct MirrorHandle {
    published: Arc<Published>,
    _follower: Task,
}

/// What the follower tells readers.
pub(super) struct Published {
    /// The tables' names.
    name: Arc<str>,
    /// `None` while there is an error. It is a copy of `outcome`, which readers can take with no lock.
    state: ArcSwapOption<MirrorState>,
    outcome: watch::Sender<Result<Arc<MirrorState>>>,
    pub progress: Arc<Progress>,
    /// Set while it cannot load, and so makes no progress. No state that was read meanwhile is ever published.
    pub is_refused: watch::Sender<bool>,
    max_staleness: Duration,
}

impl Published {
    pub fn new(name: String, max_staleness: Duration) -> Self {
        let outcome = watch::Sender::new(Err(Error::invalid("the mirror is not loaded yet")));
        let (progress, is_refused) = (Arc::new(Progress::new(true)), watch::Sender::new(false));
        Self { name: name.into(), state: ArcSwapOption::empty(), outcome, progress, is_refused, max_staleness }
    }

    pub fn set(&self, outcome: Result<MirrorState>) {
        let outcome = outcome.map(Arc::new);
        // Under the channel's lock, so that a reader who finds no state finds its error or a later state.
        self.outcome.send_modify(|latest| {
            self.state.store(outcome.as_ref().ok().cloned());
            *latest = outcome;
        });
    }

    #[inline]
    pub fn latest(&self) -> Result<Arc<MirrorState>> {
        self.state.load_full().map_or_else(|| self.outcome.borrow().clone(), Ok)
    }

    #[inline]
    fn snapshot(&self) -> Result<MirrorSnapshot> {
        // In this order, so that the state is no older than the bound says.
        let is_fresh = self.progress.is_within(self.max_staleness);
        let state = self.latest()?;
        if is_fresh { Ok(MirrorSnapshot(state)) } else { Err(self.too_stale()) }
    }

    #[cold]
    fn too_stale(&self) -> Error {
        let Status { health, last_error, .. } = self.progress.status(self.max_staleness);
        let behind = format!("the mirror of {} is more than {:?} behind the database", self.name, self.max_staleness);
        match last_error {
            _ if health == Health::Ended => {
                Error::invalid(format!("the mirror of {} has stopped following the database", self.name))
            }
            Some(cause) => cause.context(behind).with_kind(Kind::Retryable),
            None => Error::new(Kind::Retryable, behind),
        }
    }
}

impl Monitored for MirrorHandle {
    fn report(&self) -> CacheStatus {
        let status = match (self.published.progress.status(self.published.max_staleness), self.published.latest()) {
            (feed, Err(error)) if feed.health != Health::Ended => {
                Status { health: Health::LoadsFailing, last_error: Some(error), ..feed }
            }
            (feed, _) => feed,
        };
        CacheStatus { name: self.published.name.to_string(), kind: CacheKind::Mirror, status, stats: None }
    }

    fn progress(&self) -> Option<&Progress> {
        Some(&self.published.progress)
    }

    fn can_read_through(&self) -> bool {
        false
    }

    fn until_refused(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { drop(self.published.is_refused.subscribe().wait_for(|is_refused| *is_refused).await) })
    }
}

impl Mirror {
    pub(super) fn new(published: Arc<Published>, follower: Task) -> Self {
        Self(Arc::new(MirrorHandle { published, _follower: follower }))
    }

    pub(super) fn monitored(&self) -> Weak<dyn Monitored> {
        Arc::downgrade(&self.0) as _
    }

    /// The latest state. It never waits, and needs no runtime.
    ///
    /// # Errors
    /// The mirror is further behind than `max_staleness`, which is retryable; it has more rows than `max_rows`; a
    /// row does not decode, or makes an index function panic; a table no longer fits. It recovers from each by itself.
    #[inline]
    pub fn snapshot(&self) -> Result<MirrorSnapshot> {
        RunScope::refuse_read_of(|| Arc::clone(&self.0.published.name))?;
        self.0.published.snapshot()
    }

    /// What [`snapshot`](Self::snapshot) gives now, and again whenever that changes. A slow reader skips
    /// states. It goes on after an error, and ends when the mirror stops.
    ///
    #[doc = with_posts!()]
    /// let mut builder = db.mirror();
    /// let store = db.adopt::<i64, Post>("posts").open().await?;
    /// let posts = builder.table(&store);
    /// let mirror = builder.open().await?;
    /// let mut snapshots = mirror.snapshots();
    /// assert_eq!(snapshots.try_next().await?.unwrap().iter(&posts).len(), 1);
    /// sqlx::query("DELETE FROM posts").execute(db.pool()).await?;
    /// assert_eq!(snapshots.try_next().await?.unwrap().iter(&posts).len(), 0);
    /// # Ok(()) }
    /// ```
    pub fn snapshots(&self) -> impl Stream<Item = Result<MirrorSnapshot>> + Send + Unpin + use<> {
        let published = Arc::clone(&self.0.published);
        let snapshots = Snapshots { changes: published.outcome.subscribe(), published, given: None };
        keep_watching(snapshots)
    }

    /// Waits until snapshots have this commit. That is needed for this process's own commits too.
    ///
    /// # Errors
    /// A retryable one on timeout. At once, if the receipt is not from this database's change log, or the
    /// mirror cannot load.
    pub async fn wait_for(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let published = &self.0.published;
        tokio::select! {
            biased;
            waited = published.progress.wait_for_receipt(receipt, timeout) => waited,
            () = self.0.until_refused() => published.latest().map(drop),
        }
    }

    /// The health of its feed. While `snapshot` fails for another cause than staleness, that is [`LoadsFailing`](Health::LoadsFailing).
    pub fn status(&self) -> Status {
        self.0.report().status
    }
}

struct Snapshots {
    published: Arc<Published>,
    changes: watch::Receiver<Result<Arc<MirrorState>>>,
    given: Option<Result<MirrorSnapshot>>,
}

impl Watch for Snapshots {
    type Item = MirrorSnapshot;

    async fn read(&mut self) -> Option<Sighting<MirrorSnapshot>> {
        self.changes.mark_unchanged();
        let now = (!self.published.progress.ended.is_cancelled()).then(|| self.published.snapshot())?;
        let is_news = self
            .given
            .replace(now.clone())
            .is_none_or(|given| !are_alike(&given, &now, |a, b| Arc::ptr_eq(&a.0, &b.0)));
        Some(Sighting { news: is_news.then_some(now), may_pass: false })
    }

    async fn until_due(&mut self) -> bool {
        // Staleness comes and goes with no change of state.
        let changed = tokio::time::timeout(self.published.max_staleness / 4, self.changes.changed());
        self.published.progress.ended.run_until_cancelled(changed).await.is_some()
    }
}

impl fmt::Debug for Mirror {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mirror").field(&self.0.published.name).finish()
    }
}
