//! `max_staleness` holds however a read gets its value.

use std::pin::pin;
use std::time::Duration;

use flowstore::{Error, FlowStore, Health, WhenStale};
use futures::{StreamExt, poll};
use serde_json::json;
use tokio::time::advance;

use crate::rig::{Deltas, Rig, Then, following, get, run_tasks};
use crate::streams::{Mirror, next};

const BOUND: Duration = Duration::from_secs(1);

#[tokio::test(start_paused = true)]
async fn a_read_does_not_join_a_load_older_than_the_bound() {
    for in_batch in [false, true] {
        let rig = Rig::new();
        let (store, _silent) = following(rig.builder(false).max_staleness(BOUND));
        rig.put(1, 1).await;
        let release = rig.hold_next_load();
        let mut slow = pin!(get(&store, 1));
        assert!(poll!(&mut slow).is_pending());
        rig.put(1, 2).await;
        advance(3 * BOUND).await;

        let mut later = pin!(futures::future::maybe_done(async {
            if in_batch { store.get_many(&[1]).await.remove(0) } else { store.get(&1).await }
        }));
        let _ = poll!(&mut later);
        drop(release);
        slow.await;
        later.as_mut().await;
        assert_eq!(later.take_output().unwrap().unwrap().as_deref(), Some(&2));
    }
}

#[tokio::test(start_paused = true)]
async fn loads_slower_than_the_bound_still_answer_and_never_revive_a_key() {
    let rig = Rig::new();
    let (store, _silent) = following(rig.builder(true).max_staleness(BOUND));
    let release_first = rig.hold_next_load();
    let mut first = pin!(get(&store, 1));
    assert!(poll!(&mut first).is_pending());
    advance(3 * BOUND).await;
    rig.put(1, 1).await;
    let release_second = rig.hold_next_load();
    let mut second = pin!(get(&store, 1));
    assert!(poll!(&mut second).is_pending());
    assert_eq!(rig.load_count(), 2);

    rig.remove(1).await;
    drop(release_first);
    assert_eq!(poll!(first), std::task::Poll::Ready(None), "the first load waited for the second");
    drop(release_second);
    assert_eq!(second.await, None, "the store cannot tell which of the two loads read last");
}

