//! Whether a store's loader works, for its status.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Health, Status};
use crate::Error;
use crate::model::Kind;

/// How long past the load timeout a failure counts.
const GRACE: Duration = Duration::from_secs(5);

/// The failure of the latest load, if it failed.
#[derive(Default)]
pub(crate) struct LoadHealth(Mutex<Option<(Instant, Error)>>);

impl LoadHealth {
    pub fn record(&self, failure: Option<&Error>) {
        let latest = match failure {
            // A key that cannot be asked for says nothing of the loader, and any client could send one.
            Some(error) if error.kind() == Kind::Invalid => return,
            // A value that does not decode fails its own key alone: the loader did answer.
            Some(error) if !error.is_undecodable() => Some((Instant::now(), error.clone())),
            _ => None,
        };
        *self.0.lock() = latest;
    }

    /// Adds a recent failure to the feed's status.
    pub fn add_to(&self, feed: Status, load_timeout: Duration) -> Status {
        // A failure expires, since a service that reports it may be sent no more reads to disprove it.
        // It outlasts the timeout, so that loads that time out one after another leave no gap.
        match &*self.0.lock() {
            Some((at, error)) if at.elapsed() <= load_timeout + GRACE => {
                feed.unless_worse(Health::LoadsFailing, error.clone())
            }
            _ => feed,
        }
    }
}

pub(crate) const POOL_ADVICE: &str = "is the pool exhausted? A miss needs a connection of its own, and an open transaction may hold \
                                      the last: inside one, read with `get_in` or `get_for_update`";
