//! The truth, in plain tables.
//!
//! Each key has a counter, which a write raises and stores as the key's value. The history lists
//! every write that committed. Neither has anything to do with the change log.

use serde::{Deserialize, Serialize};

use crate::{KEYS, Settings};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub n: i64,
}

/// A store's place in `stores`, and a key.
pub type Slot = (usize, i64);

pub const ADOPTED: usize = 1;

pub fn oracle_tables(settings: &Settings) -> String {
    let [adopted, counters, history] = ["adopted", "counters", "history"].map(|part| settings.name(part));
    let rows: Vec<String> = (0..2 * KEYS).map(|slot| format!("({}, {}, 0, 0)", slot / KEYS, slot % KEYS)).collect();
    format!(
        "CREATE TABLE {adopted} (id bigint PRIMARY KEY, n bigint);
         CREATE TABLE {history} (store bigint, id bigint, n bigint, present bigint);
         CREATE TABLE {counters} (store bigint, id bigint, n bigint, present bigint, PRIMARY KEY (store, id));
         INSERT INTO {counters} VALUES {}",
        rows.join(", ")
    )
}
