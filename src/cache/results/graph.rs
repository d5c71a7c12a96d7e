//! Matches what commits hit with what results depend on.
//!
//! The invariant: a result that is not marked outdated has missed no commit that was applied here.
//!
//! A commit that is applied after a result was registered finds it by its dependencies. One that
//! is applied before the run began is in the run's snapshot. That leaves those applied during the
//! run, when its dependencies are not known yet. So while any run is going, hits are *noted*, and
//! `register` checks the notes under the lock that hits take. A run with no noted hit is *clean*.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use foldhash::HashMap;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::dependency::Held;
use super::{Dependencies, Dependency};
use crate::sync::Mutex;

/// A run during which more was hit is not clean.
const MOST_NOTES: usize = 100_000;

pub(crate) struct Graph(Mutex<Links>);

impl Default for Graph {
    fn default() -> Self {
        Self(Mutex::new(Links::default()))
    }
}

#[derive(Default)]
struct Links {
    /// Each dependency of each result that is not outdated, by its hash. So a commit's cost does not grow with them.
    dependents: HashMap<u64, Readers>,
    results: HashMap<ResultId, Registered>,
    last_id: ResultId,
    notes: VecDeque<Dependency>,
    /// How many notes have been dropped. A note's number is this plus its place.
    first_note: u64,
    /// How many runs began at each note's number.
    runs: BTreeMap<u64, usize>,
}

type ResultId = u64;

/// The columns that a result reads, and the result.
type Reader = (u64, ResultId);

/// Most dependencies have one, which takes no allocation.
enum Readers {
    One(Reader),
    Many(BTreeSet<Reader>),
}

impl Readers {
    /// Those that read one of these columns. The others are passed over together, however many read the same ones.
    fn of(&self, changed: u64) -> Vec<ResultId> {
        let readers = match self {
            Self::One((columns, id)) => return Vec::from_iter((columns & changed != 0).then_some(*id)),
            Self::Many(readers) => readers,
        };
        let next_unlike = |(columns, _): &&Reader| readers.range((*columns, ResultId::MAX)..).next();
        let firsts = std::iter::successors(readers.first(), next_unlike).filter(|(columns, _)| columns & changed != 0);
        firsts.flat_map(|first| readers.range(*first..(first.0, ResultId::MAX))).map(|(_, id)| *id).collect()
    }
}

struct Registered {
    dependencies: Box<[Dependency]>,
    outdated: Arc<Outdated>,
    evict: Evict,
}

/// Takes the table whose change outdated the result, if one's did.
type Evict = Box<dyn FnOnce(Option<&str>) + Send>;

#[derive(Default)]
struct Outdated {
    is_set: AtomicBool,
    wakes: Notify,
}

/// Has hits noted for as long as it lives. Take it before the run's snapshot.
pub(crate) struct Notes {
    graph: Arc<Graph>,
    since: u64,
    began: Instant,
}

/// A result's place in the graph. Dropping it leaves no dependency behind.
pub(crate) struct Registration {
    graph: Arc<Graph>,
    id: ResultId,
    outdated: Arc<Outdated>,
    _held: Held,
}

impl Links {
    fn next_note(&self) -> u64 {
        self.first_note + self.notes.len() as u64
    }

    fn drop_notes_before(&mut self, number: u64) {
        let count = number.saturating_sub(self.first_note).min(self.notes.len() as u64);
        self.notes.drain(..count as usize);
        self.first_note += count;
    }

    fn note(&mut self, hits: &[Dependency]) {
        if !self.runs.is_empty() {
            self.notes.extend(hits);
            self.drop_notes_before(self.next_note().saturating_sub(MOST_NOTES as u64));
        }
    }

    /// Takes sorted dependencies, with each hash once.
    fn is_clean(&self, since: u64, dependencies: &[Dependency]) -> bool {
        let is_read = |hit: &Dependency| {
            let found = dependencies.binary_search_by_key(&hit.hash, |dependency| dependency.hash);
            found.is_ok_and(|place| dependencies[place].columns & hit.columns != 0)
        };
        since.checked_sub(self.first_note).is_some_and(|place| !self.notes.range(place as usize..).any(is_read))
    }

