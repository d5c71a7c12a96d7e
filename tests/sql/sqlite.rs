use flowstore::Database;
use flowstore::listen::Listener;
use flowstore::sqlx::{Sqlite, SqlitePool};

use crate::adopted::{Heard, Person, person};
use crate::log::next_logged;
use crate::place::{Engine, get, put, with_numbers};
use crate::streams::{assert_mentions, next_commit};

#[tokio::test(flavor = "multi_thread")]
async fn conflict_clauses_are_captured() {
    let place = Sqlite::place();
    let db = place.connect().await;
    place.shell(
        "CREATE TABLE t (id bigint PRIMARY KEY, name text COLLATE NOCASE UNIQUE, age bigint);
         CREATE UNIQUE INDEX one_of_each_old_age ON t (age) WHERE age > 90;
         INSERT INTO t (rowid, id, name, age) VALUES (10, 1, 'a', 1), (20, 2, 'b', 2), (30, 3, 'c', 99), (40, 4, 'd', 4), (50, 5, 'e', 5)",
    );
    let store = db.adopt::<i64, Person>("T").record_old_values().open().await.unwrap();
    let (mut events, mut changes, heard) = (store.subscribe(), db.changes().open().await.unwrap(), Heard::default());
    let steps = [
        (
            "INSERT OR IGNORE INTO t VALUES (1, 'b', 0); UPDATE OR IGNORE t SET age = 7 WHERE id = 1",
            vec![(1, Some(person("a", 7)))],
            "Updated 1 age: 1 => 7",
        ),
        ("INSERT OR REPLACE INTO t VALUES (1, 'a', 8)", vec![(1, Some(person("a", 8)))], "Updated 1 age: 7 => 8"),
        (
            "INSERT OR REPLACE INTO t VALUES (6, 'B', 6)",
            vec![(2, None), (6, Some(person("B", 6)))],
            "Deleted 2 age: 2 => null",
        ),
        (
            "UPDATE OR REPLACE t SET age = 99 WHERE id = 6",
            vec![(3, None), (6, Some(person("B", 99)))],
            "Deleted 3 age: 99 => null",
        ),
        (
            "REPLACE INTO t (rowid, id, name, age) VALUES (40, 7, 'f', 7)",
            vec![(4, None), (7, Some(person("f", 7)))],
            "Deleted 4 age: 4 => null",
        ),
        (
            "UPDATE OR REPLACE t SET id = 5 WHERE id = 7",
            vec![(5, Some(person("f", 7))), (7, None)],
            "Updated 5 age: 5 => 7",
        ),
        (
            "INSERT INTO t VALUES (5, 'g', 0) ON CONFLICT (id) DO UPDATE SET age = 9",
            vec![(5, Some(person("f", 9)))],
            "Updated 5 age: 7 => 9",
        ),
        (
            "PRAGMA recursive_triggers = ON; REPLACE INTO t VALUES (5, 'a', 3)",
            vec![(1, None), (5, Some(person("a", 3)))],
            "Updated 5 age: 9 => 3",
        ),
    ];
    for (statements, deltas, line) in steps {
        place.shell(statements);
        assert_eq!(next_commit(&mut events).await, deltas, "{statements}");
        next_logged(&mut changes).await.notify(&Listener::<()>::change_sets(heard.clone())).await.unwrap();
        assert!(heard.take().iter().any(|heard| heard == line), "{statements}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_spelling_of_a_key_is_not_cached_as_the_row() {
    let place = Sqlite::place();
    let db = place.connect().await;
    place.shell(
        "CREATE TABLE t (name text COLLATE NOCASE PRIMARY KEY, age bigint); INSERT INTO t VALUES ('a', 1), (NULL, 2)",
    );
    let store = db.adopt::<String, Person>("t").open().await.unwrap();
    assert_eq!((store.get("A").await.unwrap(), store.warm().await.unwrap()), (Some(person("a", 1).into()), 1));
    assert_eq!(store.get_cached("A"), None);
    db.auto_commit().put(&store, "A", person("A", 3)).await.unwrap();
    assert_eq!(place.shell("SELECT name, age FROM t WHERE name = 'a'"), "a|3");
}

#[tokio::test]
async fn memory_is_a_temporary_file_and_a_pool_in_memory_is_refused() {
    let (db, numbers) = with_numbers(Database::<Sqlite>::connect("sqlite::memory:").await.unwrap()).await;
    put(&db, &numbers, "a", 1).await;
    let mut tx = db.begin().await.unwrap();
    numbers.put(&mut tx, "b", 1).await.unwrap();
    assert_eq!(get(&numbers, "b").await, None);
    assert_mentions(
        Database::new(SqlitePool::connect("sqlite::memory:").await.unwrap()).await,
        &["WAL", "Database::connect"],
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn uuid_keys_that_sqlx_stores_as_blobs_are_found_in_a_table_that_was_empty() {
    let place = Sqlite::place();
    let db = place.connect().await;
    place
        .shell("CREATE TABLE good (id UUID PRIMARY KEY, name, age); CREATE TABLE odd (id TEXT PRIMARY KEY, name, age)");
    let good = db.adopt::<uuid::Uuid, Person>("good").open().await.unwrap();
    let odd = db.adopt::<uuid::Uuid, Person>("odd").open().await.unwrap();
    place.shell(
        "INSERT INTO good SELECT randomblob(16), 'a', value FROM generate_series(1, 1500);
         INSERT INTO odd SELECT * FROM good",
    );
    let id = uuid::Uuid::parse_str(&place.shell("SELECT hex(id) FROM good WHERE age = 7")).unwrap();
    assert_eq!((good.get(&id).await.unwrap().unwrap().age, good.warm().await.unwrap()), (7, 1500));
    assert_mentions(odd.warm().await, &["BLOB"]);
}
