//! What adoption and tracking cost a table's other writers. A store or a derived value follows the table meanwhile.

use std::time::{Duration, Instant};

use flowstore::Database;
use flowstore::sql::AdoptedStore;
use flowstore::sqlx::postgres::PgPoolOptions;
use flowstore::sqlx::{self, Postgres};
use serde::{Deserialize, Serialize};

use crate::plain_sql::PlainSql;
use crate::postgres::{WRITERS, commits_a_second};
use crate::{compare, is_wanted};

const ROWS: i64 = 100_000;

#[derive(Serialize, Deserialize)]
pub struct Product {
    pub name: String,
    pub price: i64,
    pub stock: i64,
    pub vendor: String,
}

/// Gives the milliseconds that it took.
pub async fn run<DB: PlainSql>(db: &Database<DB>, sql: &str) -> f64 {
    let (mut connection, started) = (db.pool().acquire().await.unwrap(), Instant::now());
    DB::run(&mut connection, sql).await.unwrap();
    started.elapsed().as_secs_f64() * 1e3
}

/// Fills `plain` and `captured` alike.
async fn fill<DB: PlainSql>(db: &Database<DB>, rows: i64) {
    for table in ["plain", "captured"] {
        let fill = format!(
            "DROP TABLE IF EXISTS {table};
             CREATE TABLE {table} (id integer PRIMARY KEY, name text, price bigint, stock bigint, vendor text);
             WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
             INSERT INTO {table} SELECT i, 'product ' || i, i, 0, 'vendor ' || i % 100 FROM n; ANALYZE {table}"
        );
        run(db, &fill).await;
    }
}

/// The same, and adopts the second.
pub async fn tables<DB: PlainSql>(db: &Database<DB>, rows: i64) -> AdoptedStore<i64, Product, DB> {
    fill(db, rows).await;
    db.adopt("captured").open().await.unwrap()
}

/// Waits until the store has read the log, which would otherwise slow the next round.
async fn settle<DB: PlainSql>(db: &Database<DB>) {
    db.catch_up(Duration::from_secs(60)).await.unwrap();
}

async fn bulk<DB: PlainSql>(name: &str, db: &Database<DB>, vacuum: bool) {
    let _store = tables(db, ROWS).await;
    let update = async |table: &str| {
        let time = run(db, &format!("UPDATE {table} SET stock = stock + 1")).await;
        settle(db).await;
        if vacuum {
            run(db, &format!("VACUUM {table}")).await;
        }
        time
    };
    compare(name, "ms", 7, async || update("captured").await, async || update("plain").await).await;
}

pub async fn sqlite() {
    if is_wanted("sqlite_bulk_vs_bare") {
        let (_folder, db) = crate::sqlite().await;
        bulk("sqlite_bulk_vs_bare", &db, false).await;
    }
}

async fn single_updates(name: &str, db: &Database<Postgres>) {
    let updates = async |update: &'static str| {
        let pool = db.pool().clone();
        commits_a_second(move || {
            let pool = pool.clone();
            async move { _ = sqlx::query(update).bind(fastrand::i32(1..=ROWS as i32)).execute(&pool).await.unwrap() }
        })
        .await
    };
    let ours = async || updates("UPDATE captured SET stock = stock + 1 WHERE id = $1").await;
    let bare = async || updates("UPDATE plain SET stock = stock + 1 WHERE id = $1").await;
    compare(name, "commits a second", 11, ours, bare).await;
}

/// The mean, for a counter in a tracked row of 64 kB that does not compress.
async fn wal_of_an_update(db: &Database<Postgres>) -> i64 {
    const UPDATES: i64 = 1000;
    let fill = "CREATE TABLE pages (id integer PRIMARY KEY, views bigint, body text);
                INSERT INTO pages SELECT 1, 0, string_agg(md5(i::text), '') FROM generate_series(1, 2048) i";
    run(db, fill).await;
    db.track(["pages"]).await.unwrap();
    let position = async || {
        let bytes = sqlx::query_scalar::<_, i64>("SELECT (pg_current_wal_insert_lsn() - '0/0')::bigint");
        bytes.fetch_one(db.pool()).await.unwrap()
    };
    let before = position().await;
    for _ in 0..UPDATES {
        run(db, "UPDATE pages SET views = views + 1").await;
    }
    (position().await - before) / UPDATES
}

pub async fn postgres() {
    let connect = async || {
        let server = crate::servers::Server::postgres(true);
        let pool = PgPoolOptions::new().max_connections(WRITERS).connect(&server.postgres_url("postgres")).await;
        (Database::new(pool.unwrap()).await.unwrap(), server)
    };
    if is_wanted("bulk_vs_bare") {
        let (db, _server) = connect().await;
        bulk("bulk_vs_bare", &db, true).await;
    }
    if is_wanted("plain_write_vs_bare") {
        let (db, _server) = connect().await;
        let _store = tables(&db, ROWS).await;
        single_updates("plain_write_vs_bare", &db).await;
    }
    if is_wanted("tracked_write_vs_bare") {
        let (db, _server) = connect().await;
        fill(&db, ROWS).await;
        db.track(["captured"]).await.unwrap();
        let stock = db.derive("stock", |cx, id: i32| async move {
            Ok(sqlx::query_scalar::<_, i64>("SELECT stock FROM captured WHERE id = $1").bind(id).fetch_one(&cx).await?)
        });
        let stock = stock.open().await.unwrap();
        stock.get(&1).await.unwrap();
        single_updates("tracked_write_vs_bare", &db).await;
    }
    if is_wanted("tracked_wal_bytes") {
        let (db, _server) = connect().await;
        println!("tracked_wal_bytes {}", wal_of_an_update(&db).await);
    }
    if is_wanted("behind_bulk_vs_update") {
        let (db, _server) = connect().await;
        let _store = tables(&db, 3 * ROWS).await;
        let delay = async || {
            run(&db, "UPDATE captured SET stock = stock + 1").await;
            let started = Instant::now();
            settle(&db).await;
            started.elapsed().as_secs_f64() * 1e3
        };
        let update = async || run(&db, "UPDATE plain SET stock = stock + 1").await;
        compare("behind_bulk_vs_update", "ms", 3, delay, update).await;
    }
}
