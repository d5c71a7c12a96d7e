//! The change stream that begins with a snapshot, and takes another in place of any reset.
//!
//! A snapshot is a `Reset`, and then its rows as the parts of one commit. From its last part on, each cursor
//! is marked with the stores that the consumer now has whole. Only such a cursor resumes without a snapshot.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::sync::mpsc;

use super::copier::{Copier, CopyStep};
use super::scan::Schemas;
use super::snapshot::Snapshot;
use super::spool::Spool;
use super::{LogEvent, LoggedCommit};
use crate::capture::TailCommit;
use crate::database::Database;
use crate::engine::Dialect;
use crate::task::Backoff;
use crate::{Checkpoint, Cursor, Result, task};

enum State {
    /// A snapshot has been read, and none of it given.
    Resetting(Spool, Checkpoint, Schemas),
    /// With the number of its next part.
    GivingRows(Spool, Checkpoint, Schemas, u32),
    Following,
    /// The log has been read to its end.
    Resting,
    Failed,
}

struct Reader<DB: Dialect> {
    database: Database<DB>,
    stores: Vec<String>,
    /// The cursors' mark.
    copy_of: u64,
    copier: Copier<DB>,
    state: State,
    /// The cursor of the last event, if that was a checkpoint.
    checkpoint: Option<Cursor>,
    backoff: Backoff,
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

pub(crate) async fn open<DB: Dialect>(
    database: Database<DB>,
    stores: Vec<String>,
    after: Option<Cursor>,
) -> Result<BoxStream<'static, Result<LogEvent<DB>>>> {
    let copy_of = mark_of(&stores);
    let after = after.filter(|after| after.copy_of == Some(copy_of));
    // With no commit after it, DDL leaves a past state, and its reset comes by the log.
    let copier = Copier::new(database.shared(), stores.clone(), after, Duration::MAX);
    let mut reader = Reader {
        database,
        stores,
        copy_of,
        copier,
        state: State::Following,
        checkpoint: None,
        backoff: Backoff::new(),
    };
    if reader.copier.needs_snapshot() {
        reader.state = reader.take_snapshot().await?;
    }
    // On a task, so that a read ends even if the caller stops polling. It waits only between reads.
    let (sender, mut events) = mpsc::channel(1);
    let task = task::spawn(async move {
        while let Ok(room) = sender.reserve().await
            && let Some(event) = reader.next().await
        {
            room.send(event);
        }
    })?;
    let events = futures::stream::poll_fn(move |cx| {
        let _stops_with_the_stream = &task;
        events.poll_recv(cx)
    });
    Ok(events.boxed())
}

impl<DB: Dialect> Reader<DB> {
    async fn next(&mut self) -> Option<Result<LogEvent<DB>>> {
        while !self.database.pool().is_closed() {
            if let Some(event) = self.step().await.transpose() {
                return Some(event);
            }
        }
        None
    }

    /// An error leaves the state `Failed`.
    async fn step(&mut self) -> Result<Option<LogEvent<DB>>> {
        let event;
        (self.state, event) = match std::mem::replace(&mut self.state, State::Failed) {
            State::Resetting(spool, at, schemas) => {
                let reset = LogEvent::Reset(at.cursor.clone());
                (State::GivingRows(spool, at, schemas, 0), Some(reset))
            }
            State::GivingRows(spool, at, schemas, part) => {
                let (entries, rest) = spool.pop().await?;
                let commit = TailCommit { entries, part, is_last_part: rest.is_none(), cursor: at.cursor.clone() };
                match rest {
                    Some(rest) => (State::GivingRows(rest, at, schemas, part + 1), Some(self.event_of(commit, None))),
                    None => {
                        self.copier.resume_after(at, schemas);
                        (State::Following, Some(self.event_of(commit, Some(self.copy_of))))
                    }
                }
            }
            State::Following => match self.copier.next().await? {
                CopyStep::SnapshotNeeded => (self.take_snapshot().await?, None),
                CopyStep::Commit(commit) => (State::Following, Some(self.event_of(commit, Some(self.copy_of)))),
                CopyStep::End { is_exact: false, .. } => (State::Resting, None),
                CopyStep::End { at, .. } => {
                    self.backoff = Backoff::new();
                    let is_news = self.checkpoint.replace(at.cursor.clone()).as_ref() != Some(&at.cursor);
                    (State::Resting, is_news.then(|| LogEvent::Checkpoint(at.cursor.as_copy_of(Some(self.copy_of)))))
                }
            },
            State::Resting => {
                self.copier.rest().await;
                (State::Following, None)
            }
            State::Failed => {
                self.backoff.wait().await;
                (State::Following, None)
            }
        };
        Ok(event)
    }

    async fn take_snapshot(&mut self) -> Result<State> {
        let snapshot = Snapshot::take(self.database.shared(), &self.stores).await?;
        let (at, schemas) = (snapshot.at.clone(), snapshot.schemas.clone());
        Ok(State::Resetting(Spool::of(snapshot).await?, at, schemas))
    }

    fn event_of(&mut self, commit: TailCommit, copy_of: Option<u64>) -> LogEvent<DB> {
        self.checkpoint = None;
        let commit = TailCommit { cursor: commit.cursor.as_copy_of(copy_of), ..commit };
        LogEvent::Commit(LoggedCommit::new(Arc::clone(self.database.shared()), commit))
    }
}
