//! A store as its database's transactions see it: it takes what its triggers logged, and tells its listeners.

use std::collections::HashSet;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use serde_json::Value;

use crate::codec::format::{Age, Format};
use crate::hub::{Hub, Receiver, of_type};
use crate::listen::{RawChange, Recorded, ToJson};
use crate::model::{Entry, Kind, ParticipantId, RawValue, split_at_reset};
use crate::store::Owner;
use crate::{Error, Key, Result, TxContext};

/// One open handle.
pub(crate) struct OpenStore<C> {
    pub name: Arc<str>,
    pub is_adopted: bool,
    pub is_listened: bool,
    /// Those that a write through another handle would go around.
    pub(super) listeners: HashSet<ParticipantId>,
    /// Gone as soon as the store's last clone is, whatever a transaction or the hub still holds.
    pub(super) handle: Weak<()>,
    pub recorder: Box<dyn AnyRecorder<C>>,
}

impl<C: 'static> Receiver for OpenStore<C> {
    fn store(&self) -> &str {
        &self.name
    }

    fn is_of_table(&self) -> bool {
        self.is_adopted
    }
}

impl<C: 'static> OpenStore<C> {
    pub fn adopted(hub: &Hub) -> Vec<Arc<Self>> {
        of_type(hub.of_tables())
    }

    /// Refuses a second handle that could not be kept in step with the `others`.
    pub(super) fn admit(&self, others: &[Arc<Self>], has_log: bool) -> Result<()> {
        let mut others = others.iter().filter(|other| other.handle.strong_count() > 0).peekable();
        if !has_log && others.peek().is_some() {
            return Err(Error::invalid("it is open already; without the change log, clone that handle"));
        }
        if others.any(|other| other.listeners != self.listeners) {
            return Err(Error::invalid(
                "it is open already with other listeners, which this handle's writes would go around: \
                 clone that handle, or give both the same `Listener`",
            ));
        }
        Ok(())
    }
}

/// A [`Recorder`], whatever its types.
pub(crate) trait AnyRecorder<C>: Send + Sync {
    /// Takes what its triggers logged in a transaction that is about to commit.
    fn capture<'a>(&'a self, tx: &'a mut TxContext<'_, C>, entries: &'a [Entry]) -> BoxFuture<'a, Result<()>>;

    /// An entry as listeners see it, or `None` if this handle did not ask for old values.
    fn describe<'a>(&'a self, entry: &'a Entry) -> BoxFuture<'a, Result<Option<Recorded>>>;
}

pub(super) struct Recorder<K, V, C> {
    pub owner: Arc<Owner<K, V, C>>,
    pub format: Arc<Format<K, V>>,
    pub to_json: Option<ToJson<K, V>>,
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Recorder<K, V, C> {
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

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> AnyRecorder<C> for Recorder<K, V, C> {
    fn capture<'a>(&'a self, tx: &'a mut TxContext<'_, C>, entries: &'a [Entry]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let (reset, deltas) = split_at_reset(entries);
            for event in self.format.commit(deltas, Age::Current).await?.into_events(reset) {
                self.owner.record_captured(tx, &event);
            }
            if let Some(listeners) = &self.owner.listeners {
                let mut history = Vec::with_capacity(entries.len());
                for entry in entries.iter().filter(|entry| !matches!(entry, Entry::Touch { .. })) {
                    history.push(self.record(entry, &listeners.to_json).await?);
                }
                if history.iter().any(|recorded| matches!(recorded, Recorded::Gap(_))) {
                    let why = "its listeners cannot be told what changed, since the triggers do not fit the table: \
                               try again, and if this lasts, run `flowstore check`";
                    return Err(Error::new(Kind::Retryable, why).in_store(&self.format.store));
                }
                listeners.captured(tx, &self.format.store, &history);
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
}
