//! Changes as the log has them, before any store has decoded them.

use foldhash::HashMap;

use super::{Footprint, Version};

/// One key's change, undecoded.
#[derive(Clone, Debug)]
pub(crate) struct RawDelta {
    /// JSON.
    pub key: String,
    pub version: Version,
    pub codec: String,
    pub value: RawValue,
}

#[derive(Clone, Debug)]
pub(crate) enum RawValue {
    Bytes(Vec<u8>),
    Removed,
    /// It was too large for the broker, or the log does not have it.
    Withheld,
}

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
        footprint: Option<Footprint>,
    },
    /// A change that has no key, and so concerns queries alone. Those of a tracked table are all so.
    Touch { store: String, version: Version, footprint: Option<Footprint> },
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
    /// False for a row that was too large to log.
    pub is_known: bool,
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

impl Entry {
    pub fn key_only(store: &str, key: String, codec: &str, version: Version) -> Self {
        let delta = RawDelta { key, version, codec: codec.into(), value: RawValue::Withheld };
        Self::Change { store: store.into(), delta, old: None, missing: Some(Missing::Value), footprint: None }
    }

    /// `None` if it may have changed any row in any way.
    pub fn footprint(&self) -> Option<&Footprint> {
        let (Self::Change { footprint, .. } | Self::Touch { footprint, .. }) = self else { return None };
        footprint.as_ref()
    }

    /// For an entry that was read without its values.
    pub fn withhold_values(&mut self) {
        if let Self::Change { delta, old, missing, .. } = self {
            (delta.value, *old) = (RawValue::Withheld, None);
            missing.get_or_insert(Missing::Value);
        }
    }

    pub fn change(&self) -> Option<(&RawDelta, Option<Missing>)> {
        let Self::Change { delta, missing, .. } = self else { return None };
        Some((delta, *missing))
    }

    /// False if a trigger logged it in case of a change that did not come.
    pub fn is_real(&self) -> bool {
        !matches!(self, Self::Change { missing: Some(Missing::Unchanged), .. })
    }

    pub fn is_reset(&self) -> bool {
        matches!(self, Self::Reset { .. })
    }

    pub fn store(&self) -> &str {
        let (Self::Change { store, .. } | Self::Touch { store, .. } | Self::Reset { store, .. }) = self;
        store
    }

    pub fn version(&self) -> Version {
        match self {
            Self::Change { delta, .. } => delta.version,
            Self::Touch { version, .. } | Self::Reset { version, .. } => *version,
        }
    }

    /// The size of its values.
    pub fn bytes(&self) -> usize {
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
            Entry::Touch { .. } => {}
            Entry::Reset { .. } => (reset, deltas) = (true, Vec::new()),
        }
    }
    (reset, deltas)
}

/// Leaves out what the same commit overwrote, which nobody outside it could ever see.
pub(crate) fn last_of_each_key<'a>(deltas: impl IntoIterator<Item = &'a RawDelta>) -> Vec<&'a RawDelta> {
    let mut deltas: Vec<&RawDelta> = deltas.into_iter().collect();
    if deltas.len() > 1 {
        let last: HashMap<&str, Version> = deltas.iter().map(|raw| (&*raw.key, raw.version)).collect();
        deltas.retain(|raw| last[&*raw.key] == raw.version);
    }
    deltas
}
