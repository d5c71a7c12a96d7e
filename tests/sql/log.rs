use std::time::Duration;

use flowstore::listen::ChangeFilter;
use flowstore::sql::{ChangeStream, DatabaseOptions, LogEvent, LoggedCommit};
use flowstore::{Cursor, FlowStore, Health, StoreEvent};
use futures::{FutureExt, StreamExt};

use crate::place::{Engine, Place, get, one, put, sql, with_numbers};
use crate::streams::{Mirror, PATIENCE, assert_mentions, eventually, next, next_commit, next_event};

on_each_database!(
    another_process_reads_a_commit_by_its_receipt,
    an_own_commit_has_the_log_read_even_if_nobody_waits_for_it,
    the_change_stream_resumes_from_any_stored_cursor,
    pruning_past_a_stopped_follower_resets_it,
    a_restore_resets_a_running_follower,
    a_restore_resets_a_follower_that_was_away_while_writes_overtook_it,
    a_huge_commit_is_a_reset_or_comes_in_parts,
    logged_old_values_give_change_sets,
    shutdown_ends_streams_and_dropping_stops_tasks,
    two_processes_increment_one_key,
    whoever_hears_of_a_commit_finds_it_in_every_store,
    a_receipt_from_after_a_restore_waits_for_its_commit,
    stores_are_no_older_than_a_reset_that_the_change_stream_gives,
    a_change_stream_holds_no_read_open_while_it_is_not_polled,
    a_backlog_comes_whole_and_in_order_and_resumes_anywhere,
);

pub async fn next_logged<DB: Engine>(changes: &mut ChangeStream<DB>) -> LoggedCommit<DB> {
    loop {
        match next(changes).await.unwrap() {
            LogEvent::Commit(commit) => return commit,
            LogEvent::Reset(_) => panic!("the log was reset"),
            _ => {}
        }
    }
}

/// Reads the log only when asked to by a receipt, a commit of its own, or another's NOTIFY.
pub fn stopped() -> DatabaseOptions {
    DatabaseOptions::new().poll_interval(Duration::MAX).transaction_pooler(true)
}

async fn another_process_reads_a_commit_by_its_receipt<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let (_, replica) = with_numbers(place.connect_with(stopped()).await).await;
    let chained = FlowStore::builder(replica.loader()).follow(replica.subscribe()).build().unwrap();
    for value in 0..20 {
        let sent = put(&db, &numbers, "a", value).await.to_string();
        for store in [&*replica, &chained] {
            store.wait_for(&sent.parse().unwrap(), PATIENCE).await.unwrap();
            assert_eq!(get(store, "a").await, Some(value));
        }
    }
    assert_eq!((replica.stats().loads, chained.stats().loads), (1, 1));

    let database = put(&db, &numbers, "a", 0).await.to_string().split('.').nth(1).unwrap().to_owned();
    let never = format!("r1.{database}.{}", i64::MAX).parse().unwrap();
    assert!(
        assert_mentions(replica.wait_for(&never, Duration::from_millis(20)).await, &["did not arrive"]).is_retryable()
    );
    assert_mentions(replica.wait_for(&"r1.1.1".parse().unwrap(), PATIENCE).await, &["another database"]);
}

async fn an_own_commit_has_the_log_read_even_if_nobody_waits_for_it<DB: Engine>(place: Place<DB>) {
    let ((db, numbers), (other_db, other)) =
        (with_numbers(place.connect_with(stopped()).await).await, place.numbers().await);
    for value in 1..4 {
        put(&other_db, &other, "theirs", value).await;
        put(&db, &numbers, "ours", value).await;
        eventually(async || get(&numbers, "theirs").await == Some(value)).await;
    }
}

