use std::sync::Arc;

use derive_where::derive_where;
use serde::de::{self, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};

use super::{Result, Version};

/// A delta: one key's change.
///
/// Its JSON is `{"type":"upsert","key":…,"value":…,"version":7}` or
/// `{"type":"removed","key":…,"version":9}`, as the Kotlin FlowStore exchanges it. On reading,
/// fields may come in any order and unknown ones are ignored.
#[derive_where(Clone; K)]
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum VersionedMapEvent<K, V> {
    /// The key was created or replaced.
    Upsert {
        /// The key.
        key: K,
        /// Its whole new value.
        value: Arc<V>,
        /// The version of the write.
        version: Version,
    },
    /// The key was removed.
    Removed {
        /// The key.
        key: K,
        /// The version of the removal.
        version: Version,
    },
}

impl<K, V> VersionedMapEvent<K, V> {
    /// The key that changed.
    pub fn key(&self) -> &K {
        let (Self::Upsert { key, .. } | Self::Removed { key, .. }) = self;
        key
    }

    /// The new value, or `None` for a removal.
    pub fn value(&self) -> Option<&Arc<V>> {
        match self {
            Self::Upsert { value, .. } => Some(value),
            Self::Removed { .. } => None,
        }
    }

    /// The version of the change.
    pub fn version(&self) -> Version {
        let (Self::Upsert { version, .. } | Self::Removed { version, .. }) = self;
        *version
    }

    pub(crate) fn new(key: K, value: Option<Arc<V>>, version: Version) -> Self {
        match value {
            Some(value) => Self::Upsert { key, value, version },
            None => Self::Removed { key, version },
        }
    }
}

// A derived tagged enum would buffer the fields, which breaks 128-bit integers and maps with
// integer keys, and would not name the field that is wrong.
#[derive(Deserialize)]
#[serde(bound = "K: Deserialize<'de>, V: Deserialize<'de>")]
struct Fields<K, V> {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default, deserialize_with = "present")]
    key: Option<K>,
    #[serde(default, deserialize_with = "present")]
    value: Option<V>,
    version: VersionField,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum VersionField {
    Integer(i64),
    Other(IgnoredAny),
}

/// Tells a field that is `null` from one that is missing.
fn present<'de, T: Deserialize<'de>, D: Deserializer<'de>>(field: D) -> Result<Option<T>, D::Error> {
    T::deserialize(field).map(Some)
}

impl<'de, K: Deserialize<'de>, V: Deserialize<'de>> Deserialize<'de> for VersionedMapEvent<K, V> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let fields = Fields::<K, V>::deserialize(deserializer)?;
        let VersionField::Integer(version) = fields.version else {
            return Err(de::Error::custom("field `version` must be a 64-bit integer"));
        };
        let key = fields.key.ok_or_else(|| de::Error::missing_field("key"))?;
        let value = match fields.kind.as_str() {
            "upsert" => Some(Arc::new(fields.value.ok_or_else(|| de::Error::missing_field("value"))?)),
            "removed" => None,
            other => {
                let message = format!("field `type` must be \"upsert\" or \"removed\", not {other:?}");
                return Err(de::Error::custom(message));
            }
        };
        Ok(Self::new(key, value, Version::new(version)))
    }
}
