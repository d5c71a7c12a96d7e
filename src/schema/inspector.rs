//! Looks at a database's captured tables for all that is open on it, and remembers what it saw.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::announced::Announced;
use super::definitions::WatchedDefinitions;
use super::inspect::{Found, keyed, not_adopted};
use super::repairs::Repairs;
use super::{Inspection, TableStamp};
use crate::cache::Dependency;
use crate::engine::{Dialect, Runner};
use crate::hub::{Hub, TableNews};
use crate::model::Kind;
use crate::{Error, Result};

/// A database's captured tables, as this process last saw them.
pub(crate) struct Inspector<DB: Dialect> {
    pub runner: Arc<Runner<DB>>,
    pub hub: Arc<Hub>,
    pub repairs: Repairs,
    pub definitions: WatchedDefinitions,
    latest: Mutex<HashMap<String, Arc<Inspection<DB>>>>,
    /// What stores, indexes and derived values were last told.
    announced: Mutex<Announced<Arc<Inspection<DB>>>>,
    /// How many dependents had been opened when the catalog was last read.
    read_for: AtomicU64,
}

impl<DB: Dialect> Inspector<DB> {
    pub fn new(runner: Arc<Runner<DB>>, hub: Arc<Hub>) -> Arc<Self> {
        Arc::new(Self {
            runner,
            hub,
            repairs: Repairs::default(),
            latest: Mutex::default(),
            announced: Mutex::default(),
            definitions: WatchedDefinitions::default(),
            read_for: AtomicU64::new(0),
        })
    }

    /// False if a derived value may have been opened since it was read, before which nobody kept it up to date.
    pub fn knows_catalog(&self) -> bool {
        self.read_for.load(Ordering::Relaxed) == self.hub.dependents.opened()
    }

    pub async fn read_catalog(&self, connection: &mut DB::Connection) -> Result<()> {
        let opened = self.hub.dependents.opened();
        self.definitions.check::<DB>(connection, &self.hub.dependents.graph).await?;
        self.read_for.store(opened, Ordering::Relaxed);
        Ok(())
    }

    /// Inspects those of the tables that are captured, reading the catalog only where their state has changed.
    pub(crate) async fn inspect(
        &self,
        connection: &mut DB::Connection,
        stores: &[String],
    ) -> Result<Vec<Arc<Inspection<DB>>>> {
        let (home, mut found) = (&self.runner.home, Vec::new());
        for state in TableStamp::of::<DB>(connection, home, stores).await? {
            let known = self.latest.lock().get(&state.store).filter(|known| known.state == state).cloned();
            found.push(match known {
                Some(known) => known,
                None => Arc::new(Inspection::complete(connection, home, state).await?),
            });
        }
        Ok(found)
    }

    /// Like [`inspect`](Self::inspect), and tells the hub.
    pub async fn look(&self, connection: &mut DB::Connection, stores: &[String]) -> Result<Vec<Arc<Inspection<DB>>>> {
        let (began, found) = (Instant::now(), self.inspect(connection, stores).await?);
        self.announce(connection, stores, began, &found).await.map(|()| found)
    }

    /// A look at one store that takes nothing from memory. Some DDL, such as a new rule, changes no fingerprint.
    pub async fn look_anew(&self, connection: &mut DB::Connection, store: &str) -> Result<Option<Arc<Inspection<DB>>>> {
        let (began, found) =
            (Instant::now(), Inspection::of(connection, &self.runner.home, store).await?.map(Arc::new));
        self.announce(connection, &[store.to_owned()], began, found.as_slice()).await.map(|()| found)
    }

    /// Tells the hub what a look found of these stores, or with no names, of all. One that it did not find is not adopted.
    async fn announce(
        &self,
        connection: &mut DB::Connection,
        stores: &[String],
        looked_at: Instant,
        found: &[Arc<Inspection<DB>>],
    ) -> Result<()> {
        let (hub, home) = (&self.hub, &self.runner.home);
        let mut others = BTreeSet::from_iter(hub.of_tables().iter().map(|receiver| receiver.store().to_owned()));
        others.extend(self.announced.lock().stores().cloned());
        others.retain(|store| stores.is_empty() || stores.contains(store));
        for now in found {
            let store = &now.state.store;
            others.remove(store);
            self.remember(now);
            let before = self.announced.lock().note(store, Some(Arc::clone(now)), looked_at);
            if before.as_ref().is_some_and(|before| before.state.logging.generation != now.state.logging.generation) {
                hub.dependents.graph.hit(&[Dependency::generation(store)]);
            }
            let has_changed = before.is_none_or(|before| !before.state.reads_like(&now.state));
            hub.table_seen(&TableNews { store, looked_at, description: &Found::of(now), has_changed });
        }
        for store in &others {
            // It has no fingerprint, so each look describes it.
            let table = match DB::describe(connection, home, &DB::table_of(home, store)).await {
                Err(error) if error.kind() != Kind::Invalid => return Err(error),
                table => table.and_then(|table| table.map(Arc::new).ok_or_else(not_adopted)).and_then(keyed),
            };
            let has_changed = self.announced.lock().note(store, None, looked_at).is_some();
            hub.table_seen(&TableNews { store, looked_at, description: &Found::<DB>::NotAdopted(table), has_changed });
        }
        Ok(())
    }

    /// Not for what a caller's transaction sees, whose DDL may yet be rolled back.
    pub(crate) fn remember(&self, found: &Arc<Inspection<DB>>) {
        self.latest.lock().insert(found.state.store.clone(), Arc::clone(found));
    }

    /// The first of these tables that is captured, for a run that has read it. The inner error tells why the log may lack
    /// its changes.
    pub(crate) async fn captured_one_of(
        &self,
        connection: &mut DB::Connection,
        stores: &[String],
    ) -> Result<Result<Arc<Inspection<DB>>>> {
        // If that is out of date, the next announcement outdates the run's result.
        let mut found = stores.iter().find_map(|store| self.announced.lock().get(store));
        for store in stores {
            if found.is_none() {
                found = Inspection::<DB>::of(connection, &self.runner.home, store).await?.map(Arc::new);
            }
        }
        let Some(found) = found else {
            let table = stores.last().map_or("", String::as_str);
            return Ok(Err(Error::invalid(format!(
                "it reads the table {table}, which is not adopted or tracked, so its changes cannot be followed: \
             run `flowstore track {table}`, or call `Database::track`"
            ))));
        };
        let is_captured = found.ensure_captured();
        Ok(is_captured
            .map_err(|error| error.context(format_args!("it reads the table {}", found.state.store)))
            .map(|()| found))
    }
}
