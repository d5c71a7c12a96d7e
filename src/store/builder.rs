use std::convert::Infallible;
use std::fmt;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::Serialize;

use super::backend::Custom;
use super::consumer::StoreHandle;
use super::loader::DynLoader;
use super::reader::Reader;
use super::sequencer::Sequencer;
use super::{Backend, CacheLoader, CacheLoaderWriter, Dispatcher, Feed, FlowStore, MutableFlowStore, Owner, verify};
use crate::cache::{
    Cache, CacheSettings, DEFAULT_MAX_AGE, Equality, Freshness, MaxAge, Progress, Weigher, validate_count,
};
use crate::listen::{Listener, Listeners};
use crate::model::ParticipantId;
use crate::stream::Buffer;
use crate::{Error, Key, Result, WhenStale};

/// A store's settings. `S` is where its data lives, and `C` the driver's connection.
///
/// A setting that is out of range is an error from `build` or `open`.
#[must_use]
pub struct StoreBuilder<K, V, C, S> {
    pub(crate) settings: Settings<K, V, C>,
    pub(crate) source: S,
}

/// Where a [`FlowStore::builder`] reads: a [`CacheLoader`].
#[derive(Debug)]
pub struct FromLoader<L>(L);

/// Where a [`MutableFlowStore::builder`] reads and writes: a [`CacheLoaderWriter`].
#[derive(Debug)]
pub struct FromLoaderWriter<W>(W);

pub(crate) struct Settings<K, V, C> {
    pub cache: CacheSettings,
    weigher: Option<Weigher<K, V>>,
    buffer: Buffer,
    /// Set if a value can change and keep its version.
    pub is_same_value: Option<Equality<V>>,
    pub feed: Option<Feed<K, V>>,
    pub listeners: Option<Listeners<K, V, C>>,
    /// Set if the change log is to record old values.
    pub old_values: Option<crate::listen::ToJson<K, V>>,
    /// For `verify_every`.
    equal: Equality<V>,
}

