//! Reads locked rows' versions outside a SERIALIZABLE transaction.
//!
//! Versions are in the log, which every write adds to. PostgreSQL notes what such a transaction reads by the index
//! page, so two that read a version and then write would conflict, however far apart their rows are.
//!
//! Another connection gives the same versions. Locking a row fails if it has changed since the snapshot, and nobody
//! can change it afterwards. Only the transaction's own writes are hidden from outside.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::Result;
use crate::engine::{Apart, Cell, Dialect, Isolation, Query, Row, Runner, within};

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
    // Not on the pool, all of whose connections may be in transactions that wait here.
    let read = runner.beside(Some(Isolation::Plain), async |outside| apart.versions.all::<DB>(outside).await);
    let Ok(versions) = within(LONGEST_WAIT, read).await else { return Ok(None) };
    let joined = rows
        .into_iter()
        .zip(versions)
        .map(|(row, version)| Row(Vec::from_iter(row.0.take(2).chain(version.0)).into_iter()));
    Ok(Some(joined.collect()))
}

/// The same for a role that cannot tell which rows it has written. Those that another connection reads alike count as
/// unwritten, so rewriting one with the values that it had leaves its version as it was until the commit.
pub(crate) async fn read_again<DB: Dialect>(
    runner: &Runner<DB>,
    select: Query,
    rows: Vec<Row>,
) -> Result<Option<Vec<Row>>> {
    let read = runner.beside(Some(Isolation::Plain), async |outside| select.all::<DB>(outside).await);
    let Ok(committed) = within(LONGEST_WAIT, read).await else { return Ok(None) };
    let contents = |rows: &[Row]| {
        rows.iter().cloned().map(|mut row| Ok((row.bytes()?, row.bytes()?))).collect::<Result<BTreeSet<_>>>()
    };
    Ok((contents(&rows)? == contents(&committed)?).then_some(committed))
}
