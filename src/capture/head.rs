//! The log's state as of one read, and whether a cursor can go on from there.
//!
//! A cursor has the transactions that were read, and a *witness*: the newest log row that it has seen, with that
//! row's random token. It goes on only if the log is the one that it was read from, and still has all that follows it.
//!
//! | After | The head shows |
//! |---|---|
//! | pruning | a horizon that is past the cursor |
//! | a restore, or a crash that lost commits | no witness |
//! | a failover, or a copy to another cluster | another origin, and then another era |
//! | a crash that lost none | a new start time. The cursor goes on, since it never relies on a transaction above its witness. |

use serde::Deserialize;

use crate::engine::{Dialect, LogFilter, LogRange, Query, Row, standby_refused};
use crate::model::{Finished, Position, ServerClock, Witness};
use crate::{Cursor, Error, Result};

#[derive(Deserialize)]
struct Reported {
    database: u64,
    era: u64,
    /// Where the log's transaction numbers were drawn, and where they are drawn now.
    origin: String,
    here: String,
    horizon: Option<Cursor>,
    snapshot: String,
    top: Option<Witness>,
    server: ServerClock,
    /// 1 if the reader's witness is in the log.
    witnessed: u8,
    /// 1 if a log row has a transaction number that this server has yet to hand out.
    #[serde(default)]
    future_rows: u8,
    #[serde(default)]
    standby: u8,
    /// 1 if the entries that were asked for are too many to come with the head.
    #[serde(default)]
    backlog: u8,
}

pub(crate) struct Head {
    /// Where a reader stands once it has read everything.
    pub end: Position,
    /// What has been pruned, or may be at any moment.
    horizon: Option<Cursor>,
    witnessed: bool,
    /// The log holds transaction numbers of another server, which mean nothing here.
    pub is_foreign: bool,
    pub has_backlog: bool,
    pub server: ServerClock,
}

impl Head {
    /// Reads the head alone, as a reader at this place sees it.
    pub async fn fetch<DB: Dialect>(connection: &mut DB::Connection, at: Option<&Position>) -> Result<Self> {
        Self::read(Self::query::<DB>(at).optional::<DB>(connection).await?)
    }

    pub fn query<DB: Dialect>(at: Option<&Position>) -> Query {
        DB::poll_log(at.map(witness_of).unwrap_or_default(), None)
    }

    pub fn read(row: Option<Row>) -> Result<Self> {
        let mut row = row.ok_or_else(|| Error::invalid("flowstore_meta is empty"))?;
        row.0.nth(1);
        let reported: Reported = serde_json::from_str(&row.text()?).map_err(Error::other)?;
        if reported.standby != 0 {
            return Err(standby_refused());
        }
        let read =
            parse_snapshot(&reported.snapshot).ok_or_else(|| Error::invalid("the database gave a bad snapshot"))?;
        let horizon = reported.horizon.as_ref().map(Cursor::position);
        let horizon_is_foreign = horizon.is_some_and(|horizon| {
            (horizon.database, horizon.era) != (reported.database, reported.era) || horizon.read.next > read.next
        });
        // The highest row outlives its pruning as the horizon's witness.
        let witness = reported.top.max(horizon.map(|horizon| horizon.witness)).unwrap_or_default();
        Ok(Self {
            end: Position { database: reported.database, era: reported.era, read, witness, partway: None },
            witnessed: reported.witnessed != 0,
            is_foreign: horizon_is_foreign || reported.future_rows != 0 || !is_same(&reported.origin, &reported.here),
            horizon: reported.horizon,
            has_backlog: reported.backlog != 0,
            server: reported.server,
        })
    }

    /// False if the log was pruned past the place, or is not the log that it was read from.
    pub fn continues(&self, position: &Position) -> bool {
        let horizon = self.horizon.as_ref().map(Cursor::position);
        let furthest = position.partway.as_ref().map_or(&position.read, |(target, _)| target);
        !self.is_foreign
            && (position.database, position.era) == (self.end.database, self.end.era)
            && self.end.read.includes(&position.durable(furthest))
            && horizon.is_none_or(|horizon| position.since().includes(&horizon.read))
            && (self.witnessed || position.witness == horizon.map_or(Witness::default(), |horizon| horizon.witness))
    }

