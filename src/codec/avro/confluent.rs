//! A Confluent-compatible schema registry.

use std::collections::{HashMap, HashSet};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::RwLock;
use schema_registry_converter::async_impl::schema_registry::{self as client, SrSettings};
use schema_registry_converter::error::SRCError;
use schema_registry_converter::schema_registry_common::{RawError, RegisteredSchema, SchemaType, SuppliedSchema};

use super::AvroSchema;
use crate::model::Kind;
use crate::{Error, Result};

/// `SrSettings::new` sets no timeout. The builder's is 30 seconds, and then the client tries the next
/// URL, so this leaves time for that.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(35);

pub(super) struct Registry {
    settings: SrSettings,
    subject: String,
    own_id: OnceLock<u32>,
    by_id: RwLock<HashMap<u32, AvroSchema>>,
}

/// The registry's own code for a failure: an HTTP status, or one with two more digits. It is 0 if the answer has none,
/// as a proxy's does not.
fn error_code(error: &SRCError) -> u32 {
    std::error::Error::source(error).and_then(|cause| cause.downcast_ref::<RawError>()).map_or(0, |raw| raw.error_code)
}

/// A bare 404 only says that the path is unknown, to a proxy or to the registry.
fn is_absent(error: &SRCError) -> bool {
    error_code(error) / 100 == 404
}

/// The client calls a 500 or a 429 final. Taking any such fault for bad data would skip deltas.
fn outage(error: SRCError) -> Error {
    Error::retryable(error).context("the schema registry")
}

/// The registry's answer, which may be a refusal.
async fn in_time<T>(request: impl Future<Output = Result<T, SRCError>>) -> Result<Result<T, SRCError>> {
    let silent = |_| Error::new(Kind::Retryable, format!("the schema registry gave no answer in {REQUEST_TIMEOUT:?}"));
    tokio::time::timeout(REQUEST_TIMEOUT, request).await.map_err(silent)
}

impl Registry {
    pub fn new(settings: SrSettings, subject: String) -> Self {
        Self { settings, subject, own_id: OnceLock::new(), by_id: RwLock::default() }
    }

    pub fn own_id(&self) -> Result<u32> {
        self.own_id
            .get()
            .copied()
            .ok_or_else(|| Error::invalid("the schema is registered when a store opens with this codec"))
    }

    pub async fn schema(&self, id: u32) -> Result<AvroSchema> {
        if let Some(known) = self.by_id.read().get(&id) {
            return Ok(known.clone());
        }
        match in_time(client::get_schema_by_id(id, &self.settings)).await? {
            Ok(registered) => self.learn(registered).await,
            Err(error) if is_absent(&error) => {
                Err(Error::undecodable(format!("the registry has no schema with the id {id}")))
            }
            Err(error) => Err(outage(error)),
        }
    }

    async fn learn(&self, registered: RegisteredSchema) -> Result<AvroSchema> {
        let (mut includes, mut wanted, mut seen) = (Vec::new(), registered.references, HashSet::new());
        while let Some(reference) = wanted.pop() {
            if seen.insert((reference.subject.clone(), reference.version)) {
                let included =
                    in_time(client::get_referenced_schema(&self.settings, &reference)).await?.map_err(outage)?;
                wanted.extend(included.references);
                includes.push(included.schema);
            }
        }
        let schema = AvroSchema::parse_with(&registered.schema, includes).map_err(Error::undecodable)?;
        self.by_id.write().insert(registered.id, schema.clone());
        Ok(schema)
    }

    /// The subject's schemas with their ids, oldest first.
    pub async fn versions(&self) -> Result<Vec<(u32, AvroSchema)>> {
        // The client puts the subject in a URL as it is.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if !self.subject.chars().all(is_plain) || self.subject.chars().all(|c| c == '.') {
            return Err(Error::invalid(format!(
                "the subject {:?} must be of letters, digits, '.', '_' and '-'",
                self.subject
            )));
        }
        let mut numbers = match in_time(client::get_all_versions(&self.settings, self.subject.clone())).await? {
            Err(error) if is_absent(&error) => Vec::new(),
            listed => listed.map_err(outage)?,
        };
        numbers.sort_unstable();
        let mut schemas = Vec::new();
        for number in numbers {
            let registered =
                in_time(client::get_schema_by_subject_and_version(&self.settings, &self.subject, Some(number)))
                    .await?
                    .map_err(outage)?;
            schemas.push((registered.id, self.learn(registered).await?));
        }
        Ok(schemas)
    }

    /// Finds the schema's id among `versions`, or else registers it. Many services may only read the registry.
    pub async fn identify(&self, schema: &AvroSchema, versions: &[(u32, AvroSchema)]) -> Result<()> {
        let id = match versions.iter().find(|(_, version)| version.is_identical_to(schema)) {
            Some((id, _)) => *id,
            None => self.register(schema, versions).await?,
        };
        self.own_id.get_or_init(|| id);
        Ok(())
    }

    async fn register(&self, schema: &AvroSchema, versions: &[(u32, AvroSchema)]) -> Result<u32> {
        let supplied = SuppliedSchema::new(None, SchemaType::Avro, schema.to_string());
        let error = match in_time(client::post_schema(&self.settings, self.subject.clone(), supplied)).await? {
            Ok(registered) => {
                self.by_id.write().insert(registered.id, schema.clone());
                return Ok(registered.id);
            }
            Err(error) => error,
        };
        let refused = |error| Error::other(error).context("the schema registry refused the schema");
        match error_code(&error) {
            // These credentials, or the subject's mode, allow no writes. A version that differs only in its prose,
            // defaults or aliases has the same bytes.
            401 | 403 | 40100..=40199 | 40300..=40399 | 42205 => {
                let alike = versions.iter().rfind(|(_, version)| version.means_the_same_as(schema));
                alike.map(|(id, _)| *id).ok_or_else(|| refused(error))
            }
            409 | 422 | 40900..=40999 | 42200..=42299 => Err(refused(error)),
            _ => Err(outage(error)),
        }
    }
}
