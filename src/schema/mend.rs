//! Brings a table's triggers and stamp in line with its schema, after DDL.

use std::time::Duration;

use super::{Inspection, TableStamp, are_rising, mark_floor_sql, raise_floor_sql};
use crate::engine::{
    Dialect, Generation, Home, Logging, Repair, Runner, TableInfo, Triggers, Work, attempt, is_lock_timeout,
};
use crate::{Error, Result};

/// In milliseconds: the pauses before each try to stamp a table whose writers have yet to end.
const PAUSES: [u64; 6] = [0, 5, 10, 20, 40, 80];

/// A stamp that no fingerprint matches.
const UNSTAMPED: &str = "''";

/// Registers the table with these settings, and stamps it with `fingerprint`, which is SQL.
fn stamp_sql<DB: Dialect>(home: &Home, store: &str, logging: &Logging, fingerprint: &str) -> String {
    format!(
        "INSERT INTO {home}.flowstore_stores (name, kind, old_values, settings, stamp)\n    VALUES ({}, '{}', {}, {},\n    {fingerprint})\n    \
         ON CONFLICT (name) DO UPDATE\n    \
         SET kind = excluded.kind, old_values = excluded.old_values, settings = excluded.settings, stamp = excluded.stamp;\n",
        DB::literal(store),
        if logging.is_adopted { "adopted" } else { "tracked" },
        u8::from(logging.old_values),
        DB::literal(&serde_json::json!(logging).to_string()),
    )
}

/// Logs a reset for changes that the log missed, and raises an adopted table's floor to `floor`, which is SQL.
fn missed_sql<DB: Dialect>(home: &Home, store: &str, logging: &Logging, floor: &str) -> String {
    let reset = DB::reset_sql(home, store, logging.lost_codec());
    if logging.is_adopted {
        reset + &mark_floor_sql::<DB>(home, store) + &raise_floor_sql::<DB>(home, store, floor)
    } else {
        reset
    }
}

/// Makes the triggers, and registers and stamps the table. Hold it first: the stamp takes in any DDL
/// that has committed by then. If the log `has_missed` changes, the table may be left for `mend_table` to stamp.
pub(crate) fn repair_sql<DB: Dialect>(
    home: &Home,
    table: &TableInfo<DB::Extra>,
    logging: &Logging,
    repair: Option<Repair>,
    has_missed: bool,
) -> String {
    let (store, logging) = (&*table.store, &logging.applied_to(table));
    let triggers = repair.map_or_else(String::new, |repair| DB::capture_sql(table, logging, repair) + "\n");
    let stamped = |stamp: &str| triggers + &stamp_sql::<DB>(home, store, logging, stamp);
    let fingerprint = DB::fingerprint_sql(home, &DB::literal(store));
    match (has_missed, DB::keeps_writers_out(repair) || !logging.is_adopted) {
        (false, _) => stamped(&fingerprint),
        (true, true) => stamped(&fingerprint) + &missed_sql::<DB>(home, store, logging, &DB::new_version_sql(home)),
        (true, false) => stamped(UNSTAMPED),
    }
}

/// Whether a change may be in no row's version.
pub(crate) async fn has_missed<DB: Dialect>(tx: &mut DB::Connection, found: &Inspection<DB>) -> Result<bool> {
    Ok(!found.state.is_stamped() || found.were_enabled_anew() || !are_rising(tx, found).await?)
}

/// Follows grants and policies, which no fingerprint covers. A failure leaves the transaction usable.
pub(crate) async fn guard_log<DB: Dialect>(tx: &mut DB::Connection, home: &Home) -> Result<()> {
    let guard = DB::guard_sql(home);
    if !guard.is_empty()
        && let Err(error) = DB::script(tx, format!("SAVEPOINT flowstore_guard; {guard}")).await
    {
        tracing::warn!(kind = ?error.kind(), "could not close the change log to roles that may not read its tables");
        DB::script(tx, "ROLLBACK TO flowstore_guard".into()).await?;
    }
    Ok(())
}

/// Runs DDL of ours about one store, and leaves the others' fingerprints as they are.
pub(crate) async fn run_ddl<DB: Dialect>(tx: &mut DB::Connection, store: &str, sql: String) -> Result<()> {
    DB::script(tx, DB::note_schema_sql(None) + &sql + &DB::note_schema_sql(Some(store))).await
}

