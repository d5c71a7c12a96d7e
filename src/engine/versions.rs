//! What each dialect does to keep adopted rows' versions true. `schema/versions.rs` explains the floor.

use futures::future::BoxFuture;

use super::{Capture, Home, Logging, Query, TableInfo};
use crate::Result;

#[doc(hidden)]
pub trait Versions: sqlx::Database {
    /// `None` where the last version is kept in a table, which any copy has.
    const SEQUENCE: Option<Sequence> = None;

    /// An expression for text that changes with any DDL that matters to a store. `store` is SQL for its name.
    fn fingerprint_sql(home: &Home, store: &str) -> String;

    /// Where a fingerprint goes by a note of the whole schema, takes that anew, which changes no fingerprint.
    /// With `only`, the DDL since the last note was ours, and about that store alone.
    fn note_schema_sql(_only: Option<&str>) -> String {
        String::new()
    }

    /// An expression: 0 if DDL has run since that note, and otherwise 1.
    fn is_noted_sql() -> String {
        "1".into()
    }

    /// An expression for a version above every row's, in a transaction that has just logged a reset.
    fn new_version_sql(home: &Home) -> String;

    /// The next floor as an expression like that, for a table that is not locked. `None` while a write
    /// that may have a lower version is under way: commit, and ask again.
    fn next_floor<'a>(
        _tx: &'a mut Self::Connection,
        home: &'a Home,
        _store: &'a str,
        _fingerprint: &'a str,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(async { Ok(Some(Self::new_version_sql(home))) })
    }

    /// False if these outdated triggers may log a write as a reset, and so leave its row's version as it was.
    fn logs_keys<'a>(
        _connection: &'a mut Self::Connection,
        _table: &'a TableInfo<<Self as Capture>::Extra>,
        _logging: &'a Logging,
    ) -> BoxFuture<'a, Result<bool>>
    where
        Self: Capture,
    {
        Box::pin(async { Ok(true) })
    }
}

/// An expression: the table's floor.
pub(crate) fn floor_sql<DB: Capture>(home: &Home, store: &str) -> String {
    format!("coalesce((SELECT floor FROM {home}.flowstore_stores WHERE name = {}), 0)", DB::literal(store))
}

/// The statements for a database whose versions come from a sequence.
pub struct Sequence {
    /// Gives a row if a few stored versions suggest that the sequence is behind. It is quick.
    pub seems_behind: &'static str,
    /// Gives the highest stored version, and then draws one.
    pub highest_and_next: &'static str,
    /// Brings the sequence nearer to `$1`, and gives where it is.
    pub raise: &'static str,
    /// Gives the other transactions that have drawn from the sequence `$1`.
    pub drawers: &'static str,
    /// Draws again for each managed entry that was written with a version below an earlier one, or below `$1`.
    pub draw_again: &'static str,
}

impl Sequence {
    /// The origin while the sequence is behind.
    pub const RAISING: &str = "raising versions";
}

/// Statements about some locked rows.
pub struct Apart {
    /// Gives a row if this transaction has written one of them.
    pub any_written: Query,
    /// Gives the version of each of their keys, in order. It locks no table of the user's.
    pub versions: Query,
}
