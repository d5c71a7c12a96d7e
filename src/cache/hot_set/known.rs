use std::sync::Arc;

use derive_where::derive_where;

use crate::{Loaded, Result, Version, Versioned, VersionedMapEvent};

/// What is known of a key: a value, a tombstone, or, with no version, that it has no row.
#[derive_where(Clone)]
pub(crate) struct Known<V> {
    pub value: Option<Arc<V>>,
    pub version: Option<Version>,
}

impl<V> Known<V> {
    pub const ABSENT: Self = Self { value: None, version: None };

    pub fn of_delta<K>(delta: &VersionedMapEvent<K, V>) -> Self {
        Self { value: delta.value().cloned(), version: Some(delta.version()) }
    }

    pub fn of_entry(entry: Versioned<V>) -> Self {
        Self { value: Some(entry.value), version: Some(entry.version) }
    }

    /// What is stored under this very key.
    pub fn of_load(loaded: Loaded<V>) -> Result<Self> {
        match loaded {
            Loaded::Removed(version) => Ok(Self { value: None, version: Some(version) }),
            Loaded::Respelled(_) => Ok(Self::ABSENT),
            other => Ok(other.into_entry()?.map_or(Self::ABSENT, Self::of_entry)),
        }
    }

    pub fn into_entry(self) -> Option<Versioned<V>> {
        Some(Versioned { value: self.value?, version: self.version? })
    }

    /// Becomes `other` if that is newer. Only for states whose order is known.
    pub fn advance(&mut self, other: &Self) {
        if other.version > self.version {
            *self = other.clone();
        }
    }
}
