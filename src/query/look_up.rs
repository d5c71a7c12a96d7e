//! Reads an index's groups, and tells what they depend on.
//!
//! A group that `live.rs` keeps up to date depends on that alone. Any other depends on its value and on the keys of its
//! rows: a row that joins it hits the value, and one that changes or leaves hits its key. Where SQL takes other spellings
//! for the value too, a row that joins may name any of them, so the group depends on the whole table.

use std::sync::Arc;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::Group;
use super::groups::{Groups, ValueReader};
use super::live::{Held, LiveGroups};
use crate::cache::{CacheSettings, Compute, Dependencies, Dependency, HitFinder, Progress, Ran, Results, Turn};
use crate::engine::Statements;
use crate::hub::{Dependents, Hub};
use crate::model::{Kind, RawDelta, RawValue};
use crate::{Error, Health, Key, Result, task};

/// Values that one statement looks up.
pub(super) const VALUES_AT_ONCE: usize = 1000;

/// A result that reads a larger group depends on that group's lease, and not on each of its keys.
const MOST_KEYS: usize = 100;

pub(crate) struct LookUp<I, K, V> {
    pub name: Arc<str>,
    /// Those of its database.
    pub dependents: Arc<Dependents>,
    progress: Arc<Progress>,
    rows: Arc<dyn Groups<I, K, V>>,
    live: Arc<LiveGroups<I, K, V>>,
    keys: Arc<dyn HitFinder>,
    values: Arc<dyn HitFinder>,
    /// When its last load ended. Until the log has passed that, a cached group may be ahead of other caches.
    loaded_at: Mutex<Option<Instant>>,
}

impl<I: Key, K: Key, V: Send + Sync + 'static> LookUp<I, K, V> {
    /// `keys` finds the hits on the keys of the table that `rows` reads.
    pub fn new(
        hub: &Hub,
        settings: &CacheSettings,
        rows: Arc<dyn Groups<I, K, V>>,
        keys: Arc<dyn HitFinder>,
    ) -> Arc<Self> {
        let (name, dependents) = (Arc::clone(&settings.name), Arc::clone(&hub.dependents));
        let values: Arc<dyn HitFinder> = Arc::new(GroupHits {
            table: keys.table().into(),
            index: Arc::clone(&name),
            columns: rows.columns().to_vec(),
            read: rows.value_reader(),
        });
        let max_age = settings.max_age.exact().or(settings.max_age.backstop());
        let live = Arc::new(LiveGroups::new(keys.table(), &name, Arc::clone(&rows), &dependents.graph, max_age));
        dependents.add_source(&values);
        dependents.add_patcher(Arc::downgrade(&live) as _);
        let progress = Arc::clone(&hub.progress);
        Arc::new(Self { name, dependents, progress, rows, live, keys, values, loaded_at: Mutex::default() })
    }

    pub fn attach(&self, results: &Arc<Results<I, Group<K, V>>>) {
        let _ = self.live.results.set(Arc::downgrade(results));
    }

    pub fn table(&self) -> &str {
        self.keys.table()
    }

    pub fn loaded_at(&self) -> Option<Instant> {
        *self.loaded_at.lock()
    }

    /// `group` is `None` if it could not be read.
    pub fn depend_on(&self, read: &mut Dependencies, value: &I, group: Option<&Group<K, V>>) {
        read.add_parts(&self.values, [Dependency::group(&self.name, value), Dependency::any_group(&self.name)]);
        if let Some(lease) = group.filter(|group| group.len() > MOST_KEYS).and_then(|group| group.lease.as_ref()) {
            read.add(lease.dependency());
            return read.keep(Arc::clone(lease) as _);
        }
        let keys = group.into_iter().flat_map(Group::iter).map(|(key, _)| Dependency::key(self.table(), key));
        read.add_parts(&self.keys, keys);
        if group.is_none_or(|group| !group.is_exact) {
            read.add(Dependency::table(self.table()));
        }
    }

    /// Each value's group in a snapshot, in order.
    pub async fn find_in(&self, snapshot: &dyn Statements, values: &[I]) -> Result<Vec<Arc<Group<K, V>>>> {
        let (mut exact, mut groups) = (foldhash::HashMap::default(), Vec::new());
        for values in values.chunks(VALUES_AT_ONCE).filter(|values| values.len() > 1) {
            // One bad value or row fails them all. Alone, it gives its own error, or none.
            let found = self.rows.load_many(Some(snapshot), values).await.unwrap_or_default();
            exact.extend(found.into_iter().map(|(value, group)| (value, Arc::new(group))));
        }
        for value in values {
            groups.push(match exact.get(value) {
                Some(group) => Arc::clone(group),
                None => Arc::new(self.rows.load_in(snapshot, value).await.map_err(|error| error.in_store(&self.name))?),
            });
        }
        Ok(groups)
    }

    /// Loads the groups that are not in memory, by one statement. They stay there for as long as the answer is held.
    pub async fn load_missing(&self, results: &Results<I, Group<K, V>>, values: &[I]) -> Vec<Group<K, V>> {
        let is_missing = |value: &&I| !results.has(value) && self.live.find(value).is_none();
        let missing: Vec<I> = values.iter().filter(is_missing).cloned().collect();
        if missing.len() < 2 || !results.cache.is_trusted() || self.rows.bypass().is_some() {
            return Vec::new();
        }
        let (loading, began) = (self.live.start_load(), Instant::now());
        let found = task::timeout(results.cache.settings.load_timeout, self.rows.load_many(None, &missing)).await;
        results.cache.telemetry.loaded_in(began.elapsed());
        *self.loaded_at.lock() = Some(Instant::now());
        // After a failure, each value is loaded alone, and gives its own error.
        let found = found.ok().and_then(Result::ok).unwrap_or_default();
        found.iter().filter_map(|(value, group)| Some(self.live.admit(&loading, value, group)?.0)).collect()
    }

    /// Takes a live group, with no load.
    async fn read_live(&self, value: &I, turn: &mut Turn<'_>) -> Option<(Group<K, V>, bool)> {
        let Held { lease, awaits } = self.live.find(value).filter(|_| turn.may_use_memory)?;
        if let Some(instant) = awaits {
            self.progress.has_passed_soon(instant).await.then_some(())?;
        }
        turn.notes.restart();
        // If it has changed only just now, nothing was waited for.
        self.live
            .read(&lease)
            .filter(|(_, is_changed)| awaits.is_some() || !is_changed)
            .inspect(|_| turn.is_load = false)
    }

    fn ran_live(&self, (group, is_changed): (Group<K, V>, bool)) -> Ran<Group<K, V>> {
        let lease = group.lease.as_deref();
        // Its reader may have it, but no later one.
        lease.filter(|_| is_changed).iter().for_each(|lease| self.dependents.graph.note(lease.dependency()));
        Ran { read: self.live.dependencies(lease), value: Ok(group), may_be_cached: true, unfollowed: None }
    }
}

