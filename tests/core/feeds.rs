use std::time::Duration;

use flowstore::{Error, FlowStore, Health, MutableFlowStore, StoreEvent, WhenStale};
use futures::StreamExt;

use crate::rig::{Rig, following, get, run_tasks};
use crate::streams::{assert_mentions, next};

#[tokio::test]
async fn lag_clears_a_follower() {
    let rig = Rig::new();
    let owner = MutableFlowStore::builder(rig.table.clone()).buffered_commits(2).build().unwrap();
    let by_commit = FlowStore::builder(owner.loader()).follow(owner.subscribe()).build().unwrap();
    let by_delta = FlowStore::builder(owner.loader()).follow(owner.subscribe().deltas()).build().unwrap();
    rig.put(1, 1).await;
    assert_eq!((get(&by_commit, 1).await, get(&by_delta, 1).await), (Some(1), Some(1)));
    for key in 1..=4 {
        rig.db.auto_commit().put(&owner, &key, 2).await.unwrap();
    }
    run_tasks().await;
    for store in [by_commit, by_delta] {
        assert_eq!((get(&store, 1).await, store.stats().resets, store.status().health()), (Some(2), 1, Health::Live));
    }
}

#[tokio::test]
async fn reads_bypass_the_cache_while_the_feed_has_failed_or_ended() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    let mut events = store.subscribe();
    deltas.0.unbounded_send(Err(Error::other("broker down"))).unwrap();
    run_tasks().await;
    assert_eq!(store.status().health(), Health::Stale);
    assert!(store.status().last_error().unwrap().to_string().contains("broker down"));
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    for value in [1, 2] {
        rig.put(1, value).await;
        assert_eq!(get(&store, 1).await, Some(value));
    }

    rig.put(1, 3).await;
    deltas.send(&rig.put(2, 0).await).await;
    assert_eq!((store.status().health(), get(&store, 1).await), (Health::Live, Some(3)));

    drop(deltas);
    run_tasks().await;
    rig.put(1, 4).await;
    assert_eq!((store.status().health(), get(&store, 1).await), (Health::Ended, Some(4)));
    assert_eq!(events.count().await, 2);
}

#[tokio::test(start_paused = true)]
async fn silence_past_the_bound_applies_the_policy() {
    for policy in [WhenStale::ReadThrough, WhenStale::Fail, WhenStale::Serve] {
        let rig = Rig::new();
        let (store, deltas) = following(rig.builder(false).max_staleness(Duration::from_secs(2)).when_stale(policy));
        rig.put(1, 1).await;
        get(&store, 1).await;
        let late = rig.put(1, 2).await;
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!((get(&store, 1).await, store.status().lag()), (Some(1), Some(Duration::from_secs(1))));
        tokio::time::advance(Duration::from_secs(2)).await;
        assert_eq!(store.status().health(), Health::Stale);
        match policy {
            WhenStale::Fail => assert!(assert_mentions(store.get(&1).await, &["stale"]).is_retryable()),
            WhenStale::Serve => assert_eq!(get(&store, 1).await, Some(1)),
            _ => assert_eq!(get(&store, 1).await, Some(2)),
        }
        deltas.send(&late).await;
        assert_eq!((store.status().health(), get(&store, 1).await), (Health::Live, Some(2)));
    }
}

#[tokio::test]
async fn a_receipt_cannot_be_waited_for_on_plain_deltas() {
    let rig = Rig::new();
    let (store, _deltas) = rig.consumer();
    assert_mentions(store.wait_for(&"r1.5.5".parse().unwrap(), Duration::MAX).await, &["plain deltas"]);
    let receipt = rig.db.auto_commit().put(&rig.owner, &1, 1).await.unwrap();
    assert_mentions(store.wait_for(&receipt, Duration::MAX).await, &["change log"]);
    rig.owner.wait_for(&receipt, Duration::ZERO).await.unwrap();
}

#[tokio::test]
async fn dropping_the_last_handle_ends_streams_and_tasks() {
    let rig = Rig::new();
    let (store, deltas) = following(rig.builder(false).verify_every(Duration::from_secs(1), 1));
    let (events, mut watch, mut view) = (store.subscribe(), store.watch(&1), store.view(|_, _| true));
    next(&mut watch).await.unwrap();
    next(&mut view).await.unwrap();
    drop(store);
    assert_eq!((events.count().await, watch.count().await, view.count().await), (0, 0, 1));
    run_tasks().await;
    assert!(deltas.0.is_closed());
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test]
async fn a_reset_stays_a_reset_through_plain_deltas() {
    let rig = Rig::new();
    let (feed, events) = futures::channel::mpsc::unbounded::<StoreEvent<u32, i64>>();
    let first = rig.builder(false).follow(events).build().unwrap();
    let second = rig.builder(false).follow(first.subscribe().deltas()).build().unwrap();
    let mut events = second.subscribe();
    feed.unbounded_send(StoreEvent::Reset).unwrap();
    assert!(matches!(next(&mut events).await, StoreEvent::Reset));
}

#[tokio::test]
async fn streams_that_nobody_polls_keep_neither_the_loader_nor_a_task() {
    let rig = Rig::new();
    for key in 0..200 {
        rig.put(key, 0).await;
    }
    let (store, _deltas) = rig.consumer();
    let _never_polled = (store.watch(&1), store.view(|_, _| true));
    let (mut loading, _held) = (store.watch(&1), rig.hold_next_load());
    assert!(futures::poll!(loading.next()).is_pending());
    run_tasks().await;
    let mut scanning = store.view(|_, _| true);
    for _ in 0..2 {
        next(&mut scanning).await.unwrap();
    }

    drop(store);
    run_tasks().await;
    assert_eq!(std::sync::Arc::strong_count(&rig.loads), 1, "the loader lives on");
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
    assert_eq!(loading.count().await, 0);
    assert_mentions(scanning.collect::<Vec<_>>().await.pop().unwrap(), &["dropped"]);
}
