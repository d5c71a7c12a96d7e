//! Listeners: what a transaction changed, down to the property.
//!
//! Attach a [`Listener`] to stores with [`listen`](crate::StoreBuilder::listen). One listener on
//! several stores gets one [`ChangeSet`] for all of them.

mod builder;
mod change;
mod filter;
mod journal;
mod levels;
mod listener;
mod operation_log;
mod property;
mod to_json;

pub use builder::ChangeSetBuilder;
pub use change::{Change, ChangeKind, ChangeSet};
pub(crate) use change::{RawChange, Recorded};
pub use filter::ChangeFilter;
pub(crate) use journal::Listeners;
pub use listener::{ChangeSetListener, Listener, OperationListener};
pub use property::{PropertyChange, PropertyType};
pub(crate) use to_json::ToJson;
