//! The change log: reading it, following it, and pruning it.

mod changes;
mod doorbell;
mod entry;
mod follower;
mod head;
mod retention;
mod tail;

pub use changes::{ChangeStream, Changes, LogEvent, LoggedCommit};
pub use doorbell::Doorbell;
pub(crate) use entry::Entry;
pub(crate) use entry::{by_store, split_at_reset};
pub(super) use follower::follow;
pub use retention::Pruned;
pub(super) use retention::{keep_pruning, mark, prune};
pub(crate) use tail::{Tail, TailStep};
