//! A connection outside the caller's pool, for work that must not wait for one of those.

use std::time::Duration;

use sqlx::Pool;

use super::{Dialect, dedicated_connection, within};
use crate::Result;

/// It connects when first needed.
pub(crate) struct SideConnection<DB: Dialect> {
    pool: Pool<DB>,
    /// Put back only after an answer, so any other ending closes it.
    idle: Option<DB::Connection>,
}

impl<DB: Dialect> SideConnection<DB> {
    pub fn new(pool: &Pool<DB>) -> Self {
        Self { pool: pool.clone(), idle: None }
    }

    pub fn is_connected(&self) -> bool {
        self.idle.is_some()
    }

    /// Takes the connection away, as the last call left it.
    pub fn take(&mut self) -> Option<DB::Connection> {
        self.idle.take()
    }

    /// Runs `work` within `limit`. With a script to `begin`, that is in a transaction, which commits if it succeeds.
    pub async fn run<T>(
        &mut self,
        begin: Option<String>,
        limit: Duration,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T>,
    ) -> Result<T> {
        let mut connection = match self.idle.take() {
            Some(connection) => connection,
            None => dedicated_connection(&self.pool).await?,
        };
        let done = within(limit, async {
            let Some(begin) = begin else { return work(&mut connection).await };
            DB::script(&mut connection, begin).await?;
            let done = work(&mut connection).await?;
            DB::script(&mut connection, "COMMIT".into()).await.map(|()| done)
        });
        done.await.inspect(|_| self.idle = Some(connection))
    }
}
