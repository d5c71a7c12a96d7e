//! Keeps the spelling of SQLite's timestamps.
//!
//! SQLite writes `2024-01-02 03:04:05`, and Rust's types write a `T` for the space. It compares them
//! as text, so a column that has both sorts wrongly.

use serde_json::value::{RawValue, to_raw_value};

/// The text of a timestamp with this character between its date and its time.
fn timestamp(value: &RawValue, between: u8) -> Option<&str> {
    let text: &str = serde_json::from_str(value.get()).ok()?;
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, found, _, _, b':', ..] if *found == between)
        .then_some(text)
}

/// Spells a new timestamp as the `stored` one, which its field reads as `reread`.
pub(crate) fn respell(new: &RawValue, stored: &RawValue, reread: &RawValue) -> Option<Box<RawValue>> {
    // A text field reads the stored spelling as it is, and its owner's new text is not ours to change.
    let (new, stored, _) = (timestamp(new, b'T')?, timestamp(stored, b' ')?, timestamp(reread, b'T')?);
    let has_zone = stored[11..].contains(['Z', '+', '-']);
    let new = if has_zone { new } else { new.trim_end_matches('Z').trim_end_matches("+00:00") };
    to_raw_value(&new.replacen('T', " ", 1)).ok()
}
