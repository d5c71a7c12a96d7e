//! Pruning by snapshot: a long transaction's rows are old when they commit, so row age would lose
//! them. Snapshots are noted as marks. One that is old enough becomes the horizon, and only then is
//! what it could see deleted.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use super::{Head, era};
use crate::engine::{Dialect, Query, Runner, Work};
use crate::{Cursor, Result};

/// What [`prune`](crate::Database::prune) deleted.
#[derive(Clone, Debug, Default, serde::Serialize)]
#[non_exhaustive]
pub struct Pruned {
    /// Rows of the change log.
    pub log_rows: u64,
    /// Rows of removed keys.
    pub tombstones: u64,
}

pub(crate) async fn keep_pruning<DB: Dialect>(runner: Arc<Runner<DB>>, retention: Duration) {
    let period = (retention / 8).clamp(Duration::from_millis(10), Duration::from_secs(600));
    // Soon at first, or a process that never runs for long would never prune.
    tokio::time::sleep(period.min(Duration::from_secs(5))).await;
    while !runner.pool.is_closed() {
        if let Err(error) = prune(&runner, retention).await {
            tracing::warn!(kind = ?error.kind(), "could not prune the change log");
        }
        tokio::time::sleep(period).await;
    }
}

/// Notes what has committed by now.
pub(crate) async fn mark<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    // The lock keeps the marks in the order of their snapshots.
    let marked = runner.transaction(Work::Exclusive, async |tx| add_mark::<DB>(tx).await).await?;
    if marked { Ok(()) } else { era::begin_new_era(runner).await }
}

/// False if the log must start afresh first.
async fn add_mark<DB: Dialect>(tx: &mut DB::Connection) -> Result<bool> {
    let head = Head::fetch::<DB>(tx, None).await?;
    if head.is_foreign {
        return Ok(false);
    }
    let (now, barrier) = (DB::NOW, DB::BARRIER);
    let insert =
        format!("INSERT INTO flowstore_marks (taken_at, horizon, floor, barrier) VALUES ({now}, $1, $2, {barrier})");
    let floor = oldest_running::<DB>(tx, &head).await?;
    Query::new(insert).bind(head.as_horizon().to_string()).bind(floor).all::<DB>(tx).await?;
    Ok(true)
}

/// The number of this database's oldest transaction that was running at the head.
///
/// Numbers are shared by all of a server's databases, but the others cannot write our rows.
async fn oldest_running<DB: Dialect>(tx: &mut DB::Connection, head: &Head) -> Result<u64> {
    let elsewhere = Query::new(DB::RUNNING_ELSEWHERE).all::<DB>(tx).await?;
    let elsewhere = elsewhere.into_iter().map(|mut row| row.unsigned()).collect::<Result<HashSet<_>>>()?;
    let mut running = head.end.read.pending.iter().copied();
    Ok(running.find(|number| !elsewhere.contains(&(number & 0xffff_ffff))).unwrap_or(head.end.read.next))
}

/// A row of `flowstore_marks`.
struct Mark {
    horizon: String,
    /// Transactions below this had ended.
    floor: u64,
    /// Transactions from this one on had not begun.
    barrier: u64,
}

/// Makes the newest mark that is old enough the horizon.
async fn move_horizon<DB: Dialect>(tx: &mut DB::Connection, older_than: Duration) -> Result<Option<Mark>> {
    let newest = format!(
        "SELECT id, horizon, floor, barrier FROM flowstore_marks WHERE taken_at <= {} - $1 ORDER BY id DESC LIMIT 1",
        DB::NOW
    );
    let age = u64::try_from(older_than.as_millis()).unwrap_or(u64::MAX);
    let Some(mut row) = Query::new(newest).bind(age).optional::<DB>(tx).await? else { return Ok(None) };
    let (id, mark) = (row.int()?, Mark { horizon: row.text()?, floor: row.unsigned()?, barrier: row.unsigned()? });
    Query::new("UPDATE flowstore_meta SET horizon = $1").bind(&*mark.horizon).all::<DB>(tx).await?;
    Query::new("DELETE FROM flowstore_marks WHERE id < $1").bind(id).all::<DB>(tx).await?;
    Ok(Some(mark))
}

pub(crate) async fn prune<DB: Dialect>(runner: &Runner<DB>, older_than: Duration) -> Result<Pruned> {
    mark(runner).await?;
    let moved = runner.transaction(Work::Exclusive, async |tx| move_horizon::<DB>(tx, older_than).await).await?;
    let Some(Mark { horizon, floor, barrier }) = moved else { return Ok(Pruned::default()) };

    let read = horizon.parse::<Cursor>()?.position().read.clone();
    let pending: Vec<String> = read.pending.iter().map(u64::to_string).collect();
    let log_rows = prune_log(runner, || DB::prune_log().bind(read.next).bind(pending.clone()).bind(&*horizon)).await?;
    // A transaction from before a removal may hold a lower version for the key. While it runs,
    // the tombstone makes it draw again.
    let oldest = runner.transaction(Work::Quick, async |look| {
        let head = Head::fetch::<DB>(look, None).await?;
        oldest_running::<DB>(look, &head).await
    });
    if oldest.await? < barrier {
        return Ok(Pruned { log_rows, tombstones: 0 });
    }
    let purge = format!(
        "DELETE FROM flowstore_entries WHERE removed_in < $1 AND (store, key) IN \
         (SELECT store, key FROM flowstore_entries WHERE removed_in < $1 LIMIT 1000 {}) RETURNING version",
        DB::SKIP_LOCKED,
    );
    let tombstones = drain(runner, || Query::new(purge.clone()).bind(floor)).await?;
    Ok(Pruned { log_rows, tombstones })
}

/// Deletes log rows, and the versions that were kept for rows which a pruned TRUNCATE removed.
async fn prune_log<DB: Dialect>(runner: &Runner<DB>, delete: impl Fn() -> Query) -> Result<u64> {
    let forget = "DELETE FROM flowstore_entries WHERE store = $1 AND key IN \
                  (SELECT key FROM flowstore_entries WHERE store = $1 AND version BETWEEN 1 AND $2 LIMIT 1000) RETURNING version";
    let mut total = 0;
    loop {
        let deleted = runner.run_write(delete()).await?;
        if deleted.is_empty() {
            return Ok(total);
        }
        total += deleted.len() as u64;
        for mut row in deleted {
            if let (version, Some(truncated)) = (row.int()?, row.optional_text()?) {
                drain(runner, || Query::new(forget).bind(&*truncated).bind(version)).await?;
            }
        }
    }
}

/// Repeats a small delete until it finds nothing, and counts its rows.
async fn drain<DB: Dialect>(runner: &Runner<DB>, delete: impl Fn() -> Query) -> Result<u64> {
    let mut total = 0;
    loop {
        match runner.run_write(delete()).await?.len() {
            0 => return Ok(total),
            deleted => total += deleted as u64,
        }
    }
}