impl<K: Key, V: Send + Sync + 'static> FlowStore<K, V> {
    /// Starts a consumer that reads through `loader`. Give it a feed to [`follow`](StoreBuilder::follow).
    pub fn builder<L: CacheLoader<K, V>>(loader: L) -> StoreBuilder<K, V, Infallible, FromLoader<L>> {
        StoreBuilder::new("unnamed", FromLoader(loader))
    }
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> MutableFlowStore<K, V, C> {
    /// Starts an owner over your own loader and writer.
    pub fn builder<W: CacheLoaderWriter<K, V, Connection = C>>(table: W) -> StoreBuilder<K, V, C, FromLoaderWriter<W>> {
        StoreBuilder::new("unnamed", FromLoaderWriter(table))
    }
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static, S> StoreBuilder<K, V, C, S> {
    pub(crate) fn new(name: &str, source: S) -> Self {
        let settings = Settings {
            cache: CacheSettings::new(name, DEFAULT_MAX_AGE),
            weigher: None,
            buffer: Buffer { commits: 256, deltas: 100_000 },
            is_same_value: None,
            feed: None,
            listeners: None,
            old_values: None,
            equal: |_, _| true,
        };
        Self { settings, source }
    }

    /// Bounds the hot set by its number of entries. The default is 10,000.
    pub fn max_capacity(mut self, entries: u64) -> Self {
        (self.settings.cache.capacity, self.settings.cache.is_weighed, self.settings.weigher) = (entries, false, None);
        self
    }

    /// Bounds the hot set by total weight instead. `weigh` gets `None` for a key cached as absent.
    /// Each entry weighs at least 1, and the most if `weigh` panics.
    pub fn max_weight(mut self, total: u64, weigh: impl Fn(&K, Option<&V>) -> u32 + Send + Sync + 'static) -> Self {
        (self.settings.cache.capacity, self.settings.cache.is_weighed) = (total, true);
        self.settings.weigher = Some(Box::new(weigh));
        self
    }

    /// Drops entries this long after they were loaded or changed, or with `None`, lets them stay.
    ///
    /// By default, a read loads an entry again after about 5 minutes if the store is an adopted table or
    /// [follows](Self::follow) a feed, in case of a change that nothing told of. Other stores' entries stay.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.settings.cache.max_age = MaxAge::chosen(age.into());
        self
    }

    /// How long a read may wait for the loader. The default is 10 seconds.
    ///
    /// `warm` and views wait this long for each entry of a scan. A view whose scan timed out starts
    /// over and waits twice as long, up to 32 times this.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.cache.load_timeout = timeout;
        self
    }

    /// How far behind the primary the loader may be. Changes are remembered for this long, up to
    /// about 65,000 of them, and win over older loads. When one had to be forgotten, and after a
    /// start or gap, loads are not cached for this long. The loader must answer
    /// [`Removed`](crate::Loaded::Removed) for a key whose deltas may still come. The default is zero.
    pub fn replica_lag(mut self, lag: Duration) -> Self {
        self.settings.cache.replica_lag = lag;
        self
    }

    /// How many commits a subscriber may fall behind before it lags. The default is 256.
    pub fn buffered_commits(mut self, commits: usize) -> Self {
        self.settings.buffer.commits = commits;
        self
    }

    /// How many deltas those commits may hold together, though one commit always fits. It also
    /// bounds the changed keys that a slow view may owe. The default is 100,000.
    pub fn buffered_deltas(mut self, deltas: usize) -> Self {
        self.settings.buffer.deltas = deltas;
        self
    }

    /// Keeps the store up to date from a [`Feed`], such as another store's `subscribe()`.
    ///
    /// It must carry every commit from before the store is built onwards. An owner's subscribers
    /// hear only the feed, so it must carry the owner's own commits too.
    ///
    /// A store that follows another's subscription is stale whenever that store is. This passes
    /// through stream adapters, but not through a channel or another task.
    pub fn follow(mut self, feed: impl Into<Feed<K, V>>) -> Self {
        self.settings.feed = Some(feed.into());
        self
    }

    /// How long the feed may be silent or broken before the store is [stale](crate::Health::Stale).
    /// The default is 5 seconds for a feed with checkpoints, and no bound for plain deltas.
    ///
    /// Plain deltas cannot show that one is missing. So on such a feed, an entry is also loaded again
    /// once its last load began this long ago. Watches read again, and views scan again, as often.
    pub fn max_staleness(mut self, bound: Duration) -> Self {
        self.settings.cache.max_staleness = Some(bound);
        self
    }

    /// What reads do while the store is stale. By default they bypass the cache, and watches and views read again
    /// every [`max_staleness`](Self::max_staleness).
    pub fn when_stale(mut self, policy: WhenStale) -> Self {
        self.settings.cache.when_stale = policy;
        self
    }

    /// Runs [`verify`](FlowStore::verify) in the background. Repairs show in `stats` and metrics.
    pub fn verify_every(mut self, period: Duration, sample: usize) -> Self
    where
        V: PartialEq,
    {
        (self.settings.cache.verify_every, self.settings.equal) = (Some((period, sample)), V::eq);
        self
    }

    /// Tells a listener of the writes that this process makes. Each write then costs a locking
    /// read, for the old value. A consumer makes no writes, so its `build` refuses a listener.
    pub fn listen(mut self, listener: &Listener<C>) -> Self
    where
        K: Serialize,
        V: Serialize,
    {
        self.settings.listeners.get_or_insert_with(Listeners::new).add(listener);
        self
    }
}

impl<K: Key, V: Send + Sync + 'static, L: CacheLoader<K, V>> StoreBuilder<K, V, Infallible, FromLoader<L>> {
    /// Names the store in errors and metrics.
    pub fn name(mut self, name: &str) -> Self {
        self.settings.cache.name = name.into();
        self
    }

    /// Builds the consumer.
    ///
    /// # Errors
    /// A setting is out of range, there is a listener, or there is a feed to follow and no tokio runtime.
    pub fn build(self) -> Result<FlowStore<K, V>> {
        if self.settings.listeners.is_some() {
            let why = "`listen` hears a store's own writes, and a consumer makes none: use `subscribe`";
            return Err(Error::invalid(why).in_store(&self.settings.cache.name));
        }
        self.settings.into_consumer(Arc::new(self.source.0), None)
    }
}

