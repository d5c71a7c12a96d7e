//! The stores open on a database, with their types erased, and how log entries reach them.

use std::any::Any;
use std::collections::HashSet;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use futures::future::BoxFuture;
use parking_lot::RwLock;
use serde_json::Value;

use crate::cache::{Clear, HitFinder, KeyHits};
use crate::codec::format::{Age, Format};
use crate::database::{CacheKind, Database, status};
use crate::engine::{Dialect, Statements};
use crate::listen::{RawChange, Recorded, ToJson};
use crate::model::{Entry, Kind, ParticipantId, RawValue, split_at_reset};
use crate::store::{Backend, DynLoader, Follows, Inbox, Owner, Settings, drop_keys};
use crate::{Error, FlowStore, Key, Result, StoreEvent, TxContext};

/// A store that a [`Database`](crate::Database) opened.
pub type SqlStore<K, V, DB> = crate::MutableFlowStore<K, V, <DB as sqlx::Database>::Connection>;

pub(crate) trait OpenStore<C>: Any + Send + Sync {
    fn name(&self) -> &str;

    /// `None` if it does not follow the log.
    fn inbox(&self) -> Option<Arc<dyn Follows>>;

    fn is_listened(&self) -> bool;

    /// Takes what its triggers logged in a transaction that is about to commit.
    fn capture<'a>(&'a self, tx: &'a mut TxContext<'_, C>, entries: &'a [Entry]) -> BoxFuture<'a, Result<()>>;

    /// An entry as listeners see it, or `None` if this handle did not ask for old values.
    fn describe<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, Result<Option<Recorded>>>;

    /// Drops what is older than these entries from its cache, and tells nobody. Its feed will.
    fn drop_keys(&self, entries: &[Entry]);

    /// The same for every key.
    fn drop_all(&self);

    /// Has everything that was read from the database read again.
    fn reread(&self);

    /// The same, and tells subscribers, for a store that has no feed to do that.
    fn reset(&self);
}

struct Registered<C> {
    store: Weak<dyn OpenStore<C>>,
    /// Gone as soon as the store's last clone is, whatever a reader of the log still holds.
    handle: Weak<()>,
    adopted: bool,
    /// Those that a write through another handle would go around.
    listeners: HashSet<ParticipantId>,
}

pub(crate) struct OpenStores<C> {
    by_name: RwLock<HashMap<Arc<str>, Vec<Registered<C>>>>,
    /// Apart, so that a commit need not look through all the others.
    adopted: RwLock<Vec<Weak<dyn OpenStore<C>>>>,
}

impl<C: 'static> OpenStores<C> {
    /// Past this many names, reading every store's entries is cheaper than sending the list.
    const LONGEST_FILTER: usize = 64;

    pub fn new() -> Self {
        Self { by_name: RwLock::default(), adopted: RwLock::default() }
    }

    /// With `alone`, refuses a second handle, which could not be kept in step with the first.
    fn add(&self, name: Arc<str>, new: Registered<C>, alone: bool) -> Result<()> {
        let mut by_name = self.by_name.write();
        if by_name.len() == by_name.capacity() || by_name.len() <= Self::LONGEST_FILTER {
            by_name.retain(|_, handles| handles.iter().any(|handle| handle.store.strong_count() > 0));
        }
        let handles = by_name.entry(name).or_default();
        handles.retain(|other| other.handle.strong_count() > 0);
        if alone && !handles.is_empty() {
            return Err(Error::invalid("it is open already; without the change log, clone that handle"));
        }
        if handles.iter().any(|other| other.listeners != new.listeners) {
            return Err(Error::invalid(
                "it is open already with other listeners, which this handle's writes would go around: \
                 clone that handle, or give both the same `Listener`",
            ));
        }
        if new.adopted {
            let mut adopted = self.adopted.write();
            adopted.retain(|store| store.strong_count() > 0);
            adopted.push(Weak::clone(&new.store));
        }
        handles.push(new);
        Ok(())
    }

    /// The names to read the log for; none means all.
    pub fn filter(&self) -> Vec<String> {
        let by_name = self.by_name.read();
        if by_name.len() > Self::LONGEST_FILTER {
            Vec::new()
        } else {
            by_name.keys().map(ToString::to_string).collect()
        }
    }

    pub fn named(&self, name: &str) -> Vec<Arc<dyn OpenStore<C>>> {
        self.by_name.read().get(name).into_iter().flatten().filter_map(|handle| handle.store.upgrade()).collect()
    }

    pub fn all(&self) -> Vec<Arc<dyn OpenStore<C>>> {
        self.by_name.read().values().flatten().filter_map(|handle| handle.store.upgrade()).collect()
    }

    pub fn following(&self) -> Vec<Arc<dyn Follows>> {
        self.all().iter().filter_map(|store| store.inbox()).collect()
    }

    pub fn following_named(&self, name: &str) -> Vec<Arc<dyn Follows>> {
        self.named(name).iter().filter_map(|store| store.inbox()).collect()
    }

    pub fn adopted(&self) -> Vec<Arc<dyn OpenStore<C>>> {
        self.adopted.read().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn any_adopted_is_listened(&self) -> bool {
        self.adopted().iter().any(|store| store.is_listened())
    }
}