async fn the_change_stream_resumes_from_any_stored_cursor<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let others = db.store("others").open().await.unwrap();
    let mut cursor = next(&mut db.changes().open().await.unwrap()).await.unwrap().cursor().to_string();
    let start: Cursor = cursor.parse().unwrap();
    for value in 0..5 {
        let mut tx = db.begin().await.unwrap();
        numbers.put(&mut tx, "a", -1).await.unwrap();
        others.put(&mut tx, "b", value).await.unwrap();
        numbers.put(&mut tx, "a", value).await.unwrap();
        tx.commit().await.unwrap();
    }
    for value in 0..7 {
        if value == 5 || value == 6 {
            put(&db, &numbers, "a", value).await;
        }
        let commit =
            next_logged(&mut db.changes().after(cursor.parse::<Cursor>().unwrap()).open().await.unwrap()).await;
        let deltas = commit.deltas(&numbers).await.unwrap();
        assert_eq!(deltas.deltas().iter().map(|delta| **delta.value().unwrap()).collect::<Vec<_>>(), [value]);
        assert_eq!(commit.stores().count(), if value < 5 { 2 } else { 1 });
        cursor = commit.cursor().to_string();
    }
    let filtered = next_logged(&mut db.changes().store("others").after(start).open().await.unwrap()).await;
    assert!(filtered.stores().eq(["others"]) && filtered.deltas(&others).await.unwrap().deltas().len() == 1);
}

async fn pruning_past_a_stopped_follower_resets_it<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "gone", 1).await;
    let (_, follower) = with_numbers(place.connect_with(stopped()).await).await;
    let (mut events, mut view, mut mirror) = (follower.subscribe(), follower.view(|_, _| true), Mirror::new());
    mirror.until(&mut view, |mirror| mirror.entries.len() == 1).await;
    let (cursor, old) = (follower.status().cursor().cloned(), follower.get_versioned("gone").await.unwrap().unwrap());

    let receipt = db.auto_commit().remove(&numbers, "gone").await.unwrap();
    assert_eq!(db.prune(Duration::from_secs(3600)).await.unwrap().log_rows, 0);
    // Other tests' transactions on the shared server can hold tombstones back for a while.
    eventually(async || {
        db.prune(Duration::ZERO).await.is_ok() && sql(&db, "SELECT count(*) FROM flowstore_entries").await == [[0]]
    })
    .await;
    assert_eq!(db.overview().await.unwrap().log_rows, 0);
    follower.wait_for(&receipt, PATIENCE).await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(get(&follower, "gone").await, None);
    mirror.until(&mut view, |mirror| mirror.resets == 2 && mirror.entries.is_empty()).await;
    assert!(matches!(next(&mut db.changes().after(cursor).open().await.unwrap()).await, Ok(LogEvent::Reset(_))));

    assert!(numbers.version_in(&put(&db, &numbers, "gone", 2).await, "gone") > Some(old.version()));
}

#[tokio::test(flavor = "multi_thread")]
async fn pruning_spares_an_idle_follower_on_sqlite() {
    pruning_spares_an_idle_follower(flowstore::sqlx::Sqlite::place()).await;
}

/// On the shared server, another test's transaction that ends just before the pruning would put the follower behind it.
#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn pruning_spares_an_idle_follower_on_postgres() {
    let server = crate::servers::Server::postgres(false);
    pruning_spares_an_idle_follower(crate::postgres::on(&server)).await;
}

async fn pruning_spares_an_idle_follower<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let mut events = numbers.subscribe();
    put(&db, &numbers, "a", 1).await;
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    let _pruner = place.connect_with(DatabaseOptions::new().retention(Some(Duration::from_millis(500)))).await;
    for value in 2..4 {
        eventually(async || db.overview().await.unwrap().log_rows == 0).await;
        put(&db, &numbers, "a", value).await;
        assert_eq!(next_commit(&mut events).await, one("a", value));
    }
    assert_eq!(numbers.stats().resets, 0);
}

