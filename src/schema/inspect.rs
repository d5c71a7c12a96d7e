//! What the catalog says of an adopted table now.
//!
//! A table's fingerprint changes with any DDL that can change its rows or let a write go unlogged.
//! The database keeps a stamp: the last fingerprint for which the log is known to be whole. Where
//! the two differ, someone has yet to log a reset. `mend` does that.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::database::Shared;
use crate::engine::{Catalog, Dialect, Home, Logging, Query, Repair, Row, TableInfo, Triggers};
use crate::hub::{Hub, TableNews};
use crate::model::Kind;
use crate::{Error, Result};

/// All that one quick statement tells. The rest of an inspection stays the same while this does.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct State {
    pub store: String,
    pub fingerprint: String,
    /// `None` for a table of format 1.
    pub stamp: Option<String>,
    pub logging: Logging,
    access: i64,
    /// False if DDL has run since the schema was noted. Left so, harmless DDL would add up to a reset.
    is_noted: bool,
}

impl State {
    /// Of those stores that are adopted. With no names, of all.
    pub async fn of<DB: Dialect>(connection: &mut DB::Connection, home: &Home, stores: &[String]) -> Result<Vec<Self>> {
        let sql = format!(
            "SELECT st.name, {}, se.id, st.old_values, se.definition, {}, {} FROM {}",
            DB::fingerprint_sql(home, "st.name"),
            DB::access_sql(home, "st.name"),
            DB::is_noted_sql(),
            adopted_stores(home),
        );
        let query = match stores {
            [] => Query::new(sql),
            _ => Query::new(format!("{sql} AND st.name {}", DB::IS_LISTED)).bind(stores.to_vec()),
        };
        let read = |mut row: Row| {
            let (store, fingerprint, stamp) = (row.text()?, row.text()?, row.optional_text()?);
            Ok(Self {
                store,
                fingerprint,
                stamp,
                logging: Logging::read(&mut row)?,
                access: row.int()?,
                is_noted: row.flag()?,
            })
        };
        query.all::<DB>(connection).await?.into_iter().map(read).collect()
    }

    pub fn reads_like(&self, other: &Self) -> bool {
        (&self.fingerprint, self.access) == (&other.fingerprint, other.access)
    }

    pub fn is_stamped(&self) -> bool {
        self.stamp.as_ref() == Some(&self.fingerprint)
    }

    /// DDL has run that no reset stands for yet.
    pub fn needs_reset(&self) -> bool {
        self.stamp.is_some() && !self.is_stamped()
    }
}

/// For a FROM: the adopted stores as `st`, each with its stamp and settings as `se`.
pub(crate) fn adopted_stores(home: &Home) -> String {
    format!(
        "{home}.flowstore_stores AS st LEFT JOIN {home}.flowstore_schemas AS se \
         ON se.store = st.name AND se.position = -1 WHERE st.adopted = 1"
    )
}

/// `None` if the store is not adopted.
pub(crate) async fn logging_of<DB: Dialect>(shared: &Shared<DB>, store: &str) -> Result<Option<Logging>> {
    if shared.format().await?.is_none() {
        return Ok(None);
    }
    let sql = format!("SELECT st.old_values, se.definition FROM {} AND st.name = $1", adopted_stores(&shared.home));
    shared.run(Query::new(sql).bind(store)).await?.first_mut().map(Logging::read).transpose()
}

/// A table that can be read by its key, and how its triggers are. Or else why it cannot.
pub(crate) type Capturable<Extra> = Result<(Arc<TableInfo<Extra>>, Triggers)>;

pub(crate) struct Inspection<DB: Dialect> {
    pub(crate) state: State,
    pub(crate) table: Capturable<DB::Extra>,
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
            let triggers = match table.obstacle.clone() {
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
    async fn complete(connection: &mut DB::Connection, home: &Home, state: State) -> Result<Self> {
        Ok(Self { table: examine::<DB>(connection, home, &state.store, &state.logging).await?, state })
    }

    /// `None` if the store is not adopted.
    pub(crate) async fn of(connection: &mut DB::Connection, home: &Home, store: &str) -> Result<Option<Self>> {
        let Some(state) = State::of::<DB>(connection, home, &[store.to_owned()]).await?.pop() else { return Ok(None) };
        Self::complete(connection, home, state).await.map(Some)
    }

    /// Fails if changes to the table may be missing from the log.
    pub(crate) fn ensure_captured(&self) -> Result<()> {
        self.table.as_ref().map_err(Error::clone).and_then(|(_, triggers)| check_triggers(triggers))
    }

    pub(crate) fn is_damaged(&self) -> bool {
        matches!(self.table, Ok((_, Triggers::Damaged(..))))
    }

    /// After `ENABLE TRIGGER USER`, two triggers log each change, and the log then shows only its key.
    pub(super) fn logs_twice(&self) -> bool {
        matches!(self.table, Ok((_, Triggers::Outdated(Repair::Firing))))
    }

    pub(crate) fn needs_mending(&self) -> bool {
        self.logs_twice() || !self.state.is_stamped() || !self.state.is_noted || self.is_damaged()
    }
}

/// What is known of a store's table.
pub(crate) enum Found<DB: Dialect> {
    Adopted(Arc<Inspection<DB>>),
    /// With the table, or why it cannot be read.
    NotAdopted(Result<Arc<TableInfo<DB::Extra>>>),
}

pub(super) fn not_adopted() -> Error {
    Error::invalid("the table is not adopted, or no longer: run `flowstore adopt`")
}

pub(crate) fn check_triggers(triggers: &Triggers) -> Result<()> {
    match triggers {
        Triggers::Current | Triggers::Outdated(_) => Ok(()),
        Triggers::Damaged(why, _) => Err(Error::invalid(format!(
            "{why}, so changes may be lost: the table's owner can run `flowstore adopt --repair`"
        ))),
        Triggers::Obstructed(why) => Err(Error::invalid(format!("its changes cannot be captured: {why}"))),
        Triggers::Disabled(why) => {
            Err(Error::invalid(format!("{why}, so changes may be lost: enable it, or run `flowstore adopt --repair`")))
        }
    }
}

/// A database's adopted tables, as this process last saw them.
pub(crate) struct Tables<DB: Dialect> {
    latest: Mutex<HashMap<String, Arc<Inspection<DB>>>>,
    /// What stores, indexes and derived values were last told.
    announced: Mutex<HashMap<String, Arc<Inspection<DB>>>>,
    /// With how many dependents had been opened when it was read.
    catalog: Mutex<Option<(Catalog, u64)>>,
}

impl<DB: Dialect> Tables<DB> {
    pub fn new() -> Self {
        Self { latest: Mutex::default(), announced: Mutex::default(), catalog: Mutex::default() }
    }

