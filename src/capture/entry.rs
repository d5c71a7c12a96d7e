//! Reads the rows of the change log.

use std::borrow::Cow;

use crate::codec::row;
use crate::engine::{Dialect, Row, marker};
use crate::model::{Entry, Missing, OldValue, RawDelta, RawValue};
use crate::{Result, Version};

/// Reads a codec and a value.
pub(super) fn read_old_value(row: &mut Row) -> Result<Option<OldValue>> {
    let (codec, bytes) = (row.optional_text()?, row.bytes()?);
    let is_empty = bytes.as_ref().is_some_and(Vec::is_empty);
    Ok(codec.map(|codec| OldValue { is_known: !(row::is_row(&codec) && is_empty), codec, bytes }))
}

/// Makes JSON of what a SQLite trigger printed, which escapes only quotes and backslashes.
pub(crate) fn escape_controls(json: &str) -> Cow<'_, str> {
    if json.bytes().all(|byte| byte >= b' ') {
        return json.into();
    }
    let escape = |char: char| match char {
        ..' ' => serde_json::json!(char).to_string().trim_matches('"').to_owned(),
        _ => char.into(),
    };
    json.chars().map(escape).collect::<String>().into()
}

/// Reads `MANAGED_COLUMNS`, and then the tags.
pub(crate) fn read_entry<DB: Dialect>(row: &mut Row) -> Result<Entry> {
    let (version, store, key, codec) = (Version::new(row.int()?), row.text()?, row.optional_text()?, row.text()?);
    let (value, old) = (row.bytes()?, read_old_value(row)?);
    let footprint = row.optional_text()?.and_then(|tags| DB::read_footprint(&tags));
    let Some(key) = key else {
        return Ok(match &*codec {
            marker::TAGS => Entry::Touch { store, version, footprint },
            _ => Entry::Reset { store, version, is_truncation: codec != marker::LOST },
        });
    };
    let missing = match &*codec {
        marker::KEY_ONLY => Some(Missing::Value),
        marker::KEY_REMOVED => Some(Missing::Removal),
        marker::MAYBE => Some(Missing::Maybe),
        _ => None,
    };
    let key = if codec.starts_with(row::NAME) { escape_controls(&key).into_owned() } else { key };
    let delta = match missing {
        None => RawDelta { key, version, codec, value: value.map_or(RawValue::Removed, RawValue::Bytes) },
        Some(_) => RawDelta { key, version, codec: row::NAME.into(), value: RawValue::Withheld },
    };
    Ok(Entry::Change { store, delta, old, missing, footprint })
}
