//! Whether a store's feed can be relied on to keep its cache right.
//!
//! A store that follows another store's subscription is no fresher than that store, its upstream.
//! Staleness is no item of the stream, and the user may have wrapped the stream in any adapter. So
//! a subscription finds its follower instead: when a follower's task polls it, it adds its store to
//! that follower's upstreams, until it ends or is dropped.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;
use std::time::Duration;

use arc_swap::ArcSwap;
use futures::{Stream, StreamExt};
use tokio::time::Instant;

use super::{Health, LONGEST_DDL_DELAY, Progress, Status};
use crate::model::Kind;
use crate::{Error, Result};

tokio::task_local! {
    /// Those of the store whose feed this task polls.
    static UPSTREAMS: Arc<Upstreams>;
}

/// One store's feed, judged by that store's staleness bound.
#[derive(Clone)]
pub(crate) struct Freshness {
    pub progress: Arc<Progress>,
    pub max_staleness: Duration,
    /// The feed cannot show its gaps, and the user asked for a bound all the same.
    limits_age: bool,
    /// `None` for a store that follows a change log.
    upstreams: Option<Arc<Upstreams>>,
}

/// The stores whose subscriptions a feed is made of. They never form a cycle.
#[derive(Default)]
pub(crate) struct Upstreams {
    /// Whether there has ever been one. Spares other stores' hits the load of `stores`.
    any: AtomicBool,
    stores: ArcSwap<Vec<Arc<Freshness>>>,
}

impl Upstreams {
    /// Runs a follower's work, and collects the subscriptions that it polls.
    pub fn collect<F: Future>(self: &Arc<Self>, follower: F) -> impl Future<Output = F::Output> + use<F> {
        UPSTREAMS.scope(Arc::clone(self), follower)
    }
}

/// Keeps a store among a follower's upstreams.
struct Link {
    upstreams: Arc<Upstreams>,
    store: Arc<Freshness>,
}

impl Link {
    /// `None` outside a follower's task.
    fn to_current_follower(store: &Freshness) -> Option<Self> {
        let upstreams = UPSTREAMS.try_with(Arc::clone).ok().filter(|upstreams| !store.depends_on(upstreams))?;
        let store = Arc::new(store.clone());
        upstreams.stores.rcu(|stores| stores.iter().chain([&store]).cloned().collect::<Vec<_>>());
        upstreams.any.store(true, Ordering::Release);
        Some(Self { upstreams, store })
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let stays = |other: &&Arc<Freshness>| !Arc::ptr_eq(other, &self.store);
        self.upstreams.stores.rcu(|stores| stores.iter().filter(stays).cloned().collect::<Vec<_>>());
    }
}

impl Freshness {
    pub fn of_log(progress: Arc<Progress>, max_staleness: Duration) -> Self {
        Self { progress, max_staleness, limits_age: false, upstreams: None }
    }

    pub(crate) fn of_feed(
        progress: Arc<Progress>,
        max_staleness: Duration,
        limits_age: bool,
        upstreams: Arc<Upstreams>,
    ) -> Self {
        Self { progress, max_staleness, limits_age, upstreams: Some(upstreams) }
    }

    pub fn is_of_log(&self) -> bool {
        self.upstreams.is_none()
    }

    /// Combines this store's answer with those of its upstreams.
    fn with_upstreams<T>(&self, own: T, combine: impl Fn(T, &Self) -> T) -> T {
        match &self.upstreams {
            Some(upstreams) if upstreams.any.load(Ordering::Acquire) => {
                upstreams.stores.load().iter().fold(own, |so_far, upstream| combine(so_far, upstream))
            }
            _ => own,
        }
    }

    fn depends_on(&self, follower: &Arc<Upstreams>) -> bool {
        let is_follower = self.upstreams.as_ref().is_some_and(|own| Arc::ptr_eq(own, follower));
        self.with_upstreams(is_follower, |found, upstream| found || upstream.depends_on(follower))
    }

    /// The usual case, in few instructions: fresh, with no upstream and no age limit. False says nothing.
    #[inline]
    pub fn is_plainly_fresh(&self) -> bool {
        !self.limits_age
            && self.upstreams.as_ref().is_none_or(|upstreams| !upstreams.any.load(Ordering::Acquire))
            && self.progress.is_within(self.max_staleness)
    }

    pub fn is_fresh(&self) -> bool {
        self.with_upstreams(self.progress.is_within(self.max_staleness), |fresh, upstream| fresh && upstream.is_fresh())
    }

    /// How long after its load began an entry may be served, if a delta may be dropped unnoticed.
    pub fn age_limit(&self) -> Option<Duration> {
        let own = self.limits_age.then_some(self.max_staleness);
        self.with_upstreams(own, |limit, upstream| limit.into_iter().chain(upstream.age_limit()).min())
    }

    /// Drops from `suspects` those that the feed mends by itself. `is_unchanged` tells that one's entry is as it was.
    pub async fn wait_out<T>(&self, suspects: &mut Vec<T>, is_unchanged: impl Fn(&T) -> bool) -> Result<()> {
        if suspects.is_empty() {
            return Ok(());
        }
        if self.progress.latest().is_none() {
            tokio::time::sleep(self.max_staleness).await;
            suspects.retain(is_unchanged);
            return Ok(());
        }
        // The first checkpoint brings the commits so far. The second comes after a look for DDL.
        for pause in [Duration::ZERO, LONGEST_DDL_DELAY.min(self.max_staleness / 2)] {
            if !suspects.is_empty() {
                tokio::time::sleep(pause).await;
                let (now, behind) =
                    (Instant::now(), |_| Error::new(Kind::Retryable, "the feed is too far behind to verify the cache"));
                tokio::time::timeout(self.max_staleness, self.progress.wait_until(|at| at.as_of > now))
                    .await
                    .map_err(behind)??;
                suspects.retain(&is_unchanged);
            }
        }
        Ok(())
    }

    /// Returns once the store is stale.
    pub async fn until_stale(&self) {
        while self.is_fresh() {
            let left = self.tightest_bound().saturating_sub(self.status().lag.unwrap_or_default());
            tokio::time::sleep(left + Duration::from_millis(1)).await;
        }
    }

    /// The tightest `max_staleness` of this store and those that it follows.
    pub fn tightest_bound(&self) -> Duration {
        self.with_upstreams(self.max_staleness, |bound, upstream| bound.min(upstream.tightest_bound()))
    }

    pub fn status(&self) -> Status {
        self.with_upstreams(self.progress.status(self.max_staleness), |own, upstream| {
            let upstream = upstream.status();
            let health = match (own.health, upstream.health) {
                (Health::Live | Health::Interrupted, Health::Stale | Health::Ended) => Health::Stale,
                (Health::Live, Health::Interrupted) => Health::Interrupted,
                (own, _) => own,
            };
            let cause = upstream.last_error.filter(|_| upstream.health != Health::Live);
            Status { health, lag: own.lag.max(upstream.lag), last_error: cause.or(own.last_error), cursor: own.cursor }
        })
    }

    /// Wraps a subscription to this store, so that a store that follows it shares its staleness.
    pub fn pass_down<S: Stream + Unpin>(&self, mut events: S) -> impl Stream<Item = S::Item> + use<S> {
        let (store, mut link) = (self.clone(), None);
        futures::stream::poll_fn(move |cx| {
            let polled = events.poll_next_unpin(cx);
            link = match polled {
                Poll::Ready(None) => None,
                _ => link.take().or_else(|| Link::to_current_follower(&store)),
            };
            polled
        })
    }
}
