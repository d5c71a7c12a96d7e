//! Keeps rows' versions true through changes that fire no trigger.

use crate::sql::dialect::Home;

/// What each dialect does for that.
#[doc(hidden)]
pub trait Versions: sqlx::Database {
    /// An expression for text that changes with any DDL that matters to a store. `store` is SQL for its name.
    fn fingerprint_sql(home: &Home, store: &str) -> String;

    /// Where a fingerprint goes by a note of the whole schema, takes that anew, which changes no fingerprint.
    /// With `only`, the DDL since the last note was ours, and about that store alone.
    fn note_schema_sql(_only: Option<&str>) -> String {
        String::new()
    }
}
