//! Tells which of the rows that SQL finds is each key's. No I/O.
//!
//! Most rows are stored under the very key that was asked for. For the rest, only SQL knows what its `=` takes for
//! equal. So the keys that are left are asked for again in smaller batches, until a key is alone or a batch finds nothing.

use std::collections::HashMap;

use crate::codec::format::Format;
use crate::codec::row;
use crate::engine::{Fields, Row};
use crate::schema::Sought;
use crate::{Key, Result, Version};

pub(crate) struct StoredRow<K> {
    /// As it is stored.
    pub key: K,
    pub key_json: String,
    pub json: Vec<u8>,
    pub version: Version,
}

impl<K: Key> StoredRow<K> {
    pub fn read<V: Send + Sync + 'static>(mut row: Row, format: &Format<K, V>) -> Result<Self> {
        let (key_json, json, version) = (row.text()?, row.bytes()?.unwrap_or_default(), Version::new(row.int()?));
        Ok(Self { key: format.key(&key_json, row::NAME)?, key_json, json, version })
    }

    pub fn by_key<V: Send + Sync + 'static>(rows: Vec<Row>, format: &Format<K, V>) -> Result<HashMap<K, Self>> {
        rows.into_iter().map(|row| Self::read(row, format).map(|row| (row.key.clone(), row))).collect()
    }
}

type Batch<'k, K> = Vec<(&'k K, Sought)>;

pub(crate) struct Search<'k, K> {
    /// The last is the one that is being asked for.
    batches: Vec<Batch<'k, K>>,
    /// By the key that was asked for.
    pub found: HashMap<K, StoredRow<K>>,
}

impl<'k, K: Key> Search<'k, K> {
    pub fn new(keys: Batch<'k, K>) -> Self {
        Self { found: HashMap::with_capacity(keys.len()), batches: vec![keys] }
    }

    /// The keys to ask for next. Give their rows to `take`.
    pub fn next_batch(&self) -> Option<Vec<Fields>> {
        Some(self.batches.last()?.iter().flat_map(|(_, sought)| sought.spellings.iter().cloned()).collect())
    }

    pub fn take(&mut self, mut rows: HashMap<K, StoredRow<K>>) {
        let Some(batch) = self.batches.pop().filter(|_| !rows.is_empty()) else { return };
        let (is_alone, mut left) = (batch.len() == 1, Vec::new());
        for (key, sought) in batch {
            match rows.remove(key) {
                Some(row) => drop(self.found.insert(key.clone(), row)),
                None if sought.is_exact => {}
                None => left.push((key, sought)),
            }
        }
        if is_alone {
            return self.found.extend(left.into_iter().map(|(key, _)| key.clone()).zip(rows.into_values()));
        }
        // About one batch for each row that no key has claimed. A key may also share a row that is claimed.
        let size = (left.len() / (rows.len() + 1)).max(1);
        while !left.is_empty() {
            self.batches.push(left.split_off(left.len().saturating_sub(size)));
        }
    }
}
