//! The settings that every cache has.

use std::sync::Arc;
use std::time::Duration;

use super::{MaxAge, WhenStale};
use crate::{Error, Result};

pub(crate) const DEFAULT_MAX_STALENESS: Duration = Duration::from_secs(5);
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

#[derive(Debug)]
pub(crate) struct CacheSettings {
    pub name: Arc<str>,
    /// Entries, or total weight if there is a weigher.
    pub capacity: u64,
    pub is_weighed: bool,
    pub max_age: MaxAge,
    pub load_timeout: Duration,
    /// `None` unless the user chose one.
    pub max_staleness: Option<Duration>,
    pub when_stale: WhenStale,
    pub replica_lag: Duration,
    /// How often, and how many entries.
    pub verify_every: Option<(Duration, usize)>,
}

impl CacheSettings {
    pub fn new(name: &str, backstop: Duration) -> Self {
        Self {
            name: name.into(),
            capacity: 10_000,
            is_weighed: false,
            max_age: MaxAge::Backstop(backstop),
            load_timeout: Duration::from_secs(10),
            max_staleness: None,
            when_stale: WhenStale::default(),
            replica_lag: Duration::ZERO,
            verify_every: None,
        }
    }

    pub fn staleness_bound(&self) -> Duration {
        self.max_staleness.unwrap_or(DEFAULT_MAX_STALENESS)
    }

    pub fn validate(&self) -> Result<()> {
        validate_count(if self.is_weighed { "max_weight" } else { "max_capacity" }, self.capacity)?;
        validate_count("verify_every", self.verify_every.map_or(1, |(_, sample)| sample as u64))?;
        validate_time("verify_every", self.verify_every.map(|(period, _)| period))?;
        validate_time("max_age", self.max_age.exact())?;
        validate_time("load_timeout", Some(self.load_timeout))?;
        validate_time("max_staleness", self.max_staleness)?;
        validate_time("replica_lag", Some(self.replica_lag).filter(|lag| !lag.is_zero()))
    }
}

pub(crate) fn validate_count(setting: &str, count: u64) -> Result<()> {
    if count == 0 { Err(Error::invalid(format!("`{setting}` must be above zero"))) } else { Ok(()) }
}

pub(crate) fn validate_time(setting: &str, time: Option<Duration>) -> Result<()> {
    match time.is_some_and(|time| time.is_zero() || time > LONGEST_TIME) {
        true => Err(Error::invalid(format!("`{setting}` must be above zero and at most 100 years"))),
        false => Ok(()),
    }
}
