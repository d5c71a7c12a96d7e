//! What the catalog says of an adopted or tracked table now.
//!
//! A table's fingerprint changes with any DDL that can change its rows or let a write go unlogged.
//! The database keeps a stamp: the last fingerprint for which the log is known to be whole. Where
//! the two differ, someone has yet to log a reset. `mend.rs` does that.

use std::sync::Arc;

use tokio::time::Instant;

use super::life::Life;
use crate::engine::{Dialect, Home, Logging, Query, Repair, Row, Runner, TableInfo, Triggers};
use crate::model::Kind;
use crate::{Error, Result};

/// All that one quick statement tells. The rest of an inspection stays the same while this does.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct TableStamp {
    pub store: String,
    pub fingerprint: String,
    stamp: String,
    pub logging: Logging,
    access: i64,
    /// A new index changes no row, but its columns get tags.
    indexes: String,
    /// False if DDL has run since the schema was noted. Left so, harmless DDL would add up to a reset.
    is_noted: bool,
}

impl TableStamp {
    /// Of those tables that are captured. With no names, of all.
    pub async fn of<DB: Dialect>(connection: &mut DB::Connection, home: &Home, stores: &[String]) -> Result<Vec<Self>> {
        let sql = format!(
            "SELECT st.name, {}, coalesce(st.stamp, ''), st.kind, st.old_values, st.settings, {}, {}, {} \
             FROM {home}.flowstore_stores AS st WHERE st.kind IN ('adopted', 'tracked')",
            DB::fingerprint_sql(home, "st.name"),
            DB::access_sql(home, "st.name"),
            DB::indexes_sql(home, "st.name"),
            DB::is_noted_sql(),
        );
        let query = match stores {
            [] => Query::new(sql),
            _ => Query::new(format!("{sql} AND st.name {}", DB::IS_LISTED)).bind(stores.to_vec()),
        };
        let read = |mut row: Row| {
            let (store, fingerprint, stamp) = (row.text()?, row.text()?, row.text()?);
            Ok(Self {
                store,
                fingerprint,
                stamp,
                logging: Logging::read(&mut row)?,
                access: row.int()?,
                indexes: row.text()?,
                is_noted: row.flag()?,
            })
        };
        query.all::<DB>(connection).await?.into_iter().map(read).collect()
    }

    pub fn reads_like(&self, other: &Self) -> bool {
        (&self.fingerprint, self.access) == (&other.fingerprint, other.access)
    }

    /// False if DDL has run that no reset stands for yet.
    pub fn is_stamped(&self) -> bool {
        self.stamp == self.fingerprint
    }
}

/// `None` if the table is neither adopted nor tracked. It takes a database of any format, or of none.
pub(crate) async fn logging_of<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<Option<Logging>> {
    if runner.format().await?.is_none() {
        return Ok(None);
    }
    let sql = match runner.is_of_older_format().await? {
        false => {
            "SELECT kind, old_values, settings FROM flowstore_stores WHERE name = $1 AND kind IN ('adopted', 'tracked')"
        }
        true => {
            "SELECT 'adopted', old_values, (SELECT definition FROM flowstore_schemas WHERE store = $1 AND position = -1) \
             FROM flowstore_stores WHERE name = $1 AND adopted = 1"
        }
    };
    runner.run(Query::new(sql).bind(store)).await?.first_mut().map(Logging::read).transpose()
}

/// A table and how its triggers are. Or else why it cannot be read: an adopted one needs its key.
pub(crate) type Capturable<Extra> = Result<(Arc<TableInfo<Extra>>, Triggers)>;

pub(crate) struct Inspection<DB: Dialect> {
    pub(crate) state: TableStamp,
    pub(crate) table: Capturable<DB::Extra>,
    /// When the catalog was read for it.
    pub(super) read_at: Instant,
}

