//! One reader of the log, and the publisher that it feeds.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::publisher::Publisher;
use crate::capture::{ChangeLog, Purpose, Tail};
use crate::engine::Dialect;
use crate::hub::EventSource;
use crate::model::{Entry, Event, RawCommit, by_store, split_at_reset};
use crate::{Checkpoint, Cursor, Result};

/// How often every store gets a checkpoint.
const HEARTBEAT: Duration = Duration::from_millis(500);

pub(super) struct RelaySession<'a, DB: Dialect> {
    log: &'a Arc<ChangeLog<DB>>,
    /// None means all.
    stores: Vec<String>,
    tail: Tail<DB>,
    pub publisher: Publisher<'a>,
    start: Cursor,
    last_end: Option<Checkpoint>,
    next_heartbeat: Instant,
}

pub(super) struct Relayed {
    pub is_end: bool,
    /// After a heartbeat, a place that a successor may start from.
    pub to_save: Option<Cursor>,
}

pub(super) fn tail<DB: Dialect>(log: &Arc<ChangeLog<DB>>, stores: &[String], from: Option<Cursor>) -> Tail<DB> {
    Tail::new(&log.inspector, Purpose::Broker, stores.to_vec(), from)
}

impl<'a, DB: Dialect> RelaySession<'a, DB> {
    pub fn new(
        log: &'a Arc<ChangeLog<DB>>,
        stores: Vec<String>,
        mut publisher: Publisher<'a>,
        start: Cursor,
        tail: Tail<DB>,
    ) -> Self {
        publisher.start_at(start.clone());
        Self { log, stores, tail, publisher, start, last_end: None, next_heartbeat: Instant::now() }
    }

    /// Publishes the log's next step.
    pub async fn step(&mut self) -> Result<Relayed> {
        let step = self.tail.next().await?;
        let is_end = matches!(step, Event::Checkpoint(_));
        let (cursor, announce) = match step {
            Event::Reset(fresh) => {
                self.publisher.reset(None);
                (fresh, true)
            }
            Event::Commit(RawCommit { entries, part, is_last_part, cursor }) => {
                (cursor, self.send(entries, part == 0 && is_last_part).await? && is_last_part)
            }
            Event::Checkpoint(end) => (self.last_end.insert(end).cursor.clone(), true),
        };
        let is_heartbeat = Instant::now() >= self.next_heartbeat;
        if is_heartbeat {
            self.open_all().await?;
        }
        if is_heartbeat || announce {
            self.publisher.checkpoint(&cursor, self.last_end.as_ref(), is_heartbeat).await?;
        }
        if !is_heartbeat {
            return Ok(Relayed { is_end, to_save: None });
        }
        self.next_heartbeat = Instant::now() + HEARTBEAT;
        // A successor must see that a store is behind, and `leads_to` cannot tell two places in one round apart.
        let last_end = || self.last_end.as_ref().map(|end| end.cursor.clone());
        Ok(Relayed { is_end, to_save: if self.publisher.has_any_aside() { last_end() } else { Some(cursor) } })
    }

    /// Waits, after the log's end, for more or for the next heartbeat.
    pub async fn rest(&mut self) {
        let _ = tokio::time::timeout_at(self.next_heartbeat, self.tail.rest()).await;
    }

    pub async fn open_all(&mut self) -> Result<()> {
        let stores = match &self.stores[..] {
            [] => self.log.runner.stores().await?.into_iter().map(|store| store.name).collect(),
            named => named.to_vec(),
        };
        for store in stores {
            self.open(&store).await?;
        }
        Ok(())
    }

    /// This session must start no later than what the store's followers were last told, in the same log. The saved
    /// cursor cannot tell that: it is restored along with the database, and it passes stores that are set aside.
    async fn open(&mut self, store: &str) -> Result<()> {
        if self.publisher.knows(store) {
            return Ok(());
        }
        let told = match self.publisher.open(store).await {
            Ok(Some(told)) => told,
            Ok(None) => return Ok(()),
            Err(error) => return self.publisher.fail(store, error).await,
        };
        let log = &self.log;
        if !Tail::leads_to(&log.runner, &self.start, &told).await? {
            let log_goes_on_from_there = Tail::leads_to(&log.runner, &told, &told).await?;
            if log_goes_on_from_there {
                self.publisher.set_aside(store, None);
            } else {
                self.publisher.reset(Some(store));
            }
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
