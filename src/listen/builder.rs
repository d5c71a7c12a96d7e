//! Change sets made by hand, for testing listeners.

use std::collections::BTreeMap;
use std::sync::Arc;

use derive_where::derive_where;
use serde::Serialize;
use serde_json::Value;

use super::to_json::to_json;
use super::{ChangeFilter, ChangeSet, RawChange, Recorded};
use crate::Result;

/// Makes the [`ChangeSet`] that a transaction with these writes would give, to test a listener
/// without a store. The writes are netted, compared and filtered by the same code.
///
/// ```
/// use flowstore::listen::{ChangeFilter, ChangeSet};
/// use serde_json::json;
///
/// let changes = ChangeSet::builder()
///     .update("users", "alice", json!({"age": 34}), json!({"age": 47}))
///     .create("users", "bob", json!({"age": 1}))
///     .delete("users", "bob", json!({"age": 1}))
///     .metadata("actor", "admin")
///     .build(&ChangeFilter::new())?;
///
/// let [alice] = changes.changes() else { panic!("bob came and went") };
/// assert_eq!(alice.properties()[0].to_string(), "age: 34 => 47");
/// assert_eq!(changes.metadata("actor"), Some("admin"));
/// # Ok::<(), flowstore::Error>(())
/// ```
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use]
pub struct ChangeSetBuilder {
    writes: Vec<Result<Recorded>>,
    metadata: BTreeMap<String, String>,
}

impl ChangeSet {
    /// Starts a set of your own making, for a listener's tests.
    pub fn builder() -> ChangeSetBuilder {
        ChangeSetBuilder { writes: Vec::new(), metadata: BTreeMap::new() }
    }
}

impl ChangeSetBuilder {
    /// Writes a key that had no value.
    pub fn create(self, store: &str, key: impl Serialize, new: impl Serialize) -> Self {
        self.write(store, to_json(&key), None, Some(to_json(&new)))
    }

    /// Replaces a value.
    pub fn update<V: Serialize>(self, store: &str, key: impl Serialize, old: V, new: V) -> Self {
        self.write(store, to_json(&key), Some(to_json(&old)), Some(to_json(&new)))
    }

    /// Removes a value.
    pub fn delete(self, store: &str, key: impl Serialize, old: impl Serialize) -> Self {
        self.write(store, to_json(&key), Some(to_json(&old)), None)
    }

    /// Empties a store, as `TRUNCATE` does.
    pub fn truncate(mut self, store: &str) -> Self {
        self.writes.push(Ok(Recorded::Truncation(store.into())));
        self
    }

    /// Attaches a fact, as [`set_metadata`](crate::TxContext::set_metadata) does.
    pub fn metadata(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(name.into(), value.into());
        self
    }

    /// The set that a listener with this filter would get.
    ///
    /// # Errors
    /// A key or value does not serialize as JSON.
    pub fn build(self, filter: &ChangeFilter) -> Result<ChangeSet> {
        let writes: Vec<Recorded> = self.writes.into_iter().collect::<Result<_>>()?;
        Ok(ChangeSet::net(&writes, filter, &self.metadata))
    }

    fn write(
        mut self,
        store: &str,
        key: Result<Value>,
        old: Option<Result<Value>>,
        new: Option<Result<Value>>,
    ) -> Self {
        let change = key
            .and_then(|key| Ok(RawChange { store: store.into(), key, old: old.transpose()?, new: new.transpose()? }));
        self.writes.push(change.map(Arc::new).map(Recorded::Change).map_err(|error| error.in_store(store)));
        self
    }
}
