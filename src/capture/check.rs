//! Tells whether tables can be adopted or tracked, and whether those that are have whole capture.
//!
//! It reads only the catalog and what every format has, so it works before any set-up or upgrade.

use serde::Serialize;

use super::install;
use crate::engine::{
    Dialect, Logging, Query, Repair, Runner, StoreKind, TableInfo, Triggers, Work, refuse_to_stop_replication,
};
use crate::model::Kind;
use crate::schema::{check_row_security, check_triggers, examine, logging_of};
use crate::{Error, Result};

/// What [`Database::check`](crate::Database::check) found of one table.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct TableCheck {
    /// Its name, as its store has it.
    pub table: String,
    /// Whether it is adopted or tracked, and how well.
    pub state: TableState,
    /// Whether its keys and values are logged, for stores.
    pub adopted: bool,
    /// Whether it is tracked, or can be. A table that is refused for want of a primary key can.
    pub trackable: bool,
    /// For the command's `--all`.
    #[doc(hidden)]
    #[serde(skip)]
    pub in_home_schema: bool,
    /// Why it is refused or damaged, with the remedy.
    pub problem: Option<String>,
    /// The columns whose values reach the log.
    pub logged: Vec<String>,
    /// The columns by which a query's result can be dropped alone.
    pub tagged: Vec<String>,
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
    /// It is neither adopted nor tracked, and can be adopted.
    Adoptable,
    /// It cannot be adopted as it is.
    Refused,
    /// It is adopted or tracked, and its triggers miss no change.
    Whole,
    /// It is adopted or tracked, and needs repair.
    Damaged,
}

/// Checks the named tables, or with no names, all.
pub(crate) async fn check_tables<DB: Dialect>(runner: &Runner<DB>, names: &[&str]) -> Result<Vec<TableCheck>> {
    let captured: Vec<String> = runner
        .registered()
        .await?
        .into_iter()
        .filter(|(_, kind)| *kind != StoreKind::Managed)
        .map(|(name, _)| name)
        .collect();
    let mut names: Vec<String> = names.iter().map(|&name| name.to_owned()).collect();
    if names.is_empty() {
        // A captured table may be gone from the catalog.
        names.clone_from(&captured);
        for mut table in runner.run(Query::new(DB::TABLES)).await? {
            let table = table.text()?;
            if !captured.iter().any(|store| *store == table || DB::table_of(&runner.home, store) == table) {
                names.push(table);
            }
        }
    }
    let mut checks = Vec::new();
    for name in &names {
        checks.push(check_named(runner, name, &captured).await.map_err(|error| error.in_store(name))?);
    }
    Ok(checks)
}

async fn check_named<DB: Dialect>(runner: &Runner<DB>, name: &str, captured: &[String]) -> Result<TableCheck> {
    let is_captured = |name: &str| captured.iter().any(|store| store == name);
    if is_captured(name) {
        return check_captured(runner, name).await;
    }
    let (table, to_track, to_adopt) = match install::find(runner, name).await {
        Ok(Some(table)) if is_captured(&table.store) => return check_captured(runner, &table.store).await,
        Ok(Some(table)) => {
            let to_adopt = table.ensure_adoptable().and_then(|()| check_row_security(table.row_security, false));
            (table.store.clone(), check_trackable(runner, &table).await, to_adopt)
        }
        Ok(None) => return Err(install::no_such_table()),
        Err(error) => (name.strip_prefix(&format!("{}.", runner.home)).unwrap_or(name).to_owned(), Err(error), Ok(())),
    };
    let (trackable, problem) = (to_track.is_ok(), problem_of(to_track.and(to_adopt))?);
    Ok(TableCheck {
        in_home_schema: DB::table_of(&runner.home, &table) != table,
        table,
        state: if problem.is_some() { TableState::Refused } else { TableState::Adoptable },
        adopted: false,
        trackable,
        problem,
        logged: Vec::new(),
        tagged: Vec::new(),
        old_values: false,
        max_logged_value: None,
    })
}

