//! One store's trouble stays with that store.

use std::time::Duration;

use flowstore::codec::{Codec, Json, Stored};
use flowstore::sql::DatabaseOptions;
use flowstore::{Error, Health, Result, StoreEvent};
use tokio::sync::watch;

use crate::log::stopped;
use crate::place::{Engine, Place, get, one, put, with_numbers};
use crate::streams::{PATIENCE, assert_mentions, eventually, next_commit, next_event};

on_each_database!(
    a_codec_that_hangs_or_fails_holds_up_its_own_store_alone,
    a_store_that_falls_far_behind_its_codec_is_reset,
    a_change_too_large_to_deliver_resets_its_own_store_alone,
);

#[derive(Clone, Copy, PartialEq)]
enum Mood {
    Works,
    Hangs,
    Fails,
}

struct Moody(watch::Receiver<Mood>);

impl Codec<i64> for Moody {
    fn name(&self) -> &str {
        "json"
    }

    fn encode(&self, value: &i64) -> Result<Vec<u8>> {
        Json.encode(value)
    }

    async fn decode(&self, stored: Stored<'_>) -> Result<i64> {
        let mood = *self.0.clone().wait_for(|mood| *mood != Mood::Hangs).await.unwrap();
        if mood == Mood::Fails { Err(Error::retryable("the registry is down")) } else { Json.decode(stored).await }
    }
}

async fn a_codec_that_hangs_or_fails_holds_up_its_own_store_alone<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let written = db.store("moody").open().await.unwrap();
    let (replica, healthy) = place.numbers().await;
    let (mood, moods) = watch::channel(Mood::Works);
    let moody = replica.store::<String, i64>("moody").codec(Moody(moods)).max_staleness(Duration::from_secs(1));
    let moody = moody.open().await.unwrap();
    let mut events = moody.subscribe();

    for trouble in [Mood::Hangs, Mood::Fails] {
        mood.send_replace(trouble);
        for value in [1, 2] {
            let mut tx = db.begin().await.unwrap();
            written.put(&mut tx, "a", value).await.unwrap();
            numbers.put(&mut tx, "a", value).await.unwrap();
            healthy.wait_for(&tx.commit().await.unwrap(), PATIENCE).await.unwrap();
            assert_eq!(get(&healthy, "a").await, Some(value));
            let cached = futures::FutureExt::now_or_never(moody.get("a")).and_then(Result::ok);
            assert_eq!(cached, None, "whoever finds the commit in one store must not find older data in another");
        }
        eventually(async || moody.status().health() == Health::Stale).await;
        assert_eq!(healthy.status().health(), Health::Live);

        mood.send_replace(Mood::Works);
        assert_eq!([next_commit(&mut events).await, next_commit(&mut events).await], [one("a", 1), one("a", 2)]);
        eventually(async || get(&moody, "a").await == Some(2) && moody.status().health() == Health::Live).await;
    }

    mood.send_replace(Mood::Hangs);
    put(&db, &written, "a", 3).await;
    healthy.wait_for(&put(&db, &numbers, "a", 3).await, PATIENCE).await.unwrap();
    drop((moody, events));
    eventually(async || mood.is_closed()).await;
}

async fn a_store_that_falls_far_behind_its_codec_is_reset<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let written = db.store::<String, String>("moody").max_capacity(1).open().await.unwrap();
    let (replica, healthy) = with_numbers(place.connect_with(stopped()).await).await;
    let (_mood, moods) = watch::channel(Mood::Fails);
    let moody = replica.store::<String, i64>("moody").codec(Moody(moods)).open().await.unwrap();
    let mut events = moody.subscribe();
    drop((db.auto_commit().put(&written, "a", String::new()).await, written));
    let large = DB::pick("zeroblob(40000000)", "repeat('x', 40000000)::bytea");
    for _ in 0..2 {
        place.shell(&DB::log_sql("moody", 1, large));
        healthy.wait_for(&put(&db, &numbers, "a", 1).await, PATIENCE).await.unwrap();
    }
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset), "it gives up what it could not decode");
}

async fn a_change_too_large_to_deliver_resets_its_own_store_alone<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let huge = db.store::<String, i64>("huge").open().await.unwrap();
    let (mut small, mut large) = (numbers.subscribe(), huge.subscribe());
    let mut tx = db.begin().await.unwrap();
    DB::run(tx.connection(), &DB::log_sql("huge", 100_001, "'1'")).await.unwrap();
    numbers.put(&mut tx, "a", 1).await.unwrap();
    tx.commit().await.unwrap();
    assert!(matches!(next_event(&mut large).await, StoreEvent::Reset));
    assert_eq!(next_commit(&mut small).await, one("a", 1));
}

#[tokio::test]
async fn a_write_does_not_wait_for_a_codec_for_ever() {
    let place = flowstore::sqlx::Sqlite::place();
    let db = place.connect_with(DatabaseOptions::new().change_log(false).retention(None)).await;
    let (_mood, moods) = watch::channel(Mood::Hangs);
    let moody = db.store::<String, i64>("moody").codec(Moody(moods)).open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    tokio::time::pause();
    let write = tokio::time::timeout(PATIENCE, moody.put(&mut tx, "a", 1)).await.unwrap();
    assert_mentions(write, &["moody", "the codec did not answer"]);
}
