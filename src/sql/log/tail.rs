//! Reads the log in rounds, on a connection of its own.
//!
//! A round is one statement, so it has one snapshot. Its rows are streamed, so memory follows the
//! largest commit and not the backlog.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use async_stream::try_stream;
use futures::{Stream, TryStreamExt};
use tokio::sync::watch;
use tokio::time::Instant;

use super::head::{self, Head};
use super::{Doorbell, Entry};
use crate::cursor::Position;
use crate::error::Kind;
use crate::feed::LARGEST_FOLLOWED_COMMIT;
use crate::sql::Dialect;
use crate::sql::shared::Shared;
use crate::{Checkpoint, Cursor, Error, Result};

pub(crate) enum TailStep {
    /// The server restarted, and may have lost commits that were read from its tables.
    Restarted,
    /// The log does not continue from the cursor. Reading goes on from this one.
    Reset(Cursor),
    /// A commit, or a part of a large one. Until its last part, the cursor stays before it.
    Commit { entries: Vec<Entry>, part: u32, is_last_part: bool, cursor: Cursor },
    /// Everything has been read.
    End(Checkpoint),
}

pub(crate) struct Tail<DB: Dialect> {
    shared: Arc<Shared<DB>>,
    connection: Option<DB::Connection>,
    /// `None` starts at the end.
    cursor: Option<Cursor>,
    server_start: Option<u64>,
    doorbell: watch::Receiver<()>,
    commits_last_round: usize,
    /// How long the server may be silent. It doubles on expiry, for a backlog that is slow to sort.
    patience: Duration,
}

async fn answer<T>(question: impl Future<Output = Result<T>>, patience: &mut Duration) -> Result<T> {
    tokio::time::timeout(*patience, question).await.unwrap_or_else(|_| {
        *patience = patience.saturating_mul(2);
        Err(Error::new(Kind::Retryable, "the database did not answer a read of the change log"))
    })
}

impl<DB: Dialect> Tail<DB> {
    const PATIENCE: Duration = Duration::from_secs(15);

    pub fn new(shared: Arc<Shared<DB>>, cursor: Option<Cursor>) -> Self {
        if !shared.options.transaction_pooler {
            shared.doorbell.listen();
        }
        let doorbell = shared.doorbell.readers.subscribe();
        Self {
            shared,
            connection: None,
            cursor,
            server_start: None,
            doorbell,
            commits_last_round: 0,
            patience: Self::PATIENCE,
        }
    }

    /// Where the next round starts. With no cursor yet, takes the log's end.
    pub async fn place(&mut self) -> Result<Cursor> {
        loop {
            if let Some(cursor) = &self.cursor {
                return Ok(cursor.clone());
            }
            self.round(Vec::new()).try_for_each(|_| async { Ok(()) }).await?;
        }
    }

    /// Whether reading from `start` skips nothing that comes after `later`, in the log as it is now.
    #[cfg(any(feature = "nats", feature = "kafka"))]
    pub async fn leads_to(shared: &Shared<DB>, start: &Cursor, later: &Cursor) -> Result<bool> {
        let (start, later) = (start.position(), later.position());
        let head = Head::read(shared.run(head::query::<DB>(Some(later), None)).await?.pop())?;
        Ok(later.since().includes(&start.since()) && head.at_origin && head.continues(later))
    }

    /// Waits until there may be more to read. Cancel safe.
    pub async fn rest(&mut self) {
        if self.commits_last_round > 1 {
            tokio::time::sleep(Doorbell::PAUSE_WHEN_BUSY).await;
        }
        let _ = tokio::time::timeout(self.shared.options.poll_interval, self.doorbell.changed()).await;
    }

    /// Reads these stores' commits, or with no names all, up to the log's present end. After an
    /// error or a drop, the next round starts after the last step that was fully handled.
    pub fn round(&mut self, stores: Vec<String>) -> impl Stream<Item = Result<TailStep>> + Send + '_ {
        try_stream! {
            self.commits_last_round = 0;
            // It is put back only after a clean end, so any other closes it.
            let mut connection = match self.connection.take() {
                Some(connection) => connection,
                None => crate::sql::pool::dedicated_connection(&self.shared.pool).await?,
            };
            let pooled = self.shared.options.transaction_pooler;
            let mut at_end = false;
            while !at_end {
                if pooled {
                    answer(DB::script(&mut connection, "BEGIN".into()), &mut self.patience).await?;
                }
                self.doorbell.mark_unchanged();
                let as_of = Instant::now();
                let from = self.cursor.clone();
                let mut rows = DB::rows(&mut connection, head::query::<DB>(from.as_ref().map(Cursor::position), Some(stores.clone())));
                let head = Head::read(answer(rows.try_next(), &mut self.patience).await?)?;
                self.shared.database_id.store(head.end.database, Ordering::Relaxed);

                let mut end = None;
                if !head.at_origin {
                    head::begin_new_era(&self.shared).await?;
                } else if let Some(from) = from.as_ref().filter(|from| head.continues(from.position())) {
                    if self.server_start.is_some_and(|before| before != head.server.started) {
                        yield TailStep::Restarted;
                    }
                    self.server_start = Some(head.server.started);
                    at_end = from.position().partway.is_none();
                    let target = match &from.position().partway {
                        Some((read, _)) => Position { read: read.clone(), partway: None, ..Position::clone(from.position()) },
                        None => head.end,
                    };
                    let (mut entries, mut part, mut behind) = (Vec::new(), 0, from.clone());
                    let mut next = answer(rows.try_next(), &mut self.patience).await?;
                    while let Some(mut row) = next {
                        let commit = row.int()?;
                        entries.push(Entry::read(&mut row)?);
                        next = answer(rows.try_next(), &mut self.patience).await?;
                        let is_last_part = next.as_ref().is_none_or(|next| !next.starts_with(commit));
                        if is_last_part {
                            self.commits_last_round += 1;
                            let partway = next.is_some().then(|| (target.read.clone(), commit));
                            let read = if partway.is_some() { from.position().since() } else { target.read.clone() };
                            behind = Cursor::from(Position { read, partway, ..target.clone() });
                        }
                        if is_last_part || entries.len() == LARGEST_FOLLOWED_COMMIT {
                            yield TailStep::Commit { entries: std::mem::take(&mut entries), part, is_last_part, cursor: behind.clone() };
                            part = if is_last_part { 0 } else { part + 1 };
                            self.cursor = Some(behind.clone());
                        }
                    }
                    end = Some(Cursor::from(target));
                } else {
                    let fresh = Cursor::from(head.end);
                    if from.is_some() {
                        yield TailStep::Reset(fresh.clone());
                    }
                    (self.server_start, end, at_end) = (Some(head.server.started), Some(fresh), true);
                }
                self.cursor = end.or(from);
                // Rows that do not continue the cursor are of no use, but the connection is.
                while answer(rows.try_next(), &mut self.patience).await?.is_some() {}
                drop(rows);
                if pooled {
                    answer(DB::script(&mut connection, "COMMIT".into()), &mut self.patience).await?;
                }
                if let Some(cursor) = self.cursor.clone().filter(|_| at_end) {
                    (self.connection, self.patience) = (Some(connection), Self::PATIENCE);
                    yield TailStep::End(Checkpoint { cursor, as_of, server: Some(head.server) });
                    return;
                }
            }
        }
    }
}
