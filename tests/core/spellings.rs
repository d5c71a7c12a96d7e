//! Keys whose rows are stored under another spelling.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use flowstore::{CacheLoader, FlowStore, Loaded, Result, Version, Versioned};
use futures::poll;
use tokio::sync::Semaphore;

/// Each load reads the number, and then waits at the gate.
#[derive(Clone)]
struct Respelling {
    number: Arc<AtomicI64>,
    gate: Arc<Semaphore>,
}

impl CacheLoader<u8, i64> for Respelling {
    async fn load(&self, _: &u8) -> Result<Loaded<i64>> {
        let number = self.number.load(Ordering::SeqCst);
        drop(self.gate.acquire().await);
        Ok(Loaded::Respelled(Versioned::new(number, Version::new(number))))
    }

    fn exact_keys(&self) -> Option<Arc<dyn Fn(&u8) -> bool + Send + Sync>> {
        Some(Arc::new(|_| false))
    }
}

#[tokio::test]
async fn a_read_takes_no_answer_from_a_load_that_began_before_it() {
    let loader = Respelling { number: Arc::new(1.into()), gate: Arc::new(Semaphore::new(0)) };
    let store = FlowStore::builder(loader.clone()).build().unwrap();
    let (mut early, mut late, mut batch) =
        (Box::pin(store.get(&0)), Box::pin(store.get(&0)), Box::pin(store.get_many([&0])));
    assert!(poll!(&mut early).is_pending());
    loader.number.store(2, Ordering::SeqCst);
    assert!(poll!(&mut late).is_pending() && poll!(&mut batch).is_pending());
    loader.gate.add_permits(1);
    let found = [early.await, late.await, batch.await.remove(0)];
    assert_eq!(found.map(|found| *found.unwrap().unwrap()), [1, 2, 2]);
    assert_eq!(store.get_cached(&0), None);
}
