use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flowstore::memory::{MemoryConnection, MemoryTable};
use flowstore::{
    CacheLoader, CacheWriter, Error, Loaded, MutableFlowStore, Outcome, Result, StoreEvent, Transaction, TxContext,
    Version, Written, testkit,
};
use futures::{FutureExt, StreamExt, poll};
use parking_lot::Mutex;

use crate::rig::{Rig, get, run_tasks};
use crate::streams::{assert_mentions, next, next_commit};

#[tokio::test]
async fn the_memory_back_end_conforms() {
    let db = flowstore::memory::MemoryDatabase::new();
    testkit::check_conformance(&MutableFlowStore::builder(db.table()).build().unwrap(), async || Ok(db.begin()))
        .await
        .unwrap();
}

#[tokio::test]
#[should_panic(expected = "versions must rise")]
async fn the_conformance_suite_catches_versions_that_restart() {
    type Table = flowstore::memory::MemoryTable<String, testkit::Record>;
    struct Restarting(Table);
    impl CacheLoader<String, testkit::Record> for Restarting {
        async fn load(&self, key: &String) -> Result<Loaded<testkit::Record>> {
            self.0.load(key).await
        }
        fn load_all_keys(&self) -> impl futures::Stream<Item = Result<String>> + Send {
            self.0.load_all_keys()
        }
    }
    impl CacheWriter<String, testkit::Record> for Restarting {
        type Connection = MemoryConnection;
        async fn write(
            &self,
            connection: &mut MemoryConnection,
            key: &String,
            value: &testkit::Record,
        ) -> Result<Written<testkit::Record>> {
            self.0.write(connection, key, value).await
        }
        async fn delete(&self, connection: &mut MemoryConnection, key: &String) -> Result<Option<Version>> {
            self.0.delete(connection, key).await.map(|_| Some(Version::new(0)))
        }
        async fn load_for_update(
            &self,
            connection: &mut MemoryConnection,
            key: &String,
        ) -> Result<Loaded<testkit::Record>> {
            self.0.load_for_update(connection, key).await
        }
    }
    let db = flowstore::memory::MemoryDatabase::new();
    let store = MutableFlowStore::builder(Restarting(db.table())).build().unwrap();
    testkit::check_conformance(&store, async || Ok(db.begin())).await.unwrap();
}

#[tokio::test]
async fn hooks_follow_their_savepoint_and_their_transaction() {
    for commits in [true, false] {
        let (rig, calls) = (Rig::new(), Arc::new(Mutex::new(Vec::new())));
        let hook = |name: &'static str| {
            let calls = Arc::clone(&calls);
            move || calls.lock().push(name)
        };
        let mut tx = rig.db.begin();
        tx.on_commit(|| panic!("a hook's bug"));
        tx.on_commit(hook("committed"));
        tx.on_rollback(hook("rolled back"));
        let inner = tx.savepoint(async |tx| {
            tx.on_commit(hook("inner committed"));
            tx.on_rollback(hook("inner rolled back"));
            Err::<(), _>(Error::other("no"))
        });
        assert!(inner.await.is_err());
        if commits {
            tx.commit().await.unwrap();
        } else {
            drop(tx);
        }
        assert_eq!(*calls.lock(), [if commits { "committed" } else { "rolled back" }, "inner rolled back"]);
    }
}

#[tokio::test]
async fn a_cancelled_write_or_savepoint_dooms_the_commit() {
    let rig = Rig::new();
    let mut blocker = rig.db.begin();
    rig.owner.put(&mut blocker, &9, 9).await.unwrap();
    let mut tx = rig.db.begin();
    assert!(rig.owner.put(&mut tx, &1, 1).now_or_never().is_none());
    drop(blocker);
    assert_mentions(tx.commit().await, &["cancelled"]);

    let mut tx = rig.db.begin();
    let unfinished = tx.savepoint(async |tx| {
        rig.owner.put(tx, &1, 1).await?;
        std::future::pending::<flowstore::Result<()>>().await
    });
    assert!(unfinished.now_or_never().is_none());
    assert_mentions(tx.commit().await, &["cancelled"]);
    assert_eq!(get(&rig.owner, 1).await, None);
}

/// A write that the caller commits, and then reports or not.
async fn prepare(rig: &Rig, key: u32, value: i64) -> (MemoryConnection, flowstore::PendingCommit<MemoryConnection>) {
    let mut connection = rig.db.transaction();
    let mut tx = TxContext::borrowed(&mut connection);
    rig.owner.put(&mut tx, &key, value).await.unwrap();
    let pending = tx.prepare().await.unwrap();
    (connection, pending)
}

