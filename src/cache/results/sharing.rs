//! Which readers share a run, in paused time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};
use tokio::time::sleep;

use super::{Compute, Dependencies, Dependency, Graph, Ran, Results, Turn};
use crate::Result;
use crate::cache::{Cache, CacheSettings, DEFAULT_MAX_AGE};

const RUN: Duration = Duration::from_millis(200);

/// Gives the number of each run.
#[derive(Default)]
struct Slow(AtomicU64);

impl Compute<u32, u64> for Slow {
    fn run<'a>(&'a self, _: &'a u32, _: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<u64>>>> {
        Box::pin(async {
            let (value, mut read) = (Ok(self.0.fetch_add(1, SeqCst) + 1), Dependencies::default());
            read.add_table("table");
            sleep(RUN).await;
            Ok(Some(Ran { value, read, may_be_cached: true, unfollowed: None }))
        })
    }
}

fn open(connections: u32) -> (Arc<Slow>, Arc<Results<u32, u64>>) {
    let (slow, cache) = (Arc::<Slow>::default(), Cache::new(CacheSettings::new("slow", DEFAULT_MAX_AGE), None, None));
    let results = Results::new(cache, Arc::<Graph>::default(), Some(Arc::downgrade(&slow) as _), connections);
    (slow, results)
}

async fn get(results: &Arc<Results<u32, u64>>, key: u32) -> u64 {
    **results.miss(key).await.unwrap().value.as_ref().unwrap()
}

/// Six readers, out of step, read one key 20 times each.
async fn keep_reading(results: &Arc<Results<u32, u64>>) {
    let reader = async |place: u32| {
        for _ in 0..20 {
            sleep(RUN / 7 * place).await;
            get(results, 0).await;
        }
    };
    join_all((1..=6).map(reader)).await;
}

#[tokio::test(start_paused = true)]
async fn a_commit_during_the_refresh_of_a_hot_key_costs_one_more_run() {
    let (slow, results) = open(10);
    get(&results, 0).await;
    results.cache.hot_set.tick(1000);
    let commit = async {
        sleep(RUN / 2).await;
        results.graph.hit(&[Dependency::table("table")]);
    };
    tokio::join!(keep_reading(&results), commit);
    assert_eq!(slow.0.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn a_lone_run_that_ends_during_a_shared_one_costs_one_more_run() {
    let (slow, results) = open(10);
    let lone_then_shared = async {
        results.run_alone(0).await.unwrap();
        // The lone run may have read later than the shared run that is going.
        assert_eq!(get(&results, 0).await, 3);
    };
    tokio::join!(lone_then_shared, keep_reading(&results));
    assert_eq!(slow.0.load(SeqCst), 3);
}

#[tokio::test(start_paused = true)]
async fn a_run_leaves_the_queue_with_its_last_reader() {
    let (_slow, results) = open(1);
    let abandon = async {
        sleep(RUN / 4).await;
        for key in 1..100 {
            assert!(results.miss(key).now_or_never().is_none());
            assert!(results.run_alone(key).now_or_never().is_none());
        }
        sleep(RUN / 4).await;
        tokio::runtime::Handle::current().metrics().num_alive_tasks()
    };
    assert_eq!(tokio::join!(get(&results, 0), abandon), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_queued_run_whose_reader_has_left_takes_no_place_that_comes_free() {
    let (slow, results) = open(1);
    let only_place = results.free_place();
    assert!(results.miss(0).now_or_never().is_none());
    drop(only_place);
    sleep(2 * RUN).await;
    assert_eq!(slow.0.load(SeqCst), 0);
}
