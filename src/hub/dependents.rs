//! A database's indexes, derived values and query caches, as one receiver on the route of commits.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::HashMap;
use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;
use tokio::time::Instant;

use super::Delivery;
use crate::Version;
use crate::cache::{Dependency, Graph, Grouping, HitFinder, LARGEST_FOLLOWED_COMMIT, Outline, Shape};
use crate::model::{Entry, RawDelta, by_store, last_of_each_key, split_at_reset};

pub(crate) struct Dependents {
    pub(crate) graph: Arc<Graph>,
    sources: RwLock<HashMap<String, Vec<Weak<dyn HitFinder>>>>,
    patchers: RwLock<Vec<Weak<dyn Patcher>>>,
    /// How many commits and rounds are being applied, so that some caches have them and others do not.
    applying: watch::Sender<usize>,
    /// By table. A commit holds the lock until its hits are applied, so one that is added later has missed none since.
    groupings: RwLock<HashMap<String, Vec<Weak<Grouping>>>>,
    /// How many indexes and derived values are open, and how many ever were.
    open: AtomicUsize,
    opened: AtomicU64,
    /// The `max_staleness` of each open derived value.
    functions: Mutex<Vec<Duration>>,
    /// Own commits' changes that the log has yet to bring again, with when they were applied.
    /// It is held while a commit's hits are applied, so that an echo either comes before its commit or is known.
    echoes: Mutex<HashMap<Version, Instant>>,
}

/// Keeps something that is cached of one table up to date in place.
pub(crate) trait Patcher: Send + Sync {
    fn table(&self) -> &str;

    /// Takes each key's last change in a commit, from the log or else from this process. Gives what that hits.
    fn take(&self, changes: &[&RawDelta], is_followed: bool) -> Vec<Dependency>;

    /// The log has brought every commit that was made before this instant, and no part of another.
    fn reach(&self, as_of: Instant);
}

/// While it lives, the caches may not agree with each other.
pub(crate) struct Applying(watch::Sender<usize>);

