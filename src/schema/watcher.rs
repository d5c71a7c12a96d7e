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
use super::{Fit, Inspection, mend_table};
use crate::cache::LONGEST_DDL_DELAY;
use crate::capture::Wanted;
use crate::database::Shared;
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

    /// The stores to check, if it is time. No names stand for all.
    pub fn due<DB: Dialect>(&self, shared: &Shared<DB>, wanted: &Wanted) -> Option<Vec<String>> {
        let (fits, of_functions) =
            (of_type::<Fit<DB>>(shared.hub.of_tables()), shared.hub.dependents.wants_every_table());
        let bounds = fits.iter().map(|fit| fit.max_staleness).chain(of_functions);
        let period = bounds.map(|bound| bound / 2).fold(shared.options.poll_interval.saturating_mul(10), Duration::min);
        let is_new =
            matches!(wanted, Wanted::Open) && of_functions.is_some() && !shared.tables.knows_catalog(&shared.hub);
        if !is_new && self.checked.is_some_and(|then| then.elapsed() < period.min(LONGEST_DDL_DELAY)) {
            return None;
        }
        match wanted {
            Wanted::Open if of_functions.is_some() => Some(Vec::new()),
            Wanted::Open if fits.is_empty() => None,
            Wanted::Open => Some(fits.iter().map(|fit| fit.store.clone()).collect()),
            Wanted::Named(stores) | Wanted::Relayed(stores) | Wanted::Copied(stores) => Some(stores.clone()),
        }
    }

    /// Tells the open stores of their tables, and starts to mend those that need it. Gives the stores
    /// whose reset could not be logged, for the reader to give by itself.
    pub async fn check<DB: Dialect>(
        &mut self,
        tx: &mut DB::Connection,
        shared: &Arc<Shared<DB>>,
        stores: &[String],
    ) -> Result<Vec<String>> {
        let began = Instant::now();
        let found = shared.tables.inspect(tx, &shared.home, stores).await?;
        shared.tables.announce(tx, (&shared.hub, &shared.home), stores, (began, &found)).await?;
        self.checked = Some(began);
        self.tables.retain(|store, _| found.iter().any(|found| found.state.store == *store));
        Ok(found.iter().filter(|found| self.step(shared, found)).map(|found| found.state.store.clone()).collect())
    }

    /// True if the reader must give the reset.
    fn step<DB: Dialect>(&mut self, shared: &Arc<Shared<DB>>, found: &Inspection<DB>) -> bool {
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
            let (shared, store) = (Arc::clone(shared), state.store.clone());
            let mending = async move {
                mend_table(&shared, &store).await.unwrap_or_else(|error| {
                    tracing::warn!(store, kind = ?error.kind(), "could not log a change of schema");
                    error.is_retryable()
                })
            };
            tracked.mending = task::spawn(mending).ok();
        }
        has_failed && std::mem::take(&mut tracked.owes_reset)
    }
}
