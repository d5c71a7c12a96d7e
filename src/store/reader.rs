//! Reading through the hot set to the loader.
//!
//! The first read to miss a key *leads* its load, on its own task, and later ones join it. If the leader is
//! dropped, or the hot set cannot order its result against a change, they all go round again.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::Hash;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tokio::time::Instant;
use tracing::Instrument;

use super::Dispatcher;
use super::loader::DynLoader;
use crate::cache::{Cache, Equality, Flight, Known, Miss, POOL_ADVICE};
use crate::model::Kind;
use crate::stream::Read;
use crate::task::{StoreTasks, timeout};
use crate::{Error, Key, Loaded, Result, WhenStale};

/// Keys loaded in one call by `warm`, `verify` and views.
pub(super) const BATCH: usize = 1000;

pub(super) struct Reader<K, V> {
    pub cache: Arc<Cache<K, V>>,
    pub dispatcher: Arc<Dispatcher<K, V>>,
    /// The store's handles own it. Streams hold the reader, and must not keep a database running.
    pub loader: Weak<dyn DynLoader<K, V>>,
    /// Set if a value can change and keep its version.
    pub is_same_value: Option<Equality<V>>,
}

/// A load that this read runs for itself and others. Dropping it sends the others to try again.
struct Lead<'a, K: Key, V: Send + Sync + 'static> {
    reader: &'a Reader<K, V>,
    key: &'a K,
    flight: Arc<Flight<V>>,
}

impl<K: Key, V: Send + Sync + 'static> Lead<'_, K, V> {
    /// `None` if the key must be loaded again.
    fn finish(self, loaded: Result<Loaded<V>>) -> Option<Result<Known<V>>> {
        let Reader { cache, dispatcher, .. } = self.reader;
        let result = match loaded {
            Ok(Loaded::Respelled(entry)) => Some(Ok(self.without_caching(Known::of_entry(entry)))),
            Ok(Loaded::Absent) if !dispatcher.is_exact(self.key) => Some(Ok(self.without_caching(Known::ABSENT))),
            loaded => match loaded.and_then(Known::of_load) {
                Ok(known) => cache.hot_set.settle(self.key, &self.flight, known).map(Ok),
                Err(error) => {
                    cache.hot_set.abandon(self.key, &self.flight);
                    cache.telemetry.load_errors.add(1);
                    Some(Err(error.in_store(&cache.settings.name)))
                }
            },
        };
        let _ = self.flight.result.set(result.clone());
        result
    }

    /// For an answer that a change under another spelling could outdate.
    fn without_caching(&self, known: Known<V>) -> Known<V> {
        self.reader.cache.hot_set.replace(self.key, Some(&self.flight), None);
        known
    }
}

