//! Places in a change log.
//!
//! Only the layers that read the database make a cursor or a receipt's position. Everything else compares them through
//! the methods here, so that a log of another shape changes nothing above it.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Error, Result};

/// A place in a change log. Store it as text (`to_string`, `parse`) or through serde.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Cursor {
    position: Arc<Position>,
    /// Set by a stream with snapshots: a hash of the stores of which its consumer has every row up to here.
    pub(crate) copy_of: Option<u64>,
    /// When the server had last recovered from a crash, if it tells. A later crash may have lost commits behind this place.
    pub(crate) recovered_at: Option<u64>,
}

/// Where one commit, or all up to some moment, lies in a change log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LogPosition {
    pub database: u64,
    pub commits: Commits,
    /// The database's clock during the transaction, in milliseconds since 1970, or 0 if not known.
    ///
    /// A crash or a restore has transaction numbers handed out again. The time tells this commit
    /// from an earlier one with its number.
    pub time: u64,
}

/// The commits that a receipt stands for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Commits {
    /// That of this transaction, or with 0, of one that logged nothing.
    Of(u64),
    /// Those of a snapshot in which this many transactions had finished.
    ///
    /// A finished transaction stays so. So of two snapshots, the one that counts more has all that the other has.
    First(u64),
}

/// What a database said of itself in one read of its log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ServerClock {
    /// Milliseconds since 1970, taken after the read's snapshot.
    pub time: u64,
    /// Changes when the server starts or recovers from a crash.
    pub started: u64,
}

impl Cursor {
    pub(crate) fn is_in_log_of(&self, commit: LogPosition) -> bool {
        self.position.database == commit.database
    }

    pub(crate) fn has_passed(&self, commit: LogPosition) -> bool {
        match commit.commits {
            Commits::Of(transaction) => self.position.read.contains(transaction),
            Commits::First(count) => self.position.read.count() >= count,
        }
    }

    pub(crate) fn as_copy_of(&self, copy_of: Option<u64>) -> Self {
        Self { copy_of, ..self.clone() }
    }

    pub(crate) fn position(&self) -> &Position {
        &self.position
    }
}

impl From<Position> for Cursor {
    fn from(position: Position) -> Self {
        Self { position: Arc::new(position), copy_of: None, recovered_at: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Position {
    /// Names the database for life.
    pub database: u64,
    /// Changes when the database is found restored or promoted.
    pub era: u64,
    pub read: Finished,
    /// A log row seen on the way here. A copy of the database that lacks it has another history.
    pub witness: Witness,
    /// Set between two snapshots: the later one, and the last version read on the way to it.
    pub partway: Option<(Finished, i64)>,
}

/// A set of finished transactions: those numbered below `next`, except `pending`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Finished {
    pub next: u64,
    pub pending: Vec<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub(crate) struct Witness {
    pub transaction: u64,
    pub version: u64,
    pub token: u64,
}

impl Position {
    /// The part of a snapshot that may be relied on later: up to the witness's transaction.
    ///
    /// A transaction that wrote nothing durable leaves no trace, so after a crash its number is
    /// handed out again. Numbers up to the witness's are not, as long as the witness is in the log.
    /// Nothing is read twice for this: no transaction that was cut off had logged a row.
    pub fn durable(&self, snapshot: &Finished) -> Finished {
        let next = snapshot.next.min(self.witness.transaction.saturating_add(1));
        Finished { next, pending: snapshot.pending.iter().copied().filter(|&pending| pending < next).collect() }
    }

    /// The transactions that have been read whole.
    pub fn since(&self) -> Finished {
        self.durable(&self.read)
    }
}

impl Finished {
    pub fn count(&self) -> u64 {
        self.next.saturating_sub(self.pending.len() as u64)
    }

    pub fn includes(&self, earlier: &Self) -> bool {
        self.next >= earlier.next && self.pending.iter().all(|&pending| !earlier.contains(pending))
    }

    pub fn contains(&self, transaction: u64) -> bool {
        transaction < self.next && !self.pending.contains(&transaction)
    }
}

const FORMAT: &str = "c1";
const RECOVERED_AT: &str = ".r";
const COPY_OF: &str = ".s";

impl fmt::Display for Finished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.next)?;
        self.pending.iter().try_for_each(|pending| write!(f, "-{pending}"))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Position { database, era, read, witness, partway } = &*self.position;
        let Witness { transaction, version, token } = witness;
        write!(f, "{FORMAT}.{database}.{era}.{read}.{transaction}.{version}.{token}")?;
        partway.iter().try_for_each(|(target, version)| write!(f, ".{target}.{version}"))?;
        self.recovered_at.iter().try_for_each(|time| write!(f, "{RECOVERED_AT}{time}"))?;
        self.copy_of.iter().try_for_each(|stores| write!(f, "{COPY_OF}{stores}"))
    }
}

/// Numbers go back to databases that only have signed integers.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    text.parse::<i64>().ok()?.try_into().ok()
}

fn parse_snapshot(text: &str) -> Option<Finished> {
    let mut numbers = text.split('-').map(parse_number);
    let snapshot = Finished { next: numbers.next()??, pending: numbers.collect::<Option<_>>()? };
    let in_order = snapshot.pending.is_sorted() && snapshot.pending.iter().all(|&pending| pending < snapshot.next);
    (snapshot.next > 0 && in_order).then_some(snapshot)
}

fn parse_position(text: &str) -> Option<Position> {
    let parts: Vec<&str> = text.split('.').collect();
    let [FORMAT, database, era, read, transaction, version, token, rest @ ..] = parts.as_slice() else {
        return None;
    };
    Some(Position {
        database: parse_number(database)?,
        era: parse_number(era)?,
        read: parse_snapshot(read)?,
        witness: Witness {
            transaction: parse_number(transaction)?,
            version: parse_number(version)?,
            token: parse_number(token)?,
        },
        partway: match rest {
            [] => None,
            [target, version] => Some((parse_snapshot(target)?, version.parse().ok()?)),
            _ => return None,
        },
    })
}

/// Splits off the number that follows this mark, if the mark is there.
fn split_marked<'a>(text: &'a str, mark: &str) -> Option<(&'a str, Option<u64>)> {
    text.split_once(mark).map_or(Some((text, None)), |(rest, number)| Some((rest, Some(number.parse().ok()?))))
}

fn parse_cursor(text: &str) -> Option<Cursor> {
    let (text, copy_of) = split_marked(text, COPY_OF)?;
    let (text, recovered_at) = split_marked(text, RECOVERED_AT)?;
    Some(Cursor { position: Arc::new(parse_position(text)?), copy_of, recovered_at })
}

impl FromStr for Cursor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        parse_cursor(text.trim()).ok_or_else(|| Error::invalid(format!("\"{text:.80}\" is not a cursor")))
    }
}

impl From<Cursor> for String {
    fn from(cursor: Cursor) -> Self {
        cursor.to_string()
    }
}

impl TryFrom<String> for Cursor {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}
