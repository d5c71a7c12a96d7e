use std::pin::pin;
use std::time::Duration;

use flowstore::{FlowStore, MutableFlowStore, StoreEvent};
use futures::future::join_all;
use futures::{FutureExt, poll};

use crate::rig::{Rig, Then, following, get, run_tasks};
use crate::streams::{assert_mentions, next_commit};

#[tokio::test]
async fn a_removed_key_does_not_return_by_a_slow_load_after_its_tombstone_is_gone() {
    for forgets in [false, true] {
        let rig = Rig::new();
        let (store, deltas) = following(rig.builder(forgets).max_capacity(1));
        rig.put(1, 10).await;
        let release = rig.hold_next_load();
        let mut slow = pin!(get(&store, 1));
        assert!(poll!(&mut slow).is_pending());
        deltas.send(&rig.remove(1).await).await;
        for other in [2, 2, 3, 3, 3] {
            get(&store, other).await;
        }
        assert!(store.stats().evictions > 0);
        drop(release);
        assert_eq!((slow.await, get(&store, 1).await), (None, None));
    }
}

#[tokio::test]
async fn a_delta_wins_over_an_older_load_in_either_order() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    for (key, delta_first) in [(1, true), (2, false)] {
        rig.put(key, 1).await;
        let release = rig.hold_next_load();
        let mut load = pin!(get(&store, key));
        assert!(poll!(&mut load).is_pending());
        let newer = rig.put(key, 2).await;
        drop(release);
        if delta_first {
            deltas.send(&newer).await;
            assert_eq!(load.await, Some(2));
        } else {
            assert_eq!(load.await, Some(1));
            deltas.send(&newer).await;
        }
        assert_eq!(get(&store, key).await, Some(2));
    }
    assert_eq!(rig.load_count(), 2);
}

#[tokio::test]
async fn a_load_from_before_a_clear_is_never_cached() {
    for clear in ["all", "key", "reset"] {
        let rig = Rig::new();
        let (feed, events) = futures::channel::mpsc::unbounded::<StoreEvent<u32, i64>>();
        let store = rig.builder(false).follow(events).build().unwrap();
        rig.put(1, 1).await;
        let release = rig.hold_next_load();
        let mut slow = pin!(get(&store, 1));
        assert!(poll!(&mut slow).is_pending());
        rig.put(1, 2).await;
        match clear {
            "all" => store.invalidate_all(),
            "key" => store.invalidate(&1),
            _ => feed.unbounded_send(StoreEvent::Reset).unwrap(),
        }
        run_tasks().await;
        assert_eq!(get(&store, 1).await, Some(2), "{clear}");
        drop(release);
        slow.await;
        assert_eq!(get(&store, 1).await, Some(2), "{clear}");
    }
}

#[tokio::test]
async fn shared_loads_survive_their_leader() {
    for ending in [Some(Then::Answer), None, Some(Then::Fail), Some(Then::Panic)] {
        let rig = Rig::new();
        let (store, _deltas) = rig.consumer();
        rig.put(1, 7).await;
        let release = rig.hold_next_load();
        let mut leader = store.get(&1).boxed();
        assert!(poll!(&mut leader).is_pending());
        let mut others = pin!(join_all((0..49).map(|_| store.get(&1))));
        assert!(poll!(&mut others).is_pending());
        assert_eq!(rig.load_count(), 1);

        let (fails, aborted) = (matches!(ending, Some(Then::Fail | Then::Panic)), ending.is_none());
        match ending {
            None => drop(leader),
            Some(then) => {
                assert!(release.send(then).is_ok());
                assert_eq!(leader.await.is_err(), fails);
            }
        }
        for result in others.await {
            assert_eq!(result.ok().flatten().as_deref(), (!fails).then_some(&7));
        }
        assert_eq!(rig.load_count(), 1 + usize::from(aborted));
        assert_eq!(get(&store, 1).await, Some(7));
    }
}

#[tokio::test]
async fn absence_is_cached_until_a_put_and_a_late_upsert_does_not_revive_a_hard_delete() {
    let rig = Rig::new();
    let (store, deltas) = following(rig.builder(true));
    assert_eq!((get(&store, 1).await, get(&store, 1).await, rig.load_count()), (None, None, 1));
    let created = rig.put(1, 5).await;
    deltas.send(&created).await;
    assert_eq!(get(&store, 1).await, Some(5));

    rig.remove(1).await;
    store.invalidate(&1);
    assert_eq!(get(&store, 1).await, None);
    deltas.send(&created).await;
    assert_eq!(get(&store, 1).await, None);
}

