//! Reads the log in rounds.
//!
//! A round takes the reader from its cursor to one snapshot of the log, its target. It gives the
//! commits that the target sees and the cursor does not, in the order of their last versions.
//!
//! | State | Its step | Next |
//! |---|---|---|
//! | `Idle` | One statement reads the head, and the round's rows if they are few. | `Idle`, or `Listing` |
//! | `Listing` | Lists the round's commits. | `Reading` |
//! | `Reading` | Reads a page of them. | `Reading`, or `Idle` |
//!
//! The invariant: every commit behind `cursor` has been given, or a reset has. A statement's rows
//! count only if a head that is no older continues the cursor. Otherwise they may have been pruned
//! or restored. After any error the reader is `Idle`, and starts again from the cursor.
//!
//! A crash can lose commits that were read, and leave the cursor's witness. So each cursor that is given names the
//! server's last recovery, and a later one is a reset. Reading then goes on from the same place, so nothing is skipped.
//!
//! While nothing is logged, mirrors and streams take the checkpoints of the process's other readers, and send no poll of their own.
//!
//! Adopted tables add two things. Before a round, a `DdlWatcher` may check them for DDL. And if the log
//! lacks a value, the round is read again in one snapshot with the table, which then has every key's last value.
//! A small backlog is read in one snapshot for the same reason: under steady writes, each round would otherwise end
//! with keys that have changed again. Nothing is given meanwhile, so a slow consumer holds no snapshot open.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::Instant;

use super::backlog::{Backlog, LONGEST_LIST, Piece};
use super::connection::LogConnection;
use super::{Fetcher, Head, Purpose, era, head, read_entry};
use crate::engine::{Dialect, LogFilter, Query, Row, Runner, Wakeups};
use crate::hub::EventSource;
use crate::model::{Entry, Event, Position, RawCommit};
use crate::schema::{DdlWatcher, Inspector};
use crate::{Checkpoint, Cursor, Result, Version};

const FETCHED_AT_ONCE: usize = 10_000;
/// Past this many names, reading every store's entries is cheaper than sending the list.
const LONGEST_FILTER: usize = 64;

enum TailState {
    Idle,
    Listing(Round),
    Reading(Round, Backlog),
}

struct Round {
    /// Where the round stands. Its `partway` has the target, and the last commit that was read.
    at: Position,
    /// Where the reader stands once the round is over.
    end: Cursor,
    filter: LogFilter,
    /// Set if the target is the log's present end, and not that of an earlier, unfinished round.
    checkpoint: Option<Checkpoint>,
}

pub(crate) struct Tail<DB: Dialect> {
    inspector: Arc<Inspector<DB>>,
    purpose: Purpose,
    /// Whose commits to read. No names stand for all. For the hub's caches, the hub says, and a change too large to deliver is a reset.
    stores: Vec<String>,
    pub(crate) connection: LogConnection<DB>,
    state: TailState,
    watcher: DdlWatcher,
    /// Read, and not given yet.
    ready: VecDeque<Event>,
    /// The place after all of `ready`. `None` starts at the end.
    cursor: Option<Cursor>,
    /// The last event that was given, if it is a checkpoint and nothing has been read since.
    resting_at: Option<Checkpoint>,
    /// For the cursors in `ready`.
    recovered_at: Option<u64>,
    server_start: Option<u64>,
    wakeups: watch::Receiver<()>,
    commits_last_round: usize,
    polled_at: Instant,
}

