use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ::fory::{Reader, Serializer};
use derive_where::derive_where;

use super::{Codec, Stored};
use crate::model::Kind;
use crate::{Error, Result};

const NAME: &str = "fory";

/// Apache Fory's cross-language, compatible mode, for types that derive `ForyStruct`.
///
/// Recursive types are unsupported: the `fory` crate does not bound their depth. The Kotlin
/// FlowStore's Java-only Fory mode is a different format.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[derive(Clone)]
pub struct Fory(Arc<::fory::Fory>);

impl Fory {
    /// `register` names your types, as in `|fory| fory.register_by_name::<Account>("bank.Account")`.
    ///
    /// # Errors
    /// That of `register`.
    pub fn new(register: impl FnOnce(&mut ::fory::Fory) -> Result<(), ::fory::Error>) -> Result<Self> {
        // Room for the largest value that a store takes, and a model that changes for years.
        let builder = ::fory::Fory::builder().max_graph_memory_bytes(512 << 20).max_schema_versions_per_type(256);
        let mut fory = builder.max_average_schema_versions_per_type(256).xlang(true).compatible(true).build();
        register(&mut fory).map_err(|error| Error::invalid(format!("cannot register a Fory type: {error}")))?;
        Ok(Self(Arc::new(fory)))
    }
}

impl<V: Serializer<Target = V>> Codec<V> for Fory {
    fn name(&self) -> &str {
        NAME
    }

    fn encode(&self, value: &V) -> Result<Vec<u8>> {
        self.0
            .serialize(value)
            .map_err(|error| Error::new(Kind::Invalid, format!("does not encode with Fory: {error}")))
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<V> {
        let bytes = stored.written_by(NAME)?;
        let mut reader = Reader::new(bytes);
        let read = catch_unwind(AssertUnwindSafe(|| self.0.deserialize_from(&mut reader)));
        let value = read
            .map_err(|_| Error::undecodable("Fory panicked on it"))?
            .map_err(|error| Error::undecodable(error.to_string()))?;
        match bytes.len().saturating_sub(reader.get_cursor()) {
            0 => Ok(value),
            left => Err(Error::undecodable(format!("{left} bytes follow the value"))),
        }
    }
}

/// Defines a Fory struct for whole deltas, for a transport of your own, with `From` to and from
/// [`VersionedMapEvent`](crate::VersionedMapEvent). Its fields are `key`, `value` (null in a
/// removal) and `version` (`int64`). Register and encode it like any value.
///
/// It is a macro because the `fory` crate numbers types crate by crate, and refuses to register
/// two with one number.
///
/// ```
/// use flowstore::codec::{Codec, Fory};
/// use flowstore::{Version, VersionedMapEvent};
///
/// flowstore::fory_delta!(ScoreDelta, String, i64);
///
/// let fory = Fory::new(|fory| fory.register_by_name::<ScoreDelta>("game.ScoreDelta"))?;
/// let removal = VersionedMapEvent::Removed { key: "alice".into(), version: Version::new(9) };
/// let bytes = fory.encode(&ScoreDelta::from(removal))?;
/// # flowstore::Result::<()>::Ok(())
/// ```
#[macro_export]
macro_rules! fory_delta {
    ($visibility:vis $name:ident, $key:ident, $value:ident) => {
        /// A delta in Fory.
        #[derive(::fory::ForyStruct)]
        $visibility struct $name {
            key: $key,
            value: Option<$value>,
            version: i64,
        }

        impl ::std::convert::From<$crate::VersionedMapEvent<$key, $value>> for $name {
            fn from(delta: $crate::VersionedMapEvent<$key, $value>) -> Self {
                let value = delta.value().map(|value| <$value as ::std::clone::Clone>::clone(value));
                Self { key: ::std::clone::Clone::clone(delta.key()), value, version: delta.version().get() }
            }
        }

        impl ::std::convert::From<$name> for $crate::VersionedMapEvent<$key, $value> {
            fn from($name { key, value, version }: $name) -> Self {
                let version = $crate::Version::new(version);
                match value {
                    Some(value) => Self::Upsert { key, value: ::std::sync::Arc::new(value), version },
                    None => Self::Removed { key, version },
                }
            }
        }
    };
}
