//! The settings of a query cache.

use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;

use super::{Mode, QueryCache};
use crate::Result;
use crate::cache::{CacheSettings, DEFAULT_MAX_AGE, MaxAge, validate_count};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, validate_name};

/// Sets up a [`QueryCache`], from [`Database::query_cache`](crate::Database::query_cache).
#[must_use = "nothing is opened until `open`"]
#[derive_where(Debug)]
pub struct QueryCacheBuilder<DB: Dialect> {
    #[derive_where(skip)]
    log: Arc<ChangeLog<DB>>,
    settings: CacheSettings,
    mode: Mode,
}

impl<DB: Dialect> QueryCacheBuilder<DB> {
    pub(crate) fn new(log: Arc<ChangeLog<DB>>) -> Self {
        let settings =
            CacheSettings { capacity: 64 << 20, is_weighed: true, ..CacheSettings::new("queries", DEFAULT_MAX_AGE) };
        Self { log, settings, mode: Mode::On }
    }

    /// Its name in status and metrics. The default is `queries`.
    pub fn name(mut self, name: &str) -> Self {
        self.settings.name = name.into();
        self
    }

    /// About how much memory its results may take, by the size of their rows. The default is 64 MiB.
    pub fn max_bytes(mut self, bytes: u64) -> Self {
        self.settings.capacity = bytes;
        self
    }

    /// How long any result is served, or with `None`, for as long as nothing that it read changes. By default a result is
    /// loaded again after about 5 minutes. Unlike [`QueryCache::max_age`], it does not let more SQL be cached.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        self.settings.max_age = MaxAge::chosen(age.into());
        self
    }

    /// How far the change log may be behind before reads go to the database. The default is 5 seconds.
    pub fn max_staleness(mut self, bound: Duration) -> Self {
        self.settings.max_staleness = Some(bound);
        self
    }

    /// The mode that it starts in. The default is [`Mode::On`].
    pub fn mode(self, mode: Mode) -> Self {
        Self { mode, ..self }
    }

    /// Opens it, and starts to follow the change log. It answers for the role and search path that the pool has now.
    ///
    /// # Errors
    /// The database's; a bad setting; the change log is off.
    pub async fn open(self) -> Result<QueryCache<DB>> {
        let name = Arc::clone(&self.settings.name);
        let opened = async {
            validate_name(&name)?;
            validate_count("max_bytes", self.settings.capacity)?;
            self.settings.validate()?;
            QueryCache::open(self.log, self.settings, self.mode).await
        };
        opened.await.map_err(|error| error.in_store(&name))
    }
}
