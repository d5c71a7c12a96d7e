//! The transaction of one run, which the function's reads take turns on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::MappedMutexGuard;

use super::memory::FromMemory;
use crate::cache::{Dependencies, RunScope};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, OurRead, Pooled, Query, Row, Statements, is_lock_timeout};
use crate::{Error, Result};

pub(crate) struct RunSession<DB: Dialect> {
    pub log: Arc<ChangeLog<DB>>,
    pub memory: Arc<DB::Memory>,
    pub scope: Arc<RunScope>,
    pub seen: Mutex<Seen>,
    /// Set once the result is known. The transaction ends a little later.
    pub is_over: AtomicBool,
    /// Set if it reads the caches, and so has no transaction.
    pub from_memory: Option<FromMemory>,
    /// Taken out when the run ends, since a clone of `Reads` can outlive it.
    pub transaction: tokio::sync::Mutex<Option<RunTransaction<DB>>>,
}

pub(crate) struct RunTransaction<DB: Dialect> {
    pub connection: Pooled<DB>,
    pub run: DB::Run,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub read: Dependencies,
    pub has_queries: bool,
    /// A prepared statement may predate a change of its table.
    pub has_outdated_statement: bool,
    /// A statement gave up on a table's lock.
    pub has_met_lock: bool,
    /// The adopted stores that were read by key or by group.
    pub adopted: BTreeSet<String>,
    /// The stores in which a read of ours may have missed rows, if the table was rewritten.
    pub maybe_rewritten: Vec<String>,
}

pub(super) fn run_has_ended() -> Error {
    Error::invalid("`cx` was used after its run had ended")
}

impl<DB: Dialect> RunSession<DB> {
    pub async fn take_turn(&self) -> Result<MappedMutexGuard<'_, RunTransaction<DB>>> {
        if let Some(memory) = &self.from_memory {
            return Err(memory.abandon().await);
        }
        let turn = self.transaction.lock().await;
        tokio::sync::MutexGuard::try_map(turn, |open| open.as_mut().filter(|_| !self.is_over.load(Ordering::Relaxed)))
            .map_err(|_| run_has_ended())
    }

    /// Gives what the run has read. Any later read fails.
    pub fn end(&self) -> Seen {
        self.is_over.store(true, Ordering::Relaxed);
        std::mem::take(&mut *self.seen.lock())
    }

    /// `None` if it reads a snapshot.
    pub fn memory_to_read(&self) -> Result<Option<&FromMemory>> {
        if self.is_over.load(Ordering::Relaxed) { Err(run_has_ended()) } else { Ok(self.from_memory.as_ref()) }
    }

    /// Does a read of ours for the function. A failure fails the run, whatever the function makes of it.
    pub async fn on_behalf<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        RunScope::leave(read).await.map_err(|error| {
            self.seen.lock().has_met_lock |= is_lock_timeout(&error);
            self.scope.fail(error)
        })
    }

    pub fn has_read_adopted(&self, store: &str) {
        self.seen.lock().adopted.insert(store.to_owned());
    }

    pub fn may_have_missed_rows_of(&self, store: &str) {
        let stores = &mut self.seen.lock().maybe_rewritten;
        if !stores.iter().any(|known| known == store) {
            stores.push(store.to_owned());
        }
    }
}

/// Runs statements of ours in the run's snapshot.
pub(crate) struct Ours<'a, DB: Dialect>(pub &'a RunSession<DB>, pub OurRead);

impl<DB: Dialect> Statements for Ours<'_, DB> {
    fn all(&self, query: Query) -> BoxFuture<'_, Result<Vec<Row>>> {
        Box::pin(async move {
            let RunTransaction { connection, run } = &mut *self.0.take_turn().await?;
            DB::before_ours(connection, run, self.1).await?;
            let rows = query.all::<DB>(connection).await;
            if let (Err(_), Some(undo)) = (&rows, DB::AFTER_OURS_FAILED) {
                DB::script(connection, undo.into()).await?;
            }
            rows
        })
    }
}
