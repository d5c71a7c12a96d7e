use chrono::{DateTime, Utc};
use flowstore::listen::{Change, ChangeFilter, Listener, OperationListener};
use flowstore::sql::AdoptedStore;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Error, FlowStore, Result};
use serde_json::{Value, json};
use uuid::Uuid;

use super::{A_UUID, Count, IN_CAPITALS, Spelled, cases, run};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions, next, next_commit};

on_each_database!(
    every_read_follows_the_row_under_every_spelling,
    every_write_finds_the_row_and_its_delta_has_the_stored_key,
    only_what_changes_can_reach_is_cached,
    a_batch_tells_each_spellings_row,
    a_veto_sees_the_stored_key,
    a_uuid_key_finds_its_text_in_capitals,
    a_null_key_is_absent,
);

async fn table_of<DB: Engine>(db: &Database<DB>, name: &str, key_type: &str) -> AdoptedStore<String, Count, DB> {
    run(db, &format!("CREATE TABLE {name} (id {key_type} PRIMARY KEY, n bigint)")).await;
    db.adopt(name).open().await.unwrap()
}

/// Has the rows "tea" and "mate".
async fn case_blind<DB: Engine>(place: &Place<DB>) -> (Database<DB>, AdoptedStore<String, Count, DB>) {
    let db = place.connect().await;
    let store = table_of(&db, "t", cases(place)[0].sql_type).await;
    run(&db, "INSERT INTO t VALUES ('tea', 1), ('mate', 2)").await;
    (db, store)
}

async fn count(store: &FlowStore<String, Count>, key: &str) -> Option<i64> {
    store.get(key).await.unwrap().map(|count| count.n)
}

async fn every_read_follows_the_row_under_every_spelling<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    for (number, Spelled { sql_type, stored, respelled, asked }) in cases(&place).into_iter().enumerate() {
        let table = format!("t{number}");
        let store = table_of(&db, &table, sql_type).await;
        let (read, follower) =
            (store.clone(), FlowStore::builder(store.loader()).follow(store.subscribe()).build().unwrap());
        let derived =
            db.derive(&table, move |cx, key: String| async move { Ok(cx.get(&read, &key).await?.map(|it| it.n)) });
        let (derived, mut watches) = (derived.open().await.unwrap(), [stored, asked].map(|key| store.watch(key)));
        let steps = [
            (format!("DELETE FROM {table}"), None),
            (format!("INSERT INTO {table} VALUES ('{stored}', 1)"), Some(1)),
            (format!("UPDATE {table} SET n = 2"), Some(2)),
            (format!("UPDATE {table} SET id = '{respelled}', n = 3"), Some(3)),
            (format!("UPDATE {table} SET n = 4"), Some(4)),
            (format!("DELETE FROM {table}"), None),
            (format!("INSERT INTO {table} VALUES ('{stored}', 5)"), Some(5)),
        ];
        for (sql, expected) in steps {
            run(&db, &sql).await;
            follower.wait_for(&db.receipt().await.unwrap(), PATIENCE).await.unwrap();
            for key in [stored, respelled, asked] {
                let mut tx = db.begin().await.unwrap();
                let inside = store.get_in(&mut tx, key).await.unwrap().map(|count| count.n);
                tx.rollback().await.unwrap();
                let found =
                    [count(&store, key).await, count(&follower, key).await, *derived.get(key).await.unwrap(), inside];
                assert_eq!(found, [expected; 4], "{sql_type} {key:?} after {sql}");
            }
            for watch in &mut watches {
                while next(watch).await.unwrap().map(|entry| entry.value().n) != expected {}
            }
        }
    }
}

