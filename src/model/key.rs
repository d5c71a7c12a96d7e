//! What a key needs, and what a load finds for one.

use std::hash::Hash;

use super::{Error, Result, Version, Versioned};

/// What a key type needs. Implemented for every type that has these traits.
pub trait Key: Eq + Hash + Clone + Send + Sync + 'static {}

impl<T: Eq + Hash + Clone + Send + Sync + 'static> Key for T {}

/// What a load found for one key.
#[derive(Debug)]
#[non_exhaustive]
pub enum Loaded<V> {
    /// The key has a value.
    Present(Versioned<V>),
    /// The key names a row that is stored under another spelling, as `TEA` may name `tea`. Its deltas have that
    /// spelling, so this answer is not cached.
    Respelled(Versioned<V>),
    /// The key was removed at this version.
    Removed(Version),
    /// There is no row. This has no version, so it is neither older nor newer than any delta.
    Absent,
    /// This key cannot be read, though others in the same batch can.
    Failed(Error),
}

impl<V> Loaded<V> {
    pub(crate) fn failure(&self) -> Option<&Error> {
        if let Self::Failed(error) = self { Some(error) } else { None }
    }

    pub(crate) fn into_entry(self) -> Result<Option<Versioned<V>>> {
        match self {
            Self::Present(entry) | Self::Respelled(entry) => Ok(Some(entry)),
            Self::Removed(_) | Self::Absent => Ok(None),
            Self::Failed(error) => Err(error),
        }
    }
}
