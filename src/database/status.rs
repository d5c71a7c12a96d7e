//! The health of everything that is open on a database.

use serde::Serialize;

use super::Database;
use crate::Health;
use crate::cache::CacheStatus;
use crate::engine::Dialect;

/// What [`Database::status`] found. It serializes, for a health route.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DatabaseStatus {
    /// The worst of the caches', or `Ended` once the database is shut down.
    pub health: Health,
    /// In the order that they were opened.
    pub caches: Vec<CacheStatus>,
}

impl<DB: Dialect> Database<DB> {
    /// The health and counts of every store, index, derived value and mirror that is open. It asks the database nothing.
    ///
    #[doc = with_posts!()]
    /// let scores = db.store::<String, u32>("scores").open().await?;
    /// let status = db.status();
    /// assert_eq!((status.health, &*status.caches[0].name), (flowstore::Health::Live, "scores"));
    /// # Ok(()) }
    /// ```
    pub fn status(&self) -> DatabaseStatus {
        let caches: Vec<CacheStatus> = self.0.hub.caches().iter().map(|cache| cache.report()).collect();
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
