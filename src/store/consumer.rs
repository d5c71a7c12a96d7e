use std::any::Any;
use std::borrow::Borrow;
use std::collections::HashMap;
use std::fmt;
use std::hash::Hash;
use std::sync::{Arc, Weak};
use std::time::Duration;

use derive_where::derive_where;
use futures::{Stream, StreamExt};

use super::loader::{DynLoader, KeyTest};
use super::owner::WrittenVersions;
use super::reader::Reader;
use super::{CacheLoader, scan, verify};
use crate::cache::{CacheKind, CacheStatus, Clear, Freshness, Monitored, Progress, RunScope};
use crate::model::ParticipantId;
use crate::stream::{view, watch};
use crate::task::Task;
use crate::{
    Error, Key, Loaded, Receipt, Result, Stats, Status, Subscription, Verification, Version, Versioned, ViewEvent, task,
};

/// The read side of a store: a bounded hot set that follows a feed and reads through on a miss.
///
/// Clones share everything. Dropping the last one stops the store's tasks and ends its streams.
/// Every method is cancel safe.
///
/// Reads work under any executor. On a thread with no tokio runtime, their timers and connections
/// use one that runs on a background thread.
#[derive_where(Clone)]
pub struct FlowStore<K, V>(pub(super) Arc<StoreHandle<K, V>>);

pub(super) struct StoreHandle<K, V> {
    pub id: ParticipantId,
    pub reader: Arc<Reader<K, V>>,
    pub loader: Arc<dyn DynLoader<K, V>>,
    /// What the store's database keeps with it.
    pub attachment: std::sync::OnceLock<Box<dyn Any + Send + Sync>>,
    pub _tasks: [Option<Task>; 3],
    pub close: fn(&Reader<K, V>),
}

impl<K, V> Drop for StoreHandle<K, V> {
    fn drop(&mut self) {
        self.reader.cache.tasks.stop();
        (self.close)(&self.reader);
    }
}

