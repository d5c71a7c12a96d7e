//! Errors, versions, positions and events: what every layer speaks in.

mod cursor;
mod delta;
mod entry;
mod error;
mod event;
mod footprint;
mod id;
mod key;
mod receipt;
mod store_event;
mod version;

pub use cursor::Cursor;
pub(crate) use cursor::{Commits, Finished, LogPosition, Position, ServerClock, Witness};
pub use delta::VersionedMapEvent;
pub(crate) use entry::{Entry, Missing, OldValue, RawDelta, RawValue, by_store, last_of_each_key, split_at_reset};
pub(crate) use error::{DatabaseCode, Kind, are_alike, causes};
pub use error::{Error, Result};
pub(crate) use event::{Event, RawCommit};
pub(crate) use footprint::{Footprint, Tag};
pub(crate) use id::ParticipantId;
pub use key::{Key, Loaded};
pub use receipt::Receipt;
pub use store_event::{Checkpoint, Commit, StoreEvent};
pub use version::{Version, Versioned};
