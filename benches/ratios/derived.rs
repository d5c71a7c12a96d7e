//! Indexes, derived values and `catch_up`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use flowstore::TxContext;
use flowstore::sqlx::{self, AssertSqlSafe, Sqlite};

use crate::adopted::{Product, run, tables};
use crate::cache::zipf;
use crate::{compare, is_wanted, median, nanos_each, sqlite};

const ROWS: i64 = 100_000;
const SHAPES: i64 = 50;

async fn time_each<T>(keys: &[i64], get: impl AsyncFn(&i64) -> flowstore::Result<T>) -> f64 {
    let started = Instant::now();
    for key in keys {
        black_box(get(key).await.unwrap());
    }
    nanos_each(started, keys.len())
}

pub async fn hits() {
    if !is_wanted("index_hit_vs_get") && !is_wanted("derived_hit_vs_get") {
        return;
    }
    let ((_folder, db), room) = (sqlite().await, 2 * ROWS as u64);
    drop(tables(&db, ROWS).await);
    run(&db, "CREATE INDEX prices ON captured (price)").await;
    let store = db.adopt::<i64, Product>("captured").max_capacity(room).open().await.unwrap();
    let (index, products) = (store.index::<i64>("price").max_capacity(room).open().await.unwrap(), store.clone());
    let derived = db.derive("products", move |cx, id: i64| async move { cx.get(&products, &id).await });
    let derived = derived.max_capacity(room).open().await.unwrap();

    let keys = Vec::from_iter(zipf(1_000_000, 1).into_iter().map(|key| key as i64 + 1));
    let gets = async || time_each(&keys, async |key| store.get(key).await).await;
    compare("index_hit_vs_get", "ns", 9, async || time_each(&keys, async |key| index.get(key).await).await, gets).await;
    compare("derived_hit_vs_get", "ns", 9, async || time_each(&keys, async |key| derived.get(key).await).await, gets)
        .await;
    assert!([store.stats(), index.stats(), derived.stats()].iter().all(|stats| stats.misses <= ROWS as u64));
}

/// Times only `committed`, which applies a commit that the database has made. The cached values depend on other
/// rows of the same table, by 50 queries that each read another column.
pub async fn commits() {
    if !is_wanted("commit_with_100k_derived") {
        return;
    }
    let open = async |cached: i64| {
        let (folder, db) = sqlite().await;
        let columns = String::from_iter((0..SHAPES).map(|column| format!(", c{column} text")));
        run(&db, &format!("CREATE TABLE numbers (id INTEGER PRIMARY KEY{columns})")).await;
        db.track(["numbers"]).await.unwrap();
        let derived = db.derive("numbers", |cx, key: i64| async move {
            let sql = AssertSqlSafe(format!("SELECT count(c{}) FROM numbers WHERE id = $1", key % SHAPES));
            Ok(sqlx::query_scalar::<_, i64>(sql).bind(key).fetch_one(&cx).await?)
        });
        let derived = derived.max_capacity(2 * ROWS as u64).max_age(None).open().await.unwrap();
        time_each(&Vec::from_iter(0..cached), async |key| derived.get(key).await).await;
        async move || {
            let (_kept, mut samples) = (&folder, Vec::new());
            for _ in 0..101 {
                let mut transaction = db.pool().begin().await.unwrap();
                let mut tx = TxContext::<<Sqlite as flowstore::sqlx::Database>::Connection>::borrowed(&mut transaction);
                let insert = sqlx::query("INSERT INTO numbers (id) VALUES ($1)").bind(fastrand::i64(..0));
                insert.execute(tx.connection()).await.unwrap();
                let pending = tx.prepare().await.unwrap();
                transaction.commit().await.unwrap();
                let started = Instant::now();
                pending.committed();
                samples.push(nanos_each(started, 1));
                db.catch_up(Duration::from_secs(60)).await.unwrap();
            }
            assert_eq!(derived.stats().entries, cached as u64);
            median(samples)
        }
    };
    compare("commit_with_100k_derived", "ns", 9, open(ROWS).await, open(0).await).await;
}

pub async fn postgres() {
    use flowstore::Database;
    use flowstore::sqlx::{PgExecutor, Postgres};

    const QUERIES: [&str; 3] = [
        "SELECT price FROM captured WHERE id = $1::int",
        "SELECT count(*) FROM captured WHERE id BETWEEN $1::int AND $1::int + 20",
        "SELECT max(b.stock) FROM captured a JOIN captured b ON b.id = a.price::int WHERE a.id = $1::int",
    ];
    async fn number(executor: impl PgExecutor<'_>, sql: &'static str, id: i64) -> flowstore::Result<i64> {
        Ok(sqlx::query_scalar(sql).bind(id).fetch_one(executor).await?)
    }

    if !is_wanted("derived_miss_vs_bare") && !is_wanted("catch_up_vs_select") {
        return;
    }
    let server = crate::servers::Server::postgres(true);
    let db = Database::<Postgres>::connect(&server.postgres_url("postgres")).await.unwrap();
    let (_store, keys) = (tables(&db, ROWS).await, Vec::from_iter(1..=300));
    let derived = db.derive("three", |cx, id: i64| async move {
        Ok(number(&cx, QUERIES[0], id).await?
            + number(&cx, QUERIES[1], id).await?
            + number(&cx, QUERIES[2], id).await?)
    });
    let derived = derived.open().await.unwrap();
    let runs = async || {
        derived.invalidate_all();
        time_each(&keys, async |key| derived.get(key).await).await / 1000.0
    };
    let bare = async |id: &i64| {
        let mut tx = db.pool().begin_with("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY").await?;
        for query in QUERIES {
            number(&mut *tx, query, *id).await?;
        }
        Ok(tx.commit().await?)
    };
    compare("derived_miss_vs_bare", "µs", 15, runs, async || time_each(&keys, bare).await / 1000.0).await;

    let catch_ups = async || time_each(&keys, async |_| db.catch_up(Duration::from_secs(60)).await).await / 1000.0;
    let selects = async || time_each(&keys, async |id| number(db.pool(), QUERIES[0], *id).await).await / 1000.0;
    compare("catch_up_vs_select", "µs", 15, catch_ups, selects).await;
}
