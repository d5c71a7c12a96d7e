//! Creating or upgrading flowstore's tables as a database opens.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::Shared;
use crate::capture::{notice_copy, upgrade_triggers};
use crate::engine::{
    Dialect, Home, Pooled, Query, SILENCE, Work, address_of, identify, refuse_to_stop_replication, within,
};
use crate::task::Backoff;
use crate::{Error, Result};

pub(crate) async fn set_up<DB: Dialect>(shared: &mut Shared<DB>) -> Result<()> {
    let may_change = shared.options.set_up;
    if may_change {
        prepare(shared).await?;
    }
    let mut home = shared.transaction(Work::LookUp, async |look| Query::new(DB::HOME).one::<DB>(look).await).await?;
    shared.home = Home { schema: home.text()?, role: home.text()? };
    let id = match shared.transaction(Work::Quick, async |look| identify::<DB>(look).await).await? {
        Some(id) => id,
        None if may_change => {
            let id = shared.alter(Work::Migration, async |tx| create_or_upgrade::<DB>(tx).await).await?;
            upgrade_triggers(shared).await?;
            id.ok_or_else(|| Error::invalid("cannot read flowstore_meta"))?
        }
        None => return Ok(()),
    };
    shared.database_id.store(id, Ordering::Relaxed);
    shared.is_set_up = true;
    let address = shared.transaction(Work::Quick, async |look| address_of::<DB>(look).await).await?;
    shared.addresses.lock().insert(address, true);
    // With set-up off, a process that follows the log leaves this to its reader, so that a look changes nothing.
    if (may_change || !shared.options.change_log)
        && let Err(error) = notice_copy(shared).await
    {
        tracing::warn!(kind = ?error.kind(), "could not check whether the database is a copy");
    }
    Ok(())
}

async fn prepare<DB: Dialect>(shared: &Shared<DB>) -> Result<()> {
    // SQLite refuses at once, rather than wait, when several processes switch it to WAL together.
    let (started, mut backoff) = (Instant::now(), Backoff::new());
    let mut connection = Pooled::acquire(&shared.pool).await?;
    while let Err(error) = within(4 * SILENCE, DB::prepare(&mut connection)).await {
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
        DB::script(tx, DB::SETUP.into()).await.map_err(|error| error.context(advice))?;
    }
    identify::<DB>(tx).await
}
