use std::time::Duration;

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::pool::PoolOptions;
use flowstore::{Database, Key, StoreEvent, testkit};
use futures::future::join_all;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::place::{Engine, Place, get, put, sql};
use crate::streams::{Mirror, assert_mentions, next, next_commit, next_event};

on_each_database!(
    conforms_with_and_without_the_log,
    keys_of_any_shape_round_trip,
    bad_writes_are_refused_before_they_are_sent,
    a_bad_row_fails_its_key_alone,
    names_are_data,
    a_newer_format_is_refused,
    an_exhausted_pool_gives_a_timely_error,
    twelve_replicas_start_at_once,
    verify_finds_a_row_changed_behind_the_log,
);

async fn conforms_with_and_without_the_log<DB: Engine>(place: Place<DB>) {
    for (name, change_log) in [("logged", true), ("unlogged", false)] {
        let db = place.connect_with(DatabaseOptions::new().change_log(change_log)).await;
        let store = db.store(name).open().await.unwrap();
        testkit::check_conformance(&store, async || db.begin().await).await.unwrap();
        let logged = sql(&db, &format!("SELECT count(*) FROM flowstore_log WHERE store = '{name}'")).await[0][0];
        assert_eq!(logged > 0, change_log);
        assert_eq!(db.store::<String, i64>(name).open().await.is_ok(), change_log, "two handles need the log to agree");
    }
}

async fn keys_of_any_shape_round_trip<DB: Engine>(place: Place<DB>) {
    async fn check<K: Key + Ord + std::fmt::Debug + Serialize + DeserializeOwned, DB: Engine>(
        place: &Place<DB>,
        key: K,
    ) {
        let (db, name) = (place.connect().await, format!("{key:?}"));
        let (store, other) =
            (db.store::<K, i64>(&name).open().await.unwrap(), db.store::<K, i64>(&name).open().await.unwrap());
        let mut events = other.subscribe();
        db.auto_commit().put::<K, _, K>(&store, &key, 1).await.unwrap();
        assert_eq!(next_commit(&mut events).await, [(key.clone(), Some(1))]);
        assert_eq!((other.warm().await.unwrap(), other.get::<K>(&key).await.unwrap().as_deref()), (1, Some(&1)));
    }
    check(&place, "nul \0 and ' and \u{10ffff}".to_owned()).await;
    check(&place, u64::MAX).await;
    check(&place, uuid::Uuid::from_u128(9)).await;
    check(&place, ("tenant".to_owned(), -7_i32)).await;
}

async fn bad_writes_are_refused_before_they_are_sent<DB: Engine>(place: Place<DB>) {
    #[derive(Serialize, Deserialize)]
    struct Lossy {
        #[serde(skip_serializing)]
        _needed: u8,
    }
    let db = place.connect().await;
    let floats = db.store::<String, Option<f64>>("floats").open().await.unwrap();
    let texts = db.store::<String, String>("texts").open().await.unwrap();
    let lossy = db.store::<Option<Option<u8>>, Lossy>("lossy").open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    assert_mentions(floats.put(&mut tx, "f", Some(f64::NAN)).await, &["floats", "\"f\"", "NaN"]);
    assert_mentions(lossy.put(&mut tx, &None, Lossy { _needed: 1 }).await, &["would not read back", "_needed"]);
    assert_mentions(lossy.remove(&mut tx, &Some(None)).await, &["key would not read back"]);
    assert_mentions(texts.put(&mut tx, &"k".repeat(2047), String::new()).await, &["2049", "2048"]);
    assert_mentions(
        texts.put_all(&mut tx, [("fine".into(), String::new()), ("big".into(), "v".repeat(64 << 20))]).await,
        &["big", "limit"],
    );

    let mut random = fastrand::Rng::with_seed(1);
    let longest_key: String = (0..2046).map(|_| random.alphanumeric()).collect();
    texts.put(&mut tx, &longest_key, "v".repeat(17 << 20)).await.unwrap();
    tx.commit().await.unwrap();
    texts.invalidate_all();
    assert_eq!(
        (texts.get(&longest_key).await.unwrap().unwrap().len(), texts.get("fine").await.unwrap()),
        (17 << 20, None)
    );
}

