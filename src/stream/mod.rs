//! `subscribe`, `watch` and `view`.

mod broadcast;
mod item;
mod mailbox;
mod subscription;
pub(crate) mod view;
pub(crate) mod watch;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

pub(crate) use broadcast::Broadcast;
pub use item::{Checkpoint, Commit, StoreEvent};
pub(crate) use mailbox::Buffer;
pub use subscription::Subscription;
pub use view::ViewEvent;

use crate::Result;
use crate::hot_set::Known;

/// How watches and views read their store.
pub(crate) trait Read<K, V>: Send + Sync + 'static {
    fn cached(&self, key: &K) -> Option<Known<V>>;

    /// As a miss does.
    fn read_through(self: Arc<Self>, key: K) -> BoxFuture<'static, Result<Known<V>>>;

    /// By a load that starts now, answering in the keys' order.
    fn afresh(self: Arc<Self>, keys: Vec<K>) -> BoxFuture<'static, Result<Vec<Result<Known<V>>>>>;

    /// Whether the store's last handle is gone, so that only `cached` still answers.
    fn is_dropped(&self) -> bool;

    /// How long it may take a change to reach the loader.
    fn replica_lag(&self) -> Duration;

    /// How often to read again, if the feed may drop a delta unnoticed.
    fn age_limit(&self) -> Option<Duration>;
}

/// Returns when what was read at `read_at` is due to be read again, which for most stores is never.
async fn until_too_old<K: 'static, V: 'static>(store: &dyn Read<K, V>, read_at: Instant) {
    match store.age_limit() {
        // Past the limit, so that an entry loaded at `read_at` is no longer served.
        Some(limit) => tokio::time::sleep_until(read_at + limit + Duration::from_millis(1)).await,
        None => std::future::pending().await,
    }
}
