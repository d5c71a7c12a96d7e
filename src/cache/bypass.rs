//! Why a store's cache cannot be used for now, though its feed works.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::{Health, Status};
use crate::Error;

/// While it is set, every read goes to the loader. That answers if the health is `Uncached`, and else gives the error.
#[derive(Default)]
pub(crate) struct Bypass {
    /// Spares hits the lock.
    is_set: AtomicBool,
    cause: Mutex<Option<(Health, Error)>>,
}

impl Bypass {
    #[inline]
    pub fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    /// Clear the cache before lifting it: deltas that came meanwhile may have been overtaken unseen.
    pub fn set(&self, cause: Option<(Health, Error)>) {
        let mut current = self.cause.lock();
        self.is_set.store(cause.is_some(), Ordering::Release);
        *current = cause;
    }

    pub fn add_to(&self, feed: Status) -> Status {
        self.cause.lock().clone().into_iter().fold(feed, |feed, (health, cause)| feed.unless_worse(health, cause))
    }
}
