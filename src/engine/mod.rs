//! What differs between databases, and how flowstore runs its own statements on them.
//!
//! | Job | Files |
//! |---|---|
//! | What `postgres/` and `sqlite/` implement | `dialect`, `adoption`, `versions`, `planning`, `reading` |
//! | Running our statements, with deadlines | `runner`, `side`, `loads`, `options` |
//! | Building statements, and reading in pages | `query`, `patterns`, `paging` |
//! | Waking the log's readers | `wakeups` |
//! | Enforcing a deadline, and working around sqlx's pool | `pool` |
//! | The caller's transactions, and error codes | `begun`, `identity`, `driver` |
//! | flowstore's own tables | `meta`, `logging`, `generation`, `marker` |

mod adoption;
mod begun;
mod dialect;
mod driver;
mod generation;
mod identity;
mod loads;
mod logging;
pub(crate) mod marker;
mod meta;
mod options;
mod paging;
pub(crate) mod patterns;
mod planning;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod query;
mod reading;
mod runner;
mod side;
#[cfg(feature = "sqlite")]
mod sqlite;
mod versions;
mod wakeups;

pub(crate) use adoption::{
    Capture, Column, Fields, Put, Repair, RowSecurity, TableIndex, TableInfo, Triggers, WriteBack, join,
};
pub use begun::SqlTx;
pub(crate) use begun::{begin_on_pool, sqlx_transaction, without_transaction};
pub use dialect::Dialect;
pub(crate) use dialect::{
    Access, Batch, Home, Isolation, LARGEST_STATEMENT, LogFilter, LogPage, LogRange, Span, TempFolder,
};
pub(crate) use driver::{
    LOCK_TIMEOUT, UNSUPPORTED, code_of, driver_code, is_bad_data, is_cancelled, is_denied, is_lock_timeout,
    is_lost_race, is_timeout, is_unsupported, kind_of, standby_refused,
};
pub(crate) use generation::Generation;
pub(crate) use identity::address_of;
pub(crate) use loads::Loads;
pub(crate) use logging::Logging;
pub use meta::StoreInfo;
pub(crate) use meta::{StoreKind, StoreRow, identify, is_not_dropped, refuse_to_stop_replication, validate_name};
pub use options::DatabaseOptions;
pub(crate) use paging::{PAGE, Paging};
pub(crate) use planning::{
    Calls, Gap, GapKind, Grammar, Inventory, Planning, Relation, Verdict, is_time_type, may_mean_now, may_parse_time,
};
pub(crate) use pool::{
    NoAnswer, Pooled, close_silent, connect_pool, dedicated_connection, no_answer, side_pool, within,
};
pub(crate) use query::{Cell, Param, Query, Row, Statements, quote_name};
pub(crate) use reading::{Carrier, Fetched, Fetching, Reading, Sent, SideAnswer, SideQuery, Take};
pub(crate) use runner::{LONGEST_LOCK_WAIT, Runner, Work, attempt, read_and_let_go};
pub(crate) use side::SideConnection;
pub(crate) use versions::{Apart, Sequence, Versions, floor_sql};
pub(crate) use wakeups::Wakeups;
