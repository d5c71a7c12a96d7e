use std::any::Any;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::cursor::parse_number;
use super::{Checkpoint, Commits, Error, LogPosition, ParticipantId, Result};

/// Proof of a commit.
///
/// Send it to another process, as text or through serde, and
/// [`wait_for`](crate::FlowStore::wait_for) it there to read the commit. In the process that
/// committed, [`version_in`](crate::FlowStore::version_in) gives the versions written.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Receipt {
    pub(crate) position: Option<LogPosition>,
    /// Each store's versions by key.
    pub(crate) versions: Vec<(ParticipantId, Arc<dyn Any + Send + Sync>)>,
}

impl Receipt {
    pub(crate) fn empty() -> Self {
        Self { position: None, versions: Vec::new() }
    }

    /// For everything that is behind a checkpoint.
    pub(crate) fn up_to(at: &Checkpoint) -> Self {
        let position = at.cursor.position();
        let commits = Commits::First(position.read.count());
        Self::at(LogPosition { database: position.database, commits, time: at.server.time })
    }

    /// For commits whose place is not known. No checkpoint covers it.
    pub(crate) fn unplaced(database: u64) -> Self {
        Self::at(LogPosition { database, commits: Commits::First(i64::MAX.cast_unsigned()), time: 0 })
    }

    pub(crate) fn at(position: LogPosition) -> Self {
        Self { position: Some(position), versions: Vec::new() }
    }

    pub(crate) fn versions_of(&self, store: ParticipantId) -> Option<&(dyn Any + Send + Sync)> {
        self.versions.iter().find(|(id, _)| *id == store).map(|(_, versions)| &**versions)
    }
}

const FORMAT: &str = "r2";
/// Its number counts transactions, where the others' names one.
const COUNTING_FORMAT: &str = "r3";
/// It has no time. Users may have stored such receipts.
const FIRST_FORMAT: &str = "r1";

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(LogPosition { database, commits, time }) = self.position else { return f.write_str(FORMAT) };
        match commits {
            Commits::Of(transaction) => write!(f, "{FORMAT}.{database}.{transaction}.{time}"),
            Commits::First(count) => write!(f, "{COUNTING_FORMAT}.{database}.{count}.{time}"),
        }
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Receipt({self})")
    }
}

impl FromStr for Receipt {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::invalid(format!("\"{text:.80}\" is not a receipt"));
        let number = |text| parse_number(text).ok_or_else(malformed);
        let (database, commits, time) = match text.trim().splitn(5, '.').collect::<Vec<_>>()[..] {
            [FORMAT | FIRST_FORMAT] => return Ok(Self::empty()),
            [FIRST_FORMAT, database, transaction] => (database, Commits::Of(number(transaction)?), "0"),
            [FORMAT, database, transaction, time] => (database, Commits::Of(number(transaction)?), time),
            [COUNTING_FORMAT, database, count, time] => (database, Commits::First(number(count)?), time),
            _ => return Err(malformed()),
        };
        Ok(Self::at(LogPosition { database: number(database)?, commits, time: number(time)? }))
    }
}

impl From<Receipt> for String {
    fn from(receipt: Receipt) -> Self {
        receipt.to_string()
    }
}

impl TryFrom<String> for Receipt {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::ServerClock;

    fn checkpoint(snapshot: &str, time: u64) -> Checkpoint {
        let cursor = format!("c1.1.1.{snapshot}.0.0.0").parse().unwrap();
        Checkpoint { cursor, server: ServerClock { time, started: 0 }, ..Checkpoint::now() }
    }

    #[test]
    fn a_checkpoints_receipt_is_covered_only_by_snapshots_that_include_its_own() {
        // Transaction 7 has committed after 9, while 5 still runs.
        let receipt: Receipt = Receipt::up_to(&checkpoint("10-5", 100)).to_string().parse().unwrap();
        let covers = |snapshot, time| checkpoint(snapshot, time).covers(receipt.position.unwrap());
        assert!(covers("10-5", 100) && covers("10", 101) && covers("12-5-10", 101));
        assert!(!covers("10-5-7", 101), "a slow read has a later time and the same highest number, but lacks 7");
        assert!(!covers("20", 99), "numbers are handed out again after a crash");
    }
}
