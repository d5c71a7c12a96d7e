//! The query cache: what users call, and a hit.
//!
//! | Job | Files |
//! |---|---|
//! | Taking an sqlx query apart | `probe` |
//! | Any read that does not hit | `miss`, and its exchanges with the database in `load` |
//! | Counts for each text, and whether caching it pays | `statements` |

mod builder;
mod load;
mod miss;
mod probe;
mod statements;

use std::any::{Any, TypeId};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use derive_where::derive_where;
use sqlx::{Execute, SqlStr};
use tokio::time::Instant;

use self::miss::Read;
use self::probe::Probe;
use self::statements::{Statement, Statements};
use super::derived::until_followed;
use super::plan::{Arguments, Planner};
use crate::cache::{
    Cache, CacheKind, CacheSettings, CacheStatus, Computed, Explanation, Freshness, Monitored, Progress, Results,
    RunScope, Weigher,
};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, Sent, Take};
use crate::hub::Interest;
use crate::task::Task;
use crate::{Error, Health, Result, Stats, Status, task};
pub use builder::QueryCacheBuilder;
pub use probe::CacheableQuery;
pub use statements::StatementStats;

/// Caches sqlx queries, and drops a result when a row that it depends on changes. The SQL tells which rows those are.
///
/// It takes a query as the pool would, and gives the same rows and errors. What it cannot follow, such as a table that is not
/// [tracked](crate::Database::track) or the clock, it reads from the database each time.
///
#[doc = with_posts!()]
/// db.track(["posts"]).await?;
/// let cache = db.query_cache().open().await?;
/// let slug = || sqlx::query_scalar::<_, String>("SELECT slug FROM posts WHERE id = $1").bind(1);
/// assert_eq!(*cache.fetch_one(slug()).await?, "tea");
///
/// sqlx::query("INSERT INTO posts (id, slug) VALUES (2, 'coffee')").execute(db.pool()).await?;
/// db.catch_up(std::time::Duration::from_secs(5)).await?;
/// assert_eq!((cache.fetch_all(slug()).await?.len(), cache.stats().drops.len()), (1, 0));
/// # Ok(()) }
/// ```
///
/// Clones share everything. Every method is cancel safe.
#[derive_where(Clone, Debug)]
pub struct QueryCache<DB: Dialect> {
    #[derive_where(skip(Debug))]
    shared: Arc<Shared<DB>>,
    max_age: Option<Duration>,
}

/// What a [`QueryCache`] does with reads. It serializes in lower case.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Mode {
    /// It answers from memory when it can.
    #[default]
    On,
    /// Every read goes to the database, and nothing is kept.
    Off,
    /// Every read is answered by the database. It keeps results all the same, and counts the hits that there would have
    /// been, and those of them whose rows [differed](StatementStats::mismatches).
    Shadow,
}

struct Shared<DB: Dialect> {
    results: Arc<Results<QueryKey, Cached>>,
    planner: Planner<DB>,
    statements: Statements,
    mode: AtomicU8,
    _interest: Interest,
    _ticks: Option<Task>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct QueryKey {
    sql: SqlStr,
    arguments: Arguments,
    take: Take,
    /// The query's type, which has its mapper's or its row's in it.
    mapper: TypeId,
}

/// A result.
struct Cached {
    /// The `Answer` that its key's query gives.
    answer: Box<dyn Any + Send + Sync>,
    statement: Arc<Statement>,
    bytes: u32,
    /// Only a call with a `max_age` may take it.
    needs_max_age: bool,
    /// A hash of its rows, in shadow mode.
    digest: Option<u64>,
}

impl Drop for Cached {
    fn drop(&mut self) {
        self.statement.bytes.fetch_sub(self.bytes.into(), Ordering::Relaxed);
    }
}

/// What a call makes of its rows.
trait Answer<Row>: Clone + Send + Sync + 'static {
    const TAKE: Take;

    fn of(rows: Vec<Row>) -> Self;
}

impl<Row: Send + Sync + 'static> Answer<Row> for Arc<[Row]> {
    const TAKE: Take = Take::All;

    fn of(rows: Vec<Row>) -> Self {
        rows.into()
    }
}

impl<Row: Send + Sync + 'static> Answer<Row> for Option<Arc<Row>> {
    const TAKE: Take = Take::First;

    fn of(mut rows: Vec<Row>) -> Self {
        rows.pop().map(Arc::new)
    }
}

