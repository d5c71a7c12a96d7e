//! Reading commits that were made without a `TxContext`, such as an ORM's.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures::future::{try_join, try_join_all};
use tokio::time::Instant;

use super::Database;
use crate::cache::Monitored;
use crate::engine::{Dialect, Query, no_answer};
use crate::model::{Commits, Kind, LogPosition};
use crate::{Error, Receipt, Result, task};

/// Does not wait for a cache that gives only errors.
async fn unless_refused(cache: &dyn Monitored, wait: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        waited = wait => waited.map_err(|error| error.in_store(&cache.report().name)),
        () = cache.until_refused() => Ok(()),
    }
}

/// Waits until a cache has all that had committed when it was `asked`, for which a receipt may stand.
async fn until_passed(
    cache: Arc<dyn Monitored>,
    asked: Instant,
    receipt: Option<&Receipt>,
    timeout: Duration,
) -> Result<()> {
    let Some(progress) = cache.progress().filter(|it| receipt.is_some() || it.as_of() <= Some(asked)) else {
        return Ok(());
    };
    let left = timeout.saturating_sub(asked.elapsed());
    let late = |_| {
        let why = format!("it did not catch up within {timeout:?}");
        let cause = cache.report().status.last_error;
        Err(cause
            .map_or_else(|| Error::new(Kind::Retryable, &why), |cause| cause.context(&why).with_kind(Kind::Retryable)))
    };
    let caught_up = async {
        match receipt {
            Some(receipt) => progress.wait_for_receipt(receipt, left).await,
            None => task::timeout(left, progress.wait_since(asked, |at| at.as_of > asked))
                .await
                .unwrap_or_else(late)
                .map(drop),
        }
    };
    unless_refused(&*cache, caught_up).await
}

impl<DB: Dialect> Database<DB> {
    /// Waits until every store, index, derived value and mirror of this `Database` has all the writes that had
    /// committed when it was called, by any client. Call it after your own commit, to read that.
    ///
    /// Concurrent calls share one read of the log. It also wakes other processes' followers. DDL is noticed apart,
    /// within a second. A mirror that gives only errors, as when its table is gone, is not waited for.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// assert!(posts.get(&2).await?.is_none());
    ///
    /// sqlx::query("INSERT INTO posts VALUES (2, 'coffee')").execute(db.pool()).await?;
    /// db.catch_up(std::time::Duration::from_secs(5)).await?;
    /// assert!(posts.get(&2).await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// A retryable one on timeout, which names a cache that is behind. At once, if the database is shut down, or a
    /// store follows plain deltas, which cannot tell how far they are.
    pub async fn catch_up(&self, timeout: Duration) -> Result<()> {
        let (runner, asked) = (&self.0.runner, Instant::now());
        runner.wakeups.wake_other_processes();
        let caches = self.0.hub.caches();
        // Another feed's times go by another machine's clock, so only a place in the log will do for it.
        let receipt = match caches.iter().any(|cache| cache.has_own_feed()) {
            true => Some(task::timeout(timeout, self.receipt()).await.map_err(|_| no_answer(timeout))??),
            false => None,
        };
        let wait = |cache: &Arc<dyn Monitored>| {
            let receipt = receipt.as_ref().filter(|_| cache.has_own_feed());
            until_passed(Arc::clone(cache), asked, receipt, timeout)
        };
        let (shared, apart): (Vec<_>, Vec<_>) =
            caches.iter().partition(|cache| cache.progress().is_some_and(|it| it.is_part_of(&self.0.hub.progress)));
        // One round brings all of these, so as a rule only the first waits.
        let shared = Vec::from_iter(shared.into_iter().map(wait));
        let in_turn = async {
            for wait in shared {
                wait.await?;
            }
            Ok(())
        };
        try_join(in_turn, try_join_all(Vec::from_iter(apart.into_iter().map(wait)))).await.map(drop)
    }

    /// Waits until every cache of this `Database` has the commit that a receipt stands for, which another process may have made.
    ///
    #[doc = with_posts!()]
    /// let receipt = db.receipt().await?;
    /// db.wait_for(&receipt, std::time::Duration::from_secs(5)).await?;
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// A retryable one on timeout, which names a cache that is behind. At once, if the receipt is not from this
    /// database's change log, or a store follows plain deltas.
    pub async fn wait_for(&self, receipt: &Receipt, timeout: Duration) -> Result<()> {
        let caches = self.0.hub.caches();
        let waits = caches
            .iter()
            .filter_map(|cache| Some(unless_refused(&**cache, cache.progress()?.wait_for_receipt(receipt, timeout))));
        try_join_all(waits.collect::<Vec<_>>()).await.map(drop)
    }

    /// A receipt for everything that has committed by now, by any client. Another process can
    /// [`wait_for`](Self::wait_for) it.
    ///
    #[doc = with_posts!()]
    /// # let posts_elsewhere = db.adopt::<i64, Post>("posts").open().await?;
    /// # posts_elsewhere.get(&2).await?;
    /// sqlx::query("INSERT INTO posts VALUES (2, 'coffee')").execute(db.pool()).await?;
    /// let cookie = db.receipt().await?.to_string();
    ///
    /// posts_elsewhere.wait_for(&cookie.parse()?, std::time::Duration::from_secs(5)).await?;
    /// assert!(posts_elsewhere.get(&2).await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, or the change log is off.
    pub async fn receipt(&self) -> Result<Receipt> {
        let runner = &self.0.runner;
        runner.ensure_change_log()?;
        let mut rows = runner.run_alone(Query::new(format!("SELECT {}, {}", DB::ALL_COMMITTED, DB::NOW))).await?;
        let mut row = rows.pop().ok_or_else(|| Error::invalid("the database gave no answer"))?;
        let position = LogPosition {
            database: runner.database_id.load(Ordering::Relaxed),
            commits: Commits::Of(row.unsigned()?),
            time: row.unsigned()?,
        };
        runner.wakeups.wake_readers();
        Ok(Receipt::at(position))
    }
}
