//! Notices DDL, between the rounds of a reader of the log.
//!
//! It runs in the reader, so that a store whose table cannot be checked goes stale.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use futures::FutureExt;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::mend::PAUSE_AFTER_FAILURE;
use super::{Fit, Inspection, Inspector, mend_table};
use crate::cache::LONGEST_DDL_DELAY;
use crate::engine::Dialect;
use crate::hub::of_type;
use crate::{Result, task};

pub(crate) struct Tracker {
    checked: Option<Instant>,
    tables: HashMap<String, Tracked>,
}

struct Tracked {
    fingerprint: String,
    /// This reader has had no reset for that fingerprint yet.
    owes_reset: bool,
    /// Gives whether to try again at once.
    mending: Option<AbortOnDropHandle<bool>>,
    mend_after: Instant,
}

impl Tracker {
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

    /// Tells the open stores of their tables, and starts to mend those that need it. Gives the stores
    /// whose reset could not be logged, for the reader to give by itself.
    pub async fn check<DB: Dialect>(
        &mut self,
        tx: &mut DB::Connection,
        inspector: &Arc<Inspector<DB>>,
        stores: &[String],
    ) -> Result<Vec<String>> {
        let (began, found) = (Instant::now(), inspector.look(tx, stores).await?);
        self.checked = Some(began);
        self.tables.retain(|store, _| found.iter().any(|found| found.state.store == *store));
        Ok(found.iter().filter(|found| self.step(inspector, found)).map(|found| found.state.store.clone()).collect())
    }

    /// True if the reader must give the reset.
    fn step<DB: Dialect>(&mut self, inspector: &Arc<Inspector<DB>>, found: &Inspection<DB>) -> bool {
        let (state, now) = (&found.state, Instant::now());
        let tracked = self.tables.entry(state.store.clone()).or_insert_with(|| Tracked {
            fingerprint: state.fingerprint.clone(),
            owes_reset: state.needs_reset(),
            mending: None,
            mend_after: now,
        });
        // Mending has had its chance since the last check, if that saw the same.
        let mut has_failed = tracked.mending.is_some() || tracked.mend_after > now;
        if let Some(retry) = tracked.mending.as_mut().and_then(FutureExt::now_or_never) {
            tracked.mending = None;
            tracked.mend_after = if retry.unwrap_or(false) { now } else { now + PAUSE_AFTER_FAILURE };
        }
        if tracked.fingerprint != state.fingerprint {
            (tracked.fingerprint, tracked.owes_reset, tracked.mend_after) = (state.fingerprint.clone(), true, now);
            has_failed = false;
        }
        tracked.owes_reset &= !state.is_stamped();
        if found.needs_mending() && tracked.mending.is_none() && tracked.mend_after <= now {
            let (runner, store) = (Arc::clone(&inspector.runner), state.store.clone());
            let mending = async move {
                mend_table(&runner, &store).await.unwrap_or_else(|error| {
                    tracing::warn!(store, kind = ?error.kind(), "could not log a change of schema");
                    error.is_retryable()
                })
            };
            tracked.mending = task::spawn(mending).ok();
        }
        has_failed && std::mem::take(&mut tracked.owes_reset)
    }
}
