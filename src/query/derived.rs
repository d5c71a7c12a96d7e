//! What users call on a derived value, and through `Deref`, on an index.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use futures::Stream;

use super::Settings;
use crate::cache::{Cache, CacheKind, Compute, Freshness, Monitored, Progress, RunScope, count_ticks, watch};
use crate::capture::ChangeLog;
use crate::engine::Dialect;
use crate::hub::Interest;
use crate::task::{StoreTasks, Task};
use crate::{Health, Key, Receipt, Result, Stats, Status, Verification, task};

/// A cached function of the database, from [`Database::derive`]. A result is served from memory
/// until something that it read changes.
///
/// Clones share everything. Dropping the last one stops its runs and ends its watches. Every method
/// is cancel safe.
pub struct Derived<K, V>(Arc<Handle<K, V>>);

struct Handle<K, V> {
    cache: Arc<Cache<K, V>>,
    compute: Arc<dyn Compute<K, V>>,
    kind: CacheKind,
    tasks: StoreTasks,
    _interest: Interest,
    _ticker: Option<Task>,
}

impl<K, V> Drop for Handle<K, V> {
    fn drop(&mut self) {
        self.tasks.stop();
    }
}

impl<K: Key, V: Send + Sync + 'static> Derived<K, V> {
    /// Returns once the log's reader has taken it on.
    pub(crate) async fn open<DB: Dialect>(
        log: &Arc<ChangeLog<DB>>,
        kind: CacheKind,
        settings: Settings,
        interest: Interest,
        compute: Arc<dyn Compute<K, V>>,
        weigh: Option<fn(&V) -> u32>,
    ) -> Result<Self> {
        log.runner.ensure_change_log()?;
        // Twice, since the round that is going may have looked for DDL before it knew of this one.
        for _ in 0..2 {
            log.follow(&log.hub.progress).await?;
        }
        let (graph, freshness) = (
            Arc::clone(&log.hub.dependents.graph),
            Freshness::of_log(Arc::clone(&log.hub.progress), settings.max_staleness),
        );
        let connections = log.runner.pool.options().get_max_connections();
        let cache = Arc::new(Cache::new(settings, graph, freshness, Arc::downgrade(&compute), weigh, connections));
        let ticker = cache.settings.max_age.backstop().map(|age| {
            let cache = Arc::clone(&cache);
            task::spawn(count_ticks(age, move |now| cache.hot_set.tick(now)))
        });
        let (tasks, _ticker) = (cache.tasks.clone(), ticker.transpose()?);
        let handle = Arc::new(Handle { kind, tasks, cache, compute, _interest: interest, _ticker });
        log.hub.add_cache(Arc::downgrade(&handle) as _);
        Ok(Self(handle))
    }

    /// Its name, as errors and metrics show it.
    pub fn name(&self) -> &str {
        &self.0.cache.settings.name
    }

    /// The result for a key, from the cache or else a run. Concurrent misses share a run. It has
    /// every commit that this process has made.
    ///
    #[doc = with_posts!()]
    /// let squares = db.derive("squares", |_, n: u32| async move { Ok(n * n) }).open().await?;
    /// assert_eq!((*squares.get(&3).await?, *squares.get(&3).await?, squares.stats().loads), (9, 9, 1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The function's or the database's, which are not cached; a query that writes; a retryable one when the run times out.
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Result<Arc<V>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        let cache = &self.0.cache;
        RunScope::refuse_read_of(|| Arc::clone(&cache.settings.name))?;
        match cache.hit(key) {
            Some(computed) => computed.value.clone(),
            None => cache.miss(key.to_owned()).await.map_err(|error| error.in_store(self.name()))?.value.clone(),
        }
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
        task::stream_in_runtime(watch(Arc::clone(&self.0.cache), key.to_owned()))
    }

    /// Drops a key's result, and has its watchers read it again.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// # let by_slug = posts.index::<String>("slug").open().await?;
    /// by_slug.get("tea").await?;
    /// by_slug.invalidate("tea");
    /// assert_eq!(by_slug.stats().entries, 0);
    /// # Ok(()) }
    /// ```
    pub fn invalidate<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.0.cache.invalidate(&key.to_owned());
    }

    /// The same for every key.
    pub fn invalidate_all(&self) {
        self.0.cache.invalidate_all();
    }

    /// Waits until reads here see the commit that another process made.
    ///
    /// # Errors
    /// A retryable one on timeout. At once, if the receipt is not from this database's change log.
    pub async fn wait_for(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let waited = self.0.cache.freshness.progress.wait_for_receipt(receipt, timeout).await;
        waited.map_err(|error| error.in_store(self.name()))
    }

    /// Runs up to `sample` cached keys again, and drops the results that are stale. A difference
    /// counts only if it outlasts the changes in flight.
    ///
    #[doc = with_posts!()]
    /// let now = db.derive("now", |_, (): ()| async { Ok(std::time::Instant::now()) }).open().await?;
    /// now.get(&()).await?;
    /// assert_eq!(now.verify(100).await?.stale().len(), 1); // It needs a `max_age`.
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Self::get), or a retryable one if the change log is too far behind to tell.
    pub async fn verify(&self, sample: usize) -> Result<Verification<K>>
    where
        V: PartialEq,
    {
        task::in_runtime(self.find_stale(sample)).await.map_err(|error| error.in_store(self.name()))
    }

    async fn find_stale(&self, sample: usize) -> Result<Verification<K>>
    where
        V: PartialEq,
    {
        let (cache, mut checked, mut suspects) = (&self.0.cache, 0, Vec::new());
        for key in cache.hot_set.sample(sample) {
            let Some(cached) = cache.cached(&key) else { continue };
            let (old, new) = (cached.value.clone()?, cache.compute(&key).await.0.value);
            checked += 1;
            match new {
                // A value with a NaN equals nothing, so it cannot be compared.
                #[expect(clippy::eq_op)]
                Ok(new) if old == new || new != new => {}
                Err(error) if error.is_retryable() => return Err(error),
                _ => suspects.push((key, cached)),
            }
        }
        cache.freshness.wait_out(&mut suspects, |(_, cached)| !cached.registration.is_outdated()).await?;
        let stale: Vec<K> = suspects.into_iter().map(|(key, _)| key).collect();
        cache.telemetry.repairs.add(stale.len() as u64);
        stale.iter().for_each(|key| cache.invalidate(key));
        Ok(Verification { checked, stale })
    }

    /// Its counts so far. A run counts as a load.
    pub fn stats(&self) -> Stats {
        self.0.cache.stats()
    }

    /// The health of the change log, and of its runs. An error of the function's own does not count.
    /// It is [`Uncached`](Health::Uncached) while runs read a table that is not adopted, or whose capture is damaged.
    pub fn status(&self) -> Status {
        self.0.status()
    }
}

impl<K: Key, V: Send + Sync + 'static> Monitored for Handle<K, V> {
    fn name(&self) -> &str {
        &self.cache.settings.name
    }

    fn kind(&self) -> CacheKind {
        self.kind
    }

    fn status(&self) -> Status {
        let cache = &self.cache;
        let bypass = self.compute.bypass().or_else(|| Some((Health::Uncached, cache.unfollowed.cause()?)));
        let status =
            bypass.into_iter().fold(cache.freshness.status(), |feed, (health, why)| feed.unless_worse(health, why));
        cache.load_health.add_to(status, cache.settings.load_timeout)
    }

    fn stats(&self) -> Option<Stats> {
        Some(self.cache.stats())
    }

    fn progress(&self) -> Option<&Progress> {
        Some(&self.cache.freshness.progress)
    }
}

impl<K, V> Clone for Derived<K, V> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<K, V> fmt::Debug for Derived<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Derived").field("name", &self.0.cache.settings.name).finish_non_exhaustive()
    }
}