impl Drop for Applying {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Counts an index or a derived value as open.
pub(crate) struct Interest {
    dependents: Arc<Dependents>,
    function: Option<Duration>,
}

impl Dependents {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            graph: Arc::default(),
            sources: RwLock::default(),
            patchers: RwLock::default(),
            applying: watch::Sender::new(0),
            groupings: RwLock::default(),
            open: AtomicUsize::new(0),
            opened: AtomicU64::new(0),
            functions: Mutex::default(),
            echoes: Mutex::default(),
        })
    }

    /// `function` is a derived value's `max_staleness`, and `None` for an index.
    pub(crate) fn add_interest(self: &Arc<Self>, function: Option<Duration>) -> Interest {
        self.functions.lock().extend(function);
        self.open.fetch_add(1, Ordering::SeqCst);
        // Last, so that a transaction that sees this count sees the rest.
        self.opened.fetch_add(1, Ordering::SeqCst);
        Interest { dependents: Arc::clone(self), function }
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::SeqCst) > 0
    }

    /// If a derived value is open, the tightest `max_staleness`. Its SQL may read any table, so all must be followed.
    pub fn wants_every_table(&self) -> Option<Duration> {
        self.functions.lock().iter().min().copied()
    }

    pub fn add_source(&self, source: &Arc<dyn HitFinder>) {
        let mut sources = self.sources.write();
        if sources.len() == sources.capacity() {
            sources.retain(|_, sources| sources.iter().any(|source| source.strong_count() > 0));
        }
        let of_table = sources.entry(source.table().to_owned()).or_default();
        of_table.retain(|source| source.strong_count() > 0);
        of_table.push(Arc::downgrade(source));
        drop(sources);
        // A run that is going may use it, and has no notes from it.
        self.graph.note(Dependency::reset(source.table()));
    }

    pub fn add_patcher(&self, patcher: Weak<dyn Patcher>) {
        let mut patchers = self.patchers.write();
        patchers.retain(|patcher| patcher.strong_count() > 0);
        patchers.push(patcher);
    }

    fn patchers(&self) -> Vec<Arc<dyn Patcher>> {
        self.patchers.read().iter().filter_map(Weak::upgrade).collect()
    }

    fn patch<'a>(&self, commit: impl Iterator<Item = &'a [Entry]>, is_followed: bool) {
        let (patchers, mut hits) = (self.patchers(), Vec::new());
        for entries in commit {
            for patcher in patchers.iter().filter(|patcher| patcher.table() == entries[0].store()) {
                hits.extend(patcher.take(&last_of_each_key(split_at_reset(entries).1), is_followed));
            }
        }
        if !hits.is_empty() {
            self.graph.hit(&hits);
        }
    }

    /// Take it before the first hit, and drop it once every cache has the change.
    pub fn applying(&self) -> Applying {
        self.applying.send_modify(|count| *count += 1);
        Applying(self.applying.clone())
    }

    pub fn is_applying(&self) -> bool {
        *self.applying.borrow() > 0
    }

    pub async fn until_applied(&self) {
        drop(self.applying.subscribe().wait_for(|count| *count == 0).await);
    }

    /// Changes are matched with it until the last holder drops it.
    pub fn shape(&self, outline: Outline) -> Arc<Shape> {
        let mut groupings = self.groupings.write();
        if groupings.len() == groupings.capacity() {
            groupings.retain(|_, groupings| groupings.iter().any(|grouping| grouping.strong_count() > 0));
        }
        let of_table = groupings.entry(outline.table.clone()).or_default();
        of_table.retain(|grouping| grouping.strong_count() > 0);
        let known = of_table.iter().filter_map(Weak::upgrade).find(|grouping| grouping.is_that_of(&outline));
        let grouping = known.unwrap_or_else(|| {
            let grouping = Arc::new(Grouping::of(&outline));
            of_table.push(Arc::downgrade(&grouping));
            grouping
        });
        Arc::new(Shape::new(outline, grouping))
    }

    /// Rises with each index or derived value that is opened.
    pub fn opened(&self) -> u64 {
        self.opened.load(Ordering::SeqCst)
    }

    /// DDL has changed the table, or whether it is captured.
    pub fn reset_table(&self, table: &str) {
        self.graph.hit_by_tables(&[(Some(table), [Dependency::reset(table), Dependency::any_commit()])]);
    }

    /// The log has a gap, after which versions may come again.
    pub fn reset(&self) {
        self.echoes.lock().clear();
        self.graph.hit_everything();
    }

    /// The log has brought every commit that was made before this instant.
    pub fn reach(&self, as_of: Instant) {
        self.echoes.lock().retain(|_, applied| *applied >= as_of);
        self.patchers().iter().for_each(|patcher| patcher.reach(as_of));
    }

    /// Its share of a followed commit: each store's entries.
    pub fn take(self: &Arc<Self>, commit: Vec<Arc<[Entry]>>) -> impl Delivery + use<> {
        FollowedHits { dependents: Arc::clone(self), commit }
    }

    /// Takes each store's entries that the log has yet to bring. Those of this process have been applied already.
    pub fn drop_ahead(&self, shares: &[Arc<[Entry]>]) {
        let echoes = self.echoes.lock();
        let news = || shares.iter().map(|entries| &**entries).filter(|entries| !is_echo(entries, &echoes));
        self.patch(news(), true);
        self.apply(news());
    }

    /// Takes the entries of each store that one commit changed.
    fn apply<'a>(&self, commit: impl Iterator<Item = &'a [Entry]>) {
        let groupings = self.groupings.read();
        let share = |entries: &'a [Entry]| {
            let table = entries[0].store();
            let hits =
                if self.graph.cares_about(table) { self.hits_of(entries, groupings.get(table)) } else { Vec::new() };
            (Some(table), [hits, vec![Dependency::any_commit()]].concat())
        };
        self.graph.hit_by_tables(&Vec::from_iter(commit.map(share)));
    }

    fn hits_of(&self, entries: &[Entry], groupings: Option<&Vec<Weak<Grouping>>>) -> Vec<Dependency> {
        let (table, (is_reset, changes)) = (entries[0].store(), split_at_reset(entries));
        if is_reset || entries.len() > LARGEST_FOLLOWED_COMMIT {
            return vec![Dependency::reset(table)];
        }
        let mut hits = vec![Dependency::table(table)];
        let sources: Vec<_> = self.sources.read().get(table).into_iter().flatten().filter_map(Weak::upgrade).collect();
        for change in last_of_each_key(changes) {
            hits.extend(sources.iter().filter_map(|source| source.hit_by(change)));
        }
        // Every change counts, since only a key's first tells which rows it left.
        let footprints = Vec::from_iter(groupings.iter().flat_map(|_| entries).map(Entry::footprint));
        for grouping in groupings.into_iter().flatten().filter_map(Weak::upgrade) {
            grouping.add_hits(&footprints, &mut hits);
        }
        hits
    }
}

