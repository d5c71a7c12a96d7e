//! Raising the sequence of versions in a copy of the database that left it behind, as logical replication does.
//!
//! Caches refuse a delta whose version is below the one that they have. So before the new era resets them:
//!
//! 1. The log's origin is set to `RAISING`. Every process then takes the log for foreign, and finishes this work.
//! 2. The sequence is raised above every stored version.
//! 3. The transactions that drew a low version are waited for.
//! 4. Managed entries that got one get another. Adopted tables lose their stamps, and so get a new floor.

use super::Head;
use crate::Result;
use crate::engine::{Dialect, Query, Row, Runner, Sequence, Work};
use crate::task::Backoff;

/// Step 1, for a copy that has a `flowstore_meta` of its own, and so does not show as one.
pub(crate) async fn notice<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    let Some(sql) = &DB::SEQUENCE else { return Ok(()) };
    if !runner.run(Query::new(sql.seems_behind)).await?.is_empty() {
        runner.transaction(Work::Migration, async |tx| begin::<DB>(tx, sql).await).await?;
    }
    Ok(())
}

/// Does every step, if the log is foreign and the sequence is behind.
pub(crate) async fn raise<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    let Some(sql) = &DB::SEQUENCE else { return Ok(()) };
    let if_foreign = async |tx: &mut DB::Connection| match Head::fetch::<DB>(tx, None).await?.is_foreign {
        true => begin::<DB>(tx, sql).await,
        false => Ok(None),
    };
    let Some(highest) = runner.transaction(Work::Migration, if_foreign).await? else { return Ok(()) };
    let step = async |tx: &mut DB::Connection| Query::new(sql.raise).bind(highest).one::<DB>(tx).await?.unsigned();
    while runner.transaction(Work::Exclusive, step).await? < highest {}

    let drawers = async || {
        let rows = runner.run(Query::new(sql.drawers).bind("flowstore_version")).await?;
        rows.into_iter().map(|mut row: Row| row.text()).collect::<Result<Vec<_>>>()
    };
    let (mut early, mut backoff) = (drawers().await?, Backoff::new());
    while !early.is_empty() {
        backoff.wait().await;
        let running = drawers().await?;
        early.retain(|transaction| running.contains(transaction));
    }
    runner.transaction(Work::Migration, async |tx| finish::<DB>(tx, sql).await).await
}

/// The version to raise the sequence to, unless there is no need.
async fn begin<DB: Dialect>(tx: &mut DB::Connection, sql: &Sequence) -> Result<Option<u64>> {
    // A restore brings its own sequence.
    if Query::new(DB::IS_RESTORED).optional::<DB>(tx).await?.is_none() {
        return Ok(None);
    }
    let pruned = Head::fetch::<DB>(tx, None).await?.last_pruned();
    let mut row = Query::new(sql.highest_and_next).one::<DB>(tx).await?;
    let (highest, next) = (row.unsigned()?.max(pruned), row.unsigned()?);
    if next <= highest {
        Query::new("UPDATE flowstore_meta SET origin = $1").bind(Sequence::RAISING).all::<DB>(tx).await?;
        unstamp::<DB>(tx).await?;
    }
    let is_raising = Query::new("SELECT 1 FROM flowstore_meta WHERE origin = $1").bind(Sequence::RAISING);
    Ok(is_raising.optional::<DB>(tx).await?.map(|_| highest))
}

async fn finish<DB: Dialect>(tx: &mut DB::Connection, sql: &Sequence) -> Result<()> {
    let pruned = Head::fetch::<DB>(tx, None).await?.last_pruned();
    // Another process may have finished first.
    let end = Query::new("UPDATE flowstore_meta SET origin = 'raised' WHERE origin = $1 RETURNING 1");
    if !end.bind(Sequence::RAISING).all::<DB>(tx).await?.is_empty() {
        Query::new(sql.draw_again).bind(pruned).all::<DB>(tx).await?;
        unstamp::<DB>(tx).await?;
    }
    Ok(())
}

/// Has adopted tables' versions distrusted until their floors are raised, and drops the floors that wait.
async fn unstamp<DB: Dialect>(tx: &mut DB::Connection) -> Result<()> {
    DB::script(tx, "UPDATE flowstore_stores SET stamp = '', next_floor = NULL WHERE kind = 'adopted'".into()).await
}
