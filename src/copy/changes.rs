//! The resumable change stream.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use derive_where::derive_where;
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::time::Instant;

use super::snapshot_first::SnapshotFirst;
use crate::capture::{ChangeLog, Purpose, Tail};
use crate::codec::format::Age;
use crate::engine::{Dialect, validate_name};
use crate::hub::{EventSource, Hub, Retrying, of_type};
use crate::listen::{ChangeFilter, ChangeSet, Listener};
use crate::model::{Entry, Event, RawCommit, split_at_reset};
use crate::schema::Inspector;
use crate::table::{OpenStore, attachment_of};
use crate::{Commit, Cursor, Error, FlowStore, Key, Result, task};

/// The settings of a [`ChangeStream`], from [`Database::changes`](crate::Database::changes).
#[derive_where(Debug)]
#[must_use]
pub struct Changes<DB: Dialect> {
    #[derive_where(skip)]
    log: Arc<ChangeLog<DB>>,
    stores: Vec<String>,
    after: Option<Cursor>,
    with_snapshot: bool,
}

/// Whole commits, in order, at least once. Store each item's cursor once you have handled it.
///
/// It reads only as fast as it is polled, on a connection of its own, and keeps no read open while
/// it waits for you. After an error it retries by itself and loses nothing. It
/// ends when the database is shut down. `next` is cancel safe.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use = "a stream does nothing unless polled"]
pub struct ChangeStream<DB: Dialect>(BoxStream<'static, Result<LogEvent<DB>>>);

/// An item of a [`ChangeStream`].
#[derive(Debug)]
#[non_exhaustive]
pub enum LogEvent<DB: Dialect> {
    /// A commit.
    Commit(LoggedCommit<DB>),
    /// The stream has caught up, and its place has moved.
    Checkpoint(Cursor),
    /// The log was pruned past your cursor, or the database crashed, was restored or was replaced. The stream goes on
    /// from this place. Rebuild from this `Database`'s stores, which are no older than that.
    ///
    /// [With a snapshot](Changes::with_snapshot), clear your copy: every row comes next.
    Reset(Cursor),
}

impl<DB: Dialect> LogEvent<DB> {
    /// Where to resume once this is handled.
    pub fn cursor(&self) -> &Cursor {
        let (Self::Commit(LoggedCommit { cursor, .. }) | Self::Checkpoint(cursor) | Self::Reset(cursor)) = self;
        cursor
    }
}

impl<DB: Dialect> Changes<DB> {
    pub(crate) fn new(log: Arc<ChangeLog<DB>>) -> Self {
        Self { log, stores: Vec::new(), after: None, with_snapshot: false }
    }

    /// Only this store, and those named by other calls. By default, all.
    pub fn store(mut self, name: impl Into<String>) -> Self {
        self.stores.push(name.into());
        self
    }

    /// Resumes after this place. By default, or with `None`, the stream starts at the log's end.
    pub fn after(self, cursor: impl Into<Option<Cursor>>) -> Self {
        Self { after: cursor.into(), ..self }
    }

    /// Starts with every row, unless it resumes after a cursor of its own for the same stores. That is all
    /// that a search index or any other copy needs.
    ///
    /// A snapshot is a [`Reset`](LogEvent::Reset), and then the rows as the parts of one commit. The stream takes
    /// a new one in place of any reset, `TRUNCATE` or change of schema. At each
    /// [`Checkpoint`](LogEvent::Checkpoint) the copy is a state that the database had.
    ///
    /// The rows wait in a temporary file, so a slow consumer holds no transaction open.
    ///
    #[doc = with_posts!()]
    /// # use flowstore::sql::LogEvent;
    /// let scores = db.store::<String, u32>("scores").open().await?;
    /// db.auto_commit().put(&scores, "alice", 7).await?;
    ///
    /// let mut changes = db.changes().store("scores").with_snapshot().open().await?;
    /// assert!(matches!(changes.try_next().await?, Some(LogEvent::Reset(_))));
    /// let Some(LogEvent::Commit(rows)) = changes.try_next().await? else { panic!() };
    /// assert_eq!(rows.deltas(&scores).await?.deltas()[0].key(), "alice");
    /// # Ok(()) }
    /// ```
    pub fn with_snapshot(self) -> Self {
        Self { with_snapshot: true, ..self }
    }

    /// Opens the stream. It has every commit made after this returns.
    ///
    /// # Errors
    /// The database's, a bad store name, or the change log is off. With a snapshot, a store that does not exist,
    /// or a table whose capture is damaged.
    pub async fn open(self) -> Result<ChangeStream<DB>> {
        let Self { log, stores, after, with_snapshot } = self;
        log.runner.ensure_change_log()?;
        stores.iter().try_for_each(|name| validate_name(name))?;
        let ended = log.hub.progress.ended.clone();
        let events = if with_snapshot {
            let source = SnapshotFirst::open(&log.inspector, stores, after).await?;
            log_events(log, source, Start::Snapshot)
        } else {
            let mut tail = Tail::new(&log.inspector, Purpose::Stream, stores, after.clone());
            tail.place().await?;
            log_events(log, tail, Start::After(after))
        };
        Ok(ChangeStream(crate::task::stream_in_runtime(events.take_until(ended.cancelled_owned())).boxed()))
    }
}

enum Start {
    Snapshot,
    After(Option<Cursor>),
}

fn log_events<DB: Dialect>(
    log: Arc<ChangeLog<DB>>,
    source: impl EventSource + 'static,
    start: Start,
) -> BoxStream<'static, Result<LogEvent<DB>>> {
    let (is_copy, mut told) = match start {
        Start::Snapshot => (true, None),
        Start::After(cursor) => (false, cursor),
    };
    Box::pin(async_stream::stream! {
        let mut events = Retrying::new(source, None);
        while let Some((event, rest)) = read_apart(events).await {
            events = rest;
            let event = match event {
                Ok(Event::Checkpoint(at)) if told.as_ref() == Some(&at.cursor) => continue,
                Ok(Event::Checkpoint(at)) => LogEvent::Checkpoint(at.cursor),
                Ok(Event::Reset(cursor)) => LogEvent::Reset(cursor),
                Ok(Event::Commit(commit)) => LogEvent::Commit(LoggedCommit::new(Arc::clone(&log.inspector), commit)),
                Err(error) => {
                    yield Err(error);
                    continue;
                }
            };
            if !is_copy {
                bring_up_to_date(&log.hub, &event).await;
            }
            // Only a checkpoint tells a copy that it is whole, so it needs one even at a commit's own cursor.
            told = (!is_copy || matches!(event, LogEvent::Checkpoint(_))).then(|| event.cursor().clone());
            yield Ok(event);
        }
    })
}

