//! Why a store can give nothing for now, as when its table no longer fits it.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use crate::{Error, Health, Status};

/// While it is set, reads pass the cache by, and the loader gives the error.
#[derive(Default)]
pub(crate) struct Refusal {
    /// Spares hits the lock.
    is_set: AtomicBool,
    error: Mutex<Option<Error>>,
}

impl Refusal {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    /// Clear the cache before lifting a refusal: deltas that came meanwhile may have been overtaken unseen.
    #[cfg(any(feature = "sqlite", feature = "postgres"))]
    pub fn set(&self, error: Option<Error>) {
        let mut current = self.error.lock();
        self.is_set.store(error.is_some(), Ordering::Release);
        *current = error;
    }

    pub fn add_to(&self, feed: Status) -> Status {
        match self.error.lock().clone() {
            Some(error) if feed.health == Health::Live => {
                Status { health: Health::LoadsFailing, last_error: Some(error), ..feed }
            }
            _ => feed,
        }
    }
}
