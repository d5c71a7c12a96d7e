//! Adopting a table, changing what it logs, and undoing that.

use crate::codec::row;
use crate::engine::{
    Dialect, FLOOR, Home, Logging, Query, Repair, Runner, StoreRow, TableInfo, Triggers, Work, validate_name,
};
use crate::schema::{
    Inspection, Inspector, Needs, Selection, TableStamp, add_floor_sql, check_triggers, has_missed, logging_of,
    mend_table, raise_floor_sql, repair_sql, run_ddl,
};
use crate::{Error, Result};

/// What a builder asks the triggers to log.
#[derive(Clone)]
pub(crate) struct Request {
    pub needs: Needs,
    pub old_values: bool,
    pub cap: Option<u64>,
    /// It takes the place of what is logged now. Otherwise it adds to that, which other stores may need.
    pub replaces: bool,
}

impl Request {
    /// Fails if the table cannot be captured, or does not fit the store.
    fn logging<Extra>(&self, table: &TableInfo<Extra>, now: Option<&Logging>) -> Result<Logging> {
        table.ensure_capturable()?;
        let unset = Logging::default();
        self.needs.columns_of(table, now.unwrap_or(&unset))?;
        let asked = Logging {
            old_values: self.old_values || now.is_some_and(|now| now.old_values),
            wanted: self.needs.names(now.unwrap_or(&unset)).map(|names| names.into_iter().collect()),
            logged: now.map(|now| now.logged.clone()).unwrap_or_default(),
            cap: self.cap,
            sees_every_row: self.needs.sees_every_row,
        };
        let Some(now) = now.filter(|_| !self.replaces || matches!(self.needs.selection, Selection::Logged)) else {
            return Ok(asked);
        };
        Ok(Logging {
            wanted: now.wanted.as_ref().zip(asked.wanted.as_ref()).map(|(now, asked)| now | asked),
            cap: asked.cap.or(now.cap),
            sees_every_row: asked.sees_every_row || now.sees_every_row,
            ..asked
        })
    }
}

pub(crate) fn no_such_table() -> Error {
    Error::invalid("there is no such table")
}

pub(crate) fn name_is_taken() -> Error {
    Error::invalid("a managed store has this name; `drop_store` or `flowstore drop` deletes it")
}

/// Finds a table as the user's own SQL would.
pub(crate) async fn find<DB: Dialect>(runner: &Runner<DB>, name: &str) -> Result<Option<TableInfo<DB::Extra>>> {
    validate_name(name)?;
    let table = runner.transaction(Work::LookUp, async |look| DB::describe(look, &runner.home, name).await).await?;
    table.map(|table| validate_name(&table.store).map(|()| table)).transpose()
}

pub(crate) async fn describe<DB: Dialect>(runner: &Runner<DB>, name: &str) -> Result<TableInfo<DB::Extra>> {
    find(runner, name).await?.ok_or_else(no_such_table)
}

/// The reset stands for whatever was written while the table had no triggers. Only a table that was adopted
/// before has given out versions, and needs a floor.
fn first_adoption_sql<DB: Dialect>(home: &Home, table: &TableInfo<DB::Extra>, logging: &Logging) -> String {
    let store = &table.store;
    add_floor_sql::<DB>(home, store)
        + &repair_sql::<DB>(home, table, logging, Some(Repair::Whole), false)
        + &DB::reset_sql(home, store, row::NAME)
        + &raise_floor_sql::<DB>(home, store, &DB::new_version_sql(home))
}

/// A script for a database in any state.
pub(crate) async fn adoption_sql<DB: Dialect>(runner: &Runner<DB>, name: &str, request: &Request) -> Result<String> {
    let table = describe(runner, name).await?;
    let logging = request.logging(&table, logging_of(runner, &table.store).await?.as_ref())?;
    Ok(DB::set_up_sql(&runner.home) + "\n" + &first_adoption_sql::<DB>(&runner.home, &table, &logging))
}

/// The SQL that the table still needs, if any.
async fn still_needed<DB: Dialect>(
    tx: &mut DB::Connection,
    home: &Home,
    store: &str,
    request: &Request,
) -> Result<Option<String>> {
    let Some(found) = Inspection::<DB>::of(tx, home, store).await? else {
        if StoreRow::query(store).optional::<DB>(tx).await?.is_some() {
            return Err(name_is_taken());
        }
        let table = DB::describe(tx, home, &DB::table_of(home, store)).await?.ok_or_else(no_such_table)?;
        return Ok(Some(first_adoption_sql::<DB>(home, &table, &request.logging(&table, None)?)));
    };
    let (table, triggers) = found.table.as_ref().map_err(Error::clone)?;
    let logging = request.logging(table, Some(&found.state.logging))?;
    let repair = match triggers {
        Triggers::Disabled(_) if !request.replaces => return check_triggers(triggers).map(|()| None),
        Triggers::Disabled(_) | Triggers::Obstructed(_) => Some(Repair::Whole),
        Triggers::Damaged(_, repair) => Some(*repair),
        Triggers::Current | Triggers::Outdated(_) => match DB::examine(tx, table, &logging).await? {
            Triggers::Outdated(repair) | Triggers::Damaged(_, repair) => Some(repair),
            _ if logging == found.state.logging => return Ok(None),
            _ => None,
        },
    };
    Ok(Some(repair_sql::<DB>(home, table, &logging, repair, has_missed(tx, &found).await?)))
}

