//! Transactions and functions that were written with no thought of flowstore.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use flowstore::sqlx::{self, pool::PoolOptions};
use flowstore::{Database, Error, TxContext};
use futures::future::join_all;

use crate::log::stopped;
use crate::place::{Engine, Place, get, put, sql, with_numbers};
use crate::snapshots::{Item, Items, items};
use crate::streams::{PATIENCE, assert_mentions};

on_each_database!(
    catch_up_brings_any_clients_commit_to_every_kind_of_cache,
    catch_up_names_what_cannot_catch_up,
    a_receipt_covers_what_any_client_had_committed,
    as_sqlx_lends_the_transaction,
    get_in_sees_the_transaction_and_leaves_the_cache_alone,
    a_miss_inside_the_pools_only_transaction_names_get_in,
    transact_commits_or_rolls_back_and_is_send,
);

/// A process that reads the log only when it is asked to.
async fn asleep<DB: Engine>(place: &Place<DB>) -> (Database<DB>, Items<DB>) {
    let db = place.connect_with(stopped()).await;
    (db.clone(), db.adopt("items").max_staleness(10 * PATIENCE).open().await.unwrap())
}

async fn catch_up_brings_any_clients_commit_to_every_kind_of_cache<DB: Engine>(place: Place<DB>) {
    let (other, _) = items(&place, 1).await;
    let (db, store) = asleep(&place).await;
    let index = store.index::<i64>("n").max_staleness(10 * PATIENCE).open().await.unwrap();
    let derived = db.derive("n", |cx, (): ()| async move { Ok(DB::number(&cx, "SELECT n FROM items").await?) });
    let (derived, mut builder) = (derived.max_staleness(10 * PATIENCE).open().await.unwrap(), db.mirror());
    let table = builder.table(&store);
    let mirror = builder.open().await.unwrap();
    for n in 2..12 {
        assert!(index.get(&n).await.unwrap().is_empty());
        sql(&other, "UPDATE items SET n = n + 1").await;
        assert!(join_all((0..20).map(|_| db.catch_up(PATIENCE))).await.iter().all(Result::is_ok));
        let found = [
            store.get(&1).await.unwrap().unwrap().n,
            index.get_one(&n).await.unwrap().unwrap().n,
            *derived.get(&()).await.unwrap(),
            mirror.snapshot().unwrap().get(&table, &1).unwrap().n,
        ];
        assert_eq!(found, [n; 4]);
    }
    assert_eq!(store.stats().loads, 1);
}

async fn catch_up_names_what_cannot_catch_up<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let other = place.connect().await;
    other.catch_up(Duration::ZERO).await.unwrap();
    let chained = other.store::<String, i64>("numbers").follow(numbers.subscribe()).open().await.unwrap();
    for n in 0..5 {
        put(&db, &numbers, "a", n).await;
        other.catch_up(PATIENCE).await.unwrap();
        assert_eq!(get(&chained, "a").await, Some(n));
    }
    let _plain = other.store::<String, i64>("plain").follow(numbers.subscribe().deltas()).open().await.unwrap();
    assert_mentions(other.catch_up(PATIENCE).await, &["plain"]);
    db.shutdown().await;
    assert_mentions(db.catch_up(PATIENCE).await, &["numbers", "ended"]);
}

async fn a_receipt_covers_what_any_client_had_committed<DB: Engine>(place: Place<DB>) {
    let ((db, _), (_, elsewhere)) = (items(&place, 1).await, asleep(&place).await);
    for n in 2..12 {
        elsewhere.get(&1).await.unwrap();
        sql(&db, "UPDATE items SET n = n + 1").await;
        elsewhere.wait_for(&db.receipt().await.unwrap().to_string().parse().unwrap(), PATIENCE).await.unwrap();
        assert_eq!(elsewhere.get(&1).await.unwrap().unwrap().n, n);
    }
}

async fn as_sqlx_lends_the_transaction<DB: Engine>(place: Place<DB>) {
    async fn raise<DB: Engine>(tx: &mut sqlx::Transaction<'_, DB>) {
        DB::run(tx, "UPDATE items SET n = n + 1").await.unwrap();
        let mut undone = sqlx::Connection::begin(&mut **tx).await.unwrap();
        DB::run(&mut undone, "DELETE FROM items").await.unwrap();
        undone.rollback().await.unwrap();
    }
    items(&place, 1).await;
    let (db, store) = asleep(&place).await;
    for n in [2, 3] {
        let mut tx = if n == 2 { db.begin().await.unwrap() } else { TxContext::new(db.pool().begin().await.unwrap()) };
        raise::<DB>(tx.as_sqlx().unwrap()).await;
        tx.commit().await.unwrap();
        assert_eq!(store.get_cached(&1).unwrap().unwrap().n, n);
    }
    let mut theirs = db.pool().begin().await.unwrap();
    assert!(assert_mentions(TxContext::borrowed(&mut *theirs).as_sqlx(), &["borrowed"]).is_invalid());
}

