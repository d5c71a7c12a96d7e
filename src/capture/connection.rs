//! The connection on which one reader reads the log.

use std::time::Duration;

use sqlx::Pool;

use crate::engine::{
    Dialect, Isolation, Query, Row, SILENCE, close_silent, dedicated_connection, is_timeout, no_answer,
};
use crate::{Result, task};

/// Reads every statement to its end, so that none stays open between calls.
///
/// Its timeouts are set for one transaction at a time. Behind a pooler, a session's would reach other clients.
pub(crate) struct LogConnection<DB: Dialect> {
    pool: Pool<DB>,
    through_pooler: bool,
    /// Put back only after an answer, so any other ending closes it.
    idle: Option<DB::Connection>,
    /// How long a statement may take. It doubles on expiry, for a backlog that is slow to list.
    patience: Duration,
    /// A call has failed since the reader last caught up.
    has_failed: bool,
    /// `idle` is in a snapshot, which every call reads.
    holds_snapshot: bool,
    /// When the server last recovered from a crash, as `idle` has told. A crash would have broken that connection.
    recovered_at: Option<u64>,
}

impl<DB: Dialect> LogConnection<DB> {
    const MOST_PATIENCE: Duration = Duration::from_secs(3600);

    pub fn new(pool: Pool<DB>, through_pooler: bool) -> Self {
        Self {
            pool,
            through_pooler,
            idle: None,
            patience: SILENCE,
            has_failed: false,
            holds_snapshot: false,
            recovered_at: None,
        }
    }

    /// For a statement that is quick as a rule. While all goes well it runs alone, under the role's timeouts.
    pub async fn quick_rows(&mut self, query: impl Fn() -> Query) -> Result<Vec<Row>> {
        if !self.through_pooler && !self.has_failed && !self.holds_snapshot {
            match self.run(None, async |connection| query().all::<DB>(connection).await).await {
                Err(error) if is_timeout(&error) => {}
                answer => return answer,
            }
        }
        self.rows(query()).await
    }

    pub async fn rows(&mut self, query: Query) -> Result<Vec<Row>> {
        self.in_transaction(async |connection| query.all::<DB>(connection).await).await
    }

    /// Runs `work` so that each statement sees what had committed when it got its locks.
    pub async fn in_transaction<T>(&mut self, work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>) -> Result<T> {
        self.run(Some(Isolation::Plain), work).await
    }

    /// Runs `work` in one snapshot.
    pub async fn in_snapshot<T>(&mut self, work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>) -> Result<T> {
        self.run(Some(Isolation::Snapshot), work).await
    }

    /// When the server last recovered from a crash. The next call runs on that very server process, or fails.
    pub async fn recovered_at(&mut self) -> Result<Option<u64>> {
        if DB::RECOVERED_AT.is_some() && (self.recovered_at.is_none() || self.idle.is_none()) {
            self.recovered_at = self.in_transaction(async |tx| recovered_at::<DB>(tx).await).await?;
        }
        Ok(self.recovered_at)
    }

    /// Behind a pooler, a connection outlives the server.
    pub fn forget_server(&mut self) {
        self.recovered_at = None;
    }

    /// Has every call read one snapshot, until `release_snapshot` or an error. Each call keeps a deadline of its own.
    pub async fn hold_snapshot(&mut self) -> Result<()> {
        let begin = DB::begin_own(Isolation::Snapshot, self.server_limit());
        self.run(None, async |connection| DB::script(connection, begin).await).await?;
        self.holds_snapshot = true;
        Ok(())
    }

    pub fn holds_snapshot(&self) -> bool {
        self.holds_snapshot
    }

    pub async fn release_snapshot(&mut self) -> Result<()> {
        if !std::mem::take(&mut self.holds_snapshot) {
            return Ok(());
        }
        self.run(None, async |connection| DB::script(connection, "COMMIT".into()).await).await
    }

    /// Closes the connection if it is in a snapshot, for a caller that has failed.
    pub fn abandon_snapshot(&mut self) {
        if std::mem::take(&mut self.holds_snapshot) {
            self.idle = None;
        }
    }

    /// Replaces the role's timeout. It ends a statement whose connection was closed here.
    fn server_limit(&self) -> Duration {
        self.patience + Duration::from_secs(1)
    }

    async fn run<T>(
        &mut self,
        isolation: Option<Isolation>,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let (limit, had_failed) = (self.patience, std::mem::replace(&mut self.has_failed, true));
        let mut connection = match self.idle.take() {
            Some(connection) => connection,
            None => {
                self.forget_server();
                dedicated_connection(&self.pool).await?
            }
        };
        let (isolation, server_limit) = (isolation.filter(|_| !self.holds_snapshot), self.server_limit());
        let answer = task::timeout(limit, async {
            if let Some(isolation) = isolation {
                DB::script(&mut connection, DB::begin_own(isolation, server_limit)).await?;
            }
            let done = work(&mut connection).await?;
            if isolation.is_some() {
                DB::script(&mut connection, "COMMIT".into()).await?;
            }
            Result::<_>::Ok(done)
        });
        let Ok(done) = answer.await else {
            self.patience = (limit * 2).min(Self::MOST_PATIENCE);
            close_silent(&self.pool);
            return Err(no_answer(limit).context("cannot read the change log"));
        };
        let done = done?;
        (self.idle, self.has_failed) = (Some(connection), had_failed);
        Ok(done)
    }

    /// The reader has caught up, so statements are quick again.
    pub fn caught_up(&mut self) {
        (self.patience, self.has_failed) = (SILENCE, false);
    }
}

pub(crate) async fn recovered_at<DB: Dialect>(connection: &mut DB::Connection) -> Result<Option<u64>> {
    let Some(sql) = DB::RECOVERED_AT else { return Ok(None) };
    Ok(Query::new(sql).one::<DB>(connection).await?.optional_int()?.map(i64::cast_unsigned))
}