impl<DB: Dialect> Tail<DB> {
    pub fn new(inspector: &Arc<Inspector<DB>>, purpose: Purpose, stores: Vec<String>, cursor: Option<Cursor>) -> Self {
        if !inspector.runner.options.transaction_pooler {
            inspector.runner.wakeups.listen();
        }
        Self {
            purpose,
            stores,
            connection: LogConnection::new(&inspector.runner),
            state: TailState::Idle,
            watcher: DdlWatcher::new(),
            ready: VecDeque::new(),
            resting_at: None,
            recovered_at: cursor.as_ref().and_then(|cursor| cursor.recovered_at),
            cursor: cursor.map(|cursor| cursor.as_copy_of(None)),
            server_start: None,
            wakeups: inspector.runner.wakeups.readers.subscribe(),
            commits_last_round: 0,
            polled_at: Instant::now(),
            inspector: Arc::clone(inspector),
        }
    }

    /// Where reading starts. With no cursor yet, takes the log's end.
    pub async fn place(&mut self) -> Result<Cursor> {
        loop {
            if let Some(mut cursor) = self.cursor.clone() {
                cursor.recovered_at = self.recovered_at;
                return Ok(cursor);
            }
            self.next().await?;
        }
    }

    /// Drops what it has read, and goes on from this place.
    pub(crate) fn skip_to(&mut self, cursor: Cursor) {
        (self.recovered_at, self.resting_at) = (cursor.recovered_at, None);
        (self.state, self.ready, self.cursor) = (TailState::Idle, VecDeque::new(), Some(cursor));
    }

    /// Whether reading from `start` skips nothing that comes after `later`, in the log as it is now.
    pub async fn leads_to(runner: &Runner<DB>, start: &Cursor, later: &Cursor) -> Result<bool> {
        let (start, later) = (start.position(), later.position());
        let head = Head::read(runner.run(Head::query::<DB>(Some(later))).await?.pop())?;
        Ok(later.since().includes(&start.since()) && head.continues(later))
    }

    /// Whether the last round had no commit.
    pub fn was_idle(&self) -> bool {
        self.commits_last_round == 0
    }

    /// Every commit that has been given was made before this.
    pub(crate) fn polled_at(&self) -> Instant {
        self.polled_at
    }

    fn named(&self) -> Option<&[String]> {
        (self.purpose != Purpose::Caches).then_some(&self.stores)
    }

    fn filter(&self) -> LogFilter {
        let hub = &self.inspector.hub;
        match self.named() {
            Some(stores) => LogFilter { stores: stores.to_vec(), values_of: None },
            None if hub.dependents.wants_every_table().is_some() => {
                LogFilter { stores: Vec::new(), values_of: Some(hub.open_stores()) }
            }
            None => {
                let stores = Some(hub.open_stores()).filter(|stores| stores.len() <= LONGEST_FILTER);
                LogFilter { stores: stores.unwrap_or_default(), values_of: None }
            }
        }
    }

    async fn step(&mut self) -> Result<()> {
        self.state = match std::mem::replace(&mut self.state, TailState::Idle) {
            TailState::Idle => self.poll().await?,
            TailState::Listing(round) => self.list(round).await?,
            TailState::Reading(round, backlog) => self.read_page(round, backlog).await?,
        };
        if matches!(self.state, TailState::Idle) {
            self.connection.release_snapshot().await?;
        }
        Ok(())
    }

    async fn check_tables(&mut self) -> Result<()> {
        let Some(stores) = self.watcher.due(&self.inspector, self.named()) else { return Ok(()) };
        let reads_catalog =
            self.purpose == Purpose::Caches && self.inspector.hub.dependents.wants_every_table().is_some();
        let check = async |tx: &mut DB::Connection| {
            if reads_catalog {
                self.inspector.read_catalog(tx).await?;
            }
            self.watcher.check(tx, &self.inspector, &stores).await
        };
        // Not in one snapshot: if it waited for a restore, it would find our tables empty, and nothing adopted.
        let mut unlogged = self.connection.in_transaction(check).await?;
        unlogged.retain(|found| found.state.logging.is_adopted);
        if let Some(cursor) = self.cursor.clone().filter(|_| !unlogged.is_empty()) {
            let entries = unlogged.into_iter().map(|found| Entry::Reset {
                store: found.state.store.clone(),
                version: Version::new(0),
                is_truncation: false,
            });
            self.queue(RawCommit { entries: entries.collect(), part: 0, is_last_part: true, cursor });
        }
        Ok(())
    }