#[tokio::test]
async fn commits_to_one_key_are_published_in_the_order_of_the_database() {
    let rig = Rig::new();
    let mut events = rig.owner.subscribe();
    let (connection, first) = prepare(&rig, 1, 1).await;
    assert!(matches!(connection.commit().await, Outcome::Committed));
    rig.put(1, 2).await;
    rig.put(2, 2).await;
    assert_eq!(next_commit(&mut events).await, [(2, Some(2))], "other keys must not wait");
    assert!(poll!(events.next()).is_pending());
    first.committed();
    assert_eq!(get(&rig.owner, 1).await, Some(2));
    assert_eq!([next_commit(&mut events).await, next_commit(&mut events).await], [[(1, Some(1))], [(1, Some(2))]]);
}

#[tokio::test]
async fn an_unreported_commit_signals_a_gap_and_is_not_cached_until_settled() {
    let rig = Rig::new();
    rig.put(1, 1).await;
    let mut events = rig.owner.subscribe();
    let (connection, pending) = prepare(&rig, 1, 2).await;
    drop(pending);
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    assert_eq!(get(&rig.owner, 1).await, Some(1));
    run_tasks().await;
    connection.commit().await;
    assert_eq!(get(&rig.owner, 1).await, Some(2));
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    get(&rig.owner, 1).await;
    assert_eq!(rig.owner.stats().entries, 1);
}

#[tokio::test]
async fn a_transaction_of_another_database_is_refused() {
    let (rig, other) = (Rig::new(), Rig::new());
    assert_mentions(other.db.auto_commit().put(&rig.owner, &1, 1).await, &["different databases"]);
}

#[tokio::test]
async fn a_borrowed_context_that_is_dropped_anywhere_may_still_commit() {
    let rig = Rig::new();
    rig.put(1, 1).await;
    let (mut events, mut connection) = (rig.owner.subscribe(), rig.db.transaction());
    let mut tx = TxContext::borrowed(&mut connection);
    rig.owner.put(&mut tx, &1, 2).await.unwrap();
    std::thread::scope(|scope| drop(scope.spawn(|| drop(tx))));
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    connection.commit().await;
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged), "the doubt must end");
    assert_eq!(get(&rig.owner, 1).await, Some(2));
}

#[tokio::test]
async fn a_commit_too_many_to_hold_back_is_a_gap_after_the_one_that_it_overtook() {
    let mut rig = Rig::new();
    rig.owner = MutableFlowStore::builder(rig.table.clone()).buffered_commits(3).build().unwrap();
    let mut unreported = Vec::new();
    for key in [1, 2] {
        let (connection, pending) = prepare(&rig, key, 0).await;
        connection.commit().await;
        unreported.push(pending);
    }
    for value in 1..=3 {
        rig.put(2, value).await;
    }
    rig.remove(1).await;
    unreported.pop().unwrap().committed();
    let mut events = rig.owner.subscribe();
    unreported.pop().unwrap().committed();
    assert_eq!(next_commit(&mut events).await, [(1, Some(0))]);
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
}

/// A writer whose first wait for a commit's outcome never ends, as on a silent connection.
struct SilentOnce(MemoryTable<u32, i64>, Arc<AtomicBool>);

impl CacheLoader<u32, i64> for SilentOnce {
    async fn load(&self, key: &u32) -> Result<Loaded<i64>> {
        self.0.load(key).await
    }
}

impl CacheWriter<u32, i64> for SilentOnce {
    type Connection = MemoryConnection;

    async fn write(&self, connection: &mut MemoryConnection, key: &u32, value: &i64) -> Result<Written<i64>> {
        self.0.write(connection, key, value).await
    }

    async fn delete(&self, connection: &mut MemoryConnection, key: &u32) -> Result<Option<Version>> {
        self.0.delete(connection, key).await
    }

    async fn wait_until_settled(&self, _: &[u32]) -> Result<()> {
        if self.1.swap(true, Ordering::SeqCst) { Ok(()) } else { std::future::pending().await }
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_for_an_outcome_that_hangs_is_tried_again_and_stops_with_the_store() {
    for drops_store in [true, false] {
        let (mut rig, has_waited) = (Rig::new(), Arc::new(AtomicBool::new(false)));
        rig.owner = MutableFlowStore::builder(SilentOnce(rig.table.clone(), Arc::clone(&has_waited))).build().unwrap();
        let events = rig.owner.subscribe();
        drop(prepare(&rig, 1, 1).await);
        run_tasks().await;
        assert!(has_waited.load(Ordering::SeqCst));
        if drops_store {
            drop(rig);
            run_tasks().await;
            assert_eq!(Arc::strong_count(&has_waited), 1, "the writer lives on");
        } else {
            let gaps = tokio::time::timeout(Duration::from_secs(300), events.take(2).count()).await;
            assert_eq!((gaps, get(&rig.owner, 1).await, rig.owner.stats().entries), (Ok(2), None, 1));
        }
    }
}
