//! Keeps one cache's plans.
//!
//! A hit touches no connection, so a cache answers for one session: one role, search path and time zone. The invariant:
//! each result that is cached was read in that session, and once another has been seen, none is cached.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use moka::policy::EvictionPolicy;
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};
use tokio::time::Instant;

use super::survey::{NOT_A_READ, Survey, is_refused};
use super::{Check, Plan, Side, unfollowed_by};
use crate::cache::{DEFAULT_MAX_AGE, Dependencies, Dependency};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, Pooled, Query, Sent, SideAnswer, is_lock_timeout, within};
use crate::{Error, Result};

/// About how much memory one cache's plans may take.
const MOST_BYTES: u64 = 32 << 20;
/// The catalog is quick to ask, so a server that takes this many times its patience has gone silent.
const PATIENCES: u32 = 2;

/// A query's arguments, as bytes.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Arguments {
    bytes: Vec<u8>,
    /// So many of the bytes are their types.
    types: usize,
    pub(super) count: usize,
}

impl Arguments {
    pub fn of<DB: Dialect>(query: &mut Sent<DB>) -> Self {
        let mut bytes = Vec::with_capacity(128);
        let types = DB::write_arguments(&mut query.arguments, &mut bytes);
        Self { bytes, types, count: sqlx::Arguments::len(&query.arguments) }
    }

    pub fn values(&self) -> &[u8] {
        &self.bytes[self.types..]
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }
}

/// A text, and the types of its arguments.
type PlanKey = (SqlStr, Box<[u8]>);

fn key_of(sql: &SqlStr, arguments: &Arguments) -> PlanKey {
    (sql.clone(), arguments.bytes[..arguments.types].into())
}

pub(crate) struct Planner<DB: Dialect> {
    pub log: Arc<ChangeLog<DB>>,
    id: u64,
    plans: moka::sync::Cache<PlanKey, Arc<Plan<DB>>>,
    session: OnceLock<String>,
    /// Set once another session has been seen.
    stopped: OnceLock<Error>,
    /// The latest text whose planning met a locked table.
    last_locked: Mutex<Option<(SqlStr, Instant, Error)>>,
}

impl<DB: Dialect> Planner<DB> {
    pub fn new(log: Arc<ChangeLog<DB>>) -> Self {
        let plans = moka::sync::Cache::builder()
            .eviction_policy(EvictionPolicy::lru())
            .weigher(|(sql, _): &PlanKey, _| u32::try_from(8 * sql.as_str().len() + 8192).unwrap_or(u32::MAX))
            .max_capacity(MOST_BYTES)
            .time_to_live(DEFAULT_MAX_AGE);
        Self {
            log,
            id: fastrand::u64(..),
            plans: plans.build(),
            session: OnceLock::new(),
            stopped: OnceLock::new(),
            last_locked: Mutex::default(),
        }
    }

    /// Takes the pool's session for the cache's own.
    pub async fn find_session(&self) -> Result<()> {
        let runner = &self.log.runner;
        let mut connection = Pooled::acquire(&runner.pool).await?;
        connection.close_unless_ended();
        let found = async {
            DB::script(&mut connection, DB::begin_read(&[])).await?;
            self.check_session(&mut connection).await?;
            DB::script(&mut connection, "ROLLBACK".into()).await
        };
        within(runner.options.patience, found).await.map(|()| connection.transaction_ended())
    }

    async fn check_session(&self, connection: &mut DB::Connection) -> Result<&str> {
        let found = Query::new(format!("SELECT {}", DB::SESSION)).one::<DB>(connection).await?.text()?;
        let own = self.session.get_or_init(|| found.clone());
        if *own != found {
            self.stop(&found);
        }
        Ok(own)
    }

    fn stop(&self, other: &str) {
        let own = self.session.get().map_or("", String::as_str);
        let why = format!(
            "it answers for {own}, but one of the pool's connections had {other}, so nothing is cached any more: \
             give each kind of session a pool and a `Database` of its own"
        );
        if self.stopped.set(Error::invalid(why)).is_ok() {
            tracing::warn!("a cache has stopped, since its pool's sessions differ: its status says how");
            self.log.hub.dependents.graph.hit(&[Dependency::cache(self.id)]);
        }
    }

    /// Why nothing is cached any more.
    pub fn stopped(&self) -> Option<&Error> {
        self.stopped.get()
    }

    /// Why a query's result must not be cached.
    pub fn unfollowed(&self, plan: &Plan<DB>, arguments: &Arguments, has_max_age: bool) -> Option<Error> {
        let of_plan = || unfollowed_by(plan.gap(arguments)?, has_max_age);
        let unbound = || (!plan.is_bound_by(arguments)).then(|| Error::invalid("a parameter has no argument"));
        self.stopped().cloned().or_else(of_plan).or_else(unbound)
    }

    /// The same for one whose side query's check did not pass.
    pub fn why_rejected(&self, check: Check) -> Error {
        self.stopped().cloned().unwrap_or_else(|| match check {
            Check::Misjudged => Error::invalid("an argument that is not NULL passes a test for NULL"),
            _ => Error::invalid("the schema changed while it ran"),
        })
    }

