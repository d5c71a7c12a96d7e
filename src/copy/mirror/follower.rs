//! Keeps a mirror's working copy up to date, and publishes it.
//!
//! The invariant: what is published is a state that the database had, or an error. The copy is such a state
//! after a snapshot, and after an exact end of the log. In between, and
//! while it loads afresh, readers have the last one, for as long as that is within `max_staleness`.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::Mirror;
use super::handle::Published;
use super::snapshot::State;
use super::table::AnyTable;
use crate::copy::copier::{Copier, CopyStep};
use crate::copy::snapshot::Snapshot;
use crate::database::Database;
use crate::engine::Dialect;
use crate::model::{Entry, Kind, ParticipantId, RawDelta, by_store, last_of_each_key};
use crate::task::Backoff;
use crate::{Checkpoint, Error, Result, task};

/// Rows of a snapshot that are applied at a time.
const AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub max_rows: u64,
    pub max_staleness: Duration,
}

pub(super) struct Follower<DB: Dialect> {
    database: Database<DB>,
    id: ParticipantId,
    tables: Vec<Box<dyn AnyTable<DB>>>,
    limits: Limits,
    published: Arc<Published>,
    copier: Copier<DB>,
    has_unpublished_changes: bool,
}

fn names_of<DB: Dialect>(tables: &[Box<dyn AnyTable<DB>>]) -> Vec<String> {
    tables.iter().map(|table| table.store().to_owned()).collect()
}

impl<DB: Dialect> Follower<DB> {
    pub async fn start(
        database: Database<DB>,
        id: ParticipantId,
        tables: Vec<Box<dyn AnyTable<DB>>>,
        limits: Limits,
    ) -> Result<Mirror> {
        let published = Arc::new(Published::new(names_of(&tables).join(", "), limits.max_staleness));
        let copier = Copier::new(database.shared(), names_of(&tables), None, limits.max_staleness / 2);
        let ended = database.shared().progress.ended.clone();
        if ended.is_cancelled() {
            return Err(Error::invalid("the database has been shut down"));
        }
        let shared = Arc::clone(database.shared());
        let mut follower = Self {
            database,
            id,
            tables,
            limits,
            published: Arc::clone(&published),
            copier,
            has_unpublished_changes: false,
        };
        follower.load().await?;
        published.latest()?;
        let task = task::spawn(async move { _ = ended.run_until_cancelled(follower.follow()).await })?;
        // A long load is stale by the time that it ends.
        if !published.progress.is_within(limits.max_staleness / 2) {
            let now = Instant::now();
            let _ =
                tokio::time::timeout(limits.max_staleness, published.progress.wait_until(|at| at.as_of > now)).await;
        }
        Ok(Mirror::new(published, task, &shared.caches))
    }

    async fn follow(mut self) {
        let mut backoff = Backoff::new();
        while !self.database.pool().is_closed() {
            match self.read_round().await {
                Ok(read_began) => {
                    backoff = Backoff::new();
                    tokio::select! {
                        () = self.copier.rest() => {}
                        () = self.published.progress.until_wanted_after(read_began) => {}
                    }
                }
                Err(error) => {
                    // A refusal will not pass by itself, so readers are told at once.
                    if error.kind() == Kind::Invalid {
                        self.published.set(Err(error.clone()));
                        self.published.is_refused.send_replace(true);
                        self.copier.start_over();
                    }
                    self.published.progress.interrupt(error);
                    backoff.wait().await;
                }
            }
        }
    }

    /// Reads to the end of the log, and tells when the last read began.
    async fn read_round(&mut self) -> Result<Instant> {
        loop {
            match self.copier.next().await? {
                CopyStep::SnapshotNeeded => self.load().await?,
                CopyStep::Commit(commit) => {
                    self.apply(commit.entries).await.inspect_err(|_| self.copier.start_over())?
                }
                CopyStep::End { at, is_exact: false } if self.is_well_within_bound() => return Ok(at.as_of),
                CopyStep::End { at, is_exact: true } => {
                    self.publish(at.clone());
                    return Ok(at.as_of);
                }
                CopyStep::End { .. } => self.copier.start_over(),
            }
        }
    }

    /// Rounds that are too large for one snapshot may never end exactly. Past this, loading afresh is the surer way.
    fn is_well_within_bound(&self) -> bool {
        self.published.progress.is_within(self.limits.max_staleness / 2)
    }

    async fn load(&mut self) -> Result<()> {
        self.tables.iter_mut().for_each(|table| table.clear());
        let snapshot = Snapshot::take(self.database.shared(), &names_of(&self.tables)).await;
        // The store's own refusal tells more.
        self.tables.iter().try_for_each(|table| table.ensure_fits(&self.database))?;
        let (mut snapshot, mut room) = (snapshot?, self.limits.max_rows);
        for table in &self.tables {
            let rows = snapshot.count(table.store(), room.saturating_add(1)).await?;
            room = room.checked_sub(rows).ok_or_else(|| {
                let why = format!(
                    "the mirror's tables have more than {} rows: raise `max_rows`, or use a store",
                    self.limits.max_rows
                );
                Error::invalid(why).in_store(table.store())
            })?;
        }
        for table in &mut self.tables {
            let store = table.store().to_owned();
            let mut batches = snapshot.rows(&store, false).try_ready_chunks(AT_ONCE);
            while let Some(rows) = batches.next().await {
                table.apply(&Vec::from_iter(&rows.map_err(|failed| failed.1)?)).await?;
            }
        }
        self.has_unpublished_changes = true;
        self.copier.resume_after(snapshot.at.clone(), snapshot.schemas);
        // `catch_up` did not wait while it was refused, so only the end of a round that begins now will do.
        if !self.published.is_refused.send_replace(false) {
            self.publish(snapshot.at);
        }
        Ok(())
    }

    async fn apply(&mut self, entries: Vec<Entry>) -> Result<()> {
        self.has_unpublished_changes = true;
        for entries in by_store(entries) {
            // A change whose value is gone is left out. No state is published until its key's next one has come.
            let known = entries
                .iter()
                .filter_map(Entry::change)
                .filter_map(|(delta, missing)| missing.is_none().then_some(delta));
            let changes: Vec<&RawDelta> = last_of_each_key(known);
            for table in self.tables.iter_mut().filter(|table| table.store() == entries[0].store()) {
                table.apply(&changes).await?;
            }
        }
        // A new snapshot tells whether that lasts, and frees the memory.
        if self.tables.iter().map(|table| table.len() as u64).sum::<u64>() > self.limits.max_rows {
            self.copier.start_over();
        }
        Ok(())
    }

    fn publish(&mut self, at: Checkpoint) {
        if std::mem::take(&mut self.has_unpublished_changes) {
            let tables = self.tables.iter().map(|table| table.publish()).collect::<Result<_>>();
            self.published.set(tables.map(|tables| State { mirror: self.id, tables }));
        }
        // Last, so that whoever waits for a receipt finds its commit.
        self.published.progress.reach(at);
    }
}

/// However it stops, by a panic too, readers must not go on with its last state.
impl<DB: Dialect> Drop for Follower<DB> {
    fn drop(&mut self) {
        self.published.progress.end();
    }
}