impl<K: Key, V: Send + Sync + 'static> Drop for Lead<'_, K, V> {
    fn drop(&mut self) {
        if !self.flight.result.initialized() {
            self.reader.cache.hot_set.abandon(self.key, &self.flight);
            let _ = self.flight.result.set(None);
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Reader<K, V> {
    pub fn loader(&self) -> Result<Arc<dyn DynLoader<K, V>>> {
        self.loader.upgrade().ok_or_else(StoreTasks::stopped_error)
    }

    /// A load can be the first sign of an outage, in which `Serve` gives what is cached.
    fn or_due_entry(&self, key: &K, loaded: Result<Known<V>>) -> Result<Known<V>> {
        loaded.or_else(|error| {
            let serves =
                self.cache.settings.when_stale == WhenStale::Serve && !error.is_undecodable() && !error.is_invalid();
            serves.then(|| self.cache.hit_at_any_age(key)).flatten().ok_or(error)
        })
    }

    fn miss(&self, key: &K) -> Result<Miss<V>> {
        self.cache.ensure_readable()?;
        Ok(self.cache.hot_set.miss(key, self.cache.trust()))
    }

    /// Boxed, so that the future of a `get` that hits stays small.
    pub fn load(&self, key: K) -> BoxFuture<'_, Result<Known<V>>> {
        self.cache.telemetry.misses.add(1);
        Box::pin(async move { self.or_due_entry(&key, self.in_time([&key], self.join_or_lead(&key)).await) })
    }

    /// The result of another read's load. `is_first` if that may have begun before this read did.
    ///
    /// Such a load has not heard of changes under other spellings, which this read must see. The next began later.
    async fn join(&self, key: &K, flight: &Flight<V>, is_first: bool) -> Option<Result<Known<V>>> {
        let result = flight.result.wait().await.clone();
        result.filter(|result| !is_first || result.is_err() || self.dispatcher.is_exact(key))
    }

    async fn join_or_lead(&self, key: &K) -> Result<Known<V>> {
        let mut is_first = true;
        loop {
            let result = match self.miss(key)? {
                Miss::Found(known) => Some(Ok(known)),
                Miss::Join(flight) => self.join(key, &flight, is_first).await,
                Miss::Lead(flight) => {
                    let lead = Lead { reader: self, key, flight };
                    let loaded = self.call(1, async { self.loader()?.load(key).await }).await;
                    self.cache.load_health.record(loaded.as_ref().map_or_else(Some, Loaded::failure));
                    lead.finish(loaded)
                }
            };
            match result {
                Some(result) => return result,
                None => self.let_replica_catch_up().await,
            }
            is_first = false;
        }
    }

    async fn let_replica_catch_up(&self) {
        if !self.cache.settings.replica_lag.is_zero() {
            tokio::time::sleep(self.cache.settings.replica_lag.min(Duration::from_millis(50))).await;
        }
    }

    pub async fn get_many<'q, Q>(&self, keys: impl IntoIterator<Item = &'q Q>) -> Vec<Result<Option<Arc<V>>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'q,
    {
        let (mut missing, mut results) = (Vec::new(), Vec::new());
        for key in keys {
            let hit = self.cache.hit(key);
            missing.push(hit.is_none().then(|| key.to_owned()));
            results.push(hit.map(Ok));
        }
        let failure = self.load_missing(&missing, &mut results).await.err();
        let results = results.into_iter().filter_map(|result| result.or_else(|| failure.clone().map(Err)));
        let results = results
            .zip(&missing)
            .map(|(result, key)| key.iter().fold(result, |result, key| self.or_due_entry(key, result)));
        results.map(|result| Ok(result?.value)).collect()
    }

    /// Fills in the empty results, whose keys are at the same places.
    async fn load_missing(&self, keys: &[Option<K>], results: &mut [Option<Result<Known<V>>>]) -> Result<()> {
        self.cache.telemetry.misses.add(keys.iter().flatten().count() as u64);
        self.in_time(keys.iter().flatten(), async {
            let mut is_first = true;
            while results.iter().any(Option::is_none) {
                let (mut leads, mut joins, mut ours) = (Vec::new(), Vec::new(), HashMap::new());
                for (key, result) in keys.iter().zip(&mut *results) {
                    let (Some(key), None) = (key, &result) else { continue };
                    // A key that is asked for twice is loaded once, even where reads share no load.
                    match ours.get(key).cloned().map_or_else(|| self.miss(key), |flight| Ok(Miss::Join(flight)))? {
                        Miss::Found(known) => *result = Some(Ok(known)),
                        Miss::Join(flight) => joins.push((key, flight, result)),
                        Miss::Lead(flight) => {
                            ours.insert(key, Arc::clone(&flight));
                            leads.push((Lead { reader: self, key, flight }, result));
                        }
                    }
                }
                let led: Vec<K> = leads.iter().map(|(lead, _)| lead.key.clone()).collect();
                let mut loaded = self.load_all(&led).await;
                for (lead, result) in leads {
                    let found = loaded.as_mut().map(|found| found.remove(lead.key).unwrap_or(Loaded::Absent));
                    *result = lead.finish(found.map_err(|error| error.clone()));
                }
                for (key, flight, result) in joins {
                    *result = self.join(key, &flight, is_first && !ours.contains_key(key)).await;
                }
                is_first = false;
                if results.iter().any(Option::is_none) {
                    self.let_replica_catch_up().await;
                }
            }
            Ok(())
        })
        .await
    }

    async fn load_all(&self, keys: &[K]) -> Result<HashMap<K, Loaded<V>>> {
        if keys.is_empty() {
            return Ok(HashMap::new());
        }
        let loaded = self.call(keys.len(), async { self.loader()?.load_all(keys).await }).await;
        self.cache.load_health.record(match &loaded {
            Ok(found) => found.values().filter_map(Loaded::failure).find(|error| !error.is_undecodable()),
            Err(error) => Some(error),
        });
        loaded
    }

    /// Asks the loader, and leaves the hot set as it is.
    pub async fn load_past_cache(&self, keys: &[K]) -> Result<Vec<Result<Known<V>>>> {
        let mut found: HashMap<K, Result<Known<V>>> = HashMap::with_capacity(keys.len());
        for batch in keys.chunks(BATCH) {
            let loaded = self
                .in_time([], self.load_all(batch))
                .await
                .map_err(|error| error.in_store(&self.cache.settings.name))?;
            found.extend(loaded.into_iter().map(|(key, loaded)| (key, Known::of_load(loaded))));
        }
        Ok(keys.iter().map(|key| found.get(key).cloned().unwrap_or(Ok(Known::ABSENT))).collect())
    }

    async fn call<T>(&self, keys: usize, load: impl Future<Output = Result<T>>) -> Result<T> {
        let started = Instant::now();
        let span = tracing::debug_span!("load", store = &*self.cache.settings.name, keys);
        let result = AssertUnwindSafe(load).catch_unwind().instrument(span).await;
        self.cache.telemetry.loaded_in(started.elapsed());
        result.unwrap_or_else(|_| Err(Error::new(Kind::Other, "the loader panicked")))
    }

    /// `shared` are the keys whose loads `work` may be waiting for.
    async fn in_time<'k, T>(
        &self,
        shared: impl IntoIterator<Item = &'k K>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        timeout(self.cache.settings.load_timeout, work).await.unwrap_or_else(|_| {
            shared.into_iter().for_each(|key| self.cache.hot_set.give_up_on_load(key));
            self.cache.telemetry.load_errors.add(1);
            let message = format!("the load timed out after {:?}; {POOL_ADVICE}", self.cache.settings.load_timeout);
            let error = Error::new(Kind::Retryable, message).in_store(&self.cache.settings.name);
            self.cache.load_health.record(Some(&error));
            Err(error)
        })
    }
}

impl<K: Key, V: Send + Sync + 'static> Read<K, V> for Reader<K, V> {
    fn cache(&self) -> &Cache<K, V> {
        &self.cache
    }

    fn is_exact(&self, key: &K) -> bool {
        self.dispatcher.is_exact(key)
    }

    fn read_through(self: Arc<Self>, key: K) -> BoxFuture<'static, Result<Known<V>>> {
        self.cache.tasks.clone().run(async move { self.load(key).await })
    }

    fn afresh(self: Arc<Self>, keys: Vec<K>) -> BoxFuture<'static, Result<Vec<Result<Known<V>>>>> {
        self.cache.tasks.clone().run(async move {
            let hot_set = &self.cache.hot_set;
            let epoch = hot_set.epoch();
            let loaded = self.load_past_cache(&keys).await?;
            let observed = keys.iter().zip(loaded).map(|(key, found)| match found {
                Ok(found) => Ok(Ok(hot_set.observe(key, found, epoch))),
                Err(error) if error.is_undecodable() => Ok(Err(error)),
                Err(error) => Err(error),
            });
            observed.collect()
        })
    }

    fn differ(&self, a: &V, b: &V) -> bool {
        self.is_same_value.is_some_and(|is_same| !is_same(a, b))
    }
}
