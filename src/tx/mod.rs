//! The caller's transaction, and what takes part in it.

mod commit;
mod context;
mod driver;
pub(crate) mod observers;
mod participant;

pub use commit::PendingCommit;
pub(crate) use commit::finish_on_drop;
pub use context::TxContext;
pub use driver::{Outcome, SavepointStep, Transaction};
pub(crate) use observers::Observer;
pub(crate) use participant::{Ending, Participant, Stage, Step};