    /// Gives the head, and the round's commits if they are few.
    async fn read_round(
        &mut self,
        poll: impl Fn() -> Query,
        filter: &LogFilter,
    ) -> Result<(Head, Vec<Piece>, Vec<Entry>)> {
        let mut round = divide::<DB>(self.connection.quick_rows(&poll).await?, filter)?;
        if round.0.has_backlog {
            self.connection.hold_snapshot().await?;
            round = divide::<DB>(self.connection.rows(poll()).await?, filter)?;
        }
        let fetcher = Fetcher::new(&self.inspector, self.purpose);
        if !round.2.iter().any(|entry| fetcher.wants(entry)) {
            return Ok(round);
        }
        let again = async |tx: &mut DB::Connection| {
            let (head, pieces, mut entries) = divide::<DB>(poll().all::<DB>(tx).await?, filter)?;
            fetcher.fill(tx, &mut entries).await?;
            Ok((head, pieces, entries))
        };
        self.connection.in_snapshot(again).await
    }

    async fn poll(&mut self) -> Result<TailState> {
        self.check_tables().await?;
        self.wakeups.mark_unchanged();
        self.commits_last_round = 0;
        // Taken before the names, so that a checkpoint later than a store's opening includes it.
        let as_of = Instant::now();
        let filter = self.filter();
        let from = self.cursor.clone();
        let from = from.as_ref().map(Cursor::position);
        let poll = || {
            DB::poll_log(
                from.map(head::witness_of).unwrap_or_default(),
                from.map(|from| head::unread(from, filter.clone())),
            )
        };
        let recovered_at = self.connection.recovered_at().await?;
        let (head, pieces, entries) = self.read_round(poll, &filter).await?;
        self.polled_at = Instant::now();
        if self.server_start.replace(head.server.started).is_some_and(|then| then != head.server.started) {
            self.connection.forget_server();
            return Ok(TailState::Idle);
        }
        self.inspector.runner.database_id.store(head.end.database, Ordering::Relaxed);
        if head.is_foreign {
            self.connection.release_snapshot().await?;
            era::begin_new_era(&self.inspector.runner).await?;
            return Ok(TailState::Idle);
        }

        let checkpoint = Checkpoint { cursor: head.end.clone().into(), as_of, server: head.server };
        let has_crashed =
            std::mem::replace(&mut self.recovered_at, recovered_at).is_some_and(|then| Some(then) != recovered_at);
        let Some(from) = from.filter(|from| head.continues(from)) else {
            self.watcher.hurry();
            self.ready.extend(from.map(|_| Event::Reset(checkpoint.cursor.clone())));
            return Ok(self.finish(checkpoint.cursor.clone(), Some(checkpoint)));
        };
        if has_crashed {
            self.ready.push_front(Event::Reset(from.clone().into()));
        }
        let mut round = Round::new(from, checkpoint, filter);
        if head.has_backlog {
            return Ok(TailState::Listing(round));
        }
        self.give(&mut round, pieces, entries, true);
        Ok(self.finish(round.end, round.checkpoint))
    }

    async fn list(&mut self, round: Round) -> Result<TailState> {
        let list = DB::list_log(head::unread(&round.at, round.filter.clone()), LONGEST_LIST as u64);
        let backlog = Backlog::read(self.connection.rows(list).await?, self.purpose == Purpose::Caches)?;
        if !backlog.is_small() {
            self.connection.release_snapshot().await?;
        }
        Ok(TailState::Reading(round, backlog))
    }

