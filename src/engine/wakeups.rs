use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use tokio::sync::{Notify, watch};

use crate::hub::Delivery;

/// Wakes readers of the log after a commit. Only a hint: polling is what guarantees delivery.
pub struct Wakeups {
    /// Commits that this process has made.
    pub(crate) sent: AtomicU64,
    /// Whether a reader here wants to hear other processes.
    pub(crate) listening: AtomicBool,
    /// Wakes the task that carries wake-ups, when either of those changes.
    pub(crate) changed: Notify,
    pub(crate) readers: watch::Sender<()>,
}

impl Wakeups {
    /// While commits come faster than they are handled, they are left to gather for this long.
    pub(crate) const PAUSE_WHEN_BUSY: Duration = Duration::from_millis(10);

    pub(crate) fn new() -> Self {
        Self {
            sent: AtomicU64::new(0),
            listening: AtomicBool::new(false),
            changed: Notify::new(),
            readers: watch::Sender::new(()),
        }
    }

    pub(crate) fn wake_readers(&self) {
        self.wake_other_processes();
        self.readers.send_replace(());
    }

    /// Wakes only other processes' readers.
    pub(crate) fn wake_other_processes(&self) {
        self.sent.fetch_add(1, Ordering::Relaxed);
        self.changed.notify_one();
    }

    pub(crate) fn has_woken_any(&self) -> bool {
        self.sent.load(Ordering::Relaxed) > 0
    }

    pub(crate) fn listen(&self) {
        self.listening.store(true, Ordering::Relaxed);
        self.changed.notify_one();
    }
}

/// An own commit is announced to the log's readers too.
impl Delivery for Arc<Wakeups> {
    fn announce(&mut self) {
        self.wake_readers();
    }
}