    /// Why a statement must not run, even in a transaction that cannot write.
    pub async fn refusal_without_plan(&self, connection: &mut DB::Connection, query: &Sent<DB>) -> Option<String> {
        is_refused::<DB>(connection, query.sql.as_str()).await.then(|| NOT_A_READ.to_owned())
    }

    /// The query's plan, if it has one that is up to date.
    pub fn known(&self, sql: &SqlStr, arguments: &Arguments) -> Option<Arc<Plan<DB>>> {
        self.plans.get(&key_of(sql, arguments)).filter(|plan| !plan.registration.is_outdated())
    }

    /// Plans a query on a connection that is in no transaction. The inner error leaves that usable.
    pub async fn plan(
        &self,
        connection: &mut DB::Connection,
        query: &Sent<DB>,
        arguments: &Arguments,
    ) -> Result<Result<Arc<Plan<DB>>>> {
        let planned = async {
            DB::script(connection, DB::BEGIN_PLANNING.into()).await?;
            let plan = self.plan_within(connection, query, arguments).await;
            DB::script(connection, "ROLLBACK".into()).await.map(|()| plan)
        };
        within(self.time_limit(), planned).await
    }

    fn time_limit(&self) -> Duration {
        PATIENCES * self.log.runner.options.patience
    }

    /// Plans a query of a derived value's run, whose transaction the connection is in.
    pub async fn plan_for_run(
        &self,
        connection: &mut DB::Connection,
        query: &Sent<DB>,
        arguments: &Arguments,
    ) -> Result<Arc<Plan<DB>>> {
        if !DB::PLANS_APART {
            return self.plan_within(connection, query, arguments).await;
        }
        let asked = Instant::now();
        let mut apart = self.log.runner.planning_connection.lock().await;
        if let Some(plan) = self.known(&query.sql, arguments) {
            return Ok(plan);
        }
        // Otherwise each run that has queued for this text would wait for the same lock, in turn.
        let last_locked = self.last_locked.lock().clone();
        if let Some((_, _, error)) = last_locked.filter(|(sql, at, _)| *sql == query.sql && *at > asked) {
            return Err(error);
        }
        let plan = apart.run(None, self.time_limit(), async |apart| self.plan(apart, query, arguments).await).await?;
        if let Some(error) = plan.as_ref().err().filter(|error| is_lock_timeout(error)) {
            *self.last_locked.lock() = Some((query.sql.clone(), Instant::now(), error.clone()));
        }
        plan
    }

    async fn plan_within(
        &self,
        connection: &mut DB::Connection,
        query: &Sent<DB>,
        arguments: &Arguments,
    ) -> Result<Arc<Plan<DB>>> {
        let inspector = &self.log.inspector;
        let notes = inspector.hub.dependents.graph.start_notes();
        let session = self.check_session(connection).await?;
        let (survey, definitions) = Survey::take(connection, inspector, query, session).await?;
        let (definitions, mut read) = (inspector.definitions.watch(definitions), Dependencies::default());
        definitions.depend_on(&mut read);
        for store in survey.inventory.relations.iter().flat_map(|relation| &relation.stores) {
            [Dependency::reset(store), Dependency::generation(store)].into_iter().for_each(|it| read.add(it));
        }
        let plan = Arc::new(Plan {
            marked: AssertSqlSafe(Arc::<str>::from([query.sql.as_str(), &survey.mark].concat())).into_sql_str(),
            survey,
            definitions,
            registration: notes.register(read, |_| {}),
            sides: Default::default(),
            failures: 0.into(),
            wasted_joins: 0.into(),
        });
        self.plans.insert(key_of(&query.sql, arguments), Arc::clone(&plan));
        Ok(plan)
    }

    pub fn forget(&self, sql: &SqlStr, arguments: &Arguments) {
        self.plans.invalidate(&key_of(sql, arguments));
    }

    pub fn forget_all(&self) {
        self.plans.invalidate_all();
    }

    /// Adds what a result depends on. With no answer from its side query, each set is taken to have few values.
    /// Call it while the run's hits are being noted.
    pub fn follow(&self, plan: &Plan<DB>, side: &Side, answer: Option<&SideAnswer>, read: &mut Dependencies) -> Check {
        let check = answer.map_or(Check::Passed, Side::check);
        if check == Check::OtherSession {
            self.stop("another");
        }
        match check {
            _ if self.stopped().is_some() => return Check::OtherSession,
            // DDL that outdated it before the run began is not among the run's notes.
            Check::Passed if plan.registration.is_outdated() => return Check::Outdated,
            Check::Passed => {}
            _ => return check,
        }
        read.add(Dependency::cache(self.id));
        if let Some(were_wasted) = side.add_rows::<DB>(answer, &self.log.hub.dependents, read) {
            plan.note_joins(were_wasted);
        }
        plan.add_to(read);
        check
    }
}
