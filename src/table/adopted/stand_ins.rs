//! The versions of locked rows.
//!
//! Until a table's floor is raised, a version does not tell whether its row has changed. A lock then gives a
//! *stand-in*: a negative number made from the row's contents, which only another lock of the same contents can match.

use std::hash::Hasher;
use std::sync::Arc;

use crate::Result;
use crate::engine::{Cell, Dialect, Query, Row, TableInfo, floor_sql};
use crate::schema::{Inspector, are_rising};

/// Makes the versions of rows that were just locked and read fit for a compare-and-set.
///
/// It asks the database, since DDL may have committed while the lock was awaited.
pub(crate) async fn of_locked<DB: Dialect>(
    inspector: &Inspector<DB>,
    tx: &mut DB::Connection,
    planned: &Arc<TableInfo<DB::Extra>>,
    rows: Vec<Row>,
) -> Result<Vec<Row>> {
    if rows.is_empty() {
        return Ok(rows);
    }
    let (home, store) = (&inspector.runner.home, &planned.store);
    let found = inspector.inspect(tx, std::slice::from_ref(store)).await?.pop();
    let floor = match found {
        Some(found) if found.state.logging.is_adopted && found.state.is_stamped() && are_rising(tx, &found).await? => {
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
