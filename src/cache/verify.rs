//! Measuring coherence: cached entries against the database.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, MissedTickBehavior};

use super::{Cache, Freshness, LONGEST_DDL_DELAY};
use crate::task::Task;
use crate::{Error, Key, Result, task};

/// What [`verify`](crate::FlowStore::verify) found.
#[derive(Clone, Debug)]
pub struct Verification<K> {
    pub(crate) checked: usize,
    pub(crate) stale: Vec<K>,
}

impl<K> Verification<K> {
    /// How many cached entries were compared.
    pub fn checked(&self) -> usize {
        self.checked
    }

    /// The keys that were stale. They have been dropped, and subscribers told of a gap.
    pub fn stale(&self) -> &[K] {
        &self.stale
    }
}

pub(crate) type Equality<V> = fn(&V, &V) -> bool;

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    /// Drops from `suspects` those that the feed mends by itself, or that no read can get.
    /// `is_unchanged` tells that one's entry is as it was.
    pub async fn wait_out<T>(&self, suspects: &mut Vec<T>, is_unchanged: impl Fn(&T) -> bool) -> Result<()> {
        // A bypassed cache serves no entry, and is emptied before it does again. So the bypass is read first.
        let may_be_served = |suspect: &T| !self.is_bypassed() && is_unchanged(suspect);
        suspects.retain(may_be_served);
        let Some(freshness) = self.freshness.as_ref().filter(|_| !suspects.is_empty()) else { return Ok(()) };
        let Freshness { progress, max_staleness, .. } = freshness;
        if progress.latest().is_none() {
            tokio::time::sleep(*max_staleness).await;
            suspects.retain(may_be_served);
            return Ok(());
        }
        // The first checkpoint brings the commits so far. The second may end a slow round, whose look for DDL was too early.
        // The third's round begins after the pause, and so has a look that is not.
        for pause in [Duration::ZERO, LONGEST_DDL_DELAY.min(*max_staleness / 2), Duration::ZERO] {
            if !suspects.is_empty() {
                tokio::time::sleep(pause).await;
                let (now, behind) =
                    (Instant::now(), |_| Error::retryable("the feed is too far behind to verify the cache"));
                tokio::time::timeout(*max_staleness, progress.wait_until(|at| at.as_of > now))
                    .await
                    .map_err(behind)??;
                suspects.retain(may_be_served);
            }
        }
        Ok(())
    }

    /// Counts the stale keys, which the caller has dropped.
    pub fn verified(&self, checked: usize, stale: Vec<K>) -> Verification<K> {
        if !stale.is_empty() {
            tracing::warn!(store = &*self.settings.name, stale = stale.len(), checked, "dropped stale entries");
            self.telemetry.repairs.add(stale.len() as u64);
        }
        Verification { checked, stale }
    }

    /// Starts to call `verify` with the sample's size, if `verify_every` is set.
    pub fn keep_verifying<F>(&self, verify: impl Fn(usize) -> F + Send + 'static) -> Result<Option<Task>>
    where
        F: Future<Output = Result<Verification<K>>> + Send,
    {
        let Some((period, sample)) = self.settings.verify_every else { return Ok(None) };
        let name = Arc::clone(&self.settings.name);
        let verifying = async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                if let Err(error) = verify(sample).await {
                    tracing::warn!(store = &*name, kind = ?error.kind(), "could not verify");
                }
            }
        };
        task::spawn(verifying).map(Some)
    }
}
