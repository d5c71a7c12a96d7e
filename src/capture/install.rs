//! Making a table's triggers, and changing what they log.

use std::sync::Arc;

use serde_json::json;

use crate::codec::row;
use crate::engine::{
    Dialect, Home, Logging, Repair, Runner, StoreKind, StoreRow, TableInfo, Triggers, Work, validate_name,
};
use crate::schema::{
    Inspection, Inspector, Needs, Selection, check_triggers, has_missed, logging_of, mark_floor_sql, mend_table,
    raise_floor_sql, repair_sql, run_ddl,
};
use crate::{Error, Result};

/// What someone wants of a table's triggers.
pub(crate) trait Wish: Sync {
    /// What they are to log. Fails if the table cannot be captured so.
    fn logging<Extra>(&self, table: &TableInfo<Extra>, now: Option<&Logging>) -> Result<Logging>;

    /// Whether to make them again even if someone has disabled them.
    fn insists(&self) -> bool;

    /// Whether it says which values to log. Otherwise it leaves that as it is.
    fn chooses_columns(&self) -> bool;
}

/// What a builder asks the triggers to log.
#[derive(Clone)]
pub(crate) struct Request {
    pub needs: Needs,
    pub old_values: bool,
    pub cap: Option<u64>,
    /// It takes the place of what is logged now. Otherwise it adds to that, which other stores may need.
    pub replaces: bool,
}

impl Wish for Request {
    fn insists(&self) -> bool {
        self.replaces
    }

    fn chooses_columns(&self) -> bool {
        true
    }