async fn every_write_finds_the_row_and_its_delta_has_the_stored_key<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    for (number, Spelled { sql_type, stored, asked, .. }) in cases(&place).into_iter().enumerate() {
        let store = table_of(&db, &format!("t{number}"), sql_type).await;
        let (mut events, delta) = (store.subscribe(), |n: Option<i64>| [(stored.to_owned(), n.map(|n| Count { n }))]);
        db.auto_commit().put(&store, stored, Count { n: 1 }).await.unwrap();
        assert_eq!(next_commit(&mut events).await, delta(Some(1)));

        let receipt = db.auto_commit().put(&store, asked, Count { n: 2 }).await.unwrap();
        assert_eq!((count(&store, stored).await, count(&store, asked).await), (Some(2), Some(2)), "{sql_type}");
        assert_eq!(next_commit(&mut events).await, delta(Some(2)));

        let (version, mut tx) = (store.version_in(&receipt, asked), db.begin().await.unwrap());
        assert_eq!(store.get_for_update(&mut tx, asked).await.unwrap().map(|entry| entry.version()), version);
        assert!(store.put_if(&mut tx, asked, None, Count { n: 0 }).await.unwrap_err().is_conflict(), "{sql_type}");
        assert_eq!(store.put_if(&mut tx, asked, version, Count { n: 3 }).await.unwrap().key(), stored);
        tx.commit().await.unwrap();
        assert_eq!(next_commit(&mut events).await, delta(Some(3)));

        db.auto_commit().remove(&store, asked).await.unwrap();
        assert_eq!((count(&store, stored).await, next_commit(&mut events).await), (None, delta(None).into()));
        db.auto_commit().put(&store, asked, Count { n: 4 }).await.unwrap();
        assert_eq!(count(&store, stored).await, Some(4), "{sql_type}");
    }
}

async fn only_what_changes_can_reach_is_cached<DB: Engine>(place: Place<DB>) {
    let (db, store) = case_blind(&place).await;
    let plain = table_of(&db, "plain", "text").await;
    for key in ["tea", "TEA", "coffee"] {
        store.get(key).await.unwrap();
        plain.get(key).await.unwrap();
        assert_eq!((store.get_cached(key).is_some(), plain.get_cached(key).is_some()), (key == "tea", true), "{key}");
    }
    let read = store.clone();
    let derived = db.derive("tea", move |cx, (): ()| async move { cx.get(&read, "tea").await }).max_age(None);
    let derived = derived.open().await.unwrap();
    derived.get(&()).await.unwrap();
    run(&db, "UPDATE t SET n = 3 WHERE id = 'mate'").await;
    assert!(store.get_cached("tea").is_some() && derived.get_cached(&()).is_some());
}

