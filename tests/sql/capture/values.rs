//! A `put` stores the whole value, and keys mean the same to reads and writes.

use flowstore::sqlx::Sqlite;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::items;
use crate::place::{Engine, Place};
use crate::streams::assert_mentions;

on_each_database!(
    a_skipped_field_is_stored_or_refused,
    json_null_and_nul_characters_survive,
    a_key_that_the_column_cannot_hold_is_absent,
    a_key_type_that_cannot_fit_is_refused,
    another_spelling_of_a_key_removes_its_row,
);

async fn a_skipped_field_is_stored_or_refused<DB: Engine>(place: Place<DB>) {
    #[derive(Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        note: String,
        qty: i64,
    }
    #[derive(Serialize, Deserialize)]
    struct Hidden {
        #[serde(skip_serializing)]
        #[expect(dead_code, reason = "nothing can read it back")]
        note: String,
        qty: i64,
    }
    let (db, _) = items(&place).await;
    let hidden = db.adopt::<i64, Hidden>("items").open().await.unwrap();
    assert_mentions(db.auto_commit().put(&hidden, &1, Hidden { note: "new".into(), qty: 9 }).await, &["\"note\""]);
    let sparse = db.adopt::<i64, Sparse>("items").open().await.unwrap();
    db.auto_commit().put(&sparse, &1, Sparse { name: None, note: String::new(), qty: 2 }).await.unwrap();
    assert_eq!(place.shell("SELECT qty FROM items WHERE name IS NULL AND note = ''"), "2");
}

async fn json_null_and_nul_characters_survive<DB: Engine>(place: Place<DB>) {
    place.shell(
        "CREATE TABLE t (id bigint PRIMARY KEY, needed jsonb NOT NULL, optional jsonb, plain json);
         INSERT INTO t VALUES (1, 'null', 'null', NULL)",
    );
    let db = place.connect().await;
    let store = db.adopt::<i64, Value>("t").open().await.unwrap();
    let mut row = Value::clone(&store.get(&1).await.unwrap().unwrap());
    db.auto_commit().put(&store, &1, row.clone()).await.unwrap();
    assert_eq!(place.shell("SELECT needed, optional FROM t WHERE plain IS NULL"), "null|null");

    row["plain"] = json!({"text": "a\0b"});
    db.auto_commit().put(&store, &1, row.clone()).await.unwrap();
    store.invalidate_all();
    assert_eq!(store.get(&1).await.unwrap().as_deref(), Some(&row));
}

async fn a_key_that_the_column_cannot_hold_is_absent<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    store.invalidate_all();
    let found = store.get_many(&[1, 1 << 40]).await.into_iter().map(|found| found.unwrap().is_some());
    assert_eq!(found.collect::<Vec<_>>(), [true, false]);
    let mut tx = db.begin().await.unwrap();
    assert!(store.get_for_update(&mut tx, &(1 << 40)).await.unwrap().is_none());
    store.remove_all(&mut tx, [1 << 40, 1]).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT count(*) FROM items"), "0");
}

async fn a_key_type_that_cannot_fit_is_refused<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE t (id uuid PRIMARY KEY); CREATE TABLE codes (code text PRIMARY KEY)");
    let db = place.connect().await;
    assert_mentions(db.adopt::<i64, Value>("t").open().await, &["\"id\"", DB::pick("UUID", "uuid")]);
    assert_mentions(db.adopt::<i64, Value>("codes").open().await, &["\"code\"", DB::pick("TEXT", "text")]);
    assert!(db.stores().await.unwrap().is_empty());
    // These read a number too, but they are written as text.
    db.adopt::<rust_decimal::Decimal, Value>("codes").open().await.unwrap();
    db.adopt::<char, Value>("codes").open().await.unwrap();
}

async fn another_spelling_of_a_key_removes_its_row<DB: Engine>(place: Place<DB>) {
    place.shell(DB::pick(
        "CREATE TABLE t (id text COLLATE NOCASE PRIMARY KEY); INSERT INTO t VALUES ('tea')",
        "CREATE EXTENSION citext; CREATE TABLE t (id citext PRIMARY KEY); INSERT INTO t VALUES ('tea')",
    ));
    let db = place.connect().await;
    let store = db.adopt::<String, Value>("t").open().await.unwrap();
    assert!(store.get("TEA").await.unwrap().is_some());
    db.auto_commit().remove(&store, "TEA").await.unwrap();
    assert_eq!(place.shell("SELECT id FROM t"), "");
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_timestamps_keep_their_spelling() {
    #[derive(Clone, Serialize, Deserialize)]
    struct Times {
        local: chrono::NaiveDateTime,
        utc: chrono::DateTime<chrono::Utc>,
    }
    let place = Sqlite::place();
    place.shell("CREATE TABLE t (id INTEGER PRIMARY KEY, local, utc); INSERT INTO t VALUES (1, '2024-01-02 03:04:05', '2024-01-02 03:04:05')");
    let db = place.connect().await;
    let store = db.adopt::<i64, Times>("t").open().await.unwrap();
    let mut times = Times::clone(&store.get(&1).await.unwrap().unwrap());
    db.auto_commit().put(&store, &1, times.clone()).await.unwrap();
    assert_eq!(place.shell("SELECT local, utc FROM t"), "2024-01-02 03:04:05|2024-01-02 03:04:05");
    times.utc += chrono::TimeDelta::hours(1);
    db.auto_commit().put(&store, &1, times).await.unwrap();
    assert_eq!(place.shell("SELECT utc FROM t"), "2024-01-02 04:04:05");
}
