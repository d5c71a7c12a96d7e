//! Runs a derived value's function in a snapshot, and finds what it read. It tries `memory.rs` first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::Connection;
use tokio::time::Instant;

use super::derived::until_followed;
use super::memory::{self, Attempted, FromMemory};
use super::plan::Planner;
use super::session::{RunSession, RunTransaction};
use super::{Derived, DerivedBuilder, Reads};
use crate::cache::{CacheKind, Compute, Ran, RunScope, Turn};
use crate::capture::ChangeLog;
use crate::engine::{Dialect, Pooled, validate_name, within};
use crate::model::Kind;
use crate::task::Runtime;
use crate::tx::observers;
use crate::{Error, Health, Key, Result};

/// Shorter than that of rows, since a function may read anything.
const DEFAULT_MAX_AGE: Duration = Duration::from_secs(60);
/// How often one run starts again because DDL came in between.
const ATTEMPTS: usize = 4;
/// How long a run that met a locked table leaves its place and its connection to others.
const PAUSE_FOR_LOCK: Duration = Duration::from_millis(100);

pub(crate) fn derive<DB, K, V, F, Fut>(
    log: Arc<ChangeLog<DB>>,
    name: &str,
    function: F,
) -> DerivedBuilder<Derived<K, V>>
where
    DB: Dialect,
    K: Key,
    V: Send + Sync + 'static,
    F: FnOnce(Reads<DB>, K) -> Fut + Clone + Send + Sync + 'static,
    Fut: Future<Output = Result<V>> + Send + 'static,
{
    DerivedBuilder::new(name, DEFAULT_MAX_AGE, |settings| async move {
        validate_name(&settings.cache.name)?;
        observers::register(Arc::downgrade(&log) as _);
        let function = Function {
            log: log.clone(),
            call: Box::new(move |cx, key| {
                let function = function.clone();
                // Called inside the future, so that all of it runs in the run's scope.
                Box::pin(async move { function(cx, key).await })
            }),
            time_limit: settings.cache.load_timeout,
            has_max_age: settings.cache.max_age.exact().is_some(),
            planner: Arc::new(Planner::new(log.clone())),
            uses_sql: false.into(),
            served_until: Mutex::default(),
        };
        let derived =
            Derived::new(&log.hub, log.runner.connections(), CacheKind::Derived, settings, Arc::new(function), None)?;
        until_followed(&log).await.map(|()| derived)
    })
}

type Call<DB, K, V> = Box<dyn Fn(Reads<DB>, K) -> BoxFuture<'static, Result<V>> + Send + Sync>;

struct Function<DB: Dialect, K, V> {
    log: Arc<ChangeLog<DB>>,
    call: Call<DB, K, V>,
    time_limit: Duration,
    has_max_age: bool,
    planner: Arc<Planner<DB>>,
    /// Its last run did, so the next begins in a snapshot.
    uses_sql: AtomicBool,
    /// When its last run in a snapshot ended.
    served_until: Mutex<Option<Instant>>,
}

impl<DB: Dialect, K: Key, V: Send + Sync + 'static> Compute<K, V> for Function<DB, K, V> {
    fn run<'a>(&'a self, key: &'a K, turn: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<V>>>> {
        Box::pin(async move {
            if turn.may_use_memory && !self.uses_sql.load(Ordering::Relaxed) {
                let served_until = *self.served_until.lock();
                let call = |memory: FromMemory| {
                    let session = self.session(Some(memory), None);
                    (Arc::clone(&session), (self.call)(Reads(session), key.clone()))
                };
                match memory::run(&self.log.hub, turn, served_until, call).await {
                    Attempted::Ran(ran) => return Ok(Some(ran)),
                    Attempted::Failed(error) => return Err(error),
                    Attempted::NeedsSnapshot => {}
                }
            }
            let (mut connection, mut attempts) = (Pooled::acquire(&self.log.runner.pool).await?, 1);
            loop {
                turn.notes.restart();
                let open = self.begin(connection).await?;
                let value = open.0.scope.enter((self.call)(Reads(Arc::clone(&open.0)), key.clone())).await;
                self.uses_sql.store(open.0.seen.lock().has_queries, Ordering::Relaxed);
                self.served_until.lock().replace(Instant::now());
                match open.conclude(value, attempts == ATTEMPTS).await? {
                    Conclusion::Ran(ran) => return Ok(Some(ran)),
                    Conclusion::Overtaken if attempts == ATTEMPTS => {
                        return Err(Error::new(
                            Kind::Retryable,
                            "a table that it reads was rewritten during every attempt",
                        ));
                    }
                    Conclusion::Overtaken => {
                        // The same connection, since each of the others may have outdated statements too.
                        (connection, attempts) = (open.end().await?, attempts + 1);
                        connection.clear_cached_statements().await?;
                        self.planner.forget_all();
                    }
                    // Whoever holds that lock may need a table that this run has read. Waiting would end them in a deadlock.
                    Conclusion::Locked => {
                        drop(open);
                        if !turn.step_aside(PAUSE_FOR_LOCK).await {
                            return Ok(None);
                        }
                        connection = Pooled::acquire(&self.log.runner.pool).await?;
                    }
                }
            }
        })
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        self.planner.stopped().map(|cause| (Health::Uncached, cause.clone()))
    }
}

