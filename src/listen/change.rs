use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::levels::Levels;
use super::{ChangeFilter, PropertyChange};
use crate::model::ParticipantId;
use crate::{Error, Result};

/// What happened to an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    /// It had no value before.
    Created,
    /// It had a value before and after.
    Updated,
    /// It has no value after.
    Deleted,
}

/// One entry's change. Keys and values are as serde gives them, after the listener's filter.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    pub(super) store: Arc<str>,
    pub(super) kind: ChangeKind,
    pub(super) key: Value,
    pub(super) old: Option<Value>,
    pub(super) new: Option<Value>,
    pub(super) properties: Vec<PropertyChange>,
    #[serde(skip)]
    pub(super) levels: Levels,
}

impl Change {
    /// The store's name.
    pub fn store(&self) -> &str {
        &self.store
    }

    /// Created, updated or deleted.
    pub fn kind(&self) -> ChangeKind {
        self.kind
    }

    /// The key.
    pub fn key(&self) -> &Value {
        &self.key
    }

    /// The value before; `None` for a create, and null if it did not decode.
    pub fn old_value(&self) -> Option<&Value> {
        self.old.as_ref()
    }

    /// The value after; `None` for a delete, and null if it did not decode.
    pub fn new_value(&self) -> Option<&Value> {
        self.new.as_ref()
    }

    /// The key as your own type.
    ///
    /// # Errors
    /// Undecodable, if it is not a `K`.
    pub fn key_as<K: DeserializeOwned>(&self) -> Result<K> {
        self.decode(&self.key, "the key")
    }

    /// The value before, as your own type; `None` for a create.
    ///
    /// It is read from [`old_value`](Self::old_value), so it shows nothing that the filter hides.
    /// `V` may be any type that fits, such as a struct of just the fields that you need.
    ///
    /// # Errors
    /// Undecodable, with the field's path: the value is not a `V`, or the filter has ignored or
    /// redacted a field that `V` needs.
    pub fn old_as<V: DeserializeOwned>(&self) -> Result<Option<V>> {
        self.old.as_ref().map(|old| self.decode(old, "the old value")).transpose()
    }

    /// The value after, as your own type; `None` for a delete.
    ///
    /// # Errors
    /// As for [`old_as`](Self::old_as).
    pub fn new_as<V: DeserializeOwned>(&self) -> Result<Option<V>> {
        self.new.as_ref().map(|new| self.decode(new, "the new value")).transpose()
    }

    fn decode<T: DeserializeOwned>(&self, json: &Value, what: &str) -> Result<T> {
        serde_path_to_error::deserialize(json).map_err(|error| {
            let error = Error::undecodable(error).context(format!("{what}, as the listener sees it"));
            error.in_store(&self.store).at_key(&self.key.to_string())
        })
    }

    /// The properties that differ, sorted by path. A create goes from null, and a delete to null.
    pub fn properties(&self) -> &[PropertyChange] {
        &self.properties
    }

    /// The change of the property with this path, such as `age` or `address.city`.
    ///
    /// The path may be at any level, though [`properties`](Self::properties) lists each difference once:
    /// - A change of `address.city` is a change of `address`.
    /// - Through an array, as in `cards.limit`, the values are arrays of each item's field.
    /// - Inside a redacted field, the values are redacted.
    pub fn property(&self, path: &str) -> Option<&PropertyChange> {
        let listed = || self.properties.iter();
        listed().find(|property| property.path() == path).or_else(|| {
            // Spares the search for a property that has nothing to do with the change.
            listed().find(|property| property.path().starts_with(path) || path.starts_with(property.path()))?;
            self.levels.find(path, [&self.old, &self.new].map(|value| value.as_ref().unwrap_or(&Value::Null)))
        })
    }
}

/// One transaction's changes, net per key: a create and an update are one create, and a create
/// and a delete are nothing, as is an update that changed no property.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct ChangeSet {
    changes: Vec<Change>,
    truncated: Vec<Arc<str>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    incomplete: Vec<Arc<str>>,
    metadata: BTreeMap<String, String>,
}

impl ChangeSet {
    /// Every change, in the order in which the keys were first written.
    pub fn changes(&self) -> &[Change] {
        &self.changes
    }

