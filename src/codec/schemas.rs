//! What a codec may ask of the database that a store opens in.

use std::sync::Arc;

use derive_where::derive_where;
use futures::future::BoxFuture;

use crate::Result;

/// A store that is being opened, as its [`Codec`](super::Codec) sees it.
#[derive_where(Debug)]
#[cfg_attr(not(feature = "avro"), expect(dead_code))]
pub struct Opening {
    pub(crate) store: Arc<str>,
    /// `None` for a broker's feed, which has no database.
    #[derive_where(skip)]
    pub(crate) schemas: Option<Arc<dyn SchemaStore>>,
    /// False for the old side of a migration, and for a feed.
    pub(crate) writes: bool,
    /// Fingerprints of the stored schemas that a migration reads, so that the new schema need not.
    pub(crate) migrated: Vec<u64>,
}

impl Opening {
    /// The store's name.
    pub fn store(&self) -> &str {
        &self.store
    }
}

pub(crate) struct StoredSchema {
    pub id: String,
    pub definition: String,
}

/// One store's schemas.
#[cfg_attr(not(feature = "avro"), expect(dead_code))]
pub(crate) trait SchemaStore: Send + Sync {
    /// Oldest first.
    fn list(&self) -> BoxFuture<'_, Result<Vec<StoredSchema>>>;

    /// Adds the schema at this position. False if someone else took it first.
    fn add(&self, position: usize, schema: StoredSchema) -> BoxFuture<'_, Result<bool>>;
}
