//! Runs, commits and reads of one result on several threads, under seeded schedules.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures::future::BoxFuture;
use shuttle::future::block_on;
use shuttle::thread;

use super::{Compute, Dependencies, Dependency, Graph, Ran, Results, SharedRun, Turn};
use crate::Result;
use crate::cache::hot_set::Trust;
use crate::cache::{Cache, CacheSettings, DEFAULT_MAX_AGE, Miss};
use crate::sync::explored::explore;

/// A table of one number.
#[derive(Default)]
struct Counter(AtomicU64);

impl Compute<(), u64> for Counter {
    fn run<'a>(&'a self, (): &'a (), _: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<u64>>>> {
        Box::pin(async {
            let (value, mut read) = (Ok(self.0.load(SeqCst)), Dependencies::default());
            shuttle::future::yield_now().await;
            read.add_table("counter");
            Ok(Some(Ran { value, read, may_be_cached: true, unfollowed: None }))
        })
    }
}

#[test]
fn no_result_is_served_that_is_older_than_a_commit_that_has_been_applied() {
    explore(500, || {
        let (table, graph) = (Arc::<Counter>::default(), Arc::<Graph>::default());
        let cache = Cache::new(CacheSettings::new("counter", DEFAULT_MAX_AGE), None, None);
        let results = Results::new(cache, Arc::clone(&graph), Some(Arc::downgrade(&table) as _), 4);
        let runners = [(); 2].map(|()| {
            let results = Arc::clone(&results);
            // As a miss does, but on this thread.
            thread::spawn(move || {
                for _ in 0..2 {
                    if let Miss::Lead(flight) = results.cache.hot_set.miss(&(), Trust::All) {
                        let _waiting = flight.readers.subscribe();
                        block_on(
                            SharedRun { results: Arc::clone(&results), key: (), flight }.run(results.free_place()),
                        );
                    }
                }
            })
        });
        let served = || -> Option<u64> { results.hit(&()).map(|computed| **computed.value.as_ref().unwrap()) };
        for committed in [1_u64, 2] {
            table.0.store(committed, SeqCst);
            graph.hit(&[Dependency::table("counter")]);
            assert!(served().is_none_or(|value| value == committed));
        }
        runners.into_iter().for_each(|runner| runner.join().unwrap());
        assert!(served().is_none_or(|value| value == 2));
        assert_eq!(results.cache.stats().entries, u64::from(served().is_some()), "an outdated result was kept");
    });
}
