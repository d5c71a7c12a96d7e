//! Carries a store's writes to its listeners.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Serialize;

use super::change::CustomTable;
use super::listener::{DynChangeSetListener, ListenerKind, before};
use super::operation_log::OperationLog;
use super::{ChangeFilter, ChangeSet, Listener, RawChange, Recorded, ToJson};
use crate::model::ParticipantId;
use crate::tx::{Ending, Participant, Stage, Step};
use crate::{Result, TxContext};

/// One store's listeners, and how to show them its keys and values.
pub(crate) struct Listeners<K, V, C> {
    all: Vec<Listener<C>>,
    pub to_json: ToJson<K, V>,
    table: CustomTable,
}

impl<K, V, C: Send + 'static> Listeners<K, V, C> {
    pub fn new() -> Self
    where
        K: Serialize,
        V: Serialize,
    {
        Self { all: Vec::new(), to_json: ToJson::new(), table: None }
    }

    /// For a store whose name may be another store's too.
    pub fn of_custom_table(self) -> Self {
        Self { table: Some(ParticipantId::new()), ..self }
    }

    pub fn add(&mut self, listener: &Listener<C>) {
        if self.all.iter().all(|other| other.id != listener.id) {
            self.all.push(listener.clone());
        }
    }

    /// The listeners that hear only their own handle's writes. With `is_captured`, change sets come from triggers.
    pub fn of_one_handle(&self, is_captured: bool) -> HashSet<ParticipantId> {
        let hears_one = |listener: &&Listener<C>| !is_captured || matches!(listener.kind, ListenerKind::Operations(_));
        self.all.iter().filter(hears_one).map(|listener| listener.id).collect()
    }

    pub fn hears_operations(&self) -> bool {
        self.all.iter().any(|listener| matches!(listener.kind, ListenerKind::Operations(_)))
    }

    /// Asks operation listeners whether a write may go ahead. `change` runs only if there are any.
    pub fn before_write(&self, change: impl Fn() -> Result<RawChange>) -> Result<()> {
        for listener in &self.all {
            if let ListenerKind::Operations(operations) = &listener.kind {
                let change = change()?;
                let described = listener.filter.describe(change.old.as_ref(), &change);
                described.map_or(Ok(()), |change| before(&**operations, &change))?;
            }
        }
        Ok(())
    }

    pub fn after_writes(&self, tx: &mut TxContext<'_, C>, writes: &[Recorded]) {
        self.for_each_journal(tx, |journal| journal.record(self.table, writes));
        for Listener { id, kind, filter } in &self.all {
            if let ListenerKind::Operations(listener) = kind {
                let log = tx.enlist(*id, || OperationLog::new(Arc::clone(listener)));
                let changes = writes.iter().filter_map(|write| match write {
                    Recorded::Change(change) => filter.describe(change.old.as_ref(), change),
                    _ => None,
                });
                changes.for_each(|change| log.report_write(change));
            }
        }
    }

    /// Puts what the store's triggers captured in place of the writes made through the store.
    pub fn captured(&self, tx: &mut TxContext<'_, C>, store: &str, writes: &[Recorded]) {
        self.for_each_journal(tx, |journal| {
            let undelivered = journal.history.split_off(journal.delivered);
            journal.history.extend(
                undelivered.into_iter().filter(|(table, recorded)| (*table, recorded.store()) != (self.table, store)),
            );
            journal.record(self.table, writes);
        });
    }

    fn for_each_journal(&self, tx: &mut TxContext<'_, C>, visit: impl Fn(&mut Journal<C>)) {
        for Listener { id, kind, filter } in &self.all {
            if let ListenerKind::ChangeSets(listener) = kind {
                let (listener, filter) = (Arc::clone(listener), Arc::clone(filter));
                visit(tx.enlist(*id, || Journal { listener, filter, history: Vec::new(), delivered: 0 }));
            }
        }
    }
}

/// One change-set listener's record of one transaction.
struct Journal<C> {
    listener: Arc<dyn DynChangeSetListener<C>>,
    filter: Arc<ChangeFilter>,
    history: Vec<(CustomTable, Recorded)>,
    /// How much of the history `before_commit` has had.
    delivered: usize,
}

impl<C> Journal<C> {
    fn record(&mut self, table: CustomTable, writes: &[Recorded]) {
        self.history.extend(writes.iter().map(|write| (table, write.clone())));
    }
}

fn net(history: &[(CustomTable, Recorded)], filter: &ChangeFilter, metadata: &BTreeMap<String, String>) -> ChangeSet {
    ChangeSet::net_of_tables(history.iter().map(|(table, recorded)| (*table, recorded)), filter, metadata)
}

impl<C: Send + 'static> Participant<C> for Journal<C> {
    fn recorded(&self) -> usize {
        self.history.len()
    }

    fn roll_back_to(&mut self, recorded: usize) {
        self.history.truncate(recorded);
    }

    fn step(&mut self, stage: Stage) -> Option<Step<C>> {
        if stage != Stage::Listen || self.delivered == self.history.len() {
            return None;
        }
        let news = self.history[self.delivered..].to_vec();
        self.delivered = self.history.len();
        let (listener, filter) = (Arc::clone(&self.listener), Arc::clone(&self.filter));
        Some(Box::new(move |tx| {
            Box::pin(async move {
                let changes = net(&news, &filter, tx.metadata());
                if changes.is_empty() { Ok(()) } else { listener.before_commit(tx, &changes).await }
            })
        }))
    }

    fn report(&mut self, ending: Ending, metadata: &BTreeMap<String, String>) {
        let changes = net(&self.history, &self.filter, metadata);
        match ending {
            _ if changes.is_empty() => {}
            Ending::Committed => self.listener.after_commit(&changes),
            Ending::RolledBack => self.listener.after_rollback(&changes),
            Ending::Unknown => {}
        }
    }
}
