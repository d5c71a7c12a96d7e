//! Begins the caller's transactions, and brings the caches up to date as a single writer's begins.
//!
//! With the write lock held, plain SQL reads what no other writer can change, and so may a plain `get`. The log's reader
//! is not waited for, since every other writer would wait too. The keys that it has yet to bring are dropped instead.

use std::sync::Arc;

use super::Enlistment;
use crate::Result;
use crate::capture::{ChangeLog, read_entry};
use crate::engine::{Dialect, Query, SqlTx, begin_on_pool};
use crate::model::Entry;

/// Past this many changes, the caches are emptied.
const MOST_CHANGES: usize = 10_000;

/// For a transaction that reads no cache.
pub(crate) async fn begin_to_write<DB: Dialect>(log: &Arc<ChangeLog<DB>>) -> Result<SqlTx<'static, DB>> {
    let turn = log.runner.turn_to_write().await?;
    let mut tx = begin_on_pool(&log.runner).await?;
    Enlistment::of(log, &mut tx).turn = turn;
    tx.has_database = true;
    Ok(tx)
}

pub(crate) async fn begin_with_current_caches<DB: Dialect>(log: &Arc<ChangeLog<DB>>) -> Result<SqlTx<'static, DB>> {
    let mut tx = begin_to_write(log).await?;
    drop_outdated(log, &mut tx).await.map(|()| tx)
}

async fn drop_outdated<DB: Dialect>(log: &ChangeLog<DB>, tx: &mut SqlTx<'_, DB>) -> Result<()> {
    let Some(keys) = DB::KEYS_LOGGED_SINCE else { return Ok(()) };
    if log.hub.progress.as_of().is_none() {
        return Ok(());
    }
    let rows = Query::new(keys).bind(log.hub.dropped_up_to()).bind(MOST_CHANGES as u64).all::<DB>(tx.statement()).await;
    let mut entries = tx.end_statement(rows)?.iter_mut().map(read_entry::<DB>).collect::<Result<Vec<_>>>()?;
    entries.iter_mut().for_each(Entry::withhold_values);
    log.hub.drop_ahead(Some(entries).filter(|entries| entries.len() < MOST_CHANGES));
    Ok(())
}
