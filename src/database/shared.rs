//! What a database's handles and background tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use sqlx::Pool;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};

use crate::cache::Progress;
use crate::engine::{DatabaseOptions, Dialect, Home, TempFolder, Wakeups};
use crate::hub::Hub;
use crate::model::{Kind, ParticipantId};
use crate::schema::Tables;
use crate::{Error, Result};

pub(crate) struct Shared<DB: Dialect> {
    pub(crate) pool: Pool<DB>,
    pub(crate) options: DatabaseOptions,
    pub(crate) home: Home,
    /// flowstore's tables were there at the start, in this build's format.
    pub(crate) is_set_up: bool,
    pub(crate) participant: ParticipantId,
    /// From `flowstore_meta`.
    pub(crate) database_id: AtomicU64,
    pub(crate) hub: Arc<Hub>,
    pub(crate) tables: Tables<DB>,
    pub(crate) wakeups: Arc<Wakeups>,
    /// Queues this process's writers fairly, where the database would have them poll for its lock.
    writers: Arc<Semaphore>,
    /// Sees what has committed while a caller's transaction is open.
    pub(crate) second_connection: Mutex<Option<DB::Connection>>,
    /// For each address seen so far, whether it is this database's.
    pub(crate) addresses: parking_lot::Mutex<HashMap<String, bool>>,
    _temp_folder: TempFolder,
}

impl<DB: Dialect> Shared<DB> {
    pub(crate) fn new(
        pool: Pool<DB>,
        options: DatabaseOptions,
        temp_folder: TempFolder,
        participant: ParticipantId,
    ) -> Self {
        Self {
            pool,
            options,
            home: Home::default(),
            is_set_up: false,
            participant,
            database_id: AtomicU64::new(0),
            hub: Hub::new(),
            tables: Tables::new(),
            wakeups: Arc::new(Wakeups::new()),
            writers: Arc::new(Semaphore::new(1)),
            second_connection: Mutex::new(None),
            addresses: parking_lot::Mutex::default(),
            _temp_folder: temp_folder,
        }
    }

    pub(crate) async fn turn_to_write(&self) -> Result<Option<OwnedSemaphorePermit>> {
        if !DB::SINGLE_WRITER {
            return Ok(None);
        }
        let waited =
            tokio::time::timeout(self.pool.options().get_acquire_timeout(), Arc::clone(&self.writers).acquire_owned());
        Ok(waited.await.map_err(|_| Error::new(Kind::Retryable, "another transaction is still writing"))?.ok())
    }

    pub(crate) async fn until_followed(&self, progress: &Progress) -> Result<()> {
        self.hub.until_followed(progress, self.pool.options().get_acquire_timeout()).await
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
}