struct Typed<K, V, C> {
    owner: Arc<Owner<K, V, C>>,
    format: Arc<Format<K, V>>,
    to_json: Option<ToJson<K, V>>,
    inbox: Option<Arc<Inbox<K, V>>>,
}

/// Lives as long as the store's handles do.
pub(crate) struct Attachment<K, V> {
    pub format: Arc<Format<K, V>>,
    pub key_source: Arc<dyn HitFinder>,
    /// A `Box<dyn StoredRows<K, V, DB>>`.
    table: Box<dyn Any + Send + Sync>,
    _registered: (Arc<dyn Any + Send + Sync>, Arc<()>),
}

pub(crate) fn attachment_of<K: Key, V: Send + Sync + 'static>(store: &FlowStore<K, V>) -> Result<&Attachment<K, V>> {
    let attachment = store.attachment().get().and_then(|any| any.downcast_ref());
    attachment.ok_or_else(|| Error::invalid("it was not opened from a `Database`").in_store(store.name()))
}

/// A store's rows, read past its cache.
pub(crate) trait StoredRows<K, V, DB: Dialect>: Send + Sync {
    fn database(&self) -> &Database<DB>;

    fn is_adopted(&self) -> bool;

    /// Fails if the table, as it was last seen, does not fit the store's types.
    fn ensure_fits(&self) -> Result<()> {
        Ok(())
    }

    /// Whether the database may fail a look-up for the key's sake, as it does for a malformed UUID.
    fn may_refuse(&self, _key: &K) -> bool {
        false
    }

    fn get_in<'a>(&'a self, via: &'a dyn Statements, key: &'a K) -> BoxFuture<'a, Result<Option<Arc<V>>>>;
}

/// Fails unless the store was opened from this database.
pub(crate) fn table_of<'s, K: Key, V: Send + Sync + 'static, DB: Dialect>(
    store: &'s FlowStore<K, V>,
    database: &Database<DB>,
) -> Result<&'s dyn StoredRows<K, V, DB>> {
    let table = stored_rows_of::<K, V, DB>(store)?;
    if Arc::ptr_eq(table.database().shared(), database.shared()) {
        Ok(table)
    } else {
        Err(of_another_database(store.name()))
    }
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

/// A store's pieces, as its kind of table makes them.
pub(crate) struct Parts<K, V, DB: Dialect> {
    pub loader: Arc<dyn DynLoader<K, V>>,
    pub backend: Box<dyn Backend<K, V, DB::Connection>>,
    pub table: Box<dyn StoredRows<K, V, DB>>,
    pub format: Arc<Format<K, V>>,
}

