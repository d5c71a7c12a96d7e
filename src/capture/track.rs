//! Tracking a table: logging what queries need of its changes, and none of its values.

use super::install::{self, Wish};
use crate::Result;
use crate::engine::{Dialect, Logging, Runner, StoreKind, TableInfo, Work};
use crate::schema::Inspector;

pub(crate) struct Tracking {
    pub repairs: bool,
}

pub(super) fn tracked_only(now: Option<&Logging>) -> Logging {
    Logging { is_tracked: true, generation: now.and_then(|now| now.generation.clone()), ..Logging::default() }
}

impl Wish for Tracking {
    fn logging<Extra>(&self, table: &TableInfo<Extra>, now: Option<&Logging>) -> Result<Logging> {
        table.ensure_trackable()?;
        Ok(match now.filter(|now| now.is_adopted) {
            Some(adopted) => Logging { is_tracked: true, ..adopted.clone() },
            None => tracked_only(now),
        })
    }

    fn insists(&self) -> bool {
        self.repairs
    }

    fn chooses_columns(&self) -> bool {
        false
    }
}

/// Fails unless each can be tracked, or is captured already. Also tells which of those it is.
async fn describe_all<DB: Dialect>(runner: &Runner<DB>, names: &[String]) -> Result<Vec<(TableInfo<DB::Extra>, bool)>> {
    let (registered, mut tables) = (runner.registered().await?, Vec::new());
    for name in names {
        let table = install::describe(runner, name).await.map_err(|error| error.in_store(name))?;
        let kind = registered.iter().find(|(store, _)| *store == table.store).map(|(_, kind)| *kind);
        match kind {
            Some(StoreKind::Managed) => return Err(install::name_is_taken().in_store(name)),
            Some(StoreKind::Adopted | StoreKind::Tracked) => {}
            None => table.ensure_trackable().map_err(|error| error.in_store(name))?,
        }
        tables.push((table, kind.is_some()));
    }
    Ok(tables)
}

pub(crate) async fn track_sql<DB: Dialect>(runner: &Runner<DB>, names: &[String]) -> Result<String> {
    let tables: Vec<_> = describe_all(runner, names).await?.into_iter().map(|(table, _)| table).collect();
    install::script(runner, &tables, &Tracking { repairs: true }).await
}

pub(crate) async fn track<DB: Dialect>(inspector: &Inspector<DB>, names: &[String], how: Tracking) -> Result<()> {
    let runner = &inspector.runner;
    runner.ensure_change_log()?;
    for (table, was_captured) in describe_all(runner, names).await? {
        match install::install(runner, &table, &how).await {
            // A service must start while capture is damaged. Its queries then go to the database, and say why.
            Err(error) if was_captured && !how.repairs => {
                tracing::warn!(store = table.store, kind = ?error.kind(), "could not bring a table's triggers up to date");
            }
            installed => installed.map_err(|error| error.in_store(&table.store))?,
        }
        // So that this process's next query finds it.
        let look = async |tx: &mut DB::Connection| inspector.look_anew(tx, &table.store).await;
        runner.transaction(Work::Quick, look).await?;
    }
    Ok(())
}
