use chrono::{DateTime, NaiveDateTime, Utc};
use flowstore::sql::Group;
use flowstore::sqlx::Sqlite;
use uuid::Uuid;

use super::{A_UUID, Count, IN_CAPITALS, Spelled, cases, run};
use crate::place::{Engine, Place};
use crate::streams::next;

on_each_database!(a_group_has_the_rows_of_every_spelling_and_follows_them, a_uuid_is_found_in_any_form);

fn keys(group: &Group<i64, Count>) -> Vec<i64> {
    group.iter().map(|(key, _)| *key).collect()
}

async fn a_group_has_the_rows_of_every_spelling_and_follows_them<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    for (number, Spelled { sql_type, stored, respelled, asked }) in cases(&place).into_iter().enumerate() {
        let table = format!("t{number}");
        run(&db, &format!("CREATE TABLE {table} (id bigint PRIMARY KEY, v {sql_type}, n bigint DEFAULT 0)")).await;
        let store = db.adopt::<i64, Count>(&table).open().await.unwrap();
        let by_v = store.index::<String>("v").open().await.unwrap();
        let index = by_v.clone();
        let found = db.derive(&table, move |cx, v: String| async move { Ok(keys(&*cx.find(&index, &v).await?)) });
        let (found, mut watch) = (found.open().await.unwrap(), by_v.watch(asked));
        let steps = [
            (format!("INSERT INTO {table} (id) VALUES (3)"), vec![]),
            (format!("INSERT INTO {table} (id, v) VALUES (1, '{stored}')"), vec![1]),
            (format!("INSERT INTO {table} (id, v) VALUES (2, '{respelled}')"), vec![1, 2]),
            (format!("UPDATE {table} SET v = NULL WHERE id = 1"), vec![2]),
        ];
        for (sql, expected) in steps {
            run(&db, &sql).await;
            for spelling in [stored, respelled, asked] {
                assert_eq!(keys(&by_v.get(spelling).await.unwrap()), expected, "{sql_type} {spelling:?} after {sql}");
                assert_eq!(*found.get(spelling).await.unwrap(), expected, "{sql_type} {spelling:?} after {sql}");
            }
            assert_eq!(keys(&next(&mut watch).await.unwrap()), expected, "{sql_type} after {sql}");
        }
    }
}

async fn a_uuid_is_found_in_any_form<DB: Engine>(place: Place<DB>) {
    let as_sqlx_binds_it = DB::pick("x'0a0a0a0a0a0a4a0a8a0a0a0a0a0a0a0a'", "'0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a'");
    place.shell(&format!(
        "CREATE TABLE t (id bigint PRIMARY KEY, v text, n bigint DEFAULT 0);
         INSERT INTO t (id, v) VALUES (1, '{A_UUID}'), (2, '{IN_CAPITALS}'), (3, {as_sqlx_binds_it})"
    ));
    let store = place.connect().await.adopt::<i64, Count>("t").open().await.unwrap();
    let (typed, text) =
        (store.index::<Uuid>("v").open().await.unwrap(), store.index::<String>("v").open().await.unwrap());
    assert_eq!(keys(&typed.get(&A_UUID.parse().unwrap()).await.unwrap()), [1, 2, 3]);
    assert_eq!(keys(&text.get(IN_CAPITALS).await.unwrap()), [2], "text is compared as text");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_row_is_found_by_its_own_time() {
    let place = Sqlite::place();
    let db = place.connect().await;
    run(&db, "CREATE TABLE t (id bigint PRIMARY KEY, at DATETIME DEFAULT CURRENT_TIMESTAMP, n bigint DEFAULT 0)").await;
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Timed {
        at: DateTime<Utc>,
    }
    let (store, times) =
        (db.adopt::<i64, Count>("t").open().await.unwrap(), db.adopt::<i64, Timed>("t").open().await.unwrap());
    let zoned = store.index::<DateTime<Utc>>("at").open().await.unwrap();
    run(&db, "INSERT INTO t (id) VALUES (1)").await;
    let now = times.get(&1).await.unwrap().unwrap().at;
    assert_eq!(keys(&zoned.get(&now).await.unwrap()), [1]);
    assert_eq!(
        keys(&store.index::<NaiveDateTime>("at").open().await.unwrap().get(&now.naive_utc()).await.unwrap()),
        [1]
    );

    let time: DateTime<Utc> = "2001-01-02T03:04:05.500Z".parse().unwrap();
    assert!(zoned.get(&time).await.unwrap().is_empty());
    // As sqlx writes a zoned time and a naive one, and as JavaScript and PostgreSQL print it.
    let spellings = "(2, '2001-01-02T03:04:05.500+00:00'), (3, '2001-01-02 03:04:05.500'), (4, '2001-01-02T03:04:05.500Z'), \
                     (5, '2001-01-02 03:04:05.5'), (6, '2001-01-02 03:04:05.050'), (7, '2001-01-02T03:04:05.500+02:00')";
    run(&db, &format!("INSERT INTO t (id, at) VALUES {spellings}")).await;
    assert_eq!(keys(&zoned.get(&time).await.unwrap()), [2, 3, 4, 5]);
}

#[cfg(feature = "postgres")]
mod postgres {
    use std::sync::Arc;

    use flowstore::sqlx::Postgres;

    use super::*;
    use crate::streams::assert_mentions;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_column_that_cannot_be_looked_up_is_refused_at_open() {
        let place = Postgres::place();
        place.shell("CREATE TABLE t (id bigint PRIMARY KEY, tags text[], spot point, n bigint)");
        let store = place.connect().await.adopt::<i64, Count>("t").open().await.unwrap();
        assert!(assert_mentions(store.index::<String>("tags").open().await, &["\"tags\"", "text[]"]).is_invalid());
        assert!(
            assert_mentions(store.index::<String>("spot").open().await, &["t(spot)", "point = point"]).is_invalid()
        );
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_group_of_types_with_one_spelling_outlives_other_rows_changes() {
        let place = Postgres::place();
        place.shell(
            "CREATE TYPE mood AS ENUM ('calm');
             CREATE TABLE t (id bigint PRIMARY KEY, a uuid, b timestamptz, c date, d boolean, e mood, f bytea, n bigint)",
        );
        let db = place.connect().await;
        let store = db.adopt::<i64, Count>("t").open().await.unwrap();
        let index = store.index(["a", "b", "c", "d", "e", "f"]).max_age(None).open().await.unwrap();
        let time: DateTime<Utc> = "2001-01-02T03:04:05.500Z".parse().unwrap();
        let value = (A_UUID.parse::<Uuid>().unwrap(), time, time.date_naive(), true, "calm".to_owned(), vec![0_u8]);
        db.catch_up(crate::streams::PATIENCE).await.unwrap();
        let before = index.get(&value).await.unwrap();
        run(&db, "INSERT INTO t (id, n) VALUES (1, 0)").await;
        assert!(Arc::ptr_eq(&before, &index.get(&value).await.unwrap()));
    }
}
