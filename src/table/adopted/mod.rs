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

mod put;
mod serializable;
mod skipped;
mod stand_ins;
mod store;
mod table;
mod timestamps;
mod unchanged;

pub use store::{Adopted, AdoptedStore};
pub(crate) use table::{ensure_not_hidden, select_group};