    async fn read_page(&mut self, mut round: Round, mut backlog: Backlog) -> Result<TailState> {
        let (page, pieces) = backlog.next_page(&round.filter);
        let listed_rows = page.rows;
        let rows = if listed_rows == 0 { Vec::new() } else { self.connection.rows(DB::read_page(page)).await? };
        let head = Head::read(self.connection.quick_rows(|| Head::query::<DB>(Some(&round.at))).await?.pop())?;
        if !head.continues(&round.at) || rows.len() != listed_rows {
            // The next poll finds out whether that takes a reset.
            return Ok(TailState::Idle);
        }
        let mut entries =
            rows.into_iter().map(|mut row| read_filtered::<DB>(&mut row, &round.filter)).collect::<Result<Vec<_>>>()?;
        let fetcher = Fetcher::new(&self.inspector, self.purpose);
        // In pieces, so that no one snapshot takes long.
        for entries in
            entries.chunks_mut(FETCHED_AT_ONCE).filter(|entries| entries.iter().any(|entry| fetcher.wants(entry)))
        {
            self.connection.in_snapshot(async |tx| fetcher.fill(tx, entries).await).await?;
        }
        if let Some(last) = entries.last().filter(|_| pieces.iter().any(|piece| !piece.is_last_part)) {
            backlog.part_ended_at(last.version().get());
        }
        self.give(&mut round, pieces, entries, backlog.is_empty() && backlog.is_complete);
        Ok(match (backlog.is_empty(), backlog.is_complete) {
            (false, _) => TailState::Reading(round, backlog),
            (true, false) => TailState::Listing(round),
            (true, true) => self.finish(round.end, round.checkpoint),
        })
    }

    /// Queues commits, and moves the cursor past them.
    fn give(&mut self, round: &mut Round, pieces: Vec<Piece>, entries: Vec<Entry>, ends_round: bool) {
        let (mut entries, count) = (entries.into_iter(), pieces.len());
        for (index, Piece { commit, rows, part, is_last_part, skipped }) in pieces.into_iter().enumerate() {
            if is_last_part {
                self.commits_last_round += 1;
                round.at.partway.iter_mut().for_each(|(_, read_up_to)| *read_up_to = commit);
                let is_last = ends_round && index + 1 == count;
                self.cursor = Some(if is_last { round.end.clone() } else { round.at.clone().into() });
            }
            let resets = skipped.into_iter().map(|store| Entry::Reset {
                store,
                version: Version::new(commit),
                is_truncation: false,
            });
            let entries: Vec<Entry> = entries.by_ref().take(rows).filter(Entry::is_real).chain(resets).collect();
            let cursor = self.cursor.clone().unwrap_or_else(|| round.at.clone().into());
            if !entries.is_empty() || part > 0 || !is_last_part {
                self.queue(RawCommit { entries, part, is_last_part, cursor });
            }
        }
    }

    fn queue(&mut self, commit: RawCommit) {
        if commit.entries.iter().any(Entry::is_reset) {
            self.watcher.hurry();
        }
        self.ready.push_back(Event::Commit(commit));
    }

    /// Ends a round with no statement, if another reader has since found the log as this one left it.
    ///
    /// Each look for DDL still comes with a poll, so a connection that is lost does not go unnoticed.
    fn borrow_round(&mut self) {
        if !matches!(self.purpose, Purpose::Copy | Purpose::Stream)
            || self.watcher.due(&self.inspector, self.named()).is_some()
        {
            return;
        }
        let end = self.inspector.runner.log_end.lock().clone();
        if let Some((end, _)) = end.zip(self.resting_at.take()).filter(|(end, ours)| end.adds_nothing_to(ours)) {
            (self.cursor, self.commits_last_round) = (Some(end.cursor.clone()), 0);
            self.ready.push_back(Event::Checkpoint(end));
        }
    }

