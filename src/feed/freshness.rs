//! Whether a store's feed can be relied on to keep its cache right.

use std::sync::Arc;
use std::time::Duration;

use super::{Progress, Status};

/// One store's feed, judged by that store's staleness bound.
#[derive(Clone)]
pub(crate) struct Freshness {
    pub progress: Arc<Progress>,
    pub max_staleness: Duration,
    /// The feed cannot show its gaps, and the user asked for a bound all the same.
    limits_age: bool,
}

impl Freshness {
    pub fn new(progress: Arc<Progress>, max_staleness: Duration, limits_age: bool) -> Self {
        Self { progress, max_staleness, limits_age }
    }

    #[inline]
    pub fn is_fresh(&self) -> bool {
        self.progress.is_within(self.max_staleness)
    }

    /// How long after its load began an entry may be served, if the feed may drop a delta unnoticed.
    #[inline]
    pub fn age_limit(&self) -> Option<Duration> {
        self.limits_age.then_some(self.max_staleness)
    }

    pub fn status(&self) -> Status {
        self.progress.status(self.max_staleness)
    }
}
