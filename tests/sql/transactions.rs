use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::task::Poll;

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::pool::PoolOptions;
use flowstore::{Database, Error, TxContext};
use futures::FutureExt;

use crate::place::{Engine, Place, get, one, put, sql, with_numbers};
use crate::streams::{assert_mentions, next_commit};

on_each_database!(
    a_cancelled_begin_leaves_the_pool_usable,
    a_dropped_commit_still_reaches_the_cache_and_subscribers,
    a_failed_statement_is_undone_by_its_savepoint,
    an_uncommitted_write_is_seen_only_inside,
    a_transaction_that_was_aborted_behind_our_back_is_refused,
    a_deferred_constraint_fails_the_commit,
    a_borrowed_connection_must_be_in_a_transaction,
);

/// Polls until the future has waited this often, then drops it. False if it finished first.
async fn drop_after_waits(future: impl Future, waits: usize) -> bool {
    let (mut future, mut waited) = (Box::pin(future), 0);
    std::future::poll_fn(|cx| {
        if future.poll_unpin(cx).is_ready() {
            return Poll::Ready(false);
        }
        waited += 1;
        if waited < waits { Poll::Pending } else { Poll::Ready(true) }
    })
    .await
}

async fn a_cancelled_begin_leaves_the_pool_usable<DB: Engine>(place: Place<DB>) {
    let other = place.connect().await;
    let pool = PoolOptions::<DB>::new().max_connections(1).connect(&place.url).await.unwrap();
    let (db, numbers) = with_numbers(Database::new(pool).await.unwrap()).await;
    for waits in 1..8 {
        drop_after_waits(db.begin(), waits).await;
        put(&db, &numbers, "a", waits as i64).await;
        assert_eq!(get(&with_numbers(other.clone()).await.1, "a").await, Some(waits as i64));
    }
}

async fn a_dropped_commit_still_reaches_the_cache_and_subscribers<DB: Engine>(place: Place<DB>) {
    for change_log in [true, false] {
        let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().change_log(change_log)).await).await;
        let (mut events, mut dropped) = (numbers.subscribe(), 0);
        for waits in (1..=6).cycle().take(30) {
            let (mut tx, value) = (db.begin().await.unwrap(), fastrand::i64(..));
            numbers.put(&mut tx, "a", value).await.unwrap();
            DB::run(tx.connection(), "SELECT count(*) FROM flowstore_meta").await.unwrap();
            dropped += usize::from(drop_after_waits(tx.commit(), waits).await);
            assert_eq!(next_commit(&mut events).await, one("a", value));
            assert_eq!(get(&numbers, "a").await, Some(value));
            numbers.invalidate("a");
            assert_eq!(get(&numbers, "a").await, Some(value));
        }
        assert!(dropped > 0);
    }
}

async fn a_failed_statement_is_undone_by_its_savepoint<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let mut events = numbers.subscribe();
    // On a task, which also shows that a savepoint's future is `Send`.
    let (database, store) = (db.clone(), numbers.clone());
    let work = tokio::spawn(async move {
        let mut tx = database.begin().await?;
        store.put(&mut tx, "a", 1).await?;
        let failed = tx.savepoint(async |tx| {
            store.put(tx, "b", 2).await?;
            Ok::<_, Error>(DB::run(tx.connection(), "SELECT * FROM missing").await?)
        });
        assert_mentions(failed.await, &["missing"]);
        tx.commit().await
    });
    work.await.unwrap().unwrap();
    assert_eq!((next_commit(&mut events).await, get(&numbers, "b").await), (one("a", 1).into(), None));
}

async fn an_uncommitted_write_is_seen_only_inside<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 1).await;
    let mut tx = TxContext::new(db.pool().begin().await.unwrap());
    numbers.put(&mut tx, "a", 2).await.unwrap();
    assert_eq!(**numbers.get_for_update(&mut tx, "a").await.unwrap().unwrap().value(), 2);
    assert_eq!(get(&numbers, "a").await, Some(1));
    numbers.invalidate("a");
    assert_eq!(get(&numbers, "a").await, Some(1));
    tx.commit().await.unwrap();
    assert_eq!(get(&numbers, "a").await, Some(2));
}

async fn a_transaction_that_was_aborted_behind_our_back_is_refused<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    sql(&db, "CREATE TABLE once (id bigint PRIMARY KEY); INSERT INTO once VALUES (1)").await;
    let mut events = numbers.subscribe();
    for aborting in [DB::pick("INSERT OR ROLLBACK INTO once VALUES (1)", "INSERT INTO once VALUES (1)"), "ROLLBACK"] {
        for writes_again in [false, true] {
            let mut tx = db.begin().await.unwrap();
            numbers.put(&mut tx, "lost", 1).await.unwrap();
            let _ignored = DB::run(tx.connection(), aborting).await;
            if writes_again {
                assert!(numbers.put(&mut tx, "lost", 2).await.is_err());
            }
            assert!(!assert_mentions(tx.commit().await, &["aborted or ended"]).is_outcome_unknown());
        }
    }
    put(&db, &numbers, "marker", 1).await;
    assert_eq!((next_commit(&mut events).await, get(&numbers, "lost").await), (one("marker", 1).into(), None));
}

async fn a_deferred_constraint_fails_the_commit<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    sql(&db, "CREATE TABLE node (id bigint PRIMARY KEY, parent bigint REFERENCES node DEFERRABLE INITIALLY DEFERRED)")
        .await;
    let [commits, rollbacks] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let count = |counter: &Arc<AtomicUsize>| {
        let counter = Arc::clone(counter);
        move || _ = counter.fetch_add(1, SeqCst)
    };
    let mut tx = db.begin().await.unwrap();
    tx.on_commit(count(&commits));
    tx.on_rollback(count(&rollbacks));
    numbers.put(&mut tx, "a", 1).await.unwrap();
    DB::run(tx.connection(), "INSERT INTO node VALUES (1, 2)").await.unwrap();
    assert!(!assert_mentions(tx.commit().await, &["constraint"]).is_outcome_unknown());
    assert_eq!((commits.load(SeqCst), rollbacks.load(SeqCst), get(&numbers, "a").await), (0, 1, None));
    put(&db, &numbers, "b", 1).await;
}

async fn a_borrowed_connection_must_be_in_a_transaction<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let mut connection = db.pool().acquire().await.unwrap();
    assert_mentions(numbers.put(&mut TxContext::borrowed(&mut *connection), "a", 1).await, &["aborted or ended"]);

    let mut transaction = db.pool().begin().await.unwrap();
    let mut tx = TxContext::borrowed(&mut *transaction);
    numbers.put(&mut tx, "a", 2).await.unwrap();
    let pending = tx.prepare().await.unwrap();
    transaction.commit().await.unwrap();
    assert!(numbers.version_in(&pending.committed(), "a").is_some());
    assert_eq!(get(&numbers, "a").await, Some(2));
}
