//! A versioned, reactive map backed by a database. Write inside your own transaction, read at
//! memory speed, and subscribe to every change. The cache does not stay wrong.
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
//! The README and the pages under `docs/` are the manual, with the guarantees and limits.
#![warn(missing_docs)]
#![cfg_attr(not(any(feature = "sqlite", feature = "postgres")), allow(dead_code, reason = "hooks for `sql`"))]

#[macro_use]
mod doc_examples;

pub mod codec;
mod cursor;
mod error;
mod event;
mod feed;
mod hot_set;
pub mod listen;
mod loader;
pub mod memory;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub mod relay;
mod route;
mod run_scope;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub mod sql;
mod store;
mod stream;
mod sync;
mod task;
mod telemetry;
#[cfg(feature = "testkit")]
pub mod testkit;
mod tx;
mod version;
mod writer;

pub use cursor::Cursor;
pub use error::{Error, Result};
pub use event::VersionedMapEvent;
pub use feed::{Feed, FeedItem, Health, Status, WhenStale};
pub use loader::{CacheLoader, Key, Loaded};
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sql::{Database, Reads};
/// The sqlx that this crate is built on.
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub use sqlx;
pub use store::{
    AutoCommitTxContext, FlowStore, FromLoader, FromLoaderWriter, MutableFlowStore, Staged, StoreBuilder, Verification,
};
pub use stream::{Checkpoint, Commit, StoreEvent, Subscription, ViewEvent};
pub use telemetry::Stats;
pub use tx::{Outcome, PendingCommit, Receipt, SavepointStep, Transaction, TxContext};
pub use version::{Version, Versioned};
pub use writer::{CacheLoaderWriter, CacheWriter, Written};

/// Runs the manual's code as tests.
#[cfg(all(doctest, feature = "sqlite"))]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;
    #[doc = include_str!("../docs/start.md")]
    struct Start;
    #[doc = include_str!("../docs/queries.md")]
    struct Queries;
    #[doc = include_str!("../docs/copies.md")]
    struct Copies;
    #[doc = include_str!("../docs/names.md")]
    struct Names;
    #[doc = include_str!("../docs/guarantees.md")]
    struct Guarantees;
    #[doc = include_str!("../docs/tables.md")]
    struct Tables;
    #[doc = include_str!("../docs/listeners.md")]
    struct Listeners;
    #[cfg(feature = "avro")]
    #[doc = include_str!("../docs/schemas.md")]
    struct Schemas;
    #[cfg(all(feature = "postgres", feature = "nats"))]
    #[doc = include_str!("../docs/topologies.md")]
    struct Topologies;
}

/// Runs the programs of released manuals as tests. `tests/fixtures/released/README.md` has the rules.
#[cfg(all(doctest, feature = "sqlite", feature = "postgres", feature = "avro", feature = "nats"))]
mod released {
    #[doc = include_str!("../tests/fixtures/released/0.1-manual.md")]
    struct Manual0_1;
    #[doc = include_str!("../tests/fixtures/released/0.1-examples.md")]
    struct Examples0_1;
}
