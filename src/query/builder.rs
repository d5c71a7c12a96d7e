//! The settings of an index or a derived value.

use std::any::Any;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use super::Derived;
use crate::cache::{CacheSettings, Equality, MaxAge, validate_time};
use crate::{Result, WhenStale};

#[derive(Debug)]
pub(crate) struct DerivedSettings {
    pub cache: CacheSettings,
    pub watch_interval: Duration,
    /// A `Weigh<K, V>` and an `Equality<V>`. The builder's one type parameter does not name `K` and `V`.
    pub weigh: Option<Box<dyn Any + Send>>,
    pub equal: Option<Box<dyn Any + Send>>,
}

pub(super) type Weigh<K, V> = Box<dyn Fn(&K, &V) -> u32 + Send + Sync>;

/// Sets up a [`Derived`] value or an [`Index`](super::Index), which `T` is.
#[must_use = "nothing is opened until `open`"]
pub struct DerivedBuilder<T> {
    settings: DerivedSettings,
    open: Box<dyn FnOnce(DerivedSettings) -> BoxFuture<'static, Result<T>> + Send>,
}

impl<T> DerivedBuilder<T> {
    pub(super) fn new<F: Future<Output = Result<T>> + Send + 'static>(
        name: &str,
        backstop: Duration,
        open: impl FnOnce(DerivedSettings) -> F + Send + 'static,
    ) -> Self {
        let (cache, watch_interval) = (CacheSettings::new(name, backstop), Duration::from_millis(50));
        let settings = DerivedSettings { cache, watch_interval, weigh: None, equal: None };
        Self { settings, open: Box::new(|settings| Box::pin(open(settings))) }
    }

    /// How many values to cache, or for an index, how many rows. The default is 10,000 values, or 100,000 rows.
    pub fn max_capacity(mut self, capacity: u64) -> Self {
        (self.settings.cache.capacity, self.settings.cache.is_weighed, self.settings.weigh) = (capacity, false, None);
        self
    }

    /// Bounds it by total weight instead. Each result weighs at least 1, and the most if `weigh` panics.
    pub fn max_weight<K: 'static, V: 'static>(
        mut self,
        total: u64,
        weigh: impl Fn(&K, &V) -> u32 + Send + Sync + 'static,
    ) -> Self
    where
        T: AsRef<Derived<K, V>>,
    {
        (self.settings.cache.capacity, self.settings.cache.is_weighed) = (total, true);
        self.settings.weigh = Some(Box::new(Box::new(weigh) as Weigh<K, V>));
        self
    }

    /// Runs [`verify`](Derived::verify) in the background. Repairs show in `stats` and metrics.
    pub fn verify_every<K, V: PartialEq + 'static>(mut self, period: Duration, sample: usize) -> Self
    where
        T: AsRef<Derived<K, V>>,
    {
        self.settings.cache.verify_every = Some((period, sample));
        self.settings.equal = Some(Box::new(V::eq as Equality<V>));
        self
    }

    /// How long a result is served, or with `None`, for as long as nothing that it read changes. Set it if the function
    /// reads anything outside the database. It also lets SQL be cached that cannot be followed, such as that of the clock.
    ///
    /// By default, a read runs a function again after about a minute, and loads an index's group again after about 5.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.settings.cache.max_age = MaxAge::chosen(age.into());
        self
    }

    /// How long one run may take, with its wait for a connection. It may wait as long again behind other runs.
    /// The default is 10 seconds.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.cache.load_timeout = timeout;
        self
    }

    /// How far the change log may be behind before results count as stale. The default is 5 seconds.
    pub fn max_staleness(mut self, bound: Duration) -> Self {
        self.settings.cache.max_staleness = Some(bound);
        self
    }

    /// What reads do while results count as stale. By default they run afresh.
    pub fn when_stale(mut self, policy: WhenStale) -> Self {
        self.settings.cache.when_stale = policy;
        self
    }

    /// The least time between one watch's reads. Changes within it come as one. The default is 50 ms.
    pub fn watch_interval(mut self, interval: Duration) -> Self {
        self.settings.watch_interval = interval;
        self
    }

    /// Opens it, and starts to follow the change log.
    ///
    /// # Errors
    /// The database's; a bad setting; the change log is off. For an index, a column that is missing or
    /// does not fit its type.
    pub async fn open(self) -> Result<T> {
        let name = Arc::clone(&self.settings.cache.name);
        let opened = async {
            self.settings.cache.validate()?;
            validate_time("watch_interval", Some(self.settings.watch_interval).filter(|interval| !interval.is_zero()))?;
            (self.open)(self.settings).await
        };
        opened.await.map_err(|error| error.in_store(&name))
    }
}

impl<T> fmt::Debug for DerivedBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DerivedBuilder").field(&self.settings).finish()
    }
}
