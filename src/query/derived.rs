//! What users call on a derived value, and through `Deref`, on an index.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;
use futures::Stream;

use super::builder::{DerivedSettings, Weigh};
use crate::cache::{
    Cache, CacheKind, CacheStatus, Compute, Computed, Equality, Explanation, Freshness, Monitored, Progress, Results,
    RunScope, Weigher, current_result, watch_result,
};
use crate::capture::ChangeLog;
use crate::engine::Dialect;
use crate::hub::{Hub, Interest};
use crate::task::Task;
use crate::{Health, Key, Receipt, Result, Stats, Status, Verification, task};

/// A cached function of the database, from [`Database::derive`](crate::Database::derive). A result is served from memory
/// until something that it read changes.
///
/// Clones share everything. Dropping the last one stops its runs and ends its watches. Every method
/// is cancel safe.
#[derive_where(Clone)]
pub struct Derived<K, V>(Arc<DerivedHandle<K, V>>);

struct DerivedHandle<K, V> {
    results: Arc<Results<K, V>>,
    compute: Arc<dyn Compute<K, V>>,
    kind: CacheKind,
    watch_interval: Duration,
    _interest: Interest,
    _tasks: [Option<Task>; 2],
}

impl<K, V> Drop for DerivedHandle<K, V> {
    fn drop(&mut self) {
        self.results.cache.tasks.stop();
    }
}

/// Returns once the log's reader has taken on the index or derived value that was just made.
pub(super) async fn until_followed<DB: Dialect>(log: &ChangeLog<DB>) -> Result<()> {
    log.runner.ensure_change_log()?;
    // Twice, since the round that is going may have looked for DDL before it knew of this one.
    log.follow(&log.hub.progress).await?;
    log.follow(&log.hub.progress).await
}