    fn dependents(&self, hit: Dependency) -> Vec<ResultId> {
        self.dependents.get(&hit.hash).map_or_else(Vec::new, |readers| readers.of(hit.columns))
    }

    fn link(&mut self, dependency: Dependency, id: ResultId) {
        let reader = (dependency.columns, id);
        let add = |known: &mut Readers| match known {
            Readers::One(other) => *known = Readers::Many([*other, reader].into()),
            Readers::Many(readers) => _ = readers.insert(reader),
        };
        self.dependents.entry(dependency.hash).and_modify(add).or_insert(Readers::One(reader));
    }

    fn unlink(&mut self, dependency: Dependency, id: ResultId) {
        match self.dependents.get_mut(&dependency.hash) {
            Some(Readers::Many(readers)) if readers.len() > 1 => _ = readers.remove(&(dependency.columns, id)),
            _ => _ = self.dependents.remove(&dependency.hash),
        }
    }

    fn remove(&mut self, id: ResultId) -> Option<Registered> {
        let result = self.results.remove(&id)?;
        result.dependencies.iter().for_each(|dependency| self.unlink(*dependency, id));
        Some(result)
    }
}

impl Graph {
    pub fn start_notes(self: &Arc<Self>) -> Notes {
        let mut state = self.0.lock();
        let since = state.next_note();
        *state.runs.entry(since).or_default() += 1;
        Notes { graph: Arc::clone(self), since, began: Instant::now() }
    }

    /// False if a change to the table can hit nothing. A run that begins later has it in its snapshot.
    pub fn cares_about(&self, table: &str) -> bool {
        let state = self.0.lock();
        !state.runs.is_empty() || state.dependents.contains_key(&Dependency::reset(table).hash)
    }

    /// Keeps the runs that are going from being clean if they depend on this, and outdates nothing.
    pub fn note(&self, hit: Dependency) {
        self.0.lock().note(&[hit]);
    }

    pub fn hit(&self, hits: &[Dependency]) {
        self.hit_by_tables(&[(None, hits)]);
    }

    /// Takes each table's share of one commit.
    pub fn hit_by_tables(&self, shares: &[(Option<&str>, impl AsRef<[Dependency]>)]) {
        self.outdate(|state| {
            let mut results = Vec::new();
            for (table, hits) in shares {
                state.note(hits.as_ref());
                for hit in hits.as_ref() {
                    let ids = state.dependents(*hit);
                    results.extend(ids.into_iter().filter_map(|id| Some((state.remove(id)?, *table))));
                }
            }
            results
        });
    }

    pub fn hit_everything(&self) {
        self.outdate(|state| {
            // To every run that is going, this looks like a note that was dropped.
            (state.first_note, state.notes, state.dependents) =
                (state.next_note() + 1, VecDeque::new(), HashMap::default());
            state.results.drain().map(|(_, result)| (result, None)).collect()
        });
    }

    fn outdate<'a>(&self, take: impl FnOnce(&mut Links) -> Vec<(Registered, Option<&'a str>)>) {
        let mut state = self.0.lock();
        let results = take(&mut state);
        // Under the lock: another thread that applies the same commit finds them gone, and announces it at once.
        results.iter().for_each(|(result, _)| result.outdated.is_set.store(true, Ordering::Release));
        drop(state);
        // Outside it, since an evicted result drops its registration.
        for (result, table) in results {
            (result.evict)(table);
            result.outdated.wakes.notify_waiters();
        }
    }

    #[cfg(test)]
    pub fn size(&self) -> (usize, usize) {
        let state = self.0.lock();
        (state.dependents.values().flat_map(|readers| readers.of(u64::MAX)).count(), state.notes.len())
    }
}

impl Notes {
    /// Forgets what was noted so far. Call it just before a snapshot is taken.
    pub fn restart(&mut self) {
        *self = self.graph.start_notes();
    }

    /// Whether none of this was hit so far.
    pub fn is_clean(&self, read: &Dependencies) -> bool {
        let dependencies = read.list();
        self.graph.0.lock().is_clean(self.since, &dependencies)
    }

