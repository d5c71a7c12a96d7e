//! The transaction of one run, which the function's reads take turns on.
//!
//! A query's rows stream. If another read needs the connection meanwhile, the rest of them are put aside for their reader
//! first. Otherwise a query inside a loop over those rows would wait for itself.

use std::collections::{BTreeSet, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use futures::StreamExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::MappedMutexGuard;

use super::memory::FromMemory;
use super::plan::Planner;
use crate::cache::{Dependencies, Dependency, Ran, RunScope};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, Fetched, Fetching, Pooled, Query, Row, Statements, is_lock_timeout};
use crate::{Error, Result};

pub(crate) struct RunSession<DB: Dialect> {
    pub log: Arc<ChangeLog<DB>>,
    pub planner: Arc<Planner<DB>>,
    /// The user has set one, so SQL that cannot be followed may be cached.
    pub has_max_age: bool,
    pub scope: Arc<RunScope>,
    pub seen: Mutex<Seen>,
    /// Set once the result is known. The transaction ends a little later.
    pub is_over: AtomicBool,
    /// Set if it reads the caches, and so has no transaction.
    pub from_memory: Option<FromMemory>,
    /// Taken out when the run ends, since a clone of `Reads` can outlive it.
    pub transaction: tokio::sync::Mutex<Option<RunTransaction<DB>>>,
    /// It is locked before `transaction`, and only while its rows are being read.
    pub streaming: tokio::sync::Mutex<Option<Streaming<DB>>>,
}

pub(crate) struct RunTransaction<DB: Dialect> {
    pub connection: Pooled<DB>,
    pub run: DB::Run,
}

type Backlog<DB> = Mutex<VecDeque<sqlx::Result<Fetched<DB>>>>;

/// A query of the function's that has rows left. It holds the transaction.
pub(crate) struct Streaming<DB: Dialect> {
    rows: Fetching<'static, DB>,
    /// Its reader's.
    backlog: Weak<Backlog<DB>>,
}

#[derive(Default)]
pub(crate) struct Seen {
    pub read: Dependencies,
    /// The function has read something through its `cx`.
    pub has_read: bool,
    pub has_queries: bool,
    /// Why the log may lack changes to what its SQL read.
    pub unfollowed: Option<Error>,
    /// A prepared statement may predate a change of its table.
    pub has_outdated_statement: bool,
    /// A statement gave up on a table's lock.
    pub has_met_lock: bool,
    /// The adopted stores that were read by key or by group.
    pub adopted: BTreeSet<String>,
    /// The stores in which a read of ours may have missed rows, if the table was rewritten.
    pub maybe_rewritten: Vec<String>,
    /// The same for the relations that its SQL read, by the database's numbers.
    pub relations: BTreeSet<i64>,
}

pub(super) fn run_has_ended() -> Error {
    Error::invalid("`cx` was used after its run had ended")
}

/// Frees the transaction.
async fn put_aside<DB: Dialect>(streaming: &mut Option<Streaming<DB>>) {
    while let Some(Streaming { rows, backlog }) = streaming {
        let Some(backlog) = backlog.upgrade() else { break };
        let Some(row) = rows.next().await else { break };
        backlog.lock().push_back(row);
    }
    *streaming = None;
}

impl<DB: Dialect> RunSession<DB> {
    pub async fn take_turn(&self) -> Result<MappedMutexGuard<'_, RunTransaction<DB>>> {
        let mut streaming = self.streaming.lock().await;
        put_aside(&mut streaming).await;
        self.lock_transaction().await
    }

    /// For a query that is streaming, whose turn it is.
    pub async fn lock_transaction(&self) -> Result<MappedMutexGuard<'_, RunTransaction<DB>>> {
        if let Some(memory) = &self.from_memory {
            return Err(memory.abandon().await);
        }
        let turn = self.transaction.lock().await;
        tokio::sync::MutexGuard::try_map(turn, |open| open.as_mut().filter(|_| !self.is_over.load(Ordering::Relaxed)))
            .map_err(|_| run_has_ended())
    }

    /// Gives a query its turn, and then its rows.
    pub fn stream(&self, rows: Fetching<'static, DB>) -> Fetching<'_, DB> {
        Box::pin(async_stream::stream! {
            let backlog = Arc::<Backlog<DB>>::default();
            {
                let mut streaming = self.streaming.lock().await;
                put_aside(&mut streaming).await;
                *streaming = Some(Streaming { rows, backlog: Arc::downgrade(&backlog) });
            }
            while let Some(row) = self.next_row(&backlog).await {
                yield row;
            }
        })
    }

    async fn next_row(&self, backlog: &Arc<Backlog<DB>>) -> Option<sqlx::Result<Fetched<DB>>> {
        let mut streaming = self.streaming.lock().await;
        if let Some(row) = backlog.lock().pop_front() {
            return Some(row);
        }
        let own = streaming.as_mut().filter(|streaming| streaming.backlog.as_ptr() == Arc::as_ptr(backlog))?;
        let row = own.rows.next().await;
        streaming.take_if(|_| row.is_none());
        row
    }

    /// Gives what the run has read. Any later read fails.
    pub fn end(&self) -> Seen {
        self.is_over.store(true, Ordering::Relaxed);
        std::mem::take(&mut *self.seen.lock())
    }

    /// Joins what the function gave with what it read.
    pub fn ran<V>(&self, value: Result<V>, Seen { mut read, mut unfollowed, has_read, .. }: Seen) -> Ran<V> {
        // It has most likely used a pool, or read a store on another task.
        if !has_read {
            let why = "its function read nothing through `cx`; to cache it anyway, give it a `max_age`";
            unfollowed = (!self.has_max_age).then(|| Error::invalid(why));
            read.add(Dependency::any_commit());
        }
        Ran { value, read, may_be_cached: true, unfollowed }
    }

    /// `None` if it reads a snapshot.
    pub fn memory_to_read(&self) -> Result<Option<&FromMemory>> {
        if self.is_over.load(Ordering::Relaxed) { Err(run_has_ended()) } else { Ok(self.from_memory.as_ref()) }
    }

    /// Takes the transaction for good. A query that is still streaming fails.
    pub async fn close(&self) -> Option<RunTransaction<DB>> {
        let mut streaming = self.streaming.lock().await;
        if let Some(backlog) = streaming.take().and_then(|streaming| streaming.backlog.upgrade()) {
            backlog.lock().push_back(Err(sqlx::Error::Configuration(run_has_ended().into())));
        }
        self.transaction.lock().await.take()
    }

    /// Does a read of ours for the function. A failure fails the run, whatever the function makes of it.
    pub async fn on_behalf<T>(&self, read: impl Future<Output = Result<T>>) -> Result<T> {
        self.seen.lock().has_read = true;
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

/// Makes the snapshot usable again after a statement of ours has failed.
pub(super) async fn recover<DB: Dialect>(connection: &mut DB::Connection) -> Result<()> {
    let Some(undo) = DB::AFTER_OURS_FAILED else { return Ok(()) };
    DB::script(connection, undo.into()).await
}

/// Runs statements of ours in the run's snapshot.
impl<DB: Dialect> Statements for RunSession<DB> {
    fn all(&self, query: Query) -> BoxFuture<'_, Result<Vec<Row>>> {
        Box::pin(async move {
            let connection = &mut self.take_turn().await?.connection;
            let rows = query.all::<DB>(connection).await;
            if rows.is_err() {
                recover::<DB>(connection).await?;
            }
            rows
        })
    }
}
