//! Keeps the spelling of SQLite's timestamps.
//!
//! SQLite writes `2024-01-02 03:04:05`, and Rust's types write a `T` for the space. It compares them
//! as text, so a column that has both sorts wrongly.

use serde_json::value::{RawValue, to_raw_value};

use super::Fields;

/// The text of a timestamp with this character between its date and its time.
fn timestamp(value: &RawValue, between: u8) -> Option<&str> {
    let text: &str = serde_json::from_str(value.get()).ok()?;
    matches!(text.as_bytes(), [_, _, _, _, b'-', _, _, b'-', _, _, found, _, _, b':', ..] if *found == between)
        .then_some(text)
}

pub(super) fn has_any(row: &Fields) -> bool {
    row.values().any(|value| timestamp(value, b'T').is_some())
}

/// Spells a new row's timestamps as the `stored` row does. `reread` is that row, decoded and serialized again.
pub(super) fn respell(new: &mut Fields, stored: &Fields, reread: &Fields) {
    for (name, value) in new {
        let (Some(stored), Some(reread)) = (stored.get(name), reread.get(name)) else { continue };
        // A text field reads the stored spelling as it is, and its owner's new text is not ours to change.
        let (Some(new), Some(was)) = (timestamp(value, b'T'), timestamp(reread, b'T')) else { continue };
        if new == was {
            value.clone_from(stored);
        } else if let Some(stored) = timestamp(stored, b' ') {
            let has_zone = stored[11..].contains(['Z', '+', '-']);
            let new = if has_zone { new } else { new.trim_end_matches('Z').trim_end_matches("+00:00") };
            *value = to_raw_value(&new.replacen('T', " ", 1)).unwrap_or_else(|_| value.clone());
        }
    }
}
