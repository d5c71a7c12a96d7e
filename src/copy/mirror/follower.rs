//! Keeps a mirror's working copy up to date, and publishes it.
//!
//! The invariant: what is published is a state that the database had, or an error. The copy is such a state
//! after a snapshot, and at a checkpoint. In between, and
//! while it loads afresh, readers have the last one, for as long as that is within `max_staleness`.

use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::Mirror;
use super::handle::Published;
use super::snapshot::MirrorState;
use super::table::AnyTable;
use crate::copy::copier::Copier;
use crate::engine::Dialect;
use crate::hub::{EventSource, Retrying};
use crate::model::{Entry, Event, Kind, ParticipantId, RawDelta, by_store, last_of_each_key};
use crate::{Checkpoint, Error, Result, task};

/// Rows of a snapshot that are applied at a time.
const AT_ONCE: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub max_rows: u64,
    pub max_staleness: Duration,
}

/// What a mirror copies.
pub(crate) trait Original: EventSource + 'static {
    /// After a reset, fills the empty tables with every row, and tells where those stand.
    fn load(
        &mut self,
        tables: &mut [Box<dyn AnyTable>],
        max_rows: u64,
    ) -> impl Future<Output = Result<Checkpoint>> + Send;

    /// Has the next event be a reset.
    fn start_over(&mut self);
}

impl<DB: Dialect> Original for Copier<DB> {
    async fn load(&mut self, tables: &mut [Box<dyn AnyTable>], max_rows: u64) -> Result<Checkpoint> {
        let (mut snapshot, mut room) = (self.take_snapshot()?, max_rows);
        tables.iter().try_for_each(|table| table.ensure_fits())?;
        for table in &*tables {
            let rows = snapshot.count(table.store(), room.saturating_add(1)).await?;
            room = room.checked_sub(rows).ok_or_else(|| {
                let why =
                    format!("the mirror's tables have more than {max_rows} rows: raise `max_rows`, or use a store");
                Error::invalid(why).in_store(table.store())
            })?;
        }
        for table in tables {
            let store = table.store().to_owned();
            let mut batches = snapshot.rows(&store, false).try_ready_chunks(AT_ONCE);
            while let Some(rows) = batches.next().await {
                table.apply(&Vec::from_iter(&rows.map_err(|failed| failed.1)?)).await?;
            }
        }
        self.resume_after(snapshot.at.clone(), snapshot.schemas);
        Ok(snapshot.at)
    }

    fn start_over(&mut self) {
        self.start_over();
    }
}

pub(crate) struct MirrorFollower<S> {
    id: ParticipantId,
    tables: Vec<Box<dyn AnyTable>>,
    max_rows: u64,
    published: Arc<Published>,
    events: Retrying<S>,
    has_unpublished_changes: bool,
}

pub(super) fn names_of(tables: &[Box<dyn AnyTable>]) -> Vec<String> {
    tables.iter().map(|table| table.store().to_owned()).collect()
}

impl<S: Original> MirrorFollower<S> {
    /// The original's first event is a reset.
    pub async fn start(
        original: S,
        id: ParticipantId,
        tables: Vec<Box<dyn AnyTable>>,
        Limits { max_rows, max_staleness }: Limits,
        ended: CancellationToken,
    ) -> Result<Mirror> {
        if ended.is_cancelled() {
            return Err(Error::invalid("the database has been shut down"));
        }
        let published = Arc::new(Published::new(names_of(&tables).join(", "), max_staleness));
        let events = Retrying::new(original, Some(Arc::clone(&published.progress)));
        let mut follower =
            Self { id, tables, max_rows, published: Arc::clone(&published), events, has_unpublished_changes: false };
        let first = follower.events.source.next().await;
        follower.take(first).await?;
        published.latest()?;
        let task = task::spawn(async move { _ = ended.run_until_cancelled(follower.follow()).await })?;
        // A long load is stale by the time that it ends.
        if !published.progress.is_within(max_staleness / 2) {
            let now = Instant::now();
            let _ = tokio::time::timeout(max_staleness, published.progress.wait_until(|at| at.as_of > now)).await;
        }
        Ok(Mirror::new(published, task))
    }

    async fn follow(mut self) {
        while let Some(event) = self.events.next().await {
            let Err(error) = self.take(event).await else { continue };
            // A refusal will not pass by itself, so readers are told at once.
            if error.kind() == Kind::Invalid {
                self.published.set(Err(error.clone()));
                self.published.is_refused.send_replace(true);
                self.events.source.start_over();
            }
            self.published.progress.interrupt(error);
            self.events.back_off();
        }
    }

    async fn take(&mut self, event: Result<Event>) -> Result<()> {
        match event {
            Ok(Event::Reset(_)) => self.load().await?,
            Ok(Event::Commit(commit)) => {
                self.apply(commit.entries).await.inspect_err(|_| self.events.source.start_over())?
            }
            Ok(Event::Checkpoint(at)) => self.publish(at),
            // A store's own refusal tells more.
            Err(error) => return self.tables.iter().try_for_each(|table| table.ensure_fits()).and(Err(error)),
        }
        Ok(())
    }

    async fn load(&mut self) -> Result<()> {
        self.tables.iter_mut().for_each(|table| table.clear());
        let at = self.events.source.load(&mut self.tables, self.max_rows).await?;
        self.has_unpublished_changes = true;
        // `catch_up` did not wait while it was refused, so only the end of a round that begins now will do.
        if !self.published.is_refused.send_replace(false) {
            self.publish(at);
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
        if self.tables.iter().map(|table| table.len() as u64).sum::<u64>() > self.max_rows {
            self.events.source.start_over();
        }
        Ok(())
    }

    fn publish(&mut self, at: Checkpoint) {
        if std::mem::take(&mut self.has_unpublished_changes) {
            let tables = self.tables.iter().map(|table| table.publish()).collect::<Result<_>>();
            self.published.set(tables.map(|tables| MirrorState { mirror: self.id, tables }));
        }
        // Last, so that whoever waits for a receipt finds its commit.
        self.published.progress.reach(at);
    }
}

/// However it stops, by a panic too, readers must not go on with its last state.
impl<S> Drop for MirrorFollower<S> {
    fn drop(&mut self) {
        self.published.progress.end();
    }
}
