//! Transactions of flowstore's own: set-up, adoption, pruning and the relay's lease.
//!
//! Each sets its own timeouts, so a role's short ones do not stop it, and has a deadline here too.

use std::time::Duration;

use sqlx::Connection;
use tokio::time::Instant;

use super::{Dialect, Isolation, Pooled, Query, Row, SILENCE, is_lock_timeout, within};
use crate::Result;
use crate::database::Shared;
use crate::task::Backoff;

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
    fn time_limit(self) -> Duration {
        if self == Self::Migration { Duration::from_secs(3600) } else { 2 * SILENCE }
    }
}

impl<DB: Dialect> Shared<DB> {
    /// Runs `work` in a transaction, and commits if it succeeds.
    pub(crate) async fn transaction<T>(
        &self,
        kind: Work,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let limit = kind.time_limit();
        let mut connection = Pooled::acquire(&self.pool).await?;
        let home = if kind == Work::LookUp { String::new() } else { DB::use_home(&self.home) };
        let begin = sqlx::AssertSqlSafe(format!("{}; {home}", DB::begin_own(kind.isolation(), limit)));
        // SQLite's wait for its lock has the busy timeout.
        let lock_wait = if DB::IS_REMOTE { 3 * SILENCE } else { Duration::MAX };
        let mut tx = within(lock_wait, async { Ok(connection.begin_with(begin).await?) }).await?;
        // The server's timeout comes first, since its error tells more.
        within(limit + SILENCE / 2, async move {
            let done = work(&mut tx).await?;
            tx.commit().await?;
            Ok(done)
        })
        .await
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
