//! A stretch of the log that is too large for one statement.
//!
//! Its commits are listed first, with the size of each store's share. That gives their order, and
//! shows a change too large to deliver before any of it is read. They are then read in pages.

use std::collections::VecDeque;

use crate::Result;
use crate::cache::LARGEST_FOLLOWED_COMMIT;
use crate::engine::{LogFilter, LogPage, Row, Span};

/// Shares listed at a time, which bounds a reader's memory.
pub(crate) const LONGEST_LIST: usize = 1_000_000;
/// A page takes whole commits until it has this many rows or bytes.
const PAGE_ROWS: usize = 10_000;
const PAGE_BYTES: u64 = 4 << 20;
/// A backlog is read all at once up to this many bytes, if it has no more rows than one commit may.
const MOST_BYTES_AT_ONCE: u64 = 4 * PAGE_BYTES;

/// One store's rows in one commit.
struct ListedShare {
    /// The commit's last version, in any store. Commits are read in this order.
    commit: i64,
    store: String,
    span: Span,
    rows: usize,
    bytes: u64,
}

/// A commit, or a part of one, in a page.
pub(crate) struct Piece {
    pub commit: i64,
    pub rows: usize,
    pub part: u32,
    pub is_last_part: bool,
    /// The stores whose rows are left out.
    pub skipped: Vec<String>,
}

/// A commit that is being read.
struct Listed {
    piece: Piece,
    span: Span,
    bytes: u64,
    /// The stores that are left, if any was skipped.
    kept: Vec<String>,
}

pub(crate) struct Backlog {
    shares: VecDeque<ListedShare>,
    /// The first commit, once its shares are put together.
    current: Option<Listed>,
    skips_large: bool,
    /// False if more commits follow those listed.
    pub is_complete: bool,
}

impl Backlog {
    /// Reads the rows of `Sql::list_log`.
    pub fn read(rows: Vec<Row>, skips_large: bool) -> Result<Self> {
        let is_complete = rows.len() < LONGEST_LIST;
        let read = |mut row: Row| {
            let (commit, store) = (row.int()?, row.text()?);
            let span = Span { transaction: row.int()?, first: row.int()?, last: row.int()? };
            Ok(ListedShare { commit, store, span, rows: row.unsigned()? as usize, bytes: row.unsigned()? })
        };
        let mut shares = rows.into_iter().map(read).collect::<Result<VecDeque<_>>>()?;
        // The list may have been cut inside its last commit.
        if let Some(last) = shares.back().map(|share| share.commit).filter(|_| !is_complete) {
            shares.retain(|share| share.commit != last);
        }
        Ok(Self { shares, current: None, skips_large, is_complete })
    }

    pub fn is_empty(&self) -> bool {
        self.current.is_none() && self.shares.is_empty()
    }

    /// Whether all of it may be read before any is given.
    pub fn is_small(&self) -> bool {
        self.shares.iter().map(|share| share.rows).sum::<usize>() <= LARGEST_FOLLOWED_COMMIT
            && self.shares.iter().map(|share| share.bytes).sum::<u64>() <= MOST_BYTES_AT_ONCE
    }

    fn next_commit(&mut self) -> Option<Listed> {
        if self.current.is_some() {
            return self.current.take();
        }
        let ListedShare { commit, span, .. } = *self.shares.front()?;
        let mut shares: Vec<ListedShare> =
            std::iter::from_fn(|| self.shares.pop_front_if(|share| share.commit == commit)).collect();
        shares.sort_by_key(|share| share.rows);
        let (mut rows, mut skipped) = (shares.iter().map(|share| share.rows).sum(), Vec::new());
        while let Some(largest) = shares.pop_if(|_| self.skips_large && rows > LARGEST_FOLLOWED_COMMIT) {
            rows -= largest.rows;
            skipped.push(largest.store);
        }
        let first = shares.iter().map(|share| share.span.first).min().unwrap_or(0);
        let last = shares.iter().map(|share| share.span.last).max().unwrap_or(0);
        let bytes = shares.iter().map(|share| share.bytes).sum();
        let kept = if skipped.is_empty() { Vec::new() } else { shares.into_iter().map(|share| share.store).collect() };
        let piece = Piece { commit, rows, part: 0, is_last_part: true, skipped };
        Some(Listed { piece, span: Span { first, last, ..span }, bytes, kept })
    }

    /// What to read next, and how its rows divide. Call `part_ended_at` once it is read.
    pub fn next_page(&mut self, filter: &LogFilter) -> (LogPage, Vec<Piece>) {
        let mut page = LogPage { spans: Vec::new(), filter: filter.clone(), rows: 0 };
        let (mut pieces, mut bytes) = (Vec::new(), 0);
        while let Some(mut listed) = self.next_commit() {
            let is_filtered = !listed.piece.skipped.is_empty();
            let fits = !is_filtered && page.rows + listed.piece.rows <= PAGE_ROWS && bytes + listed.bytes <= PAGE_BYTES;
            if !fits && !pieces.is_empty() {
                self.current = Some(listed);
                break;
            }
            if is_filtered {
                page.filter.stores = std::mem::take(&mut listed.kept);
            }
            page.spans.push(listed.span);
            bytes += listed.bytes;
            let piece = if listed.piece.rows > LARGEST_FOLLOWED_COMMIT {
                let (rows, skipped) = (LARGEST_FOLLOWED_COMMIT, Vec::new());
                let part = Piece { rows, is_last_part: false, skipped, ..listed.piece };
                (listed.piece.rows, listed.piece.part) = (listed.piece.rows - rows, part.part + 1);
                self.current = Some(listed);
                part
            } else {
                listed.piece
            };
            page.rows += piece.rows;
            pieces.push(piece);
            if !fits {
                break;
            }
        }
        (page, pieces)
    }

    /// The next part of the commit starts after this version.
    pub fn part_ended_at(&mut self, version: i64) {
        self.current.iter_mut().for_each(|listed| listed.span.first = version + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many commits each page has, if there are seven of this size.
    fn pages(rows: usize, bytes: u64) -> Vec<usize> {
        let span = Span { transaction: 0, first: 0, last: 0 };
        let shares = (0..7).map(|commit| ListedShare { commit, store: String::new(), span, rows, bytes }).collect();
        let mut backlog = Backlog { shares, current: None, skips_large: false, is_complete: true };
        std::iter::from_fn(|| (!backlog.is_empty()).then(|| backlog.next_page(&LogFilter::default()).1.len())).collect()
    }

    #[test]
    fn a_page_is_bounded_by_rows_and_by_bytes() {
        assert_eq!(pages(1, 1), [7]);
        assert_eq!(pages(PAGE_ROWS / 3, 1), [3, 3, 1]);
        assert_eq!(pages(1, PAGE_BYTES / 2), [2, 2, 2, 1]);
        assert_eq!(pages(1, 2 * PAGE_BYTES), [1; 7]);
    }
}
