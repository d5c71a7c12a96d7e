//! Transactions of flowstore's own: set-up, adoption, pruning and the relay's lease.
//!
//! Each sets its own timeouts, so a role's short ones do not stop it, and has a deadline here too.

use std::time::Duration;

use sqlx::Connection;

use super::Dialect;
use super::pool::{Pooled, SILENCE, within};
use super::query::{Query, Row};
use super::shared::Shared;
use crate::Result;

/// What a transaction of ours does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Work {
    /// A few quick statements.
    Quick,
    /// The same, with other set-up and upkeep kept out.
    Exclusive,
    /// Exclusive, and its time grows with the tables.
    Migration,
}

impl Work {
    /// Longer than a silent holder of the upkeep lock can keep it.
    fn time_limit(self) -> Duration {
        if self == Self::Migration { Duration::from_secs(3600) } else { 2 * SILENCE }
    }
}

impl<DB: Dialect> Shared<DB> {
    /// Runs `work` in a transaction, and commits if it succeeds.
    pub(super) async fn transaction<T>(
        &self,
        kind: Work,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let (limit, exclusive) = (kind.time_limit(), kind != Work::Quick);
        let mut connection = Pooled::acquire(&self.pool).await?;
        let begin = sqlx::AssertSqlSafe(DB::begin_own(exclusive, limit));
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

    /// Runs one statement.
    pub(super) async fn run(&self, query: Query) -> Result<Vec<Row>> {
        self.transaction(Work::Quick, async |connection| query.all::<DB>(connection).await).await
    }

    /// Runs one writing statement, in turn with this process's transactions.
    pub(super) async fn run_write(&self, query: Query) -> Result<Vec<Row>> {
        let _turn = self.turn_to_write().await?;
        self.run(query).await
    }
}
