//! Creating or upgrading flowstore's tables as a database opens.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use crate::capture::{notice_copy, upgrade_triggers};
use crate::engine::{
    Dialect, Home, Pooled, Query, Runner, Work, address_of, identify, refuse_to_stop_replication, within,
};
use crate::task::Backoff;
use crate::{Error, Result};

pub(crate) async fn set_up<DB: Dialect>(runner: &mut Runner<DB>) -> Result<()> {
    let may_change = runner.options.set_up;
    if may_change {
        prepare(runner).await?;
    }
    let mut home = runner.transaction(Work::LookUp, async |look| Query::new(DB::HOME).one::<DB>(look).await).await?;
    runner.home = Home { schema: home.text()?, role: home.text()? };
    let id = match runner.transaction(Work::Quick, async |look| identify::<DB>(look).await).await? {
        Some(id) => id,
        None if may_change => {
            let id = runner.alter(Work::Migration, async |tx| create_or_upgrade::<DB>(tx).await).await?;
            upgrade_triggers(runner).await?;
            id.ok_or_else(|| Error::invalid("cannot read flowstore_meta"))?
        }
        None => return Ok(()),
    };
    runner.database_id.store(id, Ordering::Relaxed);
    runner.is_set_up = true;
    let address = runner.transaction(Work::Quick, async |look| address_of::<DB>(look).await).await?;
    runner.addresses.lock().insert(address, true);
    // With set-up off, a process that follows the log leaves this to its reader, so that a look changes nothing.
    if (may_change || !runner.options.change_log)
        && let Err(error) = notice_copy(runner).await
    {
        tracing::warn!(kind = ?error.kind(), "could not check whether the database is a copy");
    }
    Ok(())
}

async fn prepare<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    // SQLite refuses at once, rather than wait, when several processes switch it to WAL together.
    let (started, mut backoff) = (Instant::now(), Backoff::new());
    let mut connection = Pooled::acquire(&runner.pool).await?;
    while let Err(error) = within(4 * runner.options.patience, DB::prepare(&mut connection)).await {
        if !error.is_retryable() || started.elapsed() > Duration::from_secs(10) {
            return Err(error);
        }
        backoff.wait().await;
    }
    Ok(())
}

async fn create_or_upgrade<DB: Dialect>(tx: &mut DB::Connection) -> Result<Option<u64>> {
    // Another process may have done it while this one waited for the lock.
    if identify::<DB>(tx).await?.is_none() {
        refuse_to_stop_replication::<DB>(tx).await?;
        let advice = "cannot create or upgrade flowstore's tables (a role with more rights can run `flowstore sql`)";
        DB::script(tx, DB::setup_sql().into()).await.map_err(|error| error.context(advice))?;
    }
    identify::<DB>(tx).await
}
