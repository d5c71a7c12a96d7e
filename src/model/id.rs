//! Telling the parts of a process apart.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::quality::FixedState;

/// Names a store, listener or database within the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ParticipantId(u64);

impl ParticipantId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The same for equal names, and never one that `new` gives.
    pub fn named(name: impl Hash) -> Self {
        Self(FixedState::default().hash_one(name) | 1 << 63)
    }
}
