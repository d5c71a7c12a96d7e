use std::fmt;
use std::hash::Hash;
use std::sync::Arc;

use derive_where::derive_where;
use serde::{Deserialize, Serialize};

/// Orders the writes to one key: a later commit has a higher version. Versions may skip numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Version(i64);

impl Version {
    /// The version with this number.
    pub const fn new(number: i64) -> Self {
        Self(number)
    }

    /// This version's number.
    pub const fn get(self) -> i64 {
        self.0
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::str::FromStr for Version {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        text.parse().map(Self).map_err(|_| crate::Error::invalid("a version is a 64-bit integer"))
    }
}

/// A value and the version that it was written at. Serializes as `{"value":…,"version":N}`.
#[derive_where(Clone)]
#[derive(Debug, PartialEq, Eq, Serialize)]
pub struct Versioned<V> {
    pub(crate) value: Arc<V>,
    pub(crate) version: Version,
}

impl<V> Versioned<V> {
    /// Pairs a value with its version.
    pub fn new(value: V, version: Version) -> Self {
        Self { value: Arc::new(value), version }
    }

    /// The value.
    pub fn value(&self) -> &Arc<V> {
        &self.value
    }

    /// The version.
    pub fn version(&self) -> Version {
        self.version
    }
}
