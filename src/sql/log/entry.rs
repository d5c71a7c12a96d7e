use foldhash::HashMap;

use crate::codec::format::{RawDelta, RawValue};
use crate::sql::query::Row;
use crate::{Result, Version};

/// One row of the change log.
#[derive(Debug)]
pub(crate) enum Entry {
    Change {
        store: String,
        delta: RawDelta,
        /// If recorded: the old value's codec, and its bytes if there was one.
        old: Option<(String, Option<Vec<u8>>)>,
    },
    /// Any of the store's keys may have changed.
    Reset { store: String, version: Version },
}

impl Entry {
    /// Reads `ENTRY_COLUMNS`.
    pub(in crate::sql) fn read(row: &mut Row) -> Result<Self> {
        let (version, store) = (Version::new(row.int()?), row.text()?);
        let Some(key) = row.optional_text()? else { return Ok(Self::Reset { store, version }) };
        let (codec, value) = (row.text()?, row.bytes()?.map_or(RawValue::Removed, RawValue::Bytes));
        let (old_codec, old_value) = (row.optional_text()?, row.bytes()?);
        let old = old_codec.map(|codec| (codec, old_value));
        Ok(Self::Change { store, delta: RawDelta { key, version, codec, value }, old })
    }

    pub fn store(&self) -> &str {
        let (Self::Change { store, .. } | Self::Reset { store, .. }) = self;
        store
    }

    pub(in crate::sql) fn version(&self) -> Version {
        match self {
            Self::Change { delta, .. } => delta.version,
            Self::Reset { version, .. } => *version,
        }
    }

    fn delta(&self) -> Option<&RawDelta> {
        if let Self::Change { delta, .. } = self { Some(delta) } else { None }
    }
}

pub(crate) fn by_store(entries: &[Entry]) -> HashMap<&str, Vec<&Entry>> {
    let mut stores: HashMap<&str, Vec<&Entry>> = HashMap::default();
    entries.iter().for_each(|entry| stores.entry(entry.store()).or_default().push(entry));
    stores
}

/// Whether one store's entries hold a reset, and the deltas after the last one.
pub(crate) fn split_at_reset<'a>(entries: &[&'a Entry]) -> (bool, Vec<&'a RawDelta>) {
    let mut deltas: Vec<&RawDelta> = entries.iter().rev().map_while(|entry| entry.delta()).collect();
    deltas.reverse();
    (deltas.len() < entries.len(), deltas)
}
