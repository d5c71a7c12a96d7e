//! Commits that come while a run is going.

use std::sync::Arc;

use flowstore::sql::Derived;
use futures::FutureExt;
use futures::future::join_all;
use tokio::sync::{Semaphore, mpsc};

use super::{Blog, TOTAL, post, settle};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, next_commit};

on_each_database!(
    a_run_that_a_commit_overtakes_is_not_cached,
    a_writer_does_not_take_an_older_runs_result,
    a_run_is_one_snapshot,
    whoever_hears_of_a_commit_finds_it_in_indexes,
);

/// The total score, read twice. Each run says when it has read it once, and waits for a permit.
struct Gated {
    totals: Derived<(), (i64, i64)>,
    has_read: mpsc::UnboundedReceiver<()>,
    permits: Arc<Semaphore>,
}

impl Gated {
    async fn open<DB: Engine>(blog: &Blog<DB>) -> Self {
        let ((tell, has_read), permits) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(0)));
        let gate = Arc::clone(&permits);
        let totals = blog.db.derive("totals", move |cx, (): ()| async move {
            let first = DB::number(&cx, TOTAL).await?;
            tell.send(()).unwrap();
            gate.acquire().await.unwrap().forget();
            Ok((first, DB::number(&cx, TOTAL).await?))
        });
        Self { totals: totals.open().await.unwrap(), has_read, permits }
    }

    /// Starts a run, whose reader then goes away.
    async fn start(&mut self) {
        assert!(self.totals.get(&()).now_or_never().is_none());
        self.has_read.recv().await.unwrap();
    }
}

async fn a_run_that_a_commit_overtakes_is_not_cached<DB: Engine>(place: Place<DB>) {
    let (blog, other) = (Blog::create(&place).await, Blog::open(place.connect().await).await);
    let mut gated = Gated::open(&blog).await;
    gated.start().await;
    let receipt = other.commit("DELETE FROM posts").await;
    gated.totals.wait_for(&receipt, PATIENCE).await.unwrap();
    gated.permits.add_permits(2);
    crate::streams::eventually(async || gated.totals.stats().loads == 1).await;
    assert_eq!(*gated.totals.get(&()).await.unwrap(), (0, 0));
}

async fn a_writer_does_not_take_an_older_runs_result<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let mut gated = Gated::open(&blog).await;
    gated.start().await;
    blog.commit("DELETE FROM posts WHERE id = 13").await;
    let (reads, ()) = tokio::join!(join_all((0..20).map(|_| gated.totals.get(&()))), async {
        gated.permits.add_permits(1);
        // The second run is overtaken too, but it began after these reads did.
        gated.has_read.recv().await.unwrap();
        blog.commit("DELETE FROM posts").await;
        gated.permits.add_permits(1);
    });
    assert!(reads.into_iter().all(|read| *read.unwrap() == (7, 7)));
    assert_eq!(gated.totals.stats().loads, 2);
}

async fn a_run_is_one_snapshot<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let mut gated = Gated::open(&blog).await;
    let (read, ()) = tokio::join!(gated.totals.get(&()), async {
        gated.has_read.recv().await.unwrap();
        place.shell("DELETE FROM posts");
        gated.permits.add_permits(1);
    });
    assert_eq!(*read.unwrap(), (15, 15));
}

async fn whoever_hears_of_a_commit_finds_it_in_indexes<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    settle(&blog.db).await;
    assert_eq!(blog.keys_of(2).await, [12]);
    let (mut tx, by_author, (tell, told)) =
        (blog.db.begin().await.unwrap(), blog.by_author.clone(), tokio::sync::oneshot::channel());
    blog.posts.put(&mut tx, &14, post(2, "", 0)).await.unwrap();
    tx.on_commit(move || _ = tell.send(by_author.get(&2).now_or_never().map(|hit| hit.unwrap().len())));
    tx.commit().await.unwrap();
    assert_ne!(told.await.unwrap(), Some(1));

    settle(&blog.db).await;
    let mut commits = blog.posts.subscribe();
    for id in 15..25 {
        let before = blog.keys_of(2).await.len();
        place.shell(&format!("INSERT INTO posts VALUES ({id}, 2, '', 0)"));
        next_commit(&mut commits).await;
        assert_eq!(blog.keys_of(2).await.len(), before + 1);
    }
}
