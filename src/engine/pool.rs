//! Every workaround for sqlx's pool, so that a silent connection or a held lock cannot use it up.
//!
//! sqlx pings a connection before it lends it and after it gets it back, and waits for the second
//! ping for ever. So a connection that goes silent, as when a firewall forgets it, would keep its
//! place in the pool. Here every wait for the server has a deadline, and a connection that passes
//! it is closed. Only the statements of the caller's own transaction have none.

use std::ops::{Deref, DerefMut};
use std::pin::pin;
use std::sync::Weak;
use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::pool::{PoolConnection, PoolOptions};
use sqlx::{Connection, Pool};
use sqlx_core::transaction::TransactionManager;
use tokio::time::Instant;

use super::{DatabaseOptions, Dialect, Runner, TempFolder};
use crate::cache::RunScope;
use crate::model::{Kind, ParticipantId};
use crate::task::{Backoff, Runtime};
use crate::{Error, Result, task};

/// A connection that takes this long to answer a ping is closed. A mistake costs only a new one.
const PING: Duration = Duration::from_secs(2);

/// Gives up on `work` after `limit`.
pub(crate) async fn within<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    task::timeout(limit, work).await.unwrap_or_else(|_| Err(no_answer(limit)))
}

#[derive(Debug, thiserror::Error)]
#[error("the database did not answer within {0:?}")]
pub(crate) struct NoAnswer(Duration);

pub(crate) fn no_answer(limit: Duration) -> Error {
    Error::caused_by(Kind::Retryable, NoAnswer(limit))
}

/// A pool for `Database::connect`. It can tell when a derived value's function takes one of its connections.
pub(crate) async fn connect_pool<DB: Dialect>(
    url: &str,
    options: &DatabaseOptions,
    id: ParticipantId,
) -> Result<(Pool<DB>, TempFolder)> {
    let (connect_options, temp_folder) = DB::connect_options(url, options)?;
    // A pool would retry for 30 seconds and then report only its timeout.
    let first = async { Ok(DB::Connection::connect_with(&connect_options).await?.close().await?) };
    within(3 * options.patience, first).await.map_err(|error| error.context("cannot connect"))?;
    // A ping finds a dropped server connection; a file cannot drop one.
    let pool = PoolOptions::new()
        .test_before_acquire(DB::CAN_GO_SILENT)
        .before_acquire(move |_, _| {
            RunScope::note_use_of_pool(id);
            Box::pin(async { Ok(true) })
        })
        .after_connect(move |_, _| {
            RunScope::note_use_of_pool(id);
            Box::pin(async { Ok(()) })
        });
    Ok((pool.connect_lazy_with(connect_options), temp_folder))
}

/// A pool like the user's, hooks and current credentials included, that theirs cannot exhaust.
pub(crate) fn side_pool<DB: Dialect>(pool: &Pool<DB>) -> Pool<DB> {
    let options = pool.options().clone().min_connections(0).max_connections(1);
    options.max_lifetime(None).idle_timeout(None).connect_lazy_with((*pool.connect_options()).clone())
}

/// A new connection that does not count against the pool.
pub(crate) async fn dedicated_connection<DB: Dialect>(pool: &Pool<DB>) -> Result<DB::Connection> {
    if pool.is_closed() {
        return Err(sqlx::Error::PoolClosed.into());
    }
    Ok(side_pool(pool).acquire().await?.detach())
}

/// Closes the pool's idle connections that do not answer, all at once.
///
/// Connections go silent together. Otherwise each would be found by a caller's own timeout.
pub(crate) fn close_silent<DB: Dialect>(pool: &Pool<DB>) {
    let idle: Vec<_> = std::iter::from_fn(|| pool.try_acquire()).take(pool.num_idle()).collect();
    for mut connection in idle {
        let returned = connection.return_to_pool();
        Runtime::current().detach(async { drop(tokio::time::timeout(PING, returned).await) });
    }
}

