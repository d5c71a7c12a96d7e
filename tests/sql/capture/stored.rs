//! On PostgreSQL, the caches get what a table has stored, at a cost that its owner can bear.

use std::sync::atomic::Ordering::SeqCst;

use flowstore::Database;
use flowstore::sql::{DatabaseOptions, TableState};
use flowstore::sqlx::Postgres;
use serde_json::{Value, json};

use super::{Item, cached, item, items};
use crate::place::{Engine, shared_postgres};
use crate::plain_sql::PlainSql;
use crate::streams::{PATIENCE, next_commit};

#[tokio::test(flavor = "multi_thread")]
async fn a_generated_column_has_its_computed_value() {
    let place = Postgres::place();
    // From PostgreSQL 18 it is virtual by default.
    let kind = if place.is_postgres_before(18) { "STORED" } else { "" };
    place.shell(&format!(
        "CREATE TABLE t (id int PRIMARY KEY, price int, total bigint GENERATED ALWAYS AS (price * 2) {kind},
                         third numeric(6, 1) GENERATED ALWAYS AS (price / 3.0) {kind})"
    ));
    let db = place.connect().await;
    let store = db.adopt::<i64, Value>("t").columns(["total", "third"]).record_old_values().open().await.unwrap();
    let mut events = store.subscribe();
    for (write, total, third) in [("INSERT INTO t VALUES (1, 4)", 8, 1.3), ("UPDATE t SET price = 5", 10, 1.7)] {
        place.shell(write);
        assert_eq!(next_commit(&mut events).await, [(1, Some(json!({"id": 1, "total": total, "third": third})))]);
    }
    assert_eq!(db.check(&["t"]).await.unwrap()[0].state, TableState::Whole);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backfill_needs_no_temporary_file() {
    let place = Postgres::place();
    let _open = items(&place).await;
    place.shell("INSERT INTO items SELECT i, 'tea', 0, repeat('x', 1000) FROM generate_series(2, 2000) i");
    place.shell("SET work_mem = '64kB'; SET temp_file_limit = '1MB'; UPDATE items SET qty = 2");
    assert_eq!(place.shell("SELECT sum(qty) FROM items"), "4000");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_truncated_partitions_rows_are_absent_at_once() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int) PARTITION BY LIST (id);
         CREATE TABLE first PARTITION OF items FOR VALUES IN (1); CREATE TABLE rest PARTITION OF items DEFAULT;
         INSERT INTO items VALUES (1, 'tea', 1), (2, 'rum', 2)",
    );
    let db = place.connect_with(DatabaseOptions::new()).await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    db.catch_up(PATIENCE).await.unwrap();
    assert!(store.get(&1).await.unwrap().is_some());
    let mut tx = db.begin().await.unwrap();
    Postgres::run(tx.connection(), "TRUNCATE first").await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(store.get(&1).await.unwrap(), None);
    assert_eq!(store.get(&2).await.unwrap().as_deref(), Some(&item("rum", 2)));

    // Truncating the whole table is one truncation, whatever its partitions.
    let resets = "SELECT count(*) FROM flowstore_log WHERE xid = pg_current_xact_id()";
    assert_eq!(place.shell(&format!("TRUNCATE items; {resets}")), "1");
    assert_eq!(place.shell(&format!("TRUNCATE items; INSERT INTO items VALUES (1); TRUNCATE first; {resets}")), "3");
}

#[tokio::test(flavor = "multi_thread")]
async fn no_values_are_read_of_a_table_that_has_no_store_open() {
    let place = Postgres::place();
    let (writer, _) = items(&place).await;
    place.shell("CREATE TABLE large (id int PRIMARY KEY, n int, body text)");
    writer.adopt::<i64, Value>("large").install().await.unwrap();
    let (port, proxy) = crate::proxy::start(shared_postgres().port).await;
    let url = place.url.replace(&format!(":{}/", shared_postgres().port), &format!(":{port}/"));
    let db = Database::<Postgres>::connect(&url).await.unwrap();
    let rows = cached(&db, "SELECT count(*) FROM large").await;

    // A few rows come with the poll, many in pages, and a transaction reads back its own.
    let insert =
        |ids: &str| format!("INSERT INTO large SELECT i, 0, repeat('x', 1000000) FROM generate_series({ids}) i");
    place.shell(&insert("1, 3"));
    db.catch_up(PATIENCE).await.unwrap();
    place.shell(&format!("{}; INSERT INTO large SELECT generate_series(100, 2199)", insert("4, 6")));
    let mut tx = db.begin().await.unwrap();
    Postgres::run(tx.connection(), &insert("7, 9")).await.unwrap();
    tx.commit().await.unwrap();
    db.catch_up(PATIENCE).await.unwrap();
    assert_eq!(*rows.get(&()).await.unwrap(), 2109);
    assert!(proxy.received.load(SeqCst) < 2_500_000, "{:?}", proxy.received);
}
