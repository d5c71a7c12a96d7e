use std::collections::BTreeMap;
use std::time::Duration;

use flowstore::{MutableFlowStore, StoreEvent, Versioned, ViewEvent};
use futures::{FutureExt, StreamExt, poll};

use crate::rig::{Rig, Then, get};
use crate::streams::{Mirror, next, next_commit};

#[tokio::test]
async fn a_paused_subscriber_delays_nobody_and_is_told() {
    let rig = Rig::new();
    let (mut events, mut view) = (rig.owner.subscribe(), rig.owner.view(|_, value| value % 2 == 0));
    let mut mirror = Mirror::new();
    mirror.until(&mut view, |_| true).await;
    for number in 0..10_000 {
        let put = tokio::task::unconstrained(rig.put(number % 101, number.into()));
        assert!(put.now_or_never().is_some(), "the writer waited");
    }
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    assert_eq!(next_commit(&mut events).await, [((10_000 - 256) % 101, Some(10_000 - 256))]);
    assert_eq!(rig.owner.stats().subscriber_lags, 1);
    let expected: BTreeMap<u32, i64> = (9899..10_000).filter(|n| n % 2 == 0).map(|n| (n % 101, n.into())).collect();
    mirror.until(&mut view, |mirror| mirror.entries == expected).await;
    assert_eq!(mirror.resets, 1);
}

#[tokio::test]
async fn the_buffer_caps_deltas_but_one_commit_always_fits() {
    let rig = Rig::new();
    let store = MutableFlowStore::builder(rig.table.clone()).buffered_deltas(10).build().unwrap();
    let (mut events, mut view, mut mirror) = (store.subscribe(), store.view(|_, _| true), Mirror::new());
    mirror.until(&mut view, |_| true).await;
    for value in [1, 2] {
        let mut tx = rig.db.begin();
        store.put_all(&mut tx, (0..50).map(|key| (key, value))).await.unwrap();
        tx.commit().await.unwrap();
    }
    assert!(matches!(next(&mut events).await, StoreEvent::Lagged));
    assert_eq!(next_commit(&mut events).await.len(), 50);
    mirror.until(&mut view, |mirror| mirror.resets == 2 && mirror.entries.values().eq(&[2; 50])).await;
}

#[tokio::test]
async fn an_entry_that_left_a_view_does_not_return_by_an_old_upsert() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    let matching = rig.put(1, 10).await;
    let (mut view, mut mirror) = (store.view(|_, value| *value >= 10), Mirror::new());
    mirror.until(&mut view, |mirror| mirror.entries.len() == 1).await;
    let leaving = rig.put(1, 0).await;
    let marker = rig.put(2, 10).await;
    for delta in [&leaving, &matching, &leaving, &marker] {
        deltas.send(delta).await;
    }
    assert_eq!(
        next(&mut view).await.unwrap(),
        ViewEvent::Delta(crate::rig::Delta::Removed { key: 1, version: leaving.version() })
    );
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Delta(marker));
}

#[tokio::test]
async fn a_view_admits_no_key_on_a_delta_older_than_its_own_query() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    let old = rig.put(1, 10).await;
    get(&store, 1).await;
    rig.put(1, 0).await;
    let nothing_matches = || futures::stream::empty::<flowstore::Result<(u32, Versioned<i64>)>>();
    let mut view = store.view_from(nothing_matches, |_, value| *value >= 10);
    Mirror::new().until(&mut view, |_| true).await;
    let marker = rig.put(2, 10).await;
    deltas.send(&old).await;
    deltas.send(&marker).await;
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Delta(marker));
}