/// Writes 1 to 10, backs up, writes 11 to 20, and gives a follower that has cached 20.
async fn at_twenty<DB: Engine>(place: &Place<DB>, follower: DatabaseOptions) -> FlowStore<String, i64> {
    let (db, numbers) = place.numbers().await;
    let (_, follower) = with_numbers(place.connect_with(follower).await).await;
    for value in 1..=20 {
        follower.wait_for(&put(&db, &numbers, "a", value).await, PATIENCE).await.unwrap();
        if value == 10 {
            DB::back_up(place);
        }
    }
    follower.wait_for(&put(&db, &numbers, "only before", 1).await, PATIENCE).await.unwrap();
    assert_eq!((get(&follower, "a").await, get(&follower, "only before").await), (Some(20), Some(1)));
    db.shutdown().await;
    follower.read_only()
}

async fn a_restore_resets_a_running_follower<DB: Engine>(place: Place<DB>) {
    let follower = at_twenty(&place, DatabaseOptions::new()).await;
    let mut events = follower.subscribe();
    DB::restore(&place);
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 11).await;
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    eventually(async || get(&follower, "a").await == Some(11)).await;
    assert_eq!(get(&follower, "only before").await, None);
}

async fn a_restore_resets_a_follower_that_was_away_while_writes_overtook_it<DB: Engine>(place: Place<DB>) {
    let follower = at_twenty(&place, stopped()).await;
    let mut events = follower.subscribe();
    DB::restore(&place);
    let (db, numbers) = place.numbers().await;
    for value in 11..25 {
        put(&db, &numbers, "b", value).await;
    }
    follower.wait_for(&put(&db, &numbers, "b", 25).await, PATIENCE).await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(
        [get(&follower, "a").await, get(&follower, "b").await, get(&follower, "only before").await],
        [Some(10), Some(25), None]
    );
}

async fn a_receipt_from_after_a_restore_waits_for_its_commit<DB: Engine>(place: Place<DB>) {
    let follower = at_twenty(&place, stopped()).await;
    DB::restore(&place);
    let (db, numbers) = place.numbers().await;
    follower.wait_for(&put(&db, &numbers, "a", 11).await.to_string().parse().unwrap(), PATIENCE).await.unwrap();
    assert_eq!(get(&follower, "a").await, Some(11));
}

async fn stores_are_no_older_than_a_reset_that_the_change_stream_gives<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 1).await;
    let (replica, followed) = with_numbers(place.connect_with(stopped()).await).await;
    let silent = futures::stream::pending::<StoreEvent<String, i64>>();
    let fed = replica.store("numbers").follow(silent).open().await.unwrap();
    let cursor = followed.status().cursor().cloned();
    assert_eq!((get(&followed, "a").await, get(&fed, "a").await), (Some(1), Some(1)));

    put(&db, &numbers, "a", 2).await;
    db.prune(Duration::ZERO).await.unwrap();
    let mut changes = replica.changes().after(cursor).open().await.unwrap();
    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))));
    assert_eq!((get(&followed, "a").await, get(&fed, "a").await), (Some(2), Some(2)));
}

/// Logs `count` commits of 100 changes each.
async fn log_commits<DB: Engine>(db: &flowstore::Database<DB>, count: u32) {
    let end = DB::pick("INSERT INTO flowstore_commits SELECT version FROM flowstore_meta;", "");
    sql(db, &format!("BEGIN; {}; {end} COMMIT;", DB::log_sql("numbers", 100, "'1'")).repeat(count as usize)).await;
}

async fn a_change_stream_holds_no_read_open_while_it_is_not_polled<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let mut changes = db.changes().open().await.unwrap();
    log_commits(&db, 3).await;
    place.shell(&DB::log_sql("numbers", 30, DB::pick("zeroblob(1000000)", "repeat('x', 1000000)::bytea")));
    next_logged(&mut changes).await;
    let is_reading = || {
        match DB::pick("sqlite", "postgres") {
        "sqlite" => place.shell("PRAGMA busy_timeout = 0; PRAGMA wal_checkpoint(TRUNCATE)") != "0\n0|0|0",
        _ => place.shell("SELECT count(*) FROM pg_locks WHERE relation = 'flowstore_log'::regclass AND database = (SELECT oid FROM pg_database WHERE datname = current_database())") != "0",
    }
    };
    eventually(async || !is_reading()).await;
    // Nor once the caller has given up in the middle of a read.
    while changes.next().now_or_never().is_some() {}
    eventually(async || !is_reading()).await;
}

