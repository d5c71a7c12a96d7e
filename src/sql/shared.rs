//! What a database's handles and background tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use sqlx::Pool;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use super::dialect::Keepsake;
use super::log::Doorbell;
use super::open_store::OpenStores;
use super::query::{Query, Row};
use super::{DatabaseOptions, Dialect};
use crate::error::Kind;
use crate::feed::Progress;
use crate::tx::ParticipantId;
use crate::{Error, Result};

pub(crate) struct Shared<DB: Dialect> {
    pub(super) pool: Pool<DB>,
    pub(super) options: DatabaseOptions,
    pub(super) participant: ParticipantId,
    /// From `flowstore_meta`.
    pub(super) database_id: AtomicU64,
    pub(super) stores: OpenStores<DB::Connection>,
    pub(crate) progress: Arc<Progress>,
    pub(super) doorbell: Arc<Doorbell>,
    /// Queues this process's writers fairly, where the database would have them poll for its lock.
    writers: Arc<Semaphore>,
    /// Sees what has committed while a single writer's transaction is open.
    pub(super) onlooker: Mutex<Option<DB::Connection>>,
    /// For each `PLACE` that has this database's id, whether it is this database.
    pub(super) places: Mutex<HashMap<String, bool>>,
    _keepsake: Keepsake,
}

/// A pool like the user's, hooks and current credentials included, that theirs cannot exhaust.
pub(super) fn side_pool<DB: Dialect>(pool: &Pool<DB>) -> Pool<DB> {
    let options = pool.options().clone().min_connections(0).max_connections(1);
    options.max_lifetime(None).idle_timeout(None).connect_lazy_with((*pool.connect_options()).clone())
}

impl<DB: Dialect> Shared<DB> {
    pub(super) fn new(pool: Pool<DB>, options: DatabaseOptions, keepsake: Keepsake) -> Self {
        Self {
            pool,
            options,
            participant: ParticipantId::new(),
            database_id: AtomicU64::new(0),
            stores: OpenStores::new(),
            progress: Arc::new(Progress::new(true)),
            doorbell: Arc::new(Doorbell::new()),
            writers: Arc::new(Semaphore::new(1)),
            onlooker: Mutex::new(None),
            places: Mutex::default(),
            _keepsake: keepsake,
        }
    }

    /// Runs one statement on the pool.
    pub(super) async fn run(&self, query: Query) -> Result<Vec<Row>> {
        if !self.options.transaction_pooler {
            return query.all::<DB>(&mut *self.pool.acquire().await?).await;
        }
        // sqlx prepares and executes in two exchanges, which only a transaction keeps on one server.
        let mut tx = self.pool.begin().await?;
        let rows = query.all::<DB>(&mut tx).await?;
        tx.commit().await?;
        Ok(rows)
    }

    /// Like `run`, for a read of one row at most.
    pub(super) async fn look_up(&self, query: Query) -> Result<Option<Row>> {
        if self.options.transaction_pooler {
            return Ok(self.run(query).await?.pop());
        }
        DB::first_row(&mut *self.pool.acquire().await?, query).await
    }

    /// Runs one writing statement, in turn with this process's transactions.
    pub(super) async fn run_write(&self, query: Query) -> Result<Vec<Row>> {
        let _turn = self.turn_to_write().await?;
        self.run(query).await
    }

    pub(super) async fn turn_to_write(&self) -> Result<Option<OwnedSemaphorePermit>> {
        if !DB::SINGLE_WRITER {
            return Ok(None);
        }
        let waited =
            tokio::time::timeout(self.pool.options().get_acquire_timeout(), Arc::clone(&self.writers).acquire_owned());
        Ok(waited.await.map_err(|_| Error::new(Kind::Retryable, "another transaction is still writing"))?.ok())
    }

    /// Begins a transaction that excludes other set-up and upkeep.
    pub(super) async fn begin_upkeep(&self) -> Result<sqlx::Transaction<'static, DB>> {
        let mut tx = self.pool.begin_with(DB::BEGIN_FRESH).await?;
        DB::script(&mut tx, DB::LOCK_UPKEEP.into()).await?;
        Ok(tx)
    }

    pub(super) async fn dedicated_connection(&self) -> Result<DB::Connection> {
        if self.pool.is_closed() {
            return Err(sqlx::Error::PoolClosed.into());
        }
        Ok(side_pool(&self.pool).acquire().await?.detach())
    }

    pub(crate) fn ensure_change_log(&self) -> Result<()> {
        if self.options.change_log {
            Ok(())
        } else {
            Err(Error::invalid("this needs the change log, which is switched off"))
        }
    }
}
