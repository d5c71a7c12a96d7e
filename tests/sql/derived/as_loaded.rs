//! A patched group is what a load gives, however its rows are stored.

use flowstore::sqlx::Sqlite;
use flowstore::{Database, Key};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::place::{Engine, Place};
use crate::streams::PATIENCE;

on_each_database!(a_row_that_only_reads_as_the_value_stays_out);

/// Writes to the table `t` while a group by `grp` is cached. Gives that group's column `n`, and how often it was loaded.
async fn after<DB: Engine, K, I>(place: &Place<DB>, value: I, write: &str) -> (Vec<i64>, u64)
where
    K: Key + Serialize + DeserializeOwned,
    I: Key + Serialize + DeserializeOwned,
{
    let db = place.connect().await;
    let index = db.adopt::<K, Value>("t").open().await.unwrap().index::<I>("grp").open().await.unwrap();
    index.get(&value).await.unwrap();
    place.shell(write);
    db.catch_up(PATIENCE).await.unwrap();
    let group = index.get(&value).await.unwrap();
    (group.iter().map(|(_, row)| row["n"].as_i64().unwrap()).collect(), index.stats().loads)
}

fn sqlite_with(sql: &str) -> Place<Sqlite> {
    let place = Sqlite::place();
    place.shell(sql);
    place
}

async fn a_row_that_only_reads_as_the_value_stays_out<DB: Engine>(place: Place<DB>) {
    #[derive(Clone, PartialEq, Eq, Hash, Debug, Serialize, Deserialize)]
    enum State {
        #[serde(alias = "opened")]
        Open,
    }
    place.shell("CREATE TABLE t (n bigint PRIMARY KEY, grp text); INSERT INTO t VALUES (1, 'Open'), (2, 'Open')");
    assert_eq!(after::<DB, i64, _>(&place, State::Open, "INSERT INTO t VALUES (3, 'opened')").await.0, [1, 2]);
    assert_eq!(after::<DB, i64, _>(&place, State::Open, "UPDATE t SET grp = 'opened' WHERE n = 1").await.0, [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_number_and_its_digits_are_two_groups_in_an_untyped_column() {
    let place = sqlite_with("CREATE TABLE t (n integer PRIMARY KEY, grp)");
    assert_eq!(after::<_, i64, _>(&place, 5, "INSERT INTO t VALUES (1, 5), (2, '5')").await.0, [1]);
    assert_eq!(after::<_, i64, _>(&place, "5".to_owned(), "INSERT INTO t VALUES (3, 5)").await.0, [2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn each_spelling_that_sql_finds_joins_with_no_load() {
    let (place, id) = (sqlite_with("CREATE TABLE t (n integer PRIMARY KEY, grp blob)"), Uuid::max());
    let write = format!("INSERT INTO t VALUES (1, '{id}'), (2, '{id:X}'), (3, x'{}')", id.simple());
    assert_eq!(after::<_, i64, _>(&place, id, &write).await, (vec![1, 2, 3], 1));

    let place = sqlite_with("CREATE TABLE t (n integer PRIMARY KEY, grp boolean)");
    assert_eq!(after::<_, i64, _>(&place, true, "INSERT INTO t VALUES (1, 1), (2, 0)").await, (vec![1], 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_is_spelled_anew_takes_its_new_place() {
    let [first, second] = [0xa, 0xb].map(Uuid::from_u128);
    let place = sqlite_with(&format!(
        "CREATE TABLE t (id text PRIMARY KEY, grp int, n int); INSERT INTO t VALUES ('{first}', 0, 1), ('{second:X}', 0, 2)"
    ));
    assert_eq!(after::<_, Uuid, _>(&place, 0, "UPDATE t SET id = lower(id)").await.0, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_spellings_of_a_key_are_two_rows() {
    let id = Uuid::max();
    let place = sqlite_with(&format!(
        "CREATE TABLE t (id text PRIMARY KEY, grp int, n int); INSERT INTO t VALUES ('{id}', 0, 2)"
    ));
    assert_eq!(after::<_, Uuid, _>(&place, 0, &format!("INSERT INTO t VALUES ('{id:X}', 1, 1)")).await.0, [2]);
    assert_eq!(after::<_, Uuid, _>(&place, 0, "UPDATE t SET grp = 0 WHERE n = 1").await.0, [1, 2]);
}

#[tokio::test(flavor = "multi_thread")]
async fn text_comes_before_blobs() {
    let place = sqlite_with("CREATE TABLE t (id blob PRIMARY KEY, grp int, n int); INSERT INTO t VALUES (x'00', 0, 2)");
    assert_eq!(after::<_, String, _>(&place, 0, r"INSERT INTO t VALUES ('\xyz', 0, 1)").await.0, [1, 2]);

    let place = sqlite_with("CREATE TABLE t (id text PRIMARY KEY, grp int, n int); INSERT INTO t VALUES ('z', 0, 1)");
    assert_eq!(after::<_, String, _>(&place, 0, "INSERT INTO t VALUES (x'00', 0, 2)").await.0, [1, 2]);
}

const IN_UTF_16: &str = "PRAGMA encoding = 'UTF-16le'; CREATE TABLE t (id text PRIMARY KEY, grp int, n int);
                         INSERT INTO t VALUES ('ā', 0, 1), ('a', 0, 2)";

#[tokio::test(flavor = "multi_thread")]
async fn a_file_in_utf_16_has_its_own_order() {
    assert_eq!(
        after::<_, String, _>(&sqlite_with(IN_UTF_16), 0, "INSERT INTO t VALUES ('b', 0, 3)").await.0,
        [1, 2, 3]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_in_utf_16_logs_rows_that_others_can_read() {
    let place = sqlite_with(IN_UTF_16);
    let (writer, reader) = (place.connect().await, place.connect().await);
    let open = async |db: &Database<Sqlite>| db.adopt::<String, Value>("t").open().await.unwrap();
    let (written, read) = (open(&writer).await, open(&reader).await);
    let index = read.index::<i64>("grp").open().await.unwrap();
    index.get(&0).await.unwrap();
    read.get("ā").await.unwrap();

    let row = json!({"id": "ā", "grp": 0, "n": 7});
    writer.auto_commit().put(&written, "ā", row.clone()).await.unwrap();
    reader.catch_up(PATIENCE).await.unwrap();
    assert_eq!(read.get("ā").await.unwrap().as_deref(), Some(&row));
    assert_eq!((index.get(&0).await.unwrap().iter().next().unwrap().1, index.stats().loads), (&row, 1));
}
