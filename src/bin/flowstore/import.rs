//! `import`: one transaction, in flat memory.
//!
//! A `TxContext` keeps its writes for its caches, and this process has no use for them. So each batch gets a
//! context of its own on the one transaction, and is forgotten.

use std::borrow::Cow;

use flowstore::sql::{Dialect, SqlStore};
use flowstore::{Database, TxContext, sqlx};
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
        if let Err(error) = store.put_all(&mut tx, entries(&batch)?).await {
            drop(tx);
            let has_rolled_back = transaction.rollback().await.is_ok();
            let found = match named_line(&error, &batch) {
                Some(number) => Some((number, error.clone())),
                None if has_rolled_back && !error.is_retryable() => {
                    refused_line(db, store, lines, &batch, error.clone()).await.ok()
                }
                None => None,
            };
            return Err(match found {
                Some((number, error)) => format!("line {number}: {error}"),
                None => format!("lines {} to {}: {error}", batch[0].number, batch[batch.len() - 1].number),
            }
            .into());
        }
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

fn entries<V: DeserializeOwned>(batch: &[Line]) -> Result<Vec<(Value, V)>, String> {
    let entries = batch.iter().map(|line| match serde_json::from_str(line.value.get()) {
        Ok(value) => Ok((line.key.clone(), value)),
        Err(error) => Err(format!("line {}: {error}", line.number)),
    });
    entries.collect()
}

/// The line whose key the error names.
fn named_line(error: &flowstore::Error, batch: &[Line]) -> Option<usize> {
    let key: Value = serde_json::from_str(error.key()?).ok()?;
    batch.iter().rfind(|line| line.key == key).map(|line| line.number)
}

fn database_code(error: &flowstore::Error) -> Option<Cow<'_, str>> {
    error.downcast_ref::<sqlx::Error>()?.as_database_error()?.code()
}

/// Finds which line of a batch the database refused, and why. It only says that the statement failed.
///
/// The lines before the batch are written again, since the cause may be among them. Then the batch is halved, down to
/// its shortest beginning that fails alike. Nothing is committed, and an import that succeeds pays nothing for this.
async fn refused_line<V, DB: Dialect>(
    db: &Database<DB>,
    store: &SqlStore<Value, V, DB>,
    mut lines: Lines,
    batch: &[Line],
    mut refusal: flowstore::Error,
) -> Result<(usize, flowstore::Error), Failure>
where
    V: DeserializeOwned + Send + Sync + 'static,
{
    let mut transaction = db.pool().begin().await?;
    lines.rewind()?;
    while let earlier = lines.next_batch()?
        && earlier.first().is_some_and(|line| line.number < batch[0].number)
    {
        let mut tx = TxContext::borrowed(&mut *transaction);
        store.put_all(&mut tx, entries(&earlier)?).await?;
        tx.rollback().await?;
    }
    // So many lines pass, and so many fail. Another failure may only mean that a row's parent comes later.
    let (mut passing, mut failing, mut is_confirmed) = (0, batch.len(), false);
    while failing - passing > 1 || !is_confirmed {
        let tried = if is_confirmed { passing.midpoint(failing) } else { failing };
        let mut savepoint = sqlx::Connection::begin(&mut *transaction).await?;
        let written = store.put_all(&mut TxContext::borrowed(&mut *savepoint), entries(&batch[..tried])?).await;
        savepoint.rollback().await?;
        match written {
            Err(error) if database_code(&error) == database_code(&refusal) => {
                (failing, refusal, is_confirmed) = (tried, error, true)
            }
            _ if is_confirmed => passing = tried,
            _ => return Err("the batch did not fail again".into()),
        }
    }
    transaction.rollback().await?;
    Ok((batch[failing - 1].number, refusal))
}