#[tokio::test]
async fn a_view_gets_ready_though_its_snapshot_outlasts_the_buffer() {
    let rig = Rig::new();
    let store = rig.builder(false).follow(rig.owner.subscribe()).buffered_commits(4).build().unwrap();
    rig.put(0, 0).await;
    let (mut view, mut mirror) = (store.view(|_, _| true), Mirror::new());
    mirror.apply(next(&mut view).await.unwrap());
    let release = rig.hold_next_load();
    assert!(poll!(view.next()).is_pending());
    for number in 1..=1000 {
        rig.put(number % 10, number.into()).await;
        tokio::task::yield_now().await;
    }
    drop(release);
    mirror
        .until(&mut view, |mirror| mirror.entries.len() == 10 && mirror.entries.values().all(|value| *value > 990))
        .await;
    assert_eq!(mirror.resets, 1);
}

#[tokio::test(start_paused = true)]
async fn watches_give_the_latest_and_like_views_recover_from_errors() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    rig.put(1, 1).await;
    let mut watch = store.watch(&1).map(|item| item.map(|entry| entry.map(|entry| **entry.value())));
    assert!(rig.hold_next_load().send(Then::Fail).is_ok());
    assert!(next(&mut watch).await.is_err());
    assert_eq!(next(&mut watch).await.unwrap(), Some(1));

    let skipped = rig.put(1, 2).await;
    for delta in [&skipped, &rig.put(1, 3).await] {
        deltas.send(delta).await;
    }
    assert_eq!(next(&mut watch).await.unwrap(), Some(3));
    for delta in [&skipped, &rig.put(2, 9).await] {
        deltas.send(delta).await;
    }
    assert!(poll!(watch.next()).is_pending());
    deltas.send(&rig.remove(1).await).await;
    assert_eq!(next(&mut watch).await.unwrap(), None);

    assert!(rig.hold_next_load().send(Then::Fail).is_ok());
    let (mut view, mut mirror) = (store.view(|_, _| true), Mirror::new());
    mirror.until_error(&mut view, "the database is away").await;
    mirror.until(&mut view, |_| true).await;
    assert_eq!((mirror.resets, mirror.entries), (2, [(2, 9)].into()));
}

#[tokio::test(start_paused = true)]
async fn a_scan_does_not_time_out_while_its_reader_pauses() {
    let (rig, step) = (Rig::new(), Duration::from_millis(1));
    let version = rig.put(0, 0).await.version();
    let row = move |key| async move {
        // Two exchanges, so that it cannot end by itself while nothing polls it.
        tokio::time::sleep(step).await;
        tokio::time::sleep(step).await;
        Ok((key, Versioned::new(0, version)))
    };
    let mut view = rig.owner.view_from(move || futures::stream::iter(0..1000).then(row), |_, _| true);
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
    for _ in 0..1000 {
        assert!(matches!(next(&mut view).await.unwrap(), ViewEvent::Delta(_)));
        tokio::time::sleep(Duration::from_secs(3600)).await;
    }
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Ready);
}

#[tokio::test]
async fn a_snapshot_that_panics_is_an_error_and_never_ready() {
    let rig = Rig::new();
    let broken = || futures::stream::poll_fn(|_| panic!("a query's bug"));
    let mut view = rig.owner.view_from(broken, |_, _| true);
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
    assert!(next(&mut view).await.is_err());
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
}

#[tokio::test]
async fn a_read_is_no_older_than_a_snapshot_that_began_before_a_gap() {
    let rig = Rig::new();
    let (store, _deltas) = rig.consumer();
    rig.put(1, 1).await;
    let (rows, query) = futures::channel::mpsc::unbounded();
    let mut query = Some(query);
    let mut view = store.view_from(move || futures::stream::iter(query.take()).flatten(), |_, _| true);
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Reset);
    assert!(poll!(view.next()).is_pending());

    store.invalidate_all();
    assert_eq!(get(&store, 1).await, Some(1));
    let newer = rig.put(1, 2).await;
    rows.unbounded_send(Ok((1, Versioned::new(2, newer.version())))).unwrap();
    assert_eq!(next(&mut view).await.unwrap(), ViewEvent::Delta(newer));
    assert_eq!(get(&store, 1).await, Some(2));
}
