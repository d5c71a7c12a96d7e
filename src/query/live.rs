//! Keeps an index's cached groups up to date in place, so that a write costs no load.
//!
//! | When | A live group |
//! |---|---|
//! | it is loaded | takes the changes that the log brought during the load |
//! | a commit concerns it | is *changed*: it leaves the cache, and a reader waits for the round's end |
//! | a round ends | takes its patch, and goes back into the cache |
//!
//! The invariant: a group's rows are a state that the database had, and no older than any that it gave before. Only the
//! end of a round is such a state. A load can be ahead of the log, so no patch is applied until the log has passed the load.
//!
//! Patches come from the log alone, and so in order. A commit of this process only keeps the groups that it concerns
//! changed, until the log has passed it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Group;
use super::group::{GroupRow, Patch, StoredKey};
use super::groups::{Groups, ValueReader};
use crate::Key;
use crate::cache::{Dependencies, Dependency, Graph, Notes, Registration, Results};
use crate::hub::Patcher;
use crate::model::{RawDelta, RawValue};

/// A load during which more was changed is not kept.
const MOST_MISSED: usize = 10_000;

type Id = u64;

/// A group is kept up to date for as long as someone has this: the cache, a reader or a derived value.
pub(crate) struct Lease {
    id: Id,
    /// Cached values are dropped under locks, so this only leaves a note.
    released: Arc<Mutex<Vec<Id>>>,
}

impl Lease {
    /// Hit by each change to the group, and when it is no longer kept up to date.
    pub fn dependency(&self) -> Dependency {
        Dependency::live_group(self.id)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.released.lock().push(self.id);
    }
}

fn new_id() -> Id {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Ordering::Relaxed)
}

struct LiveGroup<I, K, V> {
    value: I,
    group: Group<K, V>,
    patch: Patch<K, V>,
    /// Its age counts from here.
    load_began: Instant,
    /// Until the log has passed this, its rows may be newer than a patch.
    load_ended: Instant,
    /// When the last commit of this process that concerns it was applied.
    committed: Option<Instant>,
    lease: Weak<Lease>,
    /// Outdated by a reset, by a change whose row is unknown, and by `invalidate`.
    registration: Registration,
}

struct Followed<I, K, V> {
    groups: HashMap<Id, LiveGroup<I, K, V>>,
    by_value: HashMap<I, Id>,
    /// The group that each row is in once the patches are applied, and the row's digest.
    members: HashMap<StoredKey, (Id, u64)>,
    changed: HashMap<Id, Arc<Lease>>,
    /// The keys that this process has committed, until the log has passed that. An older change may yet put one in any group.
    committed: HashMap<StoredKey, Instant>,
    last_committed: Option<Instant>,
    /// For each load that is going, the changes since it began, with whether they came from the log.
    missed: HashMap<Id, Vec<(Arc<RawDelta>, bool)>>,
    /// The groups that have entered the cache again, by their age. The cache would count that from their last patch.
    renewed: BTreeSet<(Instant, Id)>,
    /// The log has brought every commit that was made before this.
    as_of: Instant,
}

pub(super) struct LiveGroups<I, K, V> {
    table: Arc<str>,
    index: Arc<str>,
    rows: Arc<dyn Groups<I, K, V>>,
    value_in: ValueReader<I>,
    graph: Arc<Graph>,
    pub results: OnceLock<Weak<Results<I, Group<K, V>>>>,
    max_age: Option<Duration>,
    followed: Mutex<Followed<I, K, V>>,
    released: Arc<Mutex<Vec<Id>>>,
}

impl<I, K, V> Drop for LiveGroups<I, K, V> {
    /// A result that holds a lease may outlive the index.
    fn drop(&mut self) {
        self.graph.hit(&Vec::from_iter(self.followed.get_mut().groups.keys().copied().map(Dependency::live_group)));
    }
}

/// Has changes kept for as long as it lives. Take it before the load.
pub(super) struct Loading<'a, I, K, V> {
    live: &'a LiveGroups<I, K, V>,
    id: Id,
    began: Instant,
    notes: Notes,
}

impl<I, K, V> Drop for Loading<'_, I, K, V> {
    fn drop(&mut self) {
        self.live.followed.lock().missed.remove(&self.id);
    }
}

