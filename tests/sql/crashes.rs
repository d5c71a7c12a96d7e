//! Positions in a PostgreSQL log, across crashes, standbys and restores.

use std::process::Command;
use std::time::Duration;

use flowstore::sql::{DatabaseOptions, LogEvent};
use flowstore::sqlx::Postgres;
use flowstore::{Cursor, Database, Health, StoreEvent};

use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, get, one, put, sql, with_numbers};
use crate::plain_sql::PlainSql;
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
    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))));
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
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
    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))));
    for value in 1..=40 {
        let commit = next_logged(&mut changes).await.deltas(&numbers).await.unwrap();
        assert_eq!(**commit.deltas()[0].value().unwrap(), value);
    }
}

/// The cursor's witness is the later transaction's row, which survives.
#[tokio::test(flavor = "multi_thread")]
async fn a_lost_commit_that_began_first_is_a_reset_for_every_reader() {
    let mut server = Server::postgres_with(&["wal_writer_delay=10s", "autovacuum=off"]);
    let place = on(&server);
    let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().retention(None)).await).await;
    let mut builder = db.mirror();
    let table = builder.table(&numbers);
    let (mirror, mut changes) = (builder.open().await.unwrap(), db.changes().open().await.unwrap());
    let mut events = numbers.subscribe();

    let mut first = db.begin().await.unwrap();
    Postgres::run(first.connection(), "SET LOCAL synchronous_commit = off").await.unwrap();
    numbers.put(&mut first, "lost", 1).await.unwrap();
    put(&db, &numbers, "kept", 2).await;
    // Nothing else writes the WAL out, so the commit is lost however long the rest takes.
    let wal_writer = place.shell("SELECT pid FROM pg_stat_activity WHERE backend_type = 'walwriter'");
    run(Command::new("sh").args(["-c", r#"kill -STOP "$0""#, &wal_writer]));
    mirror.wait_for(&first.commit().await.unwrap(), PATIENCE).await.unwrap();
    next_logged(&mut changes).await;
    let saved = next_logged(&mut changes).await.cursor().to_string();
    next_commit(&mut events).await;
    next_commit(&mut events).await;
    run(Command::new("sh").args(["-c", r#"kill -KILL "$0""#, &wal_writer]));
    server.crash();
    assert_eq!(place.shell("SELECT key FROM flowstore_entries"), r#""kept""#);

    let mut resumed = db.changes().after(saved.parse::<Cursor>().unwrap()).open().await.unwrap();
    for changes in [&mut changes, &mut resumed] {
        while !matches!(next(changes).await, Ok(LogEvent::Reset(_))) {}
    }
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    eventually(async || mirror.snapshot().is_ok_and(|now| now.iter(&table).map(|(key, _)| key).eq(["kept"]))).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clean_restart_is_no_reset() {
    let mut server = Server::postgres(false);
    let (db, numbers) = on(&server).numbers().await;
    let (mut events, saved) = (numbers.subscribe(), numbers.status().cursor().cloned());
    server.stop();
    server.start();
    put(&db, &numbers, "a", 1).await;
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    assert!(next_logged(&mut db.changes().after(saved).open().await.unwrap()).await.stores().eq(["numbers"]));
}

#[tokio::test]
async fn a_standby_is_refused_at_open_and_when_a_server_becomes_one() {
    let mut server = Server::postgres(false);
    let place = on(&server);
    let (_db, numbers) = place.numbers().await;
    let standby = Server::standby_of(&server);
    assert_mentions(Database::<Postgres>::connect(&on(&standby).url).await, &["standby", "primary"]);

    server.stop();
    std::fs::write(server.path("data/standby.signal"), "").unwrap();
    server.start();
    eventually(async || numbers.status().last_error().is_some_and(|error| error.to_string().contains("standby"))).await;
    assert_ne!(numbers.status().health(), Health::Live);
    server.promote();
    eventually(async || numbers.status().health() == Health::Live).await;
}

#[tokio::test]
async fn data_copied_from_a_server_with_higher_ids_is_one_reset() {
    let (source, target) = (Server::postgres(false), Server::postgres(false));
    let (source, place) = (on(&source), on(&target));
    use_up_ids(&source, 5000);
    let (old, numbers) = source.numbers().await;
    put(&old, &numbers, "a", 1).await;
    old.prune(Duration::from_secs(3600)).await.unwrap();
    let dump =
        ["--data-only", "-T", "flowstore_meta", "-T", "flowstore_stores", "-f", &place.file("dump"), &source.url];
    run(Command::new(program("pg_dump")).args(dump));

    let (db, numbers) = place.numbers().await;
    let mut events = numbers.subscribe();
    assert_eq!(get(&numbers, "a").await, None);
    run(Command::new(program("psql")).args(["-Xq1", "-f", &place.file("dump"), &place.url]));
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(get(&numbers, "a").await, Some(1));
    for value in 2..5 {
        db.prune(Duration::ZERO).await.unwrap();
        put(&db, &numbers, "a", value).await;
        assert_eq!(next_commit(&mut events).await, one("a", value));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mark_from_another_database_does_not_become_the_horizon() {
    let place = Postgres::place();
    let (db, numbers) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    place.shell("INSERT INTO flowstore_marks VALUES (DEFAULT, 0, 'c1.1.0.99999999.99999998.1.1', 99999999, 99999999)");
    db.prune(Duration::from_secs(3600)).await.unwrap();
    while !matches!(next(&mut changes).await.unwrap(), LogEvent::Reset(_)) {}
    put(&db, &numbers, "a", 1).await;
    assert!(next_logged(&mut changes).await.stores().eq(["numbers"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_in_another_database_holds_no_tombstone_back() {
    let server = Server::postgres(false);
    let place = on(&server);
    place.shell("CREATE DATABASE other");
    let other = flowstore::sqlx::PgPool::connect(&server.postgres_url("other")).await.unwrap();
    let mut open = other.begin().await.unwrap();
    flowstore::sqlx::query("SELECT pg_current_xact_id()::text").execute(&mut *open).await.unwrap();

    let (db, numbers) = place.numbers().await;
    db.auto_commit().remove(&numbers, "a").await.unwrap();
    assert_eq!(db.prune(Duration::ZERO).await.unwrap().tombstones, 1);
}

/// Aurora refuses these functions, and a role without the right to run them stands in for it.
#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_hides_its_wal_can_be_used() {
    let place = Postgres::place();
    let role = format!("app_{}", fastrand::u32(..));
    place.shell(&format!(
        "CREATE ROLE {role} LOGIN; GRANT CREATE ON SCHEMA public TO {role};
         REVOKE ALL ON FUNCTION pg_current_wal_lsn, pg_walfile_name, pg_control_checkpoint FROM PUBLIC"
    ));
    let url = place.url.replace("postgres@", &format!("{role}@"));
    let (db, numbers) =
        with_numbers(Database::<Postgres>::connect_with(&url, DatabaseOptions::new()).await.unwrap()).await;
    let mut events = numbers.subscribe();
    put(&db, &numbers, "a", 1).await;
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    assert_eq!(
        (db.prune(Duration::ZERO).await.unwrap().log_rows, sql(&db, "SELECT era FROM flowstore_meta").await),
        (1, vec![vec![0]])
    );
}
