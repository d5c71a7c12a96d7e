//! Undoing a table's adoption or its tracking.

use super::install::{describe, first_capture_sql};
use super::track::tracked_only;
use crate::codec::row;
use crate::engine::{Dialect, Runner, StoreKind, Work, validate_name};
use crate::schema::{Inspector, logging_of, mark_floor_sql, run_ddl};
use crate::{Error, Result};

/// The store's name, and the script. The table may be gone, or no longer fit to capture.
async fn plan<DB: Dialect>(runner: &Runner<DB>, name: &str, kind: StoreKind) -> Result<(String, String)> {
    validate_name(name)?;
    let (home, table) = (&runner.home, describe(runner, name).await.ok());
    let store = table.as_ref().map_or(name, |table| &table.store);
    let logging = match (logging_of(runner, store).await?, kind == StoreKind::Adopted) {
        (Some(logging), is_adoption) if logging.is_adopted == is_adoption => logging,
        (Some(_), false) => return Err(Error::invalid("it is adopted, and so stays tracked: undo the adoption first")),
        (_, true) => return Err(Error::invalid("it is not an adopted table; a renamed one goes by its old name")),
        (None, false) => return Err(Error::invalid("it is not a tracked table; a renamed one goes by its old name")),
    };
    let literal = DB::literal(store);
    let reset = DB::reset_sql(home, store, if logging.is_adopted { row::NAME } else { logging.lost_codec() });
    let forget = format!(
        "{reset}{}DELETE FROM {home}.flowstore_entries WHERE store = {literal};\n\
         UPDATE {home}.flowstore_stores SET kind = 'gone', old_values = 0, settings = NULL, stamp = NULL WHERE name = {literal};\n",
        mark_floor_sql::<DB>(home, store),
    );
    let mut script = DB::undo_sql(home, store, &forget);
    if let Some(table) =
        table.as_ref().filter(|table| logging.is_adopted && logging.is_tracked && table.obstacle.is_none())
    {
        script += &first_capture_sql::<DB>(home, table, &tracked_only(Some(&logging)));
    }
    Ok((store.to_owned(), script))
}

pub(crate) async fn undo_sql<DB: Dialect>(runner: &Runner<DB>, name: &str, kind: StoreKind) -> Result<String> {
    let (_, script) = plan(runner, name, kind).await.map_err(|error| error.in_store(name))?;
    let upgrade = if runner.is_of_older_format().await? { DB::set_up_sql(&runner.home, true) } else { String::new() };
    Ok(DB::script_head() + &upgrade + &script)
}

pub(crate) async fn undo<DB: Dialect>(inspector: &Inspector<DB>, name: &str, kind: StoreKind) -> Result<()> {
    let runner = &inspector.runner;
    runner.ensure_set_up()?;
    let (store, script) = &plan(runner, name, kind).await.map_err(|error| error.in_store(name))?;
    let undo = async |tx: &mut DB::Connection| run_ddl::<DB>(tx, store, script.clone()).await;
    runner.alter(Work::Migration, undo).await.map_err(|error| error.in_store(name))?;
    runner.wakeups.wake_readers();
    runner.transaction(Work::Quick, async |tx| inspector.look_anew(tx, store).await.map(drop)).await
}
