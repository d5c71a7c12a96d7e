//! Keeps rows' versions true through changes that fire no trigger.
//!
//! Such a change may have been to any row. So each table has a *floor*, which is the least version of its rows, and
//! the reset for the change raises it. The floor is kept in `flowstore_schemas`, out of pruning's way.
//!
//! The invariant: a write that commits after a floor has a version above it. Otherwise caches would refuse its
//! delta, and a compare-and-set would not see it.

use super::Inspection;
use crate::Result;
use crate::engine::{Capture, Dialect, FLOOR, Home, Triggers};

/// Gives a table that has a stamp a floor, of 0, unless it has one.
pub(crate) fn add_floor_sql<DB: Capture>(home: &Home, store: &str) -> String {
    format!(
        "INSERT INTO {home}.flowstore_schemas (store, position, id, definition)\n    \
         SELECT store, {FLOOR}, '0', '' FROM {home}.flowstore_schemas WHERE store = {} AND position = -1\n    \
         ON CONFLICT (store, position) DO NOTHING;\n",
        DB::literal(store),
    )
}

/// Raises the floor, if the table has one. `to` is SQL.
pub(crate) fn raise_floor_sql<DB: Capture>(home: &Home, store: &str, to: &str) -> String {
    let store = DB::literal(store);
    format!(
        "UPDATE {home}.flowstore_schemas SET id = CAST({to} AS text) WHERE store = {store} AND position = {FLOOR};\n"
    )
}

/// Whether every write to the table raises its row's version.
pub(crate) async fn are_rising<DB: Dialect>(connection: &mut DB::Connection, found: &Inspection<DB>) -> Result<bool> {
    match &found.table {
        Ok((_, Triggers::Current)) => Ok(true),
        Ok((table, Triggers::Outdated(_))) => DB::logs_keys(connection, table, &found.state.logging).await,
        _ => Ok(false),
    }
}
