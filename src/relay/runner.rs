use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use super::catch_up::CaughtUp;
use super::publisher::{Laggard, Publisher};
use super::session::{RelaySession, Relayed};
use super::{Broker, catch_up, session};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, validate_name};
use crate::relay::lease::Lease;
use crate::task::Backoff;
use crate::{Cursor, Error, Result};

const CHANNEL_CHECK: Duration = Duration::from_secs(10);

/// Publishes a database's change log to a broker, at least once.
///
/// Run several for availability: those with one name share a lease and a cursor in the database,
/// and one is active. The first starts at the log's end.
#[derive_where(Debug)]
#[must_use = "a relay does nothing until it is run"]
pub struct Relay<DB: Dialect> {
    #[derive_where(skip)]
    pub(super) log: Arc<ChangeLog<DB>>,
    pub(super) broker: Broker,
    name: String,
    stores: Vec<String>,
    lease: Duration,
    #[derive_where(skip)]
    on_error: Box<dyn Fn(&Error) + Send + Sync>,
}

impl<DB: Dialect> Relay<DB> {
    pub(crate) fn of_log(log: &Arc<ChangeLog<DB>>, broker: &Broker) -> Self {
        let name = format!("{}:{}", broker.adapter.kind(), broker.prefix);
        let (log, broker) = (log.clone(), broker.clone());
        Self { log, broker, name, stores: Vec::new(), lease: Duration::from_secs(3), on_error: Box::new(|_| {}) }
    }

    /// Only this store, and those named by other calls.
    pub fn store(mut self, name: impl Into<String>) -> Self {
        self.stores.push(name.into());
        self
    }

    /// Tells relays apart that serve other stores or another cluster. The default is the broker's
    /// kind and prefix. No two names may publish one store to one topic.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How long the active relay may be silent before another takes over. The default is 3 seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Hears of each failure that the relay is about to retry. One that holds up a single store names it, in
    /// [`Error::store`].
    pub fn on_error(self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_error: Box::new(report), ..self }
    }

    /// Relays until the database is [shut down](crate::Database::shutdown), retrying every failure.
    ///
    /// # Errors
    /// At once, for a bad setting or if the change log is off.
    ///
    /// # Cancel safety
    /// Dropping it loses nothing; a standby takes over when the lease runs out.
    pub async fn run(self) -> Result<()> {
        let log = &self.log;
        log.runner.ensure_change_log()?;
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.lease) {
            return Err(Error::invalid("`lease` must be from 100 ms to one hour"));
        }
        self.stores.iter().chain([&self.name]).try_for_each(|name| validate_name(name))?;
        let mut backoff = Backoff::new();
        while !log.hub.progress.ended.is_cancelled() && !self.log.runner.pool.is_closed() {
            let started = Instant::now();
            if let Err(error) = self.take_turn().await {
                self.report(&error);
                if started.elapsed() > CHANNEL_CHECK {
                    backoff = Backoff::new();
                }
                backoff.wait().await;
            }
        }
        Ok(())
    }

    async fn take_turn(&self) -> Result<()> {
        let log = &self.log;
        let Some((lease, saved)) = Lease::acquire(&log.runner, &self.name, self.lease).await? else {
            tokio::time::sleep(self.lease / 6).await;
            return Ok(());
        };
        tracing::info!(relay = self.name, epoch = lease.epoch, "relay active");
        let ended = tokio::select! {
            Err(error) = self.publish(&lease, saved) => Err(error),
            Err(error) = lease.keep() => Err(error),
            () = log.hub.progress.ended.cancelled() => Ok(()),
        };
        // One that cannot reach the broker must not keep out one that can.
        let _ = lease.release().await;
        ended
    }

    pub(super) fn report(&self, error: &Error) {
        tracing::warn!(relay = self.name, store = error.store(), kind = ?error.kind(), "relay interrupted");
        (self.on_error)(error);
    }

    async fn publish(&self, lease: &Lease<'_, DB>, saved: Option<Cursor>) -> Result<Infallible> {
        let slots = Semaphore::new(catch_up::MOST_AT_ONCE);
        let is_first = saved.is_none();
        let mut tail = session::tail(&self.log, &self.stores, saved);
        let start = tail.place().await?;
        if is_first {
            // Before followers hear of this place: with no cursor, a successor would start at the log's end.
            lease.save(&start).await?;
        }
        let publisher = Publisher::new(&self.broker, lease.epoch, start.clone());
        let session = RelaySession::new(&self.log, self.stores.clone(), publisher, start, tail);

        let ((set_aside, mut laggards), (hand_back, caught_up)) = (unbounded_channel(), unbounded_channel());
        let (mut main, mut catching_up) =
            (pin!(follow_log(session, lease, set_aside, caught_up)), FuturesUnordered::new());
        loop {
            tokio::select! {
                ended = &mut main => return ended,
                Some(laggard) = laggards.recv() => catching_up.push(catch_up::run(self, lease.epoch, &slots, laggard)),
                Some(store) = catching_up.next() => drop(hand_back.send(store)),
            }
        }
    }
}

/// Publishes for every store that is not set aside.
async fn follow_log<'a, DB: Dialect>(
    mut session: RelaySession<'a, DB>,
    lease: &Lease<'_, DB>,
    set_aside: UnboundedSender<Laggard>,
    mut caught_up: UnboundedReceiver<CaughtUp<'a, DB>>,
) -> Result<Infallible> {
    let (mut saved, mut next_check) = (None, Instant::now() + CHANNEL_CHECK);
    session.open_all().await?;
    loop {
        let Relayed { is_end, to_save } = session.step().await?;
        for laggard in std::mem::take(&mut session.publisher.laggards) {
            match laggard.error {
                // The fault may be this relay's own, as with wrong credentials. A standby gets its turn.
                Some(error) if session.publisher.has_only_failures() => return Err(error),
                _ => drop(set_aside.send(laggard)),
            }
        }
        if let Some(cursor) = to_save.filter(|cursor| saved.as_ref() != Some(cursor)) {
            lease.save(&cursor).await?;
            saved = Some(cursor);
        }
        if is_end {
            while let Ok(store) = caught_up.try_recv() {
                store.rejoin(&mut session.publisher).await;
            }
            if Instant::now() >= next_check {
                session.publisher.check_channels().await?;
                next_check = Instant::now() + CHANNEL_CHECK;
            }
            session.rest().await;
        }
    }
}
