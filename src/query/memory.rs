//! Runs a derived value's function on what the stores and indexes hold, with no snapshot.
//!
//! The invariant: the result is that of one state of the database, namely the end of a round of the log.
//!
//! - The run begins between rounds, and its notes have every hit from then on.
//! - An entry can be ahead of the log, by its load or by a commit of this process. The run then waits until the log
//!   has passed that. So it does for the last snapshot that this value served, or a result could go back.
//! - If nothing that it read was hit by then, all of it is as it was at that round's end.
//!
//! Otherwise the attempt is discarded, with its error or its panic. SQL needs a snapshot, so it ends the attempt at once.

use std::panic::{AssertUnwindSafe, resume_unwind};
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::session::{RunSession, run_has_ended};
use super::{Group, Index};
use crate::cache::{Compute, Ran, Turn};
use crate::engine::Dialect;
use crate::hub::Hub;
use crate::store::KeyRead;
use crate::{Error, FlowStore, Key, Result};

/// After these, a snapshot is the quicker way past the writers.
const ATTEMPTS: usize = 3;
/// A round that takes longer to apply is a backlog's.
const LONGEST_APPLYING: Duration = Duration::from_millis(5);

/// One attempt's reads.
pub(crate) struct FromMemory {
    /// Where the log stood as it began.
    as_of: Option<Instant>,
    ahead_at: Mutex<Option<Instant>>,
    abandoned: CancellationToken,
}

impl FromMemory {
    /// Ends the attempt before the function sees the error, which only a task that it has spawned can get.
    pub async fn abandon(&self) -> Error {
        self.abandoned.cancel();
        tokio::task::yield_now().await;
        run_has_ended()
    }

    fn has_read(&self, ahead_at: Option<Instant>) {
        let mut latest = self.ahead_at.lock();
        *latest = ahead_at.max(*latest);
    }

    /// A miss loads into the store, for the next run too.
    pub async fn get_many<K: Key, V: Send + Sync + 'static>(
        &self,
        store: &FlowStore<K, V>,
        keys: &[K],
    ) -> Result<Vec<KeyRead<V>>> {
        let Some((found, ahead_at)) = store.read_as_of(keys, self.as_of).await else {
            return Err(self.abandon().await);
        };
        self.has_read(ahead_at);
        found
    }

    pub async fn find_many<I: Key, K: Key, V: Send + Sync + 'static>(
        &self,
        index: &Index<I, K, V>,
        values: &[I],
    ) -> Result<Vec<Arc<Group<K, V>>>> {
        if !index.results().cache.is_trusted() || index.look_up.bypass().is_some() {
            return Err(self.abandon().await);
        }
        let groups = match values {
            [only] => vec![index.get(only).await?],
            several => index.get_many(several).await?,
        };
        self.has_read(index.look_up.loaded_at());
        Ok(groups)
    }
}

/// Starts the notes between two rounds.
async fn begin(hub: &Hub, turn: &mut Turn<'_>, served_until: Option<Instant>) -> Option<FromMemory> {
    turn.notes.restart();
    if hub.dependents.is_applying() {
        let between_rounds = async {
            while hub.dependents.is_applying() {
                hub.dependents.until_applied().await;
                turn.notes.restart();
            }
        };
        tokio::time::timeout(LONGEST_APPLYING, between_rounds).await.ok()?;
    }
    Some(FromMemory { as_of: hub.progress.as_of(), ahead_at: served_until.into(), abandoned: CancellationToken::new() })
}

/// How the attempts ended.
pub(super) enum Attempted<V> {
    Ran(Ran<V>),
    Failed(Error),
    NeedsSnapshot,
}

/// `served_until` is when this value's last run in a snapshot ended.
pub(super) async fn run<DB: Dialect, V>(
    hub: &Hub,
    turn: &mut Turn<'_>,
    served_until: Option<Instant>,
    call: impl Fn(FromMemory) -> (Arc<RunSession<DB>>, BoxFuture<'static, Result<V>>),
) -> Attempted<V> {
    for _ in 0..ATTEMPTS {
        let Some(memory) = begin(hub, turn, served_until).await else { break };
        let (session, function) = call(memory);
        let Some(memory) = &session.from_memory else { break };
        let function = AssertUnwindSafe(session.scope.enter(function)).catch_unwind();
        let value = memory.abandoned.run_until_cancelled(function).await;
        let seen = session.end();
        let Some(value) = value.filter(|_| !memory.abandoned.is_cancelled()) else { break };
        if let Some(failure) = session.scope.failure() {
            // A load that the database did not answer has taken its time already.
            return if failure.is_retryable() { Attempted::Failed(failure.clone()) } else { Attempted::NeedsSnapshot };
        }
        let ahead_at = *memory.ahead_at.lock();
        if let Some(instant) = ahead_at
            && !hub.progress.has_passed_soon(instant).await
        {
            break;
        }
        if turn.notes.is_clean(&seen.read) {
            let value = value.unwrap_or_else(|panic| resume_unwind(panic));
            return Attempted::Ran(session.ran(value, seen));
        }
    }
    Attempted::NeedsSnapshot
}
