//! More runs than connections, and callers' mistakes.

use std::sync::Arc;

use flowstore::Health;
use flowstore::sql::Derived;
use futures::future::join_all;
use futures::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, mpsc};

use super::{Blog, TOTAL, number, queries};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions};

on_each_database!(
    runs_may_use_the_whole_pool_and_one_that_nobody_waits_for_is_dropped,
    a_get_goes_before_watches,
    a_callers_mistake_leaves_health_alone,
);

/// The size of the pool.
const CONNECTIONS: u32 = 10;
/// The key whose runs need no permit.
const UNGATED: u32 = u32::MAX;

/// Each run tells its key, and then holds its connection until it gets a permit.
struct Gated {
    keys: Derived<u32, u32>,
    started: mpsc::UnboundedReceiver<u32>,
    permits: Arc<Semaphore>,
}

impl Gated {
    async fn open<DB: Engine>(blog: &Blog<DB>) -> Self {
        let ((tell, started), permits) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(0)));
        let gate = Arc::clone(&permits);
        let keys = blog.db.derive("keys", move |cx, key: u32| async move {
            DB::number(&cx, TOTAL).await?;
            tell.send(key).unwrap();
            gate.acquire_many(u32::from(key != UNGATED)).await.unwrap().forget();
            Ok(key)
        });
        Self { keys: keys.load_timeout(2 * PATIENCE).open().await.unwrap(), started, permits }
    }

    async fn next_started(&mut self) -> u32 {
        tokio::time::timeout(PATIENCE, self.started.recv()).await.expect("no run started").unwrap()
    }
}

async fn runs_may_use_the_whole_pool_and_one_that_nobody_waits_for_is_dropped<DB: Engine>(place: Place<DB>) {
    let mut gated = Gated::open(&Blog::create(&place).await).await;
    let keys = gated.keys.clone();
    let busy = tokio::spawn(async move {
        join_all(Vec::from_iter(0..CONNECTIONS).iter().map(|key| keys.get(key))).await.iter().all(Result::is_ok)
    });
    for _ in 0..CONNECTIONS {
        gated.next_started().await;
    }
    for abandoned in 100..200 {
        assert!(gated.keys.get(&abandoned).now_or_never().is_none());
    }
    // Only the run that somebody waits for is given a permit, besides those that are going.
    gated.permits.add_permits(CONNECTIONS as usize + 1);
    assert_eq!((*gated.keys.get(&200).await.unwrap(), gated.next_started().await), (200, 200));
    assert!(busy.await.unwrap() && gated.started.is_empty());
}

async fn a_get_goes_before_watches<DB: Engine>(place: Place<DB>) {
    let mut gated = Gated::open(&Blog::create(&place).await).await;
    let firsts = join_all((0..50).map(|key| gated.keys.watch(&key).into_future()));
    let firsts = tokio::spawn(firsts);
    gated.next_started().await;
    assert_eq!(*tokio::time::timeout(PATIENCE, gated.keys.get(&UNGATED)).await.unwrap().unwrap(), UNGATED);
    gated.permits.add_permits(50);
    assert!(firsts.await.unwrap().into_iter().map(|(first, _)| *first.unwrap().unwrap()).eq(0..50));
}

async fn a_callers_mistake_leaves_health_alone<DB: Engine>(place: Place<DB>) {
    let db = Blog::create(&place).await.db;
    let queries = queries(&db).await;
    for mistake in ["SELECT score FROM posts LIMIT 'many'", "SELECT nothing_like_it FROM posts", "DELETE FROM posts"] {
        assert_mentions(queries.get(mistake).await, &["queries"]);
        assert_ne!(db.status().health, Health::LoadsFailing, "{mistake}");
    }
    assert_eq!(number(&queries, TOTAL).await, 15);
}
