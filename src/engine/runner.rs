//! Runs flowstore's own statements on one database.
//!
//! Each sets its own timeouts, so a role's short ones do not stop it, and has a deadline here too.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use sqlx::{Connection, Pool};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::{
    DatabaseOptions, Dialect, Home, Isolation, Pooled, Query, Row, SideConnection, TempFolder, Wakeups,
    is_lock_timeout, within,
};
use crate::model::{Kind, ParticipantId};
use crate::task::Backoff;
use crate::{Checkpoint, Error, Result, task};

/// How long to keep trying for a table that a long transaction has locked.
pub(crate) const LONGEST_LOCK_WAIT: Duration = Duration::from_secs(60);

/// What a transaction of ours does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Work {
    /// A few quick statements that find names as the user's own would.
    LookUp,
    /// A few quick statements.
    Quick,
    /// The same, with other set-up and upkeep kept out.
    Exclusive,
    /// Exclusive, and its time grows with the tables.
    Migration,
}

impl Work {
    fn isolation(self) -> Isolation {
        if matches!(self, Self::Exclusive | Self::Migration) { Isolation::Exclusive } else { Isolation::Plain }
    }

    /// Longer than a silent holder of the upkeep lock can keep it.
    fn time_limit(self, patience: Duration) -> Duration {
        if self == Self::Migration { Duration::from_secs(3600) } else { 2 * patience }
    }
}

pub(crate) struct Runner<DB: Dialect> {
    /// Tells this handle's transactions and runs from those of other handles.
    pub participant: ParticipantId,
    pub pool: Pool<DB>,
    pub options: DatabaseOptions,
    pub home: Home,
    /// flowstore's tables were there at the start, in this build's format.
    pub is_set_up: bool,
    /// From `flowstore_meta`.
    pub database_id: AtomicU64,
    pub wakeups: Arc<Wakeups>,
    /// Where a reader in this process last found the log's end.
    pub log_end: parking_lot::Mutex<Option<Checkpoint>>,
    /// Queues this process's writers fairly.
    writers: Option<Arc<Semaphore>>,
    second_connection: tokio::sync::Mutex<SideConnection<DB>>,
    /// For planning a query whose own connection is in a transaction.
    pub planning_connection: tokio::sync::Mutex<SideConnection<DB>>,
    /// For each address seen so far, whether it is this database's.
    pub addresses: parking_lot::Mutex<foldhash::HashMap<String, bool>>,
    _temp_folder: TempFolder,
}

impl<DB: Dialect> Runner<DB> {
    pub fn new(pool: Pool<DB>, options: DatabaseOptions, temp_folder: TempFolder, participant: ParticipantId) -> Self {
        Self {
            participant,
            second_connection: SideConnection::new(&pool).into(),
            planning_connection: SideConnection::new(&pool).into(),
            pool,
            options,
            home: Home::default(),
            is_set_up: false,
            database_id: AtomicU64::new(0),
            wakeups: Arc::new(Wakeups::new()),
            log_end: parking_lot::Mutex::default(),
            writers: DB::WRITERS_AT_ONCE.map(Semaphore::new).map(Arc::new),
            addresses: parking_lot::Mutex::default(),
            _temp_folder: temp_folder,
        }
    }

    /// How many the pool may have.
    pub fn connections(&self) -> u32 {
        self.pool.options().get_max_connections()
    }

    pub(crate) async fn turn_to_write(&self) -> Result<Option<OwnedSemaphorePermit>> {
        let Some(writers) = &self.writers else { return Ok(None) };
        let waited =
            tokio::time::timeout(self.pool.options().get_acquire_timeout(), Arc::clone(writers).acquire_owned());
        Ok(waited.await.map_err(|_| Error::new(Kind::Retryable, "another transaction is still writing"))?.ok())
    }

    pub(crate) fn ensure_set_up(&self) -> Result<()> {
        let why = "flowstore's tables are missing or of an older format, and set-up is off: run `flowstore sql`";
        if self.is_set_up { Ok(()) } else { Err(Error::invalid(why)) }
    }

    pub(crate) fn ensure_change_log(&self) -> Result<()> {
        self.ensure_set_up()?;
        if self.options.change_log {
            Ok(())
        } else {
            Err(Error::invalid("this needs the change log, which is switched off"))
        }
    }