impl<K: Key, V: Send + Sync + 'static> FlowStore<K, V> {
    /// The store's name, as errors, metrics and listeners show it.
    pub fn name(&self) -> &str {
        &self.0.reader.cache.settings.name
    }

    #[inline]
    fn refuse_inside_run(&self) -> Result<()> {
        RunScope::refuse_read_of(|| Arc::clone(&self.0.reader.cache.settings.name))
    }

    /// A key's committed value, from the hot set or else the loader. Concurrent misses share one
    /// load. Absence is cached too, unless the key has several spellings; errors are not.
    ///
    /// Inside a transaction use `get_in`, or [`get_for_update`](crate::MutableFlowStore::get_for_update). This
    /// does not see the transaction's writes, and a miss waits for a second connection.
    ///
    #[doc = with_scores!()]
    /// assert_eq!(scores.get("alice").await?.as_deref(), Some(&7));
    /// assert_eq!(scores.get("bob").await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The loader's, or a retryable one when the load times out.
    #[inline]
    pub async fn get<Q>(&self, key: &Q) -> Result<Option<Arc<V>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.refuse_inside_run()?;
        match self.0.reader.cache.hit(key) {
            Some(known) => Ok(task::cooperatively(known.value).await),
            None => Ok(self.0.reader.load(key.to_owned()).await?.value),
        }
    }

    /// What [`get`](Self::get) would give without a load: `None` if the key is not cached, and
    /// `Some(None)` if it is cached as absent. It never waits, and needs no runtime.
    ///
    /// While the store is [stale](crate::Health::Stale) nothing counts as cached, unless it is set
    /// to [serve](crate::WhenStale::Serve). An entry past the default [`max_age`](crate::StoreBuilder::max_age) does.
    ///
    #[doc = with_scores!()]
    /// assert_eq!(scores.get_cached("bob"), None);
    /// scores.get("bob").await?;
    /// assert_eq!(scores.get_cached("bob"), Some(None));
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn get_cached<Q>(&self, key: &Q) -> Option<Option<Arc<V>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        self.refuse_inside_run().ok()?;
        let reader = &self.0.reader;
        reader.cache.hit(key).or_else(|| reader.cache.hit_at_any_age(key)).map(|known| known.value)
    }

    /// Like [`get`](Self::get), with the value's version.
    ///
    #[doc = with_scores!()]
    /// let before = scores.get_versioned("alice").await?.unwrap();
    /// db.auto_commit().put(&scores, "alice", 8).await?;
    /// assert!(scores.get_versioned("alice").await?.unwrap().version() > before.version());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `get`.
    pub async fn get_versioned<Q>(&self, key: &Q) -> Result<Option<Versioned<V>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized,
    {
        self.refuse_inside_run()?;
        match self.0.reader.cache.hit(key) {
            Some(known) => Ok(task::cooperatively(known.into_entry()).await),
            None => Ok(self.0.reader.load(key.to_owned()).await?.into_entry()),
        }
    }

    /// What [`get`](Self::get) gives for each key, in order, with the misses loaded in one call.
    /// A value that does not decode fails its own key alone.
    ///
    #[doc = with_scores!()]
    /// let found = scores.get_many(["bob", "alice"]).await;
    /// assert!(matches!(found[..], [Ok(None), Ok(Some(_))]) && scores.stats().loads == 1);
    /// # Ok(()) }
    /// ```
    pub async fn get_many<'q, Q>(&self, keys: impl IntoIterator<Item = &'q Q>) -> Vec<Result<Option<Arc<V>>>>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = K> + ?Sized + 'q,
    {
        if let Err(refusal) = self.refuse_inside_run() {
            return keys.into_iter().map(|_| Err(refusal.clone())).collect();
        }
        task::cooperatively(self.0.reader.get_many(keys).await).await
    }

    /// Loads the loader's keys until the hot set is full, and tells how many it read. Values that
    /// do not decode are skipped.
    ///
    /// With [`replica_lag`](crate::StoreBuilder::replica_lag), it waits until loads can be cached:
    /// one lag, after a start or a gap.
    ///
    #[doc = with_scores!()]
    /// assert_eq!(scores.warm().await?, 1);
    /// assert!(scores.get_cached("alice").is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The loader's, or a retryable one if gaps keep loads from being cached. What was loaded stays cached.
    pub async fn warm(&self) -> Result<u64> {
        task::in_runtime(scan::warm(&self.0.reader, self.0.reader.cache.settings.capacity)).await
    }

    /// The store's commits from now on. Keep a handle: like every stream here, it ends with the store.
    ///
    #[doc = with_scores!()]
    /// let mut deltas = scores.subscribe().deltas();
    /// db.auto_commit().put(&scores, "bob", 1).await?;
    /// assert_eq!(deltas.try_next().await?.unwrap().key(), "bob");
    /// # Ok(()) }
    /// ```
    pub fn subscribe(&self) -> Subscription<K, V> {
        let reader = &self.0.reader;
        let Some(freshness) = &reader.cache.freshness else {
            return Subscription::new(&reader.dispatcher.broadcast, None);
        };
        let events = Subscription::new(&reader.dispatcher.broadcast, freshness.progress.checkpoints());
        Subscription(freshness.pass_down(events).boxed())
    }

    /// A key's current value, then its latest whenever it changes; a slow watcher skips values.
    /// After an error the stream goes on and recovers by itself. It ends when the store is dropped.
    ///
    #[doc = with_scores!()]
    /// let mut alice = scores.watch("alice");
    /// assert_eq!(**alice.next().await.unwrap()?.unwrap().value(), 7);
    /// db.auto_commit().remove(&scores, "alice").await?;
    /// assert!(alice.next().await.unwrap()?.is_none());
    /// # Ok(()) }
    /// ```
    pub fn watch<Q>(&self, key: &Q) -> impl Stream<Item = Result<Option<Versioned<V>>>> + Send + Unpin + use<K, V, Q>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        let reader = Arc::clone(&self.0.reader);
        watch::watch(Arc::clone(&reader.dispatcher.watchers), reader, key.to_owned())
    }

    /// The entries that match: `Reset`, a snapshot, `Ready`, then live changes. An entry that stops
    /// matching leaves as a removal.
    ///
    /// After a gap or a failed load the view starts over by itself with `Reset`. An entry that
    /// does not decode is an error item, and is left out. The stream ends when the store is dropped,
    /// with an error if that cuts a snapshot short.
    ///
    #[doc = with_scores!()]
    /// # use flowstore::ViewEvent::{Delta, Ready, Reset};
    /// db.auto_commit().put(&scores, "bob", 1).await?;
    /// let events: Vec<_> = scores.view(|_, score| *score > 5).take(3).try_collect().await?;
    /// assert!(matches!(&events[..], [Reset, Delta(only), Ready] if only.key() == "alice"));
    /// # Ok(()) }
    /// ```
    pub fn view<P>(&self, predicate: P) -> impl Stream<Item = Result<ViewEvent<K, V>>> + Send + Unpin + use<K, V, P>
    where
        P: Fn(&K, &V) -> bool + Send + 'static,
    {
        self.view_from(scan::of_loader(&self.0.reader), predicate)
    }

    /// Like [`view`](Self::view), with your own query for the snapshot in place of a full scan.
    /// It must give every entry that matches, and runs again on each restart.
    ///
    #[doc = with_scores!()]
    /// # use flowstore::ViewEvent::{Delta, Ready, Reset};
    /// let mut view = scores.view_from(futures::stream::empty, |_, score| *score > 100); // None is that high yet.
    /// assert_eq!((view.try_next().await?, view.try_next().await?), (Some(Reset), Some(Ready)));
    /// db.auto_commit().put(&scores, "bob", 101).await?;
    /// assert!(matches!(view.try_next().await?, Some(Delta(entered)) if entered.key() == "bob"));
    /// # Ok(()) }
    /// ```
    pub fn view_from<F, S, P>(
        &self,
        query: F,
        predicate: P,
    ) -> impl Stream<Item = Result<ViewEvent<K, V>>> + Send + Unpin + use<K, V, F, S, P>
    where
        F: FnMut() -> S + Send + 'static,
        S: Stream<Item = Result<(K, Versioned<V>)>> + Send + 'static,
        P: Fn(&K, &V) -> bool + Send + 'static,
    {
        let reader = &self.0.reader;
        let snapshot = scan::snapshots(reader, query);
        task::stream_in_runtime(view::view(
            reader.dispatcher.broadcast.join(true),
            Arc::clone(reader) as _,
            snapshot,
            predicate,
        ))
    }

    /// Drops a key from the hot set, and has its watchers read it again.
    ///
    #[doc = with_scores!()]
    /// scores.get("alice").await?;
    /// scores.invalidate("alice");
    /// assert_eq!(scores.get_cached("alice"), None);
    /// # Ok(()) }
    /// ```
    pub fn invalidate<Q>(&self, key: &Q)
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.0.reader.dispatcher.invalidate(&key.to_owned());
    }

    /// Empties the hot set, and has watches and views read again.
    pub fn invalidate_all(&self) {
        self.0.reader.dispatcher.reread_all(Clear::Gap);
    }

    /// Waits until reads here see the commit that another process made. `Database::receipt` has an example.
    ///
    /// # Errors
    /// A retryable one on timeout. At once, if the receipt is not from this store's change log,
    /// or the store follows plain deltas or nothing.
    pub async fn wait_for(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let result = match &self.0.reader.cache.freshness {
            _ if receipt.versions_of(self.0.id).is_some() => Ok(()),
            None => Err(Error::invalid("the store follows no feed, so it cannot wait for a receipt")),
            Some(Freshness { progress, .. }) => progress.wait_for_receipt(receipt, timeout).await,
        };
        result.map_err(|error| error.in_store(self.name()))
    }

    /// The version that a commit made through this store gave a key, if it changed that key.
    ///
    #[doc = with_scores!()]
    /// let receipt = db.auto_commit().put(&scores, "bob", 1).await?;
    /// assert_eq!(scores.version_in(&receipt, "bob"), scores.get_versioned("bob").await?.map(|entry| entry.version()));
    /// assert_eq!(scores.version_in(&receipt, "alice"), None);
    /// # Ok(()) }
    /// ```
    pub fn version_in<Q>(&self, receipt: &Receipt, key: &Q) -> Option<Version>
    where
        K: Borrow<Q>,
        Q: Hash + Eq + ?Sized,
    {
        receipt.versions_of(self.0.id)?.downcast_ref::<WrittenVersions<K>>()?.get(key).copied()
    }

    /// Compares up to `sample` cached entries with the database, and drops those that are stale.
    /// A difference counts only if it outlasts the changes in flight.
    ///
    #[doc = with_scores!()]
    /// scores.get("alice").await?;
    /// let unheard = flowstore::MutableFlowStore::builder(table).build()?; // A writer that `scores` does not follow.
    /// db.auto_commit().put(&unheard, "alice", 8).await?;
    /// assert_eq!(scores.verify(100).await?.stale(), ["alice"]);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The loader's, or a retryable one if the feed is too far behind to tell.
    pub async fn verify(&self, sample: usize) -> Result<Verification<K>>
    where
        V: PartialEq,
    {
        task::in_runtime(verify::verify(Arc::clone(&self.0.reader), sample, V::eq)).await
    }

    /// The store's counts so far.
    ///
    #[doc = with_scores!()]
    /// scores.get("alice").await?;
    /// scores.get("alice").await?;
    /// assert_eq!((scores.stats().misses, scores.stats().hits), (1, 1));
    /// # Ok(()) }
    /// ```
    pub fn stats(&self) -> Stats {
        self.0.reader.cache.stats()
    }

    /// The health of the store's feed and loader.
    ///
    #[doc = with_scores!()]
    /// let feed = futures::stream::empty::<flowstore::VersionedMapEvent<String, u32>>();
    /// let follower = flowstore::FlowStore::builder(scores.loader()).follow(feed).build()?;
    /// follower.subscribe().count().await;
    /// assert_eq!((scores.status().health(), follower.status().health()), (flowstore::Health::Live, flowstore::Health::Ended));
    /// # Ok(()) }
    /// ```
    pub fn status(&self) -> Status {
        self.0.reader.cache.status(None)
    }

    /// This store's loader, without its cache, to build another store on.
    pub fn loader(&self) -> impl CacheLoader<K, V> + use<K, V> {
        SharedLoader(Arc::clone(&self.0.loader))
    }

    pub(crate) fn attachment(&self) -> &std::sync::OnceLock<Box<dyn Any + Send + Sync>> {
        &self.0.attachment
    }

    pub(crate) fn monitored(&self) -> Weak<dyn Monitored> {
        Arc::downgrade(&self.0) as _
    }
}