#[tokio::test]
async fn deltas_never_add_keys_but_own_commits_do() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    deltas.send(&rig.put(1, 1).await).await;
    assert_eq!((store.stats().entries, rig.owner.stats().entries), (0, 1));
    assert_eq!((get(&rig.owner, 1).await, rig.owner.stats().loads), (Some(1), 0));
}

#[tokio::test]
async fn get_many_loads_only_the_misses_in_one_call() {
    let rig = Rig::new();
    let (store, _deltas) = rig.consumer();
    for key in 1..=3 {
        rig.put(key, key.into()).await;
    }
    get(&store, 2).await;
    let found: Vec<_> =
        store.get_many(&[3, 2, 9, 1, 3]).await.into_iter().map(|found| found.unwrap().map(|value| *value)).collect();
    assert_eq!(found, [Some(3), Some(2), None, Some(1), Some(3)]);
    assert_eq!(*rig.loads.batches.lock(), [[3, 9, 1]]);
}

#[tokio::test]
async fn warm_fills_the_hot_set_and_no_more() {
    let rig = Rig::new();
    for key in 0..50 {
        rig.put(key, 0).await;
    }
    for (capacity, expected) in [(100, 50), (20, 20)] {
        let store = rig.builder(false).max_capacity(capacity).build().unwrap();
        assert_eq!((store.warm().await.unwrap(), store.stats().entries), (expected, expected));
    }
}

#[tokio::test]
async fn the_hot_set_keeps_to_its_count_or_weight() {
    let rig = Rig::new();
    let counted = rig.builder(false).max_capacity(10).build().unwrap();
    let (weighed, deltas) =
        following(rig.builder(false).max_weight(100, |_, value| value.map_or(0, |value| *value as u32)));
    for key in 0..500 {
        rig.put(key, 25).await;
        assert_eq!((get(&counted, key).await, get(&weighed, key).await), (Some(25), Some(25)));
    }
    assert_eq!((counted.stats().entries, weighed.stats().entries), (10, 4));
    for key in 0..500 {
        deltas.send(&rig.put(key, 101).await).await;
    }
    assert_eq!(weighed.stats().entries, 0, "a delta must weigh its entry again");
}

#[tokio::test(start_paused = true)]
async fn entries_expire_and_loads_time_out() {
    let rig = Rig::new();
    let store =
        rig.builder(false).max_age(Duration::from_secs(60)).load_timeout(Duration::from_secs(3)).build().unwrap();
    rig.put(1, 1).await;
    get(&store, 1).await;
    rig.put(1, 2).await;
    tokio::time::advance(Duration::from_secs(59)).await;
    assert_eq!(get(&store, 1).await, Some(1));
    tokio::time::advance(Duration::from_secs(2)).await;
    let _never = rig.hold_next_load();
    assert!(assert_mentions(store.get(&1).await, &["timed out", "3s"]).is_retryable());
    assert_eq!(get(&store, 1).await, Some(2));
}

#[test]
fn settings_out_of_range_are_errors_that_name_them() {
    let rig = Rig::new();
    let builder = || rig.builder(false).name("scores");
    let refused = [
        ("max_capacity", builder().max_capacity(0)),
        ("max_weight", builder().max_weight(0, |_, _| 1)),
        ("max_age", builder().max_age(Duration::ZERO)),
        ("max_age", builder().max_age(Duration::MAX)),
        ("load_timeout", builder().load_timeout(Duration::ZERO)),
        ("max_staleness", builder().max_staleness(Duration::ZERO)),
        ("replica_lag", builder().replica_lag(Duration::MAX)),
        ("buffered_commits", builder().buffered_commits(0)),
        ("buffered_deltas", builder().buffered_deltas(0)),
        ("verify_every", builder().verify_every(Duration::ZERO, 1)),
    ];
    for (setting, builder) in refused {
        assert_mentions(builder.build(), &[setting, "scores"]);
    }
    assert_mentions(builder().follow(rig.owner.subscribe()).build(), &["runtime"]);
    assert!(builder().max_capacity(u64::MAX).buffered_commits(usize::MAX).build().is_ok());
}

