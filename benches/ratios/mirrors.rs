//! Mirrors against ordered maps that know nothing of a database.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::RwLock;
use std::time::Instant;

use flowstore::{Database, VersionedMapEvent};
use futures::TryStreamExt;
use parking_lot::Mutex;
use serde::{Deserialize, Deserializer, Serialize};

use crate::adopted::{Product, tables};
use crate::cache::zipf;
use crate::plain_sql::PlainSql;
use crate::{compare, is_wanted, median, nanos_each, sqlite};

const ROWS: i64 = 100_000;

pub async fn all() {
    gets().await;
    commits().await;
    if is_wanted("sqlite_mirror_load_vs_select") {
        let (_folder, db) = sqlite().await;
        let rows = || flowstore::sqlx::query_as(SELECT).fetch(db.pool());
        loads("sqlite_mirror_load_vs_select", &db, async || rows().map_ok(product).try_collect().await.unwrap()).await;
    }
    if is_wanted("mirror_load_vs_select") {
        let server = crate::servers::Server::postgres(true);
        let db = Database::<flowstore::sqlx::Postgres>::connect(&server.postgres_url("postgres")).await.unwrap();
        let rows = || flowstore::sqlx::query_as(SELECT).fetch(db.pool());
        loads("mirror_load_vs_select", &db, async || rows().map_ok(product).try_collect().await.unwrap()).await;
    }
}

const SELECT: &str = "SELECT id, name, price, stock, vendor FROM captured";

fn product((id, name, price, stock, vendor): (i32, String, i64, i64, String)) -> (i64, Product) {
    (id.into(), Product { name, price, stock, vendor })
}

async fn loads<DB: PlainSql>(name: &str, db: &Database<DB>, select: impl AsyncFn() -> BTreeMap<i64, Product>) {
    let store = tables(db, ROWS).await;
    let ours = async || {
        let (started, mut builder) = (Instant::now(), db.mirror());
        let table = builder.table(&store);
        let mirror = builder.open().await.unwrap();
        assert_eq!(mirror.snapshot().unwrap().iter(&table).len(), ROWS as usize);
        nanos_each(started, 1_000_000)
    };
    let peer = async || {
        let (started, rows) = (Instant::now(), select().await);
        assert_eq!(rows.len(), ROWS as usize);
        nanos_each(started, 1_000_000)
    };
    compare(name, "ms", 9, ours, peer).await;
}

async fn gets() {
    if !is_wanted("mirror_get_vs_btree") {
        return;
    }
    let (_folder, db) = sqlite().await;
    let store = tables(&db, ROWS).await;
    let mut builder = db.mirror();
    let table = builder.table(&store);
    let mirror = builder.open().await.unwrap();
    let rows = flowstore::sqlx::query_as(SELECT).fetch(db.pool()).map_ok(product);
    let btree = RwLock::new(rows.try_collect::<BTreeMap<_, _>>().await.unwrap());
    let keys = zipf(1_000_000, 1);
    let time = |price: &dyn Fn(i64) -> i64| {
        let started = Instant::now();
        keys.iter().for_each(|key| _ = black_box(price(*key as i64 + 1)));
        nanos_each(started, keys.len())
    };
    let ours = async || time(&|key| mirror.snapshot().unwrap().get(&table, &key).unwrap().price);
    compare("mirror_get_vs_btree", "ns", 9, ours, async || time(&|key| btree.read().unwrap()[&key].price)).await;
}

static LAST_DECODED: Mutex<Option<Instant>> = Mutex::new(None);

/// It notes when it is decoded, which is where a mirror begins to apply a commit.
#[derive(Serialize)]
struct Timed(i64);

impl<'de> Deserialize<'de> for Timed {
    fn deserialize<D: Deserializer<'de>>(number: D) -> Result<Self, D::Error> {
        *LAST_DECODED.lock() = Some(Instant::now());
        i64::deserialize(number).map(Self)
    }
}

/// From decoding the row to a reader's seeing it, so that the database's time is left out.
async fn commits() {
    if !is_wanted("mirror_commit_1m_vs_10k") {
        return;
    }
    let open = async |rows: i64| {
        let (folder, db) = sqlite().await;
        let fill = format!(
            "WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n WHERE i + 1 < {rows})
             INSERT INTO flowstore_entries (store, key, version, codec, value) SELECT 'numbers', i, 1, 'json', CAST(i * 7919 % {rows} AS BLOB) FROM n"
        );
        crate::adopted::run(&db, &fill).await;
        // Neither store follows the log, so only the mirror decodes.
        let written = db
            .store::<i64, i64>("numbers")
            .follow(futures::stream::pending::<VersionedMapEvent<_, _>>())
            .open()
            .await
            .unwrap();
        let read = db
            .store::<i64, Timed>("numbers")
            .follow(futures::stream::pending::<VersionedMapEvent<_, _>>())
            .open()
            .await
            .unwrap();
        let mut builder = db.mirror();
        let table = builder.table(&read);
        builder.index(&table, |number| number.0);
        let mirror = builder.open().await.unwrap();
        async move || {
            let (_kept, mut samples) = (&folder, Vec::new());
            for _ in 0..101 {
                let (key, before) = (fastrand::i64(0..rows), mirror.snapshot().unwrap());
                let value = (before.get(&table, &key).unwrap().0 + fastrand::i64(1..rows)) % rows;
                db.auto_commit().put(&written, &key, value).await.unwrap();
                while mirror.snapshot().unwrap().get(&table, &key).unwrap().0 != value {
                    std::hint::spin_loop();
                }
                samples.push(nanos_each(LAST_DECODED.lock().unwrap(), 1000));
            }
            median(samples)
        }
    };
    compare("mirror_commit_1m_vs_10k", "µs", 9, open(1_000_000).await, open(10_000).await).await;
}
