//! The one reader that feeds all of a process's stores.

use std::sync::Arc;

use tokio::time::Instant;

use super::{Entry, Tail, TailStep, Wanted, by_store};
use crate::sql::Dialect;
use crate::sql::shared::Shared;
use crate::task::Backoff;
use crate::{Result, route};

pub(crate) async fn follow<DB: Dialect>(shared: Arc<Shared<DB>>) {
    let _ending = Ending(&shared);
    let mut tail = Tail::new(Arc::clone(&shared), Wanted::Open, None);
    let mut backoff = Backoff::new();
    while !shared.pool.is_closed() {
        match follow_round(&shared, &mut tail).await {
            Ok(()) => {
                backoff = Backoff::new();
                tokio::select! {
                    () = tail.rest() => {}
                    () = shared.progress.wanted.notified() => {}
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

async fn follow_round<DB: Dialect>(shared: &Shared<DB>, tail: &mut Tail<DB>) -> Result<()> {
    let not_before = shared.progress.latest().map(|checkpoint| checkpoint.as_of);
    let began = Instant::now();
    loop {
        match tail.next().await? {
            TailStep::Restarted => shared.stores.following().iter().for_each(|store| store.reread()),
            TailStep::Reset(_) => shared.stores.following().iter().for_each(|store| store.reset()),
            TailStep::Commit(commit) => {
                deliver(shared, &commit.entries, not_before, began).await;
                // Lets subscribers keep up with a backlog.
                tokio::task::consume_budget().await;
            }
            TailStep::End(checkpoint) => {
                shared.progress.reach(checkpoint);
                return Ok(());
            }
        }
    }
}

async fn deliver<DB: Dialect>(shared: &Shared<DB>, entries: &[Entry], not_before: Option<Instant>, read_at: Instant) {
    let mut commit = Vec::new();
    for (name, entries) in by_store(entries) {
        for store in shared.stores.named(name, true) {
            let mut backoff = None;
            // Retried here, since reading the commit again would repeat it for the other stores.
            let (delivery, undecodable) = loop {
                match store.decode_followed(&entries, not_before).await {
                    Ok(decoded) => break decoded,
                    Err(error) => shared.progress.interrupt(error),
                }
                backoff.get_or_insert_with(Backoff::new).wait().await;
            };
            undecodable.into_iter().for_each(|error| shared.progress.report(error));
            store.record_delay(not_before.unwrap_or(read_at));
            commit.push(delivery);
        }
    }
    route::deliver(&mut commit);
}