/// The group that a changed row is in now, if any, and the row's JSON.
type RowNow<'a, I> = Option<(I, &'a [u8])>;

/// A value's live group, which is kept for as long as this is.
pub(super) struct Held {
    pub lease: Arc<Lease>,
    /// Set if it has changed. It may be read only once the log has passed this.
    pub awaits: Option<Instant>,
}

impl<I: Key, K: Key, V> Followed<I, K, V> {
    /// Gives the hit for whoever depends on it.
    fn remove(&mut self, id: Id) -> Dependency {
        if let Some(LiveGroup { value, group, patch, load_began, .. }) = self.groups.remove(&id) {
            for key in group.rows.iter().map(|row| &row.stored_key).chain(patch.keys()) {
                if self.members.get(key).is_some_and(|(of, _)| *of == id) {
                    self.members.remove(key);
                }
            }
            self.by_value.remove(&value);
            self.changed.remove(&id);
            self.renewed.remove(&(load_began, id));
        }
        Dependency::live_group(id)
    }

    fn mark_changed(&mut self, id: Id, committed: Option<Instant>) -> Dependency {
        let Some((live, lease)) =
            self.groups.get_mut(&id).and_then(|live| live.lease.upgrade().map(|lease| (live, lease)))
        else {
            return self.remove(id);
        };
        live.committed = live.committed.max(committed);
        self.changed.insert(id, lease);
        Dependency::live_group(id)
    }

    fn set_row(&mut self, id: Id, key: &str, row: Option<Arc<GroupRow<K, V>>>) -> Dependency {
        if let Some(live) = self.groups.get_mut(&id) {
            match &row {
                Some(row) => self.members.insert(Arc::clone(&row.stored_key), (id, row.digest)),
                None => self.members.remove(key),
            };
            live.patch.insert(key.into(), row);
        }
        self.mark_changed(id, self.committed.get(key).copied())
    }

    fn usable(&self, id: Id) -> Option<&LiveGroup<I, K, V>> {
        self.groups.get(&id).filter(|live| !live.registration.is_outdated())
    }
}

