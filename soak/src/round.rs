//! What a child knows of the round that it is in.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::faults::Fault;
use crate::orders::report;

/// The fault that has the round to itself, if any. Clones share it.
#[derive(Clone, Default)]
pub struct Round(Arc<Mutex<Option<Fault>>>);

impl Round {
    pub fn set(&self, fault: Option<Fault>) {
        *self.0.lock() = fault;
    }

    pub fn is(&self, test: impl FnOnce(Fault) -> bool) -> bool {
        self.0.lock().is_some_and(test)
    }

    /// Gives what a read found. Its error fails the soak, unless this round's faults can keep the database from answering.
    pub fn answer<T>(&self, read: flowstore::Result<T>) -> Option<T> {
        if let Err(error) = &read
            && self.is(Fault::spares_reads)
        {
            eprintln!("a read failed: {error}");
            report("failed reads", 1);
        }
        read.ok()
    }
}
