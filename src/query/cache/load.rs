//! A query cache's exchanges with the database, all on one connection of the pool.
//!
//! The invariant: whatever goes wrong with a plan or a side query, the caller gets the bare query's rows or its error.

use std::sync::Arc;

use futures::TryStreamExt;
use sqlx::Either;

use super::refused;
use crate::cache::{Dependencies, Notes};
use crate::engine::{Dialect, Fetching, GapKind, LOCK_TIMEOUT, Pooled, Sent, Take, driver_code};
use crate::query::plan::{Arguments, Check, Plan, Planner};
use crate::{Error, Result};

pub(super) struct Loader<'a, DB: Dialect> {
    planner: &'a Planner<DB>,
    query: &'a Sent<DB>,
    arguments: &'a Arguments,
    take: Take,
    connection: Option<Pooled<DB>>,
    /// `None` until it has been looked for. The error tells why there is none.
    plan: Option<Result<Arc<Plan<DB>>>>,
}

pub(super) enum Loaded<DB: Dialect> {
    Followed { rows: Vec<DB::Row>, plan: Arc<Plan<DB>>, notes: Notes, read: Dependencies },
    Bare { rows: Vec<DB::Row>, why: Error },
}

/// How one attempt with a side query ended.
enum Attempt<DB: Dialect> {
    /// The rows may be the query's own error.
    Answered(sqlx::Result<Vec<DB::Row>>, Dependencies),
    Rejected(Check),
    Failed(Error),
}

async fn collect<DB: Dialect>(mut fetching: Fetching<'_, DB>, take: Take) -> sqlx::Result<Vec<DB::Row>> {
    let mut rows = Vec::new();
    while let Some(fetched) = fetching.try_next().await? {
        if let Either::Right(row) = fetched
            && (take == Take::All || rows.is_empty())
        {
            rows.push(row);
        }
    }
    Ok(rows)
}

impl<'a, DB: Dialect> Loader<'a, DB> {
    pub fn new(planner: &'a Planner<DB>, query: &'a Sent<DB>, arguments: &'a Arguments, take: Take) -> Self {
        Self { planner, query, arguments, take, connection: None, plan: planner.known(&query.sql, arguments).map(Ok) }
    }

    pub fn known_plan(&self) -> Option<&Arc<Plan<DB>>> {
        self.plan.as_ref()?.as_ref().ok()
    }

    pub fn do_not_plan(&mut self) {
        self.plan.get_or_insert_with(|| Err(Error::invalid("it was not planned")));
    }

    fn has_pooler(&self) -> bool {
        self.planner.log.runner.options.transaction_pooler
    }

