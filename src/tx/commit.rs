//! Ending a transaction.
//!
//! Participants run their stages, in which a listener may still veto or write. Then the changes become a
//! `PendingCommit`, COMMIT is sent, and the outcome is delivered.
//!
//! The invariant: each participant hears of exactly one ending. That is delivered by a drop if by nothing else, and
//! from COMMIT on it is "unknown" until the database has said otherwise.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use derive_where::derive_where;
use futures::FutureExt;
use futures::future::BoxFuture;
use tracing::Instrument;

use super::context::Held;
use super::participant::Participants;
use super::{Ending, Outcome, Stage, TxContext, observers};
use crate::model::Kind;
use crate::task::Runtime;
use crate::{Error, Receipt, Result};

/// How often before-commit listeners may be called for each other's writes.
const LISTENER_ROUNDS: usize = 8;
/// How long a commit that nobody waits for may keep its connection.
const ABANDONED_COMMIT: Duration = Duration::from_secs(25);

impl<C: Send + 'static> TxContext<'static, C> {
    /// Runs before-commit listeners, commits, updates caches, and then publishes.
    ///
    #[doc = with_scores!()]
    /// let mut tx = db.begin();
    /// scores.put(&mut tx, "alice", 8).await?;
    /// tx.commit().await?;
    /// assert_eq!(scores.get_cached("alice"), Some(Some(8.into())));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Unless the error [`is_outcome_unknown`](Error::is_outcome_unknown), nothing was committed.
    /// A transaction is refused if a store's statement failed or was cancelled, or if the database has
    /// aborted it. PostgreSQL does that when any statement fails; SQLite mostly goes on.
    ///
    /// # Cancel safety
    /// Once polled, the commit runs to its end: on a task, if this future is dropped. That task
    /// gives up after 25 seconds, as on a silent connection, and caches then find out the outcome.
    pub async fn commit(self) -> Result<Receipt> {
        finish_on_drop(self.commit_inline().instrument(tracing::debug_span!("commit"))).await
    }

    async fn commit_inline(mut self) -> Result<Receipt> {
        if let Err(refusal) = self.run_stages().await {
            tracing::debug!(kind = ?refusal.kind(), "commit refused");
            // The refusal is what the caller needs; a failed rollback closes the connection.
            let _ = self.rollback().await;
            return Err(refusal);
        }
        let Self { handle: Held::Owned(transaction), participants, .. } = self else {
            return Err(Error::invalid("a borrowed TxContext ends with `prepare`, not `commit`"));
        };
        let pending = PendingCommit::new(participants);
        match transaction.commit().await {
            Outcome::Committed => {
                tracing::debug!("committed");
                Ok(pending.committed())
            }
            Outcome::RolledBack(error) => {
                tracing::debug!(kind = ?error.kind(), "commit failed");
                pending.rolled_back();
                Err(error)
            }
            Outcome::Unknown(error) => {
                tracing::warn!("the outcome of a commit is unknown");
                Err(error.with_kind(Kind::OutcomeUnknown).context("the outcome of the commit is unknown"))
            }
        }
    }
}

impl<C: Send + 'static> TxContext<'_, C> {
    /// Rolls back, and runs the rollback hooks and listeners. A borrowed context only discards
    /// its changes: its owner must roll back too.
    ///
    /// # Errors
    /// The driver's. Nothing is committed or published either way.
    pub async fn rollback(mut self) -> Result<()> {
        self.participants.ending = Ending::RolledBack;
        match self.handle {
            Held::Owned(transaction) => transaction.rollback().await,
            Held::Borrowed(_) => Ok(()),
        }
    }

