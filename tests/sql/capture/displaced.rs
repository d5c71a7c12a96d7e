//! SQLite's `OR REPLACE` removes rows, and fires no trigger for them.

use flowstore::sqlx::Sqlite;

use super::{ITEMS, Item, cached, until_qty};
use crate::place::Engine;
use crate::streams::PATIENCE;

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_a_before_trigger_puts_in_the_way_is_followed() {
    let place = Sqlite::place();
    place.shell(&format!(
        "{ITEMS}; CREATE UNIQUE INDEX names ON items (name); INSERT INTO items VALUES (1, 'tea', 1, '');
         CREATE TRIGGER in_the_way BEFORE INSERT ON items BEGIN UPDATE items SET name = NEW.name WHERE id = 1; END"
    ));
    let store = place.connect().await.adopt::<i64, Item>("items").open().await.unwrap();
    until_qty(&store, 1, Some(1)).await;
    place.shell("REPLACE INTO items VALUES (2, 'rum', 2, '')");
    until_qty(&store, 1, None).await;
}

/// Row 1 is cached, and the write displaces it.
async fn displaces(table: &str, write: &str) {
    let place = Sqlite::place();
    place.shell(&format!("{table}; INSERT INTO items (id, name, qty) VALUES (1, 'tea', 1), (2, 'rum', 1)"));
    let db = place.connect().await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    let count = cached(&db, "SELECT count(*) FROM items WHERE id = 1").await;
    until_qty(&store, 1, Some(1)).await;
    place.shell(write);
    db.catch_up(PATIENCE).await.unwrap();
    assert_eq!((store.get(&1).await.unwrap(), *count.get(&()).await.unwrap()), (None, 0));
}

const COLUMNS: &str = "CREATE TABLE items (id INTEGER PRIMARY KEY, qty INT, name TEXT";

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_a_generated_column_displaces_is_absent() {
    let table = format!("{COLUMNS}, slug AS (lower(name) || qty) UNIQUE)");
    displaces(&table, "UPDATE OR REPLACE items SET name = 'TEA' WHERE id = 2").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_a_generated_rowid_displaces_is_absent() {
    let table = format!("{COLUMNS}, odd AS (id % 2) UNIQUE)");
    displaces(&table, "REPLACE INTO items (name, qty) VALUES ('gin', 1)").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_a_default_in_place_of_null_displaces_is_absent() {
    let table = format!("{COLUMNS} NOT NULL DEFAULT 'tea' UNIQUE)");
    displaces(&table, "REPLACE INTO items VALUES (3, 1, NULL)").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_is_displaced_after_a_before_trigger_has_changed_the_written_row_is_absent() {
    let table = format!(
        "{COLUMNS}, part DEFAULT 0, UNIQUE (name, part));
         CREATE TRIGGER own BEFORE UPDATE OF name ON items BEGIN UPDATE items SET part = 0 WHERE id = OLD.id; END"
    );
    displaces(&table, "UPDATE items SET part = 1 WHERE id = 2; UPDATE OR REPLACE items SET name = 'tea' WHERE id = 2")
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_an_index_on_an_expression_displaces_is_absent() {
    let table = format!("{COLUMNS}); CREATE UNIQUE INDEX \"a (b\" ON items (qty, substr(lower(name), 1, 3) DESC)");
    displaces(&table, "REPLACE INTO items VALUES (3, 1, 'TEAS')").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_with_a_null_key_reaches_queries() {
    let place = Sqlite::place();
    place.shell("CREATE TABLE items (id BIGINT PRIMARY KEY, name TEXT UNIQUE, qty INT)");
    let db = place.connect().await;
    let _store = db.adopt::<i64, Item>("items").open().await.unwrap();
    let sum = cached(&db, "SELECT coalesce(sum(qty), 0) FROM items").await;
    for (write, expected) in [
        ("INSERT INTO items VALUES (NULL, 'tea', 5)", 5),
        ("UPDATE items SET qty = 6", 6),
        ("REPLACE INTO items VALUES (NULL, 'tea', 7)", 7),
        ("DELETE FROM items", 0),
    ] {
        place.shell(write);
        db.catch_up(PATIENCE).await.unwrap();
        assert_eq!(*sum.get(&()).await.unwrap(), expected, "{write}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partial_indexs_expression_is_not_computed_for_rows_outside_it() {
    let table = format!(
        "{COLUMNS}, doc DEFAULT 'no JSON');
         CREATE UNIQUE INDEX docs ON items (json_extract(doc, '$.a')) WHERE json_valid(doc) AND rowid <> 0"
    );
    let writes = r#"INSERT INTO items VALUES (3, 1, '', '{'); UPDATE items SET doc = '[' WHERE id = 2;
        UPDATE items SET doc = '{"a": 1}' WHERE id = 1; REPLACE INTO items VALUES (4, 1, '', '{"a":1}')"#;
    displaces(&table, writes).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_may_have_as_many_columns_as_sqlite_allows() {
    for width in [400, 2000] {
        let place = Sqlite::place();
        let columns: String = (3..width).map(|n| format!(", c{n} INT")).collect();
        place.shell(&format!("{COLUMNS} AS (qty) STORED UNIQUE{columns}); INSERT INTO items (id, qty) VALUES (1, 1)"));
        let db = place.connect_with(crate::log::stopped()).await;
        db.track(["items"]).await.unwrap();
        let logged = || place.shell("SELECT count(*) FROM flowstore_log WHERE tags IS NOT NULL");
        place.shell("REPLACE INTO items (id, qty) VALUES (2, 1); UPDATE items SET c3 = 1; DELETE FROM items");
        assert_eq!(logged(), "4");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_that_a_partial_index_named_with_its_table_can_be_dropped() {
    let table = format!(
        "{COLUMNS} UNIQUE, a, b); CREATE UNIQUE INDEX part ON items (qty) WHERE items.a > 1.5 AND main . \"items\".b"
    );
    let writes = "BEGIN IMMEDIATE; DROP INDEX part; ALTER TABLE items DROP COLUMN a; ALTER TABLE items DROP COLUMN b;
        REPLACE INTO items VALUES (3, 1, 'tea'); COMMIT";
    displaces(&table, writes).await;
}
