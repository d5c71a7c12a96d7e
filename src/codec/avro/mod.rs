//! Avro, on `apache-avro`: values that older and newer builds can both read.
//!
//! Types map as `apache-avro` maps them through serde. A struct's serde name must be its record's.

mod codec;
mod compatibility;
#[cfg(feature = "confluent")]
mod confluent;
mod defaults;
mod matching;
mod normalize;
mod resolve;
mod schema;

/// The `apache-avro` that this crate is built on.
pub use apache_avro;
pub use codec::Avro;
pub use compatibility::Compatibility;
pub use schema::AvroSchema;
/// The registry client's settings: its address, credentials and timeout.
#[cfg(feature = "confluent")]
pub use schema_registry_converter::async_impl::schema_registry::SrSettings;
