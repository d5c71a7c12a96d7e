//! An `auto_commit` write on PostgreSQL, which has no BEGIN or COMMIT.

use std::pin::pin;

use flowstore::sqlx::Postgres;

use crate::log::stopped;
use crate::place::{Engine, get, one, put, shared_postgres, sql, with_numbers};
use crate::plain_sql::PlainSql;
use crate::postgres::through;
use crate::postgres_tables::until_waiting;
use crate::proxy;
use crate::streams::{PATIENCE, assert_mentions, eventually, next_commit};

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_reply_is_an_unknown_outcome_and_every_cache_finds_out() {
    let (place, (port, faults)) = (Postgres::place(), proxy::start(shared_postgres().port).await);
    let (db, numbers) = through(&place, port).numbers().await;
    let store = numbers.clone();
    let derived = db.derive("a", move |cx, (): ()| async move { cx.get(&store, "a").await }).open().await.unwrap();
    let mut events = numbers.subscribe();
    put(&db, &numbers, "a", 1).await;
    next_commit(&mut events).await;
    assert_eq!(*derived.get(&()).await.unwrap(), Some(1.into()));

    *faults.swallow_reply_to.lock() = Some("424242");
    assert!(assert_mentions(db.auto_commit().put(&numbers, "a", 424_242).await, &["unknown"]).is_outcome_unknown());
    assert_eq!((get(&numbers, "a").await, &*derived.get(&()).await.unwrap()), (Some(424_242), &Some(424_242.into())));
    assert_eq!(next_commit(&mut events).await, one("a", 424_242));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dropped_write_that_commits_reaches_the_cache() {
    let place = Postgres::place();
    let ((db, numbers), (other_db, other)) =
        (place.numbers().await, with_numbers(place.connect_with(stopped()).await).await);
    let mut lock = other_db.begin().await.unwrap();
    other.get_for_update(&mut lock, "a").await.unwrap();
    assert_eq!(get(&numbers, "a").await, None);
    tokio::select! {
        _ = put(&db, &numbers, "a", 1) => panic!("the key is locked"),
        () = until_waiting(&other_db, 1) => {}
    }
    lock.rollback().await.unwrap();
    eventually(async || numbers.get_cached("a") == Some(Some(1.into()))).await;
}

/// The write has committed, and its future has yet to hear of that.
#[tokio::test(flavor = "multi_thread")]
async fn a_newer_change_that_arrives_before_the_reply_wins() {
    let place = Postgres::place();
    let ((db, numbers), (other_db, other)) = (place.numbers().await, place.numbers().await);
    let mut lock = other_db.begin().await.unwrap();
    other.get_for_update(&mut lock, "a").await.unwrap();
    let mut older = pin!(put(&db, &numbers, "a", 1));
    tokio::select! {
        _ = &mut older => panic!("the key is locked"),
        () = until_waiting(&other_db, 1) => {}
    }
    lock.rollback().await.unwrap();
    eventually(async || sql(&other_db, "SELECT count(*) FROM flowstore_log").await == [[1]]).await;
    numbers.wait_for(&put(&other_db, &other, "a", 2).await, PATIENCE).await.unwrap();
    older.await;
    assert_eq!(get(&numbers, "a").await, Some(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_or_a_timeout_is_no_unknown_outcome() {
    let place = Postgres::place();
    place.connect().await;
    place.shell("ALTER TABLE flowstore_entries ADD CHECK (value <> '13'); DO $$ BEGIN EXECUTE format('ALTER DATABASE %I SET statement_timeout = 1000', current_database()); END $$");
    let (db, numbers) = place.numbers().await;
    assert!(
        !assert_mentions(db.auto_commit().put(&numbers, "a", 13).await, &["check constraint"]).is_outcome_unknown()
    );
    assert!(assert_mentions(db.auto_commit().put(&numbers, &"k".repeat(3000), 1).await, &["limit"]).is_invalid());
    let mut lock = db.begin().await.unwrap();
    Postgres::run(lock.connection(), "LOCK TABLE flowstore_entries").await.unwrap();
    assert!(assert_mentions(db.auto_commit().put(&numbers, "a", 1).await, &["timeout"]).is_retryable());
}