    /// Ends the run. Unless it was clean, its result is outdated from the start.
    pub fn register(self, read: Dependencies, evict: impl FnOnce(Option<&str>) + Send + 'static) -> Registration {
        let (dependencies, outdated) = (read.list(), Arc::<Outdated>::default());
        // A grouping that is newer than the run has missed some of its commits, so any to that table counts.
        let late = read.held.shapes.iter().filter(|shape| shape.grouping.since >= self.began);
        let mut late: Vec<Dependency> = late.map(|shape| Dependency::table(&shape.outline.table)).collect();
        late.sort_unstable();
        late.dedup();
        let mut state = self.graph.0.lock();
        state.last_id += 1;
        let id = state.last_id;
        if state.is_clean(self.since, &dependencies) && (late.is_empty() || state.is_clean(self.since, &late)) {
            dependencies.iter().for_each(|dependency| state.link(*dependency, id));
            state
                .results
                .insert(id, Registered { dependencies, outdated: Arc::clone(&outdated), evict: Box::new(evict) });
        } else {
            outdated.is_set.store(true, Ordering::Release);
        }
        drop(state);
        Registration { graph: Arc::clone(&self.graph), id, outdated, _held: read.held }
    }
}

impl Clone for Notes {
    fn clone(&self) -> Self {
        *self.graph.0.lock().runs.entry(self.since).or_default() += 1;
        Self { graph: Arc::clone(&self.graph), since: self.since, began: self.began }
    }
}

impl Drop for Notes {
    fn drop(&mut self) {
        let mut state = self.graph.0.lock();
        if let Some(count) = state.runs.remove(&self.since).filter(|count| *count > 1) {
            state.runs.insert(self.since, count - 1);
        }
        let oldest_needed = state.runs.keys().next().copied().unwrap_or(u64::MAX);
        state.drop_notes_before(oldest_needed);
    }
}

impl Registration {
    #[inline]
    pub fn is_outdated(&self) -> bool {
        self.outdated.is_set.load(Ordering::Acquire)
    }

    pub async fn until_outdated(&self) {
        let woken = self.outdated.wakes.notified();
        if !self.is_outdated() {
            woken.await;
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.is_outdated() {
            let removed = self.graph.0.lock().remove(self.id);
            drop(removed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{Grouping, Outline, Shape};

    fn reading(table: &str) -> Dependencies {
        let mut read = Dependencies::default();
        read.add_table(table);
        read
    }

    #[test]
    fn only_a_hit_during_the_run_makes_it_unclean() {
        let graph = Arc::<Graph>::default();
        let early = graph.start_notes();
        graph.hit(&[Dependency::table("a")]);
        let (late, other) = (graph.start_notes(), graph.start_notes());
        graph.hit(&[Dependency::table("b")]);
        let results = [early, late].map(|notes| notes.register(reading("a"), |_| {}));
        assert_eq!(results.each_ref().map(Registration::is_outdated), [true, false]);
        graph.hit_everything();
        assert!(results[1].is_outdated() && other.register(reading("c"), |_| {}).is_outdated());
    }

    #[test]
    fn a_grouping_that_is_newer_than_its_run_takes_any_commit_to_its_table_for_a_hit() {
        let graph = Arc::<Graph>::default();
        let (notes, outline) = (
            graph.start_notes(),
            Outline { table: "a".into(), generation: 0, width: 0, bound: vec![], mentioned: vec![] },
        );
        graph.hit(&[Dependency::table("a")]);
        let mut read = Dependencies::default();
        let grouping = Arc::new(Grouping::of(&outline));
        read.add_rows(&Arc::new(Shape::new(outline, grouping)), &[]);
        assert!(notes.register(read, |_| {}).is_outdated());
    }

    #[test]
    fn notes_are_bounded_and_nothing_is_left_behind() {
        let graph = Arc::<Graph>::default();
        let slow = graph.start_notes();
        graph.hit(&vec![Dependency::table("b"); MOST_NOTES + 1]);
        assert_eq!(graph.size(), (0, MOST_NOTES));
        assert!(slow.register(reading("a"), |_| {}).is_outdated());

        let kept = graph.start_notes().register(reading("a"), |_| {});
        assert_eq!(graph.size(), (2, 0));
        drop(kept);
        assert_eq!(graph.size(), (0, 0));
    }
}
