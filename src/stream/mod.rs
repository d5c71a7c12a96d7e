//! `subscribe`, `watch` and `view`.

mod broadcast;
mod item;
mod mailbox;
mod subscription;
pub(crate) mod view;
pub(crate) mod watch;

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
    /// Through the cache.
    fn current<'a>(&'a self, key: &'a K) -> BoxFuture<'a, Result<Known<V>>>;

    /// From the loader, answering in the keys' order.
    fn afresh<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<Result<Known<V>>>>>;
}
