//! Carries the change log over NATS JetStream or Kafka, so that followers need not read the database.
//!
//! A `Relay` publishes; [`Broker::feed`] gives a store something to follow.

mod adapter;
mod assemble;
mod broker;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod catch_up;
mod deadline;
mod feed;
#[cfg(feature = "kafka")]
mod kafka;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod lease;
#[cfg(feature = "nats")]
mod nats;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod publisher;
mod reading;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod runner;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod session;
mod wire;

/// The `async-nats` that this crate is built on.
#[cfg(feature = "nats")]
pub use async_nats;
pub use broker::Broker;
/// The `rdkafka` that this crate is built on.
#[cfg(feature = "kafka")]
pub use rdkafka;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use runner::Relay;