/// Tells a finding from a failure to look.
fn problem_of(verdict: Result<()>) -> Result<Option<String>> {
    match verdict {
        Err(problem) if problem.kind() == Kind::Invalid => Ok(Some(problem.to_string())),
        other => other.map(|()| None),
    }
}

async fn check_trackable<DB: Dialect>(runner: &Runner<DB>, table: &TableInfo<DB::Extra>) -> Result<()> {
    table.ensure_trackable()?;
    if runner.stores().await?.iter().any(|store| store.name == table.store && !store.adopted) {
        return Err(install::name_is_taken());
    }
    runner.transaction(Work::Quick, async |look| refuse_to_stop_replication::<DB>(look).await).await
}

async fn check_captured<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<TableCheck> {
    let logging = logging_of(runner, store).await?.unwrap_or_default();
    let look = async |look: &mut DB::Connection| {
        let found = examine::<DB>(look, &runner.home, store, &logging).await?;
        let logs_keys = match &found {
            Ok((table, Triggers::Outdated(_))) => DB::logs_keys(look, table, &logging).await?,
            _ => true,
        };
        let wrong_grant = match DB::WRONG_GRANT.filter(|_| runner.is_set_up) {
            Some(sql) => {
                Query::new(sql).bind(store).optional::<DB>(look).await?.map(|mut row| row.text()).transpose()?
            }
            None => None,
        };
        Ok((found, logs_keys, wrong_grant))
    };
    let (found, logs_keys, wrong_grant) = runner.transaction(Work::Quick, look).await?;
    let logged = match &found {
        // Values that are written back are fetched as the table is now.
        Ok((table, _)) if logging.logged.is_empty() || DB::WRITE_BACK.is_some() => logging.applied_to(table).logged,
        _ => logging.logged.clone(),
    };
    let tagged = logging
        .generation
        .iter()
        .flat_map(|generation| generation.tagged())
        .map(|column| column.name.clone())
        .collect();
    let trackable = found.as_ref().is_ok_and(|(table, _)| table.obstacle.is_none());
    let wrong_grant =
        wrong_grant.map(|why| Error::invalid(format!("{why}: the log's owner can run `{}`", logging.repair_command())));
    let verdict = found.and_then(|(table, triggers)| check_capture(&table, &triggers, &logging, logs_keys));
    let problem = problem_of(verdict.and(wrong_grant.map_or(Ok(()), Err)))?;
    Ok(TableCheck {
        in_home_schema: DB::table_of(&runner.home, store) != store,
        table: store.to_owned(),
        state: if problem.is_some() { TableState::Damaged } else { TableState::Whole },
        adopted: logging.is_adopted,
        trackable,
        problem,
        logged,
        tagged,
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
    check_triggers(triggers, logging)?;
    if matches!(triggers, Triggers::Outdated(Repair::Firing)) {
        return Err(Error::invalid(format!(
            "its triggers were enabled anew, and miss writes under `session_replication_role = replica`: run `{}`",
            logging.repair_command()
        )));
    }
    if !logging.is_adopted {
        return Ok(());
    }
    if !logging.sees_every_row {
        check_row_security(table.row_security, false)?;
    }
    let is_named = logging.wanted.is_some() || !matches!(triggers, Triggers::Current);
    match logging.logged.iter().find(|name| is_named && table.columns.iter().all(|column| column.name != **name)) {
        None if logs_keys => Ok(()),
        None if logging.generation.as_ref().is_some_and(|generation| generation.columns.is_empty()) => {
            Err(Error::invalid(
                "an earlier release made its triggers, and it was restored or altered since, so `put_if` conflicts: run `flowstore adopt --repair`",
            ))
        }
        None => Err(Error::invalid(
            "a logged column has changed, so writes may be logged as resets, and `put_if` conflicts: run `flowstore adopt --repair`",
        )),
        Some(name) => Err(Error::invalid(format!(
            "the logged column {name:?} was renamed or dropped: once no value needs it, run `flowstore adopt --repair`"
        ))),
    }
}
