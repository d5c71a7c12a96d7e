//! The rows that have one value of an index.

use std::fmt;
use std::sync::Arc;

use foldhash::HashMap;

use super::live::Lease;

/// The rows that have one value of an [`Index`](super::Index), in the order of their keys.
///
/// Two are equal if their rows were stored alike.
pub struct Group<K, V> {
    pub(super) rows: Arc<[Arc<GroupRow<K, V>>]>,
    /// The sum of its rows' digests.
    digest: u64,
    /// It has just the rows whose value is its own by Rust's `==`. Otherwise SQL's `=` may take in others,
    /// as it does in a case-blind column, and any change of the table may matter.
    pub(super) is_exact: bool,
    /// Keeps its next states coming.
    pub(super) lease: Option<Arc<Lease>>,
}

/// A row's key as it is stored. Two rows can have one key in Rust, as a UUID's text in two cases does.
pub(super) type StoredKey = Arc<str>;

pub(crate) struct GroupRow<K, V> {
    pub stored_key: StoredKey,
    pub key: K,
    pub value: Arc<V>,
    /// A hash of the row as it is stored.
    pub digest: u64,
    /// Sorts as SQL sorts the key. `None` where only the database knows that order, as under a language's collation.
    pub order: Option<Box<[KeyPart]>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyPart {
    Integer(i64),
    Text(String),
    Bytes(Vec<u8>),
}

/// The group of each value that was asked for, in order.
pub(super) type GroupList<K, V> = Vec<Arc<Group<K, V>>>;

/// Each changed key's row, or `None` if it has left the group.
pub(super) type Patch<K, V> = HashMap<StoredKey, Option<Arc<GroupRow<K, V>>>>;

impl<K, V> Group<K, V> {
    pub(crate) fn new(rows: Vec<Arc<GroupRow<K, V>>>, is_exact: bool) -> Self {
        let digest = rows.iter().fold(0, |sum: u64, row| sum.wrapping_add(row.digest));
        Self { rows: rows.into(), digest, is_exact, lease: None }
    }

    pub(super) fn with_lease(&self, lease: Option<Arc<Lease>>) -> Self {
        Self { rows: Arc::clone(&self.rows), lease, ..*self }
    }

    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// Whether no row has the value.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    /// Each row, with its key.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> + ExactSizeIterator + Clone {
        self.rows.iter().map(|row| (&row.key, &*row.value))
    }

    /// `None` if a row joins it at a place that only the database knows.
    pub(super) fn patched(&self, mut patch: Patch<K, V>) -> Option<Self> {
        let mut rows = Vec::with_capacity(self.len() + patch.len());
        let patched =
            |row: &Arc<GroupRow<K, V>>| patch.remove(&row.stored_key).unwrap_or_else(|| Some(Arc::clone(row)));
        rows.extend(self.rows.iter().filter_map(patched));
        let kept = rows.len();
        rows.extend(patch.into_values().flatten());
        if rows.len() > kept.max(1) {
            rows.iter().all(|row| row.order.is_some()).then_some(())?;
            // It merges two sorted runs, in linear time.
            rows.sort_by(|a, b| a.order.cmp(&b.order));
        }
        Some(Self::new(rows, self.is_exact))
    }
}

impl<K, V> PartialEq for Group<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Group<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
