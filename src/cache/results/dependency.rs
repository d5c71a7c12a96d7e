//! What a result can depend on, and which of those a change hits.

use std::hash::{BuildHasher, Hash};
use std::sync::Arc;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};

use crate::model::RawDelta;
use crate::{Key, Result};

/// A result that reads more keys and groups of one table depends on the whole table instead.
pub(crate) const MOST_PARTS: usize = 10_000;

/// A hash. Two that collide only cost a needless run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Dependency(u64);

impl Dependency {
    fn of(what: impl Hash) -> Self {
        Self(FixedState::default().hash_one(what))
    }

    /// Hit by any change to the table's rows.
    pub fn table(table: &str) -> Self {
        Self::of(("table", table))
    }

    /// Hit by a reset or DDL. Whatever reads any of the table has it.
    pub fn reset(table: &str) -> Self {
        Self::of(("reset", table))
    }

    pub fn key(table: &str, key: &impl Hash) -> Self {
        Self::of(("key", table, key))
    }

    /// Hit by a row that now has this value. One that leaves the group hits its key.
    pub fn group(index: &str, value: &impl Hash) -> Self {
        Self::of(("group", index, value))
    }

    /// Hit by a row whose value for the index is unknown.
    pub fn any_group(index: &str) -> Self {
        Self::of(("any group", index))
    }

    /// Hit by each change to a group that is kept up to date in memory.
    pub fn live_group(id: u64) -> Self {
        Self::of(("live group", id))
    }

    /// Hit by a change to a view or function.
    pub fn catalog() -> Self {
        Self::of("catalog")
    }

    /// For a run that failed, so that what it read is unknown.
    pub fn any_commit() -> Self {
        Self::of("any commit")
    }

    /// Hit by `invalidate`.
    pub fn entry(cache: u64, key: &impl Hash) -> Self {
        Self::of(("entry", cache, key))
    }

    /// Hit by `invalidate_all`.
    pub fn cache(cache: u64) -> Self {
        Self::of(("cache", cache))
    }
}

/// Tells which keys or groups a change hits. That takes the types of a store or an index.
pub(crate) trait HitFinder: Send + Sync {
    fn table(&self) -> &str;

    fn hit_by(&self, change: &RawDelta) -> Option<Dependency>;
}

pub(crate) struct KeyHits<K> {
    table: Arc<str>,
    parse: fn(&str, &str) -> Result<K>,
}

impl<K: Key> KeyHits<K> {
    pub fn of(table: Arc<str>, parse: fn(&str, &str) -> Result<K>) -> Arc<dyn HitFinder> {
        Arc::new(Self { table, parse })
    }
}

impl<K: Key> HitFinder for KeyHits<K> {
    fn table(&self) -> &str {
        &self.table
    }

    // By the typed key, since the database may spell it otherwise than serde does.
    fn hit_by(&self, change: &RawDelta) -> Option<Dependency> {
        let key = (self.parse)(&change.key, &change.codec);
        Some(key.map_or_else(|_| Dependency::reset(&self.table), |key| Dependency::key(&self.table, &key)))
    }
}

/// What one run has read.
#[derive(Default)]
pub(crate) struct Dependencies {
    tables: HashMap<String, OnTable>,
    others: Vec<Dependency>,
    /// A source must outlive the results that need it, even if its store does not.
    pub sources: Vec<Arc<dyn HitFinder>>,
    /// Whatever else must live for its hits to come.
    pub held: Vec<Arc<dyn Send + Sync>>,
}

#[derive(Default)]
struct OnTable {
    is_whole: bool,
    /// The caller has said which groups its SQL reads.
    is_narrowed: bool,
    parts: HashSet<Dependency>,
}

impl Dependencies {
    fn on(&mut self, table: &str) -> &mut OnTable {
        self.tables.entry(table.to_owned()).or_default()
    }

    pub fn add(&mut self, dependency: Dependency) {
        self.others.push(dependency);
    }

    /// Adds keys or groups, which `source` gives for changes.
    pub fn add_parts(&mut self, source: &Arc<dyn HitFinder>, parts: impl IntoIterator<Item = Dependency>) {
        if !self.sources.iter().any(|known| Arc::ptr_eq(known, source)) {
            self.sources.push(Arc::clone(source));
        }
        let on = self.on(source.table());
        if !on.is_whole {
            on.parts.extend(parts.into_iter().take(MOST_PARTS + 1));
        }
        if on.parts.len() > MOST_PARTS {
            (on.is_whole, on.parts) = (true, HashSet::default());
        }
    }

    pub fn narrow(&mut self, table: &str) {
        self.on(table).is_narrowed = true;
    }

    /// Call it once the run is over, since `narrow` may come after the SQL.
    pub fn add_read_by_sql(&mut self, table: &str) {
        let on = self.on(table);
        on.is_whole |= !on.is_narrowed;
    }

    /// Sorted, each once.
    pub fn list(&self) -> Box<[Dependency]> {
        let mut list = self.others.clone();
        for (table, on) in &self.tables {
            list.push(Dependency::reset(table));
            match on.is_whole {
                true => list.push(Dependency::table(table)),
                false => list.extend(&on.parts),
            }
        }
        list.sort_unstable();
        list.dedup();
        list.into()
    }
}
