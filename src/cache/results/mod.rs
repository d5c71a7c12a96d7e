//! Cached results that know what they read: an index's groups, derived values and the query cache's rows.
//!
//! A *run* computes a result in one database snapshot, and lists its *dependencies*: keys, groups, rows and tables. Each commit
//! is turned into the dependencies that it *hits*. A result is served until one of its own is hit.
//!
//! A reader that finds a run going must not take a result that is older than the reader's own
//! commit. So it takes that result only if nothing has outdated it. Otherwise it takes the next
//! run's, which began after the reader did. A read thus waits for two runs at most.
//!
//! The invariant: a key has one shared run at a time, and only that one is cached. So its results never go back.
//!
//! While the feed is behind, or a run reads what the log may lack, nothing would outdate its result. Each reader then
//! has a run of its own.

mod columns;
mod dependency;
mod explanation;
mod graph;
mod inline;
#[cfg(test)]
mod races;
mod shape;
#[cfg(test)]
mod sharing;
mod unfollowed;
mod watch;

use std::borrow::Borrow;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio::time::Instant;
use tracing::Instrument;

use self::unfollowed::Unfollowed;
use super::hot_set::Trust;
use super::{Cache, CacheSettings, Drops, Equality, Flight, Health, Known, Miss, Verification, WhenStale};
use crate::model::Kind;
use crate::task::{Runtime, StoreTasks};
use crate::{Error, Key, Result};
pub(crate) use dependency::{Dependencies, Dependency, HitFinder, KeyHits};
pub use explanation::{Explanation, Scope, TableDependency};
pub(crate) use graph::{Graph, Notes, Registration};
pub(crate) use inline::{Claim, Lead};
pub(crate) use shape::{Grouping, Outline, Shape};
pub(crate) use watch::watch_result;

/// Makes an index's or a derived value's results.
pub(crate) trait Compute<K, V>: Send + Sync {
    /// Reads one snapshot. `None` if it stepped aside, and nobody waits for it any more.
    fn run<'a>(&'a self, key: &'a K, turn: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<V>>>>;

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

/// Those who wait for a run subscribe to this.
type Readers = tokio::sync::watch::Sender<()>;

/// `None` for a run that must queue.
type Place = Option<OwnedSemaphorePermit>;

/// A run's place among those that may go at once.
pub(crate) struct Turn<'a> {
    /// Started before the run. Restart them after a long wait.
    pub notes: Notes,
    /// The feed is up to date, so the run may read what other caches hold.
    pub may_use_memory: bool,
    /// Its result is only compared with the cached one.
    pub is_verification: bool,
    /// False if it only took what was in memory already, and so does not count.
    pub is_load: bool,
    place: Place,
    places: &'a Arc<Semaphore>,
    readers: &'a Readers,
}

impl Turn<'_> {
    /// Leaves the place to others for a while. False if the run's readers have left by then.
    pub async fn step_aside(&mut self, time: Duration) -> bool {
        self.place = None;
        tokio::time::sleep(time).await;
        self.place = Arc::clone(self.places).acquire_owned().await.ok();
        !self.readers.is_closed()
    }
}

pub(crate) struct Results<K, V> {
    pub cache: Arc<Cache<K, Computed<V>>>,
    pub unfollowed: Unfollowed<K>,
    id: u64,
    graph: Arc<Graph>,
    /// The handles own it. Watches hold the results, and must not keep a database running.
    /// `None` if its readers make the runs.
    compute: Option<Weak<dyn Compute<K, V>>>,
    /// As many runs may go at once as the pool has connections, and the rest queue.
    places: Arc<Semaphore>,
    /// Watches take half of the places at most, and never queue for more. So a `get` goes first.
    watch_places: Semaphore,
}

/// A run that readers share. However it ends, they are told.
struct SharedRun<K: Key, V: Send + Sync + 'static> {
    results: Arc<Results<K, V>>,
    key: K,
    flight: Arc<Flight<Computed<V>>>,
}

impl<K: Key, V: Send + Sync + 'static> SharedRun<K, V> {
    async fn run(self, place: Place) {
        // A reader who comes just after the last one left is sent round again.
        let ran = self.results.run(&self.key, &self.flight.readers, place, false).await;
        let computed = ran.map(|ran| self.results.keep(&self.key, Some(&self.flight), ran));
        self.end(computed.map(|computed| Ok(Known { value: Some(computed), version: None })));
    }

    fn end(&self, answer: Option<Result<Known<Computed<V>>>>) {
        self.results.cache.hot_set.abandon(&self.key, &self.flight);
        let _ = self.flight.result.set(answer);
    }
}

