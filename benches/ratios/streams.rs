//! Watchers and subscribers, on the in-memory back end.

use std::hint::black_box;
use std::sync::Arc;
use std::time::Instant;

use flowstore::memory::MemoryDatabase;
use flowstore::{MutableFlowStore, StoreEvent};
use futures::StreamExt;
use futures::future::try_join_all;

use crate::{compare, nanos_each};

pub async fn watchers() {
    async fn commit_time(watchers: u64) -> f64 {
        let db = MemoryDatabase::new();
        let store = MutableFlowStore::builder(db.table::<u64, u64>()).build().unwrap();
        let mut watches: Vec<_> = (1..=watchers).map(|key| store.watch(&key)).collect();
        for watch in &mut watches {
            watch.next().await;
            assert!(futures::poll!(watch.next()).is_pending());
        }
        let started = Instant::now();
        for value in 0..50_000 {
            db.auto_commit().put(&store, &0, value).await.unwrap();
        }
        nanos_each(started, 50_000)
    }
    compare("watchers_10k_vs_1", "ns", 11, async || commit_time(10_000).await, async || commit_time(1).await).await;
}

pub async fn fanout() {
    const SUBSCRIBERS: usize = 1000;
    const COMMITS: u64 = 100;
    const DELTAS: u64 = 100;
    let millions_a_second = |started: Instant, delivered: Vec<u64>| {
        assert_eq!(delivered, [COMMITS * DELTAS; SUBSCRIBERS]);
        1000.0 / nanos_each(started, SUBSCRIBERS * (COMMITS * DELTAS) as usize)
    };
    let ours = async || {
        let db = MemoryDatabase::new();
        let store = MutableFlowStore::builder(db.table::<u64, u64>()).build().unwrap();
        let count = async |count: u64, event: StoreEvent<u64, u64>| match event {
            StoreEvent::Commit(commit) => commit
                .deltas()
                .iter()
                .fold(count, |count, delta| (black_box((*delta.key(), delta.value())), count + 1).1),
            _ => count,
        };
        let subscribers: Vec<_> = (0..SUBSCRIBERS).map(|_| tokio::spawn(store.subscribe().fold(0, count))).collect();
        let started = Instant::now();
        for value in 0..COMMITS {
            let mut tx = db.begin();
            store.put_all(&mut tx, (0..DELTAS).map(|key| (key, value))).await.unwrap();
            tx.commit().await.unwrap();
        }
        drop(store);
        millions_a_second(started, try_join_all(subscribers).await.unwrap())
    };
    let peer = async || {
        let sender = tokio::sync::broadcast::Sender::<(u64, Arc<u64>)>::new((COMMITS * DELTAS) as usize);
        let subscribers = (0..SUBSCRIBERS).map(|_| sender.subscribe()).map(|mut receiver| {
            tokio::spawn(async move {
                let mut count = 0;
                while black_box(receiver.recv().await).is_ok() {
                    count += 1;
                }
                count
            })
        });
        let (subscribers, started) = (subscribers.collect::<Vec<_>>(), Instant::now());
        for value in 0..COMMITS {
            (0..DELTAS).for_each(|key| _ = sender.send((key, Arc::new(value))).unwrap());
        }
        drop(sender);
        millions_a_second(started, try_join_all(subscribers).await.unwrap())
    };
    let batches = async || {
        let sender = tokio::sync::broadcast::Sender::<Arc<[(u64, Arc<u64>)]>>::new(COMMITS as usize);
        let subscribers = (0..SUBSCRIBERS).map(|_| sender.subscribe()).map(|mut receiver| {
            tokio::spawn(async move {
                let mut count = 0;
                while let Ok(batch) = receiver.recv().await {
                    count =
                        batch.iter().fold(count, |count, (key, value)| (black_box((*key, Some(value))), count + 1).1);
                }
                count
            })
        });
        let (subscribers, started) = (subscribers.collect::<Vec<_>>(), Instant::now());
        for value in 0..COMMITS {
            sender.send((0..DELTAS).map(|key| (key, Arc::new(value))).collect()).unwrap();
        }
        drop(sender);
        millions_a_second(started, try_join_all(subscribers).await.unwrap())
    };
    compare("fanout_vs_batches", "million deliveries a second", 7, &ours, batches).await;
    compare("fanout_vs_broadcast", "million deliveries a second", 7, ours, peer).await;
}
