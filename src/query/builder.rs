//! The settings of an index or a derived value.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;

use crate::cache::{DEFAULT_MAX_STALENESS, MaxAge, validate_time};
use crate::{Error, Result, WhenStale};

#[derive(Debug)]
pub(crate) struct Settings {
    pub name: Arc<str>,
    pub capacity: u64,
    pub max_age: MaxAge,
    pub load_timeout: Duration,
    pub max_staleness: Duration,
    pub when_stale: WhenStale,
    pub watch_interval: Duration,
}

/// Sets up a [`Derived`](super::Derived) value or an [`Index`](super::Index), which `T` is.
#[must_use = "nothing is opened until `open`"]
pub struct DerivedBuilder<T> {
    settings: Settings,
    open: Box<dyn FnOnce(Settings) -> BoxFuture<'static, Result<T>> + Send>,
}

impl<T> DerivedBuilder<T> {
    pub(crate) fn new<F: Future<Output = Result<T>> + Send + 'static>(
        name: &str,
        backstop: Duration,
        open: impl FnOnce(Settings) -> F + Send + 'static,
    ) -> Self {
        let settings = Settings {
            name: name.into(),
            capacity: 10_000,
            max_age: MaxAge::Backstop(backstop),
            load_timeout: Duration::from_secs(10),
            max_staleness: DEFAULT_MAX_STALENESS,
            when_stale: WhenStale::default(),
            watch_interval: Duration::from_millis(50),
        };
        Self { settings, open: Box::new(|settings| Box::pin(open(settings))) }
    }

    /// How many values to cache, or for an index, how many rows. The default is 10,000.
    pub fn max_capacity(mut self, capacity: u64) -> Self {
        self.settings.capacity = capacity;
        self
    }

    /// How long a result is served, or with `None`, for as long as nothing that it read changes. Set it if the function
    /// reads the clock, or anything outside the database.
    ///
    /// By default, a read runs a function again after about a minute, and loads an index's group again after about 5.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.settings.max_age = MaxAge::chosen(age.into());
        self
    }

    /// How long one run may take, with its wait for a connection. It may wait as long again behind other runs.
    /// The default is 10 seconds.
    pub fn load_timeout(mut self, timeout: Duration) -> Self {
        self.settings.load_timeout = timeout;
        self
    }

    /// How far the change log may be behind before results count as stale. The default is 5 seconds.
    pub fn max_staleness(mut self, bound: Duration) -> Self {
        self.settings.max_staleness = bound;
        self
    }

    /// What reads do while results count as stale. By default they run afresh.
    pub fn when_stale(mut self, policy: WhenStale) -> Self {
        self.settings.when_stale = policy;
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
        let name = Arc::clone(&self.settings.name);
        let opened = async {
            self.settings.validate()?;
            (self.open)(self.settings).await
        };
        opened.await.map_err(|error| error.in_store(&name))
    }
}

impl Settings {
    fn validate(&self) -> Result<()> {
        if self.capacity == 0 {
            return Err(Error::invalid("`max_capacity` must be above zero"));
        }
        validate_time("max_age", self.max_age.exact())?;
        validate_time("load_timeout", Some(self.load_timeout))?;
        validate_time("max_staleness", Some(self.max_staleness))?;
        validate_time("watch_interval", Some(self.watch_interval).filter(|interval| !interval.is_zero()))
    }
}

impl<T> fmt::Debug for DerivedBuilder<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DerivedBuilder").field(&self.settings).finish()
    }
}
