//! The default maximum age, for changes that no feed has told of.
//!
//! A hit reads no clock. A task counts ticks, and each entry has the tick at which it is *due*. A due entry stays,
//! and still orders its key's changes, but a read loads it again.

use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};

/// For rows and groups.
pub(crate) const DEFAULT_MAX_AGE: Duration = Duration::from_secs(5 * 60);

const TICKS_IN_AGE: u32 = 256;

/// How long entries are served.
#[derive(Clone, Copy, Debug)]
pub(crate) enum MaxAge {
    Unlimited,
    /// The default. After it, a read loads an entry again.
    Backstop(Duration),
    /// The user's. After it, an entry is gone.
    Exact(Duration),
}

impl MaxAge {
    pub fn chosen(age: Option<Duration>) -> Self {
        age.map_or(Self::Unlimited, Self::Exact)
    }

    pub fn exact(self) -> Option<Duration> {
        if let Self::Exact(age) = self { Some(age) } else { None }
    }

    pub fn backstop(self) -> Option<Duration> {
        if let Self::Backstop(age) = self { Some(age) } else { None }
    }
}

/// The tick at which an entry that is stored now is due. Up to a quarter early, so that those stored together are not.
pub(super) fn due_tick(now: u32) -> u32 {
    now.saturating_add(TICKS_IN_AGE - fastrand::u32(..TICKS_IN_AGE / 4))
}

/// Gives `tell` each tick, for ever. The count begins at this call.
pub(crate) fn count_ticks<F: Fn(u32)>(age: Duration, tell: F) -> impl Future<Output = ()> + use<F> {
    let (origin, period) = (Instant::now(), age / TICKS_IN_AGE);
    async move {
        let mut ticks = tokio::time::interval_at(origin, period);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        loop {
            ticks.tick().await;
            tell(u32::try_from(origin.elapsed().as_nanos() / period.as_nanos()).unwrap_or(u32::MAX));
        }
    }
}
