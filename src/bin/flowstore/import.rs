//! `import`: one transaction, in flat memory.
//!
//! A `TxContext` keeps its writes for its caches, and this process has no use for them. So each batch gets a
//! context of its own on the one transaction, and is forgotten.

use flowstore::sql::{Dialect, SqlStore, SqlTx};
use flowstore::{Database, TxContext};
use indicatif::ProgressBar;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::Failure;
use crate::input::{Line, Lines};
use crate::output::print_json;

pub async fn run<V, DB: Dialect>(
    db: &Database<DB>,
    store: &SqlStore<Value, V, DB>,
    mut lines: Lines,
    adopted: bool,
) -> Result<(), Failure>
where
    V: DeserializeOwned + Send + Sync + 'static,
{
    let (progress, mut transaction) = (ProgressBar::new(lines.count), db.pool().begin().await?);
    let (mut left, mut pending) = (lines.count, None);
    while left > 0 {
        let (batch, mut tx) = (lines.next_batch()?, TxContext::borrowed(&mut *transaction));
        put::<V, DB>(store, &mut tx, &batch).await?;
        left -= batch.len() as u64;
        progress.inc(batch.len() as u64);
        // `prepare` marks the commit's end in the log. It also reads back all that triggers have logged.
        if left == 0 && (!adopted || batch.len() as u64 == lines.count) {
            pending = Some(tx.prepare().await?);
        } else {
            tx.rollback().await?;
        }
    }
    transaction.commit().await?;
    drop(pending.map(|pending| pending.committed()));
    progress.finish_and_clear();
    print_json(&json!({ "imported": lines.count }))
}

async fn put<V, DB: Dialect>(
    store: &SqlStore<Value, V, DB>,
    tx: &mut SqlTx<'_, DB>,
    batch: &[Line],
) -> Result<(), Failure>
where
    V: DeserializeOwned + Send + Sync + 'static,
{
    let entries = batch.iter().map(|line| match serde_json::from_str(line.value.get()) {
        Ok(value) => Ok((line.key.clone(), value)),
        Err(error) => Err(format!("line {}: {error}", line.number)),
    });
    let written = store.put_all(tx, entries.collect::<Result<Vec<_>, _>>()?).await.map_err(|error| {
        let key = error.key().and_then(|key| serde_json::from_str::<Value>(key).ok());
        match batch.iter().rfind(|line| key.as_ref() == Some(&line.key)) {
            Some(line) => format!("line {}: {error}", line.number),
            None => format!("lines {} to {}: {error}", batch[0].number, batch[batch.len() - 1].number),
        }
    });
    Ok(written.map(drop)?)
}