async fn a_bad_row_fails_its_key_alone<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let as_text = db.store::<String, String>("numbers").open().await.unwrap();
    let (mut events, mut watch) = (numbers.subscribe(), numbers.watch("bad"));
    for key in ["bad", "good"] {
        put(&db, &numbers, key, 1).await;
        next_commit(&mut events).await;
    }
    next(&mut watch).await.unwrap();
    db.auto_commit().put(&as_text, "bad", "text".into()).await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Commit(commit) if commit.unavailable()[0].0 == "bad"));

    let error = assert_mentions(numbers.get("bad").await, &["numbers", "\"bad\"", "does not decode"]);
    assert!(error.is_undecodable() && next(&mut watch).await.is_err());
    assert_eq!(numbers.status().last_error().and_then(|error| error.key()), Some("\"bad\""));
    numbers.invalidate_all();
    assert!(matches!(numbers.get_many(["good", "bad"]).await[..], [Ok(Some(_)), Err(_)]));
    let (mut view, mut mirror) = (numbers.view(|_, _| true), Mirror::new());
    mirror.until_error(&mut view, "does not decode").await;
    mirror.until(&mut view, |_| true).await;
    assert_eq!((mirror.entries.len(), numbers.warm().await.unwrap()), (1, 1));

    put(&db, &numbers, "bad", 2).await;
    assert_eq!(get(&numbers, "bad").await, Some(2));
    mirror.until(&mut view, |mirror| mirror.entries.len() == 2).await;
}

async fn names_are_data<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let names = ["'; DROP TABLE flowstore_log; --", "\"", "🦀 a.b", "A", "a"];
    for (value, name) in (0..).zip(names) {
        put(&db, &db.store(name).open().await.unwrap(), "k", value).await;
    }
    for (value, name) in (0..).zip(names) {
        assert_eq!(get(&db.store(name).open().await.unwrap(), "k").await, Some(value));
    }
    for name in ["", "a\0b", &"n".repeat(256)] {
        assert_mentions(db.store::<String, i64>(name).open().await, &["1 to 255 bytes"]);
    }
    assert_mentions(
        Database::<DB>::connect_with(&place.url, DatabaseOptions::new().poll_interval(Duration::ZERO)).await,
        &["poll_interval"],
    );
    assert_mentions(Database::<DB>::connect("mysql://x").await, &["URL starts with"]);
}

async fn a_newer_format_is_refused<DB: Engine>(place: Place<DB>) {
    sql(&place.connect().await, "UPDATE flowstore_meta SET format = 4").await;
    assert_mentions(Database::<DB>::connect(&place.url).await, &["format 4", "newer flowstore"]);
}

async fn an_exhausted_pool_gives_a_timely_error<DB: Engine>(place: Place<DB>) {
    drop(place.connect().await);
    let db =
        Database::<DB>::new(PoolOptions::new().max_connections(1).connect(&place.url).await.unwrap()).await.unwrap();
    let store = db.store::<String, i64>("numbers").load_timeout(Duration::from_millis(50)).open().await.unwrap();
    let _holds_the_connection = db.begin().await.unwrap();
    assert!(assert_mentions(store.get("a").await, &["timed out", "pool"]).is_retryable());
}

async fn twelve_replicas_start_at_once<DB: Engine>(place: Place<DB>) {
    let replicas = join_all((0..12).map(|_| place.numbers())).await;
    let receipt = put(&replicas[0].0, &replicas[0].1, "a", 1).await;
    for (_, numbers) in &replicas {
        numbers.wait_for(&receipt, crate::streams::PATIENCE).await.unwrap();
        assert_eq!(get(numbers, "a").await, Some(1));
    }
    sql(&replicas[0].0, Database::<DB>::setup_sql()).await;
    assert_eq!(get(&place.numbers().await.1, "a").await, Some(1), "running the set-up again must change nothing");
}

async fn verify_finds_a_row_changed_behind_the_log<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let watched = db.store::<String, i64>("numbers").verify_every(Duration::from_millis(10), 100).open().await.unwrap();
    for key in ["tampered", "fine"] {
        watched.wait_for(&put(&db, &numbers, key, 1).await, crate::streams::PATIENCE).await.unwrap();
        get(&watched, key).await;
    }
    assert_eq!(numbers.verify(100).await.unwrap().stale(), [""; 0]);
    sql(&db, r#"UPDATE flowstore_entries SET value = '2' WHERE key = '"tampered"'"#).await;
    assert_eq!(get(&numbers, "tampered").await, Some(1));
    let report = numbers.verify(100).await.unwrap();
    assert_eq!(
        (report.checked(), report.stale(), get(&numbers, "tampered").await),
        (2, &["tampered".to_owned()][..], Some(2))
    );
    crate::streams::eventually(async || get(&watched, "tampered").await == Some(2)).await;
    assert_eq!(watched.stats().repairs, 1);
}
