//! Reads the log for a copy of some stores, and tells when only a snapshot can keep the copy right.
//!
//! The invariant: after an `End` that `is_exact`, a copy that has taken every step holds a state that the
//! database had. A snapshot is needed at the start, after a reset, and if a value cannot be fetched.
//!
//! A value that is not logged is read from its table. If the key has changed again by then, that value is
//! gone, and the key is *owed* until the later change comes. No end is exact while a key is owed.

use std::sync::Arc;

use foldhash::HashSet;

use super::{Entry, Missing, Tail, TailCommit, TailStep, Wanted};
use crate::sql::Dialect;
use crate::sql::adopted::Schemas;
use crate::sql::database::shared::Shared;
use crate::{Checkpoint, Cursor, Result};

pub(in crate::sql) enum CopyStep {
    /// It repeats until `resume_after` is called.
    SnapshotNeeded,
    Commit(TailCommit),
    /// Everything has been read.
    End {
        at: Checkpoint,
        is_exact: bool,
    },
}

pub(in crate::sql) struct Copier<DB: Dialect> {
    shared: Arc<Shared<DB>>,
    tail: Tail<DB>,
    needs_snapshot: bool,
    /// Stores and keys.
    owed: HashSet<(String, String)>,
}

impl<DB: Dialect> Copier<DB> {
    /// `after` is where the copy stands, if there is one.
    pub fn new(shared: &Arc<Shared<DB>>, stores: Vec<String>, after: Option<Cursor>) -> Self {
        let (shared, needs_snapshot) = (Arc::clone(shared), after.is_none());
        Self {
            tail: Tail::new(Arc::clone(&shared), Wanted::Copied(stores), after),
            shared,
            needs_snapshot,
            owed: HashSet::default(),
        }
    }

    pub fn needs_snapshot(&self) -> bool {
        self.needs_snapshot
    }

    pub fn start_over(&mut self) {
        self.needs_snapshot = true;
    }

    /// The copy has been replaced by a snapshot that stands here.
    pub fn resume_after(&mut self, snapshot: Cursor) {
        (self.needs_snapshot, self.owed) = (false, HashSet::default());
        self.tail.skip_to(snapshot);
    }

    pub async fn next(&mut self) -> Result<CopyStep> {
        while !self.needs_snapshot {
            match self.tail.next().await? {
                TailStep::Commit(commit) if commit.entries.iter().all(|entry| self.can_follow(entry)) => {
                    return Ok(CopyStep::Commit(commit));
                }
                TailStep::Commit(_) | TailStep::Reset(_) => self.start_over(),
                TailStep::End(at) => return Ok(CopyStep::End { at, is_exact: self.owed.is_empty() }),
            }
        }
        Ok(CopyStep::SnapshotNeeded)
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

    /// Looks for DDL now, which the log may not tell for a second more.
    pub async fn has_schemas(&mut self, schemas: &Schemas) -> Result<bool> {
        let home = &self.shared.home;
        Ok(schemas.is_empty()
            || self.tail.connection.in_snapshot(async |tx| schemas.still_hold::<DB>(tx, home).await).await?)
    }

    /// Waits, after an `End`, until there may be more to read. Cancel safe.
    pub async fn rest(&mut self) {
        self.tail.rest().await;
    }
}
