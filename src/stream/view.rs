//! A live, filtered copy of a store.
//!
//! A view joins the broadcast first, and then scans. So each change is in the scan, or in its mailbox, or in both.
//! It remembers only its members' versions, by which it drops what it has twice. After any gap or failure it
//! starts over.
//!
//! The invariant: between resets, the versions that it gives for a key only rise.

use std::sync::Arc;

use async_stream::stream;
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
    scanned_at: Instant,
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
        self.scanned_at = Instant::now();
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

    /// Takes one commit, or if the feed may not tell of one, the differences that a new scan shows.
    /// `None` if the view must start over.
    async fn next_changes<V: Send + Sync + 'static>(
        &mut self,
        mailbox: &Mailbox<K, V>,
        store: &Arc<dyn Read<K, V>>,
        snapshot: &mut impl FnMut() -> ViewScan<K, V>,
    ) -> Result<Option<Vec<Result<VersionedMapEvent<K, V>>>>>
    where
        P: Fn(&K, &V) -> bool,
    {
        let event = tokio::select! {
            // The timer comes first, or a busy feed would put off the scan for ever.
            biased;
            () = store.cache().until_in_doubt(self.scanned_at), if !mailbox.is_closed() => None,
            event = mailbox.next() => Some(event),
        };
        let commit = match event {
            Some(Some(StoreEvent::Commit(commit))) => commit,
            Some(_) => return Ok(None),
            None if store.cache().is_bypassed() || store.cache().ensure_readable().is_err() => return Ok(None),
            None => self.differences(snapshot()).await?,
        };
        self.follow(&commit, store).await.map(Some)
    }
}

pub(crate) fn view<K: Key, V: Send + Sync + 'static>(
    mailbox: Arc<Mailbox<K, V>>,
    store: Arc<dyn Read<K, V>>,
    mut snapshot: impl FnMut() -> ViewScan<K, V> + Send + 'static,
    predicate: impl Fn(&K, &V) -> bool + Send + 'static,
) -> impl Stream<Item = Result<ViewEvent<K, V>>> + Send + 'static {
    let (now, mut backoff) = (Instant::now(), Backoff::new());
    let mut members = Members { versions: HashMap::default(), predicate, read_until: now, scanned_at: now };
    stream! {
        let cache = store.cache();
        'start: while !mailbox.is_closed() {
            let failure = 'attempt: {
                if let Err(error) = cache.ensure_readable() {
                    break 'attempt error;
                }
                yield Ok(ViewEvent::Reset);
                members.versions.clear();
                // The scan has all of these.
                while mailbox.take().is_some() {}
                if !cache.settings.replica_lag.is_zero() {
                    // The replica must have whatever was published before now.
                    tokio::time::sleep(cache.settings.replica_lag).await;
                }
                for await entry in snapshot() {
                    match entry.map(|(key, entry)| members.update(&key, Some(&entry.value), entry.version)) {
                        Ok(Some(entered)) => yield Ok(ViewEvent::Delta(entered)),
                        Ok(None) => {}
                        Err(error) if error.is_undecodable() => yield Err(error),
                        Err(error) => break 'attempt error,
                    }
                }
                (members.read_until, members.scanned_at, backoff) = (Instant::now(), Instant::now(), Backoff::new());
                yield Ok(ViewEvent::Ready);
                loop {
                    let changes = match members.next_changes(&mailbox, &store, &mut snapshot).await {
                        Ok(Some(changes)) => changes,
                        Ok(None) => continue 'start,
                        Err(_) if cache.tasks.are_stopped() => return,
                        Err(error) => break 'attempt error,
                    };
                    for change in changes {
                        yield change.map(ViewEvent::Delta);
                    }
                }
            };
            yield Err(failure);
            backoff.wait().await;
        }
    }
}
