//! Whole copies of stores: change streams, snapshots and mirrors.

mod changes;
mod copier;
mod mirror;
mod scan;
mod snapshot;
mod snapshot_first;
mod spool;

pub use changes::{ChangeStream, Changes, LogEvent, LoggedCommit};
#[cfg(test)]
pub(crate) use mirror::{AnyTable, Limits, MirrorFollower, Original, WorkingTable};
pub use mirror::{Mirror, MirrorBuilder, MirrorIndex, MirrorSnapshot, MirrorTable};
