//! Logical replication, which copies no sequence.

use std::time::Duration;

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Postgres;
use flowstore::{Database, Version};

use super::{item, items};
use crate::log::stopped;
use crate::place::{Engine, Numbers, Place, get, put, with_numbers};
use crate::plain_sql::PlainSql;
use crate::streams::eventually;

/// What a move leaves, without the cost of one.
const MOVED: &str = "ALTER SEQUENCE flowstore_version RESTART; UPDATE flowstore_meta SET origin = 'elsewhere'";

async fn version(numbers: &Numbers<Postgres>) -> Version {
    numbers.get_versioned("a").await.unwrap().unwrap().version()
}

/// Puts 1 to 50, and gives the last version.
async fn fifty(db: &Database<Postgres>, numbers: &Numbers<Postgres>) -> Version {
    for value in 1..=50 {
        put(db, numbers, "a", value).await;
    }
    version(numbers).await
}

/// One process has 50 in its cache when another puts 51.
async fn assert_51_follows(place: &Place<Postgres>, last: Version) {
    let ((db, writer), (_, reader)) = (place.numbers().await, place.numbers().await);
    assert_eq!(get(&reader, "a").await, Some(50));
    let written = writer.version_in(&put(&db, &writer, "a", 51).await, "a").unwrap();
    assert!(written > last, "{written} came after {last}");
    eventually(async || get(&reader, "a").await == Some(51)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_go_on_after_a_move() {
    let far = "SELECT setval('flowstore_version', 1e15::bigint)";
    // In the last, the copy has a `flowstore_meta` of its own.
    for (before, pruned, moved) in
        [(far, false, MOVED), ("", true, MOVED), ("", false, MOVED.split(';').next().unwrap())]
    {
        let place = Postgres::place();
        let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
        place.shell(before);
        let mut last = fifty(&db, &numbers).await;
        if pruned {
            last = numbers.version_in(&db.auto_commit().remove(&numbers, "gone").await.unwrap(), "gone").unwrap();
            db.prune(Duration::ZERO).await.unwrap();
        }
        db.pool().close().await;
        drop((db, numbers));
        place.shell(moved);
        assert_51_follows(&place, last).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn versions_go_on_after_a_move_with_no_change_log() {
    let place = Postgres::place();
    let open = async || with_numbers(place.connect_with(DatabaseOptions::new().change_log(false)).await).await;
    let (db, numbers) = open().await;
    let last = fifty(&db, &numbers).await;
    place.shell(MOVED);
    let (db, numbers) = open().await;
    assert!(numbers.version_in(&put(&db, &numbers, "a", 51).await, "a").unwrap() > last);
}

#[tokio::test(flavor = "multi_thread")]
async fn writes_that_come_before_anyone_has_noticed_a_move_are_not_lost() {
    let place = Postgres::place();
    drop(items(&place).await);
    let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    let adopted = db.adopt("items").open().await.unwrap();
    let last = fifty(&db, &numbers).await;
    db.auto_commit().put(&adopted, &1, item("tea", 50)).await.unwrap();
    let seen = adopted.get_versioned(&1).await.unwrap().unwrap().version();
    db.prune(Duration::ZERO).await.unwrap();

    // One transaction, so that no reader can come between. It ends only once the sequence has been raised.
    let mut early = db.begin().await.unwrap();
    Postgres::run(early.connection(), "SELECT setval('flowstore_version', 1)").await.unwrap();
    numbers.put(&mut early, "a", 51).await.unwrap();
    adopted.put(&mut early, &1, item("tea", 51)).await.unwrap();
    place.shell("UPDATE flowstore_meta SET origin = 'elsewhere'");
    let other = place.connect().await;
    let commit = async {
        let drawn = || place.shell("SELECT last_value FROM flowstore_version").parse::<i64>().unwrap();
        eventually(async || drawn() >= seen.get()).await;
        early.commit().await.unwrap();
    };
    let ((other, numbers), ()) = tokio::join!(with_numbers(other), commit);

    assert_eq!(get(&numbers, "a").await, Some(51));
    assert!(version(&numbers).await > last);
    let adopted = other.adopt("items").open().await.unwrap();
    let stale = adopted.put_if(&mut other.begin().await.unwrap(), &1, Some(seen), item("tea", 0)).await;
    assert!(stale.unwrap_err().is_conflict());
    eventually(async || adopted.get_versioned(&1).await.unwrap().unwrap().version() > seen).await;
}
