//! What differs between databases, and how flowstore runs its own statements on them.

mod adoption;
mod begun;
mod dialect;
mod driver;
mod identity;
mod loads;
mod logging;
pub(crate) mod marker;
mod meta;
mod options;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod query;
mod read_tracking;
mod runner;
#[cfg(feature = "sqlite")]
mod sqlite;
mod wakeups;

pub(crate) use adoption::{Capture, Column, Fields, Put, Repair, RowSecurity, TableInfo, Triggers, join};
pub use begun::SqlTx;
pub(crate) use begun::{begin, sqlx_transaction, without_transaction};
pub use dialect::Dialect;
pub(crate) use dialect::{Access, Batch, Home, Isolation, LogPage, LogRange, Span, TempFolder};
pub(crate) use driver::{code_of, is_denied, is_lock_timeout, is_lost_race, is_timeout, kind_of};
pub(crate) use loads::Loads;
pub(crate) use logging::Logging;
pub(crate) use meta::{Registration, refuse_to_stop_replication, set_up, validate_name};
pub use options::DatabaseOptions;
pub(crate) use pool::{Pooled, SILENCE, close_silent, dedicated_connection, no_answer, side_pool, within};
pub(crate) use query::{Cell, Param, Query, Row, Statements};
pub(crate) use read_tracking::{Catalog, OurRead, TableRead};
pub(crate) use runner::{LONGEST_LOCK_WAIT, Work, attempt, read_and_let_go};
pub(crate) use wakeups::Wakeups;