impl<K: Key, V: Send + Sync + 'static> Monitored for StoreHandle<K, V> {
    fn report(&self) -> CacheStatus {
        self.reader.cache.report(CacheKind::Store, self.reader.cache.status(None))
    }

    fn has_own_feed(&self) -> bool {
        self.reader.cache.freshness.as_ref().is_some_and(|freshness| !freshness.is_of_log())
    }

    fn progress(&self) -> Option<&Progress> {
        Some(&self.reader.cache.freshness.as_ref()?.progress)
    }
}

struct SharedLoader<K, V>(Arc<dyn DynLoader<K, V>>);

impl<K: Key, V: Send + Sync + 'static> CacheLoader<K, V> for SharedLoader<K, V> {
    async fn load(&self, key: &K) -> Result<Loaded<V>> {
        self.0.load(key).await
    }

    async fn load_all(&self, keys: &[K]) -> Result<HashMap<K, Loaded<V>>> {
        self.0.load_all(keys).await
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<K>> + Send {
        self.0.load_all_keys()
    }

    fn scan(&self) -> impl Stream<Item = Result<(K, Versioned<V>)>> + Send {
        self.0.scan()
    }

    fn exact_keys(&self) -> Option<KeyTest<K>> {
        self.0.exact_keys()
    }
}

impl<K, V> fmt::Debug for FlowStore<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FlowStore").field("name", &self.0.reader.cache.settings.name).finish_non_exhaustive()
    }
}
