//! What a result can depend on, and which of those a change hits.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use foldhash::quality::FixedState;
use foldhash::{HashMap, HashSet};

use super::columns::{ColumnSet, WHOLE_ROW};
use super::{Explanation, Scope, Shape, TableDependency};
use crate::model::{RawDelta, Tag};
use crate::{Error, Key, Result};

/// A result that reads more keys and groups of one table depends on the whole table instead.
pub(crate) const MOST_PARTS: usize = 10_000;

/// What a result depends on, or a commit hits. The two meet if they have one hash, and a column in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Dependency {
    /// Two that collide only cost a needless run.
    pub(super) hash: u64,
    /// One word of a `ColumnSet`.
    pub(super) columns: u64,
}

impl Dependency {
    fn of(what: impl Hash) -> Self {
        Self { hash: FixedState::default().hash_one(what), columns: WHOLE_ROW }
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

    /// These columns of a grouping's rows that have these tags. A wide table takes one for each word of columns.
    pub(super) fn rows(
        grouping: u64,
        tags: impl Iterator<Item = Tag>,
        columns: &ColumnSet,
    ) -> impl Iterator<Item = Self> {
        let mut hasher = FixedState::with_seed(grouping).build_hasher();
        hasher.write_u64(grouping);
        tags.for_each(|tag| hasher.write_i64(tag));
        let hash = hasher.finish();
        columns.words().map(move |(number, columns)| Self { hash: hash.wrapping_add(number as u64), columns })
    }

    /// Hit once these views and functions have changed.
    pub fn definitions(definitions: &impl Hash) -> Self {
        Self::of(("definitions", definitions))
    }

    /// Hit when the table's trigger is made for other columns. Plans have it, and results need not.
    pub fn generation(table: &str) -> Self {
        Self::of(("generation", table))
    }

    /// For a run whose reads are unknown, as those of one that failed are.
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

    /// The columns that it goes by, if those are not the key.
    fn columns(&self) -> &[String] {
        &[]
    }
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
    notes: Vec<String>,
    pub(super) held: Held,
}

/// What finds a result's hits. It must outlive the result, even if the store or the plan that it came from does not.
#[derive(Default)]
pub(super) struct Held {
    sources: Vec<Arc<dyn HitFinder>>,
    pub shapes: Vec<Arc<Shape>>,
    others: Vec<Arc<dyn Send + Sync>>,
}

#[derive(Default)]
struct OnTable {
    is_whole: bool,
    parts: HashSet<Dependency>,
}

impl OnTable {
    fn add(&mut self, parts: impl IntoIterator<Item = Dependency>) {
        if !self.is_whole {
            self.parts.extend(parts.into_iter().take(MOST_PARTS + 1));
        }
        if self.parts.len() > MOST_PARTS {
            (self.is_whole, self.parts) = (true, HashSet::default());
        }
    }
}

fn hold<T: ?Sized>(held: &mut Vec<Arc<T>>, one: &Arc<T>) {
    if !held.iter().any(|known| Arc::ptr_eq(known, one)) {
        held.push(Arc::clone(one));
    }
}

impl Dependencies {
    fn on(&mut self, table: &str) -> &mut OnTable {
        self.tables.entry(table.to_owned()).or_default()
    }

    pub fn add(&mut self, dependency: Dependency) {
        self.others.push(dependency);
    }

    /// Keeps something for as long as the result.
    pub fn keep(&mut self, what: Arc<dyn Send + Sync>) {
        hold(&mut self.held.others, &what);
    }

    /// Adds to its explanation.
    pub fn note(&mut self, note: &str) {
        if !self.notes.iter().any(|known| known == note) {
            self.notes.push(note.to_owned());
        }
    }

    /// Adds keys or groups, which `source` gives for changes.
    pub fn add_parts(&mut self, source: &Arc<dyn HitFinder>, parts: impl IntoIterator<Item = Dependency>) {
        hold(&mut self.held.sources, source);
        self.on(source.table()).add(parts);
    }

    /// Adds the rows that have one of these tags in each bound column.
    pub fn add_rows(&mut self, shape: &Arc<Shape>, sets: &[&[Tag]]) {
        hold(&mut self.held.shapes, shape);
        let rows = (0..sets.iter().map(|set| set.len()).product()).flat_map(|mut number: usize| {
            shape.rows(sets.iter().map(move |set| {
                let place = number % set.len();
                number /= set.len();
                set[place]
            }))
        });
        self.on(&shape.outline.table).add(rows.chain(shape.rows(std::iter::empty())));
    }

    /// Any change to the table outdates the result.
    pub fn add_table(&mut self, table: &str) {
        self.on(table).is_whole = true;
    }

    /// About how many it has.
    pub fn count(&self) -> usize {
        self.others.len() + self.tables.values().map(|on| on.parts.len() + 1).sum::<usize>()
    }

    /// Takes why the result is not cached, if it is not.
    pub fn explain(&self, unfollowed: Option<&Error>) -> Explanation {
        let mut tables = Vec::from_iter(self.tables.iter().map(|(table, on)| self.explain_table(table, on)));
        tables.sort_by(|a, b| a.table.cmp(&b.table));
        let reason = unfollowed.map(Error::to_string);
        Explanation { cached: reason.is_none(), reason, tables, notes: self.notes.clone() }
    }

    fn explain_table(&self, table: &str, on: &OnTable) -> TableDependency {
        let outlines = || self.held.shapes.iter().map(|shape| &shape.outline).filter(|outline| outline.table == table);
        let sources = Vec::from_iter(self.held.sources.iter().filter(|source| source.table() == table));
        let mut by = BTreeSet::from_iter(outlines().flat_map(|it| &it.bound).map(|(name, _)| name.clone()));
        by.extend(sources.iter().flat_map(|source| source.columns()).cloned());
        by.extend(sources.iter().any(|source| source.columns().is_empty()).then(|| "its key".to_owned()));
        let mentioned = || outlines().flat_map(|outline| &outline.mentioned);
        let reads_any = on.is_whole || !sources.is_empty() || mentioned().any(|(_, place)| place.is_none());
        let columns = (!reads_any).then(|| mentioned().map(|(name, _)| name.clone()).collect());
        let is_whole = on.is_whole || outlines().any(|outline| outline.bound.is_empty());
        let (scope, by) = if is_whole { (Scope::Table, BTreeSet::new()) } else { (Scope::Rows, by) };
        TableDependency { table: table.to_owned(), scope, by, columns }
    }

    /// Sorted, with each hash once.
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
        list.dedup_by(|later, kept| {
            let is_same = later.hash == kept.hash;
            kept.columns |= if is_same { later.columns } else { 0 };
            is_same
        });
        list.into()
    }
}
