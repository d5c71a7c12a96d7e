//! Events that begin with a snapshot, and have another in place of any reset.
//!
//! A snapshot is a `Reset`, and then its rows as the parts of one commit. From its last part on, each cursor
//! is marked with the stores that the consumer now has whole. Only such a cursor resumes without a snapshot.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use super::copier::Copier;
use super::scan::Schemas;
use super::spool::Spool;
use crate::engine::Dialect;
use crate::hub::EventSource;
use crate::model::{Event, RawCommit};
use crate::schema::Inspector;
use crate::{Checkpoint, Cursor, Result};

pub(super) struct SnapshotFirst<DB: Dialect> {
    copier: Copier<DB>,
    /// The cursors' mark.
    copy_of: u64,
    /// Read by `open`, and not given yet.
    first: Option<Event>,
    rows: Option<SpooledSnapshot>,
}

/// The rows of a snapshot that are still to be given.
struct SpooledSnapshot {
    spool: Spool,
    at: Checkpoint,
    schemas: Schemas,
    next_part: u32,
}

/// The same in every release.
fn mark_of(stores: &[String]) -> u64 {
    let mut hash = fnv::FnvHasher::default();
    for name in BTreeSet::from_iter(stores) {
        hash.write(name.as_bytes());
        hash.write(&[0]);
    }
    hash.finish()
}

impl<DB: Dialect> SnapshotFirst<DB> {
    pub async fn open(inspector: &Arc<Inspector<DB>>, stores: Vec<String>, after: Option<Cursor>) -> Result<Self> {
        let copy_of = mark_of(&stores);
        // With no commit after it, DDL leaves a past state, and its reset comes by the log.
        let copier =
            Copier::new(inspector, stores, after.filter(|after| after.copy_of == Some(copy_of)), Duration::MAX);
        let mut events = Self { copier, copy_of, first: None, rows: None };
        if events.copier.needs_snapshot() {
            events.first = Some(events.next().await?);
        }
        Ok(events)
    }

    async fn next_part(&mut self, rows: SpooledSnapshot) -> Result<Event> {
        let SpooledSnapshot { spool, at, schemas, next_part: part } = rows;
        let (entries, rest) = spool.pop().await?;
        let commit = RawCommit { entries, part, is_last_part: rest.is_none(), cursor: at.cursor.clone() };
        match rest {
            Some(spool) => self.rows = Some(SpooledSnapshot { spool, at, schemas, next_part: part + 1 }),
            None => self.copier.resume_after(at, schemas),
        }
        Ok(Event::Commit(commit))
    }
}

impl<DB: Dialect> EventSource for SnapshotFirst<DB> {
    async fn next(&mut self) -> Result<Event> {
        if let Some(first) = self.first.take() {
            return Ok(first);
        }
        let mut event = match self.rows.take() {
            Some(rows) => self.next_part(rows).await?,
            None => self.copier.next().await?,
        };
        if matches!(event, Event::Reset(_)) {
            let snapshot = self.copier.take_snapshot()?;
            let (at, schemas) = (snapshot.at.clone(), snapshot.schemas.clone());
            self.rows = Some(SpooledSnapshot { spool: Spool::of(snapshot).await?, at, schemas, next_part: 0 });
        }
        let cursor = event.cursor_mut();
        *cursor = cursor.as_copy_of(self.rows.is_none().then_some(self.copy_of));
        Ok(event)
    }

    async fn rest(&mut self) {
        self.copier.rest().await;
    }

    fn has_ended(&self) -> bool {
        self.copier.has_ended()
    }
}