impl<K: Key, V: Send + Sync + 'static, W: CacheLoaderWriter<K, V>>
    StoreBuilder<K, V, W::Connection, FromLoaderWriter<W>>
{
    /// Names the store in errors, metrics and change sets.
    pub fn name(mut self, name: &str) -> Self {
        self.settings.cache.name = name.into();
        self
    }

    /// Builds the owner. Unless it follows a feed, it must be its table's only writer.
    ///
    /// # Errors
    /// A setting is out of range, or there is a feed to follow and no tokio runtime.
    pub fn build(mut self) -> Result<MutableFlowStore<K, V, W::Connection>> {
        self.settings.listeners = self.settings.listeners.map(Listeners::of_custom_table);
        let table = Arc::new(self.source.0);
        self.settings.into_owner(Arc::clone(&table) as _, Box::new(Custom(table)), None)
    }
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Settings<K, V, C> {
    pub fn validate(&self) -> Result<()> {
        let valid = validate_count("buffered_commits", self.buffer.commits as u64)
            .and(validate_count("buffered_deltas", self.buffer.deltas as u64));
        self.cache.validate().and(valid).map_err(|error| error.in_store(&self.cache.name))
    }

    /// `log` is the progress of a change log that will feed the store's dispatcher directly.
    pub fn into_consumer(
        mut self,
        loader: Arc<dyn DynLoader<K, V>>,
        log: Option<Arc<Progress>>,
    ) -> Result<FlowStore<K, V>> {
        self.validate()?;
        // Otherwise every write is flowstore's own, and is seen.
        let can_change_unseen = self.is_same_value.is_some() || self.feed.is_some();
        if self.cache.max_age.backstop().is_some() && !can_change_unseen {
            self.cache.max_age = MaxAge::Unlimited;
        }
        let of_log = log.map(|progress| Freshness::of_log(progress, self.cache.staleness_bound()));
        let freshness = self.feed.as_ref().map(|feed| feed.freshness(&self.cache)).or(of_log);
        let cache = Cache::new(self.cache, self.weigher, freshness);
        let dispatcher = Arc::new(Dispatcher::new(Arc::clone(&cache), self.buffer, loader.exact_keys()));
        let following = self.feed.zip(cache.freshness.as_ref());
        let follower = following.map(|(feed, freshness)| feed.start(Arc::clone(&dispatcher), freshness)).transpose()?;
        let reader = Arc::new(Reader {
            cache: Arc::clone(&cache),
            dispatcher,
            loader: Arc::downgrade(&loader),
            is_same_value: self.is_same_value,
        });
        let verified = Arc::clone(&reader);
        let verifier = cache.keep_verifying(move |sample| verify::verify(Arc::clone(&verified), sample, self.equal))?;
        Ok(FlowStore(Arc::new(StoreHandle {
            id: ParticipantId::new(),
            reader,
            loader,
            attachment: OnceLock::new(),
            _tasks: [follower, cache.start_ticking()?, verifier],
            close: |reader| reader.dispatcher.close(),
        })))
    }

    pub fn into_owner(
        mut self,
        loader: Arc<dyn DynLoader<K, V>>,
        backend: Box<dyn Backend<K, V, C>>,
        log: Option<Arc<Progress>>,
    ) -> Result<MutableFlowStore<K, V, C>> {
        let listeners = self.listeners.take();
        let store = self.into_consumer(loader, log)?;
        let reader = &store.0.reader;
        let sequencer = reader.cache.freshness.is_none().then(Sequencer::new);
        let (dispatcher, tasks) = (Arc::clone(&reader.dispatcher), reader.cache.tasks.clone());
        let owner = Owner { id: store.0.id, dispatcher, backend, listeners, sequencer, tasks };
        Ok(MutableFlowStore { store, owner: Arc::new(owner) })
    }
}

impl<K, V, C, S> fmt::Debug for StoreBuilder<K, V, C, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreBuilder").field("name", &self.settings.cache.name).finish_non_exhaustive()
    }
}
