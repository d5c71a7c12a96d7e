#![doc = "flowstore"]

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
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub mod sql;
mod store;
mod stream;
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
pub use sql::Database;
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