/// Builds the store, and returns once the log's reader has taken it on.
pub(crate) async fn open<K: Key, V: Send + Sync + 'static, DB: Dialect>(
    database: &Database<DB>,
    mut settings: Settings<K, V, DB::Connection>,
    parts: Parts<K, V, DB>,
) -> Result<SqlStore<K, V, DB>> {
    let shared = database.shared();
    let Parts { loader, backend, table, format } = parts;
    let to_json = settings.old_values.take();
    let progress = (shared.options.change_log && settings.feed.is_none()).then(|| Arc::new(shared.progress.child()));
    let store = settings.into_owner(loader, backend, progress.clone())?;
    let inbox = |progress| Arc::new(Inbox::new(Arc::clone(&store.owner.dispatcher), Arc::clone(&format), progress));
    let inbox = progress.clone().map(inbox);
    let typed = Arc::new(Typed { owner: Arc::clone(&store.owner), format: Arc::clone(&format), to_json, inbox });
    let (handle, adopted) = (Arc::new(()), table.is_adopted());
    let listeners = store.owner.listeners.iter().flat_map(|listeners| listeners.of_one_handle(adopted)).collect();
    let registered =
        Registered { store: Arc::downgrade(&typed) as _, handle: Arc::downgrade(&handle), adopted, listeners };
    shared.stores.add(Arc::clone(&format.store), registered, !shared.options.change_log)?;
    let key_source = KeyHits::of(Arc::clone(&format.store), format.parse_key);
    shared.derived.add_source(&key_source);
    let _ = store.attachment().set(Box::new(Attachment {
        format,
        key_source,
        table: Box::new(table),
        _registered: (typed, handle),
    }));
    shared.caches.add(
        CacheKind::Store,
        store.monitored(),
        if progress.is_some() { status::Follows::Log } else { status::Follows::Other },
    );
    if let Some(progress) = progress {
        database.start_following()?;
        shared.until_followed(&progress).await?;
    }
    Ok(store)
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Typed<K, V, C> {
    async fn record(&self, entry: &Entry, to_json: &ToJson<K, V>) -> Result<Recorded> {
        let store = Arc::clone(&self.format.store);
        let (delta, old) = match entry {
            Entry::Reset { is_truncation: true, .. } => return Ok(Recorded::Truncation(store)),
            Entry::Change { delta, old, missing: None, .. } => (delta, old),
            _ => return Ok(Recorded::Gap(store)),
        };
        let Some(old) = old else {
            let why = "the change was logged without its old value, by a writer opened before anyone asked for them";
            return Err(Error::invalid(why).in_store(&store).at_key(&delta.key));
        };
        if !old.is_known {
            return Ok(Recorded::Gap(store));
        }
        let new = if let RawValue::Bytes(bytes) = &delta.value { Some(bytes) } else { None };
        let mut values = [None, None];
        for (value, (codec, bytes)) in values.iter_mut().zip([(&old.codec, old.bytes.as_ref()), (&delta.codec, new)]) {
            let Some(bytes) = bytes else { continue };
            *value = match self.format.logged_value(&delta.key, codec, bytes, Age::Past).await {
                Some(Ok(decoded)) => Some((to_json.value)(&decoded)?),
                Some(Err(error)) if error.is_undecodable() => Some(Value::Null),
                Some(Err(error)) => return Err(error),
                None => return Ok(Recorded::Gap(store)),
            };
        }
        let [old, new] = values;
        let key = (to_json.key)(&self.format.key(&delta.key, &delta.codec)?)?;
        Ok(Recorded::Change(Arc::new(RawChange { store, key, old, new })))
    }
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> OpenStore<C> for Typed<K, V, C> {
    fn name(&self) -> &str {
        &self.format.store
    }

    fn inbox(&self) -> Option<Arc<dyn Follows>> {
        Some(Arc::clone(self.inbox.as_ref()?) as _)
    }

    fn is_listened(&self) -> bool {
        self.owner.listeners.is_some()
    }

    fn capture<'a>(&'a self, tx: &'a mut TxContext<'_, C>, entries: &'a [Entry]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (reset, deltas) = split_at_reset(entries);
            for event in self.format.commit(deltas, Age::Current).await?.into_events(reset) {
                self.owner.record_captured(tx, &event);
            }
            if let Some(listeners) = &self.owner.listeners {
                let mut history = Vec::with_capacity(entries.len());
                for entry in entries {
                    history.push(self.record(entry, &listeners.to_json).await?);
                }
                if history.iter().any(|recorded| matches!(recorded, Recorded::Gap(_))) {
                    let why = "its listeners cannot be told what changed, since the triggers do not fit the table: \
                               try again, and if this lasts, run `flowstore check`";
                    return Err(Error::new(Kind::Retryable, why).in_store(self.name()));
                }
                listeners.captured(tx, self.name(), &history);
            }
            Ok(())
        })
    }

    fn describe<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, Result<Option<Recorded>>> {
        Box::pin(async move {
            let Some(to_json) = &self.to_json else { return Ok(None) };
            self.record(entry, to_json).await.map(Some)
        })
    }

    fn drop_keys(&self, entries: &[Entry]) {
        drop_keys(&self.owner.dispatcher, &self.format, entries);
    }

    fn drop_all(&self) {
        self.owner.dispatcher.hot_set.clear(Clear::Gap);
    }

    fn reread(&self) {
        self.owner.dispatcher.reread_all(Clear::Reset);
    }

    fn reset(&self) {
        self.owner.dispatcher.follow(&StoreEvent::Reset);
    }
}
