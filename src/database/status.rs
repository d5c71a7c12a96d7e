//! The health of everything that is open on a database.

use std::sync::Arc;

use serde::Serialize;

use super::Database;
use crate::cache::{CacheKind, Monitored};
use crate::engine::Dialect;
use crate::{Health, Stats, Status};

/// What [`Database::status`] found. It serializes, for a health route.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DatabaseStatus {
    /// The worst of the caches', or `Ended` once the database is shut down.
    pub health: Health,
    /// In the order that they were opened.
    pub caches: Vec<CacheStatus>,
}

/// One open store, index, derived value or mirror.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CacheStatus {
    /// Its name. A mirror's is the list of its tables.
    pub name: String,
    /// Which of those it is.
    pub kind: CacheKind,
    /// What its own `status` gives.
    pub status: Status,
    /// What its own `stats` gives. A mirror has none.
    pub stats: Option<Stats>,
}

impl<DB: Dialect> Database<DB> {
    /// The health and counts of every store, index, derived value and mirror that is open. It asks the database nothing.
    ///
    /// ```
    /// # use flowstore::{Database, Health, sqlx::Sqlite};
    /// # #[tokio::main] async fn main() -> flowstore::Result<()> {
    /// # let db = Database::<Sqlite>::connect("sqlite::memory:").await?;
    /// let scores = db.store::<String, u32>("scores").open().await?;
    /// let status = db.status();
    /// assert_eq!((status.health, &*status.caches[0].name), (Health::Live, "scores"));
    /// # Ok(()) }
    /// ```
    pub fn status(&self) -> DatabaseStatus {
        let report = |cache: Arc<dyn Monitored>| CacheStatus {
            name: cache.name().into(),
            kind: cache.kind(),
            status: cache.status(),
            stats: cache.stats(),
        };
        let caches: Vec<CacheStatus> = self.0.hub.caches().into_iter().map(report).collect();
        let ended = self.0.hub.progress.ended.is_cancelled().then_some(Health::Ended);
        let worst = caches.iter().map(|cache| cache.status.health).chain(ended).max_by_key(severity);
        DatabaseStatus { health: worst.unwrap_or(Health::Live), caches }
    }
}

fn severity(health: &Health) -> u8 {
    match health {
        Health::Live => 0,
        Health::Interrupted => 1,
        Health::Uncached => 2,
        Health::Stale => 3,
        Health::LoadsFailing => 4,
        Health::Ended => 5,
    }
}
