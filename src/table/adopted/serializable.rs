//! Reads locked rows' versions outside a SERIALIZABLE transaction.
//!
//! Versions are in the log, which every write adds to. PostgreSQL notes what such a transaction reads by the index
//! page, so two that read a version and then write would conflict, however far apart their rows are.
//!
//! Another connection gives the same versions. Locking a row fails if it has changed since the snapshot, and nobody
//! can change it afterwards. Only the transaction's own writes are hidden from outside.

use std::time::Duration;

use sqlx::Connection;

use crate::Result;
use crate::engine::{Apart, Cell, Dialect, Isolation, Query, Row, Runner, dedicated_connection, within};

/// The transaction holds locks while it waits, and can read the versions itself.
const LONGEST_WAIT: Duration = Duration::from_secs(5);

/// The rows' keys, if they came without versions.
pub(crate) fn keys_without_versions(rows: &[Row]) -> Result<Option<Vec<String>>> {
    let lacks_version = rows.first().is_some_and(|row| matches!(row.0.as_slice(), [_, _, Cell::Null]));
    lacks_version.then(|| rows.iter().map(|row| row.clone().text()).collect()).transpose()
}

/// The rows with their versions. `None` if the transaction has to read those itself.
pub(crate) async fn with_versions<DB: Dialect>(
    runner: &Runner<DB>,
    tx: &mut DB::Connection,
    apart: Apart,
    rows: Vec<Row>,
) -> Result<Option<Vec<Row>>> {
    if apart.any_written.optional::<DB>(tx).await?.is_some() {
        return Ok(None);
    }
    let Ok(versions) = within(LONGEST_WAIT, read_outside(runner, apart.versions)).await else { return Ok(None) };
    let joined = rows
        .into_iter()
        .zip(versions)
        .map(|(row, version)| Row(Vec::from_iter(row.0.take(2).chain(version.0)).into_iter()));
    Ok(Some(joined.collect()))
}

/// Not on the pool, all of whose connections may be in transactions that wait here.
async fn read_outside<DB: Dialect>(runner: &Runner<DB>, query: Query) -> Result<Vec<Row>> {
    let mut kept = runner.second_connection.lock().await;
    let mut connection = match kept.take() {
        Some(connection) => connection,
        None => dedicated_connection(&runner.pool).await?,
    };
    let mut tx = connection.begin_with(sqlx::AssertSqlSafe(DB::begin_own(Isolation::Plain, LONGEST_WAIT))).await?;
    let rows = query.all::<DB>(&mut tx).await?;
    tx.commit().await?;
    *kept = Some(connection);
    Ok(rows)
}
