//! How values become bytes, and how old bytes become today's values.

#[cfg(feature = "avro")]
pub mod avro;
pub(crate) mod columns;
pub(crate) mod format;
#[cfg(feature = "fory")]
mod fory;
mod json;
mod migration;
pub(crate) mod row;
mod schemas;
pub(crate) mod shape;
pub(crate) mod walk;

#[cfg(feature = "fory")]
pub use self::fory::Fory;
use crate::{Error, Result};
pub use json::Json;
pub use migration::Migration;
pub use schemas::Opening;
pub(crate) use schemas::{SchemaStore, StoredSchema};

/// Turns a store's values into bytes and back. Keys are always JSON, whatever the codec.
pub trait Codec<V>: Send + Sync + 'static {
    /// Stored with each value, so it must never change: ASCII letters, digits and `._-+/`.
    /// `json`, `row`, `avro` and `fory` are taken.
    fn name(&self) -> &str;

    /// Encodes a value. The store decodes it again before writing, and publishes that.
    fn encode(&self, value: &V) -> Result<Vec<u8>>;

    /// Decodes a value. Answer bad bytes with [`Error::undecodable`], which fails that key alone.
    /// After any other error, or 30 seconds with no answer, this store's follower waits and tries again.
    fn decode(&self, stored: Stored<'_>) -> impl Future<Output = Result<V>> + Send;

    /// Runs as a store opens, and can refuse it. A codec that wraps another passes this on.
    fn open(&self, _store: &mut Opening) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }
}

/// A value's bytes, and the name of the codec that wrote them.
#[derive(Clone, Copy, Debug)]
pub struct Stored<'a> {
    codec: &'a str,
    bytes: &'a [u8],
}

impl<'a> Stored<'a> {
    /// Bytes that this codec wrote.
    pub fn new(codec: &'a str, bytes: &'a [u8]) -> Self {
        Self { codec, bytes }
    }

    /// The bytes.
    ///
    /// # Errors
    /// Undecodable, if a codec of another name wrote them.
    pub fn written_by(self, codec: &str) -> Result<&'a [u8]> {
        if self.codec == codec {
            return Ok(self.bytes);
        }
        Err(Error::undecodable(format!("it was written by the codec {:?}, not {codec:?}", self.codec)))
    }
}
