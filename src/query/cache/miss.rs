//! A read that did not hit: it loads a result for the cache, takes another reader's, or goes around.
//!
//! It all runs in the caller's future, so the pool's hooks, timeouts and cancelling work as for the bare query.

use std::any::Any;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::quality::FixedState;
use tokio::time::Instant;

use super::load::{Loaded, Loader};
use super::statements::{Bypass, Statement};
use super::{Cached, Mode, QueryKey, Shared, answer_of, is_young_enough, refused};
use crate::cache::{Claim, Computed, Dependencies, Explanation, Lead, Ran};
use crate::engine::{Dialect, Sent, Take};
use crate::query::plan::{Arguments, Plan, unfollowed_by};
use crate::{Error, Result};

/// About what an entry takes besides its rows and its key, and what each of its dependencies does.
const ENTRY_BYTES: usize = 600;
const DEPENDENCY_BYTES: usize = 64;

type AnyAnswer = Box<dyn Any + Send + Sync>;
/// The caller's mapper.
type MapRows<'m, DB> = &'m mut (dyn FnMut(Vec<<DB as sqlx::Database>::Row>) -> sqlx::Result<AnyAnswer> + Send);

pub(super) struct Read<'a, DB: Dialect> {
    pub shared: &'a Shared<DB>,
    pub key: QueryKey,
    pub query: Sent<DB>,
    pub mode: Mode,
    /// With when the call began.
    pub max_age: Option<(Duration, Instant)>,
    pub has_state: bool,
    pub row_size: usize,
}

/// What a read ends with.
enum Answered {
    Shared(Arc<Computed<Cached>>),
    Own(AnyAnswer),
}

