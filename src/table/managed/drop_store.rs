//! Dropping a managed store while others may have it open.
//!
//! Its row in `flowstore_stores` is marked as gone, and each write's statement looks for that. Opening
//! the store again removes the mark. Writes that had looked before the mark was there are waited for and deleted.

use crate::capture::ChangeLog;
use crate::engine::{Dialect, Query, StoreKind, StoreRow, Work, is_not_dropped, validate_name};
use crate::{Error, Result};

pub(crate) async fn drop_managed_store<DB: Dialect>(log: &ChangeLog<DB>, name: &str) -> Result<()> {
    validate_name(name)?;
    log.runner.ensure_set_up()?;
    let (home, literal) = (&log.runner.home, DB::literal(name));
    let reset = if log.runner.options.change_log { DB::reset_sql(home, name, "dropped") } else { String::new() };
    let delete_entries = format!("DELETE FROM flowstore_entries WHERE store = {literal}; {reset}");

    let delete = async |tx: &mut DB::Connection| match StoreRow::read(StoreRow::query(name).optional::<DB>(tx).await?)?
    {
        None | Some(StoreRow { kind: StoreKind::Tracked, .. }) => Err(Error::invalid("there is no such store")),
        Some(StoreRow { kind: StoreKind::Adopted, .. }) => {
            Err(Error::invalid("it is an adopted table: `undo_adoption` or `flowstore adopt --undo` releases that"))
        }
        Some(_) => {
            let forget = format!(
                "UPDATE flowstore_stores SET kind = 'gone', old_values = 0 WHERE name = {literal};
                 DELETE FROM flowstore_schemas WHERE store = {literal};"
            );
            DB::script(tx, forget + &delete_entries).await
        }
    };
    log.runner.alter(Work::Migration, delete).await.map_err(|error| error.in_store(name))?;

    // Apart, so that other stores' writers are not kept out for as long as a large delete takes.
    let delete_late_writes = async |tx: &mut DB::Connection| {
        DB::script(tx, DB::AWAIT_WRITERS.unwrap_or_default().into()).await?;
        let late = format!(
            "SELECT 1 FROM flowstore_entries WHERE store = $1 AND codec <> 'row' AND NOT ({}) LIMIT 1",
            is_not_dropped(home)
        );
        match Query::new(late).bind(name).optional::<DB>(tx).await? {
            Some(_) => DB::script(tx, delete_entries.clone()).await,
            None => Ok(()),
        }
    };
    let finished =
        if DB::AWAIT_WRITERS.is_none() { Ok(()) } else { log.runner.alter(Work::Migration, delete_late_writes).await };

    log.hub.store_emptied(name, log.runner.options.change_log);
    log.runner.wakeups.wake_readers();
    finished
        .map_err(|error| error.context("it was dropped, but an open transaction may yet leave entries").in_store(name))
}