impl<I: Key, K: Key, V: Send + Sync + 'static> LiveGroups<I, K, V> {
    pub fn new(
        table: &str,
        index: &Arc<str>,
        rows: Arc<dyn Groups<I, K, V>>,
        graph: &Arc<Graph>,
        max_age: Option<Duration>,
    ) -> Self {
        let followed = Followed {
            groups: HashMap::default(),
            by_value: HashMap::default(),
            members: HashMap::default(),
            changed: HashMap::default(),
            committed: HashMap::default(),
            last_committed: None,
            missed: HashMap::default(),
            renewed: BTreeSet::new(),
            as_of: Instant::now(),
        };
        Self {
            table: table.into(),
            index: Arc::clone(index),
            value_in: rows.value_reader(),
            rows,
            graph: Arc::clone(graph),
            results: OnceLock::new(),
            max_age,
            followed: followed.into(),
            released: Arc::default(),
        }
    }

    /// What ends any of the index's groups, and with a lease, what changes that one.
    pub fn dependencies(&self, lease: Option<&Lease>) -> Dependencies {
        let mut read = Dependencies::default();
        let hits = [Dependency::reset(&self.table), Dependency::any_group(&self.index)];
        hits.into_iter().chain(lease.map(Lease::dependency)).for_each(|hit| read.add(hit));
        read
    }

    /// `None` if the log does not have the row.
    fn row_now<'a>(&self, change: &'a RawDelta) -> Option<RowNow<'a, I>> {
        match &change.value {
            RawValue::Bytes(json) => Some((self.value_in)(json).ok()?.map(|value| (value, &json[..]))),
            RawValue::Removed => Some(None),
            RawValue::Withheld => None,
        }
    }

    pub fn start_load(&self) -> Loading<'_, I, K, V> {
        let (id, notes) = (new_id(), self.graph.start_notes());
        self.followed.lock().missed.insert(id, Vec::new());
        Loading { live: self, id, began: Instant::now(), notes }
    }

    /// The patch of the changes that came during a load, and whether any concerned the group. `None` if one is unknown.
    fn replay(&self, missed: &[(Arc<RawDelta>, bool)], value: &I, group: &Group<K, V>) -> Option<(Patch<K, V>, bool)> {
        let (mut patch, mut is_changed) = (Patch::default(), false);
        if missed.is_empty() {
            return Some((patch, false));
        }
        let loaded: foldhash::HashSet<&str> = group.rows.iter().map(|row| &*row.stored_key).collect();
        for (raw, is_followed) in missed {
            let (key, now) = (&*raw.key, self.row_now(raw)?);
            let json = now.filter(|(now, _)| now == value).map(|(_, json)| json);
            if json.is_some() || loaded.contains(key) || patch.contains_key(key) {
                is_changed = true;
                if *is_followed {
                    patch.insert(key.into(), json.map(|json| self.rows.row(key, json)).transpose().ok()?);
                }
            }
        }
        Some((patch, is_changed))
    }

    /// Keeps a group that was just loaded up to date from now on, if it can be. Also tells whether it has changed already.
    pub fn admit(&self, loading: &Loading<'_, I, K, V>, value: &I, group: &Group<K, V>) -> Option<(Group<K, V>, bool)> {
        let (id, graph, results) = (new_id(), Arc::downgrade(&self.graph), self.results.get()?.upgrade()?);
        let ended =
            move |_: Option<&str>| graph.upgrade().iter().for_each(|graph| graph.hit(&[Dependency::live_group(id)]));
        let registration = results.register(value, loading.notes.clone(), self.dependencies(None), ended);
        let lease = Arc::new(Lease { id, released: Arc::clone(&self.released) });

        let mut followed = self.followed.lock();
        // This load may have read later than the group that is there, which must then not be given again.
        let mut hits = Vec::from_iter(followed.by_value.get(value).copied().map(|earlier| followed.remove(earlier)));
        let replayed = followed.missed.get(&loading.id).and_then(|missed| self.replay(missed, value, group));
        let admitted = replayed.filter(|_| !registration.is_outdated()).map(|(patch, is_changed)| {
            let stayed = group.rows.iter().filter(|row| !patch.contains_key(&row.stored_key));
            for row in stayed.chain(patch.values().flatten()) {
                // The log has yet to bring this row's move, and a row can have only one group.
                let other = followed.members.insert(Arc::clone(&row.stored_key), (id, row.digest));
                hits.extend(other.map(|(other, _)| followed.remove(other)));
            }
            let (own, weak) = (group.with_lease(None), Arc::downgrade(&lease));
            let live = LiveGroup {
                value: value.clone(),
                group: own,
                patch,
                load_began: loading.began,
                load_ended: Instant::now(),
                committed: None,
                lease: weak,
                registration,
            };
            followed.groups.insert(id, live);
            followed.by_value.insert(value.clone(), id);
            followed.changed.extend(is_changed.then(|| (id, Arc::clone(&lease))));
            (group.with_lease(Some(lease)), is_changed)
        });
        drop(followed);
        self.graph.hit(&hits);
        admitted
    }

    /// Holds a value's live group, if it has one that is not about to expire.
    pub fn find(&self, value: &I) -> Option<Held> {
        let followed = self.followed.lock();
        let live = followed.usable(*followed.by_value.get(value)?)?;
        let lease = live.lease.upgrade()?;
        if followed.changed.contains_key(&lease.id) {
            // Any own commit, since the next round may bring an older change of its row into this group.
            return Some(Held {
                lease,
                awaits: followed.last_committed.max(Some(live.load_ended.max(followed.as_of))),
            });
        }
        // A read that finds its entry due must load.
        self.max_age.is_none_or(|age| live.load_began.elapsed() < age / 2).then_some(Held { lease, awaits: None })
    }

    /// The group as of the last round, and whether it has changed since.
    pub fn read(&self, lease: &Lease) -> Option<(Group<K, V>, bool)> {
        let followed = &mut *self.followed.lock();
        let live = followed.usable(lease.id)?;
        let lease = live.lease.upgrade()?;
        let (is_changed, age) = (followed.changed.contains_key(&lease.id), (live.load_began, lease.id));
        let group = live.group.with_lease(Some(lease));
        followed.renewed.insert(age);
        Some((group, is_changed))
    }

    /// Puts a group into the cache, unless it changes meanwhile.
    pub fn offer(&self, value: &I, lease: &Lease) {
        let (notes, results) = (self.graph.start_notes(), self.results.get().and_then(Weak::upgrade));
        if let (Some((group, false)), Some(results)) = (self.read(lease), results) {
            results.offer(value, notes, group, self.dependencies(Some(lease)));
        }
    }

    fn follow(&self, followed: &mut Followed<I, K, V>, key: &str, now: RowNow<'_, I>, hits: &mut Vec<Dependency>) {
        let was = followed.members.get(key).copied();
        let joins = now.and_then(|(value, json)| Some((*followed.by_value.get(&value)?, self.rows.row(key, json))));
        if let Some((left, _)) = was.filter(|(left, _)| joins.as_ref().is_none_or(|(id, _)| id != left)) {
            hits.push(followed.set_row(left, key, None));
        }
        match joins {
            // A column that the store does not read has changed.
            Some((id, Ok(row))) if was == Some((id, row.digest)) => {}
            Some((id, Ok(row))) => hits.push(followed.set_row(id, key, Some(row))),
            Some((id, Err(_))) => hits.push(followed.remove(id)),
            None => {}
        }
    }
}