    /// The version of the last row that was pruned, or 0.
    pub fn last_pruned(&self) -> u64 {
        self.horizon.as_ref().map_or(0, |horizon| horizon.position().witness.version)
    }

    /// The end, cut down to the transactions that logged something: a reader that has missed none
    /// of those is not behind it.
    pub fn as_horizon(&self) -> Cursor {
        Position { read: self.end.since(), ..self.end.clone() }.into()
    }
}

/// Compares origins part by part. A part is empty where a server does not let this role see it.
fn is_same(origin: &str, here: &str) -> bool {
    let [origin, here] = [origin, here].map(|text| text.split('/').collect::<Vec<_>>());
    let agree = |(a, b): (&&str, &&str)| a == b || (origin.len() > 1 && (a.is_empty() || b.is_empty()));
    origin.len() == here.len() && origin.iter().zip(&here).all(agree)
}

fn parse_snapshot(text: &str) -> Option<Finished> {
    let [_, next, pending] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    let pending = pending.split_terminator(',').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    Some(Finished { next: next.parse().ok()?, pending })
}

fn snapshot_text(snapshot: &Finished) -> String {
    let pending: Vec<String> = snapshot.pending.iter().map(u64::to_string).collect();
    format!("{}:{}:{}", snapshot.pending.first().unwrap_or(&snapshot.next), snapshot.next, pending.join(","))
}

pub(crate) fn witness_of(position: &Position) -> [u64; 3] {
    let Witness { transaction, version, token } = position.witness;
    [transaction, version, token]
}

/// What a reader at this place has yet to read.
pub(crate) fn unread(from: &Position, filter: LogFilter) -> LogRange {
    LogRange {
        since: snapshot_text(&from.since()),
        until: from.partway.as_ref().map(|(target, _)| snapshot_text(&from.durable(target))).unwrap_or_default(),
        after: from.partway.as_ref().map_or(0, |(_, version)| *version),
        filter,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has read the transactions below 10 but for 7. Its witness is a row of transaction 8.
    const READER: &str = "c1.1.1.10-7.8.80.5";

    fn position(cursor: &str) -> Position {
        cursor.parse::<Cursor>().unwrap().position().clone()
    }

    /// Whether the reader goes on in a log with this end and horizon.
    fn continues(end: &str, horizon: Option<&str>, witnessed: bool) -> bool {
        let (end, horizon) = (position(end), horizon.map(|cursor| cursor.parse().unwrap()));
        let server = ServerClock { time: 0, started: 0 };
        Head { end, horizon, witnessed, is_foreign: false, has_backlog: false, server }.continues(&position(READER))
    }

    #[test]
    fn a_cursor_goes_on_only_in_the_history_that_it_read() {
        assert!(continues("c1.1.1.20.15.90.6", None, true));
        assert!(continues("c1.1.1.9.8.80.5", None, true), "a crash may take back numbers above the witness");
        assert!(!continues("c1.1.1.20.15.90.6", None, false), "a restored log lacks the witness");
        assert!(!continues("c1.1.1.20-6.15.90.6", None, true), "a finished transaction cannot be open again");
        assert!(!continues("c1.1.2.20.15.90.6", None, true), "another era");
        assert!(!continues("c1.2.1.20.15.90.6", None, true), "another database");
    }

    #[test]
    fn a_cursor_outlives_the_pruning_of_what_it_has_read() {
        let after_pruning = |horizon, witnessed| continues("c1.1.1.20.15.90.6", Some(horizon), witnessed);
        assert!(after_pruning("c1.1.1.7.6.60.4", true));
        assert!(after_pruning("c1.1.1.9-7.8.80.5", false), "the horizon stands in for the pruned witness");
        assert!(!after_pruning("c1.1.1.9-7.8.80.9", false), "a row of another history has another token");
        assert!(!after_pruning("c1.1.1.8.7.70.4", true), "transaction 7 was pruned unread");
    }
}
