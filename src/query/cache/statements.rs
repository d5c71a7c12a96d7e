//! Counts what becomes of each text's reads, and decides by that whether a miss is worth its side query.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use serde::Serialize;

use crate::Error;
use crate::cache::Drops;

/// About how much memory the statements of one cache may take.
const MOST_BYTES: u64 = 8 << 20;
/// While so many texts have been read only once, a new one is not planned until its second read.
const MOST_UNREPEATED: u64 = 1000;

/// How many misses a statement may cache that nobody reads again. Past as many more of keys that had been read before,
/// it caches only one miss in `SAMPLED`.
const CREDIT: i64 = 1000;
/// A hit saves about as much as this many side queries cost.
const HIT_IS_WORTH: i64 = 4;
const SAMPLED: u32 = 64;
/// How many keys that were read and not cached are remembered.
const REMEMBERED_KEYS: usize = 1 << 16;

/// One SQL text's counts, from [`QueryCache::statements`](super::QueryCache::statements).
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct StatementStats {
    /// The text.
    pub sql: String,
    /// Reads answered from memory. In shadow mode, those that would have been.
    pub hits: u64,
    /// Reads that loaded a result for the cache, or waited for one.
    pub misses: u64,
    /// Reads that went around the cache.
    pub bypasses: u64,
    /// Why the latest of those did.
    pub reason: Option<String>,
    /// In shadow mode, the hits whose rows differed from the database's.
    pub mismatches: u64,
    /// About how much memory its results take now.
    pub bytes: u64,
    /// How many of its results each table's changes have dropped.
    pub drops: BTreeMap<String, u64>,
}

#[derive(Default)]
pub(super) struct Statement {
    pub hits: AtomicU64,
    pub misses: AtomicU64,
    pub mismatches: AtomicU64,
    pub bytes: AtomicU64,
    pub drops: Arc<Drops>,
    /// Those that were not hits.
    reads: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    bypasses: u64,
    reason: Option<Bypass>,
    has_warned: bool,
    /// The misses that were cached, less what hits have earned back.
    debt: i64,
    hits_credited: u64,
}

/// Why a read went around the cache.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Bypass {
    #[error("the cache is off")]
    Off,
    #[error("the change log's reader is down or behind")]
    Stale,
    #[error(
        "its mapper captures variables or is a function pointer, so equal rows may give other values: map the result instead"
    )]
    MapperHasState,
    #[error("its results are seldom read again before they are dropped")]
    Unrewarding,
    #[error("most texts are read only once, so a text is planned at its second read: bind values as parameters")]
    FirstRead,
    #[error("the run that it waited for gave nothing that it could take")]
    Alone,
    #[error("its result is larger than the cache")]
    TooLarge,
    #[error("{0}")]
    Unfollowed(Error),
}

pub(super) struct Statements {
    by_text: moka::sync::Cache<Arc<str>, Arc<Statement>>,
    unrepeated: AtomicU64,
    /// Half of each key's hash, at a place that the other half picks.
    seen_keys: Box<[AtomicU32]>,
}

impl Statement {
    /// True if its cause is one to warn of, and the first.
    pub fn bypassed(&self, why: Bypass) -> bool {
        let mut state = self.state.lock();
        // An error of the database's is left out, since it may quote values.
        let is_fault =
            matches!(&why, Bypass::Unfollowed(cause) if cause.is_invalid()) || matches!(why, Bypass::MapperHasState);
        (state.bypasses, state.reason) = (state.bypasses + 1, Some(why));
        is_fault && !std::mem::replace(&mut state.has_warned, true)
    }

    pub fn is_resting(&self) -> bool {
        self.state.lock().debt >= CREDIT
    }
}

impl Statements {
    pub fn new() -> Self {
        let by_text = moka::sync::Cache::builder()
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|sql: &Arc<str>, _| u32::try_from(sql.len() + 1024).unwrap_or(u32::MAX))
            .max_capacity(MOST_BYTES);
        let seen_keys = std::iter::repeat_with(AtomicU32::default).take(REMEMBERED_KEYS).collect();
        Self { by_text: by_text.build(), unrepeated: AtomicU64::new(0), seen_keys }
    }

    pub fn get(&self, sql: &str) -> Option<Arc<Statement>> {
        self.by_text.get(sql)
    }

    /// For a read that did not hit. Also tells whether its text is worth a plan.
    pub fn for_read(&self, sql: &str) -> (Arc<Statement>, bool) {
        let statement = self.get(sql).unwrap_or_else(|| self.by_text.get_with(sql.into(), Arc::default));
        let is_worth_plan = match statement.reads.fetch_add(1, Relaxed) {
            0 => self.unrepeated.fetch_add(1, Relaxed) < MOST_UNREPEATED,
            1 => self.unrepeated.fetch_sub(1, Relaxed) > 0,
            _ => true,
        };
        (statement, is_worth_plan)
    }

    /// Whether to cache a miss of the key that has this hash.
    pub fn is_worth_caching(&self, statement: &Statement, key: u64) -> bool {
        let (mut state, hits) = (statement.state.lock(), statement.hits.load(Relaxed));
        let earned =
            HIT_IS_WORTH.saturating_mul((hits - std::mem::replace(&mut state.hits_credited, hits)).cast_signed());
        state.debt = state.debt.saturating_sub(earned).max(0);
        let is_repeat =
            || self.seen_keys[(key >> 32) as usize % REMEMBERED_KEYS].swap(key as u32, Relaxed) == key as u32;
        let is_on_credit = state.debt < CREDIT || state.debt < 2 * CREDIT && is_repeat();
        state.debt += i64::from(is_on_credit);
        is_on_credit || fastrand::u32(..SAMPLED) == 0
    }

    /// The most read first.
    pub fn report(&self) -> Vec<StatementStats> {
        let report = |(sql, statement): (Arc<Arc<str>>, Arc<Statement>)| {
            let state = statement.state.lock();
            StatementStats {
                sql: sql.to_string(),
                hits: statement.hits.load(Relaxed),
                misses: statement.misses.load(Relaxed),
                bypasses: state.bypasses,
                reason: state.reason.as_ref().map(Bypass::to_string),
                mismatches: statement.mismatches.load(Relaxed),
                bytes: statement.bytes.load(Relaxed),
                drops: statement.drops.counts(),
            }
        };
        self.by_text.run_pending_tasks();
        let mut all: Vec<StatementStats> = self.by_text.iter().map(report).collect();
        all.sort_by_key(|it| std::cmp::Reverse(it.hits + it.misses + it.bypasses));
        all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_statement_stops_paying_for_results_that_are_not_read_and_begins_again() {
        let (statements, statement) = (Statements::new(), Statement::default());
        fastrand::seed(1);
        let paid = |keys: &mut dyn Iterator<Item = u64>| {
            keys.filter(|key| statements.is_worth_caching(&statement, key.wrapping_mul(0x9e37_79b9_7f4a_7c15))).count()
        };
        assert_eq!(paid(&mut (1..=1000)), 1000);
        assert!((5..40).contains(&paid(&mut (1001..=2000))), "only a sample of new keys");
        assert!(paid(&mut (1001..=1500)) > 490, "a key that is read again");
        assert!(paid(&mut std::iter::repeat_n(7, 10_000)) < 800, "a result that is always dropped first");
        statement.hits.fetch_add(500, Relaxed);
        assert_eq!(paid(&mut (3001..=4000)), 1000);
    }
}