    /// Ends a [`borrowed`](Self::borrowed) context: runs before-commit listeners and gives the
    /// pending changes. Commit next, with no more writes, and report the outcome to them.
    ///
    #[doc = with_scores!()]
    /// # use flowstore::{Transaction, TxContext};
    /// let mut theirs = db.transaction();
    /// let mut tx = TxContext::borrowed(&mut theirs);
    /// scores.put(&mut tx, "alice", 8).await?;
    /// let pending = tx.prepare().await?;
    /// theirs.commit().await;
    /// pending.committed();
    /// assert_eq!(scores.get_cached("alice"), Some(Some(8.into())));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// A veto, or an earlier failure. The transaction's owner must then roll back, as also when
    /// this is cancelled.
    pub async fn prepare(mut self) -> Result<PendingCommit<C>> {
        if matches!(self.handle, Held::Owned(_)) {
            return Err(Error::invalid("an owned TxContext ends with `commit`, not `prepare`"));
        }
        self.run_stages().await.inspect_err(|_| self.participants.ending = Ending::RolledBack)?;
        Ok(PendingCommit::new(self.participants))
    }

    async fn run_stages(&mut self) -> Result<()> {
        self.ensure_no_open_savepoint()?;
        let mut rounds = 0;
        while rounds <= LISTENER_ROUNDS {
            if self.may_fire_triggers {
                for observer in observers::of_connection::<C>() {
                    observer.join(self).await?;
                }
            }
            self.run_stage(Stage::Collect).await?;
            if self.run_stage(Stage::Listen).await? {
                rounds += 1;
            } else if !self.run_stage(Stage::FireDeferred).await? {
                return self.run_stage(Stage::Seal).await.map(drop);
            }
        }
        Err(Error::invalid(format!(
            "before-commit listeners were still writing to listened stores after {LISTENER_ROUNDS} rounds"
        )))
    }

    /// Whether any participant had work to do.
    async fn run_stage(&mut self, stage: Stage) -> Result<bool> {
        self.ensure_usable().await?;
        let steps: Vec<_> = self.participants.members.iter_mut().filter_map(|(_, member)| member.step(stage)).collect();
        let any = !steps.is_empty();
        for step in steps {
            step(self).await?;
            self.ensure_no_open_savepoint()?;
            self.ensure_usable().await?;
        }
        Ok(any)
    }
}

/// A transaction's changes, waiting to hear how its COMMIT ended.
/// Dropping it unreported means "outcome unknown".
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use = "report the outcome with `committed` or `rolled_back`"]
pub struct PendingCommit<C: 'static>(Participants<C>);

impl<C> PendingCommit<C> {
    fn new(mut participants: Participants<C>) -> Self {
        participants.ending = Ending::Unknown;
        participants.prepare();
        Self(participants)
    }

    /// The database confirmed the commit: updates caches, publishes, and runs the commit hooks.
    pub fn committed(mut self) -> Receipt {
        self.0.ending = Ending::Committed;
        self.0.finish()
    }

    /// The database rolled back: discards the changes and runs the rollback hooks.
    pub fn rolled_back(mut self) {
        self.0.ending = Ending::RolledBack;
    }
}

/// Runs a commit inline, which saves a task switch, and moves it to a task only if it is dropped early.
pub(crate) fn finish_on_drop(
    commit: impl Future<Output = Result<Receipt>> + Send + 'static,
) -> impl Future<Output = Result<Receipt>> {
    FinishOnDrop(Some(commit.boxed()), Runtime::current())
}

struct FinishOnDrop(Option<BoxFuture<'static, Result<Receipt>>>, Runtime);

impl Future for FinishOnDrop {
    type Output = Result<Receipt>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        // Taken out while polled, so that a commit that panics is not resumed.
        let Some(mut commit) = self.0.take() else { return Poll::Pending };
        let polled = commit.poll_unpin(cx);
        self.0 = polled.is_pending().then_some(commit);
        polled
    }
}

impl Drop for FinishOnDrop {
    fn drop(&mut self) {
        if let Some(commit) = self.0.take() {
            self.1.detach(async { drop(tokio::time::timeout(ABANDONED_COMMIT, commit).await) });
        }
    }
}