    /// After a borrowed round, until just after the lender's next. So a commit is found about as soon as by a poll of its own.
    fn longest_rest(&self) -> Duration {
        let interval = self.inspector.runner.options.poll_interval;
        let borrowed = self.resting_at.as_ref().filter(|at| at.as_of > self.polled_at);
        borrowed.map_or(interval, |at| interval.saturating_add(interval / 10).saturating_sub(at.as_of.elapsed()))
    }

    fn finish(&mut self, end: Cursor, checkpoint: Option<Checkpoint>) -> TailState {
        self.cursor = Some(end);
        self.connection.caught_up();
        self.ready.extend(checkpoint.map(Event::Checkpoint));
        TailState::Idle
    }
}

impl<DB: Dialect> EventSource for Tail<DB> {
    async fn next(&mut self) -> Result<Event> {
        self.resting_at = None;
        loop {
            if !self.connection.holds_snapshot()
                && let Some(mut event) = self.ready.pop_front()
            {
                event.cursor_mut().recovered_at = self.recovered_at;
                if let Event::Checkpoint(at) = &event {
                    self.resting_at = Some(at.clone());
                    *self.inspector.runner.log_end.lock() = Some(at.clone());
                }
                return Ok(event);
            }
            self.step().await.inspect_err(|_| self.connection.abandon_snapshot())?;
        }
    }

    async fn rest(&mut self) {
        if self.commits_last_round > 1 {
            tokio::time::sleep(Wakeups::PAUSE_WHEN_BUSY).await;
        }
        let woken = tokio::time::timeout(self.longest_rest(), self.wakeups.changed());
        if let Ok(Err(_unwoken)) = self.inspector.runner.pool.close_event().do_until(woken).await {
            self.borrow_round();
        }
    }

    fn has_ended(&self) -> bool {
        self.inspector.runner.pool.is_closed()
    }
}

impl Round {
    /// Goes on with the round that `from` is in, or else begins one that ends at the checkpoint.
    fn new(from: &Position, checkpoint: Checkpoint, filter: LogFilter) -> Self {
        if let Some((target, _)) = &from.partway {
            let end = Position { read: target.clone(), partway: None, ..from.clone() };
            return Self { at: from.clone(), end: end.into(), filter, checkpoint: None };
        }
        let target = checkpoint.cursor.position();
        let at = Position { read: from.since(), partway: Some((target.read.clone(), 0)), ..target.clone() };
        Self { at, end: checkpoint.cursor.clone(), filter, checkpoint: Some(checkpoint) }
    }
}

fn read_filtered<DB: Dialect>(row: &mut Row, filter: &LogFilter) -> Result<Entry> {
    let mut entry = read_entry::<DB>(row)?;
    if filter.values_of.as_ref().is_some_and(|stores| !stores.iter().any(|store| store == entry.store())) {
        entry.withhold_values();
    }
    Ok(entry)
}

/// Reads a poll's head, and divides its entries into commits, in order.
fn divide<DB: Dialect>(rows: Vec<Row>, filter: &LogFilter) -> Result<(Head, Vec<Piece>, Vec<Entry>)> {
    let (mut heads, rows): (Vec<Row>, Vec<Row>) = rows.into_iter().partition(Row::starts_with_null);
    let head = Head::read(heads.pop())?;
    let rows = rows.into_iter().filter(|_| !head.has_backlog);
    let mut logged =
        rows.map(|mut row| Ok((row.int()?, read_filtered::<DB>(&mut row, filter)?))).collect::<Result<Vec<_>>>()?;
    logged.sort_unstable_by_key(|(commit, entry)| (*commit, entry.version()));
    let (mut pieces, mut entries) = (Vec::<Piece>::new(), Vec::new());
    for (commit, entry) in logged {
        entries.push(entry);
        match pieces.last_mut().filter(|piece| piece.commit == commit) {
            Some(piece) => piece.rows += 1,
            None => pieces.push(Piece { commit, rows: 1, part: 0, is_last_part: true, skipped: Vec::new() }),
        }
    }
    Ok((head, pieces, entries))
}
