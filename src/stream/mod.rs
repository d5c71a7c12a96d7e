//! `subscribe`, `watch` and `view`.

mod broadcast;
mod mailbox;
mod subscription;
pub(crate) mod view;
pub(crate) mod watch;

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::Result;
use crate::cache::{Cache, Known};
pub(crate) use broadcast::Broadcast;
pub(crate) use mailbox::Buffer;
pub use subscription::Subscription;
pub use view::ViewEvent;
pub(crate) use view::ViewScan;
pub(crate) use watch::Watchers;

/// How watches and views read their store.
pub(crate) trait Read<K, V>: Send + Sync + 'static {
    fn cache(&self) -> &Cache<K, V>;

    /// Whether every change that matters to the key names it, and not another spelling.
    fn is_exact(&self, key: &K) -> bool;

    /// As a miss does.
    fn read_through(self: Arc<Self>, key: K) -> BoxFuture<'static, Result<Known<V>>>;

    /// By a load that starts now, answering in the keys' order.
    fn afresh(self: Arc<Self>, keys: Vec<K>) -> BoxFuture<'static, Result<Vec<Result<Known<V>>>>>;

    /// Whether two values of one version differ, as far as the store can tell.
    fn differ(&self, a: &V, b: &V) -> bool;
}
