//! Adopted and tracked tables as the catalog describes them, and following their DDL.
//!
//! | Job | Files |
//! |---|---|
//! | Reading a table's catalog and fingerprint | `inspect`, for the process through `inspector` and `announced` |
//! | Looking for DDL between reads of the log | `watcher`, and for the views and functions of queries, `definitions` |
//! | What state its capture is in, and repairing that | `life`, `repairs`, `mend`, `versions` |
//! | Whether it fits one store's types | `plan`, kept in step by `fit` |
//! | Keys and values as columns | `keys`, `rows`, `spellings` |

mod announced;
mod definitions;
mod fit;
mod inspect;
mod inspector;
pub(crate) mod keys;
mod life;
mod mend;
mod plan;
mod repairs;
pub(crate) mod rows;
mod spellings;
mod versions;
mod watcher;

pub(crate) use definitions::Definitions;
pub(crate) use fit::Fit;
pub(crate) use inspect::{Inspection, TableStamp, check_triggers, examine, logging_of};
pub(crate) use inspector::Inspector;
pub(crate) use mend::{guard_log, has_missed, mend_table, repair_sql, run_ddl};
pub(crate) use plan::{Needs, Plan, Selection, check_row_security};
pub(crate) use spellings::Sought;
pub(crate) use versions::{are_rising, mark_floor_sql, raise_floor_sql};
pub(crate) use watcher::DdlWatcher;
