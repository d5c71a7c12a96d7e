use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use flowstore::sql::{DatabaseOptions, LogEvent};
use flowstore::sqlx::Postgres;
use flowstore::{Database, Health, StoreEvent, WhenStale, testkit};

use crate::adopted::{Person, person};
use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, get, one, put, shared_postgres, sql, with_numbers};
use crate::proxy;
use crate::servers::Server;
use crate::streams::{PATIENCE, assert_mentions, eventually, next, next_commit, next_event};

pub fn through(place: &Place<Postgres>, port: u16) -> Place<Postgres> {
    Place::at(
        place.url.replace(&format!(":{}/", shared_postgres().port), &format!(":{port}/")),
        tempfile::tempdir().unwrap(),
    )
}

pub fn on(server: &Server) -> Place<Postgres> {
    Place::at(server.postgres_url("postgres"), tempfile::tempdir().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_reply_to_commit_is_an_unknown_outcome_and_the_cache_finds_out() {
    for change_log in [true, false] {
        let (port, faults) = proxy::start(shared_postgres().port).await;
        let db = through(&Postgres::place(), port).connect_with(DatabaseOptions::new().change_log(change_log)).await;
        let (db, numbers) = with_numbers(db).await;
        let mut events = numbers.subscribe();
        put(&db, &numbers, "a", 1).await;
        next_commit(&mut events).await;
        faults.swallow_commit.store(true, SeqCst);
        let lost = db.transact(async |tx| numbers.put(tx, "a", 2).await).await;
        assert!(assert_mentions(lost, &["unknown"]).is_outcome_unknown());
        assert_eq!(get(&numbers, "a").await, Some(2));
        assert_eq!(matches!(next_event(&mut events).await, StoreEvent::Commit(_)), change_log);
        eventually(async || get(&numbers, "a").await == Some(2) && numbers.stats().entries == 1).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_that_overtakes_an_earlier_write_hides_nothing_even_from_pruning() {
    // On the shared server, another test's transaction that ends just before the pruning would put the follower behind it.
    let server = Server::postgres(false);
    let place = on(&server);
    let (db, numbers) = place.numbers().await;
    let (_, follower) = with_numbers(place.connect_with(stopped()).await).await;
    let mut events = follower.subscribe();
    let mut slow = db.begin().await.unwrap();
    numbers.put(&mut slow, "a", 1).await.unwrap();
    follower.wait_for(&put(&db, &numbers, "b", 2).await, PATIENCE).await.unwrap();
    assert_eq!(next_commit(&mut events).await, one("b", 2));
    follower.wait_for(&db.auto_commit().remove(&numbers, "b").await.unwrap(), PATIENCE).await.unwrap();
    next_commit(&mut events).await;

    let pruned = db.prune(Duration::ZERO).await.unwrap();
    assert_eq!((pruned.log_rows, pruned.tombstones), (2, 0));
    follower.wait_for(&slow.commit().await.unwrap(), PATIENCE).await.unwrap();
    assert_eq!(next_commit(&mut events).await, one("a", 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_goes_around_running_transactions_and_takes_each_once_it_commits() {
    let place = Postgres::place();
    let (db, numbers) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    let mut running = Vec::new();
    for value in 0..6 {
        let mut tx = db.begin().await.unwrap();
        numbers.put_all(&mut tx, ["a", "b"].map(|key| (format!("{key}{value}"), value))).await.unwrap();
        running.push(Some(tx));
    }
    for round in [&[1, 4][..], &[0, 3], &[5], &[2]] {
        for &value in round {
            running[value].take().unwrap().commit().await.unwrap();
        }
        for value in round {
            let commit = next_logged(&mut changes).await.deltas(&numbers).await.unwrap();
            let keys: Vec<&String> = commit.deltas().iter().map(|delta| delta.key()).collect();
            assert_eq!(keys, [&format!("a{value}"), &format!("b{value}")]);
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_low_version_that_commits_late_is_read_with_the_next_row() {
    let place = Postgres::place();
    let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    let drawn_early = sql(&db, "SELECT nextval('flowstore_version')").await[0][0];
    let mut changes = db.changes().open().await.unwrap();
    put(&db, &numbers, "read", 1).await;
    let cursor = next_logged(&mut changes).await.cursor().clone();
    place.shell(&format!(
        "INSERT INTO flowstore_log (version, store, key, codec, value) VALUES ({drawn_early}, 'numbers', '\"late\"', 'json', '1')"
    ));
    put(&db, &numbers, "next", 1).await;
    let mut changes = db.changes().after(cursor).open().await.unwrap();
    for key in ["late", "next"] {
        assert_eq!(next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas()[0].key(), key);
    }
}

/// A restore leaves it so for a while. An invalid error would make mirrors fail their reads at once.
#[tokio::test(flavor = "multi_thread")]
async fn an_empty_meta_table_is_no_lasting_refusal() {
    let place = Postgres::place();
    let db = place.connect().await;
    let mut changes = db.changes().open().await.unwrap();
    place.shell("DELETE FROM flowstore_meta");
    let error = loop {
        if let Err(error) = next(&mut changes).await {
            break error;
        }
    };
    assert!(!error.is_invalid(), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn interleaved_transactions_arrive_whole_and_in_each_keys_order() {
    let place = Postgres::place();
    let (db, numbers) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    let (mut early, mut late) = (db.begin().await.unwrap(), db.begin().await.unwrap());
    numbers.put(&mut early, "x", 1).await.unwrap();
    numbers.put(&mut late, "shared", 1).await.unwrap();
    late.commit().await.unwrap();
    numbers.put(&mut early, "shared", 2).await.unwrap();
    early.commit().await.unwrap();
    for expected in [&[1][..], &[1, 2]] {
        let commit = next_logged(&mut changes).await.deltas(&numbers).await.unwrap();
        assert_eq!(commit.deltas().iter().map(|delta| **delta.value().unwrap()).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_made_while_the_listener_reconnects_arrives_with_no_further_write() {
    let place = Postgres::place();
    let (db, numbers) = place.numbers().await;
    let (port, faults) = proxy::start(shared_postgres().port).await;
    let (_, follower) =
        with_numbers(through(&place, port).connect_with(DatabaseOptions::new().poll_interval(Duration::MAX)).await)
            .await;
    let mut events = follower.subscribe();
    faults.listen_seen.notified().await;
    put(&db, &numbers, "a", 1).await;
    assert_eq!(next_commit(&mut events).await, one("a", 1), "only NOTIFY can have brought this");

    faults.refuse_listen.store(true, SeqCst);
    faults.cut_listeners.notify_waiters();
    faults.listen_seen.notified().await;
    put(&db, &numbers, "a", 2).await;
    faults.listen_seen.notified().await;
    faults.refuse_listen.store(false, SeqCst);
    assert_eq!(next_commit(&mut events).await, one("a", 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_outlives_a_restart_and_is_reset_by_a_file_level_restore() {
    let mut server = Server::postgres(false);
    let place = on(&server);
    let db = place.connect().await;
    let follower =
        db.store::<String, i64>("numbers").max_staleness(Duration::from_millis(300)).when_stale(WhenStale::Fail);
    let follower = follower.open().await.unwrap();
    let (mut events, mut changes) = (follower.subscribe(), db.changes().open().await.unwrap());

    server.stop();
    eventually(async || follower.status().health() == Health::Stale && follower.status().last_error().is_some()).await;
    assert_mentions(follower.get("a").await, &["stale"]);
    assert!(next(&mut changes).await.unwrap_err().is_retryable());
    server.copy("data", "backup");
    server.start();
    let (writer, numbers) = place.numbers().await;
    put(&writer, &numbers, "a", 1).await;
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    while !matches!(next(&mut changes).await, Ok(LogEvent::Commit(_))) {}
    eventually(async || follower.get("a").await.is_ok_and(|found| found.is_some())).await;
    drop((writer, numbers));

    // The copy has the same cluster, timeline and log table. It overtakes the cursor while this thread is blocked.
    server.stop();
    server.copy("backup", "data");
    server.start();
    for _ in 0..10 {
        place.shell("INSERT INTO flowstore_log (version, store, key, codec) VALUES (nextval('flowstore_version'), 'numbers', '\"b\"', 'json')");
    }
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    eventually(async || follower.get("a").await.is_ok_and(|found| found.is_none())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn everything_works_through_pgbouncer() {
    let place = Postgres::place();
    let bouncer = Server::pgbouncer(shared_postgres().port);
    let options = DatabaseOptions::new().transaction_pooler(true).poll_interval(Duration::from_millis(10));
    let db = through(&place, bouncer.port).connect_with(options).await;
    sql(&db, "CREATE TABLE adopted (id text PRIMARY KEY, text text, number bigint)").await;
    let (managed, adopted) = (db.store("managed").open().await.unwrap(), db.adopt("adopted").open().await.unwrap());
    for store in [&managed, &*adopted] {
        testkit::check_conformance(store, async || db.begin().await).await.unwrap();
        assert!(store.status().last_error().is_none());
    }
    assert!(db.prune(Duration::ZERO).await.unwrap().log_rows > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn roles_without_ddl_rights_open_stores_and_write_adopted_tables() {
    let place = Postgres::place();
    let [app, client] = ["app", "client"].map(|role| format!("{role}_{}", fastrand::u32(..)));
    let as_role = |role: &str| {
        Place::<Postgres>::at(place.url.replace("postgres@", &format!("{role}@")), tempfile::tempdir().unwrap())
    };
    place.shell(&format!(
        "CREATE ROLE {app} LOGIN; CREATE ROLE {client} LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC"
    ));
    assert_mentions(Database::<Postgres>::connect(&as_role(&app).url).await, &["flowstore sql", "permission denied"]);
    place.shell(Database::<Postgres>::setup_sql());
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint)");
    place.shell(&place.connect().await.adopt::<i64, Person>("t").sql().await.unwrap());
    place.shell(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {app}; GRANT USAGE ON flowstore_version TO {app};
         GRANT INSERT ON t TO {client}"
    ));

    let (db, numbers) = as_role(&app).numbers().await;
    put(&db, &numbers, "a", 1).await;
    let mut events = db.adopt::<i64, Person>("t").open().await.map(|store| (store.subscribe(), store)).unwrap();
    as_role(&client).shell("CREATE TEMP TABLE flowstore_log (trap int); INSERT INTO t VALUES (1, 'a', 1)");
    assert_eq!(next_commit(&mut events.0).await, [(1, Some(person("a", 1)))]);
    assert_eq!(db.prune(Duration::ZERO).await.unwrap().log_rows, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_promotion_is_a_reset_at_once() {
    let mut server = Server::postgres(false);
    let place = on(&server);
    let (db, numbers) = place.numbers().await;
    let mut events = numbers.subscribe();
    put(&db, &numbers, "a", 1).await;
    next_commit(&mut events).await;
    let origin = place.shell("SELECT origin FROM flowstore_meta");
    server.stop();
    std::fs::write(server.path("data/standby.signal"), "").unwrap();
    server.start();
    place.shell("SELECT pg_promote()");
    assert_ne!(place.shell("SELECT flowstore_origin()"), origin);
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    eventually(async || db.auto_commit().put(&numbers, "a", 2).await.is_ok()).await;
    assert_eq!(next_commit(&mut events).await, one("a", 2));
}
