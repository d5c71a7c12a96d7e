//! The change log: reading it, following it, and pruning it.

mod backlog;
mod changes;
mod connection;
mod copier;
mod entry;
mod era;
mod follower;
mod head;
mod inbox;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) mod relay_lease;
mod retention;
mod sequence;
mod snapshot;
mod spool;
mod tail;
mod wakeups;
mod with_snapshot;

pub use changes::{ChangeStream, Changes, LogEvent, LoggedCommit};
pub(super) use copier::{Copier, CopyStep};
pub(crate) use entry::Entry;
pub(super) use entry::{Missing, OldValue, escape_controls, marker};
pub(crate) use entry::{by_store, split_at_reset};
pub(super) use era::notice_copy;
pub(super) use follower::follow;
#[cfg(feature = "postgres")]
pub(super) use head::standby_refused;
pub(super) use inbox::{Follows, Inbox, drop_keys};
pub use retention::Pruned;
pub(super) use retention::{keep_pruning, mark, prune};
pub use sequence::Sequence;
pub(super) use snapshot::Snapshot;
pub(crate) use tail::{Tail, TailCommit, TailStep, Wanted};
pub use wakeups::Wakeups;
