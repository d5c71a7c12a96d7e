//! Marks the task that runs a derived value's function.
//!
//! A read that goes around the function's `cx` leaves no dependency, so its result would stay
//! cached after it had changed. Such reads look here, and fail the run.

use std::sync::{Arc, OnceLock};

use crate::model::ParticipantId;
use crate::{Error, Result};

tokio::task_local! {
    static CURRENT: Option<Arc<RunScope>>;
}

pub(crate) struct RunScope {
    database: ParticipantId,
    /// Kept here, since the function may swallow the error that it was given.
    first_failure: OnceLock<Error>,
}

impl RunScope {
    pub fn new(database: ParticipantId) -> Arc<Self> {
        Arc::new(Self { database, first_failure: OnceLock::new() })
    }

    pub fn enter<F: Future>(self: &Arc<Self>, function: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(Some(Arc::clone(self)), function)
    }

    /// For work of ours on the function's behalf, such as a codec's.
    pub fn leave<F: Future>(work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(None, work)
    }

    /// Gives the error back.
    pub fn fail(&self, error: Error) -> Error {
        self.first_failure.get_or_init(|| error.clone());
        error
    }

    pub fn failure(&self) -> Option<&Error> {
        self.first_failure.get()
    }

    /// Fails a read of this cache, and the run, if it is made inside one.
    #[inline]
    pub fn refuse_read_of(cache: impl FnOnce() -> Arc<str>) -> Result<()> {
        let refusal = CURRENT.try_with(|run| run.as_ref().map(|run| run.refuse_read(&cache())));
        refusal.ok().flatten().map_or(Ok(()), Err)
    }

    #[cold]
    fn refuse_read(&self, cache: &str) -> Error {
        let why = "a plain read inside a derived value's function leaves no dependency: use `cx.get`, `cx.find`, or a query on `&cx`";
        self.fail(Error::invalid(why).in_store(cache))
    }

    /// Fails the run, if a connection of its database's pool is being taken inside one.
    pub fn note_use_of_pool(database: ParticipantId) {
        let why = "a query on the pool inside a derived value's function leaves no dependency: run it on `&cx`";
        let _outside_any_task = CURRENT.try_with(|run| {
            run.iter().filter(|run| run.database == database).for_each(|run| drop(run.fail(Error::invalid(why))));
        });
    }
}
