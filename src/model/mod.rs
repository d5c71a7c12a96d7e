//! Errors, versions, positions and events: what every layer speaks in.

mod cursor;
mod delta;
mod error;
mod receipt;
mod store_event;
mod version;

pub use cursor::Cursor;
pub(crate) use cursor::{LogPosition, Position, ServerClock, Snapshot, Witness};
pub use delta::VersionedMapEvent;
pub use error::{Error, Result};
pub(crate) use error::{Kind, are_alike};
pub use receipt::Receipt;
pub use store_event::{Checkpoint, Commit, StoreEvent};
pub use version::{Version, Versioned};
