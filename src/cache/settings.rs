//! The settings that every cache has.

use std::time::Duration;

use crate::{Error, Result};

pub(crate) const DEFAULT_MAX_STALENESS: Duration = Duration::from_secs(5);
const LONGEST_TIME: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

pub(crate) fn validate_time(setting: &str, time: Option<Duration>) -> Result<()> {
    match time.is_some_and(|time| time.is_zero() || time > LONGEST_TIME) {
        true => Err(Error::invalid(format!("`{setting}` must be above zero and at most 100 years"))),
        false => Ok(()),
    }
}
