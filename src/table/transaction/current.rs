//! Brings the caches up to date as a single writer's transaction begins.
//!
//! With the write lock held, plain SQL reads what no other writer can change, and so may a plain `get`. The log's reader
//! is not waited for, since every other writer would wait too. The keys that it has yet to bring are dropped instead.

use crate::Result;
use crate::capture::read_entry;
use crate::database::Shared;
use crate::engine::{Dialect, Query, SqlTx};
use crate::model::{Entry, RawValue};

/// Past this many changes, the caches are emptied.
const MOST_CHANGES: usize = 10_000;

pub(crate) async fn drop_outdated<DB: Dialect>(shared: &Shared<DB>, tx: &mut SqlTx<'_, DB>) -> Result<()> {
    let Some(followed) = shared.hub.progress.latest().filter(|_| DB::SINGLE_WRITER) else { return Ok(()) };
    let after = (followed.cursor.position().read.next - 1).max(shared.hub.dropped_up_to());
    let keys = Query::new(format!(
        "SELECT version, store, key, codec, NULL, NULL, NULL FROM flowstore_log WHERE version > $1 ORDER BY version LIMIT {MOST_CHANGES}"
    ));
    let rows = keys.bind(after).all::<DB>(tx.statement()).await;
    let mut entries = tx.end_statement(rows)?.iter_mut().map(read_entry).collect::<Result<Vec<_>>>()?;
    for entry in &mut entries {
        if let Entry::Change { delta, .. } = entry {
            delta.value = RawValue::Withheld;
        }
    }
    shared.hub.drop_ahead(Some(entries).filter(|entries| entries.len() < MOST_CHANGES));
    Ok(())
}
