//! What works on the bare table works on the adopted one, with no service running to repair anything.

use flowstore::sqlx::Sqlite;
use serde_json::Value;

use super::{ITEMS, items, until_qty};
use crate::place::{Engine, Place};
use crate::plain_sql::PlainSql;

on_each_database!(writes_work_after_any_migration, a_long_key_is_written_followed_and_pruned);

/// Adopts `items`, and leaves.
pub async fn adopt<DB: Engine>(place: &Place<DB>, old_values: bool) {
    let db = place.connect().await;
    let adoption = db.adopt::<Value, Value>("items");
    if old_values { adoption.record_old_values() } else { adoption }.open().await.unwrap();
    db.shutdown().await;
}

async fn writes_work_after_any_migration<DB: Engine>(_: Place<DB>) {
    let rebuilt = "CREATE TABLE new (id integer PRIMARY KEY, qty integer); INSERT INTO new SELECT id, qty FROM items;
                   DROP TABLE items; ALTER TABLE new RENAME TO items";
    let mut migrations = vec![
        ("ALTER TABLE items RENAME id TO sku", "items", "sku"),
        ("ALTER TABLE items RENAME TO goods", "goods", "id"),
        ("ALTER TABLE items DROP COLUMN name", "items", "id"),
        ("ALTER TABLE items RENAME name TO title; ALTER TABLE items DROP COLUMN note", "items", "id"),
        (rebuilt, "items", "id"),
        (
            "CREATE TABLE other (id integer, qty integer); DROP TABLE items; ALTER TABLE other RENAME TO goods",
            "goods",
            "id",
        ),
    ];
    migrations.extend(DB::pick(
        vec![],
        vec![
            ("ALTER TABLE items ALTER id TYPE bigint", "items", "id"),
            ("ALTER TABLE items ALTER name TYPE int USING 0", "items", "id"),
            ("CREATE SCHEMA shop; ALTER TABLE items SET SCHEMA shop", "shop.items", "id"),
            ("ALTER TABLE items OWNER TO pg_monitor; SET ROLE pg_monitor", "items", "id"),
            ("ALTER TABLE items DROP CONSTRAINT items_pkey", "items", "id"),
            ("DROP TABLE flowstore_log CASCADE", "items", "id"),
        ],
    ));
    for old_values in [false, true] {
        for (migration, table, key) in &migrations {
            let place = DB::place();
            place.shell(ITEMS);
            adopt(&place, old_values).await;
            // The first write has the session keep its plans.
            let left = place.shell(&format!(
                "INSERT INTO items (id) VALUES (9); DELETE FROM items; {migration};
                 INSERT INTO {table} ({key}, qty) VALUES (1, 1), (2, 2); UPDATE {table} SET qty = 7, {key} = {key} + 2;
                 DELETE FROM {table} WHERE {key} = 3; SELECT {key}, qty FROM {table}"
            ));
            assert_eq!(left, "4|7", "{migration}");
        }
    }
}

async fn a_long_key_is_written_followed_and_pruned<DB: Engine>(place: Place<DB>) {
    place.shell(&format!("CREATE TABLE items (id {} PRIMARY KEY, qty integer)", DB::pick("blob", "bytea")));
    let db = place.connect().await;
    let store = db.adopt::<Vec<u8>, Value>("items").open().await.unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let key: Vec<u8> = (0..1500).map(|_| random.u8(..)).collect();
    let digits: String = key.iter().map(|byte| format!("{byte:02x}")).collect();
    assert_eq!(store.get(&key).await.unwrap(), None);
    place.shell(&format!("INSERT INTO items VALUES ({}{digits}', 1)", DB::pick("x'", r"'\x")));
    crate::streams::eventually(async || store.get(&key).await.unwrap().is_some()).await;

    let followed = store.get_versioned(&key).await.unwrap().unwrap().version();
    db.prune(std::time::Duration::ZERO).await.unwrap();
    store.invalidate_all();
    assert_eq!(store.get_versioned(&key).await.unwrap().unwrap().version(), followed);
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_writers_need_not_trust_the_schema_and_keep_their_counters() {
    let place = Sqlite::place();
    let (db, store) = items(&place).await;
    place.shell("CREATE UNIQUE INDEX names ON items (name)");
    let _with_old_values = db.adopt::<i64, Value>("items").record_old_values().open().await.unwrap();
    let writes = "PRAGMA trusted_schema = OFF; REPLACE INTO items VALUES (77, 'tea', 5, ''); SELECT last_insert_rowid(), changes()";
    assert_eq!(place.shell(writes), "77|1");
    until_qty(&store, 77, Some(5)).await;
    until_qty(&store, 1, None).await;
}

/// SQLite checks every trigger at each ALTER, and has no way for a trigger to outlive a name that it uses.
#[tokio::test(flavor = "multi_thread")]
async fn what_sqlite_makes_impossible() {
    let cases = [
        (
            "PRAGMA legacy_alter_table = ON; ALTER TABLE items RENAME TO old; INSERT INTO old (id) VALUES (1)",
            "no such table: main.items",
        ),
        (
            "DROP INDEX names; ALTER TABLE items RENAME name TO title; ALTER TABLE items DROP COLUMN title",
            "error in trigger",
        ),
        ("DROP TABLE flowstore_log; INSERT INTO items (id) VALUES (1)", "no such table: main.flowstore_log"),
    ];
    for (statements, words) in cases {
        let place = Sqlite::place();
        place.shell(&format!("{ITEMS}; CREATE UNIQUE INDEX names ON items (name)"));
        adopt(&place, false).await;
        let mut owner =
            <flowstore::sqlx::SqliteConnection as flowstore::sqlx::Connection>::connect(&place.url).await.unwrap();
        let error = Sqlite::run(&mut owner, statements).await.unwrap_err().to_string();
        assert!(error.contains(words), "{statements}: {error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_sqlite_a_column_can_be_renamed_and_then_dropped() {
    let place = <flowstore::sqlx::Sqlite as Engine>::place();
    super::items(&place).await.0.shutdown().await;
    let migration = "ALTER TABLE items RENAME qty TO was; ALTER TABLE items ADD qty; UPDATE items SET qty = was + 1;
                     ALTER TABLE items DROP was; ALTER TABLE items DROP note; UPDATE items SET qty = qty + 1";
    assert_eq!(place.shell(&format!("{migration}; SELECT qty FROM items")), "3");
}
