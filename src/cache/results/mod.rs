//! Caches one index's or derived value's results, and runs each key once at a time.
//!
//! A reader that finds a run going must not take a result that is older than the reader's own
//! commit. So it takes that result only if nothing has outdated it. Otherwise it takes the next
//! run's, which began after the reader did. A read thus waits for two runs at most.
//!
//! While the feed is behind, or a run reads what the log may lack, nothing would outdate its result. Each reader then
//! has a run of its own.

mod dependency;
mod graph;
mod runs;
mod unfollowed;
mod watch;

use std::borrow::Borrow;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Weak};

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;
use tracing::Instrument;

use self::graph::Registration;
use self::runs::{Runs, Ticket, Turn};
use self::unfollowed::Unfollowed;
use super::hot_set::Weigher;
use super::{Bounds, Freshness, Health, HotSet, Known, LoadHealth, Stats, Telemetry, WhenStale};
use crate::model::Kind;
use crate::query::Settings;
use crate::task::{Runtime, StoreTasks};
use crate::{Error, Key, Result, Version};
pub(crate) use dependency::{Dependencies, Dependency, HitFinder, KeyHits, MOST_PARTS};
pub(crate) use graph::{Graph, Notes};
pub(crate) use watch::watch;

/// Makes an index's or a derived value's results.
pub(crate) trait Compute<K, V>: Send + Sync {
    /// Reads one snapshot. `notes` were started before; restart them after a long wait.
    fn run<'a>(&'a self, key: &'a K, notes: &'a mut Notes) -> BoxFuture<'a, Result<Ran<V>>>;

    /// Why no run can be cached for now, or succeed at all.
    fn bypass(&self) -> Option<(Health, Error)> {
        None
    }
}

/// A run that the database answered.
pub(crate) struct Ran<V> {
    /// An error here is about this key alone, and says nothing of health.
    pub value: Result<V>,
    pub read: Dependencies,
    pub may_be_cached: bool,
    /// Why the log may lack changes to what it read.
    pub unfollowed: Option<Error>,
}

impl<V> Ran<V> {
    pub fn failed(error: Error) -> Self {
        Self { value: Err(error), read: Dependencies::default(), may_be_cached: false, unfollowed: None }
    }
}

/// One run's result.
pub(crate) struct Computed<V> {
    pub value: Result<Arc<V>>,
    pub began: Instant,
    pub registration: Registration,
    /// Whether every change to what it read outdates it.
    pub is_followed: bool,
}

impl<V> Computed<V> {
    /// Whether the database gave no answer.
    fn is_outage(&self) -> bool {
        self.value.as_ref().is_err_and(Error::is_retryable)
    }
}

/// A run's result, and whether a reader who came after the run began may take it.
type Answer<V> = (Arc<Computed<V>>, bool);

pub(crate) struct Cache<K, V> {
    pub settings: Settings,
    pub hot_set: HotSet<K, Computed<V>>,
    pub freshness: Freshness,
    pub telemetry: Telemetry,
    pub load_health: LoadHealth,
    pub unfollowed: Unfollowed<K>,
    pub tasks: StoreTasks,
    id: u64,
    graph: Arc<Graph>,
    /// The handles own it. Watches hold the cache, and must not keep a database running.
    compute: Weak<dyn Compute<K, V>>,
    runs: Arc<Runs<K, Answer<V>>>,
    /// The hot set orders a key's results by a version.
    next_version: AtomicI64,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// Without `weigh`, each result counts as one.
    pub fn new(
        settings: Settings,
        graph: Arc<Graph>,
        freshness: Freshness,
        compute: Weak<dyn Compute<K, V>>,
        weigh: Option<fn(&V) -> u32>,
        connections: u32,
    ) -> Self {
        let weigher = weigh.map(|weigh| -> Weigher<K, Computed<V>> {
            Box::new(move |_, computed| computed.and_then(|computed| computed.value.as_deref().ok()).map_or(1, weigh))
        });
        let bounds =
            Bounds { capacity: settings.capacity, weigher, max_age: settings.max_age, replica_lag: Default::default() };
        Self {
            hot_set: HotSet::new(bounds),
            freshness,
            telemetry: Telemetry::new(&settings.name),
            load_health: LoadHealth::default(),
            unfollowed: Unfollowed::new(),
            tasks: StoreTasks::default(),
            id: fastrand::u64(..),
            graph,
            compute,
            runs: Runs::new(connections),
            next_version: AtomicI64::new(1),
            settings,
        }
    }