    /// The entries that were created.
    pub fn created(&self) -> impl Iterator<Item = &Change> {
        self.of_kind(ChangeKind::Created)
    }

    /// The entries that were updated.
    pub fn updated(&self) -> impl Iterator<Item = &Change> {
        self.of_kind(ChangeKind::Updated)
    }

    /// The entries that were deleted.
    pub fn deleted(&self) -> impl Iterator<Item = &Change> {
        self.of_kind(ChangeKind::Deleted)
    }

    /// Stores emptied by `TRUNCATE`, which names no rows. Their changes here came after it.
    pub fn truncated(&self) -> impl Iterator<Item = &str> {
        self.truncated.iter().map(|store| &**store)
    }

    /// Stores with changes that the log cannot describe, as after a change of their table's schema.
    /// Only the change stream's sets have any: with listeners in it, such a transaction fails.
    pub fn incomplete(&self) -> impl Iterator<Item = &str> {
        self.incomplete.iter().map(|store| &**store)
    }

    /// What the caller attached with [`set_metadata`](crate::TxContext::set_metadata). It is not
    /// in the change log.
    pub fn metadata(&self, name: &str) -> Option<&str> {
        self.metadata.get(name).map(String::as_str)
    }

    /// Whether nothing changed. Listeners never get such a set.
    pub fn is_empty(&self) -> bool {
        self.changes.is_empty() && self.truncated.is_empty() && self.incomplete.is_empty()
    }

    fn of_kind(&self, kind: ChangeKind) -> impl Iterator<Item = &Change> {
        self.changes.iter().filter(move |change| change.kind == kind)
    }

    pub(crate) fn net(history: &[Recorded], filter: &ChangeFilter, metadata: &BTreeMap<String, String>) -> Self {
        Self::net_of_tables(history.iter().map(|recorded| (None, recorded)), filter, metadata)
    }

    pub(super) fn net_of_tables<'a>(
        history: impl Iterator<Item = (CustomTable, &'a Recorded)>,
        filter: &ChangeFilter,
        metadata: &BTreeMap<String, String>,
    ) -> Self {
        let (mut truncated, mut incomplete) = (Vec::<Arc<str>>::new(), Vec::new());
        let mut spans: Vec<Option<(&RawChange, &RawChange)>> = Vec::new();
        let mut by_store: HashMap<(CustomTable, &str), HashMap<&Value, usize>> = HashMap::default();
        for (table, recorded) in history.filter(|(_, recorded)| filter.admits_store(recorded.store())) {
            match recorded {
                Recorded::Change(change) => {
                    let index =
                        *by_store.entry((table, &change.store)).or_default().entry(&change.key).or_insert(spans.len());
                    match spans.get_mut(index) {
                        Some(Some((_, last))) => *last = change,
                        _ => spans.push(Some((change, change))),
                    }
                }
                Recorded::Gap(store) if incomplete.contains(store) => {}
                Recorded::Gap(store) => incomplete.push(Arc::clone(store)),
                Recorded::Truncation(store) => {
                    by_store
                        .remove(&(table, &**store))
                        .into_iter()
                        .flatten()
                        .for_each(|(_, index)| spans[index] = None);
                    if !truncated.contains(store) {
                        truncated.push(Arc::clone(store));
                    }
                }
            }
        }
        let changes = spans.into_iter().flatten().filter_map(|(first, last)| filter.describe(first.old.as_ref(), last));
        Self { changes: changes.collect(), truncated, incomplete, metadata: metadata.clone() }
    }
}

/// Tells apart stores over the user's own writers, whose names may be equal. Otherwise a create in
/// one and a delete in another would net to nothing. `None` in a database, where the name is enough.
pub(super) type CustomTable = Option<ParticipantId>;

/// One write, before any filter.
pub(crate) struct RawChange {
    pub store: Arc<str>,
    pub key: Value,
    pub old: Option<Value>,
    pub new: Option<Value>,
}

#[derive(Clone)]
pub(crate) enum Recorded {
    Change(Arc<RawChange>),
    Truncation(Arc<str>),
    /// The store changed in a way that the log does not tell.
    Gap(Arc<str>),
}

impl Recorded {
    pub(super) fn store(&self) -> &str {
        match self {
            Self::Change(change) => &change.store,
            Self::Truncation(store) | Self::Gap(store) => store,
        }
    }
}
