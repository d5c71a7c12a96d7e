//! Everything that needs no database.

mod api;
#[cfg(feature = "avro")]
mod avro;
mod cache;
mod events;
mod executors;
mod feeds;
#[cfg(feature = "fory")]
mod fory;
mod layout;
mod listeners;
mod loaders;
mod model;
mod replicas;
mod rig;
mod spellings;
mod staleness;
#[path = "../support/streams.rs"]
mod streams;
mod subscribers;
mod transactions;