impl<DB: Dialect> Read<'_, DB> {
    /// `would_hit` is the result that a read in shadow mode found.
    pub async fn run<A: Clone + 'static>(
        self,
        would_hit: Option<Arc<Computed<Cached>>>,
        map: MapRows<'_, DB>,
    ) -> sqlx::Result<A> {
        let answered = match would_hit {
            Some(found) => self.compare(&found, map).await,
            None => self.miss(map).await,
        };
        let answer = match answered.inspect_err(|error| self.note_error(error))? {
            Answered::Shared(found) => answer_of(&found),
            Answered::Own(answer) => answer.downcast().ok().map(|answer| *answer),
        };
        answer.ok_or_else(|| refused("a result has another type than its key says"))
    }

    fn note_error(&self, error: &sqlx::Error) {
        let cache = &self.shared.results.cache;
        cache.telemetry.load_errors.add(1);
        // Any answer of the database's may be the caller's doing.
        if matches!(error, sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::WorkerCrashed) {
            cache.load_health.record(Some(&Error::retryable(error.to_string())));
        }
    }

    fn loader(&self) -> Loader<'_, DB> {
        Loader::new(&self.shared.planner, &self.query, &self.key.arguments, self.key.take)
    }

    async fn miss(&self, map: MapRows<'_, DB>) -> sqlx::Result<Answered> {
        let Shared { results, statements, .. } = self.shared;
        results.cache.telemetry.misses.add(1);
        let ((statement, is_worth_plan), mut loader) = (statements.for_read(self.key.sql.as_str()), self.loader());
        if !is_worth_plan {
            loader.do_not_plan();
        }
        let why = match self.bypass(loader.known_plan()) {
            Some(why) => why,
            None if !is_worth_plan => Bypass::FirstRead,
            None if !statements.is_worth_caching(&statement, FixedState::default().hash_one(&self.key)) => {
                Bypass::Unrewarding
            }
            None => match results.claim(&self.key, |found| is_young_enough(found, self.max_age)).await {
                Claim::Lead(lead) => return self.lead(lead, loader, statement, map).await,
                Claim::Found(found) if self.mode == Mode::Shadow => {
                    statement.misses.fetch_add(1, Relaxed);
                    return self.compare(&found, map).await;
                }
                Claim::Found(found) => {
                    statement.misses.fetch_add(1, Relaxed);
                    return Ok(Answered::Shared(found));
                }
                Claim::Alone if results.cache.is_trusted() => {
                    self.bypass(self.loader().known_plan()).unwrap_or(Bypass::Alone)
                }
                Claim::Alone => Bypass::Stale,
            },
        };
        let began = Instant::now();
        let rows = loader.bare().await?;
        drop(loader);
        self.went_around(&statement, why, began);
        map(rows).map(Answered::Own)
    }

    /// Why this read cannot be cached, as far as is known.
    fn bypass(&self, plan: Option<&Arc<Plan<DB>>>) -> Option<Bypass> {
        match self.mode {
            Mode::Off => Some(Bypass::Off),
            _ if self.has_state => Some(Bypass::MapperHasState),
            _ => self
                .shared
                .planner
                .unfollowed(plan?, &self.key.arguments, self.max_age.is_some())
                .map(Bypass::Unfollowed),
        }
    }

    fn went_around(&self, statement: &Statement, why: Bypass, began: Instant) {
        let results = &self.shared.results;
        results.read_apart(&self.key);
        results.cache.telemetry.loaded_in(began.elapsed());
        results.cache.load_health.record(None);
        if let Bypass::Unfollowed(cause) = &why {
            results.unfollowed.record(&self.key, Some(cause));
        }
        if statement.bypassed(why.clone()) {
            // Not its text, which may have values in it.
            tracing::warn!(
                store = &*results.cache.settings.name,
                "a query is not cached: {why}. `statements` tells which"
            );
        }
    }

    async fn lead(
        &self,
        lead: Lead<'_, QueryKey, Cached>,
        mut loader: Loader<'_, DB>,
        statement: Arc<Statement>,
        map: MapRows<'_, DB>,
    ) -> sqlx::Result<Answered> {
        let (cache, began) = (&self.shared.results.cache, Instant::now());
        let unfollowed =
            |plan: &Plan<DB>| self.shared.planner.unfollowed(plan, &self.key.arguments, self.max_age.is_some());
        let loaded = loader.followed(|| lead.begin(), unfollowed).await;
        drop(loader);
        let (rows, plan, notes, read) = match loaded {
            Ok(Loaded::Followed { rows, plan, notes, read }) => (rows, plan, notes, read),
            Ok(Loaded::Bare { rows, why }) => {
                lead.dismiss();
                self.went_around(&statement, Bypass::Unfollowed(why), began);
                return map(rows).map(Answered::Own);
            }
            Err(error) => {
                lead.dismiss();
                return Err(error);
            }
        };
        let bytes = self.weigh(&rows, &read);
        let Some(bytes) = u32::try_from(bytes).ok().filter(|bytes| u64::from(*bytes) <= cache.settings.capacity) else {
            lead.dismiss();
            self.went_around(&statement, Bypass::TooLarge, began);
            return map(rows).map(Answered::Own);
        };
        let digest = (self.mode == Mode::Shadow).then(|| digest_of::<DB>(&rows, plan.is_ordered()));
        let answer = map(rows)?;
        cache.telemetry.loaded_in(began.elapsed());
        statement.misses.fetch_add(1, Relaxed);
        statement.bytes.fetch_add(bytes.into(), Relaxed);
        let (needs_max_age, drops) = (plan.gap(&self.key.arguments).is_some(), Arc::clone(&statement.drops));
        let value = Ok(Cached { answer, statement, bytes, needs_max_age, digest });
        let ran = Ran { value, read, may_be_cached: self.shared.mode() == self.mode, unfollowed: None };
        Ok(Answered::Shared(lead.finish(began, notes, ran, drops)))
    }

    fn weigh(&self, rows: &[DB::Row], read: &Dependencies) -> usize {
        let key = self.key.sql.as_str().len() + 2 * self.key.arguments.size();
        let mut bytes = ENTRY_BYTES + key + read.count() * DEPENDENCY_BYTES + rows.len() * self.row_size;
        rows.iter().for_each(|row| DB::show_values(row, &mut |value| bytes += value.map_or(0, <[u8]>::len)));
        bytes
    }

    /// Answers from the database, and counts a result that would have differed.
    async fn compare(&self, found: &Computed<Cached>, map: MapRows<'_, DB>) -> sqlx::Result<Answered> {
        let mut loader = self.loader();
        let rows = loader.bare().await?;
        let digest = loader.known_plan().map(|plan| digest_of::<DB>(&rows, plan.is_ordered()));
        drop(loader);
        let differs = |cached: &&Arc<Cached>| cached.digest.zip(digest).is_some_and(|(kept, now)| kept != now);
        // One that was dropped meanwhile was right when this read began.
        let wrong = found.value.as_ref().ok().filter(differs).filter(|_| !found.registration.is_outdated());
        wrong.inspect(|cached| _ = cached.statement.mismatches.fetch_add(1, Relaxed));
        if wrong.is_some() || self.shared.mode() != Mode::Shadow {
            self.shared.results.read_apart(&self.key);
        }
        map(rows).map(Answered::Own)
    }
}

/// With no ORDER BY, the same rows may come in another order.
fn digest_of<DB: Dialect>(rows: &[DB::Row], is_ordered: bool) -> u64 {
    let of_row = |(place, row): (usize, &DB::Row)| {
        let mut hasher = FixedState::default().build_hasher();
        is_ordered.then_some(place).hash(&mut hasher);
        DB::show_values(row, &mut |value| value.hash(&mut hasher));
        hasher.finish()
    };
    rows.iter().enumerate().map(of_row).fold(0, u64::wrapping_add)
}

impl<DB: Dialect> Shared<DB> {
    pub(super) async fn explain(&self, mut query: Sent<DB>, has_max_age: bool) -> Result<Explanation> {
        let arguments = Arguments::of(&mut query);
        let (plan, mut read) = Loader::new(&self.planner, &query, &arguments, Take::All).explain().await?;
        if self.statements.get(query.sql.as_str()).is_some_and(|statement| statement.is_resting()) {
            read.note(&format!("few of its misses are cached, since {}", Bypass::Unrewarding));
        }
        Ok(read.explain(
            self.planner.stopped().cloned().or_else(|| unfollowed_by(plan.gap(&arguments)?, has_max_age)).as_ref(),
        ))
    }
}
