//! Keeps what a `put` does not change.
//!
//! A field can hold less than its column: an `f64` has fewer digits than a `numeric`, and a `Uuid` does not know
//! whether it was text or bytes. So a put reads the stored row, and wherever the new value has just what that row
//! reads as, it writes back the stored JSON. That reads as the value does, so it is right even if the row changes
//! in between.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

use super::timestamps;
use crate::codec::row;
use crate::engine::{Column, Fields};
use crate::schema::rows;

/// Whether a field that gives this JSON could have read it from something else in this column.
/// Most cannot, and their puts need not read first.
pub(crate) fn may_hide(column: &Column, json: &str) -> bool {
    match json.as_bytes() {
        b"null" => false,
        _ if column.is_json() => true,
        // Text that may be a number, a time or a UUID has other spellings.
        [b'"', first, ..] if column.is_text() => first.is_ascii_digit() || *first == b'-' || json.len() == 38,
        b"true" | b"false" if column.base_type.starts_with("BOOL") => false,
        _ if column.base_type.contains("INT") => json.parse::<i64>().is_err(),
        _ => !column.is_canonical,
    }
}

/// What a `V` makes of these columns.
pub(crate) fn reread<V: Serialize + DeserializeOwned>(columns: &Fields) -> Option<Fields> {
    rows::serialized(&row::decode::<V>(&serde_json::to_vec(columns).ok()?).ok()?).ok()
}

/// The same, with one column replaced.
pub(crate) fn reread_with<V: Serialize + DeserializeOwned>(
    columns: &Fields,
    name: &str,
    json: &RawValue,
) -> Option<Fields> {
    let mut columns = columns.clone();
    columns.insert(name.into(), json.to_owned());
    reread::<V>(&columns)
}

/// Whether a value's field would read back as it is, if its column held `json`.
pub(crate) fn reads_back<V: Serialize + DeserializeOwned>(fields: &Fields, name: &str, json: &RawValue) -> bool {
    let is_same = |reread: Fields| Some(merge(fields.get(name)?, json, reread.get(name)?).is_none());
    reread_with::<V>(fields, name, json).and_then(is_same) == Some(true)
}

/// A row that is about to be overwritten.
pub(crate) struct Before {
    pub stored: Fields,
    /// As the value's type reads it and writes it again.
    pub reread: Fields,
}

impl Before {
    /// `None` if it does not decode. Then no value came from it.
    pub fn of<V: Serialize + DeserializeOwned>(json: &[u8]) -> Option<Self> {
        let stored = serde_json::from_slice(json).ok()?;
        Some(Self { reread: reread::<V>(&stored)?, stored })
    }

    /// Gives a field the stored form of whatever it has not changed. True if that is all of it.
    pub fn restore<V: Serialize + DeserializeOwned>(&self, fields: &mut Fields, name: &str) -> bool {
        let (Some(new), Some(stored), Some(reread)) = (fields.get(name), self.stored.get(name), self.reread.get(name))
        else {
            return false;
        };
        let Some(merged) = merge(new, stored, reread) else {
            fields.insert(name.into(), stored.clone());
            return true;
        };
        // A set, say, reads its items in another order, and then the parts do not line up.
        let merged = Some(merged).filter(|merged| merged.get() != new.get() && reads_back::<V>(fields, name, merged));
        if let Some(restored) = merged.or_else(|| timestamps::respell(new, stored, reread)) {
            fields.insert(name.into(), restored);
        }
        false
    }
}

/// `new`, with the stored form of each part that it has in common with `reread`. `None` if that is all of them.
fn merge(new: &RawValue, stored: &RawValue, reread: &RawValue) -> Option<Box<RawValue>> {
    if new.get() == reread.get() {
        return None;
    }
    let (Some(mut parts), Some(reread)) = (Parts::of(new), Parts::of(reread)) else { return Some(new.to_owned()) };
    let (stored, mut is_changed, mut is_respelled) = (Parts::of(stored), !parts.has_names_of(&reread), false);
    for (name, part) in &mut parts.named {
        let Some(reread) = reread.named.get(name) else { continue };
        let stored = stored.as_ref().and_then(|stored| stored.named.get(name)).unwrap_or(reread);
        let merged = merge(part, stored, reread);
        is_changed |= merged.is_some();
        let merged = merged.unwrap_or_else(|| stored.clone());
        is_respelled |= merged.get() != part.get();
        *part = merged;
    }
    // Joining the parts sorts an object's names, so it is done only where that keeps something.
    is_changed.then(|| is_respelled.then(|| parts.join()).flatten().unwrap_or_else(|| new.to_owned()))
}

/// An object's values by name, or an array's by place.
struct Parts {
    named: Fields,
    is_array: bool,
}

impl Parts {
    fn of(json: &RawValue) -> Option<Self> {
        let is_array = json.get().starts_with('[');
        let named = if is_array {
            // Padded, so that places sort as numbers.
            let items: Vec<Box<RawValue>> = serde_json::from_str(json.get()).ok()?;
            items.into_iter().enumerate().map(|(place, item)| (format!("{place:010}"), item)).collect()
        } else {
            serde_json::from_str(json.get()).ok()?
        };
        Some(Self { named, is_array })
    }

    fn has_names_of(&self, other: &Self) -> bool {
        self.is_array == other.is_array && self.named.keys().eq(other.named.keys())
    }

    fn join(&self) -> Option<Box<RawValue>> {
        if self.is_array { to_raw_value(&Vec::from_iter(self.named.values())) } else { to_raw_value(&self.named) }.ok()
    }
}