impl<K: Key, V: Send + Sync + 'static> Derived<K, V> {
    /// With no way to weigh them, each result counts as one.
    pub(super) fn new(
        hub: &Hub,
        connections: u32,
        kind: CacheKind,
        settings: DerivedSettings,
        compute: Arc<dyn Compute<K, V>>,
        weigh_by_default: Option<Weigh<K, V>>,
    ) -> Result<Self> {
        let interest =
            hub.dependents.add_interest((kind == CacheKind::Derived).then(|| settings.cache.staleness_bound()));
        let DerivedSettings { cache: settings, watch_interval, weigh, equal } = settings;
        let weigh = weigh.and_then(|weigh| Some(*weigh.downcast::<Weigh<K, V>>().ok()?)).or(weigh_by_default);
        let weigher = weigh.map(|weigh| -> Weigher<K, Computed<V>> {
            Box::new(move |key, computed| {
                computed.and_then(|it| it.value.as_deref().ok()).map_or(1, |value| weigh(key, value))
            })
        });
        let freshness = Freshness::of_log(Arc::clone(&hub.progress), settings.staleness_bound());
        let (cache, graph) = (Cache::new(settings, weigher, Some(freshness)), Arc::clone(&hub.dependents.graph));
        let results = Results::new(Arc::clone(&cache), graph, Some(Arc::downgrade(&compute)), connections);
        let equal = equal.and_then(|equal| equal.downcast_ref::<Equality<V>>().copied()).unwrap_or(|_, _| true);
        let verified = Arc::clone(&results);
        let _tasks =
            [cache.start_ticking()?, cache.keep_verifying(move |sample| Arc::clone(&verified).verify(sample, equal))?];
        let handle = Arc::new(DerivedHandle { kind, results, compute, watch_interval, _interest: interest, _tasks });
        hub.add_cache(Arc::downgrade(&handle) as _);
        Ok(Self(handle))
    }

    pub(super) fn results(&self) -> &Arc<Results<K, V>> {
        &self.0.results
    }

    /// Its name, as errors and metrics show it.
    pub fn name(&self) -> &str {
        &self.0.results.cache.settings.name
    }

    /// The result for a key, from the cache or else a run. Concurrent misses share a run. It has
    /// every commit that this process has made.
    ///
    /// # Errors
    /// The function's or the database's, which are not cached; a query that writes; a retryable one when the run times out.
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Result<Arc<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let results = &self.0.results;
        RunScope::refuse_read_of(|| Arc::clone(&results.cache.settings.name))?;
        match results.hit(key) {
            Some(computed) => crate::task::cooperatively(computed).await.value.clone(),
            None => results.miss(key.to_owned()).await.map_err(|error| error.in_store(self.name()))?.value.clone(),
        }
    }

    /// What [`get`](Self::get) would give without a run, or `None`. It never waits, and needs no runtime.
    ///
    /// While results are [stale](Health::Stale) none counts as cached, unless it is set to
    /// [serve](crate::WhenStale::Serve). One past the default `max_age` does.
    pub fn get_cached<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Arc<V>>
    where
        K: Borrow<Q>,
    {
        let cache = &self.0.results.cache;
        RunScope::refuse_read_of(|| Arc::clone(&cache.settings.name)).ok()?;
        current_result(cache.hit_at_any_age(key))?.value.clone().ok()
    }

    /// The result now, and again whenever it differs: a live query. A slow watcher skips results.
    /// After an error the stream goes on and recovers by itself. It ends when the last handle is dropped.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// # let by_slug = posts.index::<String>("slug").open().await?;
    /// let mut teas = by_slug.watch("tea");
    /// assert_eq!(teas.try_next().await?.unwrap().len(), 1);
    /// sqlx::query("DELETE FROM posts").execute(db.pool()).await?;
    /// assert_eq!(teas.try_next().await?.unwrap().len(), 0);
    /// # Ok(()) }
    /// ```
    pub fn watch<Q>(&self, key: &Q) -> impl Stream<Item = Result<Arc<V>>> + Send + Unpin + use<K, V, Q>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
        V: PartialEq,
    {
        watch_result(Arc::clone(&self.0.results), key.to_owned(), self.0.watch_interval)
    }

    /// Drops a key's result, and has its watchers read it again.
    pub fn invalidate<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.0.results.invalidate(&key.to_owned());
    }

    /// The same for every key.
    pub fn invalidate_all(&self) {
        self.0.results.invalidate_all();
    }

    /// Waits until reads here see the commit that another process made.
    ///
    /// # Errors
    /// A retryable one on timeout. At once, if the receipt is not from this database's change log.
    pub async fn wait_for(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let Some(progress) = self.0.progress() else { return Ok(()) };
        progress.wait_for_receipt(receipt, timeout).await.map_err(|error| error.in_store(self.name()))
    }

    /// Runs up to `sample` cached keys again, and drops the results that are stale. A difference
    /// counts only if it outlasts the changes in flight.
    ///
    #[doc = with_posts!()]
    /// let now = db.derive("now", |_, (): ()| async { Ok(std::time::Instant::now()) });
    /// let now = now.max_age(std::time::Duration::from_secs(3600)).open().await?;
    /// now.get(&()).await?;
    /// assert_eq!(now.verify(100).await?.stale().len(), 1); // It has changed, unseen.
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Self::get), or a retryable one if the change log is too far behind to tell.
    pub async fn verify(&self, sample: usize) -> Result<Verification<K>>
    where
        V: PartialEq,
    {
        task::in_runtime(Arc::clone(&self.0.results).verify(sample, V::eq))
            .await
            .map_err(|error| error.in_store(self.name()))
    }

    /// Runs the function for a key, and tells whether its result would be cached, why not, and what would drop it.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub async fn explain<Q>(&self, key: &Q) -> Result<Explanation>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        task::in_runtime(self.0.results.explain(&key.to_owned())).await.map_err(|error| error.in_store(self.name()))
    }

    /// Its counts so far. A run counts as a load.
    pub fn stats(&self) -> Stats {
        self.0.results.cache.stats()
    }

    /// The health of the change log, and of its runs. An error of the function's own does not count.
    /// It is [`Uncached`](Health::Uncached) while runs read what cannot be followed, such as a table that is not tracked.
    pub fn status(&self) -> Status {
        self.0.status()
    }
}

impl<K: Key, V: Send + Sync + 'static> DerivedHandle<K, V> {
    fn status(&self) -> Status {
        let unfollowed = || Some((Health::Uncached, self.results.unfollowed.cause()?));
        self.results.cache.status(self.compute.bypass().or_else(unfollowed))
    }
}

impl<K: Key, V: Send + Sync + 'static> Monitored for DerivedHandle<K, V> {
    fn report(&self) -> CacheStatus {
        self.results.cache.report(self.kind, self.status())
    }

    fn progress(&self) -> Option<&Progress> {
        Some(&self.results.cache.freshness.as_ref()?.progress)
    }
}

impl<K, V> AsRef<Self> for Derived<K, V> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<K, V> fmt::Debug for Derived<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Derived").field("name", &self.0.results.cache.settings.name).finish_non_exhaustive()
    }
}