    fn logging<Extra>(&self, table: &TableInfo<Extra>, now: Option<&Logging>) -> Result<Logging> {
        table.ensure_adoptable()?;
        let (is_tracked, generation) = now.map_or((false, None), |now| (now.is_tracked, now.generation.clone()));
        let now = now.filter(|now| now.is_adopted);
        let unset = Logging::default();
        self.needs.columns_of(table, now.unwrap_or(&unset))?;
        let asked = Logging {
            is_adopted: true,
            is_tracked,
            generation,
            old_values: self.old_values || now.is_some_and(|now| now.old_values),
            wanted: self.needs.names(now.unwrap_or(&unset)).map(|names| names.into_iter().collect()),
            logged: now.map(|now| now.logged.clone()).unwrap_or_default(),
            former: now.map(|now| now.former.clone()).unwrap_or_default(),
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

/// Describes a table that a store is to read by key.
pub(crate) async fn describe_keyed<DB: Dialect>(runner: &Runner<DB>, name: &str) -> Result<TableInfo<DB::Extra>> {
    let table = describe(runner, name).await?;
    table.ensure_keyed().map(|()| table)
}

/// Makes the triggers, whatever the table had. The reset stands for what was written until then. Only a table that was
/// adopted before has given out versions, and needs a floor.
pub(super) fn first_capture_sql<DB: Dialect>(home: &Home, table: &TableInfo<DB::Extra>, logging: &Logging) -> String {
    let store = &table.store;
    let captured =
        mark_floor_sql::<DB>(home, store) + &repair_sql::<DB>(home, table, logging, Some(Repair::Whole), false);
    match logging.is_adopted {
        true => {
            captured
                + &DB::reset_sql(home, store, row::NAME)
                + &raise_floor_sql::<DB>(home, store, &DB::new_version_sql(home))
        }
        false => captured + &DB::reset_sql(home, store, logging.lost_codec()),
    }
}

/// Whether a column whose values are in the log is to be logged no longer.
fn is_narrowed<Extra>(table: &TableInfo<Extra>, before: &Logging, after: &Logging) -> bool {
    let is_key = |name: &String| table.key.iter().any(|column| column.name == *name);
    let today = table.logged_columns(before).into_iter().map(|column| &column.name);
    today.chain(before.in_log()).any(|name| before.wants(name) && !after.wants(name) && !is_key(name))
}

/// A condition: the store is registered, and its row meets this one.
fn is_registered_sql<DB: Dialect>(home: &Home, store: &str, condition: &str) -> String {
    format!("EXISTS (SELECT 1 FROM {home}.flowstore_stores WHERE name = {}\n    AND ({condition}))", DB::literal(store))
}

/// Fails if the table is registered, and is not adopted just as `logging` has it.
fn refuse_other_adoption_sql<DB: Dialect>(home: &Home, store: &str, logging: &Logging) -> String {
    let wanted = DB::literal(&format!("\"wanted\":{}", json!(logging.wanted)));
    let differs = match logging.is_adopted {
        true => format!(
            "kind <> 'adopted' OR old_values <> {} OR replace(settings, {wanted}, '') = settings",
            u8::from(logging.old_values)
        ),
        false => "kind = 'adopted'".into(),
    };
    let message = format!("the adoption of {store} has changed since this script was printed: print it again");
    DB::refuse_sql(&is_registered_sql::<DB>(home, store, &differs), &message)
}

/// A script for a database of this one's format, or with no tables of flowstore's.
///
/// It may run much later, or elsewhere. So it looks for itself at what the table logs by then.
pub(crate) async fn script<DB: Dialect>(
    runner: &Runner<DB>,
    tables: &[TableInfo<DB::Extra>],
    wish: &impl Wish,
) -> Result<String> {
    let home = &runner.home;
    let mut script = DB::script_head() + &DB::set_up_sql(home, runner.is_of_older_format().await?) + "\n";
    for table in tables {
        let now = logging_of(runner, &table.store).await?;
        let logging = wish.logging(table, now.as_ref()).map_err(|error| error.in_store(&table.store))?;
        let capture = first_capture_sql::<DB>(home, table, &logging);
        let store = &*table.store;
        script += &if !wish.chooses_columns() {
            refuse_other_adoption_sql::<DB>(home, store, &logging) + &capture
        } else if now.is_some_and(|now| now.logged.is_empty() && is_narrowed(table, &now, &logging)) {
            // Format 1 did not record what it logged.
            DB::erase_sql(home, store, "true", &capture)
        } else if let Some(wanted) = &logging.wanted {
            let kept = Vec::from_iter(table.key.iter().map(|column| &column.name).chain(wanted));
            let logs_others = DB::logs_others_sql(&DB::literal(&json!(kept).to_string()));
            DB::erase_sql(home, store, &is_registered_sql::<DB>(home, store, &logs_others), &capture)
        } else {
            capture
        };
    }
    Ok(script + &DB::guard_sql(home))
}

/// What a table still needs.
struct Needed {
    sql: String,
    /// The repair whose lock that SQL begins with.
    locks_as: Option<Repair>,
}

async fn still_needed<DB: Dialect>(
    tx: &mut DB::Connection,
    home: &Home,
    store: &str,
    wish: &impl Wish,
) -> Result<Option<Needed>> {
    let Some(found) = Inspection::<DB>::of(tx, home, store).await? else {
        // Any other kind was registered just now, by another process. `install` asks again under its lock.
        let registered = StoreRow::read(StoreRow::query(store).optional::<DB>(tx).await?)?;
        if registered.is_some_and(|registered| registered.kind == StoreKind::Managed) {
            return Err(name_is_taken());
        }
        let table = DB::describe(tx, home, &DB::table_of(home, store)).await?.ok_or_else(no_such_table)?;
        let sql = first_capture_sql::<DB>(home, &table, &wish.logging(&table, None)?);
        // It has no triggers to drop, so its readers go on.
        return Ok(Some(Needed { sql, locks_as: Some(Repair::Lost) }));
    };
    let ((table, triggers), now) = (found.table.as_ref().map_err(Error::clone)?, &found.state.logging);
    let logging = wish.logging(table, Some(now))?;
    if matches!(triggers, Triggers::Disabled(_)) && !wish.insists() {
        return check_triggers(triggers, now).map(|()| None);
    }
    if logging.is_adopted && !now.is_adopted {
        return Ok(Some(Needed { sql: first_capture_sql::<DB>(home, table, &logging), locks_as: Some(Repair::Whole) }));
    }
    if is_narrowed(table, now, &logging) {
        let repair = repair_sql::<DB>(home, table, &logging, Some(Repair::Whole), true);
        // Writers go on while most of the log is erased.
        return Ok(Some(Needed { sql: DB::erase_sql(home, store, "true", &repair), locks_as: None }));
    }
    let repair = match triggers {
        Triggers::Disabled(_) | Triggers::Obstructed(_) => Some(Repair::Whole),
        Triggers::Damaged(_, repair) => Some(*repair),
        Triggers::Current | Triggers::Outdated(_) => match DB::examine(tx, table, &logging).await? {
            Triggers::Outdated(repair) | Triggers::Damaged(_, repair) => Some(repair),
            _ if logging == *now => return Ok(None),
            _ => None,
        },
    };
    let sql = repair_sql::<DB>(home, table, &logging, repair, has_missed(tx, &found).await?);
    Ok(Some(Needed { sql, locks_as: repair }))
}

/// The table as it is now, if its triggers do all that is wished. So it is at nearly every start.
pub(crate) async fn if_installed<DB: Dialect>(
    inspector: &Inspector<DB>,
    store: &str,
    wish: &impl Wish,
) -> Result<Option<Arc<Inspection<DB>>>> {
    let found = inspector.runner.transaction(Work::Quick, async |look| inspector.look_anew(look, store).await).await?;
    Ok(found.filter(|found| {
        let (Ok((table, Triggers::Current)), now) = (&found.table, &found.state.logging) else { return false };
        wish.logging(table, Some(now)).is_ok_and(|wished| wished == *now)
    }))
}

/// Changes nothing if it need not, so that a role without DDL rights can open a table that is captured.
pub(crate) async fn install<DB: Dialect>(
    runner: &Runner<DB>,
    table: &TableInfo<DB::Extra>,
    wish: &impl Wish,
) -> Result<()> {
    runner.ensure_set_up()?;
    let (home, store) = (&runner.home, &*table.store);
    let needed =
        runner.transaction(Work::Quick, async |look| still_needed::<DB>(look, home, store, wish).await).await?;
    if needed.is_none() && !wish.insists() {
        return Ok(());
    }
    let install = async |tx: &mut DB::Connection| {
        let advice = "cannot create the triggers (the table's owner can run `flowstore adopt` or `flowstore track`)";
        // Asked again, so as not to undo what a later migration has just installed.
        if let Some(needed) = &needed {
            DB::script(tx, DB::hold_sql(table, needed.locks_as)).await.map_err(|error| error.context(advice))?;
            if let Some(Needed { sql, .. }) = still_needed::<DB>(tx, home, store, wish).await? {
                run_ddl::<DB>(tx, store, sql).await.map_err(|error| error.context(advice))?;
            }
        }
        DB::script(tx, DB::guard_sql(home)).await
    };
    // Erasing takes as long as the log is large.
    runner.alter(if wish.insists() { Work::Migration } else { Work::Exclusive }, install).await?;
    // The table may be left to stamp. This also wakes the readers.
    mend_table(runner, store).await.map(drop)
}

/// Whether a store can do without what `install` failed to add. It fetches the columns that the log lacks.
pub(crate) async fn can_do_without<DB: Dialect>(runner: &Runner<DB>, store: &str, request: &Request) -> Result<bool> {
    let logging = logging_of(runner, store).await?;
    Ok(logging.is_some_and(|logging| logging.is_adopted && (logging.old_values || !request.old_values)))
}

/// Replaces an earlier format's triggers, where this role may. Those that are left go on working.
pub(crate) async fn upgrade_triggers<DB: Dialect>(runner: &Runner<DB>) -> Result<()> {
    for (store, _) in runner.registered().await?.into_iter().filter(|(_, kind)| *kind != StoreKind::Managed) {
        if let Err(error) = mend_table(runner, &store).await {
            tracing::warn!(store, kind = ?error.kind(), "could not upgrade the triggers");
        }
    }
    Ok(())
}
