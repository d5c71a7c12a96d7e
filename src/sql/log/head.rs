//! The log's state as of one read, and whether a cursor can go on from there.

use serde::Deserialize;

use crate::cursor::{Position, ServerClock, Snapshot, Witness};
use crate::sql::Dialect;
use crate::sql::dialect::LogRead;
use crate::sql::query::{Query, Row};
use crate::sql::shared::Shared;
use crate::sql::upkeep::Work;
use crate::{Cursor, Error, Result};

#[derive(Deserialize)]
struct Reported {
    database: u64,
    era: u64,
    /// 0 if the tables were made in another cluster, or before a promotion.
    at_origin: u8,
    horizon: Option<Cursor>,
    snapshot: String,
    top: Option<Witness>,
    /// 1 if the reader's witness is in the log.
    witnessed: u8,
    server: ServerClock,
}

pub(super) struct Head {
    /// Where a reader stands once it has read everything.
    pub end: Position,
    /// What has been pruned, or may be at any moment.
    horizon: Option<Cursor>,
    witnessed: bool,
    pub at_origin: bool,
    pub server: ServerClock,
}

impl Head {
    pub fn read(row: Option<Row>) -> Result<Self> {
        let mut row = row.ok_or_else(|| Error::invalid("flowstore_meta is empty"))?;
        row.0.nth(1);
        let reported: Reported = serde_json::from_str(&row.text()?).map_err(Error::other)?;
        let read =
            parse_snapshot(&reported.snapshot).ok_or_else(|| Error::invalid("the database gave a bad snapshot"))?;
        // The highest row outlives its pruning as the horizon's witness.
        let witness =
            reported.top.max(reported.horizon.as_ref().map(|horizon| horizon.position().witness)).unwrap_or_default();
        Ok(Self {
            end: Position { database: reported.database, era: reported.era, read, witness, partway: None },
            horizon: reported.horizon,
            witnessed: reported.witnessed != 0,
            at_origin: reported.at_origin != 0,
            server: reported.server,
        })
    }

    /// False if the log was pruned past the place, or is not the log that it was read from.
    pub fn continues(&self, position: &Position) -> bool {
        let horizon = self.horizon.as_ref().map(Cursor::position);
        let furthest = position.partway.as_ref().map_or(&position.read, |(target, _)| target);
        (position.database, position.era) == (self.end.database, self.end.era)
            && self.end.read.includes(&position.durable(furthest))
            && horizon.is_none_or(|horizon| position.since().includes(&horizon.read))
            && (self.witnessed || position.witness == horizon.map_or(Witness::default(), |horizon| horizon.witness))
    }

    /// The end, cut down to the transactions that logged something: a reader that has missed none
    /// of those is not behind it.
    pub fn as_horizon(&self) -> Cursor {
        Position { read: self.end.since(), ..self.end.clone() }.into()
    }
}

fn parse_snapshot(text: &str) -> Option<Snapshot> {
    let [_, next, pending] = text.split(':').collect::<Vec<_>>()[..] else { return None };
    let pending = pending.split_terminator(',').map(|number| number.parse().ok()).collect::<Option<_>>()?;
    Some(Snapshot { next: next.parse().ok()?, pending })
}

fn snapshot_text(snapshot: &Snapshot) -> String {
    let pending: Vec<String> = snapshot.pending.iter().map(u64::to_string).collect();
    format!("{}:{}:{}", snapshot.pending.first().unwrap_or(&snapshot.next), snapshot.next, pending.join(","))
}

/// Reads the head, and with `stores` (empty for all) their entries after `from`.
pub(super) fn query<DB: Dialect>(from: Option<&Position>, stores: Option<Vec<String>>) -> Query {
    let partway = from.and_then(|position| position.partway.as_ref());
    let Witness { transaction, version, token } = from.map(|position| position.witness).unwrap_or_default();
    DB::read_log(LogRead {
        since: from.filter(|_| stores.is_some()).map(|position| snapshot_text(&position.since())).unwrap_or_default(),
        until: from.zip(partway).map(|(from, (target, _))| snapshot_text(&from.durable(target))).unwrap_or_default(),
        after: partway.map_or(0, |(_, version)| *version),
        stores: stores.unwrap_or_default(),
        witness: [transaction, version, token],
    })
}

/// Starts the log afresh in a database that was restored or promoted, since transaction numbers
/// from before mean nothing there. The new era resets every reader.
pub(super) async fn begin_new_era<DB: Dialect>(shared: &Shared<DB>) -> Result<()> {
    shared.transaction(Work::Migration, async |tx| {
    let origin = DB::ORIGIN;
    let renew = format!(
        "UPDATE flowstore_meta SET era = $1, origin = {origin}, horizon = NULL WHERE origin <> {origin} RETURNING era"
    );
    if Query::new(renew).bind(fastrand::i64(1..1 << 48)).optional::<DB>(tx).await?.is_some() {
        tracing::warn!("the database was restored or promoted, so its change log starts afresh");
        let forget = "DELETE FROM flowstore_log; DELETE FROM flowstore_marks; \
                      UPDATE flowstore_entries SET removed_in = 0 WHERE removed_in IS NOT NULL";
        DB::script(tx, forget.into()).await?;
    }
    Ok(())
    }).await
}
