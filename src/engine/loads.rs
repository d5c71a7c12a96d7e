//! One store's loads, which must not starve the other stores when its table is locked.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::Connection;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::Instant;

use super::{Dialect, Pooled, Query, Row, Runner, Statements};
use crate::cache::POOL_ADVICE;
use crate::model::Kind;
use crate::{Error, Result, task};

/// Runs a store's reads. Their callers time them out, and this cleans up after those that were dropped.
pub(crate) struct Loads<DB: Dialect> {
    runner: Arc<Runner<DB>>,
    /// Leaves a quarter of the pool to others.
    connections: Arc<Semaphore>,
    overdue: Arc<Overdue<DB>>,
}

/// Cancels loads on the server, where closing a connection does not end its wait for a lock.
struct Overdue<DB: Dialect> {
    runner: Arc<Runner<DB>>,
    timeout: Duration,
    /// A comment that starts each statement. sqlx does not tell which server process runs one.
    tag: String,
    last_cancelled: Mutex<Instant>,
}

impl<DB: Dialect> Loads<DB> {
    pub fn new(runner: &Arc<Runner<DB>>, timeout: Duration) -> Arc<Self> {
        let size = runner.pool.options().get_max_connections() as usize;
        let tag = format!("/* flowstore load {:016x} */ ", fastrand::u64(..));
        Arc::new(Self {
            runner: Arc::clone(runner),
            connections: Arc::new(Semaphore::new((size - size / 4).min(Semaphore::MAX_PERMITS))),
            overdue: Arc::new(Overdue {
                runner: Arc::clone(runner),
                timeout,
                tag,
                last_cancelled: Mutex::new(Instant::now()),
            }),
        })
    }

    pub async fn all(&self, mut query: Query) -> Result<Vec<Row>> {
        let mut connection = self.start(&mut query).await?;
        let rows = if self.runner.options.transaction_pooler {
            // sqlx prepares and executes in two exchanges, which only a transaction keeps on one server.
            let mut tx = connection.begin().await?;
            let rows = query.all::<DB>(&mut tx).await?;
            tx.commit().await?;
            Ok(rows)
        } else {
            query.all::<DB>(&mut connection).await
        };
        connection.abandon_at = None;
        rows
    }

    /// For a read of one row at most.
    pub async fn one(&self, mut query: Query) -> Result<Option<Row>> {
        if self.runner.options.transaction_pooler {
            return Ok(self.all(query).await?.pop());
        }
        let mut connection = self.start(&mut query).await?;
        let row = DB::first_row(&mut connection, query).await;
        connection.abandon_at = None;
        row
    }

    async fn acquire(&self) -> Result<Pooled<DB>> {
        Pooled::acquire(&self.runner.pool).await.map_err(|error| match error.downcast_ref() {
            Some(sqlx::Error::PoolTimedOut) => error.context(POOL_ADVICE),
            _ => error,
        })
    }

    /// Leaves a load a tenth of its time. Otherwise, under overload, each would begin just before its deadline and be lost.
    async fn start(&self, query: &mut Query) -> Result<Pooled<DB>> {
        let limit = self.overdue.timeout - self.overdue.timeout / 10;
        task::timeout(limit, self.wait_to_start(query)).await.unwrap_or_else(|_| {
            Err(Error::new(
                Kind::Retryable,
                format!("the load timed out after {limit:?} with no connection; {POOL_ADVICE}"),
            ))
        })
    }

    async fn wait_to_start(&self, query: &mut Query) -> Result<Pooled<DB>> {
        let Some(cancel) = DB::CANCEL else { return self.acquire().await };
        let permit = Arc::clone(&self.connections).acquire_owned().await;
        let mut connection = self.acquire().await?;
        let overdue = Arc::clone(&self.overdue);
        query.sql = [overdue.tag.as_str(), &query.sql].concat().into();
        connection.abandon_at = Some(Instant::now() + overdue.timeout);
        connection.afterwards = Some(Box::new(move |answered| {
            Box::pin(async move {
                if !answered && let Err(error) = overdue.cancel(cancel).await {
                    tracing::warn!(kind = ?error.kind(), "could not cancel a load that timed out");
                }
                drop(permit);
            })
        }));
        Ok(connection)
    }
}

impl<DB: Dialect> Statements for Loads<DB> {
    fn all(&self, query: Query) -> BoxFuture<'_, Result<Vec<Row>>> {
        Box::pin(self.all(query))
    }
}

impl<DB: Dialect> Overdue<DB> {
    async fn cancel(&self, sql: &'static str) -> Result<()> {
        let closed = Instant::now();
        let mut last_cancelled = self.last_cancelled.lock().await;
        if *last_cancelled > closed {
            return Ok(());
        }
        *last_cancelled = Instant::now();
        // A little less than the timeout, since the server's count starts later than ours.
        let age = u64::try_from(self.timeout.as_millis() * 3 / 4).unwrap_or(u64::MAX);
        let cancel = Query::new(sql).bind(&*self.tag).bind(age);
        self.runner.apart(async |tx| cancel.all::<DB>(tx).await).await.map(drop)
    }
}
