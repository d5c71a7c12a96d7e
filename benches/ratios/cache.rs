//! The hot set against caches that know nothing of a database. All use the same hasher.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use flowstore::sqlx;
use flowstore::{CacheLoader, FlowStore, Key, Loaded, Version, Versioned, VersionedMapEvent};
use foldhash::fast::RandomState;
use futures::FutureExt;
use futures::executor::block_on;
use serde::{Deserialize, Serialize};

use crate::{compare, is_wanted, nanos_each, print, sqlite};

const KEYS: u64 = 100_000;
/// So that no peer evicts.
const ROOM: u64 = 2 * KEYS;

type Moka<K> = moka::sync::Cache<K, Arc<u64>, RandomState>;

fn moka<K: Key>(capacity: u64) -> Moka<K> {
    moka::sync::Cache::builder().max_capacity(capacity).build_with_hasher(RandomState::default())
}

pub fn zipf(count: usize, seed: u64) -> Vec<u64> {
    crate::zipf::keys(KEYS, count, seed)
}

/// Every key has a value, at no cost.
struct Free;

impl<K: Key> CacheLoader<K, u64> for Free {
    async fn load(&self, _: &K) -> flowstore::Result<Loaded<u64>> {
        Ok(Loaded::Present(Versioned::new(0, Version::new(0))))
    }
}

fn time_each(keys: &[u64], get: impl Fn(&u64) -> Option<Arc<u64>>) -> f64 {
    let started = Instant::now();
    keys.iter().for_each(|key| drop(black_box(get(key).unwrap())));
    nanos_each(started, keys.len())
}

/// On a real store that follows its log, so each hit also checks the staleness bound.
pub async fn hits() {
    if ![
        "hit_vs_moka",
        "hit_vs_quick_cache",
        "uniform_hit_vs_moka",
        "uniform_hit_vs_quick_cache",
        "hot_key_vs_quick_cache",
        "same_values_vs_quick_cache",
    ]
    .into_iter()
    .any(is_wanted)
    {
        return;
    }
    let (_folder, db) = sqlite().await;
    let store = db.store::<u64, u64>("hits").max_capacity(ROOM).open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    store.put_all(&mut tx, (0..KEYS).map(|key| (key, key))).await.unwrap();
    store
        .wait_for(&tx.commit().await.unwrap().to_string().parse().unwrap(), std::time::Duration::from_secs(60))
        .await
        .unwrap();
    let (moka, quick) = (moka(ROOM), quick_cache::sync::Cache::new(ROOM as usize));
    (0..KEYS).for_each(|key| moka.insert(key, Arc::new(key)));
    (0..KEYS).for_each(|key| quick.insert(key, Arc::new(key)));

    let gets = async |keys: &[u64]| {
        let started = Instant::now();
        for key in keys {
            black_box(store.get(key).await.unwrap().unwrap());
        }
        nanos_each(started, keys.len())
    };
    let mut random = fastrand::Rng::with_seed(1);
    for (prefix, keys) in [("", zipf(1_000_000, 1)), ("uniform_", (0..1_000_000).map(|_| random.u64(..KEYS)).collect())]
    {
        let ours = async || gets(&keys).await;
        compare(&format!("{prefix}hit_vs_moka"), "ns", 9, ours, async || time_each(&keys, |key| moka.get(key))).await;
        compare(&format!("{prefix}hit_vs_quick_cache"), "ns", 9, ours, async || time_each(&keys, |key| quick.get(key)))
            .await;
    }
    let on_two_threads = |get: &(dyn Fn(&u64) -> Option<Arc<u64>> + Sync)| {
        let started = Instant::now();
        std::thread::scope(|scope| (0..2).for_each(|_| _ = scope.spawn(|| time_each(&vec![7; 2_000_000], get))));
        nanos_each(started, 2_000_000)
    };
    let ours = async || on_two_threads(&|key| store.get(key).now_or_never()?.ok()?);
    compare("hot_key_vs_quick_cache", "ns", 9, ours, async || on_two_threads(&|key| quick.get(key))).await;

    // The peers' values above lie side by side in memory, and ours among a transaction's other allocations.
    (0..KEYS).for_each(|key| quick.insert(key, store.get_cached(&key).flatten().unwrap()));
    let keys = zipf(1_000_000, 1);
    let (ours, peer) = (async || gets(&keys).await, async || time_each(&keys, |key| quick.get(key)));
    compare("same_values_vs_quick_cache", "ns", 9, ours, peer).await;
    assert_eq!(store.stats().misses, 0);
}

