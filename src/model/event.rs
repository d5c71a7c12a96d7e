//! What every reader of the change log is given.

use super::{Checkpoint, Cursor, Entry};

pub(crate) enum Event {
    /// Anything may have changed, and versions may have gone back. Reading goes on from this place.
    Reset(Cursor),
    Commit(RawCommit),
    /// Everything has been read.
    Checkpoint(Checkpoint),
}

/// A commit, or a part of a large one. Until its last part, the cursor stays before it.
pub(crate) struct RawCommit {
    pub entries: Vec<Entry>,
    pub part: u32,
    pub is_last_part: bool,
    pub cursor: Cursor,
}

impl Event {
    pub fn cursor_mut(&mut self) -> &mut Cursor {
        let (Self::Reset(cursor)
        | Self::Commit(RawCommit { cursor, .. })
        | Self::Checkpoint(Checkpoint { cursor, .. })) = self;
        cursor
    }
}