    /// Runs `work` in a transaction, and commits if it succeeds.
    pub(crate) async fn transaction<T>(
        &self,
        kind: Work,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let patience = self.options.patience;
        let limit = kind.time_limit(patience);
        let mut connection = Pooled::acquire(&self.pool).await?;
        let home = if kind == Work::LookUp { String::new() } else { DB::use_home(&self.home) };
        let begin = sqlx::AssertSqlSafe(format!("{}; {home}", DB::begin_own(kind.isolation(), limit, patience)));
        // SQLite's wait for its lock has the busy timeout.
        let lock_wait = if DB::CAN_GO_SILENT { 3 * patience } else { Duration::MAX };
        let mut tx = within(lock_wait, async { Ok(connection.begin_with(begin).await?) }).await?;
        // The server's timeout comes first, since its error tells more.
        within(limit + patience / 2, async move {
            let done = work(&mut tx).await?;
            tx.commit().await?;
            Ok(done)
        })
        .await
    }

    /// Begins a transaction that finds flowstore's tables first, and in which each statement may take as long as `limit`.
    pub fn begin_sql(&self, isolation: Isolation, limit: Duration) -> String {
        format!("{}; {}", DB::begin_own(isolation, limit, self.options.patience), DB::use_home(&self.home))
    }

    /// Runs quick work in a transaction on a new connection. The caller may hold the pool's last.
    pub async fn apart<T>(&self, work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>) -> Result<T> {
        let (mut side, limit) = (SideConnection::new(&self.pool), self.options.patience);
        let done = side.run(Some(self.begin_sql(Isolation::Plain, limit)), limit, work).await?;
        if let Some(connection) = side.take() {
            let _ = task::timeout(limit, connection.close()).await;
        }
        Ok(done)
    }

    /// The same for frequent work, which takes turns on a connection that is kept. It sees what has committed while a
    /// caller's transaction is open. With no `isolation`, there is no transaction.
    pub async fn beside<T>(
        &self,
        isolation: Option<Isolation>,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let limit = self.options.patience;
        let begin = isolation.map(|isolation| self.begin_sql(isolation, limit));
        within(2 * limit, async { self.second_connection.lock().await.run(begin, limit, work).await }).await
    }

    /// Closes the connection that `beside` keeps.
    pub async fn close_side_connections(&self) {
        self.second_connection.lock().await.take();
        self.planning_connection.lock().await.take();
    }

    /// Runs DDL, and tries again while a table's lock is held.
    ///
    /// Every writer queues behind a request for such a lock, so no one try waits long.
    pub(crate) async fn alter<T>(
        &self,
        kind: Work,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T> + Clone,
    ) -> Result<T> {
        let (started, mut backoff) = (Instant::now(), Backoff::new());
        loop {
            let work = work.clone();
            let attempt = self.transaction(kind, async |tx| {
                DB::script(tx, DB::SHORT_LOCK_WAITS.into()).await?;
                work(tx).await
            });
            match attempt.await {
                Err(error) if is_lock_timeout(&error) && started.elapsed() < LONGEST_LOCK_WAIT => backoff.wait().await,
                done => return done,
            }
        }
    }

    /// Runs one statement.
    pub(crate) async fn run(&self, query: Query) -> Result<Vec<Row>> {
        self.transaction(Work::Quick, async |connection| query.all::<DB>(connection).await).await
    }

    /// The same with no BEGIN, for an instant one that needs neither our timeouts nor our search path.
    pub(crate) async fn run_alone(&self, query: Query) -> Result<Vec<Row>> {
        if self.options.transaction_pooler {
            // sqlx prepares and executes in two exchanges, which only a transaction keeps on one server.
            return self.run(query).await;
        }
        let mut connection = Pooled::acquire(&self.pool).await?;
        within(self.options.patience, query.all::<DB>(&mut connection)).await
    }

    /// Runs one writing statement, in turn with this process's transactions.
    pub(crate) async fn run_write(&self, query: Query) -> Result<Vec<Row>> {
        let _turn = self.turn_to_write().await?;
        self.run(query).await
    }
}

/// Runs `work` so that its failure leaves the transaction usable. Only the outer error ends that.
pub(crate) async fn attempt<DB: Dialect, T>(
    tx: &mut DB::Connection,
    work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
) -> Result<Result<T>> {
    DB::script(tx, "SAVEPOINT flowstore_attempt".into()).await?;
    let done = work(tx).await;
    let undo = if done.is_ok() { "" } else { "ROLLBACK TO flowstore_attempt;" };
    DB::script(tx, format!("{undo} RELEASE flowstore_attempt")).await?;
    Ok(done)
}

/// Like [`attempt`], for work that only reads. Its locks are freed, so that none is held while the next is awaited.
pub(crate) async fn read_and_let_go<DB: Dialect, T>(
    tx: &mut DB::Connection,
    read: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
) -> Result<Result<T>> {
    DB::script(tx, "SAVEPOINT flowstore_attempt".into()).await?;
    let found = read(tx).await;
    DB::script(tx, "ROLLBACK TO flowstore_attempt; RELEASE flowstore_attempt".into()).await?;
    Ok(found)
}