/// Whether a call with this `max_age` that began at `asked` may take a result.
fn is_young_enough(found: &Computed<Cached>, max_age: Option<(Duration, Instant)>) -> bool {
    match max_age {
        Some((age, asked)) => asked.saturating_duration_since(found.began) < age,
        None => found.value.as_ref().is_ok_and(|cached| !cached.needs_max_age),
    }
}

/// For what flowstore itself refuses.
fn refused(why: impl ToString) -> sqlx::Error {
    sqlx::Error::InvalidArgument(why.to_string())
}

impl<DB: Dialect> QueryCache<DB> {
    async fn open(log: Arc<ChangeLog<DB>>, settings: CacheSettings, mode: Mode) -> Result<Self> {
        let (hub, planner) = (&log.hub, Planner::new(Arc::clone(&log)));
        let _interest = hub.dependents.add_interest(Some(settings.staleness_bound()));
        let weigher: Weigher<QueryKey, Computed<Cached>> =
            Box::new(|_, found| found.and_then(|found| found.value.as_ref().ok()).map_or(1, |cached| cached.bytes));
        let freshness = Freshness::of_log(Arc::clone(&hub.progress), settings.staleness_bound());
        let cache = Cache::new(settings, Some(weigher), Some(freshness));
        let _ticks = cache.start_ticking()?;
        let results = Results::new(cache, Arc::clone(&hub.dependents.graph), None, 0);
        let shared = Arc::new(Shared {
            results,
            planner,
            statements: Statements::new(),
            mode: (mode as u8).into(),
            _interest,
            _ticks,
        });
        hub.add_cache(Arc::downgrade(&shared) as _);
        shared.planner.find_session().await?;
        until_followed(&log).await.map(|()| Self { shared, max_age: None })
    }

    /// All of a query's rows, from memory or else the database. Concurrent misses of one query share a load. It has every
    /// commit that this process has made through flowstore.
    ///
    /// # Errors
    /// Those that the pool would give, which are not cached. [`InvalidArgument`](sqlx::Error::InvalidArgument) for a
    /// statement that writes or locks, and for a call inside a derived value's function.
    pub fn fetch_all<Q: CacheableQuery<DB>>(
        &self,
        query: Q,
    ) -> impl Future<Output = sqlx::Result<Arc<[Q::Row]>>> + Send {
        self.fetch(query)
    }

    /// The same for its first row, if it has one. That there is none is cached too.
    pub fn fetch_optional<Q: CacheableQuery<DB>>(
        &self,
        query: Q,
    ) -> impl Future<Output = sqlx::Result<Option<Arc<Q::Row>>>> + Send {
        self.fetch(query)
    }

    /// The same, with [`RowNotFound`](sqlx::Error::RowNotFound) if it has none.
    pub fn fetch_one<Q: CacheableQuery<DB>>(&self, query: Q) -> impl Future<Output = sqlx::Result<Arc<Q::Row>>> + Send {
        futures::FutureExt::map(self.fetch_optional(query), |row| row?.ok_or(sqlx::Error::RowNotFound))
    }

    async fn fetch<Q: CacheableQuery<DB>, A: Answer<Q::Row>>(&self, query: Q) -> sqlx::Result<A> {
        let (shared, probe) = (&*self.shared, Probe::default());
        RunScope::refuse_read_of(|| Arc::clone(&shared.results.cache.settings.name)).map_err(refused)?;
        let (mut sent, mut mapper) = probe.take_apart(query)?;
        let arguments = Arguments::of(&mut sent);
        let Sent { sql, arguments: values, persistent } = sent;
        let key = QueryKey { sql, arguments, take: A::TAKE, mapper: typeid::of::<Q>() };
        let (mode, max_age) = (self.mode(), self.max_age.map(|age| (age, Instant::now())));
        let hit = if mode == Mode::Off || Q::HAS_STATE { None } else { shared.hit(&key, max_age) };
        if let Some(answer) = hit.as_ref().filter(|_| mode == Mode::On).and_then(|hit| answer_of(hit)) {
            return Ok(task::cooperatively(answer).await);
        }
        let query = Sent { sql: key.sql.clone(), arguments: values, persistent };
        let read = Read { shared, key, query, mode, max_age, has_state: Q::HAS_STATE, row_size: size_of::<Q::Row>() };
        let mut map = |rows| mapper.map(rows).map(|rows| Box::new(A::of(rows)) as _);
        // Boxed, so that the future of a hit stays small.
        Box::pin(read.run::<A>(hit, &mut map)).await
    }

