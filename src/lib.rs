//! A versioned, reactive map backed by your database, and a cache for sqlx queries that does not stay wrong. It follows
//! every client's commits to PostgreSQL or SQLite, so you write no invalidation.
//!
//! | To | Start at |
//! |---|---|
//! | open stores on SQLite or PostgreSQL | `Database` |
//! | read, subscribe, watch or view | [`FlowStore`] |
//! | cache a look-up by other columns, or any query | `AdoptedStore::index`, `Database::derive` |
//! | hold whole tables in memory | `Database::mirror` |
//! | write | [`MutableFlowStore`] and [`TxContext`] |
//! | set capacity, staleness or a feed | [`StoreBuilder`] |
//! | use another database or driver | [`CacheLoader`], [`CacheWriter`] and [`Transaction`] |
//! | hear what a transaction changed | [`listen`] |
//! | let a web client read its own writes | `tower::ReadYourWrites` |
//! | test without a database | [`memory`] |
//!
//! ```
//! use flowstore::{FlowStore, MutableFlowStore, memory::MemoryDatabase};
//! use futures::StreamExt;
//!
//! # #[tokio::main] async fn main() -> flowstore::Result<()> {
//! let db = MemoryDatabase::new();
//! let owner = MutableFlowStore::builder(db.table::<String, u32>()).build()?;
//! let consumer = FlowStore::builder(owner.loader()).follow(owner.subscribe()).build()?;
//! let mut heard = consumer.subscribe().deltas();
//!
//! for score in [7, 8] {
//!     let mut tx = db.begin();
//!     owner.put(&mut tx, "alice", score).await?;
//!     tx.commit().await?;
//!
//!     heard.next().await; // The consumer has the commit.
//!     assert_eq!(consumer.get("alice").await?.as_deref(), Some(&score));
//! }
//! assert_eq!(consumer.stats().loads, 1); // The 8 came by the feed.
//! # Ok(()) }
//! ```
//!
//! # The manual
//!
//! These pages are the API's reference. The manual comes with the crate, under `docs/`, and the [README] lists all of it.
//!
//! - [Adding it to a service][start]
//! - [Which cache to use][choosing]
//! - [Caching queries][queries]
//! - [Guarantees and limits][guarantees]
//! - [Several instances][topologies]
//! - [Operations][operations]
//! - [Testing a service][testing]
//! - [Troubleshooting][troubleshooting]
//!
//! [README]: https://docs.rs/crate/flowstore/latest/source/README.md
//! [start]: https://docs.rs/crate/flowstore/latest/source/docs/start.md
//! [choosing]: https://docs.rs/crate/flowstore/latest/source/docs/choosing.md
//! [troubleshooting]: https://docs.rs/crate/flowstore/latest/source/docs/troubleshooting.md
//! [queries]: https://docs.rs/crate/flowstore/latest/source/docs/queries.md
//! [guarantees]: https://docs.rs/crate/flowstore/latest/source/docs/guarantees.md
//! [topologies]: https://docs.rs/crate/flowstore/latest/source/docs/topologies.md
//! [operations]: https://docs.rs/crate/flowstore/latest/source/docs/operations.md
//! [testing]: https://docs.rs/crate/flowstore/latest/source/docs/testing.md
#![warn(missing_docs)]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(
    not(all(
        any(feature = "sqlite", feature = "postgres"),
        any(feature = "nats", feature = "kafka"),
        feature = "tower"
    )),
    allow(dead_code, unused_imports, reason = "the lower layers have parts that only some features use")
)]

#[macro_use]
mod doc_examples;

mod cache;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod capture;
pub mod codec;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod copy;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod database;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod engine;
mod hub;
pub mod listen;
pub mod memory;
mod model;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod query;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub mod relay;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod schema;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub mod sql;
mod store;
mod stream;
mod sync;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
mod table;
mod task;
#[cfg(feature = "testkit")]
pub mod testkit;
#[cfg(all(feature = "tower", any(feature = "sqlite", feature = "postgres")))]
pub mod tower;
mod tx;

pub use cache::{Health, Stats, Status, Verification, WhenStale};
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use database::Database;
pub use model::{
    Checkpoint, Commit, Cursor, Error, Key, Loaded, Receipt, Result, StoreEvent, Version, Versioned, VersionedMapEvent,
};
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use query::Reads;
/// The sqlx that this crate is built on.
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sqlx;
pub use store::{
    AutoCommitTxContext, CacheLoader, CacheLoaderWriter, CacheWriter, Feed, FeedItem, FlowStore, FromLoader,
    FromLoaderWriter, MutableFlowStore, Staged, StoreBuilder, Written,
};
pub use stream::{Subscription, ViewEvent};
pub use tx::{Outcome, PendingCommit, SavepointStep, Transaction, TxContext};

/// Runs the manual's code as tests.
#[cfg(all(doctest, feature = "sqlite"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/queries.md")]
    struct Queries;
    #[doc = include_str!("../docs/copies.md")]
    struct Copies;
    #[doc = include_str!("../docs/names.md")]
    struct Names;
    #[doc = include_str!("../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../docs/stores.md")]
    struct Stores;
    #[doc = include_str!("../docs/listeners.md")]
    struct Listeners;
    #[cfg(feature = "avro")]
    #[doc = include_str!("../docs/schemas.md")]
    struct Schemas;
    #[cfg(all(feature = "postgres", feature = "nats"))]
    #[doc = include_str!("../docs/topologies.md")]
    struct Topologies;
}
