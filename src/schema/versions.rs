//! Keeps rows' versions true through changes that fire no trigger.
//!
//! Such a change may have been to any row. So each table has a *floor*, which is the least version of its rows, and
//! the reset for the change raises it. The floor is kept in `flowstore_stores`, out of pruning's way.
//!
//! The invariant: a write that commits after a floor has a version above it. Otherwise caches would refuse its
//! delta, and a compare-and-set would not see it.

use super::Inspection;
use crate::Result;
use crate::engine::{Capture, Dialect, Home, Triggers};

/// Gives an adopted table a floor above 0, by which a later adoption knows that versions were given out.
pub(crate) fn mark_floor_sql<DB: Capture>(home: &Home, store: &str) -> String {
    let store = DB::literal(store);
    format!("UPDATE {home}.flowstore_stores SET floor = 1 WHERE name = {store} AND kind = 'adopted' AND floor = 0;\n")
}

/// Raises the floor, if it is above 0. `to` is SQL.
pub(crate) fn raise_floor_sql<DB: Capture>(home: &Home, store: &str, to: &str) -> String {
    let store = DB::literal(store);
    format!(
        "UPDATE {home}.flowstore_stores SET floor = CAST({to} AS bigint), next_floor = NULL WHERE name = {store} AND floor > 0;\n"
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
