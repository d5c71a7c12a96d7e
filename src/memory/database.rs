use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;
use parking_lot::RwLock;
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::MemoryTable;
use crate::model::Kind;
use crate::{AutoCommitTxContext, Error, Key, Outcome, Result, SavepointStep, Transaction, TxContext, Version};

const LOCK_TIMEOUT: Duration = Duration::from_secs(10);

/// A database in memory. Like SQLite it has one writer at a time: a transaction takes the lock at
/// its first write, or fails after waiting 10 seconds. Reads never wait.
#[derive(Clone, Debug, Default)]
pub struct MemoryDatabase {
    /// The last version drawn.
    writer: Arc<Mutex<i64>>,
    /// Held to commit, so that no read sees half a transaction.
    pub(super) visibility: Arc<RwLock<()>>,
}

impl MemoryDatabase {
    /// An empty database.
    pub fn new() -> Self {
        Self::default()
    }

    /// A new, empty table. Its clones share its rows.
    pub fn table<K: Key, V: Clone + Send + Sync + 'static>(&self) -> MemoryTable<K, V> {
        MemoryTable::new(self.clone())
    }

    /// Begins a transaction.
    pub fn begin(&self) -> TxContext<'static, MemoryConnection> {
        TxContext::new(self.transaction())
    }

    /// A transaction for one write.
    pub fn auto_commit(&self) -> AutoCommitTxContext<MemoryConnection> {
        AutoCommitTxContext::new(self.transaction())
    }

    /// Begins a bare transaction, to wrap in a [`Transaction`] of your own that injects faults.
    pub fn transaction(&self) -> MemoryConnection {
        MemoryConnection { database: self.clone(), writes: Vec::new(), savepoints: Vec::new(), lock: None }
    }
}

/// An open transaction on a [`MemoryDatabase`].
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
pub struct MemoryConnection {
    database: MemoryDatabase,
    /// Each is called once, with whether to keep its write.
    writes: Vec<Box<dyn FnOnce(bool) + Send>>,
    savepoints: Vec<usize>,
    lock: Option<OwnedMutexGuard<i64>>,
}

impl MemoryConnection {
    pub(super) async fn lock(&mut self, database: &MemoryDatabase) -> Result<&mut i64> {
        if !Arc::ptr_eq(&self.database.writer, &database.writer) {
            return Err(Error::invalid("the table and the transaction belong to different databases"));
        }
        let lock = match self.lock.take() {
            Some(lock) => lock,
            None => crate::task::timeout(LOCK_TIMEOUT, Arc::clone(&database.writer).lock_owned())
                .await
                .map_err(|_| Error::new(Kind::Retryable, "another transaction is still writing to the database"))?,
        };
        Ok(self.lock.insert(lock))
    }

    pub(super) async fn next_version(&mut self, database: &MemoryDatabase) -> Result<Version> {
        let last = self.lock(database).await?;
        *last += 1;
        Ok(Version::new(*last))
    }

    pub(super) fn on_end(&mut self, end: impl FnOnce(bool) + Send + 'static) {
        self.writes.push(Box::new(end));
    }

    fn undo_from(&mut self, first: usize) {
        self.writes.drain(first..).rev().for_each(|end| end(false));
    }
}

impl Transaction for MemoryConnection {
    type Connection = Self;

    fn connection(&mut self) -> &mut Self {
        self
    }

    async fn commit(mut self) -> Outcome {
        let _whole = self.database.visibility.write();
        self.writes.drain(..).for_each(|end| end(true));
        Outcome::Committed
    }

    async fn rollback(self) -> Result<()> {
        Ok(())
    }

    async fn savepoint(&mut self, step: SavepointStep) -> Result<()> {
        let (SavepointStep::Release(depth) | SavepointStep::Rollback(depth)) = step else {
            self.savepoints.push(self.writes.len());
            return Ok(());
        };
        let outer = depth.wrapping_sub(1);
        let first = *self.savepoints.get(outer).ok_or_else(|| Error::invalid("no such savepoint"))?;
        self.savepoints.truncate(outer);
        if matches!(step, SavepointStep::Rollback(_)) {
            self.undo_from(first);
        }
        Ok(())
    }
}

impl Drop for MemoryConnection {
    fn drop(&mut self) {
        self.undo_from(0);
    }
}
