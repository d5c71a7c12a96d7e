//! Tells whether tables can be adopted, and whether those that are have whole capture.
//!
//! It reads only the catalog and what every format has, so it works before any set-up or upgrade.

use serde::Serialize;

use super::install;
use crate::engine::{Dialect, Logging, Query, Repair, Runner, TableInfo, Triggers, Work, refuse_to_stop_replication};
use crate::model::Kind;
use crate::schema::{check_row_security, check_triggers, examine, logging_of};
use crate::{Error, Result};

/// What [`Database::check`](crate::Database::check) found of one table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TableCheck {
    /// Its name, as its store has it.
    pub table: String,
    /// Whether it is adopted, and how well.
    pub state: TableState,
    /// Why it is refused or damaged, with the remedy.
    pub problem: Option<String>,
    /// The columns whose values reach the log.
    pub logged: Vec<String>,
    /// Whether each change's old row does too.
    pub old_values: bool,
    /// The size cap on logged values, in bytes.
    pub max_logged_value: Option<u64>,
}

/// How a table stands to adoption.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TableState {
    /// It is not adopted, and can be.
    Adoptable,
    /// It cannot be adopted as it is.
    Refused,
    /// It is adopted, and its triggers miss no change.
    Whole,
    /// It is adopted, and needs repair.
    Damaged,
}

/// Checks the named tables, or with no names, all.
pub(crate) async fn check_tables<DB: Dialect>(runner: &Runner<DB>, names: &[&str]) -> Result<Vec<TableCheck>> {
    let adopted: Vec<String> =
        runner.stores().await?.into_iter().filter(|store| store.adopted).map(|store| store.name).collect();
    let mut names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
    if names.is_empty() {
        // An adopted table may be gone from the catalog.
        names.clone_from(&adopted);
        for mut table in runner.run(Query::new(DB::TABLES)).await? {
            let table = table.text()?;
            if !adopted.iter().any(|store| *store == table || DB::table_of(&runner.home, store) == table) {
                names.push(table);
            }
        }
    }
    let mut checks = Vec::new();
    for name in &names {
        checks.push(check_named(runner, name, &adopted).await.map_err(|error| error.in_store(name))?);
    }
    Ok(checks)
}

async fn check_named<DB: Dialect>(runner: &Runner<DB>, name: &str, adopted: &[String]) -> Result<TableCheck> {
    let is_adopted = |name: &str| adopted.iter().any(|store| store == name);
    if is_adopted(name) {
        return check_adopted(runner, name).await;
    }
    let (table, verdict) = match install::find(runner, name).await {
        Ok(Some(table)) if is_adopted(&table.store) => return check_adopted(runner, &table.store).await,
        Ok(Some(table)) => (table.store.clone(), check_adoptable(runner, &table).await),
        Ok(None) => return Err(install::no_such_table()),
        Err(error) => (name.strip_prefix(&format!("{}.", runner.home)).unwrap_or(name).to_owned(), Err(error)),
    };
    let problem = problem_of(verdict)?;
    let state = if problem.is_some() { TableState::Refused } else { TableState::Adoptable };
    Ok(TableCheck { table, state, problem, logged: Vec::new(), old_values: false, max_logged_value: None })
}

/// Tells a finding from a failure to look.
fn problem_of(verdict: Result<()>) -> Result<Option<String>> {
    match verdict {
        Err(problem) if problem.kind() == Kind::Invalid => Ok(Some(problem.to_string())),
        other => other.map(|()| None),
    }
}

async fn check_adoptable<DB: Dialect>(runner: &Runner<DB>, table: &TableInfo<DB::Extra>) -> Result<()> {
    table.ensure_capturable()?;
    check_row_security(table.row_security, false)?;
    if runner.stores().await?.iter().any(|store| store.name == table.store) {
        return Err(install::name_is_taken());
    }
    runner.transaction(Work::Quick, async |look| refuse_to_stop_replication::<DB>(look).await).await
}

async fn check_adopted<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<TableCheck> {
    let logging = logging_of(runner, store).await?.unwrap_or_default();
    let look = async |look: &mut DB::Connection| {
        let found = examine::<DB>(look, &runner.home, store, &logging).await?;
        let logs_keys = match &found {
            Ok((table, Triggers::Outdated(_))) => DB::logs_keys(look, table, &logging).await?,
            _ => true,
        };
        Ok((found, logs_keys))
    };
    let (found, logs_keys) = runner.transaction(Work::Quick, look).await?;
    let logged = match &found {
        // Format 1 did not list them, and values that are written back are fetched as the table is now.
        Ok((table, _)) if logging.is_of_format_1() || DB::WRITE_BACK.is_some() => logging.applied_to(table).logged,
        _ => logging.logged.clone(),
    };
    let problem =
        problem_of(found.and_then(|(table, triggers)| check_capture(&table, &triggers, &logging, logs_keys)))?;
    Ok(TableCheck {
        table: store.to_owned(),
        state: if problem.is_some() { TableState::Damaged } else { TableState::Whole },
        problem,
        logged,
        old_values: logging.old_values,
        max_logged_value: logging.size_cap(),
    })
}

fn check_capture<Extra>(
    table: &TableInfo<Extra>,
    triggers: &Triggers,
    logging: &Logging,
    logs_keys: bool,
) -> Result<()> {
    check_triggers(triggers)?;
    if matches!(triggers, Triggers::Outdated(Repair::Firing)) {
        return Err(Error::invalid(
            "its triggers were enabled anew, and miss writes under `session_replication_role = replica`: run `flowstore adopt --repair`",
        ));
    }
    if !logging.sees_every_row {
        check_row_security(table.row_security, false)?;
    }
    let is_named = logging.wanted.is_some() || !matches!(triggers, Triggers::Current);
    match logging.logged.iter().find(|name| is_named && table.columns.iter().all(|column| column.name != **name)) {
        None if logs_keys => Ok(()),
        None => Err(Error::invalid(
            "a logged column has changed, so writes may be logged as resets, and `put_if` conflicts: run `flowstore adopt --repair`",
        )),
        Some(name) => Err(Error::invalid(format!(
            "the logged column {name:?} was renamed or dropped: once no value needs it, run `flowstore adopt --repair`"
        ))),
    }
}