pub async fn mixed() {
    if !is_wanted("mixed_vs_moka") {
        return;
    }
    let names: Vec<String> = (0..KEYS).map(|key| format!("account-{key:08}")).collect();
    let (feed, deltas) = futures::channel::mpsc::unbounded::<VersionedMapEvent<String, u64>>();
    let (store, moka) = (FlowStore::builder(Free).max_capacity(ROOM).follow(deltas).build().unwrap(), moka(ROOM));
    for name in &names {
        store.get(name).await.unwrap();
        moka.insert(name.clone(), Arc::new(0));
    }
    let (threads, versions) = ([zipf(500_000, 1), zipf(500_000, 2)], AtomicI64::new(1));
    let on_two_threads = |read: &(dyn Fn(&str) + Sync), write: &(dyn Fn(String) + Sync)| {
        std::thread::scope(|scope| {
            for keys in &threads {
                let operations = keys.iter().map(|key| &names[*key as usize]).enumerate();
                scope.spawn(|| {
                    operations.for_each(|(step, name)| if step % 20 == 0 { write(name.clone()) } else { read(name) })
                });
            }
        });
    };
    let send = |key: String| {
        let version = Version::new(versions.fetch_add(1, Ordering::Relaxed));
        feed.unbounded_send(VersionedMapEvent::Upsert { key, value: Arc::new(1), version }).unwrap();
        version
    };
    let ours = async || {
        let started = Instant::now();
        on_two_threads(&|name| drop(black_box(store.get(name).now_or_never().unwrap())), &|name| _ = send(name));
        // The time includes applying every delta.
        let last = send(names[0].clone());
        while store.get_versioned(&names[0]).await.unwrap().unwrap().version() < last {
            tokio::task::yield_now().await;
        }
        nanos_each(started, 475_000)
    };
    let peer = async || {
        // Our deltas are applied on a third thread, so the peer's writes get one too.
        let (started, (writes, queued)) = (Instant::now(), std::sync::mpsc::channel());
        std::thread::scope(|scope| {
            scope.spawn(|| queued.into_iter().for_each(|name| moka.insert(name, Arc::new(1))));
            on_two_threads(&|name| drop(black_box(moka.get(name))), &|name| writes.send(name).unwrap());
            drop(writes);
        });
        nanos_each(started, 475_000)
    };
    compare("mixed_vs_moka", "ns", 9, ours, peer).await;
}

pub async fn hit_ratio() {
    let shifting = || zipf(1_000_000, 3).into_iter().zip(0..).map(|(key, step)| (key + step / 200_000 * 17_777) % KEYS);
    let ours = async || {
        let store = FlowStore::builder(Free).max_capacity(KEYS / 20).build().unwrap();
        for key in shifting() {
            store.get(&key).await.unwrap();
        }
        store.stats().hits as f64 / 10_000.0
    };
    let peer = async || {
        let moka = moka(KEYS / 20);
        shifting().filter(|key| moka.get(key).or_else(|| (moka.insert(*key, Arc::new(0)), None).1).is_some()).count()
            as f64
            / 10_000.0
    };
    compare("hit_ratio_vs_moka", "% hits", 3, ours, peer).await;
}

#[derive(Serialize, Deserialize)]
pub struct Account {
    pub owner: String,
    pub balance: i64,
}

pub fn account(balance: i64) -> Account {
    Account { owner: "a customer with an ordinary name".into(), balance }
}

pub async fn misses() {
    const ROWS: i64 = 30_000;
    const EACH_ROUND: i64 = 1000;
    if !is_wanted("miss_vs_bare") {
        return;
    }
    let (_folder, db) = sqlite().await;
    let store = db.store::<String, Account>("accounts").max_capacity(1000).open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    store.put_all(&mut tx, (0..ROWS).map(|key| (format!("account-{key}"), account(key)))).await.unwrap();
    let copy = "CREATE TABLE bare (key TEXT PRIMARY KEY, value BLOB); INSERT INTO bare SELECT key ->> '$', value FROM flowstore_entries";
    sqlx::raw_sql(copy).execute(tx.connection()).await.unwrap();
    tx.commit().await.unwrap();
    let keys = || (0..).map(|step| format!("account-{}", step * 7919 % ROWS));
    let (mut our_keys, mut their_keys) = (keys(), keys());
    let ours = async || {
        store.invalidate_all();
        let started = Instant::now();
        for key in our_keys.by_ref().take(EACH_ROUND as usize) {
            black_box(store.get(&key).await.unwrap().unwrap());
        }
        nanos_each(started, EACH_ROUND as usize) / 1000.0
    };
    let peer = async || {
        let started = Instant::now();
        for key in their_keys.by_ref().take(EACH_ROUND as usize) {
            let value: Vec<u8> = sqlx::query_scalar("SELECT value FROM bare WHERE key = ?")
                .bind(key)
                .fetch_one(db.pool())
                .await
                .unwrap();
            black_box(serde_json::from_slice::<Account>(&value).unwrap());
        }
        nanos_each(started, EACH_ROUND as usize) / 1000.0
    };
    compare("miss_vs_bare", "µs", 41, ours, peer).await;
    assert_eq!(store.stats().hits, 0);
}

pub fn memory() {
    const ENTRIES: u64 = 1_000_000;
    if !is_wanted("memory_vs_moka") {
        return;
    }
    let (store, moka) = (FlowStore::builder(Free).max_capacity(ENTRIES).build().unwrap(), moka(ENTRIES));
    let ours = allocation_counter::measure(|| {
        (0..ENTRIES).for_each(|key| drop(block_on(tokio::task::unconstrained(store.get(&key))).unwrap()));
        assert_eq!(store.stats().entries, ENTRIES);
    });
    let peer = allocation_counter::measure(|| {
        (0..ENTRIES).for_each(|key| moka.insert(key, Arc::new(0)));
        moka.run_pending_tasks();
    });
    let each = |bytes: i64| bytes as f64 / ENTRIES as f64;
    print("memory_vs_moka", "bytes", &[(each(ours.bytes_current), each(peer.bytes_current))]);
}