impl<I: Key, K: Key, V: Send + Sync + 'static> Compute<I, Group<K, V>> for LookUp<I, K, V> {
    // One statement is one snapshot.
    fn run<'a>(&'a self, value: &'a I, turn: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<Group<K, V>>>>> {
        Box::pin(async move {
            // Asked first. If capture breaks after this, the run hears of that as a reset.
            let unfollowed = self.rows.bypass().map(|(_, cause)| cause);
            if unfollowed.is_none()
                && let Some(live) = self.read_live(value, turn).await
            {
                return Ok(Some(self.ran_live(live)));
            }
            let loading = self.live.start_load();
            let group = match self.rows.load(value).await {
                // These are about this value, or one of its rows.
                Err(error) if !matches!(error.kind(), Kind::Invalid | Kind::Undecodable) => return Err(error),
                group => group,
            };
            *self.loaded_at.lock() = Some(Instant::now());
            let may_live = |group: &&Group<K, V>| group.is_exact && unfollowed.is_none() && !turn.is_verification;
            if let Some(live) =
                group.as_ref().ok().filter(may_live).and_then(|group| self.live.admit(&loading, value, group))
            {
                return Ok(Some(self.ran_live(live)));
            }
            let mut read = Dependencies::default();
            self.depend_on(&mut read, value, group.as_ref().ok());
            Ok(Some(Ran { may_be_cached: group.is_ok(), value: group, read, unfollowed }))
        })
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        self.rows.bypass()
    }
}

/// It holds no store, since results hold it.
struct GroupHits<I> {
    table: Box<str>,
    index: Arc<str>,
    columns: Vec<String>,
    read: ValueReader<I>,
}

impl<I: Key> HitFinder for GroupHits<I> {
    fn table(&self) -> &str {
        &self.table
    }

    fn columns(&self) -> &[String] {
        &self.columns
    }

    fn hit_by(&self, change: &RawDelta) -> Option<Dependency> {
        let value = match &change.value {
            RawValue::Removed => return None,
            RawValue::Withheld => None,
            RawValue::Bytes(row) => (self.read)(row).ok(),
        };
        match value {
            Some(value) => value.map(|value| Dependency::group(&self.index, &value)),
            None => Some(Dependency::any_group(&self.index)),
        }
    }
}
