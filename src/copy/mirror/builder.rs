use std::any::Any;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use super::follower::{Limits, MirrorFollower, names_of};
use super::index::WorkingIndex;
use super::snapshot::Address;
use super::table::{AnyTable, WorkingTable};
use super::{Mirror, MirrorIndex, MirrorTable};
use crate::cache::{DEFAULT_MAX_STALENESS, validate_time};
use crate::capture::ChangeLog;
use crate::copy::copier::Copier;
use crate::engine::Dialect;
use crate::model::ParticipantId;
use crate::table::{attachment_of, table_of};
use crate::{Error, FlowStore, Key, Result};

/// Chooses a [`Mirror`]'s tables and indexes, from [`Database::mirror`](crate::Database::mirror).
#[must_use = "nothing is loaded until `open`"]
pub struct MirrorBuilder<DB: Dialect> {
    log: Arc<ChangeLog<DB>>,
    id: ParticipantId,
    tables: Vec<Box<dyn AnyTable>>,
    limits: Limits,
}

impl<DB: Dialect> MirrorBuilder<DB> {
    pub(crate) fn new(log: Arc<ChangeLog<DB>>) -> Self {
        let limits = Limits { max_rows: 1_000_000, max_staleness: DEFAULT_MAX_STALENESS };
        Self { log, id: ParticipantId::new(), tables: Vec::new(), limits }
    }

    /// How many rows its tables may have together. Past that it gives an error. The default is 1,000,000.
    pub fn max_rows(mut self, rows: u64) -> Self {
        self.limits.max_rows = rows;
        self
    }

    /// How far it may be behind the database before [`snapshot`](Mirror::snapshot) fails. The default is 5 seconds.
    pub fn max_staleness(mut self, bound: Duration) -> Self {
        self.limits.max_staleness = bound;
        self
    }

    /// Adds every row of a managed or an adopted store.
    pub fn table<K: Key + Ord, V: Send + Sync + 'static>(&mut self, store: &FlowStore<K, V>) -> MirrorTable<K, V> {
        let (held, log) = (store.clone(), self.log.clone());
        let format = attachment_of(store).map(|attachment| Arc::clone(&attachment.format));
        let ensure_fits = move || table_of(&held, &log)?.ensure_fits();
        self.tables.push(Box::new(WorkingTable::new(store.name(), format, ensure_fits)));
        MirrorTable::new(self.id, self.tables.len() - 1)
    }

    /// Orders a table by any function of its rows, for [`range`](super::MirrorSnapshot::range).
    ///
    /// # Panics
    /// If the table is another mirror's.
    #[track_caller]
    pub fn index<I, K, V>(
        &mut self,
        table: &MirrorTable<K, V>,
        value_of: impl Fn(&V) -> I + Send + Sync + 'static,
    ) -> MirrorIndex<I, K, V>
    where
        I: Ord + Clone + Send + Sync + 'static,
        K: Key + Ord,
        V: Send + Sync + 'static,
    {
        table.0.ensure_in(self.id);
        let working: &mut dyn Any = &mut *self.tables[table.0.table];
        let indexes =
            &mut working.downcast_mut::<WorkingTable<K, V>>().expect("a handle has the types of its table").indexes;
        indexes.push(Box::new(WorkingIndex::new(value_of)));
        MirrorIndex(MirrorTable(Address { map: indexes.len(), ..table.0 }, PhantomData), PhantomData)
    }

    /// Loads the tables, and starts to follow them.
    ///
    /// # Errors
    /// The database's; there are no tables, or more rows than `max_rows`; a row does not decode, or makes
    /// an index function panic; a store is another [`Database`](crate::Database)'s; the change log is off.
    pub async fn open(self) -> Result<Mirror> {
        let Self { log, id, tables, limits } = self;
        validate_time("max_staleness", Some(limits.max_staleness))?;
        log.runner.ensure_change_log()?;
        if tables.is_empty() {
            return Err(Error::invalid("a mirror needs a table"));
        }
        let copier = Copier::new(&log.inspector, names_of(&tables), None, limits.max_staleness / 2);
        let mirror = MirrorFollower::start(copier, id, tables, limits, log.hub.progress.ended.clone()).await?;
        log.hub.add_cache(mirror.monitored());
        Ok(mirror)
    }
}

impl<DB: Dialect> fmt::Debug for MirrorBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MirrorBuilder").field(&Vec::from_iter(self.tables.iter().map(|table| table.store()))).finish()
    }
}
