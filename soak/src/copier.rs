//! A child process that keeps a copy of every store by `with_snapshot`, and never reads one otherwise. It saves its
//! cursor together with the copy, and a successor goes on from there.

use std::path::PathBuf;
use std::time::Duration;

use flowstore::sql::{ChangeStream, LogEvent};
use flowstore::{Cursor, Database, FlowStore};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::faults::Fault;
use crate::following::{Follower, save_whole};
use crate::oracle::{Contents, Count, Truth};
use crate::orders::{Marker, Order, Orders, RECOVERY_TIME, report};
use crate::plain_sql::PlainSql;
use crate::{Failure, PATIENCE, Settings, ledger};

#[derive(Default, Serialize, Deserialize)]
struct State {
    cursor: Option<Cursor>,
    /// The managed store, the adopted one, the ledger's two, and the markers.
    copies: [Contents; 5],
    is_at_checkpoint: bool,
    is_restoring: bool,
}

struct Copier<DB: PlainSql> {
    stores: Vec<FlowStore<i64, Count>>,
    changes: ChangeStream<DB>,
    state: State,
    file: PathBuf,
}

pub async fn run<DB: PlainSql>(settings: Settings) -> Result<(), Failure> {
    let db = Database::<DB>::connect(&settings.url).await?;
    let (mut copier, mut orders) = (Copier::open(&db, &settings).await?, Orders::new());
    while let Some(order) = copier.follow_until(orders.next()).await?? {
        match order {
            Order::Run { fault, .. } => copier.state.is_restoring = fault.is_some_and(Fault::restores),
            Order::Flood | Order::Notice | Order::Pause => {}
            Order::Recover(marker) => copier.reach(&marker, RECOVERY_TIME).await?,
            Order::Compare(marker) => {
                copier.reach(&marker, PATIENCE).await?;
                let mut truths = Vec::from(Truth::read(&db, &settings).await?.map(|truth| truth.contents));
                for table in ledger::table_names(&settings) {
                    truths.push(ledger::truth_of(&db, &table).await?);
                }
                report(
                    "stale keys",
                    truths.iter().zip(&copier.state.copies).filter(|(truth, copy)| truth != copy).count() as u64,
                );
            }
        }
        copier.save()?;
    }
    Ok(())
}

impl<DB: PlainSql> Copier<DB> {
    async fn open(db: &Database<DB>, settings: &Settings) -> Result<Self, Failure> {
        let file = settings.state_file.as_deref().ok_or("a copier needs --state-file")?.with_file_name("copier.json");
        let state: State =
            if std::fs::exists(&file)? { serde_json::from_slice(&std::fs::read(&file)?)? } else { State::default() };
        let ([managed, adopted], [teams, members]) = (settings.store_names(), ledger::table_names(settings));
        let mut stores = vec![db.store(&managed).open().await?.read_only()];
        for table in [adopted, teams, members] {
            stores.push(db.adopt(&table).open().await?.read_only());
        }
        stores.push(db.store(&settings.name("marker")).open().await?.read_only());
        let changes = stores.iter().fold(db.changes(), |changes, store| changes.store(store.name()));
        let changes = changes.with_snapshot().after(state.cursor.clone()).open().await?;
        Ok(Self { stores, changes, state, file })
    }

    async fn reach(&mut self, marker: &Marker, limit: Duration) -> Result<(), Failure> {
        let started = Instant::now();
        while !self.state.is_at_checkpoint || self.state.copies[4].get(&0) < Some(&marker.n) {
            let Ok(event) = timeout(limit.saturating_sub(started.elapsed()), self.changes.next()).await else {
                report("hangs", 1);
                break;
            };
            self.handle(event).await?;
        }
        Ok(())
    }
}

impl<DB: PlainSql> Follower<DB> for Copier<DB> {
    fn changes(&mut self) -> &mut ChangeStream<DB> {
        &mut self.changes
    }

    async fn handle(&mut self, event: Option<flowstore::Result<LogEvent<DB>>>) -> Result<(), Failure> {
        // After an error the stream retries by itself.
        let Ok(event) = event.ok_or("the change stream ended")? else { return Ok(()) };
        let State { copies, is_restoring, .. } = &mut self.state;
        match &event {
            LogEvent::Reset(_) => {
                report("snapshots", 1);
                *copies = Default::default();
            }
            LogEvent::Commit(commit) => {
                for (store, copy) in self.stores.iter().zip(copies) {
                    for delta in commit.deltas(store).await?.deltas() {
                        match delta.value() {
                            Some(count) => copy.insert(*delta.key(), count.n),
                            None => copy.remove(delta.key()),
                        };
                    }
                }
            }
            _ => report(
                "wrong totals",
                u64::from(!*is_restoring && copies[2..4].iter().flat_map(Contents::values).sum::<i64>() != 0),
            ),
        }
        (self.state.cursor, self.state.is_at_checkpoint) =
            (Some(event.cursor().clone()), matches!(event, LogEvent::Checkpoint(_)));
        Ok(())
    }

    fn save(&self) -> Result<(), Failure> {
        save_whole(&self.file, &self.state)
    }
}
