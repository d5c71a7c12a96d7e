//! Brings a table's triggers and stamp in line with its schema, after DDL.

use std::time::Duration;

use super::inspect::Inspection;
use super::{Logging, Repair, TableInfo, Triggers};
use crate::Result;
use crate::sql::Dialect;
use crate::sql::database::shared::Shared;
use crate::sql::database::upkeep::{Work, attempt};
use crate::sql::dialect::Home;
use crate::sql::dialect::driver::is_lock_timeout;
use crate::sql::log::marker;

/// Each try by a role without the rights leaves an error in the server's log.
pub(super) const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

/// Saves the settings, and stamps the table with `fingerprint`, which is SQL.
pub(super) fn stamp_sql<DB: Dialect>(home: &Home, store: &str, logging: &Logging, fingerprint: &str) -> String {
    format!(
        "INSERT INTO {home}.flowstore_schemas (store, position, definition, id)\n    VALUES ({}, -1, {},\n    {fingerprint})\n    \
         ON CONFLICT (store, position) DO UPDATE SET id = excluded.id, definition = excluded.definition;\n",
        DB::literal(store),
        DB::literal(&serde_json::json!(logging).to_string()),
    )
}

/// Makes the triggers, and registers and stamps the table. Hold the table, or log a reset with it:
/// the stamp takes in any DDL that has committed by then.
pub(super) fn triggers_sql<DB: Dialect>(
    home: &Home,
    table: &TableInfo<DB::Extra>,
    logging: &Logging,
    repair: Option<Repair>,
) -> String {
    let (store, logging) = (DB::literal(&table.store), logging.applied_to(table));
    format!(
        "{}\nINSERT INTO {home}.flowstore_stores (name, adopted, old_values) VALUES ({store}, 1, {})\n    \
         ON CONFLICT (name) DO UPDATE SET old_values = excluded.old_values;\n{}",
        repair.map_or_else(String::new, |repair| DB::capture_sql(table, &logging, repair)),
        u8::from(logging.old_values),
        stamp_sql::<DB>(home, &table.store, &logging, &DB::fingerprint_sql(home, &store)),
    )
}

/// Runs DDL of ours about one store, and leaves the others' fingerprints as they are.
pub(super) async fn run_ddl<DB: Dialect>(tx: &mut DB::Connection, store: &str, sql: String) -> Result<()> {
    DB::script(tx, DB::note_schema_sql(None) + &sql + &DB::note_schema_sql(Some(store))).await
}

/// Repairs the triggers if this role may, and logs one reset for the DDL. False if trying again soon is no use.
pub(super) async fn mend<DB: Dialect>(shared: &Shared<DB>, store: &str) -> Result<bool> {
    let is_worth_retrying =
        shared.transaction(Work::Exclusive, async |tx| mend_in::<DB>(tx, &shared.home, store).await).await?;
    shared.wakeups.wake_readers();
    Ok(is_worth_retrying)
}

async fn mend_in<DB: Dialect>(tx: &mut DB::Connection, home: &Home, store: &str) -> Result<bool> {
    DB::script(tx, DB::SHORT_LOCK_WAITS.into()).await?;
    // Another process may have done it while this one waited for the lock.
    let Some(found) = Inspection::<DB>::of(tx, home, store).await?.filter(Inspection::needs_mending) else {
        return Ok(true);
    };
    DB::script(tx, DB::note_schema_sql(None)).await?;
    let (state, reset) = (&found.state, DB::reset_sql(home, store, marker::LOST));
    let mut is_worth_retrying = true;
    if let Ok((table, Triggers::Outdated(repair) | Triggers::Damaged(_, repair))) = &found.table {
        // A table of format 1 has no stamp, and its triggers have missed nothing.
        let reset = if state.needs_reset() || found.is_damaged() { &*reset } else { "" };
        let sql = triggers_sql::<DB>(home, table, &state.logging, Some(*repair)) + reset;
        match attempt::<DB, _>(tx, async |tx| run_ddl::<DB>(tx, store, sql).await).await? {
            Ok(()) => return confirm::<DB>(tx, home, store, table).await,
            Err(error) => is_worth_retrying = is_lock_timeout(&error),
        }
    }
    if !state.is_stamped() {
        let stamp = stamp_sql::<DB>(home, store, &state.logging, &DB::literal(&state.fingerprint));
        DB::script(tx, stamp + if state.needs_reset() { &reset } else { "" }).await?;
    }
    Ok(is_worth_retrying)
}

/// A migration's next step may have come between the inspection and the repair. The stamp would then hide it.
async fn confirm<DB: Dialect>(
    tx: &mut DB::Connection,
    home: &Home,
    store: &str,
    table: &TableInfo<DB::Extra>,
) -> Result<bool> {
    match Inspection::<DB>::of(tx, home, store).await?.map(|now| now.table) {
        Some(Ok((now, Triggers::Current))) if now.columns == table.columns => Ok(true),
        _ => Err(crate::Error::retryable("the table changed while its triggers were being made")),
    }
}