/// Changes nothing if it need not, so that a role without DDL rights can open an adopted table.
pub(crate) async fn install<DB: Dialect>(
    runner: &Runner<DB>,
    table: &TableInfo<DB::Extra>,
    request: &Request,
) -> Result<()> {
    runner.ensure_set_up()?;
    let (home, store) = (&runner.home, &*table.store);
    if runner
        .transaction(Work::Quick, async |look| still_needed::<DB>(look, home, store, request).await)
        .await?
        .is_none()
    {
        return Ok(());
    }
    let install = async |tx: &mut DB::Connection| {
        let refused =
            |error: Error| error.context("cannot create the triggers (the table's owner can run `flowstore adopt`)");
        // Asked again, so as not to undo what a later migration has just installed.
        DB::script(tx, DB::hold_sql(table)).await.map_err(refused)?;
        let Some(sql) = still_needed::<DB>(tx, home, store, request).await? else { return Ok(()) };
        run_ddl::<DB>(tx, store, sql).await.map_err(refused)
    };
    runner.alter(Work::Exclusive, install).await?;
    // The table may be left to stamp. This also wakes the readers.
    mend_table(runner, store).await.map(drop)
}

/// Whether a store can do without what `install` failed to add. It fetches the columns that the log lacks.
pub(crate) async fn can_do_without<DB: Dialect>(runner: &Runner<DB>, store: &str, request: &Request) -> Result<bool> {
    let states = runner
        .transaction(Work::Quick, async |look| TableStamp::of::<DB>(look, &runner.home, &[store.into()]).await)
        .await?;
    Ok(states.first().is_some_and(|state| state.logging.old_values || !request.old_values))
}

/// Replaces format 1's triggers, where this role may. Those that are left go on working.
pub(crate) async fn upgrade_triggers<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    for mut row in runner.run(Query::new("SELECT name FROM flowstore_stores WHERE adopted = 1")).await? {
        let store = row.text()?;
        if let Err(error) = mend_table(runner, &store).await {
            tracing::warn!(store, kind = ?error.kind(), "could not upgrade the triggers");
        }
    }
    Ok(())
}

/// The table may be gone, or no longer fit to adopt.
async fn store_of<DB: Dialect>(runner: &Runner<DB>, name: &str) -> Result<String> {
    validate_name(name)?;
    let store = describe(runner, name).await.map_or_else(|_| name.to_owned(), |table| table.store);
    if logging_of(runner, &store).await?.is_none() {
        return Err(Error::invalid("it is not an adopted table; a renamed one goes by its old name").in_store(name));
    }
    Ok(store)
}

fn undo_store_sql<DB: Dialect>(home: &Home, store: &str) -> String {
    let (reset, literal) = (DB::reset_sql(home, store, row::NAME), DB::literal(store));
    // The floor stays, by which a later adoption knows that versions were given out.
    let floor = add_floor_sql::<DB>(home, store);
    let forget = format!(
        "{reset}{floor}DELETE FROM {home}.flowstore_entries WHERE store = {literal};\n\
         DELETE FROM {home}.flowstore_schemas WHERE store = {literal} AND position <> {FLOOR};\n\
         DELETE FROM {home}.flowstore_stores WHERE name = {literal};\n"
    );
    DB::undo_sql(home, store, &forget)
}

pub(crate) async fn undo_sql<DB: Dialect>(runner: &Runner<DB>, name: &str) -> Result<String> {
    Ok(undo_store_sql::<DB>(&runner.home, &store_of(runner, name).await?))
}

pub(crate) async fn undo<DB: Dialect>(inspector: &Inspector<DB>, name: &str) -> Result<()> {
    let runner = &inspector.runner;
    runner.ensure_set_up()?;
    let (home, store) = (&runner.home, &store_of(runner, name).await?);
    let undo = async |tx: &mut DB::Connection| run_ddl::<DB>(tx, store, undo_store_sql::<DB>(home, store)).await;
    runner.alter(Work::Migration, undo).await.map_err(|error| error.in_store(name))?;
    runner.wakeups.wake_readers();
    runner.transaction(Work::Quick, async |tx| inspector.look_anew(tx, store).await).await
}
