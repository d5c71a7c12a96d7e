//! Keeps one open store's plan in step with its table.

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::inspect::Inspection;
use super::mend;
use super::plan::{Needs, Plan};
use crate::codec::columns::Columns;
use crate::feed::Dispatcher;
use crate::hot_set::{Clear, Epoch};
use crate::sql::Dialect;
use crate::sql::database::shared::Shared;
use crate::sql::database::upkeep::Work;
use crate::{Error, Key, Result};

/// A store's cache, whatever its types.
pub(super) trait Cache: Send + Sync {
    /// Has everything read again, and with an error has those reads fail.
    fn start_over(&self, refusal: Option<Error>);

    fn epoch(&self) -> Epoch;
}

impl<K: Key, V: Send + Sync + 'static> Cache for Dispatcher<K, V> {
    fn start_over(&self, refusal: Option<Error>) {
        // In this order, so that no hit comes between the two.
        if refusal.is_none() {
            self.hot_set.clear(Clear::Reset);
        }
        self.bypass.set(refusal.map(|cause| (crate::Health::LoadsFailing, cause)));
        self.reread_all(Clear::Reset);
    }

    fn epoch(&self) -> Epoch {
        self.hot_set.epoch()
    }
}

pub(super) struct Fit<DB: Dialect> {
    pub store: String,
    pub max_staleness: Duration,
    /// What the store's `Format` takes from the log.
    pub columns: Arc<ArcSwapOption<Columns>>,
    pub needs: Needs,
    /// Otherwise nothing in this process watches the table, and a reset from its feed is the only sign of DDL.
    follows_log: bool,
    cache: OnceLock<Weak<dyn Cache>>,
    current: Mutex<Current<DB>>,
    /// When the last look began. Holding it lets many reads share one.
    looked: tokio::sync::Mutex<Instant>,
}

struct Current<DB: Dialect> {
    plan: Result<Arc<Plan<DB::Extra>>>,
    found: Option<Arc<Inspection<DB>>>,
    /// The cache's, when the last look began.
    epoch: Option<Epoch>,
    /// A role that may not mend the table does not try with every read.
    mend_after: Instant,
}

impl<DB: Dialect> Fit<DB> {
    pub fn new(
        store: &str,
        needs: Needs,
        columns: Arc<ArcSwapOption<Columns>>,
        max_staleness: Duration,
        follows_log: bool,
    ) -> Self {
        let now = Instant::now();
        let current = Mutex::new(Current {
            plan: needs.plan::<DB>(None).map(Arc::new),
            found: None,
            epoch: None,
            mend_after: now,
        });
        Self {
            store: store.into(),
            max_staleness,
            columns,
            needs,
            follows_log,
            cache: OnceLock::new(),
            current,
            looked: now.into(),
        }
    }

    pub fn attach(&self, cache: Weak<dyn Cache>) {
        let mut current = self.current.lock();
        if let (Some(cache), Err(refusal)) = (cache.upgrade(), &current.plan) {
            cache.start_over(Some(refusal.clone()));
        }
        let _ = self.cache.set(cache);
        current.epoch = self.epoch();
    }

    fn cache(&self) -> Option<Arc<dyn Cache>> {
        self.cache.get()?.upgrade()
    }

    fn epoch(&self) -> Option<Epoch> {
        Some(self.cache()?.epoch())
    }

    pub fn plan(&self) -> Result<Arc<Plan<DB::Extra>>> {
        self.current.lock().plan.clone()
    }

    /// Takes a new inspection, or `None` if the table is not adopted.
    pub fn update(&self, found: Option<&Arc<Inspection<DB>>>) {
        let mut current = self.current.lock();
        if current.found.as_ref().map(Arc::as_ptr) == found.map(Arc::as_ptr) {
            return;
        }
        let plan =
            self.needs.plan(found.map(|found| &**found)).map(Arc::new).map_err(|error| error.in_store(&self.store));
        // Once a change is stamped, its reset is in the log. Until then, this store must not wait for that.
        let is_unannounced = found
            .zip(current.found.as_ref())
            .is_some_and(|(now, before)| now.state.fingerprint != before.state.fingerprint && !now.state.is_stamped());
        let starts_over = match (&current.plan, &plan) {
            (Ok(before), Ok(now)) => is_unannounced || !now.reads_like(before),
            (Err(before), Err(now)) => before.to_string() != now.to_string(),
            _ => true,
        };
        if let Ok(plan) = &plan {
            self.columns.store(Some(Arc::new(self.needs.taken_from_log(plan))));
        }
        // The plan comes first, so that whatever is loaded after the clear uses it.
        (current.plan, current.found) = (plan, found.cloned());
        if let Some(cache) = self.cache().filter(|_| starts_over) {
            cache.start_over(current.plan.as_ref().err().cloned());
        }
    }

    /// Inspects the table anew, for every store that is open on it.
    pub async fn look(&self, shared: &Shared<DB>) -> Result<Arc<Plan<DB::Extra>>> {
        let asked = Instant::now();
        let mut looked = self.looked.lock().await;
        if *looked <= asked {
            let (began, epoch) = (Instant::now(), self.epoch());
            let inspect = async |tx: &mut DB::Connection| Inspection::of(tx, &shared.home, &self.store).await;
            let found = shared.transaction(Work::Quick, inspect).await?.map(Arc::new);
            shared.tables.announce(
                &shared.derived,
                &shared.tables.fits(),
                std::slice::from_ref(&self.store),
                found.as_slice(),
            );
            (*looked, self.current.lock().epoch) = (began, epoch);
        }
        self.plan()
    }

    /// A refusal is never given from memory, so the store works again as soon as the table does.
    pub async fn plan_to_write(&self, shared: &Shared<DB>) -> Result<Arc<Plan<DB::Extra>>> {
        match self.plan() {
            Ok(plan) => Ok(plan),
            Err(_) => self.look(shared).await,
        }
    }

    /// The same, but it mends the triggers rather than fail. A write cannot, since its transaction may lock the table.
    pub async fn plan_to_load(&self, shared: &Shared<DB>) -> Result<Arc<Plan<DB::Extra>>> {
        let was_reset = !self.follows_log && self.current.lock().epoch != self.epoch();
        let plan = if was_reset { self.look(shared).await } else { self.plan_to_write(shared).await };
        if plan.is_ok() || !self.is_time_to_mend() {
            return plan;
        }
        if !mend::mend(shared, &self.store).await.is_ok_and(|mended| mended) {
            self.current.lock().mend_after = Instant::now() + mend::PAUSE_AFTER_FAILURE;
        }
        self.look(shared).await
    }

    fn is_time_to_mend(&self) -> bool {
        let current = self.current.lock();
        current.found.as_ref().is_some_and(|found| found.is_damaged()) && current.mend_after <= Instant::now()
    }
}
