//! Positions in a PostgreSQL log, across crashes, standbys and restores.

use std::process::Command;
use std::time::Duration;

use flowstore::sql::{DatabaseOptions, LogEvent};
use flowstore::sqlx::Postgres;
use flowstore::{Cursor, Database, Health, StoreEvent};

use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, get, one, put, sql, with_numbers};
use crate::postgres::on;
use crate::servers::{Server, program, run};
use crate::streams::{PATIENCE, assert_mentions, eventually, next, next_commit, next_event};

/// Takes transaction ids and writes nothing, so that nothing durable says that they were taken.
fn use_up_ids(place: &Place<Postgres>, count: u32) {
    place
        .shell(&format!("DO $$ BEGIN FOR i IN 1..{count} LOOP PERFORM pg_current_xact_id(); COMMIT; END LOOP; END $$"));
}

#[tokio::test]
async fn ids_that_a_crash_hands_out_again_hide_no_commit() {
    let mut server = Server::postgres_with(&["wal_writer_delay=10s"]);
    let place = on(&server);
    let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    put(&db, &numbers, "a", 0).await;
    let (_, follower) = with_numbers(place.connect_with(stopped()).await).await;
    use_up_ids(&place, 20);
    // Opening a store makes its database read the log.
    let (reader, other) = with_numbers(place.connect_with(stopped()).await).await;
    let (mut events, saved) = (other.subscribe(), other.status().cursor().cloned());
    assert_eq!((get(&follower, "a").await, get(&other, "a").await), (Some(0), Some(0)));

    server.crash();
    let first = put(&db, &numbers, "a", 1).await;
    other.wait_for(&first, PATIENCE).await.unwrap();
    assert_eq!(get(&other, "a").await, Some(1), "a checkpoint from before the crash must not satisfy the receipt");
    for value in 2..=40 {
        put(&db, &numbers, "a", value).await;
    }
    other.wait_for(&put(&db, &numbers, "a", 41).await, PATIENCE).await.unwrap();
    let mut changes = reader.changes().after(saved).open().await.unwrap();
    for value in 1..=41 {
        let commit = next_logged(&mut changes).await.deltas(&other).await.unwrap();
        assert_eq!(**commit.deltas()[0].value().unwrap(), value);
        assert_eq!(next_commit(&mut events).await, one("a", value));
    }
}

#[tokio::test]
async fn a_saved_cursor_skips_nothing_after_a_crash() {
    let mut server = Server::postgres_with(&["wal_writer_delay=10s"]);
    let place = on(&server);
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 0).await;
    use_up_ids(&place, 20);
    let saved = next(&mut db.changes().open().await.unwrap()).await.unwrap().cursor().to_string();
    server.crash();
    for value in 1..=40 {
        put(&db, &numbers, "a", value).await;
    }
    let mut changes = db.changes().after(saved.parse::<Cursor>().unwrap()).open().await.unwrap();
    for value in 1..=40 {
        let commit = next_logged(&mut changes).await.deltas(&numbers).await.unwrap();
        assert_eq!(**commit.deltas()[0].value().unwrap(), value);
    }
}
