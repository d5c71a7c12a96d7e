//! Repairs tables in the background. No read waits for one, since it may wait long for a lock.

use std::sync::Arc;

use foldhash::HashMap;
use futures::FutureExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::life::{Happening, Life};
use super::{Inspection, mend_table};
use crate::engine::{Dialect, Runner};
use crate::task;

#[derive(Default)]
pub(crate) struct Repairs {
    tables: Mutex<HashMap<String, Repairing>>,
    /// They take turns, so that together they hold one of the pool's connections at most.
    turn: Arc<tokio::sync::Mutex<()>>,
}

struct Repairing {
    life: Life,
    fingerprint: String,
    /// Gives whether to try again at once.
    task: Option<AbortOnDropHandle<bool>>,
}

impl Repairs {
    /// Stops those that are running or queued.
    pub fn stop(&self) {
        self.tables.lock().clear();
    }

    /// Starts a repair, if the table needs one and one is due.
    pub fn start_if_due<DB: Dialect>(&self, runner: &Arc<Runner<DB>>, found: &Inspection<DB>) {
        let (mut tables, state, now) = (self.tables.lock(), &found.state, Instant::now());
        let new = || Repairing { life: Life::Whole, fingerprint: state.fingerprint.clone(), task: None };
        let table = tables.entry(state.store.clone()).or_insert_with(new);
        if let Some(ended) = table.task.as_mut().and_then(FutureExt::now_or_never) {
            table.task = None;
            table.life = table.life.step(Happening::RepairEnded { is_worth_retrying: ended.unwrap_or(false) }, now);
        }
        // While a repair runs, DDL is left for the look after it.
        if table.task.is_none() && table.fingerprint != state.fingerprint {
            (table.life, table.fingerprint) = (table.life.step(Happening::Altered, now), state.fingerprint.clone());
        }
        table.life = table.life.step(Happening::Found(found.life()), now);
        if table.life.needs_repair()
            && let Ok(task) = task::spawn(repair(Arc::clone(runner), state.store.clone(), Arc::clone(&self.turn)))
        {
            (table.life, table.task) = (table.life.step(Happening::RepairBegan, now), Some(task));
        }
    }
}

async fn repair<DB: Dialect>(runner: Arc<Runner<DB>>, store: String, turn: Arc<tokio::sync::Mutex<()>>) -> bool {
    let _turn = turn.lock().await;
    mend_table(&runner, &store).await.unwrap_or_else(|error| {
        tracing::warn!(store, kind = ?error.kind(), "could not log a change of schema");
        error.is_retryable()
    })
}