    #[inline]
    fn is_trusted(&self) -> bool {
        // It follows the log, so it has no upstream.
        self.settings.when_stale == WhenStale::Serve || self.freshness.is_plainly_fresh()
    }

    #[inline]
    pub fn hit<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<Computed<V>>>
    where
        K: Borrow<Q>,
    {
        let found = self.is_trusted().then(|| self.hot_set.get(key)?.value)??;
        // It is marked before it is evicted.
        (!found.registration.is_outdated()).then(|| self.telemetry.hit())?;
        Some(found)
    }

    /// Boxed, so that the future of a `get` that hits stays small.
    pub fn miss(self: &Arc<Self>, key: K) -> BoxFuture<'_, Result<Arc<Computed<V>>>> {
        self.telemetry.misses.add(1);
        Box::pin(async move {
            if self.settings.when_stale == WhenStale::Fail && !self.is_trusted() {
                return Err(Error::new(Kind::Retryable, "the feed is down or behind, so the cache may be stale"));
            }
            let served = || self.cached(&key).filter(|_| self.settings.when_stale == WhenStale::Serve);
            if let Some(due) = served().filter(|_| !self.freshness.is_fresh()) {
                return Ok(due);
            }
            // A run can be the first sign of an outage too.
            let computed = self.run_for_reader(&key).await?;
            Ok(served().filter(|_| computed.is_outage()).unwrap_or(computed))
        })
    }

    async fn run_for_reader(self: &Arc<Self>, key: &K) -> Result<Arc<Computed<V>>> {
        if !self.is_trusted() || self.unfollowed.is_of(key) {
            return self.run_alone(key).await;
        }
        for is_last in [false, true] {
            let (computed, is_current) = self.share_run(key).await?;
            // The second run began after this read did.
            if is_current || is_last && computed.is_followed {
                return Ok(computed);
            }
            if !computed.is_followed {
                break;
            }
        }
        self.run_alone(key).await
    }

    /// A miss that lets every `get` go first. It waits on a task, so a watch that is not polled holds no place.
    pub fn miss_for_watch(self: &Arc<Self>, key: K) -> BoxFuture<'static, Result<Arc<Computed<V>>>> {
        let cache = Arc::clone(self);
        self.tasks.clone().run(async move {
            let _place = cache.runs.for_watches.acquire().await;
            cache.miss(key).await
        })
    }

    /// Also tells whether the result is as good as that of a run which this call began.
    async fn share_run(self: &Arc<Self>, key: &K) -> Result<Answer<V>> {
        let (ticket, turn) = self.runs.share(key);
        let is_ours = turn.is_some();
        match (turn, self.cached(key).filter(|_| is_ours && !self.hot_set.is_due(key))) {
            // A run has ended since this read missed.
            (Some(turn), Some(cached)) => turn.end(|_, _| (cached, true)),
            (Some(turn), None) => self.start(turn),
            (None, _) => {}
        }
        let (computed, may_be_shared) = answer_of(ticket).await?;
        let is_current = is_ours || may_be_shared && computed.is_followed && !computed.registration.is_outdated();
        Ok((computed, is_current))
    }

    async fn run_alone(self: &Arc<Self>, key: &K) -> Result<Arc<Computed<V>>> {
        let (ticket, turn) = self.runs.alone(key);
        self.start(turn);
        Ok(answer_of(ticket).await?.0)
    }

    /// On a task, so that it ends and frees its connection whatever its readers do.
    fn start(self: &Arc<Self>, turn: Turn<K, Answer<V>>) {
        Runtime::current().detach(self.tasks.until_stopped(Arc::clone(self).run(turn)).map(drop));
    }

    async fn run(self: Arc<Self>, mut turn: Turn<K, Answer<V>>) {
        let (limit, key) = (self.settings.load_timeout, turn.key.clone());
        let (computed, may_be_cached) = match tokio::time::timeout(limit, turn.begin()).await {
            Ok(false) => return,
            Ok(true) => self.compute(&key).await,
            Err(_) => {
                let late = Error::new(Kind::Retryable, format!("the run timed out after {limit:?} behind other runs"));
                self.conclude(&key, Instant::now(), self.graph.start_notes(), Err(late))
            }
        };
        let computed = Arc::new(computed);
        turn.end(|key, is_newest| {
            // Once a reader has this result, no older one may be served.
            if !computed.is_outage() {
                self.hot_set.invalidate(key, None);
            }
            if is_newest && may_be_cached && !computed.registration.is_outdated() {
                let version = Version::new(self.next_version.fetch_add(1, Ordering::Relaxed));
                self.hot_set.pin(key);
                self.hot_set.unpin(key, Some(&Known { value: Some(Arc::clone(&computed)), version: Some(version) }));
                // A hit that came just before found nothing to evict.
                self.evict_if_outdated(key);
            }
            (Arc::clone(&computed), is_newest)
        });
    }

    /// Does not count as a use.
    pub fn cached(&self, key: &K) -> Option<Arc<Computed<V>>> {
        self.hot_set.settled_entry(key)?.value.filter(|cached| !cached.registration.is_outdated())
    }

    /// One run, which leaves the hot set as it is. Also tells whether its result may be cached.
    pub async fn compute(self: &Arc<Self>, key: &K) -> (Computed<V>, bool) {
        let (began, mut notes, name) = (Instant::now(), self.graph.start_notes(), &*self.settings.name);
        let run = async { self.compute.upgrade().ok_or_else(StoreTasks::stopped_error)?.run(key, &mut notes).await };
        let run = AssertUnwindSafe(run).catch_unwind().instrument(tracing::debug_span!("run", store = name));
        let ran = match tokio::time::timeout(self.settings.load_timeout, run).await {
            Ok(ran) => ran.unwrap_or_else(|_| Ok(Ran::failed(Error::new(Kind::Other, "its function panicked")))),
            Err(_) => {
                let why = format!(
                    "the run timed out after {:?}, counting its wait for a connection",
                    self.settings.load_timeout
                );
                Err(Error::new(Kind::Retryable, why))
            }
        };
        self.telemetry.loaded_in(began.elapsed());
        self.conclude(key, began, notes, ran)
    }

    /// Registers what a run has read.
    fn conclude(self: &Arc<Self>, key: &K, began: Instant, notes: Notes, ran: Result<Ran<V>>) -> (Computed<V>, bool) {
        self.load_health.record(ran.as_ref().err());

        let Ran { mut value, mut read, may_be_cached, unfollowed } = ran.unwrap_or_else(Ran::failed);
        let is_followed = unfollowed.is_none();
        if value.is_ok() && self.unfollowed.record(key, unfollowed.as_ref()) {
            tracing::warn!(store = &*self.settings.name, "results are not cached: its status says why");
        }
        if let Some(cause) = unfollowed.filter(|_| self.settings.when_stale == WhenStale::Fail) {
            value = value.and(Err(cause));
        }
        read.add(Dependency::entry(self.id, key));
        read.add(Dependency::cache(self.id));
        if value.is_err() {
            self.telemetry.load_errors.add(1);
            read.add(Dependency::any_commit());
        }
        let (cache, key, may_be_cached) =
            (Arc::downgrade(self), key.clone(), may_be_cached && is_followed && value.is_ok());
        let evict =
            move || cache.upgrade().filter(|_| may_be_cached).iter().for_each(|cache| cache.evict_if_outdated(&key));
        let value = value.map(Arc::new).map_err(|error| error.in_store(&self.settings.name));
        (Computed { value, began, is_followed, registration: notes.register(read, evict) }, may_be_cached)
    }

    /// A watch can keep an older result of the key registered, whose hit says nothing of this one.
    fn evict_if_outdated(&self, key: &K) {
        if self.cached(key).is_none() {
            self.hot_set.invalidate(key, None);
        }
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.telemetry.stats();
        self.hot_set.add_to(&mut stats);
        stats
    }

    pub fn invalidate(&self, key: &K) {
        self.graph.hit(&[Dependency::entry(self.id, key)]);
    }

    pub fn invalidate_all(&self) {
        self.graph.hit(&[Dependency::cache(self.id)]);
    }
}

async fn answer_of<V>(mut ticket: Ticket<Answer<V>>) -> Result<Answer<V>> {
    let answer = ticket.wait_for(Option::is_some).await;
    answer.ok().and_then(|answer| answer.clone()).ok_or_else(StoreTasks::stopped_error)
}
