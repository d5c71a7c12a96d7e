//! The settings that indexes and derived values share with stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use flowstore::sqlx::Sqlite;

use crate::place::Engine;
use crate::snapshots::items;
use crate::streams::{assert_mentions, eventually};

/// These functions read nothing through `cx`, so only a maximum age has them cached.
const HOUR: Duration = Duration::from_secs(3600);

#[tokio::test]
async fn results_and_groups_are_bounded_by_weight() {
    let place = Sqlite::place();
    let (db, store) = items(&place, 3).await;
    let texts = || db.derive("texts", |_, length: usize| async move { Ok("x".repeat(length)) }).max_age(HOUR);
    assert_mentions(texts().max_weight(0, |_, _| 1).open().await, &["max_weight"]);
    let texts = texts().max_weight(100, |_, text| text.len() as u32).open().await.unwrap();
    let by_n =
        store.index::<i64>("n").max_weight(100, |n, group| 40 * *n as u32 * group.len() as u32).open().await.unwrap();
    for (key, is_kept) in [(1, true), (3, false)] {
        texts.get(&(40 * key)).await.unwrap();
        by_n.get(&(key as i64)).await.unwrap();
        assert_eq!((texts.stats().entries, by_n.stats().entries), (1, 1));
        assert_eq!([texts.get_cached(&(40 * key)).is_some(), by_n.get_cached(&(key as i64)).is_some()], [is_kept; 2]);
    }
}

#[tokio::test]
async fn verification_in_the_background_drops_a_stale_result() {
    let (place, outside) = (Sqlite::place(), Arc::new(AtomicI64::new(1)));
    let (db, read) = (place.connect().await, Arc::clone(&outside));
    let derived = db.derive("outside", move |_, (): ()| async move { Ok(read.load(Ordering::SeqCst)) });
    let derived = derived.max_age(HOUR).verify_every(Duration::from_millis(20), 10).open().await.unwrap();
    assert_eq!(*derived.get(&()).await.unwrap(), 1);
    outside.store(2, Ordering::SeqCst);
    eventually(async || derived.stats().repairs == 1).await;
    assert_eq!(*derived.get(&()).await.unwrap(), 2);
}

/// The runtime has one thread.
#[tokio::test]
async fn a_loop_of_hits_lets_other_tasks_run() {
    let place = Sqlite::place();
    let (db, store) = items(&place, 1).await;
    let by_note = store.index::<String>("note").open().await.unwrap();
    let constant = db.derive("constant", |_, (): ()| async { Ok(1) }).max_age(HOUR).open().await.unwrap();
    let read = async |way| match way {
        0 => store.get(&1).await.is_ok(),
        1 => store.get_versioned(&1).await.is_ok(),
        2 => store.get_many(&[1]).await[0].is_ok(),
        3 => by_note.get("").await.is_ok(),
        _ => constant.get(&()).await.is_ok(),
    };
    for way in 0..5 {
        assert!(read(way).await);
        let other = tokio::spawn(async {});
        for _ in 0..1000 {
            assert!(read(way).await);
        }
        assert!(other.is_finished(), "way {way} kept the thread");
    }
}