impl<K: Key, V: Send + Sync + 'static> Drop for SharedRun<K, V> {
    fn drop(&mut self) {
        if !self.flight.result.initialized() {
            self.end(Some(Err(StoreTasks::stopped_error())));
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Results<K, V> {
    pub fn new(
        cache: Arc<Cache<K, Computed<V>>>,
        graph: Arc<Graph>,
        compute: Option<Weak<dyn Compute<K, V>>>,
        connections: u32,
    ) -> Arc<Self> {
        let places = (connections as usize).min(Semaphore::MAX_PERMITS);
        let (places, watch_places) = (Arc::new(Semaphore::new(places)), Semaphore::new(places.div_ceil(2)));
        Arc::new(Self {
            cache,
            unfollowed: Unfollowed::new(),
            id: fastrand::u64(..),
            graph,
            compute,
            places,
            watch_places,
        })
    }

    #[inline]
    pub fn hit<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<Computed<V>>>
    where
        K: Borrow<Q>,
    {
        current_result(self.cache.hit(key))
    }

    /// Boxed, so that the future of a `get` that hits stays small.
    pub fn miss(self: &Arc<Self>, key: K) -> BoxFuture<'_, Result<Arc<Computed<V>>>> {
        self.cache.telemetry.misses.add(1);
        Box::pin(async move {
            self.cache.ensure_readable()?;
            let computed = self.run_for_reader(&key).await?;
            // A run can be the first sign of an outage, in which `Serve` gives what is cached.
            let serves = computed.is_outage() && self.cache.settings.when_stale == WhenStale::Serve;
            Ok(serves.then(|| current_result(self.cache.hit_at_any_age(&key))).flatten().unwrap_or(computed))
        })
    }

    /// A miss that lets every `get` go first. It waits on a task, so a watch that is not polled holds no place.
    pub fn miss_for_watch(self: &Arc<Self>, key: K) -> BoxFuture<'static, Result<Arc<Computed<V>>>> {
        let results = Arc::clone(self);
        self.cache.tasks.clone().run(async move {
            let _place = results.watch_places.acquire().await;
            results.miss(key).await
        })
    }

    async fn run_for_reader(self: &Arc<Self>, key: &K) -> Result<Arc<Computed<V>>> {
        let mut has_waited = false;
        while let trust @ (Trust::All | Trust::AnyAge) = self.cache.trust()
            && !self.unfollowed.is_of(key)
        {
            let (flight, is_ours) = match self.cache.hot_set.miss(key, trust) {
                Miss::Found(found) => match current_result(Some(found)) {
                    Some(computed) => return Ok(computed),
                    None => {
                        self.evict_if_outdated(key);
                        continue;
                    }
                },
                Miss::Join(flight) => (flight, false),
                Miss::Lead(flight) => (flight, true),
            };
            let _waiting = flight.readers.subscribe();
            if is_ours {
                let run = SharedRun { results: Arc::clone(self), key: key.clone(), flight: Arc::clone(&flight) };
                self.start(run.run(self.free_place()));
            }
            let Some(computed) = flight.result.wait().await.clone().transpose()?.and_then(|known| known.value) else {
                continue;
            };
            let is_newest = !computed.registration.is_outdated() && !flight.is_overtaken();
            // A second run began after this read did.
            if is_ours || computed.is_followed && (has_waited || is_newest) {
                return Ok(computed);
            }
            if !computed.is_followed {
                break;
            }
            has_waited = true;
        }
        self.run_alone(key.clone()).await
    }

    async fn run_alone(self: &Arc<Self>, key: K) -> Result<Arc<Computed<V>>> {
        let (results, (reader, answer)) = (Arc::clone(self), oneshot::channel());
        let ((readers, _waiting), place) = (tokio::sync::watch::channel(()), self.free_place());
        self.start(async move {
            if let Some(ran) = results.run(&key, &readers, place, false).await {
                let _ = reader.send(results.keep(&key, None, ran));
            }
        });
        answer.await.map_err(|_| StoreTasks::stopped_error())
    }

    /// Taken by the reader. By the time that a run's task starts, its reader may have left and a place come free.
    fn free_place(&self) -> Place {
        Arc::clone(&self.places).try_acquire_owned().ok()
    }

    /// On a task, so that it ends and frees its connection whatever its readers do.
    fn start(&self, run: impl Future<Output = ()> + Send + 'static) {
        Runtime::current().detach(self.cache.tasks.until_stopped(run).map(drop));
    }

    /// Caches a shared run's result, if it may be. Once a reader has a result, no older one may be served.
    fn keep(
        &self,
        key: &K,
        flight: Option<&Arc<Flight<Computed<V>>>>,
        (computed, may_be_cached): (Computed<V>, bool),
    ) -> Arc<Computed<V>> {
        let computed = Arc::new(computed);
        if !computed.is_outage() {
            let known = Known { value: Some(Arc::clone(&computed)), version: None };
            let known = Some(&known).filter(|_| may_be_cached && !computed.registration.is_outdated());
            self.cache.hot_set.replace(key, flight, known);
            // A hit that came just before found nothing to evict.
            self.evict_if_outdated(key);
        }
        computed
    }

    /// One run, which leaves the hot set as it is. Also tells whether its result may be cached. `None` if its readers left.
    ///
    /// Its time limit starts when it leaves the queue, or under overload each would begin just before its deadline.
    async fn run(
        self: &Arc<Self>,
        key: &K,
        readers: &Readers,
        place: Place,
        is_verification: bool,
    ) -> Option<(Computed<V>, bool)> {
        let CacheSettings { name, load_timeout: limit, .. } = &self.cache.settings;
        let place = match place {
            Some(place) => Some(place),
            None => tokio::select! {
                biased;
                () = readers.closed() => return None,
                place = tokio::time::timeout(*limit, Arc::clone(&self.places).acquire_owned()) => place.ok().and_then(Result::ok),
            },
        };
        let (began, may_use_memory) = (Instant::now(), !is_verification && self.cache.is_trusted());
        let notes = self.graph.start_notes();
        let mut turn =
            Turn { notes, may_use_memory, is_verification, is_load: true, place, places: &self.places, readers };
        let late = |how: &str| Err(Error::retryable(format!("the run timed out after {limit:?}{how}")));
        if turn.place.is_none() {
            return Some(self.conclude(key, began, turn.notes, late(" behind other runs"), None));
        }
        let run = async { self.compute()?.run(key, &mut turn).await };
        let run = AssertUnwindSafe(run).catch_unwind().instrument(tracing::debug_span!("run", store = &**name));
        let ran = match tokio::time::timeout(*limit, run).await {
            Ok(Ok(ran)) => ran.transpose()?,
            Ok(Err(_)) => Ok(Ran::failed(Error::new(Kind::Other, "its function panicked"))),
            Err(_) => late(", counting its wait for a connection"),
        };
        if turn.is_load {
            self.cache.telemetry.loaded_in(began.elapsed());
        }
        Some(self.conclude(key, began, turn.notes, ran, None))
    }

    fn compute(&self) -> Result<Arc<dyn Compute<K, V>>> {
        self.compute.as_ref().and_then(Weak::upgrade).ok_or_else(StoreTasks::stopped_error)
    }

    /// Makes a run, and tells what it read. Nothing is cached.
    pub async fn explain(&self, key: &K) -> Result<Explanation> {
        let ((readers, _waiting), limit) = (tokio::sync::watch::channel(()), self.cache.settings.load_timeout);
        let mut turn = Turn {
            notes: self.graph.start_notes(),
            may_use_memory: false,
            is_verification: true,
            is_load: true,
            place: None,
            places: &self.places,
            readers: &readers,
        };
        let ran = tokio::time::timeout(limit, self.compute()?.run(key, &mut turn)).await;
        let ran = ran.map_err(|_| Error::retryable(format!("the run timed out after {limit:?}")))??;
        let Ran { value, read, may_be_cached, unfollowed } = ran.ok_or_else(StoreTasks::stopped_error)?;
        let too_large = (!may_be_cached).then(|| Error::invalid("it has too many rows"));
        value.map(|_| read.explain(unfollowed.or(too_large).as_ref()))
    }

    /// Registers what a run has read. The result's drop is counted in `drops` too.
    fn conclude(
        self: &Arc<Self>,
        key: &K,
        began: Instant,
        notes: Notes,
        ran: Result<Ran<V>>,
        drops: Option<Arc<Drops>>,
    ) -> (Computed<V>, bool) {
        self.cache.load_health.record(ran.as_ref().err());

        let Ran { mut value, mut read, may_be_cached, unfollowed } = ran.unwrap_or_else(Ran::failed);
        let is_followed = unfollowed.is_none();
        if value.is_ok() && self.unfollowed.record(key, unfollowed.as_ref()) {
            tracing::warn!(store = &*self.cache.settings.name, "results are not cached: its status says why");
        }
        if let Some(cause) = unfollowed.filter(|_| self.cache.settings.when_stale == WhenStale::Fail) {
            value = value.and(Err(cause));
        }
        if value.is_err() {
            self.cache.telemetry.load_errors.add(1);
            read.add(Dependency::any_commit());
        }
        let may_be_cached = may_be_cached && is_followed && value.is_ok();
        let value = value.map(Arc::new).map_err(|error| error.in_store(&self.cache.settings.name));
        let registration = self.register(key, notes, read, self.evictor(key, may_be_cached, drops));
        (Computed { value, began, is_followed, registration }, may_be_cached)
    }

    /// Registers something that is known of a key, which `invalidate` outdates too.
    pub fn register(
        &self,
        key: &K,
        notes: Notes,
        mut read: Dependencies,
        outdated: impl FnOnce(Option<&str>) + Send + 'static,
    ) -> Registration {
        read.add(Dependency::entry(self.id, key));
        read.add(Dependency::cache(self.id));
        notes.register(read, outdated)
    }

    fn evictor(
        self: &Arc<Self>,
        key: &K,
        is_cached: bool,
        drops: Option<Arc<Drops>>,
    ) -> impl FnOnce(Option<&str>) + Send + use<K, V> {
        let (results, key) = (Arc::downgrade(self), key.clone());
        move |table| {
            let Some(results) = results.upgrade().filter(|_| is_cached) else { return };
            results.evict_if_outdated(&key);
            if let Some(table) = table {
                results.cache.telemetry.dropped_by(table);
                drops.inspect(|drops| drops.add(table));
            }
        }
    }

    /// Caches a result that no reader has asked for, unless the key has one or a run is making one.
    pub fn offer(self: &Arc<Self>, key: &K, notes: Notes, value: V, read: Dependencies) {
        let Miss::Lead(flight) = self.cache.hot_set.miss(key, Trust::All) else { return };
        let run = SharedRun { results: Arc::clone(self), key: key.clone(), flight };
        let registration = self.register(key, notes, read, self.evictor(key, true, None));
        let computed = Computed { value: Ok(Arc::new(value)), began: Instant::now(), is_followed: true, registration };
        self.keep(key, Some(&run.flight), (computed, true));
        // Readers who joined meanwhile go round again.
        run.end(None);
    }

    /// Whether a read would hit. It does not count as one.
    pub fn has(&self, key: &K) -> bool {
        current_result(self.cache.hot_set.settled_entry(key)).is_some()
    }

    /// A watch can keep an older result of the key registered, whose hit says nothing of this one.
    fn evict_if_outdated(&self, key: &K) {
        if self.cache.hot_set.settled_entry(key).is_some_and(|entry| current_result(Some(entry)).is_none()) {
            self.cache.hot_set.evict(key);
        }
    }

    /// Runs up to `sample` cached keys again, and drops the results that are stale.
    pub async fn verify(self: Arc<Self>, sample: usize, equal: Equality<V>) -> Result<Verification<K>> {
        let (mut checked, mut suspects) = (0, Vec::new());
        let (readers, _waiting) = tokio::sync::watch::channel(());
        for key in self.cache.hot_set.sample(sample) {
            let Some(cached) = current_result(self.cache.hot_set.settled_entry(&key)) else { continue };
            let Some((again, _)) = self.run(&key, &readers, None, true).await else { continue };
            checked += 1;
            match (&cached.value, again.value) {
                // A value with a NaN equals nothing, so it cannot be compared.
                (Ok(old), Ok(new)) if equal(old, &new) || !equal(&new, &new) => {}
                (_, Err(error)) if error.is_retryable() => return Err(error),
                _ => suspects.push((key, cached)),
            }
        }
        self.cache.wait_out(&mut suspects, |(_, cached)| !cached.registration.is_outdated()).await?;
        let stale = suspects.into_iter().map(|(key, _)| key).inspect(|key| self.invalidate(key));
        Ok(self.cache.verified(checked, stale.collect()))
    }

    pub fn invalidate(&self, key: &K) {
        self.graph.hit(&[Dependency::entry(self.id, key)]);
    }

    pub fn invalidate_all(&self) {
        self.graph.hit(&[Dependency::cache(self.id)]);
    }
}

/// A result is marked as outdated before it is evicted.
#[inline]
pub(crate) fn current_result<V>(entry: Option<Known<Computed<V>>>) -> Option<Arc<Computed<V>>> {
    entry?.value.filter(|computed| !computed.registration.is_outdated())
}