/// How one attempt at a run ended.
#[expect(clippy::large_enum_variant, reason = "there is one at a time, and it is nearly always the large one")]
enum Conclusion<V> {
    Ran(Ran<V>),
    /// DDL came in between.
    Overtaken,
    /// A table that it reads is locked.
    Locked,
}

impl<DB: Dialect, K, V> Function<DB, K, V> {
    async fn begin(&self, mut connection: Pooled<DB>) -> Result<OpenRun<DB>> {
        connection.close_unless_ended();
        let run = DB::begin_run(&mut connection, self.time_limit).await?;
        Ok(OpenRun(self.session(None, Some(RunTransaction { connection, run })), Runtime::current()))
    }

    fn session(&self, from_memory: Option<FromMemory>, transaction: Option<RunTransaction<DB>>) -> Arc<RunSession<DB>> {
        Arc::new(RunSession {
            log: self.log.clone(),
            planner: Arc::clone(&self.planner),
            has_max_age: self.has_max_age,
            scope: RunScope::new(self.log.runner.participant),
            seen: Default::default(),
            is_over: false.into(),
            streaming: None.into(),
            from_memory,
            transaction: transaction.into(),
        })
    }
}

/// Ends its transaction when dropped, on a task, so that the readers do not wait for that.
struct OpenRun<DB: Dialect>(Arc<RunSession<DB>>, Runtime);

impl<DB: Dialect> OpenRun<DB> {
    async fn conclude<V>(&self, value: Result<V>, is_last: bool) -> Result<Conclusion<V>> {
        let (session, log) = (&*self.0, &self.0.log);
        // Held to the end, so that no clone of `cx` reads after the dependencies have been listed.
        let connection = &mut session.take_turn().await?.connection;
        let mut seen = session.end();
        if let Some(failure) = session.scope.failure() {
            // The function's own copy of a query's error has its cause.
            let is_copy = |error: &Error| !failure.is_invalid() && error.downcast_ref::<sqlx::Error>().is_some();
            return match value.err().filter(is_copy).unwrap_or_else(|| failure.clone()) {
                _ if seen.has_met_lock => Ok(Conclusion::Locked),
                _ if seen.has_outdated_statement && !is_last => Ok(Conclusion::Overtaken),
                error if failure.is_retryable() => Err(error),
                // The database has answered, so this is the caller's mistake.
                error => Ok(Conclusion::Ran(Ran::failed(error))),
            };
        }
        let stores = std::mem::take(&mut seen.maybe_rewritten);
        for check in
            [DB::any_rewritten(&log.runner.home, stores), DB::any_rewritten_of(&seen.relations)].into_iter().flatten()
        {
            if check.optional::<DB>(connection).await?.is_some() {
                return Ok(Conclusion::Overtaken);
            }
        }
        for store in std::mem::take(&mut seen.adopted) {
            seen.unfollowed = log.inspector.captured_one_of(connection, &[store]).await?.err().or(seen.unfollowed);
        }
        Ok(Conclusion::Ran(session.ran(value, seen)))
    }

    async fn end(&self) -> Result<Pooled<DB>> {
        end(&self.0).await
    }
}

async fn end<DB: Dialect>(session: &RunSession<DB>) -> Result<Pooled<DB>> {
    let ended = || Error::invalid("the run has ended");
    let RunTransaction { mut connection, run } = session.close().await.ok_or_else(ended)?;
    // A statement that was given up on may never answer. The connection is then closed.
    within(session.log.runner.options.patience / 10, DB::end_run(&mut connection, run)).await?;
    connection.transaction_ended();
    Ok(connection)
}

impl<DB: Dialect> Drop for OpenRun<DB> {
    fn drop(&mut self) {
        let session = Arc::clone(&self.0);
        session.is_over.store(true, Ordering::Relaxed);
        self.1.detach(async move { drop(end(&session).await) });
    }
}
