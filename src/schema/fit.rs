//! Keeps one open store's plan in step with its table.
//!
//! | The table | Reads | Writes |
//! |---|---|---|
//! | fits, and is captured | are cached | work |
//! | fits, and its changes may go unlogged | go to the database | fail |
//! | does not fit the store's types, or is gone | fail | fail |

use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::inspect::{Found, not_adopted};
use super::life::Life;
use super::{Inspection, Inspector, Needs, Plan};
use crate::cache::{Clear, Epoch, LONGEST_DDL_DELAY};
use crate::codec::columns::Columns;
use crate::engine::{Dialect, Isolation, Work};
use crate::hub::{Receiver, TableNews};
use crate::store::Dispatcher;
use crate::{Error, Health, Key, Result, WhenStale};

/// A store's cache, whatever its types.
pub(crate) trait FittedCache: Send + Sync {
    /// Has everything read again, and with a cause, has reads go around the cache.
    fn start_over(&self, bypass: Option<(Health, Error)>);

    fn epoch(&self) -> Epoch;
}

impl<K: Key, V: Send + Sync + 'static> FittedCache for Dispatcher<K, V> {
    fn start_over(&self, bypass: Option<(Health, Error)>) {
        // In this order, so that no hit comes between the two.
        if bypass.is_none() {
            self.cache.hot_set.clear(Clear::Reset);
        }
        if let Some(freshness) = &self.cache.freshness {
            freshness.bypass.set(bypass);
        }
        self.reread_all(Clear::Reset);
    }

    fn epoch(&self) -> Epoch {
        self.cache.hot_set.epoch()
    }
}

pub(crate) struct Fit<DB: Dialect> {
    inspector: Arc<Inspector<DB>>,
    pub store: String,
    pub max_staleness: Duration,
    /// What the store's `Format` takes from the log.
    pub columns: Arc<ArcSwapOption<Columns>>,
    pub needs: Needs,
    when_stale: WhenStale,
    /// Otherwise nothing in this process watches the table, and a reset from its feed is the only sign of DDL.
    follows_log: bool,
    cache: OnceLock<Weak<dyn FittedCache>>,
    current: Mutex<Current<DB>>,
    /// When the last look began. Holding it lets many reads share one.
    looked: tokio::sync::Mutex<Instant>,
}

struct Current<DB: Dialect> {
    plan: Result<Arc<Plan<DB::Extra>>>,
    found: Found<DB>,
    /// When the look that found it began. Looks can end out of order, and an earlier one may know less.
    found_at: Instant,
    /// The cache's, when the last look began.
    epoch: Option<Epoch>,
    /// Where reads must look at the table themselves, not every one does.
    look_after: Instant,
}

impl<DB: Dialect> Current<DB> {
    fn inspection(&self) -> Option<&Arc<Inspection<DB>>> {
        if let Found::Adopted(found) = &self.found { Some(found) } else { None }
    }
}

/// Why a store with this plan cannot use its cache.
fn bypass_of<Extra>(plan: &Result<Arc<Plan<Extra>>>) -> Option<(Health, Error)> {
    match plan {
        Ok(plan) => plan.uncaptured.clone().map(|cause| (Health::Uncached, cause)),
        Err(refusal) => Some((Health::LoadsFailing, refusal.clone())),
    }
}

impl<DB: Dialect> Fit<DB> {
    pub fn new(
        inspector: &Arc<Inspector<DB>>,
        store: &str,
        needs: Needs,
        columns: Arc<ArcSwapOption<Columns>>,
        max_staleness: Duration,
        when_stale: WhenStale,
        follows_log: bool,
    ) -> Self {
        let now = Instant::now();
        let current = Mutex::new(Current {
            plan: needs.plan::<DB>(&Found::NotAdopted(Err(not_adopted()))).map(Arc::new),
            found: Found::NotAdopted(Err(not_adopted())),
            found_at: now,
            look_after: now,
            epoch: None,
        });
        Self {
            inspector: Arc::clone(inspector),
            store: store.into(),
            max_staleness,
            columns,
            needs,
            when_stale,
            follows_log,
            cache: OnceLock::new(),
            current,
            looked: now.into(),
        }
    }

    /// Takes what a look has just found, in place of a first one of its own.
    pub fn start_from(&self, found: Arc<Inspection<DB>>) -> Result<Arc<Plan<DB::Extra>>> {
        self.replan(&mut self.current.lock(), Found::Adopted(found));
        self.plan()
    }

    pub fn attach(&self, cache: Weak<dyn FittedCache>) {
        let mut current = self.current.lock();
        if let (Some(cache), bypass @ Some(_)) = (cache.upgrade(), bypass_of(&current.plan)) {
            cache.start_over(bypass);
        }
        let _ = self.cache.set(cache);
        current.epoch = self.epoch();
    }

    fn cache(&self) -> Option<Arc<dyn FittedCache>> {
        self.cache.get()?.upgrade()
    }

    fn epoch(&self) -> Option<Epoch> {
        Some(self.cache()?.epoch())
    }

    /// Why its cache cannot be used, if it cannot.
    pub fn bypass(&self) -> Option<(Health, Error)> {
        bypass_of(&self.current.lock().plan)
    }

    /// For reading.
    pub fn plan(&self) -> Result<Arc<Plan<DB::Extra>>> {
        self.current.lock().plan.clone()
    }

