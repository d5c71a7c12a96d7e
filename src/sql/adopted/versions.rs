//! Keeps rows' versions true through changes that fire no trigger.

use crate::sql::dialect::Home;

/// What each dialect does for that.
#[doc(hidden)]
pub trait Versions: sqlx::Database {
    /// An expression for text that changes with any DDL that matters to a store. `store` is SQL for its name.
    fn fingerprint_sql(home: &Home, store: &str) -> String;
}
