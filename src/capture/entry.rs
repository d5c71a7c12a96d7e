//! The rows of the change log.

use std::borrow::Cow;

use crate::codec::format::{RawDelta, RawValue};
use crate::codec::row;
use crate::engine::{Row, marker};
use crate::{Result, Version};

/// One row of the change log.
#[derive(Debug)]
pub(crate) enum Entry {
    Change {
        store: String,
        delta: RawDelta,
        /// If old values are recorded.
        old: Option<OldValue>,
        /// Set while the delta's value is withheld.
        missing: Option<Missing>,
    },
    /// Any of the store's keys may have changed.
    Reset {
        store: String,
        version: Version,
        /// The table was emptied, or its adoption began or ended.
        is_truncation: bool,
    },
}

#[derive(Debug)]
pub(crate) struct OldValue {
    pub codec: String,
    /// `None` if the key had no value.
    pub bytes: Option<Vec<u8>>,
}

/// What is known of a change whose value is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Missing {
    Value,
    /// It was logged as a removal, which only the table can confirm.
    Removal,
    /// It may be no change at all.
    Maybe,
    /// The table has shown that it was none.
    Unchanged,
    /// A later entry has the key's value, and this one's is gone.
    Overtaken,
}

impl OldValue {
    /// Reads a codec and a value.
    pub(crate) fn read(row: &mut Row) -> Result<Option<Self>> {
        let (codec, bytes) = (row.optional_text()?, row.bytes()?);
        Ok(codec.map(|codec| Self { codec, bytes }))
    }

    /// False for a row that was too large to log.
    pub(crate) fn is_known(&self) -> bool {
        !(row::is_row(&self.codec) && self.bytes.as_ref().is_some_and(Vec::is_empty))
    }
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

impl Entry {
    /// Reads `ENTRY_COLUMNS`.
    pub(crate) fn read(row: &mut Row) -> Result<Self> {
        let (version, store, key, codec) = (Version::new(row.int()?), row.text()?, row.optional_text()?, row.text()?);
        let Some(key) = key else { return Ok(Self::Reset { store, version, is_truncation: codec != marker::LOST }) };
        let (value, old) = (row.bytes()?, OldValue::read(row)?);
        let missing = match (&*codec, &value) {
            (marker::KEY_ONLY, Some(_)) => Some(Missing::Value),
            (marker::KEY_ONLY | marker::KEY_REMOVED, _) => Some(Missing::Removal),
            (marker::MAYBE, _) => Some(Missing::Maybe),
            _ => None,
        };
        let key = if codec.starts_with(row::NAME) { escape_controls(&key).into_owned() } else { key };
        let delta = match missing {
            None => RawDelta { key, version, codec, value: value.map_or(RawValue::Removed, RawValue::Bytes) },
            Some(_) => RawDelta { key, version, codec: row::NAME.into(), value: RawValue::Withheld },
        };
        Ok(Self::Change { store, delta, old, missing })
    }

    pub(crate) fn key_only(store: &str, key: String, codec: &str, version: Version) -> Self {
        let delta = RawDelta { key, version, codec: codec.into(), value: RawValue::Withheld };
        Self::Change { store: store.into(), delta, old: None, missing: Some(Missing::Value) }
    }

    pub(crate) fn change(&self) -> Option<(&RawDelta, Option<Missing>)> {
        let Self::Change { delta, missing, .. } = self else { return None };
        Some((delta, *missing))
    }

    /// False if a trigger logged it in case of a change that did not come.
    pub(crate) fn is_real(&self) -> bool {
        !matches!(self, Self::Change { missing: Some(Missing::Unchanged), .. })
    }

    pub fn store(&self) -> &str {
        let (Self::Change { store, .. } | Self::Reset { store, .. }) = self;
        store
    }

    pub(crate) fn version(&self) -> Version {
        match self {
            Self::Change { delta, .. } => delta.version,
            Self::Reset { version, .. } => *version,
        }
    }

    /// The size of its values.
    pub(crate) fn bytes(&self) -> usize {
        let Self::Change { delta, old, .. } = self else { return 0 };
        let new = if let RawValue::Bytes(bytes) = &delta.value { bytes.len() } else { 0 };
        new + old.iter().flat_map(|old| &old.bytes).map(Vec::len).sum::<usize>()
    }
}

/// Each store's entries, in their order.
pub(crate) fn by_store(mut entries: Vec<Entry>) -> Vec<Vec<Entry>> {
    if entries.windows(2).all(|pair| pair[0].store() == pair[1].store()) {
        return if entries.is_empty() { Vec::new() } else { vec![entries] };
    }
    entries.sort_by(|a, b| a.store().cmp(b.store()));
    let sizes: Vec<usize> = entries.chunk_by(|a, b| a.store() == b.store()).map(<[Entry]>::len).collect();
    let mut entries = entries.into_iter();
    sizes.into_iter().map(|size| entries.by_ref().take(size).collect()).collect()
}

/// Whether one store's entries hold a reset, and the deltas after the last one.
pub(crate) fn split_at_reset<'a>(entries: impl IntoIterator<Item = &'a Entry>) -> (bool, Vec<&'a RawDelta>) {
    let (mut reset, mut deltas) = (false, Vec::new());
    for entry in entries {
        match entry {
            Entry::Change { delta, .. } => deltas.push(delta),
            Entry::Reset { .. } => (reset, deltas) = (true, Vec::new()),
        }
    }
    (reset, deltas)
}
