//! A live, filtered copy of a store.
//!
//! A view joins the broadcast first, and then scans. So each change is in the scan, or in its mailbox, or in both.
//! It remembers only its members' versions, by which it drops what it has twice. After any gap or failure it
//! starts over.
//!
//! The invariant: between resets, the versions that it gives for a key only rise.

use std::collections::VecDeque;
use std::sync::Arc;

use foldhash::HashMap;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::time::Instant;

use super::Read;
use super::mailbox::Mailbox;
use crate::cache::Known;
use crate::task::Backoff;
use crate::{Commit, Key, Result, StoreEvent, Version, Versioned, VersionedMapEvent};

/// An item of a [`view`](crate::FlowStore::view).
#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ViewEvent<K, V> {
    /// Empty your copy: a snapshot follows.
    Reset,
    /// An entry entered the view, changed in it, or left it.
    Delta(VersionedMapEvent<K, V>),
    /// The snapshot is complete, and live changes follow.
    Ready,
}

pub(crate) type ViewScan<K, V> = BoxStream<'static, Result<(K, Versioned<V>)>>;

struct Members<K, P> {
    versions: HashMap<K, Version>,
    predicate: P,
    /// A commit from before this may be older than something that the view has read.
    read_until: Instant,
}

impl<K: Key, P> Members<K, P> {
    /// What the view's consumer must hear of a key's new state.
    fn update<V>(&mut self, key: &K, value: Option<&Arc<V>>, version: Version) -> Option<VersionedMapEvent<K, V>>
    where
        P: Fn(&K, &V) -> bool,
    {
        if self.versions.get(key).is_some_and(|&known| known >= version) {
            return None;
        }
        let value = value.filter(|value| (self.predicate)(key, value)).cloned();
        if value.is_some() {
            self.versions.insert(key.clone(), version);
        } else {
            self.versions.remove(key)?;
        }
        Some(VersionedMapEvent::new(key.clone(), value, version))
    }

    /// The keys on which a new snapshot disagrees with the view, as a commit that names no values.
    /// So `follow` reads them again, and a snapshot that is behind the feed does no harm.
    async fn differences<V>(&mut self, mut entries: ViewScan<K, V>) -> Result<Commit<K, V>>
    where
        P: Fn(&K, &V) -> bool,
    {
        let (mut unseen, mut changed) = (self.versions.clone(), Vec::new());
        while let Some(entry) = entries.next().await {
            let (key, entry) = match entry {
                Err(error) if error.is_undecodable() => continue,
                entry => entry?,
            };
            let differs = match unseen.remove(&key) {
                Some(known) => known < entry.version,
                None => (self.predicate)(&key, &entry.value),
            };
            if differs {
                changed.push((key, entry.version));
            }
        }
        // A row that is gone may have left no version. It went after the one that the view has.
        changed.extend(unseen.into_iter().map(|(key, known)| (key, Version::new(known.get().saturating_add(1)))));
        Ok(Commit::with_unavailable(Vec::new(), changed))
    }

    async fn follow<V: Send + Sync + 'static>(
        &mut self,
        commit: &Commit<K, V>,
        store: &Arc<dyn Read<K, V>>,
    ) -> Result<Vec<Result<VersionedMapEvent<K, V>>>>
    where
        P: Fn(&K, &V) -> bool,
    {
        // The view remembers only its members, so it cannot tell a late delta for another key from
        // a new one. Unless the commit is known to be new, the database decides who enters.
        let is_new = commit.not_before.is_some_and(|instant| instant > self.read_until);
        let mut changes = Vec::new();
        let (mut keys, mut versions): (Vec<K>, Vec<Version>) = commit.unavailable().iter().cloned().unzip();
        for delta in commit.deltas() {
            let key = delta.key();
            if is_new || self.versions.contains_key(key) {
                changes.extend(self.update(key, delta.value(), delta.version()).map(Ok));
            } else if delta.value().is_some_and(|value| (self.predicate)(key, value)) {
                keys.push(key.clone());
                versions.push(delta.version());
            }
        }
        if keys.is_empty() {
            return Ok(changes);
        }
        let mut loaded = Arc::clone(store).afresh(keys.clone()).await?;
        let is_as_new =
            |(found, at): (&Result<Known<V>>, &Version)| found.as_ref().is_ok_and(|found| found.version >= Some(*at));
        if !store.cache().settings.replica_lag.is_zero() && !loaded.iter().zip(&versions).all(is_as_new) {
            tokio::time::sleep(store.cache().settings.replica_lag).await;
            loaded = Arc::clone(store).afresh(keys.clone()).await?;
        }
        for ((key, changed_at), loaded) in keys.iter().zip(versions).zip(loaded) {
            let known = loaded.unwrap_or_else(|error| {
                changes.push(Err(error));
                Known::ABSENT
            });
            if let Some(change) = self.update(key, known.value.as_ref(), known.version.unwrap_or(changed_at)) {
                if change.value().is_none() {
                    self.read_until = Instant::now();
                }
                changes.push(Ok(change));
            }
        }
        Ok(changes)
    }
}

