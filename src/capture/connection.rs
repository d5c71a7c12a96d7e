//! The connection on which one reader reads the log.

use std::sync::Arc;
use std::time::Duration;

use crate::Result;
use crate::engine::{Dialect, Isolation, NoAnswer, Query, Row, Runner, SideConnection, close_silent, is_timeout};

/// Reads every statement to its end, so that none stays open between calls.
///
/// Its timeouts are set for one transaction at a time. Behind a pooler, a session's would reach other clients.
pub(crate) struct LogConnection<DB: Dialect> {
    runner: Arc<Runner<DB>>,
    side: SideConnection<DB>,
    /// How long a statement may take. It doubles on expiry, for a backlog that is slow to list.
    patience: Duration,
    /// A call has failed since the reader last caught up.
    has_failed: bool,
    /// The connection is in a snapshot, which every call reads.
    holds_snapshot: bool,
    /// When the server last recovered from a crash, as the connection has told. A crash would have broken that connection.
    recovered_at: Option<u64>,
}

impl<DB: Dialect> LogConnection<DB> {
    const MOST_PATIENCE: Duration = Duration::from_secs(3600);

    pub fn new(runner: &Arc<Runner<DB>>) -> Self {
        Self {
            runner: Arc::clone(runner),
            side: SideConnection::new(&runner.pool),
            patience: runner.options.patience,
            has_failed: false,
            holds_snapshot: false,
            recovered_at: None,
        }
    }

    /// For a statement that is quick as a rule. While all goes well it runs alone, under the role's timeouts.
    pub async fn quick_rows(&mut self, query: impl Fn() -> Query) -> Result<Vec<Row>> {
        if !self.runner.options.transaction_pooler && !self.has_failed && !self.holds_snapshot {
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
        if DB::RECOVERED_AT.is_some() && (self.recovered_at.is_none() || !self.side.is_connected()) {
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
        let begin = self.begin_sql(Isolation::Snapshot);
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
            self.side.take();
        }
    }

    /// The server's own timeout, a little later than ours, ends a statement whose connection was closed here.
    fn begin_sql(&self, isolation: Isolation) -> String {
        self.runner.begin_sql(isolation, self.patience + Duration::from_secs(1))
    }

    async fn run<T>(
        &mut self,
        isolation: Option<Isolation>,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        if !self.side.is_connected() {
            self.forget_server();
        }
        let had_failed = std::mem::replace(&mut self.has_failed, true);
        let begin = isolation.filter(|_| !self.holds_snapshot).map(|isolation| self.begin_sql(isolation));
        match self.side.run(begin, self.patience, work).await {
            Err(error) if error.downcast_ref::<NoAnswer>().is_some() => {
                self.patience = (self.patience * 2).min(Self::MOST_PATIENCE);
                close_silent(&self.runner.pool);
                Err(error.context("cannot read the change log"))
            }
            done => done.inspect(|_| self.has_failed = had_failed),
        }
    }

    /// The reader has caught up, so statements are quick again.
    pub fn caught_up(&mut self) {
        (self.patience, self.has_failed) = (self.runner.options.patience, false);
    }
}

pub(crate) async fn recovered_at<DB: Dialect>(connection: &mut DB::Connection) -> Result<Option<u64>> {
    let Some(sql) = DB::RECOVERED_AT else { return Ok(None) };
    Ok(Query::new(sql).one::<DB>(connection).await?.optional_int()?.map(i64::cast_unsigned))
}