async fn get_in_sees_the_transaction_and_leaves_the_cache_alone<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE tokens (id uuid PRIMARY KEY, n bigint)");
    let (db, store) = items(&place, 3).await;
    let ((_, numbers), tokens) =
        (with_numbers(db.clone()).await, db.adopt::<String, Item>("tokens").open().await.unwrap());
    let mut tx = db.begin().await.unwrap();
    numbers.put(&mut tx, "a", 1).await.unwrap();
    DB::run(tx.connection(), "UPDATE items SET n = nullif(id * 10, 20) WHERE id < 3").await.unwrap();

    assert_eq!(numbers.get_in(&mut tx, "a").await.unwrap().as_deref(), Some(&1));
    assert_eq!(store.get_in(&mut tx, &1).await.unwrap().unwrap().n, 10);
    assert!(assert_mentions(store.get_in(&mut tx, &2).await, &["items", "key 2"]).is_undecodable());
    assert!(store.get_in(&mut tx, &9).await.unwrap().is_none());
    assert!(tokens.get_in(&mut tx, "not a uuid").await.unwrap().is_none());
    assert_eq!(store.read_only().get_in(&mut tx, &3).await.unwrap().unwrap().n, 3);
    if DB::pick(false, true) {
        place.shell("SELECT FROM items WHERE id = 3 FOR UPDATE NOWAIT");
    }
    assert!(
        [store.stats(), numbers.stats()].iter().all(|stats| (stats.entries, stats.hits, stats.misses) == (0, 0, 0))
    );
    tx.commit().await.unwrap();

    let elsewhere = DB::place();
    let mut foreign = elsewhere.connect().await.begin().await.unwrap();
    assert_mentions(numbers.get_in(&mut foreign, "a").await, &["another database"]);
}

async fn a_miss_inside_the_pools_only_transaction_names_get_in<DB: Engine>(place: Place<DB>) {
    place.connect().await;
    let (short, long) = (Duration::from_secs(2), PATIENCE);
    for (pools, ours) in [(short, long), (long, short / 10)] {
        let pool =
            PoolOptions::<DB>::new().max_connections(1).acquire_timeout(pools).connect(&place.url).await.unwrap();
        let db = Database::new(pool).await.unwrap();
        let numbers = db.store::<String, i64>("numbers").load_timeout(ours).open().await.unwrap();
        let mut tx = db.begin().await.unwrap();
        assert_mentions(numbers.get("a").await, &["numbers", "open transaction", "get_in"]);
        assert_eq!(numbers.get_in(&mut tx, "a").await.unwrap(), None);
    }
}

#[derive(Debug)]
enum Refusal {
    Declined,
    Store(#[expect(dead_code, reason = "shown on failure")] Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Store(error)
    }
}

async fn transact_commits_or_rolls_back_and_is_send<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let handler = async move {
        let runs = AtomicUsize::new(0);
        let work = async |tx: &mut TxContext<'_, DB::Connection>| {
            let run = runs.fetch_add(1, SeqCst);
            numbers.put(tx, &run.to_string(), 1).await?;
            if run < 2 { Err(Refusal::Declined) } else { Ok(run) }
        };
        assert!(matches!(db.transact(work).await, Err(Refusal::Declined)));
        assert_eq!(db.transact_if(|error| matches!(error, Refusal::Declined), work).await.unwrap(), 2);
        assert_eq!(
            [get(&numbers, "0").await, get(&numbers, "1").await, get(&numbers, "2").await],
            [None, None, Some(1)]
        );
    };
    tokio::spawn(handler).await.unwrap();
}

#[cfg(feature = "postgres")]
mod races_on_postgres {
    use flowstore::sqlx::Postgres;
    use tokio::sync::Barrier;

    use super::*;
    use crate::plain_sql::PlainSql;
    use crate::{place, postgres, proxy};

    #[tokio::test(flavor = "multi_thread")]
    async fn transact_runs_again_after_a_deadlock_inside_any_error_type() {
        let ((db, numbers), meeting, runs) = (Postgres::place().numbers().await, Barrier::new(2), AtomicUsize::new(0));
        let both = async |first: &str, second: &str| {
            let work = db.transact(async |tx| {
                numbers.put(tx, first, 1).await?;
                if runs.fetch_add(1, SeqCst) < 2 {
                    meeting.wait().await;
                }
                numbers.put(tx, second, 2).await.map_err(|_| Refusal::Declined)
            });
            work.await.unwrap()
        };
        tokio::join!(both("a", "b"), both("b", "a"));
        assert_eq!(runs.load(SeqCst), 3);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn transact_gives_up_on_serialization_failures_in_the_end() {
        let (db, runs) = (Postgres::place().connect().await, AtomicUsize::new(0));
        let failed = db.transact(async |tx| -> Result<_, Box<dyn std::error::Error + Send + Sync>> {
            runs.fetch_add(1, SeqCst);
            Ok(Postgres::run(tx.connection(), "DO 'BEGIN RAISE serialization_failure; END'").await?)
        });
        assert!(failed.await.is_err() && runs.load(SeqCst) == 8);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn transact_never_runs_again_after_an_unknown_outcome() {
        let (port, faults) = proxy::start(place::shared_postgres().port).await;
        let ((db, numbers), runs) = (postgres::through(&Postgres::place(), port).numbers().await, AtomicUsize::new(0));
        let lost = db.transact_if(
            |_| true,
            async |tx| {
                runs.fetch_add(1, SeqCst);
                numbers.put(tx, "a", 1).await.inspect(|_| faults.swallow_commit.store(true, SeqCst))
            },
        );
        assert!(lost.await.unwrap_err().is_outcome_unknown() && runs.load(SeqCst) == 1);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn catch_up_wakes_other_processes() {
        let place = Postgres::place();
        let (db, _) = items(&place, 1).await;
        let never_polls = place.connect_with(flowstore::sql::DatabaseOptions::new().poll_interval(Duration::MAX)).await;
        let store = never_polls.adopt::<i64, Item>("items").open().await.unwrap();
        let mut events = store.subscribe().deltas();
        for n in 2..6 {
            sql(&db, "UPDATE items SET n = n + 1").await;
            db.catch_up(PATIENCE).await.unwrap();
            assert_eq!(crate::streams::next(&mut events).await.unwrap().value().unwrap().n, n);
        }
    }
}