async fn a_backlog_comes_whole_and_in_order_and_resumes_anywhere<DB: Engine>(place: Place<DB>) {
    let db = place.connect_with(stopped()).await;
    let mut cursor = next(&mut db.changes().open().await.unwrap()).await.unwrap().cursor().clone();
    log_commits(&db, 250).await;
    let (_, numbers) = with_numbers(db.clone()).await;
    let mut versions = Vec::new();
    for commits in [1, 120, 128, 1] {
        let mut changes = db.changes().after(cursor.clone()).open().await.unwrap();
        for _ in 0..commits {
            let commit = next_logged(&mut changes).await;
            let deltas = commit.deltas(&numbers).await.unwrap();
            assert_eq!(deltas.deltas().len(), 100);
            versions.extend(deltas.deltas().iter().map(|delta| delta.version().get()));
            cursor = commit.cursor().clone();
        }
    }
    assert!(versions.into_iter().eq(1..=25_000));
    put(&db, &numbers, "last", 1).await;
    let commit = next_logged(&mut db.changes().after(cursor).open().await.unwrap()).await;
    assert_eq!(commit.deltas(&numbers).await.unwrap().deltas()[0].key(), "last");
}

/// On a busy machine a large page can pass its deadline. The stream says so, and reads it again with a longer one.
async fn next_large_commit<DB: Engine>(changes: &mut ChangeStream<DB>) -> LoggedCommit<DB> {
    loop {
        match next(changes).await {
            Ok(LogEvent::Commit(commit)) => return commit,
            Ok(LogEvent::Reset(_)) => panic!("the log was reset"),
            Ok(_) => {}
            Err(error) => assert!(error.to_string().contains("did not answer within"), "{error}"),
        }
    }
}

async fn a_huge_commit_is_a_reset_or_comes_in_parts<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let store = db.store::<u32, u8>("huge").max_capacity(1).open().await.unwrap();
    let (mut events, mut changes) = (store.subscribe(), db.changes().open().await.unwrap());
    let before = next(&mut changes).await.unwrap().cursor().clone();
    let mut tx = db.begin().await.unwrap();
    store.put_all(&mut tx, (0..100_001).map(|key| (key, 0))).await.unwrap();
    tx.commit().await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    for (part, size) in [(0, 100_000), (1, 1)] {
        let commit = next_large_commit(&mut changes).await;
        assert_eq!((commit.part(), commit.is_last_part()), (part, part == 1));
        assert_eq!(commit.deltas(&store).await.unwrap().deltas().len(), size);
        assert_eq!(*commit.cursor() == before, part == 0);
    }
}

async fn logged_old_values_give_change_sets<DB: Engine>(place: Place<DB>) {
    let (db, early) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    put(&db, &early, "a", 1).await;
    let unrecorded = next_logged(&mut changes).await;
    assert_mentions(unrecorded.change_set(&ChangeFilter::new()).await, &["numbers", "record_old_values"]);
    let _asking = db.store::<String, i64>("numbers").record_old_values().open().await.unwrap();
    assert_mentions(unrecorded.change_set(&ChangeFilter::new()).await, &["without its old value"]);

    let (writer, numbers) = place.numbers().await;
    let mut tx = writer.begin().await.unwrap();
    numbers.put_all(&mut tx, [("a".into(), 2), ("b".into(), 1), ("c".into(), 1)]).await.unwrap();
    numbers.put(&mut tx, "a", 3).await.unwrap();
    numbers.remove(&mut tx, "c").await.unwrap();
    tx.commit().await.unwrap();
    writer.auto_commit().remove(&numbers, "a").await.unwrap();
    for expected in [&["1 => 3", "null => 1"][..], &["3 => null"]] {
        let set = next_logged(&mut changes).await.change_set(&ChangeFilter::new()).await.unwrap();
        assert_eq!(set.changes().iter().map(|change| change.properties()[0].to_string()).collect::<Vec<_>>(), expected);
    }
}

