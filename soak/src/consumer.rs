//! A child process that keeps a copy of both stores from the change stream, as the manual says to. It saves its cursor
//! together with what it has handled, so a successor goes on from there and answers for the whole round.

use std::path::Path;
use std::time::Duration;

use flowstore::sql::{ChangeStream, LogEvent};
use flowstore::{Cursor, Database, FlowStore};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::faults::Fault;
use crate::following::{Follower, save_whole};
use crate::heard::Heard;
use crate::oracle::{Contents, Count, Truth, contents_of};
use crate::orders::{Marker, Order, Orders, RECOVERY_TIME, report};
use crate::plain_sql::PlainSql;
use crate::{Failure, PATIENCE, Settings};

#[derive(Serialize, Deserialize)]
struct State {
    cursor: Option<Cursor>,
    heard: [Heard; 2],
    copies: [Contents; 2],
    /// The last marker's value.
    marker: i64,
}

struct Consumer<'a, DB: PlainSql> {
    stores: [FlowStore<i64, Count>; 2],
    markers: FlowStore<i64, Count>,
    changes: ChangeStream<DB>,
    state: State,
    file: &'a Path,
}

pub async fn run<DB: PlainSql>(settings: Settings) -> Result<(), Failure> {
    let db = Database::<DB>::connect(&settings.url).await?;
    let mut consumer = Consumer::open(&db, &settings).await?;
    let mut orders = Orders::new();
    loop {
        let order = consumer.follow_until(orders.next()).await??;
        match order {
            None => return Ok(()),
            Some(Order::Run { fault, .. }) => {
                consumer.state.heard.iter_mut().for_each(|heard| heard.restoring = fault.is_some_and(Fault::restores));
            }
            Some(Order::Flood | Order::Notice | Order::Pause) => {}
            Some(Order::Recover(marker)) => consumer.reach(&marker, RECOVERY_TIME).await?,
            Some(Order::Compare(marker)) => {
                consumer.reach(&marker, PATIENCE).await?;
                consumer.compare(&Truth::read(&db, &settings).await?);
            }
        }
        consumer.save()?;
    }
}

impl<'a, DB: PlainSql> Consumer<'a, DB> {
    async fn open(db: &Database<DB>, settings: &'a Settings) -> Result<Self, Failure> {
        let file = settings.state_file.as_deref().ok_or("a consumer needs --state-file")?;
        let state = match std::fs::exists(file)? {
            true => serde_json::from_slice(&std::fs::read(file)?)?,
            // The first consumer starts before any write.
            false => State { cursor: None, heard: Default::default(), copies: Default::default(), marker: 0 },
        };
        let [managed, adopted] = settings.store_names();
        let stores = [
            FlowStore::clone(&*db.store(&managed).open().await?),
            FlowStore::clone(&**db.adopt(&adopted).open().await?),
        ];
        let markers = FlowStore::clone(&*db.store(&settings.name("marker")).open().await?);
        let changes = db.changes().after(state.cursor.clone()).open().await?;
        Ok(Self { stores, markers, changes, state, file })
    }

    async fn reach(&mut self, marker: &Marker, limit: Duration) -> Result<(), Failure> {
        let started = Instant::now();
        // A reset can skip the marker.
        while self.state.marker < marker.n && !self.state.heard.iter().all(|heard| heard.excuses(marker.n)) {
            let Ok(event) = timeout(limit.saturating_sub(started.elapsed()), self.changes.next()).await else {
                report("hangs", 1);
                break;
            };
            self.handle(event).await?;
        }
        Ok(())
    }

    async fn rebuild(&mut self, place: usize) {
        report("resets", 1);
        self.state.heard[place].reset();
        // A migration may take a column away for any time. If that is for good, the supervisor finds this hung.
        self.state.copies[place] = loop {
            if let Ok(contents) = contents_of(&self.stores[place]).await {
                break contents;
            }
        };
    }

    fn compare(&mut self, truths: &[Truth; 2]) {
        for ((heard, copy), truth) in self.state.heard.iter_mut().zip(&self.state.copies).zip(truths) {
            report("stale keys", truth.stale_keys_in(copy));
            heard.errors(&truth.history).into_iter().for_each(|(what, count)| report(what, count));
            heard.end_round();
        }
    }
}

impl<DB: PlainSql> Follower<DB> for Consumer<'_, DB> {
    fn changes(&mut self) -> &mut ChangeStream<DB> {
        &mut self.changes
    }

    async fn handle(&mut self, event: Option<flowstore::Result<LogEvent<DB>>>) -> Result<(), Failure> {
        // After an error the stream retries by itself.
        let Ok(event) = event.ok_or("the change stream ended")? else { return Ok(()) };
        for place in 0..self.stores.len() {
            let commit = if let LogEvent::Commit(commit) = &event { Some(commit) } else { None };
            let truncated = commit.is_some_and(|commit| commit.resets(self.stores[place].name()));
            if truncated || matches!(event, LogEvent::Reset(_)) {
                self.rebuild(place).await;
            }
            let Some(commit) = commit else { continue };
            let commit = commit.deltas(&self.stores[place]).await?;
            self.state.heard[place].commit(&commit);
            report("streamed changes", commit.deltas().len() as u64);
            for delta in commit.deltas() {
                match delta.value() {
                    Some(count) => self.state.copies[place].insert(*delta.key(), count.n),
                    None => self.state.copies[place].remove(delta.key()),
                };
            }
        }
        if let LogEvent::Commit(commit) = &event
            && let Some(count) = commit.deltas(&self.markers).await?.deltas().first().and_then(|delta| delta.value())
        {
            self.state.marker = count.n;
        }
        self.state.cursor = Some(event.cursor().clone());
        Ok(())
    }

    fn save(&self) -> Result<(), Failure> {
        save_whole(self.file, &self.state)
    }
}
