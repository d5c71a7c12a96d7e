//! Stores used from threads that have no tokio runtime.

use std::time::Duration;

use flowstore::{TxContext, ViewEvent};
use futures::StreamExt;
use futures::executor::block_on;

use crate::rig::{Rig, get};
use crate::streams::assert_mentions;

#[test]
fn every_read_works_on_a_plain_thread() {
    block_on(async {
        let rig = Rig::new();
        let first = rig.put(1, 1).await;
        let store = || rig.builder(false).replica_lag(Duration::from_millis(1)).build().unwrap();
        assert_eq!(get(&store(), 1).await, Some(1));
        assert_eq!(store().get_many(&[1]).await.remove(0).unwrap().as_deref(), Some(&1));
        let store = store();
        assert_eq!(store.watch(&1).next().await.unwrap().unwrap().unwrap().version(), first.version());
        let viewed: Vec<_> = store.view(|_, _| true).take(3).map(Result::unwrap).collect().await;
        assert_eq!(viewed, [ViewEvent::Reset, ViewEvent::Delta(first), ViewEvent::Ready]);
        assert_eq!(store.warm().await.unwrap(), 1);
        assert_eq!(store.verify(1).await.unwrap().checked(), 1);
    });
}

#[tokio::test]
async fn waits_on_a_plain_thread_time_out_though_the_stores_runtime_is_blocked() {
    let rig = Rig::new();
    let short = Duration::from_millis(1);
    let store = rig.builder(false).load_timeout(short).follow(rig.owner.subscribe()).build().unwrap();
    let _never = rig.hold_next_load();
    let waits = async {
        assert_mentions(store.get(&1).await, &["timed out"]);
        assert_mentions(store.wait_for(&"r1.5.5".parse().unwrap(), short).await, &["did not arrive"]);
    };
    std::thread::scope(|scope| drop(scope.spawn(|| block_on(waits))));
}

#[test]
fn an_unknown_outcome_is_settled_with_no_runtime() {
    block_on(async {
        let rig = Rig::new();
        let (events, mut connection) = (rig.owner.subscribe(), rig.db.transaction());
        let mut tx = TxContext::borrowed(&mut connection);
        rig.owner.put(&mut tx, &1, 1).await.unwrap();
        drop(tx);
        flowstore::Transaction::commit(connection).await;
        // One gap as the doubt begins, and one as it ends.
        let gaps = async_compat::Compat::new(async {
            tokio::time::timeout(crate::streams::PATIENCE, events.take(2).count()).await
        });
        assert_eq!((gaps.await, get(&rig.owner, 1).await, rig.owner.stats().entries), (Ok(2), Some(1), 1));
    });
}

#[tokio::test]
async fn hits_go_on_under_another_executor_inside_a_task() {
    let rig = Rig::new();
    rig.put(1, 1).await;
    for _ in 0..1000 {
        assert_eq!(block_on(get(&rig.owner, 1)), Some(1));
    }
}
