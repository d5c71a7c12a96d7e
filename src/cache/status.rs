use std::time::Duration;

use futures::future::BoxFuture;
use serde::{Serialize, Serializer};

use super::{Progress, Stats};
use crate::{Cursor, Error, Result};

/// The state of a store's feed and loader.
///
/// It serializes as `{"health": "live", "lag_seconds": 0.002, "last_error": null, "cursor": "…"}`.
/// The error is its message, which can quote keys and values.
#[derive(Clone, Debug, Serialize)]
pub struct Status {
    pub(crate) health: Health,
    #[serde(rename = "lag_seconds", serialize_with = "as_seconds")]
    pub(crate) lag: Option<Duration>,
    #[serde(serialize_with = "as_message")]
    pub(crate) last_error: Option<Error>,
    pub(crate) cursor: Option<Cursor>,
}

fn as_seconds<S: Serializer>(lag: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
    lag.map(|lag| lag.as_secs_f64()).serialize(serializer)
}

fn as_message<S: Serializer>(error: &Option<Error>, serializer: S) -> Result<S::Ok, S::Error> {
    error.as_ref().map(Error::to_string).serialize(serializer)
}

/// Whether a store hears of changes, and can load. It serializes in snake case: `"loads_failing"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// The feed is up to date, or the store needs none, and loads work.
    Live,
    /// The feed is broken and retrying. The cache is still within its staleness bound.
    Interrupted,
    /// The feed has failed, has not started, or has been behind for longer than the staleness
    /// bound. Reads do as [`WhenStale`] says: by default, they bypass the cache.
    Stale,
    /// The feed has ended for good. Reads do as [`WhenStale`] says.
    Ended,
    /// The feed is up to date, but the latest load failed or timed out. Hits are right; misses may fail.
    ///
    /// This ends when a load succeeds, or when none has failed for the
    /// [`load_timeout`](crate::StoreBuilder::load_timeout) and 5 seconds more.
    LoadsFailing,
    /// The feed is up to date, but cannot tell of changes to something that is read, such as a table whose triggers are
    /// disabled. Those reads go to the database, and [`last_error`](Status::last_error) says why.
    Uncached,
}

/// What reads, watches and views do while a store is [stale](Health::Stale) or its feed has [ended](Health::Ended).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenStale {
    /// Bypass the cache and ask the loader.
    #[default]
    ReadThrough,
    /// Fail with a retryable error. Reads that would be [uncached](Health::Uncached) fail too, with the cause.
    Fail,
    /// Serve whatever is cached.
    Serve,
}

impl Status {
    pub(crate) const WITHOUT_FEED: Self = Self { health: Health::Live, lag: None, last_error: None, cursor: None };

    /// Adds a fault of the cache's own. One of its feed goes first, and failing loads before slow ones.
    pub(crate) fn unless_worse(self, health: Health, cause: Error) -> Self {
        let is_better = matches!((self.health, health), (Health::Live, _) | (Health::Uncached, Health::LoadsFailing));
        if is_better { Self { health, last_error: Some(cause), ..self } } else { self }
    }

    /// Whether the store hears of changes, and can load.
    pub fn health(&self) -> Health {
        self.health
    }

    /// The most that the cache can be behind the database, if the feed tells.
    pub fn lag(&self) -> Option<Duration> {
        self.lag
    }

    /// The feed's latest failure or undecodable delta. It stays after recovery.
    /// While [loads are failing](Health::LoadsFailing), it is the latest load's error.
    /// While reads are [uncached](Health::Uncached), it is the cause.
    pub fn last_error(&self) -> Option<&Error> {
        self.last_error.as_ref()
    }

    /// How far the feed has read the change log, if it follows one.
    pub fn cursor(&self) -> Option<&Cursor> {
        self.cursor.as_ref()
    }
}

/// The kinds of cache. It serializes in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CacheKind {
    /// A managed or an adopted store.
    Store,
    /// An `Index`.
    Index,
    /// A `Derived` value.
    Derived,
    /// A `Mirror`.
    Mirror,
    /// A `QueryCache`.
    QueryCache,
}

/// One open store, index, derived value or mirror.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheStatus {
    /// Its name. A mirror's is the list of its tables.
    pub name: String,
    /// Which of those it is.
    pub kind: CacheKind,
    /// What its own `status` gives.
    pub status: Status,
    /// What its own `stats` gives. A mirror has none.
    pub stats: Option<Stats>,
}

/// A store, an index, a derived value or a mirror, as its database reports on it.
pub(crate) trait Monitored: Send + Sync {
    fn report(&self) -> CacheStatus;

    /// `None` if it follows nothing.
    fn progress(&self) -> Option<&Progress>;

    /// Whether it follows a feed of the caller's, and not its database's log.
    fn has_own_feed(&self) -> bool {
        false
    }

    /// Whether a read can go to the database in its place.
    fn can_read_through(&self) -> bool {
        true
    }

    /// Returns once it gives only errors, and will give nothing that is older than this call.
    fn until_refused(&self) -> BoxFuture<'_, ()> {
        Box::pin(std::future::pending())
    }
}
