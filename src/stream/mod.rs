//! `subscribe`, `watch` and `view`.

mod broadcast;
mod mailbox;
mod subscription;
pub(crate) mod view;
pub(crate) mod watch;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::time::Instant;

use crate::Result;
use crate::cache::Known;
pub(crate) use broadcast::Broadcast;
pub(crate) use mailbox::Buffer;
pub use subscription::Subscription;
pub(crate) use view::Snapshot;
pub use view::ViewEvent;
pub(crate) use watch::Watchers;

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

    /// Fails if the store is stale, and set to fail then.
    fn ensure_readable(&self) -> Result<()>;

    /// Returns when what was read at `read_at` must be read again, since the feed may not tell of a change.
    fn until_in_doubt(&self, read_at: Instant) -> BoxFuture<'_, ()>;

    /// How long an entry is served before a read loads it again.
    fn backstop(&self) -> Option<Duration>;

    /// Whether a value may have changed with no new version, as it does while a table's triggers are disabled.
    fn lacks_versions(&self) -> bool;

    /// Whether two values of one version differ, as far as the store can tell.
    fn differ(&self, a: &V, b: &V) -> bool;
}
