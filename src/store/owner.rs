//! An owner's part in a transaction, from its writes to their publication.
//!
//! Writes are only recorded until COMMIT is next. Then their keys are *pinned* in the hot set, so that a later
//! change which arrives before COMMIT's reply is remembered, and wins.
//!
//! | Ending | The cache | Subscribers |
//! |---|---|---|
//! | committed | takes the deltas | hear it from the feed, or with none, through the sequencer |
//! | rolled back | stays as it was | hear nothing |
//! | unknown, with a feed | drops the keys | hear it from the feed, if it committed |
//! | unknown, with none | caches none of the keys until the database has settled it | get a gap, before and after |

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::sequencer::Sequencer;
use super::{Backend, Dispatcher, Staged};
use crate::cache::Clear;
use crate::hub::Delivery;
use crate::listen::{Listeners, RawChange, Recorded};
use crate::model::ParticipantId;
use crate::task::{Backoff, Runtime, StoreTasks};
use crate::tx::{Ending, Participant, Stage, Step};
use crate::{Commit, Key, Receipt, Result, StoreEvent, TxContext, Version, VersionedMapEvent};

/// Longer than the default `wait_until_settled` takes.
const FIRST_WAIT_FOR_OUTCOME: Duration = Duration::from_secs(90);

pub(crate) struct Owner<K, V, C> {
    pub(super) id: ParticipantId,
    pub dispatcher: Arc<Dispatcher<K, V>>,
    pub(super) backend: Box<dyn Backend<K, V, C>>,
    pub listeners: Option<Listeners<K, V, C>>,
    /// Set when there is no feed, so that own commits are the broadcast's source.
    pub(super) sequencer: Option<Sequencer<K, V>>,
    pub(super) tasks: StoreTasks,
}

/// The versions that a receipt holds for one store.
pub(super) type WrittenVersions<K> = HashMap<K, Version, foldhash::fast::RandomState>;

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Owner<K, V, C> {
    /// Enlists writes that the database has made. `old` has their old values, if anyone listens.
    pub fn record(
        self: &Arc<Self>,
        tx: &mut TxContext<'_, C>,
        writes: &[Staged<K, V>],
        old: Vec<Option<Value>>,
    ) -> Result<()> {
        let deltas = writes.iter().map(|write| match write.version {
            Some(version) => Write::Delta(VersionedMapEvent::new(write.key.clone(), write.value.clone(), version)),
            None => Write::AwaitingCapture(write.key.clone()),
        });
        let respelled =
            writes.iter().filter_map(|write| Some(Write::Respelled(write.asked_as.clone()?, write.key.clone())));
        self.enlist(tx).writes.extend(deltas.chain(respelled));
        let Some(listeners) = &self.listeners else { return Ok(()) };
        let changes = writes.iter().zip(old).map(|(write, old)| {
            Ok(Recorded::Change(Arc::new(self.describe(listeners, &write.key, old, write.value.as_deref())?)))
        });
        // The write is done, so it must not commit unheard.
        let changes = changes.collect::<Result<Vec<_>>>().inspect_err(|error| tx.fail(error))?;
        listeners.after_writes(tx, &changes);
        Ok(())
    }

    /// Enlists what triggers captured.
    pub fn record_captured(self: &Arc<Self>, tx: &mut TxContext<'_, C>, event: &StoreEvent<K, V>) {
        let enlisted = self.enlist(tx);
        if let StoreEvent::Commit(commit) = event {
            enlisted.writes.extend(commit.deltas().iter().cloned().map(Write::Delta));
            enlisted.writes.extend(commit.unavailable().iter().cloned().map(Write::Unavailable));
        } else {
            enlisted.writes.clear();
            enlisted.truncated = true;
        }
    }

    pub(super) fn describe(
        &self,
        listeners: &Listeners<K, V, C>,
        key: &K,
        old: Option<Value>,
        new: Option<&V>,
    ) -> Result<RawChange> {
        let (key, new) = ((listeners.to_json.key)(key)?, new.map(listeners.to_json.value).transpose()?);
        Ok(RawChange { store: Arc::clone(&self.dispatcher.cache.settings.name), key, old, new })
    }

    fn enlist<'t>(self: &Arc<Self>, tx: &'t mut TxContext<'_, C>) -> &'t mut Enlisted<K, V, C> {
        tx.enlist(self.id, || Enlisted {
            owner: Arc::clone(self),
            writes: Vec::new(),
            truncated: false,
            prepared: None,
            runtime: Runtime::current(),
        })
    }

    /// With no feed to bring a commit of unknown outcome, its keys stay uncached until the
    /// database has settled it.
    async fn settle(self: Arc<Self>, keys: Vec<K>) {
        let settled = async {
            let (mut backoff, mut limit) = (Backoff::new(), FIRST_WAIT_FOR_OUTCOME);
            loop {
                match tokio::time::timeout(limit, self.backend.wait_until_settled(&keys)).await {
                    Ok(Ok(())) => return,
                    Ok(Err(_)) => backoff.wait().await,
                    // The connection may be silent, or the writer may wait longer on purpose.
                    Err(_) => limit = limit.saturating_mul(2),
                }
            }
        };
        self.tasks.until_stopped(settled).await;
        keys.iter().for_each(|key| self.dispatcher.cache.hot_set.set_in_doubt(key, false));
        self.announce_gap(keys.iter());
    }

    fn announce_gap<'k>(&self, keys: impl Iterator<Item = &'k K>) {
        self.dispatcher.watchers.wake(keys);
        self.dispatcher.publish(&StoreEvent::Lagged);
    }
}

enum Write<K, V> {
    Delta(VersionedMapEvent<K, V>),
    Unavailable((K, Version)),
    /// A write to an adopted table, whose triggers should give its delta.
    AwaitingCapture(K),
    /// A write by the first key found the row that has the second.
    Respelled(K, K),
}