impl<I: Key, K: Key, V: Send + Sync + 'static> Patcher for LiveGroups<I, K, V> {
    fn table(&self) -> &str {
        &self.table
    }

    fn take(&self, changes: &[&RawDelta], is_followed: bool) -> Vec<Dependency> {
        let (followed, mut hits, now) = (&mut *self.followed.lock(), Vec::new(), Instant::now());
        followed.missed.retain(|_, missed| missed.len() + changes.len() <= MOST_MISSED);
        if !followed.missed.is_empty() {
            let changes = Vec::from_iter(changes.iter().map(|raw| (Arc::new(RawDelta::clone(raw)), is_followed)));
            followed.missed.values_mut().for_each(|missed| missed.extend(changes.iter().cloned()));
        }
        if followed.groups.is_empty() {
            return hits;
        }
        for raw in changes {
            match self.row_now(raw) {
                None => return vec![Dependency::any_group(&self.index)],
                Some(row) if is_followed => self.follow(followed, &raw.key, row, &mut hits),
                Some(joins) => {
                    let left = followed.members.get(&*raw.key).map(|(id, _)| *id);
                    let joins = joins.and_then(|(value, _)| followed.by_value.get(&value).copied());
                    hits.extend(left.into_iter().chain(joins).map(|id| followed.mark_changed(id, Some(now))));
                    followed.committed.insert(raw.key.as_str().into(), now);
                    followed.last_committed = Some(now);
                }
            }
        }
        hits.sort_unstable();
        hits.dedup();
        hits
    }

    fn reach(&self, as_of: Instant) {
        let (mut guard, mut hits, mut ready) = (self.followed.lock(), Vec::new(), Vec::new());
        let followed = &mut *guard;
        followed.as_of = as_of;
        followed.committed.retain(|_, committed| *committed >= as_of);
        for id in std::mem::take(&mut *self.released.lock()) {
            followed.remove(id);
        }
        while let Some(&(began, id)) = followed.renewed.first()
            && self.max_age.is_some_and(|age| began + age <= as_of)
        {
            hits.push(followed.remove(id));
        }
        for (id, lease) in std::mem::take(&mut followed.changed) {
            let Some(live) = followed.groups.get_mut(&id) else { continue };
            if live.load_ended < as_of {
                let Some(patched) = live.group.patched(live.patch.clone()) else {
                    hits.push(followed.remove(id));
                    continue;
                };
                (live.group, live.patch) = (patched, Patch::default());
            }
            match live.committed.max(Some(live.load_ended)) < Some(as_of) {
                true => ready.push((live.value.clone(), lease)),
                false => drop(followed.changed.insert(id, lease)),
            }
        }
        drop(guard);
        if !hits.is_empty() {
            self.graph.hit(&hits);
        }
        ready.iter().for_each(|(value, lease)| self.offer(value, lease));
    }
}
