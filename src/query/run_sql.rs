//! Runs a query of a derived value's function, and adds its dependencies to the run's.

use std::sync::Arc;

use futures::StreamExt;

use super::plan::{Arguments, Check, Plan};
use super::session::{RunSession, recover};
use crate::cache::RunScope;
use crate::engine::{
    Dialect, Fetching, LOCK_TIMEOUT, Sent, Take, UNSUPPORTED, driver_code, is_cancelled, is_lock_timeout, kind_of,
};
use crate::{Error, Result};

impl<DB: Dialect> RunSession<DB> {
    /// Its rows, as they come. Any failure fails the run.
    pub fn run_sql(self: &Arc<Self>, query: sqlx::Result<Sent<DB>>, take: Take) -> Fetching<'_, DB> {
        let session = Arc::clone(self);
        self.stream(Box::pin(async_stream::try_stream! {
            let mut query = query.map_err(|error| session.note_failure(error))?;
            // Behind a pooler, sqlx finds a type's name only for a query that is not persistent.
            query.persistent &= !session.log.runner.options.transaction_pooler;
            let arguments = Arguments::of(&mut query);
            let mut turn = session.lock_transaction().await.map_err(|ended| session.refuse(ended))?;
            let (connection, mut has_replanned) = (&mut *turn.connection, false);
            let (plan, failure) = loop {
                let plan = session.plan(connection, &query, &arguments).await.map_err(|error| session.refuse(error))?;
                let Some(plan) = plan.as_ref().filter(|plan| session.may_follow(plan, &arguments)).cloned() else {
                    break (plan, None);
                };
                let failure = match plan.side(connection, Some(&query)).await {
                    Err(error) => error.into(),
                    Ok(side) => match side.send(connection, plan.bare(&query), take).await {
                        Err(error) => error,
                        Ok((answer, mut rows)) => {
                            let check = session.planner.follow(&plan, &side, Some(&answer), &mut session.seen.lock().read);
                            if check == Check::Passed {
                                while let Some(row) = rows.next().await {
                                    yield row.map_err(|error| session.note_failure(error))?;
                                }
                                return;
                            }
                            side.abandon::<DB>(rows).await.map_err(|error| session.note_failure(error))?;
                            if check == Check::Outdated && !std::mem::replace(&mut has_replanned, true) {
                                session.planner.forget(&query.sql, &arguments);
                                continue;
                            }
                            session.is_unfollowed(session.planner.why_rejected(check));
                            break (Some(plan), None);
                        }
                    },
                };
                session.survive(connection, &failure, &plan).await.map_err(|error| session.refuse(error))?;
                break (Some(plan), Some(failure));
            };
            let mut rows = DB::fetch(connection, plan.as_ref().map_or_else(|| query.clone().once(), |plan| plan.bare(&query)), take);
            while let Some(row) = rows.next().await {
                yield row.map_err(|error| session.note_failure(error))?;
            }
            plan.zip(failure).inspect(|(plan, failure)| plan.note_failure(failure));
        }))
    }

    /// `None` if it has none, and must run as it is. The error fails the run.
    async fn plan(
        &self,
        connection: &mut DB::Connection,
        query: &Sent<DB>,
        arguments: &Arguments,
    ) -> Result<Option<Arc<Plan<DB>>>> {
        self.has_queried();
        let plan = match self.planner.known(&query.sql, arguments) {
            Some(plan) => Ok(plan),
            // A connection that it opens is not one that the function took from the pool.
            None => RunScope::leave(self.planner.plan_for_run(connection, query, arguments)).await,
        };
        let refusal = match &plan {
            Ok(plan) => plan.refusal().map(str::to_owned),
            Err(error) if is_lock_timeout(error) => return Err(error.clone()),
            Err(_) => self.planner.refusal_without_plan(connection, query).await,
        };
        if let Some(why) = refusal {
            let sql = query.sql.as_str();
            return Err(Error::invalid(format!("a derived value's function is read-only, and {why}: {sql:.200}")));
        }
        self.seen.lock().relations.extend(plan.iter().flat_map(|plan| plan.relations()));
        Ok(plan.map_err(|error| self.is_unfollowed(error.context("a query could not be planned"))).ok())
    }

    /// Whether to send its side query. An unfollowed run still depends on the tables that are, for the sake of its watches.
    fn may_follow(&self, plan: &Plan<DB>, arguments: &Arguments) -> bool {
        let cause = self.planner.unfollowed(plan, arguments, self.has_max_age);
        let seen = &mut *self.seen.lock();
        seen.unfollowed = seen.unfollowed.take().or(cause);
        if seen.unfollowed.is_some() {
            plan.tracked().for_each(|table| seen.read.add_table(table));
        }
        seen.unfollowed.is_none()
    }

    fn has_queried(&self) {
        let seen = &mut *self.seen.lock();
        (seen.has_read, seen.has_queries) = (true, true);
    }

    fn is_unfollowed(&self, cause: Error) {
        self.seen.lock().unfollowed.get_or_insert(cause);
    }

    /// After a side query has failed, readies the run for the bare query. That would not help with a lock or a timeout.
    async fn survive(&self, connection: &mut DB::Connection, failure: &Error, plan: &Plan<DB>) -> Result<()> {
        if is_lock_timeout(failure) || is_cancelled(failure) {
            return Err(failure.clone());
        }
        self.is_unfollowed(failure.clone().context("a query's dependencies could not be read"));
        plan.tracked().for_each(|table| self.seen.lock().read.add_table(table));
        recover::<DB>(connection).await
    }

    pub fn refuse(&self, refusal: Error) -> sqlx::Error {
        self.seen.lock().has_met_lock |= is_lock_timeout(&refusal);
        sqlx::Error::Configuration(self.scope.fail(refusal).into())
    }

    pub fn note_failure(&self, error: sqlx::Error) -> sqlx::Error {
        match driver_code(&error).as_deref() {
            Some(UNSUPPORTED) => self.seen.lock().has_outdated_statement = true,
            Some(LOCK_TIMEOUT) => self.seen.lock().has_met_lock = true,
            _ => {}
        }
        self.scope.fail(Error::new(kind_of(&error), error.to_string()));
        error
    }
}
