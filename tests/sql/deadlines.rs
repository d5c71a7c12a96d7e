//! Silent connections, locks and timeouts on PostgreSQL. The deadlines under test are real ones, of some seconds.

use std::time::Duration;

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Postgres;
use flowstore::{Health, StoreEvent};
use futures::future::join_all;

use crate::adopted::{Person, people};
use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, get, one, put, shared_postgres, sql, with_numbers};
use crate::plain_sql::PlainSql;
use crate::postgres::through;
use crate::postgres_tables::until_waiting;
use crate::proxy;
use crate::streams::{PATIENCE, assert_mentions, eventually, next, next_commit, next_event};

/// One test, since each part only waits for a deadline.
#[tokio::test]
async fn silent_connections_stop_nothing_for_long() {
    tokio::join!(
        reads_and_writes_outlast_silent_loads(),
        reads_and_writes_outlast_silent_transactions(),
        the_first_caller_gets_past_silent_idle_connections(),
        a_statement_of_ours_that_gets_no_answer_fails(),
        listening_resumes(),
        upkeep_goes_on_without_a_silent_process(),
    );
}

async fn reads_and_writes_outlast_silent_loads() {
    let place = Postgres::place();
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let (db, direct) = (through(&place, port).connect().await, place.connect().await);
    let ((_, numbers), store) = (with_numbers(db.clone()).await, people(&db).await);
    // Some of the pool's ten connections are idle, and the rest in the middle of loads.
    drop(join_all((0..10).map(|_| db.pool().acquire())).await);
    let mut lock = direct.pool().begin().await.unwrap();
    Postgres::run(&mut lock, "LOCK TABLE people").await.unwrap();
    let silence = async {
        until_waiting(&direct, 6).await;
        proxy.silence();
        lock.rollback().await.unwrap();
    };
    let (loads, ()) = tokio::join!(join_all([1, 2, 3, 4, 5, 6].iter().map(|key| store.get(key))), silence);
    assert!(loads.into_iter().all(|load| load.unwrap_err().is_retryable()));

    eventually(async || db.auto_commit().put(&numbers, "a", 1).await.is_ok() && store.get(&1).await.is_ok()).await;
    let whole_pool = tokio::time::timeout(PATIENCE, join_all((0..10).map(|_| db.begin()))).await.unwrap();
    assert!(whole_pool.iter().all(Result::is_ok));
    eventually(async || store.status().health() == Health::Live).await;
}

async fn reads_and_writes_outlast_silent_transactions() {
    let place = Postgres::place();
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let (db, numbers) = through(&place, port).numbers().await;
    let open = join_all((0..10).map(|_| db.begin())).await;
    proxy.silence();
    // Their callers give up, as they would at a timeout of their own: half before COMMIT, and half during it.
    for (index, tx) in open.into_iter().enumerate() {
        let tx = tx.unwrap();
        if index % 2 == 0 {
            assert!(futures::FutureExt::now_or_never(tx.commit()).is_none());
        }
    }
    eventually(async || join_all((0..10).map(|_| db.begin())).await.iter().all(Result::is_ok)).await;
    put(&db, &numbers, "a", 1).await;
}

async fn the_first_caller_gets_past_silent_idle_connections() {
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let db = through(&Postgres::place(), port).connect_with(DatabaseOptions::new().retention(None)).await;
    drop(join_all((0..10).map(|_| db.pool().acquire())).await);
    eventually(async || db.pool().num_idle() == 10).await;
    proxy.silence();
    db.begin().await.unwrap().rollback().await.unwrap();
}

async fn a_statement_of_ours_that_gets_no_answer_fails() {
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let options = DatabaseOptions::new().retention(None).patience(Duration::from_secs(4));
    let db = through(&Postgres::place(), port).connect_with(options).await;
    let (_, receipt) =
        tokio::join!(proxy.silence_after("pg_current_xact_id()"), tokio::time::timeout(PATIENCE, db.receipt()));
    assert!(assert_mentions(receipt.unwrap(), &["did not answer within 4s"]).is_retryable());
    db.receipt().await.unwrap();
    // This one runs in a transaction.
    let (_, overview) =
        tokio::join!(proxy.silence_after("count(*) FROM flowstore_log"), tokio::time::timeout(PATIENCE, db.overview()));
    assert!(assert_mentions(overview.unwrap(), &["did not answer within 10s"]).is_retryable());
    db.overview().await.unwrap();
}