/// Reads on a task, so that a read ends even if the caller stops polling in the middle of it.
async fn read_apart<S: EventSource + 'static>(mut events: Retrying<S>) -> Option<(Result<Event>, Retrying<S>)> {
    events.pause().await;
    let mut read = Box::pin(async move { Some((events.next().await?, events)) });
    // Most events of a backlog have been read already.
    match (&mut read).now_or_never() {
        Some(ready) => ready,
        None => task::spawn(read).ok()?.await.ok()?,
    }
}

/// After a reset the caller rebuilds from the stores, so they must be no older than the stream's new place.
async fn bring_up_to_date<DB: Dialect>(hub: &Hub, event: &LogEvent<DB>) {
    let stores = match event {
        LogEvent::Reset(_) => hub.all(),
        LogEvent::Commit(commit) => {
            let resets = commit.entries.iter().filter(|entry| entry.is_reset());
            BTreeSet::from_iter(resets.map(Entry::store)).into_iter().flat_map(|name| hub.of_store(name)).collect()
        }
        LogEvent::Checkpoint(_) => return,
    };
    let now = Instant::now();
    let catch_up = stores.iter().map(|store| async move {
        let followed = async { store.progress()?.wait_until(|at| at.as_of > now).await.ok() };
        if !matches!(tokio::time::timeout(Duration::from_secs(5), followed).await, Ok(Some(_))) {
            store.reread();
        }
    });
    futures::future::join_all(catch_up).await;
}

