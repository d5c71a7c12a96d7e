//! Mirrors: whole tables in memory, all at one point of the database's history.
//!
//! A task keeps a working copy in persistent maps, from a snapshot and then from the log. Whenever the copy
//! is a state that the database had, the task publishes a clone of it, which shares all of its nodes. So a
//! commit costs its size times log n, and a reader that holds an old clone delays nobody.
//!
//! | Job | Modules |
//! |---|---|
//! | Choosing tables and indexes | `builder` |
//! | One table's working copy, and its indexes' | `table`, `index` |
//! | Loading, following and publishing | `follower` |
//! | What readers call | `handle`, `snapshot` |

mod builder;
mod follower;
mod handle;
mod index;
mod snapshot;
mod table;

pub use builder::MirrorBuilder;
#[cfg(test)]
pub(crate) use follower::{Limits, MirrorFollower, Original};
pub use handle::Mirror;
pub use snapshot::{MirrorIndex, MirrorSnapshot, MirrorTable};
#[cfg(test)]
pub(crate) use table::{AnyTable, WorkingTable};
