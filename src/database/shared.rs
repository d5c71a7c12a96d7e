//! What a database's handles and background tasks share.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use sqlx::Pool;
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::status::OpenCaches;
use crate::cache::{DEFAULT_MAX_STALENESS, Progress};
use crate::engine::{DatabaseOptions, Dialect, Home, TempFolder, Wakeups};
use crate::hub::Receiver;
use crate::model::{Kind, ParticipantId};
use crate::schema::Tables;
use crate::table::OpenStores;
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
    pub(crate) stores: OpenStores<DB::Connection>,
    pub(crate) caches: OpenCaches,
    pub(crate) tables: Tables<DB>,
    pub(crate) derived: Arc<Receiver>,
    pub(crate) progress: Arc<Progress>,
    /// A cache was opened without waiting for the log's reader. If that had no place yet, it starts after their loads.
    pub(crate) has_opened_unfollowed: AtomicBool,
    pub(crate) wakeups: Arc<Wakeups>,
    /// Queues this process's writers fairly, where the database would have them poll for its lock.
    writers: Arc<Semaphore>,
    /// The last version whose key a single writer has dropped from the caches, ahead of the log's reader.
    pub(crate) dropped_up_to: AtomicU64,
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
            derived: Receiver::new(),
            pool,
            options,
            home: Home::default(),
            is_set_up: false,
            participant,
            database_id: AtomicU64::new(0),
            stores: OpenStores::new(),
            caches: OpenCaches::default(),
            tables: Tables::new(),
            progress: Arc::new(Progress::new(true)),
            has_opened_unfollowed: AtomicBool::new(false),
            wakeups: Arc::new(Wakeups::new()),
            writers: Arc::new(Semaphore::new(1)),
            dropped_up_to: AtomicU64::new(0),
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

    /// Waits for a read of the log that began after now. An earlier one may leave out what has just been opened.
    ///
    /// It gives up on a log that cannot be read. What was opened is then stale, so its reads go to the database.
    pub(crate) async fn until_followed(&self, progress: &Progress) -> Result<()> {
        let now = Instant::now();
        let is_down = || self.progress.is_broken() && !self.progress.is_within(DEFAULT_MAX_STALENESS);
        let until_down = async {
            while !is_down() && now.elapsed() < self.pool.options().get_acquire_timeout() {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
        };
        tokio::select! {
            biased;
            followed = progress.wait_until(|at| at.as_of > now) => followed.map(drop),
            () = until_down => {
                self.has_opened_unfollowed.store(true, Ordering::SeqCst);
                Ok(())
            }
        }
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