/// Repairs the triggers if this role may, and logs one reset for the DDL. False if trying again soon is no use.
pub(crate) async fn mend_table<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<bool> {
    let home = &runner.home;
    let (is_worth_retrying, mut is_stamped) =
        runner.transaction(Work::Exclusive, async |tx| mend_in::<DB>(tx, home, store).await).await?;
    for pause in PAUSES {
        if is_stamped {
            break;
        }
        tokio::time::sleep(Duration::from_millis(pause)).await;
        let stamp = async |tx: &mut DB::Connection| match Inspection::<DB>::of(tx, home, store).await? {
            Some(found) => stamp::<DB>(tx, home, &found).await,
            None => Ok(true),
        };
        is_stamped = runner.transaction(Work::Exclusive, stamp).await?;
    }
    // Readers that are woken for nothing would only try again at once.
    if is_stamped {
        runner.wakeups.wake_readers();
    }
    Ok(is_worth_retrying || !is_stamped)
}

/// Gives whether the repair is worth trying again, and whether the table is stamped.
async fn mend_in<DB: Dialect>(tx: &mut DB::Connection, home: &Home, store: &str) -> Result<(bool, bool)> {
    DB::script(tx, DB::SHORT_LOCK_WAITS.into()).await?;
    // Another process may have done it while this one waited for the lock.
    let Some(found) = Inspection::<DB>::of(tx, home, store).await?.filter(|found| found.life().needs_repair()) else {
        return Ok((true, true));
    };
    DB::script(tx, DB::note_schema_sql(None)).await?;
    let mut is_worth_retrying = true;
    if let Ok((table, Triggers::Outdated(repair) | Triggers::Damaged(_, repair))) = &found.table {
        let (repair, has_missed) = (Some(*repair), has_missed(tx, &found).await?);
        let sql = repair_sql::<DB>(home, table, &found.state.logging, repair, has_missed);
        let held = async |tx: &mut DB::Connection| {
            DB::script(tx, DB::hold_sql(table, repair)).await?;
            ensure_unaltered::<DB>(tx, home, &found.state).await?;
            run_ddl::<DB>(tx, store, sql).await
        };
        match attempt::<DB, _>(tx, held).await? {
            Ok(()) => return Ok((true, confirm::<DB>(tx, home, store, table).await?)),
            Err(error) => is_worth_retrying = is_lock_timeout(&error) || error.is_retryable(),
        }
    }
    Ok((is_worth_retrying, stamp::<DB>(tx, home, &found).await?))
}

/// DDL may have come between the inspection and the hold. The repair would then undo it, or its stamp would hide it.
async fn ensure_unaltered<DB: Dialect>(tx: &mut DB::Connection, home: &Home, then: &TableStamp) -> Result<()> {
    let now = TableStamp::of::<DB>(tx, home, std::slice::from_ref(&then.store)).await?;
    if now.iter().any(|now| now.reads_like(then)) { Ok(()) } else { Err(altered_meanwhile()) }
}

fn altered_meanwhile() -> Error {
    Error::retryable("the table changed while its triggers were being made")
}

/// Stamps the table as it was found, with the reset for that. False if its floor has to wait for a writer.
async fn stamp<DB: Dialect>(tx: &mut DB::Connection, home: &Home, found: &Inspection<DB>) -> Result<bool> {
    let (state, store) = (&found.state, &*found.state.store);
    if state.is_stamped() {
        return Ok(true);
    }
    let mut logging = state.logging.clone();
    let reset = if found.ensure_captured().is_err() || !logging.is_adopted {
        // Versions stay untrue until it is whole again, and the reset for that raises the floor.
        DB::reset_sql(home, store, logging.lost_codec())
    } else {
        let Some(floor) = DB::next_floor(tx, home, store, &state.fingerprint).await? else { return Ok(false) };
        missed_sql::<DB>(home, store, &logging, &floor)
    };
    // Nothing says that triggers which were made before this DDL still fit.
    logging.generation.get_or_insert_with(|| Generation { seed: fastrand::u32(1..), columns: Vec::new() });
    DB::script(tx, stamp_sql::<DB>(home, store, &logging, &DB::literal(&state.fingerprint)) + &reset).await?;
    Ok(true)
}

/// A hold does not keep DDL off the columns' types, so the repair is checked too.
/// Gives whether the table is stamped.
async fn confirm<DB: Dialect>(
    tx: &mut DB::Connection,
    home: &Home,
    store: &str,
    table: &TableInfo<DB::Extra>,
) -> Result<bool> {
    match Inspection::<DB>::of(tx, home, store).await?.map(|now| (now.state.is_stamped(), now.table)) {
        Some((is_stamped, Ok((now, Triggers::Current)))) if now.columns == table.columns => Ok(is_stamped),
        _ => Err(altered_meanwhile()),
    }
}
