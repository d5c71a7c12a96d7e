//! The one reader that feeds all of a process's stores.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::time::Instant;

use super::{Tail, TailStep, Wanted};
use crate::database::Shared;
use crate::engine::Dialect;
use crate::hub::{Delivery, route};
use crate::model::{Entry, by_store};
use crate::store::Share;
use crate::task::Backoff;

pub(crate) async fn follow<DB: Dialect>(shared: Arc<Shared<DB>>) {
    let _ending = Ending(&shared);
    let mut tail = Tail::new(Arc::clone(&shared), Wanted::Open, None);
    let (mut backoff, mut last_end) = (Backoff::new(), None);
    while !shared.pool.is_closed() {
        match tail.next().await {
            Ok(TailStep::Reset(_)) => reset(&shared),
            Ok(TailStep::Commit(commit)) => {
                deliver(&shared, commit.entries, last_end);
                // Lets subscribers keep up with a backlog.
                tokio::task::consume_budget().await;
            }
            Ok(TailStep::End(checkpoint)) => {
                if last_end.is_none() && shared.has_opened_unfollowed.load(Ordering::SeqCst) {
                    reset(&shared);
                }
                (backoff, last_end) = (Backoff::new(), Some(checkpoint.as_of));
                shared.derived.reach(checkpoint.as_of);
                shared.stores.following().iter().for_each(|store| store.reach(checkpoint.clone()));
                shared.progress.reach(checkpoint.clone());
                tokio::select! {
                    () = tail.rest() => {}
                    () = shared.progress.until_wanted_after(checkpoint.as_of) => {}
                }
            }
            Err(error) => {
                shared.progress.interrupt(error);
                backoff.wait().await;
            }
        }
    }
}

/// Ends the stores' feed however the reader stops, by a panic too.
struct Ending<'a, DB: Dialect>(&'a Shared<DB>);

impl<DB: Dialect> Drop for Ending<'_, DB> {
    fn drop(&mut self) {
        self.0.progress.end();
        self.0.stores.following().iter().for_each(|store| store.close());
    }
}

fn reset<DB: Dialect>(shared: &Shared<DB>) {
    shared.dropped_up_to.store(0, Ordering::Release);
    // First, since a store tells its subscribers at once.
    shared.derived.reset();
    shared.stores.following().iter().for_each(|store| store.reset());
}

fn deliver<DB: Dialect>(shared: &Shared<DB>, entries: Vec<Entry>, not_before: Option<Instant>) {
    let shares: Vec<Arc<[Entry]>> = by_store(entries).into_iter().map(Arc::from).collect();
    let mut commit: Vec<Box<dyn Delivery>> = Vec::new();
    if shared.derived.is_open() {
        commit.push(Box::new(shared.derived.take(shares.clone())));
    }
    for entries in shares {
        let stores = shared.stores.following_named(entries[0].store());
        let share = Share { entries, not_before };
        commit.extend(stores.into_iter().map(|store| store.take(share.clone())));
    }
    route::deliver(&mut commit);
}
