//! Running a transaction again after a deadlock or a serialization failure.

use std::any::Any;

use super::Database;
use crate::Error;
use crate::engine::{Dialect, SqlTx, is_lost_race};
use crate::task::Backoff;

/// With the backoff, they take 3 to 5 seconds.
const ATTEMPTS: usize = 8;

impl<DB: Dialect> Database<DB> {
    /// Begins a transaction, runs `work`, and commits if that succeeds. After a deadlock or a serialization failure
    /// it waits and runs `work` again, 8 times at most. It never does that after an unknown outcome.
    ///
    /// It knows such a failure in a store's statement, in the commit, and where `E` is this crate's error
    /// or a boxed one. For your own SQL's inside another `E`, use [`transact_if`](Self::transact_if).
    ///
    #[doc = with_posts!()]
    /// let visits = db.store::<String, u32>("visits").open().await?;
    /// db.transact(async |tx| {
    ///     let count = visits.get_for_update(tx, "home").await?.map_or(0, |count| **count.value());
    ///     visits.put(tx, "home", count + 1).await
    /// }).await?;
    /// assert_eq!(visits.get("home").await?.as_deref(), Some(&1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The last attempt's: that of `work`, of [`begin`](Self::begin) or of the [commit](crate::TxContext::commit).
    pub async fn transact<T, E: From<Error> + 'static>(
        &self,
        work: impl AsyncFnOnce(&mut SqlTx<'_, DB>) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        self.transact_if(|_| false, work).await
    }

    /// Like [`transact`](Self::transact), and also tries again after any error of `work` that `should_retry` passes.
    ///
    /// # Errors
    /// As for `transact`.
    pub async fn transact_if<T, E: From<Error> + 'static>(
        &self,
        should_retry: impl Fn(&E) -> bool,
        work: impl AsyncFnOnce(&mut SqlTx<'_, DB>) -> Result<T, E> + Clone,
    ) -> Result<T, E> {
        let (mut backoff, mut attempts) = (Backoff::new(), 0);
        loop {
            attempts += 1;
            let mut tx = self.begin().await?;
            let (error, may_retry) = match work.clone()(&mut tx).await {
                Ok(done) => match tx.commit().await {
                    Ok(_) => return Ok(done),
                    Err(error) => {
                        let may_retry = is_lost_race(&error);
                        (error.into(), may_retry)
                    }
                },
                Err(error) => {
                    let may_retry = tx.failure().is_some_and(|failure| is_lost_race(failure))
                        || as_known_error(&error).is_some_and(is_lost_race)
                        || should_retry(&error);
                    // That of `work` is the error that the caller needs.
                    let _ = tx.rollback().await;
                    (error, may_retry)
                }
            };
            if !may_retry || attempts == ATTEMPTS {
                return Err(error);
            }
            drop(error);
            backoff.wait().await;
        }
    }
}

fn as_known_error(error: &dyn Any) -> Option<&(dyn std::error::Error + 'static)> {
    let ours = error.downcast_ref::<Error>().map(|error| error as _);
    let boxed = error.downcast_ref::<Box<dyn std::error::Error>>().map(|error| &**error);
    let sendable = error.downcast_ref::<Box<dyn std::error::Error + Send + Sync>>().map(|error| &**error as _);
    ours.or(boxed).or(sendable)
}
