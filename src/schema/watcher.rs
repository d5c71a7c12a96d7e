//! Notices DDL, between the rounds of a reader of the log.
//!
//! It runs in the reader, so that a store whose table cannot be checked goes stale.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use super::{Fit, Inspection, Inspector, TableStamp, guard_log};
use crate::Result;
use crate::cache::LONGEST_DDL_DELAY;
use crate::engine::Dialect;
use crate::hub::of_type;

pub(crate) struct DdlWatcher {
    checked: Option<Instant>,
    tables: HashMap<String, LastCheck>,
}

struct LastCheck {
    fingerprint: String,
    /// This reader has had no reset for that fingerprint yet.
    owes_reset: bool,
}

impl DdlWatcher {
    pub fn new() -> Self {
        Self { checked: None, tables: HashMap::default() }
    }

    /// Has the next round begin with a check.
    pub fn hurry(&mut self) {
        self.checked = None;
    }

    /// The stores to check, if it is time: those that are `named`, or else those that the hub wants. No names stand for all.
    pub fn due<DB: Dialect>(&self, inspector: &Inspector<DB>, named: Option<&[String]>) -> Option<Vec<String>> {
        let (fits, of_functions) =
            (of_type::<Fit<DB>>(inspector.hub.of_tables()), inspector.hub.dependents.wants_every_table());
        let bounds = fits.iter().map(|fit| fit.max_staleness).chain(of_functions);
        let period = bounds
            .map(|bound| bound / 2)
            .fold(inspector.runner.options.poll_interval.saturating_mul(10), Duration::min);
        let is_new = named.is_none() && of_functions.is_some() && !inspector.knows_catalog();
        if !is_new && self.checked.is_some_and(|then| then.elapsed() < period.min(LONGEST_DDL_DELAY)) {
            return None;
        }
        match named {
            None if of_functions.is_some() => Some(Vec::new()),
            None if fits.is_empty() => None,
            None => Some(fits.iter().map(|fit| fit.store.clone()).collect()),
            Some(stores) => Some(stores.to_vec()),
        }
    }

    /// Tells the open stores of their tables, and starts to mend those that need it. Gives the tables
    /// whose reset could not be logged, for the reader to give by itself.
    pub async fn check<DB: Dialect>(
        &mut self,
        tx: &mut DB::Connection,
        inspector: &Inspector<DB>,
        stores: &[String],
    ) -> Result<Vec<Arc<Inspection<DB>>>> {
        let (began, found) = (Instant::now(), inspector.look(tx, stores).await?);
        self.checked = Some(began);
        self.tables.retain(|store, _| found.iter().any(|found| found.state.store == *store));
        found.iter().for_each(|found| inspector.repairs.start_if_due(&inspector.runner, found));
        if !found.is_empty() && inspector.runner.options.set_up {
            guard_log::<DB>(tx, &inspector.runner.home).await?;
        }
        Ok(found.into_iter().filter(|found| self.owes_reset(&found.state)).collect())
    }

    /// True, once, if the last check saw the same DDL. Its repair has then had a chance to log the reset.
    fn owes_reset(&mut self, state: &TableStamp) -> bool {
        match self.tables.get_mut(&state.store) {
            Some(seen) if seen.fingerprint == state.fingerprint => {
                std::mem::take(&mut seen.owes_reset) && !state.is_stamped()
            }
            _ => {
                let owes_reset = !state.is_stamped();
                self.tables
                    .insert(state.store.clone(), LastCheck { fingerprint: state.fingerprint.clone(), owes_reset });
                false
            }
        }
    }
}
