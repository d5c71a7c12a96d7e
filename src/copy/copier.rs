//! The log's events for a copy of some stores. Each reset comes with a snapshot, which replaces the copy.
//!
//! The invariant: at each checkpoint, a copy that has taken every event holds a state that the database had. That takes
//! a snapshot at the start, after any reset in the log, and if a value cannot be fetched.
//!
//! DDL can change rows and log nothing, and later commits on top of the old rows would make a state that never was.
//! So the schemas are checked once a round has been read, before any of it is given.
//!
//! A value that is not logged is read from its table. If the key has changed again by then, that value is
//! gone, and the key is *owed* until the later change comes. No checkpoint is given while a key is owed.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use tokio::time::Instant;

use super::scan::Schemas;
use super::snapshot::Snapshot;
use crate::capture::{Purpose, Tail};
use crate::engine::Dialect;
use crate::hub::EventSource;
use crate::model::{Entry, Event, Missing};
use crate::schema::Inspector;
use crate::{Checkpoint, Cursor, Error, Result};

/// What the copy's rows were read from.
enum Basis {
    /// Only a snapshot can make it right.
    Lost,
    /// It resumes from a saved cursor.
    Unknown,
    /// With when they were last seen to hold.
    Schemas(Schemas, Instant),
}

pub(crate) struct Copier<DB: Dialect> {
    inspector: Arc<Inspector<DB>>,
    stores: Vec<String>,
    tail: Tail<DB>,
    basis: Basis,
    /// How often to look for DDL while there are no commits, and how long keys may be owed.
    check_every: Duration,
    /// When the copy was last a state that the database had.
    exact_at: Instant,
    /// That of the last reset, until it is taken.
    snapshot: Option<Snapshot<DB>>,
    /// Taken from the tail, and waiting for the check of its round.
    unchecked: Option<Event>,
    /// Stores and keys.
    owed: HashSet<(String, String)>,
}

impl<DB: Dialect> Copier<DB> {
    /// `after` is where the copy stands, if there is one.
    pub fn new(
        inspector: &Arc<Inspector<DB>>,
        stores: Vec<String>,
        after: Option<Cursor>,
        check_every: Duration,
    ) -> Self {
        Self {
            basis: if after.is_some() { Basis::Unknown } else { Basis::Lost },
            tail: Tail::new(inspector, Purpose::Copy, stores.clone(), after),
            inspector: Arc::clone(inspector),
            stores,
            check_every,
            exact_at: Instant::now(),
            snapshot: None,
            unchecked: None,
            owed: HashSet::default(),
        }
    }

    pub fn needs_snapshot(&self) -> bool {
        matches!(self.basis, Basis::Lost)
    }

    pub fn start_over(&mut self) {
        self.basis = Basis::Lost;
    }

    /// The snapshot of the reset that was just given. Without `resume_after`, the next event is another reset.
    pub fn take_snapshot(&mut self) -> Result<Snapshot<DB>> {
        self.snapshot.take().ok_or_else(|| Error::invalid("no snapshot has been taken"))
    }

    /// The copy has been replaced by a snapshot that stands here, and had these schemas.
    pub fn resume_after(&mut self, snapshot: Checkpoint, schemas: Schemas) {
        self.exact_at = snapshot.as_of;
        (self.basis, self.unchecked, self.owed) = (Basis::Schemas(schemas, snapshot.as_of), None, HashSet::default());
        self.tail.skip_to(snapshot.cursor);
    }

    /// The log's next event, unless only a snapshot can keep the copy right.
    async fn next_checked(&mut self) -> Result<Option<Event>> {
        if matches!(self.basis, Basis::Unknown) {
            // Before the first round, which then has the reset for any DDL that these have been through.
            let (home, stores, now) = (&self.inspector.runner.home, &self.stores, Instant::now());
            let look = async |tx: &mut DB::Connection| Schemas::if_announced::<DB>(tx, home, stores).await;
            let schemas = self.tail.connection.in_transaction(look).await?;
            self.basis = schemas.map_or(Basis::Lost, |schemas| Basis::Schemas(schemas, now));
        }
        if !self.needs_snapshot() && self.unchecked.is_none() {
            self.unchecked = Some(self.tail.next().await?);
        }
        self.check_schemas().await?;
        Ok(self.unchecked.take().filter(|_| !self.needs_snapshot()))
    }

    /// Looks for DDL, which the log may not tell for a second more.
    async fn check_schemas(&mut self) -> Result<()> {
        let Basis::Schemas(schemas, checked) = &mut self.basis else { return Ok(()) };
        let is_due = match self.unchecked {
            Some(Event::Commit(_)) => *checked <= self.tail.polled_at(),
            _ => checked.elapsed() >= self.check_every,
        };
        if is_due && !schemas.is_empty() {
            let (home, now) = (&self.inspector.runner.home, Instant::now());
            match self.tail.connection.in_snapshot(async |tx| schemas.still_hold::<DB>(tx, home).await).await? {
                true => *checked = now,
                false => self.start_over(),
            }
        }
        Ok(())
    }

    fn can_follow(&mut self, entry: &Entry) -> bool {
        let Some((delta, missing)) = entry.change() else { return false };
        let key = || (entry.store().to_owned(), delta.key.clone());
        match missing {
            Some(Missing::Overtaken) => _ = self.owed.insert(key()),
            Some(_) => return false,
            None if self.owed.is_empty() => {}
            None => _ = self.owed.remove(&key()),
        }
        true
    }
}

impl<DB: Dialect> EventSource for Copier<DB> {
    async fn next(&mut self) -> Result<Event> {
        loop {
            match self.next_checked().await? {
                Some(Event::Commit(commit)) if commit.entries.iter().all(|entry| self.can_follow(entry)) => {
                    return Ok(Event::Commit(commit));
                }
                Some(Event::Checkpoint(at)) if self.owed.is_empty() => {
                    self.exact_at = at.as_of;
                    return Ok(Event::Checkpoint(at));
                }
                // Rounds that are too large for one snapshot may always end with keys owed, so this is not for ever.
                Some(Event::Checkpoint(_)) if self.exact_at.elapsed() <= self.check_every => {
                    if self.tail.was_idle() {
                        self.tail.rest().await;
                    }
                }
                _ => break,
            }
        }
        self.start_over();
        let snapshot = self.snapshot.insert(Snapshot::take(&self.inspector, &self.stores).await?);
        Ok(Event::Reset(snapshot.at.cursor.clone()))
    }

    async fn rest(&mut self) {
        self.tail.rest().await;
    }

    fn has_ended(&self) -> bool {
        self.tail.has_ended()
    }
}