impl Drop for Interest {
    fn drop(&mut self) {
        self.dependents.open.fetch_sub(1, Ordering::SeqCst);
        let mut functions = self.dependents.functions.lock();
        if let Some(place) = functions.iter().position(|bound| Some(*bound) == self.function) {
            functions.swap_remove(place);
        }
    }
}

/// The versions of each key's last change, and of the changes that have no key.
fn final_versions<'a>(entries: &'a [Entry], changes: Vec<&'a RawDelta>) -> impl Iterator<Item = Version> {
    let keyless = entries.iter().filter(|entry| matches!(entry, Entry::Touch { .. })).map(Entry::version);
    last_of_each_key(changes).into_iter().map(|change| change.version).chain(keyless)
}

fn is_echo(entries: &[Entry], echoes: &HashMap<Version, Instant>) -> bool {
    let (is_reset, changes) = split_at_reset(entries);
    !is_reset && final_versions(entries, changes).all(|version| echoes.contains_key(&version))
}

struct FollowedHits {
    dependents: Arc<Dependents>,
    commit: Vec<Arc<[Entry]>>,
}

impl Delivery for FollowedHits {
    fn apply(&mut self) {
        let shares = || self.commit.iter().map(|entries| &**entries);
        self.dependents.patch(shares(), true);
        // An echo would outdate what was computed after its commit.
        let echoes = self.dependents.echoes.lock();
        self.dependents.apply(shares().filter(|entries| !is_echo(entries, &echoes)));
    }
}

/// What a transaction of this process has changed.
pub(crate) struct OwnChanges {
    dependents: Arc<Dependents>,
    /// If more are opened meanwhile, `entries` may lack what those need.
    opened: u64,
    entries: Vec<Entry>,
}

impl OwnChanges {
    pub fn new(dependents: &Arc<Dependents>) -> Self {
        Self { dependents: Arc::clone(dependents), opened: dependents.opened(), entries: Vec::new() }
    }

    pub fn add(&mut self, entries: impl IntoIterator<Item = Entry>) {
        if self.dependents.is_open() {
            self.entries.extend(entries);
        }
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn roll_back_to(&mut self, count: usize) {
        self.entries.truncate(count);
    }

    /// For a transaction that has committed, or without `is_sure`, may have.
    pub fn take_delivery(&mut self, is_sure: bool) -> impl Delivery + use<> {
        let (dependents, commit) = (Arc::clone(&self.dependents), by_store(std::mem::take(&mut self.entries)));
        let _applying = (!commit.is_empty()).then(|| dependents.applying());
        OwnHits { is_whole: dependents.opened() == self.opened, dependents, commit, is_sure, _applying }
    }
}

struct OwnHits {
    dependents: Arc<Dependents>,
    commit: Vec<Vec<Entry>>,
    is_whole: bool,
    is_sure: bool,
    _applying: Option<Applying>,
}

impl Delivery for OwnHits {
    fn apply(&mut self) {
        if !self.is_whole {
            return self.dependents.graph.hit_everything();
        }
        if self.commit.is_empty() {
            return;
        }
        self.dependents.patch(self.commit.iter().map(|entries| &**entries), false);
        let mut echoes = self.dependents.echoes.lock();
        self.dependents.apply(self.commit.iter().map(|entries| &**entries));
        // A commit of unknown outcome may land later, so its echo counts.
        if self.is_sure {
            let (room, now) = (LARGEST_FOLLOWED_COMMIT.saturating_sub(echoes.len()), Instant::now());
            // Only each key's last write is known to have stayed. SQLite gives an undone one's version to another commit.
            let versions = self.commit.iter().flat_map(|entries| final_versions(entries, split_at_reset(entries).1));
            echoes.extend(versions.take(room).map(|version| (version, now)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Dependencies;

    #[test]
    fn only_a_version_that_was_committed_here_is_an_echo() {
        let entry = |store, version| Entry::key_only(store, "1".into(), "json", Version::new(version));
        let (dependents, mut read) = (Dependents::new(), Dependencies::default());
        let (_open, mut own) = (dependents.add_interest(None), OwnChanges::new(&dependents));
        // The caller's own `ROLLBACK TO` has undone the first two.
        own.add([entry("ours", 1), entry("ours", 2), entry("ours", 1)]);
        own.take_delivery(true).apply();
        ["ours", "theirs"].into_iter().for_each(|table| read.add_table(table));
        let result = dependents.graph.start_notes().register(read, |_| {});
        let outdates = |entry: Entry| {
            dependents.take(vec![Arc::from([entry])]).apply();
            result.is_outdated()
        };
        assert!(!outdates(entry("ours", 1)) && outdates(entry("theirs", 2)));
    }
}
