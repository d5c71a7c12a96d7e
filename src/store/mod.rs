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
pub(crate) use builder::Settings;
pub use builder::{FromLoader, FromLoaderWriter, StoreBuilder};
pub use consumer::FlowStore;
pub use mutable::MutableFlowStore;
#[cfg(any(feature = "sqlite", feature = "postgres"))]
pub(crate) use owner::Owner;
pub use verify::Verification;
