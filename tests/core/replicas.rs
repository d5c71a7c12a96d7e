//! Loads from a replica that lags.

use std::pin::pin;
use std::time::Duration;

use flowstore::{Commit, FlowStore, StoreEvent};
use futures::channel::mpsc::{UnboundedSender, unbounded};
use futures::{StreamExt, poll};
use tokio::time::advance;

use crate::rig::{Delta, Rig, get, run_tasks};
use crate::streams::{Mirror, next};

const LAG: Duration = Duration::from_secs(5);

struct Lagging {
    primary: Rig,
    replica: Rig,
    store: FlowStore<u32, i64>,
    feed: UnboundedSender<StoreEvent<u32, i64>>,
}

impl Lagging {
    /// Keys 1 and 2 hold 1 on both sides.
    async fn new() -> Self {
        let (primary, replica, (feed, events)) = (Rig::new(), Rig::new(), unbounded());
        for key in [1, 2] {
            primary.put(key, 1).await;
            replica.put(key, 1).await;
        }
        *primary.loads.replica.lock() = Some(replica.table.clone());
        let store = primary.builder(false).replica_lag(LAG).follow(events).build().unwrap();
        Self { primary, replica, store, feed }
    }

    async fn settled() -> Self {
        let lagging = Self::new().await;
        advance(2 * LAG).await;
        lagging
    }

    async fn send(&self, event: StoreEvent<u32, i64>) {
        self.feed.unbounded_send(event).unwrap();
        run_tasks().await;
    }

    async fn announce(&self, delta: Delta) {
        self.send(StoreEvent::Commit(Commit::new(vec![delta]))).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_cannot_undo_recent_changes_even_after_a_gap() {
    let lagging = Lagging::settled().await;
    let Lagging { primary, store, .. } = &lagging;
    for delta in [primary.put(1, 2).await, primary.remove(2).await, primary.put(3, 3).await] {
        lagging.announce(delta).await;
    }
    let read_all = async || [get(store, 1).await, get(store, 2).await, get(store, 3).await];
    assert_eq!((read_all().await, store.stats().entries), ([Some(2), None, Some(3)], 2));
    store.invalidate_all();
    lagging.send(StoreEvent::Lagged).await;
    assert_eq!(read_all().await, [Some(2), None, Some(3)]);
    lagging.send(StoreEvent::Reset).await;
    assert_eq!(read_all().await, [Some(1), Some(1), None], "a reset forgets versions");
}

#[tokio::test(start_paused = true)]
async fn caching_waits_out_a_start_or_an_invalidation_however_busy_the_reads() {
    let Lagging { store, feed: _feed, primary: _primary, .. } = Lagging::new().await;
    for _ in 0..2 {
        for _ in 0..5 {
            for _ in 0..2000 {
                get(&store, 1).await;
            }
            assert_eq!(store.stats().entries, 0);
            advance(LAG / 5 + Duration::from_millis(1)).await;
        }
        get(&store, 1).await;
        assert_eq!(store.stats().entries, 1);
        store.invalidate(&1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_read_waits_for_a_version_that_was_announced_without_its_value() {
    let lagging = Lagging::settled().await;
    let (mut view, mut mirror) = (lagging.store.view(|_, _| true), Mirror::new());
    mirror.until(&mut view, |_| true).await;
    let version = lagging.primary.put(1, 2).await.version();
    lagging.send(StoreEvent::Commit(Commit::with_unavailable(Vec::new(), vec![(1, version)]))).await;
    let mut read = pin!(get(&lagging.store, 1));
    for _ in 0..3 {
        assert!(poll!(&mut read).is_pending() && poll!(view.next()).is_pending());
        run_tasks().await;
    }
    lagging.replica.put(1, 2).await;
    assert_eq!(read.await, Some(2));
    mirror.until(&mut view, |mirror| mirror.entries[&1] == 2).await;
}

#[tokio::test(start_paused = true)]
async fn a_watch_reads_again_once_the_replica_has_what_a_gap_hid() {
    let lagging = Lagging::settled().await;
    let mut watch = lagging.store.watch(&1).map(|entry| **entry.unwrap().unwrap().value());
    assert_eq!(next(&mut watch).await, 1);
    lagging.primary.put(1, 2).await;
    lagging.send(StoreEvent::Lagged).await;
    assert_eq!(next(&mut watch).await, 1);
    lagging.replica.put(1, 2).await;
    assert_eq!(next(&mut watch).await, 2);
}

#[tokio::test(start_paused = true)]
async fn warm_waits_until_loads_can_be_cached() {
    let Lagging { store, feed: _feed, primary: _primary, .. } = Lagging::new().await;
    assert_eq!((store.warm().await.unwrap(), store.stats().entries), (2, 2));
    store.invalidate_all();
    assert_eq!((store.warm().await.unwrap(), store.stats().entries), (2, 2));
    store.invalidate(&1);
    assert_eq!((store.warm().await.unwrap(), store.stats().entries), (2, 2));

    let gaps_without_end = async {
        loop {
            store.invalidate_all();
            tokio::time::sleep(LAG / 2).await;
        }
    };
    tokio::select! {
        biased;
        () = gaps_without_end => {}
        warmed = store.warm() => assert!(crate::streams::assert_mentions(warmed, &["replica_lag"]).is_retryable()),
    }
}