async fn shutdown_ends_streams_and_dropping_stops_tasks<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let (deltas, changes) = (numbers.subscribe().deltas(), db.changes().open().await.unwrap());
    put(&db, &numbers, "a", 1).await;
    db.shutdown().await;
    assert_eq!((deltas.count().await, changes.count().await, numbers.status().health()), (1, 0, Health::Ended));
    assert_mentions(db.store::<String, i64>("late").open().await, &["shut down"]);

    let (other, others) = place.numbers().await;
    put(&other, &others, "a", 2).await;
    assert_eq!(get(&numbers, "a").await, Some(2));
    drop((db, numbers, other, others));
    eventually(async || tokio::runtime::Handle::current().metrics().num_alive_tasks() == 0).await;
}

/// Notes what two stores have cached at the moment when it is woken.
struct Peeker {
    stores: [FlowStore<String, i64>; 2],
    seen: std::sync::OnceLock<[Option<i64>; 2]>,
}

impl std::task::Wake for Peeker {
    fn wake(self: std::sync::Arc<Self>) {
        self.seen.get_or_init(|| self.stores.each_ref().map(|store| store.get_cached("a").flatten().map(|n| *n)));
    }
}

async fn whoever_hears_of_a_commit_finds_it_in_every_store<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let others = db.store("others").open().await.unwrap();
    put(&db, &numbers, "a", 0).await;
    put(&db, &others, "a", 0).await;
    let (replica, followed) = with_numbers(place.connect_with(stopped()).await).await;
    let stores = [followed.read_only(), replica.store("others").open().await.unwrap().read_only()];
    let mut watches = Vec::new();
    for store in &stores {
        let peeker = std::sync::Arc::new(Peeker { stores: stores.clone(), seen: std::sync::OnceLock::new() });
        let (mut watch, waker) = (store.watch("a"), peeker.clone().into());
        assert!(next(&mut watch).await.unwrap().is_some());
        assert!(watch.poll_next_unpin(&mut std::task::Context::from_waker(&waker)).is_pending());
        watches.push((watch, peeker));
    }
    let mut tx = db.begin().await.unwrap();
    numbers.put(&mut tx, "a", 1).await.unwrap();
    others.put(&mut tx, "a", 2).await.unwrap();
    followed.wait_for(&tx.commit().await.unwrap(), PATIENCE).await.unwrap();
    for (_, peeker) in &watches {
        assert_eq!(peeker.seen.get(), Some(&[Some(1), Some(2)]));
    }
}

const PEER: &str = "FLOWSTORE_TEST_PEER";

/// The test runs itself again as the second process.
async fn two_processes_increment_one_key<DB: Engine>(place: Place<DB>) {
    let peer_url = std::env::var(PEER).ok();
    let peer = peer_url.is_none().then(|| {
        let mut again = tokio::process::Command::new(std::env::current_exe().unwrap());
        again
            .args([std::thread::current().name().unwrap(), "--exact"])
            .env(PEER, &place.url)
            .kill_on_drop(true)
            .output()
    });
    let (db, numbers) =
        Place::<DB>::at(peer_url.unwrap_or(place.url.clone()), tempfile::tempdir().unwrap()).numbers().await;
    put(&db, &numbers, if peer.is_some() { "first" } else { "second" }, 0).await;
    eventually(async || get(&numbers, "first").await.and(get(&numbers, "second").await).is_some()).await;
    for _ in 0..1000 {
        let mut tx = db.begin().await.unwrap();
        let count = numbers.get_for_update(&mut tx, "count").await.unwrap().map_or(0, |entry| **entry.value());
        numbers.put(&mut tx, "count", count + 1).await.unwrap();
        tx.commit().await.unwrap();
    }
    if let Some(peer) = peer {
        assert!(peer.await.unwrap().status.success());
        eventually(async || get(&numbers, "count").await == Some(2000)).await;
    }
}