/// The outer error is the database's.
pub(crate) async fn examine<DB: Dialect>(
    connection: &mut DB::Connection,
    home: &Home,
    store: &str,
    logging: &Logging,
) -> Result<Capturable<DB::Extra>> {
    let gone =
        "the table is gone: it was dropped, renamed or moved. Give it its name back, or adopt it under the new one";
    Ok(match DB::describe(connection, home, &DB::table_of(home, store)).await {
        Ok(Some(table)) if table.store == store => {
            if let Err(refusal) = table.ensure_keyed()
                && logging.is_adopted
            {
                return Ok(Err(refusal));
            }
            let triggers = match table.obstacle_to(logging).cloned() {
                Some(why) => Triggers::Obstructed(why),
                None => DB::examine(connection, &table, logging).await?,
            };
            Ok((Arc::new(table), triggers))
        }
        Ok(_) => Err(Error::invalid(gone)),
        Err(refusal) if refusal.kind() == Kind::Invalid => Err(refusal),
        Err(error) => return Err(error),
    })
}

impl<DB: Dialect> Inspection<DB> {
    /// The state was read first, so DDL that comes between the two shows in the next one.
    pub(super) async fn complete(connection: &mut DB::Connection, home: &Home, state: TableStamp) -> Result<Self> {
        let read_at = Instant::now();
        Ok(Self { table: examine::<DB>(connection, home, &state.store, &state.logging).await?, state, read_at })
    }

    /// `None` if the table is not captured.
    pub(crate) async fn of(connection: &mut DB::Connection, home: &Home, store: &str) -> Result<Option<Self>> {
        let Some(state) = TableStamp::of::<DB>(connection, home, &[store.to_owned()]).await?.pop() else {
            return Ok(None);
        };
        Self::complete(connection, home, state).await.map(Some)
    }

    /// Fails if changes to the table may be missing from the log.
    pub(crate) fn ensure_captured(&self) -> Result<()> {
        self.table
            .as_ref()
            .map_err(Error::clone)
            .and_then(|(_, triggers)| check_triggers(triggers, &self.state.logging))
    }

    /// After `ENABLE TRIGGER USER`, they miss the writes of a session in the replica role.
    pub(super) fn were_enabled_anew(&self) -> bool {
        matches!(self.table, Ok((_, Triggers::Outdated(Repair::Firing))))
    }

    pub(crate) fn life(&self) -> Life {
        match &self.table {
            Ok((_, Triggers::Damaged(..))) => Life::Damaged,
            _ if self.were_enabled_anew() || !self.state.is_stamped() || !self.state.is_noted => Life::Outdated,
            // Not for any other difference, which processes of two releases would mend in turn.
            Ok((table, Triggers::Outdated(_))) if table.may_repair && !self.state.logging.has_tags_of(table) => {
                Life::Outdated
            }
            _ if self.ensure_captured().is_err() => Life::NotCaptured,
            _ => Life::Whole,
        }
    }
}

/// What is known of a store's table.
pub(crate) enum Found<DB: Dialect> {
    Adopted(Arc<Inspection<DB>>),
    /// With the table, or why it cannot be read.
    NotAdopted(Result<Arc<TableInfo<DB::Extra>>>),
}

impl<DB: Dialect> Found<DB> {
    /// To a store, a table that is only tracked is not adopted.
    pub(super) fn of(found: &Arc<Inspection<DB>>) -> Self {
        match found.state.logging.is_adopted {
            true => Self::Adopted(Arc::clone(found)),
            false => Self::NotAdopted(found.table.clone().and_then(|(table, _)| keyed(table))),
        }
    }
}

pub(super) fn keyed<Extra>(table: Arc<TableInfo<Extra>>) -> Result<Arc<TableInfo<Extra>>> {
    table.ensure_keyed().map(|()| table)
}

pub(super) fn not_adopted() -> Error {
    Error::invalid("the table is not adopted, or no longer: run `flowstore adopt`")
}

pub(crate) fn check_triggers(triggers: &Triggers, logging: &Logging) -> Result<()> {
    let repair = logging.repair_command();
    match triggers {
        Triggers::Current | Triggers::Outdated(_) => Ok(()),
        Triggers::Damaged(why, _) => {
            Err(Error::invalid(format!("{why}, so changes may be lost: the table's owner can run `{repair}`")))
        }
        Triggers::Obstructed(why) => Err(Error::invalid(format!("its changes cannot be captured: {why}"))),
        Triggers::Disabled(why) => {
            Err(Error::invalid(format!("{why}, so changes may be lost: enable it, or run `{repair}`")))
        }
    }
}