async fn a_batch_tells_each_spellings_row<DB: Engine>(place: Place<DB>) {
    let (db, store) = case_blind(&place).await;
    let found = store.get_many(["TEA", "tea", "coffee", "Mate", "Tea", "COCOA"]).await;
    let found: Vec<_> = found.into_iter().map(|found| found.unwrap().map(|count| count.n)).collect();
    assert_eq!(found, [Some(1), Some(1), None, Some(2), Some(1), None]);

    let rows = db.adopt::<String, Value>("t").open().await.unwrap();
    let (tea, mut tx) = (Value::clone(&rows.get("TEA").await.unwrap().unwrap()), db.begin().await.unwrap());
    let batch = [("TEA", tea), ("MATE", json!({"id": "MATE", "n": 5})), ("Cocoa", json!({"n": 6}))];
    let staged = rows.put_all(&mut tx, batch.map(|(key, row)| (key.to_owned(), row))).await.unwrap();
    assert_eq!(Vec::from_iter(staged.iter().map(|staged| staged.key())), ["tea", "mate", "Cocoa"]);
    store.remove_all(&mut tx, ["Tea", "TEA", "coffee"].map(String::from)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT * FROM t ORDER BY n"), "mate|5\nCocoa|6");

    let twice = ["Mate", "MATE"].map(|key| (key.to_owned(), Count { n: 0 }));
    assert_mentions(store.put_all(&mut db.begin().await.unwrap(), twice).await, &["same row"]);
}

async fn a_veto_sees_the_stored_key<DB: Engine>(place: Place<DB>) {
    struct Keep;
    impl OperationListener for Keep {
        fn before_delete(&self, _: &Change) -> Result<()> {
            Err(Error::other("it stays"))
        }
    }
    let db = case_blind(&place).await.0;
    let listener = Listener::operations(Keep).filter(ChangeFilter::new().keys(|key| key == "tea"));
    let store = db.adopt::<String, Count>("t").listen(&listener).open().await.unwrap();
    assert_mentions(db.auto_commit().remove(&store, "TEA").await, &["it stays"]);
}

async fn a_uuid_key_finds_its_text_in_capitals<DB: Engine>(place: Place<DB>) {
    place.shell(&format!("CREATE TABLE t (id text PRIMARY KEY, n bigint); INSERT INTO t VALUES ('{IN_CAPITALS}', 1)"));
    let (db, key) = (place.connect().await, A_UUID.parse::<Uuid>().unwrap());
    let store = db.adopt::<Uuid, Count>("t").open().await.unwrap();
    assert_eq!(store.get(&key).await.unwrap().as_deref(), Some(&Count { n: 1 }));
    db.auto_commit().put(&store, &key, Count { n: 2 }).await.unwrap();
    assert_eq!(place.shell("SELECT * FROM t"), format!("{IN_CAPITALS}|2"));
    for change in ["lower", "upper"] {
        run(&db, &format!("UPDATE t SET id = {change}(id)")).await;
        assert!(store.get(&key).await.unwrap().is_some(), "{change}");
    }
    db.auto_commit().remove(&store, &key).await.unwrap();
    assert_eq!((place.shell("SELECT * FROM t"), store.get_cached(&key)), (String::new(), Some(None)));
}

async fn a_null_key_is_absent<DB: Engine>(place: Place<DB>) {
    let db = case_blind(&place).await.0;
    let store = db.adopt::<Option<String>, Count>("t").open().await.unwrap();
    assert_eq!(store.get(&None).await.unwrap(), None);
    db.auto_commit().remove(&store, &None).await.unwrap();
    assert_eq!(place.shell("SELECT count(*) FROM t"), "2");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_sqlite_time_key_finds_the_row_as_others_wrote_it() {
    let place = Sqlite::place();
    place.shell(
        "CREATE TABLE t (sensor INTEGER, at DATETIME, n bigint, PRIMARY KEY (sensor, at));
         INSERT INTO t VALUES (1, '2001-01-02 03:04:05', 1), (2, '2001-01-02T03:04:05+00:00', 2)",
    );
    let (db, time) = (place.connect().await, "2001-01-02T03:04:05Z".parse::<DateTime<Utc>>().unwrap());
    let store = db.adopt::<(i64, DateTime<Utc>), Count>("t").open().await.unwrap();
    assert_eq!(store.get(&(2, time)).await.unwrap().as_deref(), Some(&Count { n: 2 }));
    db.auto_commit().put(&store, &(1, time), Count { n: 3 }).await.unwrap();
    db.auto_commit().remove(&store, &(2, time)).await.unwrap();
    assert_eq!(place.shell("SELECT * FROM t"), "1|2001-01-02 03:04:05|3");
}

#[cfg(feature = "postgres")]
mod postgres {
    use flowstore::sqlx::Postgres;

    use super::*;
    use crate::postgres_tables::until_waiting;

    #[tokio::test(flavor = "multi_thread")]
    async fn every_spelling_of_an_absent_key_takes_one_lock() {
        let place = Postgres::place();
        let db = place.connect().await;
        for (number, Spelled { sql_type, stored, asked, .. }) in cases(&place).into_iter().enumerate() {
            let store = table_of(&db, &format!("t{number}"), sql_type).await;
            let (mut first, mut second) = (db.begin().await.unwrap(), db.begin().await.unwrap());
            assert_eq!(store.get_for_update(&mut first, stored).await.unwrap(), None);
            let create = async {
                until_waiting(&db, 1).await;
                store.put(&mut first, stored, Count { n: 1 }).await.unwrap();
                first.commit().await.unwrap();
            };
            let second =
                async { assert!(store.get_for_update(&mut second, asked).await.unwrap().is_some(), "{sql_type}") };
            tokio::join!(second, create);
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_key_that_its_column_rounds_is_not_put() {
        let place = Postgres::place();
        let db = place.connect().await;
        let store = table_of(&db, "t", "numeric(4, 2)").await;
        assert_mentions(db.auto_commit().put(&store, "1.234", Count { n: 1 }).await, &["another key"]);
    }
}
