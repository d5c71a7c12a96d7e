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

use super::bypass::Bypass;
use super::{Health, Progress, Status};

tokio::task_local! {
    /// Those of the store whose feed this task polls.
    static UPSTREAMS: Arc<Upstreams>;
}

/// One store's feed, judged by that store's staleness bound.
#[derive(Clone)]
pub(crate) struct Freshness {
    pub progress: Arc<Progress>,
    pub max_staleness: Duration,
    pub bypass: Arc<Bypass>,
    /// The feed cannot show its gaps, and the user asked for a bound all the same.
    limits_age: bool,
    /// `None` for a store that follows a change log.
    upstreams: Option<Arc<Upstreams>>,
}

/// The stores whose subscriptions a feed is made of. They never form a cycle.
#[derive(Default)]
struct Upstreams {
    /// Whether there has ever been one. Spares other stores' hits the load of `stores`.
    any: AtomicBool,
    stores: ArcSwap<Vec<Arc<Freshness>>>,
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
        Self { progress, max_staleness, bypass: Arc::default(), limits_age: false, upstreams: None }
    }

    pub fn of_feed(progress: Progress, max_staleness: Duration, limits_age: bool) -> Self {
        Self { limits_age, upstreams: Some(Arc::default()), ..Self::of_log(Arc::new(progress), max_staleness) }
    }

    /// Runs a follower's work, and takes the subscriptions that it polls for this store's upstreams.
    pub fn collect_upstreams<F: Future>(&self, follower: F) -> impl Future<Output = F::Output> + use<F> {
        UPSTREAMS.scope(self.upstreams.clone().unwrap_or_default(), follower)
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

    /// The usual case, in few instructions: fresh, with no upstream, bypass or age limit. False says nothing.
    #[inline]
    pub fn is_plainly_fresh(&self) -> bool {
        !self.limits_age
            && !self.bypass.is_set()
            && self.upstreams.as_ref().is_none_or(|upstreams| !upstreams.any.load(Ordering::Acquire))
            && self.progress.is_within(self.max_staleness)
    }

    pub fn is_fresh(&self) -> bool {
        self.with_upstreams(self.progress.is_within(self.max_staleness), |fresh, upstream| fresh && upstream.is_fresh())
    }

    /// Whether this store, or one that it follows, must not use its cache.
    pub fn is_bypassed(&self) -> bool {
        self.with_upstreams(self.bypass.is_set(), |bypassed, upstream| bypassed || upstream.is_bypassed())
    }

    /// How long after its load began an entry may be served, if a delta may be dropped unnoticed.
    pub fn age_limit(&self) -> Option<Duration> {
        let own = self.limits_age.then_some(self.max_staleness);
        self.with_upstreams(own, |limit, upstream| limit.into_iter().chain(upstream.age_limit()).min())
    }

    /// Returns once the store is stale or bypassed.
    pub async fn until_stale(&self) {
        while self.is_fresh() && !self.is_bypassed() {
            let left = self.tightest_bound().saturating_sub(self.status().lag.unwrap_or_default());
            tokio::time::sleep(left + Duration::from_millis(1)).await;
        }
    }

    /// The tightest `max_staleness` of this store and those that it follows.
    pub fn tightest_bound(&self) -> Duration {
        self.with_upstreams(self.max_staleness, |bound, upstream| bound.min(upstream.tightest_bound()))
    }

    pub fn status(&self) -> Status {
        self.with_upstreams(self.bypass.add_to(self.progress.status(self.max_staleness)), |own, upstream| {
            let upstream = upstream.status();
            let health = match (own.health, upstream.health) {
                (Health::Live | Health::Interrupted, Health::Stale | Health::Ended) => Health::Stale,
                (Health::Live, upstream) => upstream,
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