#[tokio::test]
async fn a_hit_allocates_nothing_and_takes_a_borrowed_key() {
    let db = flowstore::memory::MemoryDatabase::new();
    let owner = MutableFlowStore::builder(db.table::<String, u8>()).build().unwrap();
    db.auto_commit().put(&owner, "alice", 1).await.unwrap();
    let store = FlowStore::builder(owner.loader()).follow(owner.subscribe()).build().unwrap();
    for _ in 0..2 {
        store.get("alice").await.unwrap();
    }
    let allocations = allocation_counter::measure(|| {
        for _ in 0..100_000 {
            let hit = tokio::task::unconstrained(store.get("alice")).now_or_never().unwrap();
            assert_eq!(hit.unwrap().as_deref(), Some(&1));
        }
    });
    assert_eq!(allocations.count_total, 0);
}

#[tokio::test(start_paused = true)]
async fn verify_repairs_what_is_stale_and_spares_what_is_in_flight() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    for key in 1..=3 {
        rig.put(key, 1).await;
    }
    store.get_many(&[1, 2, 3, 4]).await;
    let (_lost, _also_lost, late) = (rig.put(1, 2).await, rig.put(4, 2).await, rig.put(2, 2).await);
    let mut verifying = pin!(store.verify(100));
    assert!(poll!(&mut verifying).is_pending());
    deltas.send(&late).await;
    let report = verifying.await.unwrap();
    let mut stale = report.stale().to_vec();
    stale.sort_unstable();
    assert_eq!((report.checked(), stale, store.stats().repairs), (4, vec![1, 4], 2));
    assert_eq!((get(&store, 1).await, get(&store, 4).await), (Some(2), Some(2)));
}

#[tokio::test(start_paused = true)]
async fn a_load_that_nobody_polls_does_not_block_its_key() {
    let rig = Rig::new();
    let (store, _deltas) = rig.consumer();
    let (mut watch, release) = (store.watch(&1), rig.hold_next_load());
    assert!(poll!(futures::StreamExt::next(&mut watch)).is_pending());
    run_tasks().await;
    drop(release);
    assert_eq!((get(&store, 1).await, rig.load_count()), (None, 1));

    let (mut neglected, _release) = (pin!(get(&store, 2)), rig.hold_next_load());
    assert!(poll!(&mut neglected).is_pending());
    assert_mentions(store.get(&2).await, &["timed out"]);
    assert_eq!(get(&store, 2).await, None);
}

#[tokio::test]
async fn a_weigher_that_panics_costs_only_its_entry() {
    let rig = Rig::new();
    let store = MutableFlowStore::builder(rig.table.clone()).max_weight(100, |_, value| *value.unwrap() as u32);
    let (store, mut tx) = (store.build().unwrap(), rig.db.begin());
    let mut events = store.subscribe();
    rig.db.auto_commit().put(&store, &2, 1).await.unwrap();
    store.remove(&mut tx, &2).await.unwrap();
    store.put(&mut tx, &3, 3).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!((store.stats().entries, get(&store, 2).await, get(&store, 3).await), (1, None, Some(3)));
    assert_eq!((next_commit(&mut events).await.len(), next_commit(&mut events).await.len()), (1, 2));
}

#[tokio::test]
async fn warm_fills_a_hot_set_that_was_full_and_then_cleared() {
    let rig = Rig::new();
    for key in 0..6000 {
        rig.put(key, 0).await;
    }
    let store = rig.builder(false).max_capacity(3000).build().unwrap();
    store.get_many(&(3000..6000).collect::<Vec<_>>()).await;
    store.invalidate_all();
    assert_eq!((store.warm().await.unwrap(), store.stats().entries), (3000, 3000));
}

#[tokio::test]
async fn get_cached_tells_absent_from_not_cached_and_never_loads() {
    let rig = Rig::new();
    let (store, deltas) = rig.consumer();
    let cached = |key: u32| store.get_cached(&key).map(|value| value.as_deref().copied());
    rig.put(1, 10).await;
    assert_eq!((cached(1), cached(2), rig.load_count()), (None, None, 0));

    get(&store, 1).await;
    get(&store, 2).await;
    assert_eq!((cached(1), cached(2)), (Some(Some(10)), Some(None)));
    deltas.send(&rig.remove(1).await).await;
    assert_eq!(cached(1), Some(None));
    store.invalidate(&1);
    assert_eq!((cached(1), rig.load_count()), (None, 2));
}
