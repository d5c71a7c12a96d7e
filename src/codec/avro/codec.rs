use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::compatibility::check;
#[cfg(feature = "confluent")]
use super::confluent::Registry;
use super::{AvroSchema, Compatibility};
use crate::codec::schemas::{SchemaStore, StoredSchema};
use crate::codec::{Codec, Opening, Stored};
use crate::{Error, Result};

const NAME: &str = "avro";
const SINGLE_OBJECT: [u8; 2] = [0xC3, 0x01];

/// The Avro codec. Each value names its writer's schema, and is resolved to this one.
///
/// By default values are in Avro's single-object encoding, and schemas are kept in the store's
/// database. Opening a store checks this schema against all those stored before it. Clones share
/// what they have learned, so a broker's feed can take a clone of its store's codec.
#[derive(Clone)]
#[must_use]
pub struct Avro {
    schema: AvroSchema,
    compatibility: Compatibility,
    embedded: Arc<RwLock<Embedded>>,
    #[cfg(feature = "confluent")]
    registry: Option<Arc<Registry>>,
}

#[derive(Default)]
struct Embedded {
    by_fingerprint: HashMap<u64, AvroSchema>,
    by_store: HashMap<Arc<str>, Arc<dyn SchemaStore>>,
}

impl Avro {
    /// Reads and writes values of this schema.
    pub fn new(schema: AvroSchema) -> Self {
        Self {
            schema,
            compatibility: Compatibility::default(),
            embedded: Arc::default(),
            #[cfg(feature = "confluent")]
            registry: None,
        }
    }

    /// What opening a store requires of this schema. The default is full compatibility.
    pub fn compatibility(self, compatibility: Compatibility) -> Self {
        Self { compatibility, ..self }
    }

    /// Knows another writer's schema beforehand, for a consumer with no database to ask.
    pub fn with_writer(self, schema: AvroSchema) -> Self {
        self.embedded.write().by_fingerprint.insert(schema.fingerprint(), schema);
        self
    }

    /// Writes the Confluent wire format, and keeps schemas under this subject in a
    /// Confluent-compatible registry. Values written in the default way stay readable.
    #[cfg(feature = "confluent")]
    pub fn confluent(self, registry: super::SrSettings, subject: impl Into<String>) -> Self {
        Self { registry: Some(Arc::new(Registry::new(registry, subject.into()))), ..self }
    }

    async fn stored_in(&self, table: &dyn SchemaStore) -> Result<Vec<AvroSchema>> {
        let stored = table.list().await?.into_iter().map(|stored| {
            AvroSchema::parse([stored.definition])
                .map_err(|error| error.context(format!("the stored schema {}", stored.id)))
        });
        let stored = stored.collect::<Result<Vec<_>>>()?;
        self.embedded.write().by_fingerprint.extend(stored.iter().map(|schema| (schema.fingerprint(), schema.clone())));
        Ok(stored)
    }

    async fn writer(&self, fingerprint: u64) -> Result<AvroSchema> {
        if fingerprint == self.schema.fingerprint() {
            return Ok(self.schema.clone());
        }
        let known = || self.embedded.read().by_fingerprint.get(&fingerprint).cloned();
        if known().is_none() {
            let tables: Vec<_> = self.embedded.read().by_store.values().cloned().collect();
            for table in tables {
                self.stored_in(&*table).await?;
            }
        }
        known().ok_or_else(|| Error::undecodable(format!("no schema with the fingerprint {fingerprint:016x} is known")))
    }

    fn is_among(&self, schemas: &[AvroSchema]) -> bool {
        schemas.iter().any(|other| other.means_the_same_as(&self.schema))
    }

    /// Checks this schema against those before it, or for the old side of a migration, notes which
    /// of them it reads.
    fn admit(&self, stored: &[AvroSchema], is_new: bool, store: &mut Opening) -> Result<()> {
        if !store.writes {
            let readable =
                stored.iter().filter(|old| check(&self.schema, [*old], Compatibility::Backward, is_new).is_ok());
            store.migrated.extend(readable.map(AvroSchema::fingerprint));
            return Ok(());
        }
        // A build that is rolled back to must still open, whatever came after it.
        let earlier = stored.iter().take_while(|old| !old.means_the_same_as(&self.schema));
        let earlier = earlier.filter(|old| !store.migrated.contains(&old.fingerprint()));
        check(&self.schema, earlier, self.compatibility, is_new)
    }

    async fn open_embedded(&self, table: &dyn SchemaStore, store: &mut Opening) -> Result<()> {
        loop {
            let stored = self.stored_in(table).await?;
            let is_new = !self.is_among(&stored);
            self.admit(&stored, is_new, store)?;
            if !is_new || !store.writes {
                return Ok(());
            }
            if stored.iter().any(|old| old.fingerprint() == self.schema.fingerprint()) {
                return Err(Error::invalid(
                    "the schema differs from a stored one only in logical types, so their values could not be told apart: \
                     add a field with a default as well",
                ));
            }
            let own =
                StoredSchema { id: format!("{:016x}", self.schema.fingerprint()), definition: self.schema.to_string() };
            if table.add(stored.len(), own).await? {
                return Ok(());
            }
        }
    }
}

impl<V: Serialize + DeserializeOwned> Codec<V> for Avro {
    fn name(&self) -> &str {
        NAME
    }

    fn encode(&self, value: &V) -> Result<Vec<u8>> {
        let datum = self.schema.write(value)?;
        #[cfg(feature = "confluent")]
        if let Some(registry) = &self.registry {
            return Ok([&[0][..], &registry.own_id()?.to_be_bytes(), &datum].concat());
        }
        Ok([&SINGLE_OBJECT[..], &self.schema.fingerprint().to_le_bytes(), &datum].concat())
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<V> {
        let bytes = stored.written_by(NAME)?;
        if let Some((fingerprint, datum)) = bytes.strip_prefix(&SINGLE_OBJECT).and_then(<[u8]>::split_first_chunk) {
            return self.schema.read(&self.writer(u64::from_le_bytes(*fingerprint)).await?, datum);
        }
        #[cfg(feature = "confluent")]
        if let Some((registry, (id, datum))) =
            self.registry.as_ref().zip(bytes.strip_prefix(&[0]).and_then(<[u8]>::split_first_chunk))
        {
            return self.schema.read(&registry.schema(u32::from_be_bytes(*id)).await?, datum);
        }
        Err(Error::undecodable("it lacks an Avro header, or has the Confluent one and no registry is set"))
    }

    async fn open(&self, store: &mut Opening) -> Result<()> {
        let Some(table) = store.schemas.clone() else { return Ok(()) };
        self.embedded.write().by_store.insert(Arc::clone(&store.store), Arc::clone(&table));
        #[cfg(feature = "confluent")]
        if let Some(registry) = &self.registry {
            let (stored, versions) = (self.stored_in(&*table).await?, registry.versions().await?);
            let registered: Vec<_> = versions.iter().map(|(_, schema)| schema.clone()).collect();
            let is_new = !self.is_among(&stored) && !self.is_among(&registered);
            self.admit(&stored, is_new, store)?;
            self.admit(&registered, is_new, store)?;
            return if store.writes { registry.identify(&self.schema, &versions).await } else { Ok(()) };
        }
        self.open_embedded(&*table, store).await
    }
}

impl fmt::Debug for Avro {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Avro").field("schema", &self.schema).finish_non_exhaustive()
    }
}
