//! Starting the log afresh in a database that was restored, copied or promoted.
//!
//! Transaction numbers from before mean nothing there. The log is emptied in small steps, during
//! which no reader takes a place in it. Then a new era begins, which resets every reader.

use super::{Head, sequence};
use crate::engine::{Dialect, Query, Runner, Work};
use crate::{Error, Result};

/// For a process that starts: finds the copies that its reader of the log would not, or all if it has none.
pub(crate) async fn notice_copy<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    sequence::notice(runner).await?;
    let head = async |look: &mut DB::Connection| Head::fetch::<DB>(look, None).await;
    if !runner.options.change_log && runner.transaction(Work::Quick, head).await?.is_foreign {
        begin_new_era(runner).await?;
    }
    Ok(())
}

pub(crate) async fn begin_new_era<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    sequence::raise(runner).await?;
    while !runner.transaction(Work::Exclusive, async |tx| clean_up::<DB>(tx).await).await? {}
    Ok(())
}

/// One step. True once nothing is left to do.
async fn clean_up<DB: Dialect>(tx: &mut DB::Connection) -> Result<bool> {
    if !Head::fetch::<DB>(tx, None).await?.is_foreign {
        return Ok(true);
    }
    // Rows that are copied in after the era has begun would reach no reader.
    if Query::new(DB::IS_RESTORED).optional::<DB>(tx).await?.is_none() {
        return Err(Error::retryable("the database is being restored: flowstore's tables have no primary keys yet"));
    }
    // The rows that showed the log to be foreign may go in this step.
    Query::new("UPDATE flowstore_meta SET origin = 'cleaning up'").all::<DB>(tx).await?;
    for forget in DB::forget_transactions() {
        if forget.all::<DB>(tx).await?.len() == 10_000 {
            return Ok(false);
        }
    }
    let renew = format!("UPDATE flowstore_meta SET era = $1, origin = {}, horizon = NULL", DB::ORIGIN);
    Query::new(renew).bind(fastrand::i64(1..1 << 48)).all::<DB>(tx).await?;
    Query::new("DELETE FROM flowstore_marks").all::<DB>(tx).await?;
    tracing::warn!("the database was restored or promoted, so its change log starts afresh");
    Ok(true)
}
