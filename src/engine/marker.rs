//! What a table's triggers log as the codec, where they log no value.

/// The key has changed.
pub const KEY_ONLY: &str = "row:key";
/// The key was removed.
pub const KEY_REMOVED: &str = "row:removed";
/// The key may be about to change.
pub const MAYBE: &str = "row:maybe";
/// With no key: the table changed in a way that the log does not tell.
pub const LOST: &str = "row:lost";
/// With no key: a change that concerns queries alone. With no tags either, it may have been to any row.
pub const TAGS: &str = "tags";
