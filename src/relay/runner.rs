use std::convert::Infallible;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Broker;
use super::publisher::Publisher;
use crate::sql::relay_lease::Lease;
use crate::sql::{Dialect, Entry, Tail, TailCommit, TailStep, Wanted, by_store, split_at_reset};
use crate::task::Backoff;
use crate::{Cursor, Database, Error, Result};

/// How often every store gets a checkpoint, and the cursor is saved.
const HEARTBEAT: Duration = Duration::from_millis(500);
const CHANNEL_CHECK: Duration = Duration::from_secs(10);

/// Publishes a database's change log to a broker, at least once.
///
/// Run several for availability: those with one name share a lease and a cursor in the database,
/// and one is active. The first starts at the log's end.
#[must_use = "a relay does nothing until it is run"]
pub struct Relay<DB: Dialect> {
    database: Database<DB>,
    broker: Broker,
    name: String,
    stores: Vec<String>,
    lease: Duration,
    on_error: Box<dyn Fn(&Error) + Send + Sync>,
}

impl<DB: Dialect> Relay<DB> {
    /// A relay of every store.
    pub fn new(database: &Database<DB>, broker: &Broker) -> Self {
        let name = format!("{}:{}", broker.adapter.kind(), broker.prefix);
        let (database, broker) = (database.clone(), broker.clone());
        Self { database, broker, name, stores: Vec::new(), lease: Duration::from_secs(3), on_error: Box::new(|_| {}) }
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

    /// Hears of each failure that the relay is about to retry.
    pub fn on_error(self, report: impl Fn(&Error) + Send + Sync + 'static) -> Self {
        Self { on_error: Box::new(report), ..self }
    }

    /// Relays until the database is [shut down](Database::shutdown), retrying every failure.
    ///
    /// # Errors
    /// At once, for a bad setting or if the change log is off.
    ///
    /// # Cancel safety
    /// Dropping it loses nothing; a standby takes over when the lease runs out.
    pub async fn run(self) -> Result<()> {
        let shared = self.database.shared();
        shared.ensure_change_log()?;
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.lease) {
            return Err(Error::invalid("`lease` must be from 100 ms to one hour"));
        }
        self.stores.iter().chain([&self.name]).try_for_each(|name| crate::sql::validate_name(name))?;
        let mut backoff = Backoff::new();
        while !shared.progress.ended.is_cancelled() && !self.database.pool().is_closed() {
            let started = Instant::now();
            if let Err(error) = self.take_turn().await {
                tracing::warn!(relay = self.name, kind = ?error.kind(), "relay interrupted");
                (self.on_error)(&error);
                if started.elapsed() > CHANNEL_CHECK {
                    backoff = Backoff::new();
                }
                backoff.wait().await;
            }
        }
        Ok(())
    }

    async fn take_turn(&self) -> Result<()> {
        let shared = self.database.shared();
        let Some((lease, saved)) = Lease::acquire(shared, &self.name, self.lease).await? else {
            tokio::time::sleep(self.lease / 6).await;
            return Ok(());
        };
        tracing::info!(relay = self.name, epoch = lease.epoch, "relay active");
        let ended = tokio::select! {
            Err(error) = self.publish(&lease, saved) => Err(error),
            Err(error) = lease.keep() => Err(error),
            () = shared.progress.ended.cancelled() => Ok(()),
        };
        // One that cannot reach the broker must not keep out one that can.
        let _ = lease.release().await;
        ended
    }

    async fn publish(&self, lease: &Lease<'_, DB>, saved: Option<Cursor>) -> Result<Infallible> {
        let is_first = saved.is_none();
        let mut tail = Tail::new(Arc::clone(self.database.shared()), Wanted::Relayed(self.stores.clone()), saved);
        let start = tail.place().await?;
        if is_first {
            // Before followers hear of this place: with no cursor, a successor would start at the log's end.
            lease.save(&start).await?;
        }
        let mut session =
            Session { relay: self, publisher: Publisher::new(&self.broker, lease.epoch, start.clone()), start };
        let (mut last_end, mut saved) = (None, None);
        let (mut next_heartbeat, mut next_check) = (Instant::now(), Instant::now() + CHANNEL_CHECK);
        session.open_all().await?;
        loop {
            let step = tail.next().await?;
            let is_end = matches!(step, TailStep::End(_));
            let (cursor, announce) = match step {
                TailStep::Restarted => continue,
                TailStep::Reset(fresh) => {
                    session.publisher.reset(None);
                    (fresh, true)
                }
                TailStep::Commit(TailCommit { entries, part, is_last_part, cursor }) => {
                    (cursor, session.send(entries, part == 0 && is_last_part).await? && is_last_part)
                }
                TailStep::End(end) => (last_end.insert(end).cursor.clone(), true),
            };
            if Instant::now() >= next_heartbeat {
                session.open_all().await?;
                session.publisher.checkpoint(&cursor, last_end.as_ref(), true).await?;
                if saved.as_ref() != Some(&cursor) {
                    lease.save(&cursor).await?;
                    saved = Some(cursor.clone());
                }
                next_heartbeat = Instant::now() + HEARTBEAT;
            } else if announce {
                session.publisher.checkpoint(&cursor, last_end.as_ref(), false).await?;
            }
            if is_end {
                if Instant::now() >= next_check {
                    session.publisher.check_channels().await?;
                    next_check = Instant::now() + CHANNEL_CHECK;
                }
                let _ = tokio::time::timeout_at(next_heartbeat, tail.rest()).await;
            }
        }
    }
}

/// One turn as the active relay.
struct Session<'a, DB: Dialect> {
    relay: &'a Relay<DB>,
    publisher: Publisher<'a>,
    start: Cursor,
}

impl<DB: Dialect> Session<'_, DB> {
    async fn open_all(&mut self) -> Result<()> {
        let stores = match &self.relay.stores[..] {
            [] => self.relay.database.stores().await?.into_iter().map(|store| store.name).collect(),
            named => named.to_vec(),
        };
        for store in stores {
            self.open(&store).await?;
        }
        Ok(())
    }

    /// Followers get a reset unless this turn starts no later than what they were last told, in
    /// the same log. The saved cursor cannot tell that: it is restored along with the database.
    async fn open(&mut self, store: &str) -> Result<()> {
        if !self.publisher.is_open(store)
            && let Some(told) = self.publisher.open(store).await?
            && !Tail::leads_to(self.relay.database.shared(), &self.start, &told).await?
        {
            self.publisher.reset(Some(store));
        }
        Ok(())
    }

    /// Whether a reset is now due.
    async fn send(&mut self, entries: Vec<Entry>, whole: bool) -> Result<bool> {
        let mut any_reset = false;
        for entries in by_store(entries) {
            let store = entries[0].store();
            self.open(store).await?;
            let (reset, deltas) = split_at_reset(&entries);
            self.publisher.send_commit(store, deltas, whole).await?;
            if reset || !whole {
                self.publisher.reset(Some(store));
            }
            any_reset |= self.publisher.is_reset_due(store);
        }
        Ok(any_reset)
    }
}

impl<DB: Dialect> fmt::Debug for Relay<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").field("name", &self.name).field("stores", &self.stores).finish_non_exhaustive()
    }
}