/// One transaction in the change log, across stores. Nothing is decoded until you ask.
///
/// A commit of more than 100,000 changes comes in parts. On SQLite, commits that were not made
/// through a [`TxContext`](crate::TxContext) may come merged with each other.
pub struct LoggedCommit<DB: Dialect> {
    inspector: Arc<Inspector<DB>>,
    entries: Vec<Entry>,
    part: u32,
    is_last_part: bool,
    cursor: Cursor,
}

impl<DB: Dialect> LoggedCommit<DB> {
    pub(crate) fn new(
        inspector: Arc<Inspector<DB>>,
        RawCommit { entries, part, is_last_part, cursor }: RawCommit,
    ) -> Self {
        Self { inspector, entries, part, is_last_part, cursor }
    }

    /// Where to resume once this is handled. Until the last part, that is before the commit.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Which part of its commit this is, from 0. After an error, a commit starts again at 0.
    pub fn part(&self) -> u32 {
        self.part
    }

    /// False if more of this commit follows.
    pub fn is_last_part(&self) -> bool {
        self.is_last_part
    }

    /// The names of the stores that it changed.
    pub fn stores(&self) -> impl Iterator<Item = &str> {
        self.entries.iter().map(Entry::store).collect::<BTreeSet<_>>().into_iter()
    }

    /// Whether it reset this store: by a `TRUNCATE`, a change of schema, or its adoption or the undoing. Its deltas came after that.
    pub fn resets(&self, store: &str) -> bool {
        self.entries.iter().any(|entry| entry.is_reset() && entry.store() == store)
    }

    /// Its changes to one store, the last for each key.
    ///
    /// # Errors
    /// A key does not decode, or the codec fails for a cause that may pass.
    pub async fn deltas<K: Key, V: Send + Sync + 'static>(&self, store: &FlowStore<K, V>) -> Result<Commit<K, V>> {
        let entries = self.entries.iter().filter(|entry| entry.store() == store.name());
        let decoded = attachment_of(store)?.format.commit(split_at_reset(entries).1, Age::Past).await?;
        decoded.error.filter(|_| decoded.incomplete).map_or(Ok(decoded.commit), Err)
    }

    /// Its changes as listeners see them, plain SQL's included.
    ///
    /// # Errors
    /// A store that passes the filter is not open on this `Database` with `record_old_values`, or
    /// was changed before that was first asked for.
    pub async fn change_set(&self, filter: &ChangeFilter) -> Result<ChangeSet> {
        let mut history = Vec::with_capacity(self.entries.len());
        'entries: for entry in self.entries.iter().filter(|entry| filter.admits_store(entry.store())) {
            for store in of_type::<OpenStore<DB::Connection>>(self.inspector.hub.of_store(entry.store())) {
                if let Some(recorded) = store.recorder.describe(entry).await? {
                    history.push(recorded);
                    continue 'entries;
                }
            }
            return Err(Error::invalid("open it with `record_old_values`, or filter it out").in_store(entry.store()));
        }
        Ok(ChangeSet::net(&history, filter, &BTreeMap::new()))
    }

    /// Gives its [`change_set`](Self::change_set) to a listener's `after_commit`, or `after` calls.
    ///
    /// # Errors
    /// As for `change_set`.
    pub async fn notify<C: Send + 'static>(&self, listener: &Listener<C>) -> Result<()> {
        listener.hear(&self.change_set(&listener.filter).await?);
        Ok(())
    }
}

impl<DB: Dialect> Stream for ChangeStream<DB> {
    type Item = Result<LogEvent<DB>>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}

impl<DB: Dialect> fmt::Debug for LoggedCommit<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoggedCommit")
            .field("changes", &self.entries.len())
            .field("cursor", &self.cursor)
            .finish_non_exhaustive()
    }
}