/// Lets one bound pass, with deltas of another key to keep the store live.
async fn stay_busy(rig: &Rig, deltas: &Deltas) {
    for _ in 0..4 {
        advance(BOUND / 4 + Duration::from_millis(1)).await;
        deltas.send(&rig.put(99, 0).await).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_delta_that_a_plain_stream_drops_is_made_good_within_the_bound() {
    for policy in [WhenStale::ReadThrough, WhenStale::Fail, WhenStale::Serve] {
        let rig = Rig::new();
        let (store, deltas) = following(rig.builder(false).max_staleness(BOUND).when_stale(policy));
        rig.put(1, 1).await;
        assert_eq!((get(&store, 1).await, get(&store, 2).await), (Some(1), None));
        let (late, _dropped) = (rig.put(1, 2).await, [rig.put(1, 3).await, rig.put(2, 3).await]);
        assert_eq!((get(&store, 1).await, rig.load_count()), (Some(1), 2), "a young entry is a hit");
        stay_busy(&rig, &deltas).await;
        deltas.send(&late).await;
        assert_eq!(store.status().health(), Health::Live);
        for _ in 0..2 {
            assert_eq!((get(&store, 1).await, get(&store, 2).await, rig.load_count()), (Some(3), Some(3), 4));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_entry_is_as_old_as_the_start_of_its_load() {
    let rig = Rig::new();
    let (store, deltas) = following(rig.builder(false).max_staleness(BOUND));
    rig.put(1, 1).await;
    let release = rig.hold_next_load();
    let mut slow = pin!(get(&store, 1));
    assert!(poll!(&mut slow).is_pending());
    let _dropped = rig.put(1, 2).await;
    stay_busy(&rig, &deltas).await;
    drop(release);
    assert_eq!((slow.await, get(&store, 1).await), (Some(1), Some(2)));
}

#[tokio::test(start_paused = true)]
async fn watches_and_views_find_what_a_plain_stream_dropped() {
    for forgets in [false, true] {
        let rig = Rig::new();
        let (store, _lossy) = following(rig.builder(forgets).max_staleness(BOUND));
        for key in 1..=3 {
            rig.put(key, 1).await;
        }
        let mut watch = store.watch(&1).map(|entry| **entry.unwrap().unwrap().value());
        let (mut view, mut mirror) = (store.view(|_, value| *value > 0), Mirror::new());
        assert_eq!(next(&mut watch).await, 1);
        mirror.until(&mut view, |_| true).await;

        let _dropped = [rig.put(1, 2).await, rig.put(2, 0).await, rig.remove(3).await, rig.put(4, 4).await];
        let started = tokio::time::Instant::now();
        mirror.until(&mut view, |mirror| mirror.entries == [(1, 2), (4, 4)].into()).await;
        assert_eq!((next(&mut watch).await, mirror.resets), (2, 1));
        assert!(started.elapsed() <= 3 * BOUND);
    }
}

/// Followers of `first`: by commits, by deltas, through an adapter, and at one remove. The last is that remove.
fn chain_from(first: &FlowStore<u32, i64>) -> [FlowStore<u32, i64>; 5] {
    let builder = || FlowStore::builder(first.loader());
    let between = builder().follow(first.subscribe()).build().unwrap();
    [
        builder().follow(first.subscribe()).build().unwrap(),
        builder().follow(first.subscribe().deltas()).build().unwrap(),
        builder().follow(first.subscribe().map(Ok::<_, Error>).boxed()).build().unwrap(),
        builder().follow(between.subscribe()).build().unwrap(),
        between,
    ]
}

async fn assert_all(stores: &[FlowStore<u32, i64>], health: Health, value: i64) {
    run_tasks().await;
    for (place, store) in stores.iter().enumerate() {
        assert_eq!((store.status().health(), get(store, 1).await), (health, Some(value)), "store {place}");
    }
}

#[tokio::test]
async fn a_failed_feed_makes_every_store_down_the_chain_stale() {
    let rig = Rig::new();
    let (first, deltas) = rig.consumer();
    let chain = chain_from(&first);
    deltas.0.unbounded_send(Err(Error::other("broker down"))).unwrap();
    for value in [1, 2] {
        rig.put(1, value).await;
        assert_all(&chain, Health::Stale, value).await;
    }
    assert!(chain[3].status().last_error().unwrap().to_string().contains("broker down"));

    deltas.send(&rig.put(1, 3).await).await;
    assert_all(&chain, Health::Live, 3).await;
    let loads = rig.load_count();
    assert_all(&chain, Health::Live, 3).await;
    assert_eq!(rig.load_count(), loads, "the caches must serve again");
}

#[tokio::test(start_paused = true)]
async fn silence_and_dropped_deltas_are_bounded_down_the_chain() {
    let rig = Rig::new();
    let (first, deltas) = following(rig.builder(false).max_staleness(BOUND));
    let chain = chain_from(&first);
    rig.put(1, 1).await;
    assert_all(&chain, Health::Live, 1).await;
    rig.put(1, 2).await;
    stay_busy(&rig, &deltas).await;
    assert_all(&chain, Health::Live, 2).await;
    rig.put(1, 3).await;
    advance(2 * BOUND).await;
    assert_all(&chain, Health::Stale, 3).await;
}

#[tokio::test]
async fn a_store_that_is_no_longer_followed_does_not_make_its_follower_stale() {
    let rig = Rig::new();
    let (first, deltas) = rig.consumer();
    let feed = first.subscribe().chain(rig.owner.subscribe());
    let second = rig.builder(false).follow(feed).build().unwrap();
    deltas.0.unbounded_send(Err(Error::other("broker down"))).unwrap();
    run_tasks().await;
    assert_eq!(second.status().health(), Health::Stale);
    drop(first);
    run_tasks().await;
    assert_eq!(second.status().health(), Health::Live);
}

#[tokio::test(start_paused = true)]
async fn get_cached_gives_a_stale_entry_only_if_stale_entries_are_served() {
    for (policy, expected) in [(WhenStale::ReadThrough, None), (WhenStale::Fail, None), (WhenStale::Serve, Some(None))]
    {
        let rig = Rig::new();
        let (store, feed) = following(rig.builder(false).when_stale(policy));
        get(&store, 1).await;
        assert_eq!(store.get_cached(&1), Some(None));
        drop(feed);
        run_tasks().await;
        assert_eq!((store.status().health(), store.get_cached(&1)), (Health::Ended, expected));
    }
}

#[tokio::test(start_paused = true)]
async fn a_status_serializes_for_a_health_route() {
    let rig = Rig::new();
    let live = json!({"health": "live", "lag_seconds": null, "last_error": null, "cursor": null});
    assert_eq!(json!(rig.owner.status()), live);
    assert_eq!(json!(Health::LoadsFailing), "loads_failing");

    let (store, feed) = following(rig.builder(false).max_staleness(BOUND));
    feed.send(&rig.put(1, 1).await).await;
    advance(Duration::from_millis(2500)).await;
    assert_eq!(json!(store.status())["lag_seconds"], 2.5);
    feed.0.unbounded_send(Err(Error::other("the broker is away"))).unwrap();
    run_tasks().await;
    let status = json!(store.status());
    assert_eq!([&status["health"], &status["last_error"]], ["stale", r#"store "unnamed": the broker is away"#]);
    get(&store, 1).await;
    assert_eq!(json!(store.stats())["misses"], 1);
}

const DEFAULT_MAX_AGE: Duration = Duration::from_secs(5 * 60);

async fn pass(time: Duration) {
    advance(time).await;
    run_tasks().await;
}

#[tokio::test(start_paused = true)]
async fn entries_of_a_plain_feed_are_loaded_again_within_five_minutes_and_not_all_at_once() {
    let rig = Rig::new();
    let ((store, _lossy), (ageless, _also_lossy)) = (rig.consumer(), following(rig.builder(false).max_age(None)));
    let keys = Vec::from_iter(0..200);
    let count_known =
        async |store: &FlowStore<u32, i64>| store.get_many(&keys).await.into_iter().flatten().flatten().count();
    assert_eq!((count_known(&store).await, count_known(&ageless).await), (0, 0));
    for key in &keys {
        rig.put(*key, 1).await;
    }
    let mut known = Vec::new();
    for eighths in [6, 1, 1] {
        pass(DEFAULT_MAX_AGE * eighths / 8).await;
        known.push(count_known(&store).await);
    }
    assert!(matches!(known[..], [0, 1..200, 200]), "{known:?}");
    assert_eq!((count_known(&ageless).await, store.stats().misses), (0, 400));
}

#[tokio::test(start_paused = true)]
async fn an_old_entry_is_still_given_by_get_cached_and_served_in_an_outage() {
    for (policy, in_outage) in [(WhenStale::ReadThrough, None), (WhenStale::Serve, Some(Some(1.into())))] {
        let rig = Rig::new();
        let (store, _lossy) = following(rig.builder(false).when_stale(policy));
        rig.put(1, 1).await;
        get(&store, 1).await;
        rig.put(1, 2).await;
        pass(DEFAULT_MAX_AGE).await;
        assert_eq!(store.get_cached(&1), Some(Some(1.into())));
        assert!(rig.hold_next_load().send(Then::Fail).is_ok());
        assert_eq!((store.get(&1).await.ok(), get(&store, 1).await), (in_outage, Some(2)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_reads_again_after_the_users_own_maximum_age() {
    let rig = Rig::new();
    let (store, _lossy) = following(rig.builder(false).max_age(Duration::from_secs(1)));
    let mut watch = store.watch(&1);
    assert!(next(&mut watch).await.unwrap().is_none());
    rig.put(1, 1).await;
    assert_eq!(**next(&mut watch).await.unwrap().unwrap().value(), 1);
}
