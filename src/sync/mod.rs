//! The locks that order reads, commits and streams.
//!
//! They are parking_lot's. In unit tests they also let shuttle switch threads, so that
//! the `races` modules explore the interleavings of the real code.
//!
//! The hub's lists and a load's notes have plain locks, at which shuttle does not switch.

#[cfg(test)]
pub(crate) mod explored;

#[cfg(test)]
pub(crate) use explored::{Hasher, Mutex, MutexGuard, lock_in_callback};
#[cfg(not(test))]
pub(crate) use {
    foldhash::fast::RandomState as Hasher,
    parking_lot::{Mutex, MutexGuard},
};

/// Locks in a callback from another crate, which may hold locks that shuttle does not know of.
#[cfg(not(test))]
pub(crate) fn lock_in_callback<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock()
}