    fn replan(&self, current: &mut Current<DB>, found: Found<DB>) {
        let plan = self.needs.plan(&found).and_then(|mut plan| match plan.uncaptured.take() {
            Some(cause) if self.when_stale == WhenStale::Fail => Err(cause),
            cause => Ok(Arc::new(Plan { uncaptured: cause.map(|cause| cause.in_store(&self.store)), ..plan })),
        });
        let plan = plan.map_err(|error| error.in_store(&self.store));
        // Once a change is stamped, its reset is in the log. Until then, this store must not wait for that.
        let is_unannounced = matches!((&found, current.inspection()), (Found::Adopted(now), Some(before))
            if now.state.fingerprint != before.state.fingerprint && !now.state.is_stamped());
        let [cause_before, cause] = [&current.plan, &plan].map(|plan| Some(bypass_of(plan)?.1.to_string()));
        let starts_over = match (&current.plan, &plan) {
            (Ok(before), Ok(now)) => cause != cause_before || is_unannounced || !now.reads_like(before),
            (Err(_), Err(_)) => cause != cause_before,
            _ => true,
        };
        if let Ok(plan) = &plan {
            self.columns.store(Some(Arc::new(self.needs.taken_from_log(plan))));
        }
        // The plan comes first, so that whatever is loaded after the clear uses it.
        (current.plan, current.found) = (plan, found);
        if let Some(cache) = self.cache().filter(|_| starts_over) {
            cache.start_over(bypass_of(&current.plan));
        }
    }

    /// Inspects the table anew, for every store that is open on it.
    pub async fn look(&self) -> Result<Arc<Plan<DB::Extra>>> {
        let asked = Instant::now();
        let mut looked = self.looked.lock().await;
        if *looked <= asked {
            let (began, epoch) = (Instant::now(), self.epoch());
            self.inspector
                .runner
                .transaction(Work::Quick, async |tx| self.inspector.look_anew(tx, &self.store).await)
                .await?;
            (*looked, self.current.lock().epoch) = (began, epoch);
        }
        self.plan()
    }

    /// A look for a writer. The pool's connections may all be in transactions that wait for it, so it takes none.
    pub async fn look_beside(&self) -> Result<Arc<Plan<DB::Extra>>> {
        let look = async |tx: &mut DB::Connection| self.inspector.look_anew(tx, &self.store).await;
        self.inspector.runner.beside(Some(Isolation::Plain), look).await?;
        self.plan()
    }

    /// A refusal is never given from memory, so the store works again as soon as the table does.
    pub async fn plan_to_write(&self) -> Result<Arc<Plan<DB::Extra>>> {
        let plan = match self.plan() {
            Ok(plan) if plan.uncaptured.is_none() => plan,
            _ => self.look_beside().await?,
        };
        plan.uncaptured.clone().map_or(Ok(plan), Err)
    }

    /// Looks at the table first, where the log's reader may not have.
    pub async fn plan_to_load(&self) -> Result<Arc<Plan<DB::Extra>>> {
        let is_unwatched = || self.follows_log && !self.inspector.hub.progress.is_within(self.max_staleness);
        let was_reset = !self.follows_log && self.current.lock().epoch != self.epoch();
        let plan = match self.plan() {
            Ok(plan) if !was_reset && (plan.uncaptured.is_none() && !is_unwatched() || !self.claim_look()) => {
                return Ok(plan);
            }
            Ok(_) if !was_reset => {
                // A look that fails or stalls must not fail a read that the table would answer.
                let _ = tokio::time::timeout(LONGEST_DDL_DELAY, self.look()).await;
                self.plan()
            }
            _ => self.look().await,
        };
        let found = self.current.lock().inspection().filter(|found| found.life() == Life::Damaged).cloned();
        found.iter().for_each(|found| self.inspector.repairs.start_if_due(&self.inspector.runner, found));
        plan
    }

    /// True for one caller a second.
    fn claim_look(&self) -> bool {
        let (mut current, now) = (self.current.lock(), Instant::now());
        let is_due = current.look_after <= now;
        if is_due {
            current.look_after = now + LONGEST_DDL_DELAY;
        }
        is_due
    }
}

impl<DB: Dialect> Receiver for Fit<DB> {
    fn store(&self) -> &str {
        &self.store
    }

    fn is_of_table(&self) -> bool {
        true
    }

    fn table_seen(&self, news: &TableNews<'_>) {
        let Some(found) = news.description.downcast_ref::<Found<DB>>() else { return };
        let mut current = self.current.lock();
        let is_overtaken = match (found, current.inspection()) {
            // While the state is the same, a look gives a description from memory, however old.
            (Found::Adopted(now), Some(before)) if now.state == before.state => now.read_at < before.read_at,
            _ => news.looked_at < current.found_at,
        };
        if is_overtaken {
            return;
        }
        current.found_at = current.found_at.max(news.looked_at);
        match (found, current.inspection()) {
            (Found::Adopted(now), Some(before)) if Arc::ptr_eq(now, before) => {}
            (Found::Adopted(now), _) => self.replan(&mut current, Found::Adopted(Arc::clone(now))),
            (Found::NotAdopted(table), _) => self.replan(&mut current, Found::NotAdopted(table.clone())),
        }
    }
}
