//! The one reader that feeds all of a process's stores.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::time::Instant;

use super::{Tail, Wanted};
use crate::database::Shared;
use crate::engine::Dialect;
use crate::hub::{Delivery, Retrying, route};
use crate::model::{Entry, Event, by_store};
use crate::store::Share;

pub(crate) async fn follow<DB: Dialect>(shared: Arc<Shared<DB>>) {
    let _ending = Ending(&shared);
    let tail = Tail::new(Arc::clone(&shared), Wanted::Open, None);
    let (mut events, mut last_end) = (Retrying::new(tail, Some(Arc::clone(&shared.progress))), None);
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Reset(_)) => reset(&shared),
            Ok(Event::Commit(commit)) => {
                deliver(&shared, commit.entries, last_end);
                // Lets subscribers keep up with a backlog.
                tokio::task::consume_budget().await;
            }
            Ok(Event::Checkpoint(checkpoint)) => {
                if last_end.replace(checkpoint.as_of).is_none() && shared.has_opened_unfollowed.load(Ordering::SeqCst) {
                    reset(&shared);
                }
                shared.derived.reach(checkpoint.as_of);
                shared.stores.following().iter().for_each(|store| store.reach(checkpoint.clone()));
                shared.progress.reach(checkpoint);
            }
            Err(error) => shared.progress.interrupt(error),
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