enum ViewState<K, V> {
    Starting,
    /// `Reset` has been given.
    Cleared,
    Scanning(ViewScan<K, V>),
    /// With the time of its last scan.
    Live(Instant),
    Failed,
    Ended,
}

struct View<K, V, S, P> {
    mailbox: Arc<Mailbox<K, V>>,
    store: Arc<dyn Read<K, V>>,
    snapshot: S,
    members: Members<K, P>,
    backoff: Backoff,
    /// Made, and not given yet.
    ready: VecDeque<Result<ViewEvent<K, V>>>,
}

pub(crate) fn view<K: Key, V: Send + Sync + 'static>(
    mailbox: Arc<Mailbox<K, V>>,
    store: Arc<dyn Read<K, V>>,
    snapshot: impl FnMut() -> ViewScan<K, V> + Send + 'static,
    predicate: impl Fn(&K, &V) -> bool + Send + 'static,
) -> impl Stream<Item = Result<ViewEvent<K, V>>> + Send + 'static {
    let members = Members { versions: HashMap::default(), predicate, read_until: Instant::now() };
    let view = View { mailbox, store, snapshot, members, backoff: Backoff::new(), ready: VecDeque::new() };
    let events = futures::stream::unfold((view, ViewState::Starting), |(mut view, mut state)| async move {
        while view.ready.is_empty() && !matches!(state, ViewState::Ended) {
            state = view.step(state).await;
        }
        Some((view.ready.pop_front()?, (view, state)))
    });
    events.fuse()
}

impl<K: Key, V: Send + Sync + 'static, S: FnMut() -> ViewScan<K, V>, P: Fn(&K, &V) -> bool> View<K, V, S, P> {
    async fn step(&mut self, state: ViewState<K, V>) -> ViewState<K, V> {
        match state {
            ViewState::Starting if self.mailbox.is_closed() => ViewState::Ended,
            ViewState::Starting => match self.store.cache().ensure_readable() {
                Ok(()) => self.give(Ok(ViewEvent::Reset), ViewState::Cleared),
                Err(error) => self.give(Err(error), ViewState::Failed),
            },
            ViewState::Cleared => {
                self.members.versions.clear();
                // The scan has all of these.
                while self.mailbox.take().is_some() {}
                if !self.store.cache().settings.replica_lag.is_zero() {
                    // The replica must have whatever was published before now.
                    tokio::time::sleep(self.store.cache().settings.replica_lag).await;
                }
                ViewState::Scanning((self.snapshot)())
            }
            ViewState::Scanning(entries) => self.scan(entries).await,
            ViewState::Live(scanned_at) => self.follow(scanned_at).await,
            ViewState::Failed => {
                self.backoff.wait().await;
                ViewState::Starting
            }
            ViewState::Ended => ViewState::Ended,
        }
    }

    fn give(&mut self, event: Result<ViewEvent<K, V>>, next: ViewState<K, V>) -> ViewState<K, V> {
        self.ready.push_back(event);
        next
    }

    async fn scan(&mut self, mut entries: ViewScan<K, V>) -> ViewState<K, V> {
        match entries.next().await {
            Some(Ok((key, entry))) => {
                let entered = self.members.update(&key, Some(&entry.value), entry.version);
                self.ready.extend(entered.map(ViewEvent::Delta).map(Ok));
                ViewState::Scanning(entries)
            }
            Some(Err(error)) if error.is_undecodable() => self.give(Err(error), ViewState::Scanning(entries)),
            Some(Err(error)) => self.give(Err(error), ViewState::Failed),
            None => {
                (self.members.read_until, self.backoff) = (Instant::now(), Backoff::new());
                self.give(Ok(ViewEvent::Ready), ViewState::Live(Instant::now()))
            }
        }
    }

    /// Takes one commit, or if the feed may not tell of one, the differences that a new scan shows.
    async fn follow(&mut self, mut scanned_at: Instant) -> ViewState<K, V> {
        let (mailbox, store) = (&self.mailbox, &self.store);
        let event = tokio::select! {
            // The timer comes first, or a busy feed would put off the scan for ever.
            biased;
            () = store.cache().until_in_doubt(scanned_at), if !mailbox.is_closed() => None,
            event = mailbox.next() => Some(event),
        };
        let commit = match event {
            Some(Some(StoreEvent::Commit(commit))) => Ok(commit),
            Some(_) => return ViewState::Starting,
            None if store.cache().is_bypassed() || store.cache().ensure_readable().is_err() => {
                return ViewState::Starting;
            }
            None => self.members.differences((self.snapshot)()).await.inspect(|_| scanned_at = Instant::now()),
        };
        let changes = match commit {
            Ok(commit) => self.members.follow(&commit, store).await,
            Err(error) => Err(error),
        };
        match changes {
            Ok(changes) => {
                self.ready.extend(changes.into_iter().map(|change| change.map(ViewEvent::Delta)));
                ViewState::Live(scanned_at)
            }
            Err(_) if self.store.cache().tasks.are_stopped() => ViewState::Ended,
            Err(error) => self.give(Err(error), ViewState::Failed),
        }
    }
}
