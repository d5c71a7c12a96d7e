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

    /// How long it may take a change to reach the loader.
    fn replica_lag(&self) -> Duration;
}