pub(crate) async fn acquire<DB: Dialect>(pool: &Pool<DB>) -> sqlx::Result<PoolConnection<DB>> {
    if !DB::CAN_GO_SILENT {
        return pool.acquire().await;
    }
    let mut first = pin!(pool.acquire());
    if let Ok(acquired) = task::timeout(PING, &mut first).await {
        return acquired;
    }
    // The pool may be pinging a silent connection. The first try stays, to keep its place in the queue.
    close_silent(pool);
    futures::future::select(first, pin!(pool.acquire())).await.factor_first().0
}

/// A connection of the pool, for statements of ours.
pub(crate) struct Pooled<DB: Dialect> {
    connection: PoolConnection<DB>,
    pool: Pool<DB>,
    /// When to stop waiting for a statement that is still running as this is dropped.
    pub abandon_at: Option<Instant>,
    /// Runs once the connection is back in the pool (`true`) or closed (`false`).
    pub afterwards: Option<Box<dyn FnOnce(bool) -> BoxFuture<'static, ()> + Send>>,
    /// It may be in a transaction that sqlx does not know of.
    is_in_transaction: bool,
    runtime: Runtime,
}

impl<DB: Dialect> Pooled<DB> {
    pub async fn acquire(pool: &Pool<DB>) -> Result<Self> {
        Ok(Self::for_caller(pool).await?)
    }

    /// The same, with the error that the caller would have had from the pool.
    pub async fn for_caller(pool: &Pool<DB>) -> sqlx::Result<Self> {
        let connection = acquire(pool).await?;
        Ok(Self {
            connection,
            pool: pool.clone(),
            abandon_at: None,
            afterwards: None,
            is_in_transaction: false,
            runtime: Runtime::current(),
        })
    }

    /// Call it before a plain BEGIN. Until `transaction_ended`, dropping the connection closes it.
    pub fn close_unless_ended(&mut self) {
        self.is_in_transaction = true;
    }

    pub fn transaction_ended(&mut self) {
        self.is_in_transaction = false;
    }
}

impl<DB: Dialect> Drop for Pooled<DB> {
    fn drop(&mut self) {
        if self.is_in_transaction {
            if DB::CAN_GO_SILENT {
                close_silent(&self.pool);
            }
            return self.connection.close_on_drop();
        }
        if !DB::CAN_GO_SILENT {
            return;
        }
        let deadline = self.abandon_at.unwrap_or_else(|| Instant::now() + PING);
        let (returned, pool, afterwards) =
            (self.connection.return_to_pool(), self.pool.clone(), self.afterwards.take());
        self.runtime.detach(async move {
            // Dropping `returned` closes the connection and frees its place.
            let answered = tokio::time::timeout_at(deadline, returned).await.is_ok();
            if !answered {
                close_silent(&pool);
            }
            if let Some(afterwards) = afterwards {
                afterwards(answered).await;
            }
        });
    }
}

impl<DB: Dialect> Deref for Pooled<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        &self.connection
    }
}

impl<DB: Dialect> DerefMut for Pooled<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        &mut self.connection
    }
}

/// Frees the place of a transaction that was dropped, even if its connection is silent.
pub(super) async fn roll_back_or_close<DB: Dialect>(
    mut open: sqlx::Transaction<'static, DB>,
    runner: Weak<Runner<DB>>,
    patience: Duration,
) {
    DB::TransactionManager::start_rollback(&mut open);
    if tokio::time::timeout(patience, open.ping()).await.is_ok() {
        return;
    }
    // sqlx has no way to close a transaction's connection, so a new one takes its place.
    let mut backoff = Backoff::new();
    while let Some(pool) = runner.upgrade().map(|runner| runner.pool.clone()).filter(|pool| !pool.is_closed()) {
        close_silent(&pool);
        match dedicated_connection(&pool).await {
            Ok(fresh) => return *open = fresh,
            Err(_) => backoff.wait().await,
        }
    }
}
