//! A query's plan: whether its changes can be followed, and how a run finds the rows that it depends on.
//! The query cache and derived values share all of this.
//!
//! | Job | Files |
//! |---|---|
//! | Keeping plans, and the one session that they answer for | `planner` |
//! | Making one, from the server's word and the analysis | `survey` |
//! | Its side query, and the dependencies that an answer to that gives | `side` |

mod planner;
mod side;
mod survey;

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};

use foldhash::HashMap;
use parking_lot::Mutex;
use sqlx::SqlStr;

use self::survey::Survey;
use super::analysis::Detail;
use crate::Error;
use crate::cache::{Dependencies, Dependency, Registration};
use crate::engine::{Dialect, Gap, GapKind, Sent, is_cancelled, may_mean_now};
use crate::schema::Definitions;
pub(super) use planner::{Arguments, Planner};
pub(super) use side::{Check, Side};

/// A plan keeps so many side queries, which differ in the parameters that are NULL.
const MOST_SIDES: usize = 64;
/// After so many runs in a row whose joins led to too many rows, only one run in `JOINS_TRIED_EVERY` follows them.
const WASTED_JOINS: u32 = 8;
const JOINS_TRIED_EVERY: u32 = 64;

pub(crate) struct Plan<DB: Dialect> {
    survey: Survey<DB>,
    definitions: Arc<Definitions>,
    /// Outdated by DDL on anything that it was made from.
    registration: Registration,
    /// The caller's text, marked so that sqlx takes no statement that it prepared for an older schema.
    marked: SqlStr,
    sides: Mutex<HashMap<(u64, Detail, bool), Arc<Side>>>,
    /// How often a side query has failed where the bare query worked. Each time, the next asks for less.
    failures: AtomicU8,
    wasted_joins: AtomicU32,
}

impl<DB: Dialect> Plan<DB> {
    /// The error for a statement that must not run.
    pub fn refusal(&self) -> Option<&str> {
        self.survey.gaps.iter().find(|gap| gap.kind == GapKind::Writes).map(|gap| &*gap.why)
    }

    /// Whether it must run in a transaction that cannot write.
    pub fn may_write(&self) -> bool {
        self.survey.gaps.iter().any(|gap| gap.kind == GapKind::Opaque)
    }

    pub fn is_ordered(&self) -> bool {
        self.survey.is_ordered
    }

    /// Whether each of its parameters has an argument.
    pub fn is_bound_by(&self, arguments: &Arguments) -> bool {
        arguments.count >= self.survey.parameters
    }

    /// The worst reason why a result with these arguments can change unseen.
    pub fn gap(&self, arguments: &Arguments) -> Option<Gap> {
        let worst = self.survey.gaps.iter().min_by_key(|gap| std::cmp::Reverse(gap.kind)).cloned();
        let reads_clock = || self.survey.names_time_type && may_mean_now(arguments.values());
        worst.or_else(|| {
            reads_clock().then(|| GapKind::Unfollowed.because("an argument may be read as the present time"))
        })
    }

    /// The database's number for each relation that it reads.
    pub fn relations(&self) -> impl Iterator<Item = i64> {
        self.survey.inventory.relations.iter().map(|relation| relation.id)
    }

    /// Those of its tables whose changes are in the log.
    pub fn tracked(&self) -> impl Iterator<Item = &str> {
        self.survey.tracked.iter().flatten().map(|tracked| &*tracked.table.store)
    }

    /// The query by itself.
    pub fn bare(&self, query: &Sent<DB>) -> Sent<DB> {
        Sent { persistent: query.persistent && !self.survey.may_be_folded, ..query.with_sql(self.marked.clone()) }
    }

    /// The side query for these arguments. Without them, it is the one for none being NULL.
    pub async fn side(&self, connection: &mut DB::Connection, query: Option<&Sent<DB>>) -> sqlx::Result<Arc<Side>> {
        let tests =
            Vec::from_iter(self.survey.analyzed.iter().flat_map(|it| &it.analysis.null_tests).map(|test| test.0));
        let nulls = match query.filter(|_| !tests.is_empty()) {
            Some(query) => DB::are_null(connection, query, tests).await?,
            None => Vec::new(),
        };
        let nulls = nulls.iter().rev().fold(0, |bits, is_null| bits << 1 | u64::from(*is_null));
        let rests = self.wasted_joins.load(Relaxed) >= WASTED_JOINS && fastrand::u32(..JOINS_TRIED_EVERY) != 0;
        let failures = self.failures.load(Relaxed);
        let detail = match failures {
            0 if !rests => Detail::Joins,
            0 | 1 => Detail::Values,
            _ => Detail::Tables,
        };
        let (key, mut sides) = ((nulls, detail, failures < 3), self.sides.lock());
        if sides.len() == MOST_SIDES && !sides.contains_key(&key) {
            sides.clear();
        }
        Ok(Arc::clone(sides.entry(key).or_insert_with(|| Arc::new(Side::new(&self.survey, (nulls, detail), key.2)))))
    }

    /// A side query has failed, and the bare query has then worked.
    pub fn note_failure(&self, error: &Error) {
        if !error.is_retryable() || is_cancelled(error) {
            tracing::warn!(kind = ?error.kind(), "a query's dependencies could not be read, and will be wider: `explain` shows them");
            let _at_its_most = self.failures.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1));
        }
    }

    fn note_joins(&self, were_wasted: bool) {
        match were_wasted {
            true => _ = self.wasted_joins.fetch_update(Relaxed, Relaxed, |count| count.checked_add(1)),
            false => self.wasted_joins.store(0, Relaxed),
        }
    }

    /// Adds what each of its results depends on, whatever its rows.
    fn add_to(&self, read: &mut Dependencies) {
        self.definitions.depend_on(read);
        if self.may_write() {
            read.add(Dependency::any_commit());
            read.note("any commit drops it, since it may read anything");
        }
        if let Some(why) = &self.survey.why_whole {
            read.note(&format!("its tables are whole, since {why}"));
        }
        if self.failures.load(Relaxed) > 0 {
            read.note("finding its rows failed, as it does when a view hides a table from this role");
        }
        if self.wasted_joins.load(Relaxed) >= WASTED_JOINS {
            read.note("its joins lead to too many rows to follow");
        }
    }
}

/// Why a result is not cached, with the remedy. `None` if it is, since its caller has given a `max_age`.
pub(super) fn unfollowed_by(gap: Gap, has_max_age: bool) -> Option<Error> {
    match gap.kind {
        GapKind::Unfollowed | GapKind::Opaque if has_max_age => None,
        GapKind::Unfollowed | GapKind::Opaque => {
            Some(Error::invalid(format!("{}; to cache it anyway, give it a `max_age`", gap.why)))
        }
        GapKind::Private => Some(Error::invalid(format!("{}, so its result may depend on who asks", gap.why))),
        GapKind::Writes => Some(Error::invalid(gap.why)),
    }
}
