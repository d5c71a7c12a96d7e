//! Keeps rows' versions true through changes that fire no trigger.
//!
//! Such a change may have been to any row. So each table has a *floor*, which is the least version of its rows, and
//! the reset for the change raises it. The floor is kept in `flowstore_schemas`, out of pruning's way.
//!
//! The invariant: a write that commits after a floor has a version above it. Otherwise caches would refuse its
//! delta, and a compare-and-set would not see it.
//!
//! Until the floor is raised, a version does not tell whether its row has changed. A lock then gives a *stand-in*:
//! a negative number made from the row's contents, which only another lock of the same contents can match.

use std::hash::Hasher;
use std::sync::Arc;

use super::Inspection;
use crate::Result;
use crate::database::Shared;
use crate::engine::{Capture, Cell, Dialect, FLOOR, Home, Query, Row, TableInfo, Triggers, floor_sql};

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

/// Makes the versions of rows that were just locked and read fit for a compare-and-set.
///
/// It asks the database, since DDL may have committed while the lock was awaited.
pub(crate) async fn of_locked<DB: Dialect>(
    shared: &Shared<DB>,
    tx: &mut DB::Connection,
    planned: &Arc<TableInfo<DB::Extra>>,
    rows: Vec<Row>,
) -> Result<Vec<Row>> {
    if rows.is_empty() {
        return Ok(rows);
    }
    let (home, store) = (&shared.home, &planned.store);
    let found = shared.tables.inspect(tx, home, std::slice::from_ref(store)).await?.pop();
    let floor = match found {
        Some(found) if found.state.is_stamped() && are_rising(tx, &found).await? => {
            // The plan is older than the read. If its inspection still holds, no floor has come since.
            if found.table.as_ref().is_ok_and(|(table, _)| Arc::ptr_eq(table, planned)) {
                return Ok(rows);
            }
            Some(Query::new(format!("SELECT {}", floor_sql::<DB>(home, store))).one::<DB>(tx).await?.int()?)
        }
        _ => None,
    };
    let with_version = |mut row: Row| {
        let (key, json, version) = (row.text()?, row.bytes()?.unwrap_or_default(), row.int()?);
        let version = floor.map_or_else(|| stand_in(version, &json), |floor| floor.max(version));
        Ok(Row(vec![Cell::Bytes(key.into()), Cell::Bytes(json), Cell::Int(version)].into_iter()))
    };
    rows.into_iter().map(with_version).collect()
}

fn stand_in(version: i64, json: &[u8]) -> i64 {
    let mut hash = fnv::FnvHasher::default();
    hash.write(&version.to_le_bytes());
    hash.write(json);
    hash.finish().cast_signed() | i64::MIN
}
