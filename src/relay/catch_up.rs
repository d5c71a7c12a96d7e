//! Brings a store that was set aside up to date, while the others go on.
//!
//! It gets a session of its own, which starts at the last place that its channel was told. So it loses nothing that
//! is still in the log, and gets a reset otherwise. At the log's end, the relay's main session takes it back.

use tokio::sync::{Semaphore, SemaphorePermit};

use super::publisher::{Laggard, Publisher};
use super::session::RelaySession;
use super::{Relay, session};
use crate::Result;
use crate::engine::Dialect;
use crate::task::Backoff;

/// Each holds a connection to the database.
pub(super) const MOST_AT_ONCE: usize = 4;

pub(super) struct CaughtUp<'a, DB: Dialect> {
    laggard: Laggard,
    session: RelaySession<'a, DB>,
    _slot: SemaphorePermit<'a>,
}

/// Retries until the store is at the log's end.
pub(super) async fn run<'a, DB: Dialect>(
    relay: &'a Relay<DB>,
    epoch: u64,
    slots: &'a Semaphore,
    mut laggard: Laggard,
) -> CaughtUp<'a, DB> {
    let mut backoff = Backoff::new();
    loop {
        if let Some(error) = laggard.error.take() {
            relay.report(&error.in_store(&laggard.store));
            backoff.wait().await;
        }
        match attempt(relay, epoch, slots, &laggard).await {
            Ok((session, _slot)) => return CaughtUp { laggard, session, _slot },
            Err(error) => laggard.error = Some(error),
        }
    }
}

async fn attempt<'a, DB: Dialect>(
    relay: &'a Relay<DB>,
    epoch: u64,
    slots: &'a Semaphore,
    Laggard { store, from, .. }: &Laggard,
) -> Result<(RelaySession<'a, DB>, SemaphorePermit<'a>)> {
    let mut publisher = Publisher::new(&relay.broker, epoch, from.clone());
    let start = publisher.open(store).await?.unwrap_or_else(|| from.clone());
    let slot = slots.acquire().await.map_err(crate::Error::other)?;
    let stores = vec![store.to_string()];
    let tail = session::tail(&relay.log, &stores, Some(start.clone()));
    let mut session = RelaySession::new(&relay.log, stores, publisher, start, tail);
    to_the_end(&mut session).await?;
    Ok((session, slot))
}

async fn to_the_end<DB: Dialect>(session: &mut RelaySession<'_, DB>) -> Result<()> {
    loop {
        let step = session.step().await?;
        if let Some(error) = session.publisher.laggards.pop().and_then(|again| again.error) {
            return Err(error);
        }
        if step.is_end {
            return Ok(());
        }
    }
}

impl<'a, DB: Dialect> CaughtUp<'a, DB> {
    /// Gives the store back to `main`, which must be at the log's end. That may be later than this session's, so it
    /// reads once more while `main` stands still. What is committed meanwhile is sent by both.
    pub async fn rejoin(mut self, main: &mut Publisher<'a>) {
        match to_the_end(&mut self.session).await {
            Ok(()) => main.take_back(self.session.publisher),
            Err(error) => main.laggards.push(Laggard { error: Some(error), ..self.laggard }),
        }
    }
}
