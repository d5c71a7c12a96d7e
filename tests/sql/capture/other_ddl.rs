//! On SQLite, a table is reset for its own DDL, and for none that shows itself to be about something else.

use flowstore::sql::LogEvent;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, StoreEvent};
use serde_json::Value;

use super::{ITEMS, Item, item, items, until_qty};
use crate::place::Engine;
use crate::streams::{next, next_commit, next_event};

const RESETS: &str = "SELECT count(*) FROM flowstore_log WHERE store = 'items' AND codec = 'row:lost'";

/// A new snapshot first mends its tables, as a running store does within a second.
async fn look(db: &Database<Sqlite>) {
    let mut changes = db.changes().with_snapshot().open().await.unwrap();
    while !matches!(next(&mut changes).await.unwrap(), LogEvent::Commit(_)) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn upkeep_and_ddl_on_other_tables_give_no_reset() {
    let statements = [
        "VACUUM",
        "ANALYZE; VACUUM",
        "ALTER TABLE other ADD b; ALTER TABLE other ADD c",
        "ALTER TABLE other RENAME a TO b; ALTER TABLE other RENAME TO another",
        "DROP INDEX by_a; ALTER TABLE other DROP a; CREATE INDEX names ON items (name)",
        "DROP VIEW v; DROP TABLE other; VACUUM",
        "CREATE VIRTUAL TABLE words USING fts5(word); ALTER TABLE words RENAME TO terms",
    ];
    for statement in statements {
        let place = Sqlite::place();
        place.shell(
            "CREATE TABLE other (id integer PRIMARY KEY, a); CREATE INDEX by_a ON other (a); CREATE VIEW v AS SELECT id FROM other",
        );
        let (db, store) = items(&place).await;
        place.shell("UPDATE items SET qty = 2");
        until_qty(&store, 1, Some(2)).await;
        let mut events = store.subscribe();
        place.shell(statement);
        look(&db).await;
        assert_eq!(place.shell(RESETS), "0", "{statement}");
        place.shell("UPDATE items SET qty = 3");
        assert_eq!(next_commit(&mut events).await, [(1, Some(item("tea", 3)))], "{statement}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn vacuums_do_not_add_up_to_a_reset_even_in_a_file_that_had_no_note() {
    let place = Sqlite::place();
    std::fs::copy(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format2/sqlite.db"), place.file("test.db"))
        .unwrap();
    let db = place.connect_with(flowstore::sql::DatabaseOptions::new().retention(None)).await;
    look(&db).await;
    for _ in 0..3 {
        place.shell("VACUUM");
        look(&db).await;
    }
    assert_eq!(place.shell(&RESETS.replace("items", "people")), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn making_another_tables_triggers_again_gives_no_reset() {
    let place = Sqlite::place();
    let (db, _store) = items(&place).await;
    place.shell("CREATE TABLE other (id integer PRIMARY KEY, a)");
    db.adopt::<i64, Value>("other").install().await.unwrap();
    place.shell("CREATE UNIQUE INDEX by_a ON other (a)");
    look(&db).await;
    db.undo_adoption("other").await.unwrap();
    place.shell("VACUUM");
    look(&db).await;
    assert_eq!(place.shell(RESETS), "0");
}

/// Each leaves the table's schema as it was, to the letter.
#[tokio::test(flavor = "multi_thread")]
async fn ddl_that_was_undone_gives_a_reset_even_among_other_ddl() {
    let triggers = |each: &str| {
        format!("SELECT {each} || ';' FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = 'items' ORDER BY rowid")
    };
    for besides in ["", "ALTER TABLE other RENAME TO another; CREATE TABLE more (a); DROP TABLE words;"] {
        for case in 0..4 {
            let place = Sqlite::place();
            let table = ITEMS.replace("qty integer, note text", "note text, qty integer DEFAULT 7");
            place.shell(&format!(
                "CREATE TABLE other (id integer PRIMARY KEY); CREATE VIEW v AS SELECT * FROM other;
                 CREATE VIRTUAL TABLE words USING fts5(word); {table}; INSERT INTO items VALUES (1, 'tea', '', 1)"
            ));
            let store = place.connect().await.adopt::<i64, Item>("items").open().await.unwrap();
            until_qty(&store, 1, Some(1)).await;
            let (drop, make) = (place.shell(&triggers("'DROP TRIGGER ' || name")), place.shell(&triggers("sql")));
            let (ddl, qty) = match case {
                0 => ("ALTER TABLE items DROP qty; ALTER TABLE items ADD qty integer DEFAULT 7;".into(), Some(7)),
                1 => (format!("{drop} UPDATE items SET qty = 7; {make}"), Some(7)),
                2 => (format!("DROP TABLE items; {table}; {make}"), None),
                _ => {
                    let displace = "REPLACE INTO items VALUES (2, 'tea', '', 2)";
                    (format!("CREATE UNIQUE INDEX names ON items (name); {displace}; DROP INDEX names;"), None)
                }
            };
            let mut events = store.subscribe();
            place.shell(&format!("BEGIN; {besides} {ddl} COMMIT"));
            while !matches!(next_event(&mut events).await, StoreEvent::Reset) {}
            until_qty(&store, 1, qty).await;
        }
    }
}
