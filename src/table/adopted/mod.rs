//! Stores over the user's own tables.
//!
//! Triggers log each change, with the columns that stores ask for. A row's version is that of its
//! last log row, which pruning moves to `flowstore_entries`. The triggers never fail a statement:
//! a change that they cannot describe is logged as a key alone, or as a reset.
//!
//! | Job | Files |
//! |---|---|
//! | Opening, and the public handle | `store` |
//! | Loads, scans, locks and removals | `table`, `search`, `serializable`, `stand_ins` |
//! | Puts, which store a value as it was read | `put`, `unchanged`, `skipped`, `timestamps` |

mod put;
mod search;
mod serializable;
mod skipped;
mod stand_ins;
mod store;
mod table;
mod timestamps;
mod unchanged;

pub use store::{Adopted, AdoptedStore};
pub(crate) use table::{ensure_not_hidden, none_hidden, select_group};
