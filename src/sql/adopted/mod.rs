//! Stores over the user's own tables.
//!
//! Triggers log each change, with the columns that stores ask for. A row's version is that of its
//! last log row, which pruning moves to `flowstore_entries`. The triggers never fail a statement:
//! a change that they cannot describe is logged as a key alone, or as a reset.
//!
//! | Job | Modules |
//! |---|---|
//! | Making the triggers | `install`, `logging`, and each dialect's `Capture` |
//! | Following DDL | `inspect` reads the catalog, `tracker` polls it, `mend` repairs, `fit` and `plan` tell each store |
//! | Versions after a change that fired no trigger | `versions` |
//! | Reporting on tables | `check` |
//! | Values that the log lacks | `fetch`, `own` |
//! | Reads and writes | `store`, `table`, `put`, `serializable`, `groups`, `scan`, `keys`, `rows` |
//! | Storing a value as it was read | `unchanged`, `skipped`, `timestamps` |

mod capture;
mod check;
mod fetch;
mod fit;
mod groups;
mod inspect;
mod install;
mod keys;
mod logging;
mod mend;
mod own;
mod plan;
mod put;
mod rows;
mod scan;
mod serializable;
mod skipped;
mod store;
mod table;
mod timestamps;
mod tracker;
mod unchanged;
mod versions;

pub use capture::{Capture, Column, Fields, Printing, Put, Repair, RowSecurity, TableInfo, Triggers};
pub(super) use capture::{cannot_capture, join, object_name};
pub(super) use check::check;
pub use check::{TableCheck, TableState};
pub(super) use fetch::{Fetcher, Purpose};
pub(super) use groups::{GroupRows, Groups, value_in};
pub(super) use inspect::{Tables, captured_one_of};
pub(super) use install::{undo, undo_sql, upgrade_triggers};
pub use logging::Logging;
pub(super) use own::complete_own;
pub(super) use scan::{Scan, Schemas};
pub use serializable::Apart;
pub use store::{Adopted, AdoptedStore};
pub(super) use tracker::Tracker;
pub use versions::Versions;
pub(super) use versions::floor_sql;