struct Enlisted<K, V, C> {
    owner: Arc<Owner<K, V, C>>,
    writes: Vec<Write<K, V>>,
    truncated: bool,
    prepared: Option<Prepared<K, V>>,
    runtime: Runtime,
}

struct Prepared<K, V> {
    commit: Commit<K, V>,
    versions: Arc<WrittenVersions<K>>,
    uncaptured: Vec<K>,
    turn: Option<u64>,
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Participant<C> for Enlisted<K, V, C> {
    fn recorded(&self) -> usize {
        self.writes.len()
    }

    fn roll_back_to(&mut self, recorded: usize) {
        self.writes.truncate(recorded);
    }

    fn step(&mut self, stage: Stage) -> Option<Step<C>> {
        let owner = (stage == Stage::Seal).then(|| Arc::clone(&self.owner))?;
        Some(Box::new(move |tx| {
            Box::pin(async move {
                let open = if tx.is_unverified() { owner.backend.ensure_open(tx).await } else { Ok(()) };
                tx.end_statement(open)
            })
        }))
    }

    fn prepared(&mut self) {
        let mut versions = WrittenVersions::with_capacity_and_hasher(self.writes.len(), Default::default());
        let (mut deltas, mut unavailable, mut uncaptured) = (Vec::new(), Vec::new(), Vec::new());
        let mut respelled = Vec::new();
        for write in self.writes.drain(..).rev() {
            match write {
                Write::Delta(delta) if !versions.contains_key(delta.key()) => {
                    versions.insert(delta.key().clone(), delta.version());
                    deltas.push(delta);
                }
                Write::Unavailable((key, version)) if !versions.contains_key(&key) => {
                    versions.insert(key.clone(), version);
                    unavailable.push((key, version));
                }
                Write::AwaitingCapture(key) if !versions.contains_key(&key) => uncaptured.push(key),
                Write::Respelled(asked, stored) => respelled.extend(versions.get(&stored).map(|at| (asked, *at))),
                // A later write has replaced it.
                _ => {}
            }
        }
        respelled.into_iter().for_each(|(asked, version)| _ = versions.entry(asked).or_insert(version));
        deltas.reverse();
        deltas.iter().for_each(|delta| self.owner.dispatcher.cache.hot_set.pin(delta.key()));
        let commit = Commit::of(deltas, unavailable, Some(Instant::now()));
        let sequencer = self.owner.sequencer.as_ref().filter(|_| commit.len() > 0);
        let turn = sequencer.map(|sequencer| sequencer.take_turn(&commit));
        self.prepared = Some(Prepared { commit, versions: Arc::new(versions), uncaptured, turn });
    }

    fn finish(&mut self, ending: Ending, receipt: &mut Receipt) -> Option<Box<dyn Delivery>> {
        let Prepared { commit, versions, uncaptured, turn } = self.prepared.take()?;
        if ending == Ending::Committed {
            receipt.versions.push((self.owner.id, versions));
        }
        let (owner, runtime) = (Arc::clone(&self.owner), self.runtime.clone());
        let truncated = self.truncated && ending != Ending::RolledBack;
        Some(Box::new(OwnCommit { owner, commit, uncaptured, turn, truncated, ending, runtime }))
    }
}

/// One store's share of a transaction that this process ended. Its deltas' keys are pinned.
struct OwnCommit<K, V, C> {
    owner: Arc<Owner<K, V, C>>,
    commit: Commit<K, V>,
    /// Written, and not logged: DDL may have removed the triggers. The writer must still read its write.
    uncaptured: Vec<K>,
    /// Set when there is no feed.
    turn: Option<u64>,
    truncated: bool,
    ending: Ending,
    runtime: Runtime,
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> Delivery for OwnCommit<K, V, C> {
    fn apply(&mut self) {
        let (dispatcher, commit) = (&self.owner.dispatcher, &self.commit);
        if self.truncated {
            dispatcher.cache.hot_set.clear(Clear::Gap);
        }
        self.uncaptured.iter().for_each(|key| dispatcher.cache.hot_set.invalidate(key, None));
        if self.ending == Ending::Committed {
            return dispatcher.admit(commit);
        }
        commit.deltas().iter().for_each(|delta| dispatcher.cache.hot_set.unpin(delta.key(), None));
        match self.ending {
            Ending::Unknown if self.turn.is_some() => {
                commit.keys().for_each(|key| dispatcher.cache.hot_set.set_in_doubt(key, true))
            }
            Ending::Unknown => commit.keys().for_each(|key| dispatcher.cache.hot_set.invalidate(key, None)),
            Ending::Committed | Ending::RolledBack => {}
        }
    }

    fn announce(&mut self) {
        let (owner, commit) = (&self.owner, &self.commit);
        if self.truncated {
            owner.dispatcher.watchers.reread(None);
        }
        self.uncaptured.iter().for_each(|key| owner.dispatcher.watchers.reread(Some(key)));
        match self.ending {
            Ending::Committed => owner.dispatcher.watchers.wake(commit.keys()),
            Ending::Unknown if self.turn.is_some() => {
                owner.announce_gap(commit.keys());
                self.runtime.detach(Arc::clone(owner).settle(commit.keys().cloned().collect()));
            }
            Ending::Unknown => commit.keys().for_each(|key| owner.dispatcher.watchers.reread(Some(key))),
            Ending::RolledBack => {}
        }
        if let (Some(sequencer), Some(turn)) = (&owner.sequencer, self.turn) {
            sequencer.end_turn(turn, commit.clone(), self.ending == Ending::Committed, &owner.dispatcher);
        }
    }
}
