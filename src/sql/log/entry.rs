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

    /// The size of its values.
    pub(in crate::sql) fn bytes(&self) -> usize {
        let Self::Change { delta, old, .. } = self else { return 0 };
        let new = if let RawValue::Bytes(bytes) = &delta.value { bytes.len() } else { 0 };
        new + old.iter().flat_map(|(_, old)| old).map(Vec::len).sum::<usize>()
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