async fn listening_resumes() {
    let place = Postgres::place();
    let (db, numbers) = place.numbers().await;
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let never_polling = DatabaseOptions::new().poll_interval(Duration::MAX);
    let (_, follower) = with_numbers(through(&place, port).connect_with(never_polling).await).await;
    let mut events = follower.subscribe();
    proxy.listen_seen.notified().await;
    put(&db, &numbers, "a", 0).await;
    next_commit(&mut events).await;
    proxy.silence();
    for value in [1, 2] {
        put(&db, &numbers, "a", value).await;
        assert_eq!(next_commit(&mut events).await, one("a", value));
    }
}

async fn upkeep_goes_on_without_a_silent_process() {
    let place = Postgres::place();
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint)");
    let (port, proxy) = proxy::start(shared_postgres().port).await;
    let (silent, db) = (through(&place, port).connect().await, place.connect().await);
    tokio::select! {
        _ = silent.adopt::<i64, Person>("t").open() => panic!("it was not silenced"),
        () = proxy.silence_after("CREATE TRIGGER") => {}
    }
    let upkeep = async {
        db.prune(Duration::ZERO).await.unwrap();
        db.adopt::<i64, Person>("t").open().await.unwrap();
    };
    tokio::time::timeout(PATIENCE, upkeep).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn loads_of_a_locked_table_free_their_connections_and_starve_no_other_store() {
    let place = Postgres::place();
    let ((db, numbers), direct) = (place.numbers().await, place.connect().await);
    let patient = people(&db).await;
    let hasty = db.adopt::<i64, Person>("people").load_timeout(Duration::from_millis(500)).open().await.unwrap();
    let mut lock = direct.pool().begin().await.unwrap();
    Postgres::run(&mut lock, "LOCK TABLE people").await.unwrap();

    let keys: Vec<i64> = (0..20).collect();
    assert!(join_all(keys.iter().map(|key| hasty.get(key))).await.iter().all(Result::is_err));
    until_waiting(&direct, 0).await;
    assert_eq!(get(&numbers, "a").await, None);

    let others_read = async {
        until_waiting(&direct, 8).await;
        assert_eq!(get(&numbers, "b").await, None);
        lock.rollback().await.unwrap();
    };
    let (loads, ()) = tokio::join!(join_all(keys.iter().map(|key| patient.get(key))), others_read);
    assert!(loads.iter().all(Result::is_ok));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_roles_statement_timeout_stops_neither_a_backlog_nor_the_clean_up_after_a_restore() {
    let place = Postgres::place();
    let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    let start = numbers.status().cursor().cloned();
    drop((db, numbers));
    place.shell(
        "INSERT INTO flowstore_log (version, store, key, codec, value)
         SELECT nextval('flowstore_version'), 'numbers', to_json(n::text), 'json', '1' FROM generate_series(1, 200000) n",
    );
    let hasty = Place::<Postgres>::at(
        format!("{}&options=-c%20statement_timeout=100", place.url),
        tempfile::tempdir().unwrap(),
    );
    let db = hasty.connect_with(DatabaseOptions::new().retention(None)).await;
    let mut changes = db.changes().after(start).open().await.unwrap();
    assert!(!next_logged(&mut changes).await.is_last_part());
    assert!(next_logged(&mut changes).await.is_last_part());

    place.shell("UPDATE flowstore_meta SET origin = 'elsewhere'");
    while !matches!(next(&mut changes).await.unwrap(), flowstore::sql::LogEvent::Reset(_)) {}
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log"), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_timeout_is_retryable() {
    let (db, numbers) = Postgres::place().numbers().await;
    let mut events = numbers.subscribe();
    let (mut holder, mut tx) = (db.begin().await.unwrap(), db.begin().await.unwrap());
    numbers.put(&mut holder, "a", 1).await.unwrap();
    Postgres::run(tx.connection(), "SET LOCAL statement_timeout = 50").await.unwrap();
    assert!(numbers.put(&mut tx, "a", 2).await.unwrap_err().is_retryable());
    holder.commit().await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Commit(_)));
    assert_eq!(sql(&db, "SELECT count(*) FROM flowstore_log").await, [[1]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_error_does_not_cite_a_line_of_the_servers_source() {
    let db = Postgres::place().connect().await;
    let failed = Postgres::run(&mut db.pool().acquire().await.unwrap(), "SELECT 1 / 0").await;
    assert_eq!(
        flowstore::Error::from(failed.unwrap_err()).to_string(),
        "error returned from database: division by zero"
    );
}
