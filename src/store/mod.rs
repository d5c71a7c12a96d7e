//! The consumer, the owner, and their builder.

mod auto_commit;
mod backend;
mod builder;
mod consumer;
mod load_health;
mod mutable;
mod owner;
#[cfg(test)]
mod races;
mod reader;
mod scan;
mod sequencer;
mod verify;

pub use auto_commit::AutoCommitTxContext;
pub use backend::Staged;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use backend::{Backend, Expect};
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use builder::{DEFAULT_MAX_STALENESS, Settings, validate_time};
pub use builder::{FromLoader, FromLoaderWriter, StoreBuilder};
pub use consumer::FlowStore;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use load_health::LoadHealth;
pub use mutable::MutableFlowStore;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use owner::Owner;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use reader::POOL_ADVICE;
pub use verify::Verification;