    /// A handle whose calls take no result that is older than this. It also lets SQL be cached for that long which otherwise
    /// could not be, since it reads the clock, a function of your own, or a table that is not tracked.
    ///
    #[doc = with_posts!()]
    /// let cache = db.query_cache().open().await?;
    /// let dice = || sqlx::query_scalar::<_, i64>("SELECT random()");
    /// let hour = cache.max_age(std::time::Duration::from_secs(3600));
    /// assert_eq!(hour.fetch_one(dice()).await?, hour.fetch_one(dice()).await?);
    /// assert_ne!(cache.fetch_one(dice()).await?, cache.fetch_one(dice()).await?);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn max_age(&self, age: Duration) -> Self {
        Self { shared: Arc::clone(&self.shared), max_age: Some(age) }
    }

    /// Tells whether a query would be cached, why not, and what would drop it. The query itself does not run. Leave its
    /// parameters unbound to ask about any arguments that are not NULL.
    ///
    #[doc = with_posts!()]
    /// db.track(["posts"]).await?;
    /// let cache = db.query_cache().open().await?;
    /// let explanation = cache.explain(sqlx::query("SELECT slug FROM posts WHERE id = $1")).await?;
    /// assert_eq!(explanation.to_string(), "cached\n  posts: rows by id; updates of id, slug");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, as for SQL that it does not take.
    pub fn explain<'q, Q: Execute<'q, DB>>(
        &self,
        query: Q,
    ) -> impl Future<Output = Result<Explanation>> + Send + use<'_, DB, Q> {
        let query = Sent::of(query);
        async move { self.shared.explain(query?, self.max_age.is_some()).await }
    }

    /// The counts of each SQL text, the most read first. Those that have not been read for long may be forgotten.
    pub fn statements(&self) -> Vec<StatementStats> {
        self.shared.statements.report()
    }

    /// What it does with reads.
    pub fn mode(&self) -> Mode {
        self.shared.mode()
    }

    /// Changes that for every clone. A change drops all results.
    pub fn set_mode(&self, mode: Mode) {
        if self.shared.mode.swap(mode as u8, Ordering::SeqCst) != mode as u8 {
            self.invalidate_all();
        }
    }

    /// Drops all results.
    pub fn invalidate_all(&self) {
        self.shared.results.invalidate_all();
    }

    /// Its counts so far. A read that went around it counts as a miss and a load.
    pub fn stats(&self) -> Stats {
        self.shared.results.cache.stats()
    }

    /// The health of the change log and of its connections. A query's own error does not count. It is
    /// [`Uncached`](Health::Uncached) while reads go around it because their SQL cannot be followed.
    pub fn status(&self) -> Status {
        self.shared.status()
    }
}

fn answer_of<A: Clone + 'static>(found: &Computed<Cached>) -> Option<A> {
    found.value.as_ref().ok()?.answer.downcast_ref().cloned()
}

impl<DB: Dialect> Shared<DB> {
    fn mode(&self) -> Mode {
        [Mode::On, Mode::Off, Mode::Shadow][usize::from(self.mode.load(Ordering::SeqCst))]
    }

    fn hit(&self, key: &QueryKey, max_age: Option<(Duration, Instant)>) -> Option<Arc<Computed<Cached>>> {
        // A result that is too old must not count as a hit.
        if max_age.is_some() && !is_young_enough(&*self.results.cache.hot_set.settled_entry(key)?.value?, max_age) {
            return None;
        }
        let found = self.results.hit(key).filter(|found| is_young_enough(found, max_age))?;
        found.value.as_ref().ok()?.statement.hits.fetch_add(1, Ordering::Relaxed);
        Some(found)
    }

    fn status(&self) -> Status {
        let cause: Option<Error> = self.planner.stopped().cloned().or_else(|| self.results.unfollowed.cause());
        self.results.cache.status(cause.map(|cause| (Health::Uncached, cause)))
    }
}

impl<DB: Dialect> Monitored for Shared<DB> {
    fn report(&self) -> CacheStatus {
        self.results.cache.report(CacheKind::QueryCache, self.status())
    }

    fn progress(&self) -> Option<&Progress> {
        Some(&self.results.cache.freshness.as_ref()?.progress)
    }
}
