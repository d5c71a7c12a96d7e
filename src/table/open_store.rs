//! Opening a store on a database, and finding its table again from its handle.

use std::any::Any;
use std::sync::Arc;

use futures::future::BoxFuture;

use super::OpenStore;
use super::recorder::Recorder;
use crate::cache::{HitFinder, KeyHits};
use crate::capture::ChangeLog;
use crate::codec::format::Format;
use crate::engine::{Dialect, Statements};
use crate::hub::Receiver;
use crate::store::{Backend, Inbox, KeyRead, Settings};
use crate::{CacheLoader, Error, FlowStore, Key, Result};

/// A store that a [`Database`](crate::Database) opened.
pub type SqlStore<K, V, DB> = crate::MutableFlowStore<K, V, <DB as sqlx::Database>::Connection>;

/// Lives as long as the store's handles do.
pub(crate) struct Attachment<K, V> {
    pub format: Arc<Format<K, V>>,
    pub key_source: Arc<dyn HitFinder>,
    /// A `Box<dyn StoredRows<K, V, DB>>`.
    table: Box<dyn Any + Send + Sync>,
    /// The hub holds these weakly.
    _receivers: [Arc<dyn Receiver>; 2],
    /// Tells that the store is still open.
    _handle: Arc<()>,
}

pub(crate) fn attachment_of<K: Key, V: Send + Sync + 'static>(store: &FlowStore<K, V>) -> Result<&Attachment<K, V>> {
    let attachment = store.attachment().get().and_then(|any| any.downcast_ref());
    attachment.ok_or_else(|| Error::invalid("it was not opened from a `Database`").in_store(store.name()))
}

/// A store's rows, read past its cache.
pub(crate) trait StoredRows<K, V, DB: Dialect>: Send + Sync {
    fn log(&self) -> &Arc<ChangeLog<DB>>;

    fn is_adopted(&self) -> bool;

    /// Fails if the table, as it was last seen, does not fit the store's types.
    fn ensure_fits(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the database may fail a look-up for the key's sake, as it does for a malformed UUID.
    fn may_refuse(&self, _key: &K) -> bool {
        false
    }

    fn get_in<'a>(&'a self, via: &'a dyn Statements, key: &'a K) -> BoxFuture<'a, Result<KeyRead<V>>>;

    /// The same for each key, in order, by as few statements as it can.
    fn get_many_in<'a>(&'a self, via: &'a dyn Statements, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<KeyRead<V>>>>;
}

/// Fails unless the store was opened from this database.
pub(crate) fn table_of<'s, K: Key, V: Send + Sync + 'static, DB: Dialect>(
    store: &'s FlowStore<K, V>,
    log: &Arc<ChangeLog<DB>>,
) -> Result<&'s dyn StoredRows<K, V, DB>> {
    let table = stored_rows_of::<K, V, DB>(store)?;
    if Arc::ptr_eq(table.log(), log) { Ok(table) } else { Err(of_another_database(store.name())) }
}

pub(crate) fn stored_rows_of<K: Key, V: Send + Sync + 'static, DB: Dialect>(
    store: &FlowStore<K, V>,
) -> Result<&dyn StoredRows<K, V, DB>> {
    let table = attachment_of(store)?.table.downcast_ref::<Box<dyn StoredRows<K, V, DB>>>();
    table.map(|table| &**table).ok_or_else(|| of_another_database(store.name()))
}

fn of_another_database(store: &str) -> Error {
    Error::invalid("it was opened from another `Database`").in_store(store)
}

/// Builds the store, and returns once the log's reader has taken it on.
pub(crate) async fn open<K: Key, V: Send + Sync + 'static, DB: Dialect>(
    log: &Arc<ChangeLog<DB>>,
    mut settings: Settings<K, V, DB::Connection>,
    table: impl CacheLoader<K, V> + Backend<K, V, DB::Connection> + StoredRows<K, V, DB> + Clone,
    format: Arc<Format<K, V>>,
) -> Result<SqlStore<K, V, DB>> {
    let to_json = settings.old_values.take();
    let progress =
        (log.runner.options.change_log && settings.feed.is_none()).then(|| Arc::new(log.hub.progress.child()));
    let store = settings.into_owner(Arc::new(table.clone()), Box::new(table.clone()), progress.clone())?;
    let (owner, handle, is_adopted) = (&store.owner, Arc::new(()), table.is_adopted());
    let open = Arc::new(OpenStore {
        name: Arc::clone(&format.store),
        is_adopted,
        is_listened: owner.listeners.is_some(),
        listeners: owner.listeners.iter().flat_map(|listeners| listeners.of_one_handle(is_adopted)).collect(),
        handle: Arc::downgrade(&handle),
        recorder: Box::new(Recorder { owner: Arc::clone(owner), format: Arc::clone(&format), to_json }),
    });
    log.hub.add_if(&open, |others| open.admit(others, log.runner.options.change_log))?;
    let inbox = Arc::new(Inbox::new(&store, Arc::clone(&format)));
    log.hub.add(&inbox);
    let key_source = KeyHits::of(Arc::clone(&format.store), format.parse_key);
    log.hub.dependents.add_source(&key_source);
    let _ = store.attachment().set(Box::new(Attachment {
        format,
        key_source,
        table: Box::new(Box::new(table) as Box<dyn StoredRows<K, V, DB>>),
        _receivers: [inbox, open],
        _handle: handle,
    }));
    log.hub.add_cache(store.monitored());
    if let Some(progress) = progress {
        log.follow(&progress).await?;
    }
    Ok(store)
}
