//! The change log. Its triggers are in each engine's `triggers.rs`, and `schema/mend.rs` makes them.
//!
//! | Job | Files |
//! |---|---|
//! | The background tasks | `log` |
//! | Reading the log | `tail`, over `connection`, `head`, `backlog` and `entry` |
//! | Values that the log lacks | `fetch`, `own` |
//! | Pruning | `retention` |
//! | After a restore or a move | `era`, `sequence` |
//! | Adopting or tracking a table, and reporting on it | `install`, `track`, `undo`, `check` |

mod backlog;
mod check;
mod connection;
mod entry;
pub(crate) mod era;
mod fetch;
mod head;
pub(crate) mod install;
mod log;
mod own;
mod retention;
mod sequence;
mod tail;
mod track;
mod undo;

pub(crate) use check::check_tables;
pub use check::{TableCheck, TableState};
pub(crate) use connection::recovered_at;
pub(crate) use entry::read_entry;
pub(crate) use era::notice_copy;
pub(crate) use fetch::{Fetcher, Purpose};
pub(crate) use head::Head;
pub(crate) use install::{Request, upgrade_triggers};
pub(crate) use log::ChangeLog;
pub(crate) use own::complete_own;
pub use retention::Pruned;
pub(crate) use retention::prune;
pub(crate) use tail::Tail;
pub(crate) use track::{Tracking, track, track_sql};
pub(crate) use undo::{undo, undo_sql};