    pub fn catalog(&self) -> Catalog {
        self.catalog.lock().clone().unwrap_or_default().0
    }

    /// False if a derived value may have been opened since it was read, before which nobody kept it up to date.
    pub fn knows_catalog(&self, hub: &Hub) -> bool {
        self.catalog.lock().as_ref().is_some_and(|(_, opened)| *opened == hub.dependents.opened())
    }

    pub async fn read_catalog(&self, connection: &mut DB::Connection, hub: &Hub) -> Result<()> {
        let (opened, catalog) = (hub.dependents.opened(), Catalog::read::<DB>(connection).await?);
        if self.catalog.lock().replace((catalog.clone(), opened)).is_none_or(|(before, _)| before != catalog) {
            hub.dependents.reset_catalog();
        }
        Ok(())
    }

    /// Inspects those of the stores that are adopted, reading the catalog only where their state has changed.
    pub(crate) async fn inspect(
        &self,
        connection: &mut DB::Connection,
        home: &Home,
        stores: &[String],
    ) -> Result<Vec<Arc<Inspection<DB>>>> {
        let mut found = Vec::new();
        for state in State::of::<DB>(connection, home, stores).await? {
            let known = self.latest.lock().get(&state.store).filter(|known| known.state == state).cloned();
            found.push(match known {
                Some(known) => known,
                None => Arc::new(Inspection::complete(connection, home, state).await?),
            });
        }
        Ok(found)
    }

    /// Tells the hub what a look found of these stores, or with no names, of all. One that it did not find is not adopted.
    pub(crate) async fn announce(
        &self,
        connection: &mut DB::Connection,
        (hub, home): (&Hub, &Home),
        stores: &[String],
        (looked_at, found): (Instant, &[Arc<Inspection<DB>>]),
    ) -> Result<()> {
        let mut others = BTreeSet::from_iter(hub.of_tables().iter().map(|receiver| receiver.store().to_owned()));
        others.extend(self.announced.lock().keys().cloned());
        others.retain(|store| stores.is_empty() || stores.contains(store));
        for now in found {
            let store = &now.state.store;
            others.remove(store);
            self.remember(now);
            let before = self.announced.lock().insert(store.clone(), Arc::clone(now));
            let has_changed = before.is_none_or(|before| !before.state.reads_like(&now.state));
            hub.table_seen(&TableNews { store, looked_at, description: &Found::Adopted(Arc::clone(now)), has_changed });
        }
        for store in &others {
            // It has no fingerprint, so each look describes it.
            let table = match DB::describe(connection, home, &DB::table_of(home, store)).await {
                Err(error) if error.kind() != Kind::Invalid => return Err(error),
                table => table.and_then(|table| table.map(Arc::new).ok_or_else(not_adopted)),
            };
            let has_changed = self.announced.lock().remove(store).is_some();
            hub.table_seen(&TableNews { store, looked_at, description: &Found::<DB>::NotAdopted(table), has_changed });
        }
        Ok(())
    }

    /// Not for what a caller's transaction sees, whose DDL may yet be rolled back.
    pub(crate) fn remember(&self, found: &Arc<Inspection<DB>>) {
        self.latest.lock().insert(found.state.store.clone(), Arc::clone(found));
    }
}

/// The first of these stores that is adopted, for a run that has read it. The inner error tells why the log may lack
/// its changes.
pub(crate) async fn captured_one_of<DB: Dialect>(
    shared: &Shared<DB>,
    connection: &mut DB::Connection,
    stores: &[String],
) -> Result<Result<String>> {
    // If that is out of date, the next announcement outdates the run's result.
    let mut found = stores.iter().find_map(|store| shared.tables.announced.lock().get(store).cloned());
    for store in stores {
        if found.is_none() {
            found = Inspection::<DB>::of(connection, &shared.home, store).await?.map(Arc::new);
        }
    }
    let Some(found) = found else {
        let table = stores.last().map_or("", String::as_str);
        return Ok(Err(Error::invalid(format!(
            "it reads the table {table}, which is not adopted, so its changes cannot be followed: \
             run `flowstore adopt {table}`, or call `Database::adopt`"
        ))));
    };
    let store = found.state.store.clone();
    Ok(found
        .ensure_captured()
        .map_err(|error| error.context(format_args!("it reads the table {store}")))
        .map(|()| store))
}
