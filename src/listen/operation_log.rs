//! What an operation listener has been told in one transaction, kept to tell it of a rollback.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use super::listener::after;
use super::{Change, OperationListener};
use crate::tx::{Ending, Participant};

pub(super) struct OperationLog {
    listener: Arc<dyn OperationListener>,
    reported: Vec<Change>,
}

impl OperationLog {
    pub fn new(listener: Arc<dyn OperationListener>) -> Self {
        Self { listener, reported: Vec::new() }
    }

    pub fn report_write(&mut self, change: Change) {
        after(&*self.listener, &change);
        self.reported.push(change);
    }

    /// Latest first, so that a listener can undo its own work step by step.
    fn undo_from(&mut self, first: usize) {
        for change in self.reported.drain(first..).rev() {
            // A panic must not keep a savepoint from rolling back, nor hide the other writes.
            if catch_unwind(AssertUnwindSafe(|| self.listener.rolled_back(&change))).is_err() {
                tracing::error!(store = change.store(), "an operation listener panicked on a rollback");
            }
        }
    }
}

impl<C> Participant<C> for OperationLog {
    fn recorded(&self) -> usize {
        self.reported.len()
    }

    /// Reports at once. At the transaction's end it would seem to undo a later write of the same key.
    fn roll_back_to(&mut self, recorded: usize) {
        self.undo_from(recorded);
    }

    fn report(&mut self, ending: Ending, _: &BTreeMap<String, String>) {
        if ending == Ending::RolledBack {
            self.undo_from(0);
        }
    }
}
