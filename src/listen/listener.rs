use std::sync::Arc;

use derive_where::derive_where;
use futures::future::BoxFuture;

use super::{Change, ChangeFilter, ChangeKind, ChangeSet};
use crate::model::ParticipantId;
use crate::{Result, TxContext};

/// Hears each transaction's net changes. `C` is the driver's connection.
pub trait ChangeSetListener<C: Send + 'static>: Send + Sync + 'static {
    /// Runs in the transaction, and may write to it. An error rolls everything back and is what
    /// `commit` returns.
    ///
    /// Writes to a listened store bring another call with just those changes. If listeners are
    /// still writing after eight rounds, the commit fails.
    fn before_commit(
        &self,
        _tx: &mut TxContext<'_, C>,
        _changes: &ChangeSet,
    ) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs once caches have the commit, before `commit` returns. A panic is caught.
    fn after_commit(&self, _changes: &ChangeSet) {}

    /// Runs with what the transaction would have changed. A panic is caught. When the outcome is
    /// unknown, neither this nor `after_commit` runs.
    fn after_rollback(&self, _changes: &ChangeSet) {}
}

/// Hears each write made through a store as it happens, inside a transaction that may yet roll
/// back. An error from a `before` call refuses that write, or its whole batch.
pub trait OperationListener: Send + Sync + 'static {
    /// A key with no value is about to be written.
    fn before_create(&self, _change: &Change) -> Result<()> {
        Ok(())
    }

    /// A value is about to be replaced.
    fn before_update(&self, _change: &Change) -> Result<()> {
        Ok(())
    }

    /// A value is about to be removed.
    fn before_delete(&self, _change: &Change) -> Result<()> {
        Ok(())
    }

    /// A key with no value was written.
    fn after_create(&self, _change: &Change) {}

    /// A value was replaced.
    fn after_update(&self, _change: &Change) {}

    /// A value was removed.
    fn after_delete(&self, _change: &Change) {}

    /// A write that an `after` call reported was undone, with its savepoint or its transaction.
    /// `change` is the one that call got, and the latest write comes first.
    ///
    /// A panic is caught. When a commit's outcome is unknown, this does not run.
    fn rolled_back(&self, _change: &Change) {}
}

/// A listener and its filter, ready for [`listen`](crate::StoreBuilder::listen).
#[derive_where(Clone, Debug)]
pub struct Listener<C> {
    pub(super) id: ParticipantId,
    #[derive_where(skip(Debug))]
    pub(super) kind: ListenerKind<C>,
    pub(crate) filter: Arc<ChangeFilter>,
}

#[derive_where(Clone)]
pub(super) enum ListenerKind<C> {
    ChangeSets(Arc<dyn DynChangeSetListener<C>>),
    Operations(Arc<dyn OperationListener>),
}

impl<C: Send + 'static> Listener<C> {
    /// Listens to whole transactions.
    pub fn change_sets(listener: impl ChangeSetListener<C>) -> Self {
        Self { id: ParticipantId::new(), kind: ListenerKind::ChangeSets(Arc::new(listener)), filter: Arc::default() }
    }

    /// Listens to single writes.
    pub fn operations(listener: impl OperationListener) -> Self {
        Self { id: ParticipantId::new(), kind: ListenerKind::Operations(Arc::new(listener)), filter: Arc::default() }
    }

    /// Narrows or masks what the listener sees.
    #[must_use]
    pub fn filter(self, filter: ChangeFilter) -> Self {
        Self { id: ParticipantId::new(), kind: self.kind, filter: Arc::new(filter) }
    }

    /// Makes the calls that come after a commit or a write.
    pub(crate) fn hear(&self, changes: &ChangeSet) {
        match &self.kind {
            _ if changes.is_empty() => {}
            ListenerKind::ChangeSets(listener) => listener.after_commit(changes),
            ListenerKind::Operations(listener) => {
                changes.changes().iter().for_each(|change| after(&**listener, change))
            }
        }
    }
}

pub(super) fn before(listener: &dyn OperationListener, change: &Change) -> Result<()> {
    match change.kind {
        ChangeKind::Created => listener.before_create(change),
        ChangeKind::Updated => listener.before_update(change),
        ChangeKind::Deleted => listener.before_delete(change),
    }
}

pub(super) fn after(listener: &dyn OperationListener, change: &Change) {
    match change.kind {
        ChangeKind::Created => listener.after_create(change),
        ChangeKind::Updated => listener.after_update(change),
        ChangeKind::Deleted => listener.after_delete(change),
    }
}

/// [`ChangeSetListener`] behind a pointer.
pub(super) trait DynChangeSetListener<C>: Send + Sync {
    fn before_commit<'a>(&'a self, tx: &'a mut TxContext<'_, C>, changes: &'a ChangeSet) -> BoxFuture<'a, Result<()>>;
    fn after_commit(&self, changes: &ChangeSet);
    fn after_rollback(&self, changes: &ChangeSet);
}

impl<C: Send + 'static, L: ChangeSetListener<C>> DynChangeSetListener<C> for L {
    fn before_commit<'a>(&'a self, tx: &'a mut TxContext<'_, C>, changes: &'a ChangeSet) -> BoxFuture<'a, Result<()>> {
        Box::pin(ChangeSetListener::before_commit(self, tx, changes))
    }

    fn after_commit(&self, changes: &ChangeSet) {
        ChangeSetListener::after_commit(self, changes);
    }

    fn after_rollback(&self, changes: &ChangeSet) {
        ChangeSetListener::after_rollback(self, changes);
    }
}
