//! A mutex at which shuttle may switch threads, before it is locked and after it is unlocked.
//!
//! Shuttle runs all its threads on one real thread. A switch while a dependency holds a lock of its
//! own would block that thread for good. Shuttle's own mutex always switches, so it cannot be
//! locked in Moka's eviction listener, and it panics outside an exploration.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};
use tokio::runtime::{Builder, Runtime};

/// Fixed, so that a seed always puts a key in the same stripe.
pub(crate) use foldhash::fast::FixedState as Hasher;

const SEED: u64 = 1;
/// How many forced switches the PCT scheduler places in one run.
const PCT_DEPTH: usize = 4;

thread_local! {
    static IS_EXPLORING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `test` under this many random schedules, and as many that stall a thread for long.
pub(crate) fn explore(schedules: usize, test: fn()) {
    // Loads set timers. This runtime is never driven or dropped, so none fires.
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    let _entered = RUNTIME.enter();
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    IS_EXPLORING.set(true);
    Runner::new(RandomScheduler::new_from_seed(SEED, schedules), config.clone()).run(test);
    Runner::new(PctScheduler::new_from_seed(SEED, PCT_DEPTH, schedules), config).run(test);
    IS_EXPLORING.set(false);
}

fn may_switch() -> bool {
    IS_EXPLORING.get() && !std::thread::panicking()
}

/// Unlike `yield_now`, this keeps the thread's priority.
fn switch() {
    shuttle::thread::sleep(Duration::ZERO);
}

pub(crate) struct Mutex<T>(parking_lot::Mutex<T>);

/// Fields drop in order, so the switch comes after the unlock.
pub(crate) struct MutexGuard<'a, T> {
    guard: parking_lot::MutexGuard<'a, T>,
    _then: SwitchOnDrop,
}

struct SwitchOnDrop;

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(parking_lot::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        if may_switch() {
            switch();
            // A deadlock shows as a schedule with too many steps.
            while self.0.is_locked() {
                shuttle::thread::yield_now();
            }
        }
        MutexGuard { guard: self.0.lock(), _then: SwitchOnDrop }
    }
}

/// Never switches. So no thread may switch while it holds this mutex.
pub(crate) fn lock_in_callback<T>(mutex: &Mutex<T>) -> parking_lot::MutexGuard<'_, T> {
    assert!(!may_switch() || !mutex.0.is_locked(), "a thread switched while it held the lock");
    mutex.0.lock()
}

impl Drop for SwitchOnDrop {
    fn drop(&mut self) {
        if may_switch() {
            switch();
        }
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.guard
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.guard
    }
}