    async fn connection(&mut self) -> sqlx::Result<&mut Pooled<DB>> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => Pooled::for_caller(&self.planner.log.runner.pool).await?,
        };
        Ok(self.connection.insert(connection))
    }

    /// The inner error tells why it has no plan.
    async fn plan(&mut self) -> sqlx::Result<Result<Arc<Plan<DB>>>> {
        if let Some(plan) = &self.plan {
            return Ok(plan.clone());
        }
        let (planner, query, arguments) = (self.planner, self.query, self.arguments);
        let connection = self.connection().await?;
        connection.close_unless_ended();
        let plan = planner.plan(connection, query, arguments).await;
        match &plan {
            Ok(_) => connection.transaction_ended(),
            Err(_) => self.connection = None,
        }
        Ok(self.plan.insert(plan.flatten()).clone())
    }

    /// The query to send. Behind a pooler, sqlx finds a type's name only for one that is not persistent.
    fn to_send(&self, plan: Option<&Plan<DB>>) -> Sent<DB> {
        let query = plan.map_or_else(|| self.query.clone(), |plan| plan.bare(self.query));
        if self.has_pooler() { query.once() } else { query }
    }

    /// Begins a transaction that cannot write, if it `is_needed`, or these tables must be in one snapshot.
    async fn begin(&mut self, is_needed: bool, tables: &[&str]) -> sqlx::Result<bool> {
        // sqlx prepares and executes in two exchanges, which only a transaction keeps on one of a pooler's servers.
        let is_needed = is_needed || !tables.is_empty() || self.has_pooler();
        let connection = self.connection().await?;
        if is_needed {
            connection.close_unless_ended();
            if let Err(error) = DB::send_script(connection, DB::begin_read(tables)).await {
                self.end(true).await;
                return Err(error);
            }
        }
        Ok(is_needed)
    }

    async fn end(&mut self, has_begun: bool) {
        let Some(connection) = self.connection.as_mut().filter(|_| has_begun) else { return };
        match DB::send_script(connection, "ROLLBACK".into()).await {
            Ok(()) => connection.transaction_ended(),
            Err(_) => self.connection = None,
        }
    }

    /// Runs the query by itself.
    pub async fn bare(&mut self) -> sqlx::Result<Vec<DB::Row>> {
        let plan = self.plan().await?.ok();
        let refusal = match &plan {
            Some(plan) => plan.refusal().map(str::to_owned),
            None => {
                let (planner, query) = (self.planner, self.query);
                planner.refusal_without_plan(self.connection().await?, query).await
            }
        };
        if let Some(why) = refusal {
            return Err(refused(format!("a query cache is read-only, and {why}: {:.200}", self.query.sql.as_str())));
        }
        let (query, take) = (self.to_send(plan.as_deref()), self.take);
        let has_begun = self.begin(plan.is_none_or(|plan| plan.may_write()), &[]).await?;
        let rows = collect::<DB>(DB::fetch(self.connection().await?, query, take), take).await;
        self.end(has_begun).await;
        rows
    }

    /// Runs the query with its side query, unless its plan is `unfollowed`. `note_hits` is called before each snapshot.
    pub async fn followed(
        &mut self,
        note_hits: impl Fn() -> Notes,
        unfollowed: impl Fn(&Plan<DB>) -> Option<Error>,
    ) -> sqlx::Result<Loaded<DB>> {
        let mut has_replanned = false;
        let (why, failed) = loop {
            let plan = match self.plan().await?.and_then(|plan| unfollowed(&plan).map_or(Ok(plan), Err)) {
                Ok(plan) => plan,
                Err(why) => break (why, None),
            };
            self.connection().await?;
            let notes = note_hits();
            match self.attempt(&plan).await {
                Attempt::Answered(rows, read) => return Ok(Loaded::Followed { rows: rows?, plan, notes, read }),
                Attempt::Failed(error) => break (error, Some(plan)),
                Attempt::Rejected(Check::Outdated) if !std::mem::replace(&mut has_replanned, true) => {
                    self.planner.forget(&self.query.sql, self.arguments);
                    self.plan = None;
                }
                Attempt::Rejected(check) => break (self.planner.why_rejected(check), None),
            }
        };
        let rows = self.bare().await?;
        failed.inspect(|plan| plan.note_failure(&why));
        Ok(Loaded::Bare { rows, why })
    }

    async fn attempt(&mut self, plan: &Plan<DB>) -> Attempt<DB> {
        let (planner, query, take, mut has_begun) = (self.planner, self.to_send(Some(plan)), self.take, false);
        let attempt = async {
            let side = plan.side(self.connection().await?, Some(&query)).await?;
            has_begun = self.begin(plan.may_write(), &side.snapshot_of()).await?;
            let (answer, rows) = side.send(&mut **self.connection().await?, query, take).await?;
            let mut read = Dependencies::default();
            Ok(match planner.follow(plan, &side, Some(&answer), &mut read) {
                Check::Passed => match collect::<DB>(rows, take).await {
                    // The timeout may be that of `begin_read`, where the bare query would wait.
                    Err(error) if driver_code(&error).as_deref() == Some(LOCK_TIMEOUT) => Attempt::Failed(error.into()),
                    rows => Attempt::Answered(rows, read),
                },
                check => side.abandon::<DB>(rows).await.map(|()| Attempt::Rejected(check))?,
            })
        };
        let attempt = attempt.await.unwrap_or_else(Attempt::Failed);
        self.end(has_begun).await;
        attempt
    }

    /// What the query depends on. Only its side query runs, and only if it has its arguments.
    pub async fn explain(mut self) -> Result<(Arc<Plan<DB>>, Dependencies)> {
        let mut has_replanned = false;
        loop {
            let (plan, mut read) = (self.plan().await??, Dependencies::default());
            if plan.gap(self.arguments).is_some_and(|gap| gap.kind >= GapKind::Private) {
                return Ok((plan, read));
            }
            let query = Some(self.to_send(Some(&plan))).filter(|_| plan.is_bound_by(self.arguments));
            let (side, mut answer) = (plan.side(self.connection().await?, query.as_ref()).await?, None);
            if let Some(query) = &query {
                // Its steps do not take the tables in the query's order, so a long wait could deadlock a migration.
                let has_begun = self.begin(true, &[]).await?;
                DB::script(self.connection().await?, DB::SHORT_LOCK_WAITS.into()).await?;
                answer = side.ask(&mut **self.connection().await?, query).await.ok();
                self.end(has_begun).await;
            }
            let check = self.planner.follow(&plan, &side, answer.as_ref(), &mut read);
            if check != Check::Outdated || std::mem::replace(&mut has_replanned, true) {
                return Ok((plan, read));
            }
            self.planner.forget(&self.query.sql, self.arguments);
            self.plan = None;
        }
    }
}
