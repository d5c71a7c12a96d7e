//! The truth, in plain tables that have nothing to do with the change log.
//!
//! Each key has a counter, which a write raises and stores as the key's value. The history lists every write that
//! committed. A counter is raised to at least the time, so no value comes twice, even after a restore, and a write
//! whose value is above some time committed after that time. Each write also names its transaction.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use flowstore::{Database, FlowStore};
use serde::{Deserialize, Serialize};

use crate::plain_sql::PlainSql;
use crate::{Failure, KEYS, Settings, retry};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Count {
    pub n: i64,
}

/// A store's place in `Settings::store_names`, and a key.
pub type Slot = (usize, i64);

pub const ADOPTED: usize = 1;

/// Names a transaction that need not be heard by itself, nor its values at all. On SQLite, that is any made outside
/// flowstore: the triggers log only keys, and cannot see where it ends.
pub const MAY_MERGE: i64 = 0;

pub fn new_transaction() -> i64 {
    fastrand::i64(MAY_MERGE + 1..)
}

/// One store's present keys and their values.
pub type Contents = BTreeMap<i64, i64>;

/// Reads every key in one call, which takes those in the cache before loads of the others can evict them.
pub async fn contents_of(store: &FlowStore<i64, Count>) -> Result<Contents, Failure> {
    let keys = Vec::from_iter(0..KEYS);
    let found = retry(async || store.get_many(&keys).await.into_iter().collect::<Result<Vec<_>, _>>()).await?;
    Ok(keys.into_iter().zip(found).filter_map(|(key, count)| Some((key, count?.n))).collect())
}

/// In microseconds.
pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_micros() as i64)
}

pub fn create_tables(settings: &Settings) -> String {
    let [adopted, counters, history] = ["adopted", "counters", "history"].map(|part| settings.name(part));
    let rows: Vec<String> = (0..2 * KEYS).map(|slot| format!("({}, {}, 0, 0, 0)", slot / KEYS, slot % KEYS)).collect();
    format!(
        "CREATE TABLE {adopted} (id bigint PRIMARY KEY, n bigint);
         CREATE TABLE {history} (store bigint, id bigint, n bigint, present bigint, made_in bigint);
         CREATE TABLE {counters} (store bigint, id bigint, n bigint, present bigint, made_in bigint, PRIMARY KEY (store, id));
         INSERT INTO {counters} VALUES {}",
        rows.join(", ")
    )
}

/// Locks a key and records a write to it. Gives the new value, and whether the key is now present.
///
/// Only a present key is removed, so that each row of the history is one delta.
pub fn record_write(settings: &Settings, (store, id): Slot, removes: bool, made_in: i64) -> String {
    let [counters, history] = ["counters", "history"].map(|part| settings.name(part));
    let (row, removes, now) = (format!("store = {store} AND id = {id}"), i64::from(removes), now());
    format!(
        "UPDATE {counters} SET n = CASE WHEN n < {now} THEN {now} ELSE n + 1 END, present = 1 - present * {removes},
         made_in = {made_in} WHERE {row} RETURNING n, present;
         INSERT INTO {history} SELECT * FROM {counters} WHERE {row}"
    )
}

/// Raises those of the adopted table's present keys that meet a condition, by plain SQL, and records that.
pub fn plain_update(settings: &Settings, condition: &str, made_in: i64) -> String {
    let [adopted, counters, history] = ["adopted", "counters", "history"].map(|part| settings.name(part));
    let (rows, now) = (format!("store = {ADOPTED} AND present = 1 AND {condition}"), now());
    // A key that has become present since the first statement is not locked, and must be left alone.
    let raised = format!("{rows} AND made_in = {made_in}");
    format!(
        "UPDATE {counters} SET n = CASE WHEN n < {now} THEN {now} ELSE n + 1 END, made_in = {made_in} WHERE {rows};
         INSERT INTO {history} SELECT * FROM {counters} WHERE {raised};
         UPDATE {adopted} SET n = (SELECT c.n FROM {counters} AS c WHERE store = {ADOPTED} AND c.id = {adopted}.id)
         WHERE id IN (SELECT id FROM {counters} WHERE {raised})"
    )
}

/// A row of the counters or of the history.
pub struct Write {
    pub key: i64,
    pub n: i64,
    pub present: bool,
    pub made_in: i64,
}

/// What the oracle says of one store.
#[derive(Default)]
pub struct Truth {
    pub contents: Contents,
    /// This round's writes, oldest first.
    pub history: Vec<Write>,
}

impl Truth {
    pub async fn read<DB: PlainSql>(db: &Database<DB>, settings: &Settings) -> Result<[Self; 2], Failure> {
        let rows = async |table: &str| {
            let select = format!("SELECT store, id, n, present, made_in FROM {} ORDER BY n", settings.name(table));
            let rows = retry(async || DB::run(&mut *db.pool().acquire().await?, &select).await).await?;
            let write = |row: Vec<i64>| {
                (row[0] as usize, Write { key: row[1], n: row[2], present: row[3] == 1, made_in: row[4] })
            };
            Ok::<_, Failure>(rows.into_iter().map(write))
        };
        let mut truths = <[Self; 2]>::default();
        for (store, last) in rows("counters").await?.filter(|(_, last)| last.present) {
            truths[store].contents.insert(last.key, last.n);
        }
        for (store, write) in rows("history").await? {
            truths[store].history.push(write);
        }
        Ok(truths)
    }

    pub fn stale_keys_in(&self, copy: &Contents) -> u64 {
        (0..KEYS).filter(|key| copy.get(key) != self.contents.get(key)).count() as u64
    }
}
