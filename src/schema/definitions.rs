//! Notices when a view or a function that a query was planned by has changed.
//!
//! Each plan records what its names meant when it read them, and each look for DDL compares those that are still in use.
//! So DDL on anything else drops nothing, and a change is found even if it was undone between two looks.

use std::collections::BTreeSet;
use std::sync::{Arc, Weak};

use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;

use crate::Result;
use crate::cache::{Dependencies, Dependency, Graph};
use crate::engine::Dialect;

/// Some names, each with a text that changes with its meaning.
#[derive(Default, PartialEq, Eq, Hash)]
pub(crate) struct Definitions(Vec<(String, String)>);

impl Definitions {
    /// Read them before whatever else is taken from the catalog by those names.
    pub async fn add<DB: Dialect>(&mut self, connection: &mut DB::Connection, names: BTreeSet<String>) -> Result<()> {
        let rows = DB::definitions(Vec::from_iter(names)).all::<DB>(connection).await?;
        for mut row in rows {
            self.0.push((row.text()?, row.text()?));
        }
        Ok(())
    }

    /// They are watched for as long as the result is kept.
    pub fn depend_on(self: &Arc<Self>, read: &mut Dependencies) {
        read.add(Dependency::definitions(self));
        read.keep(Arc::clone(self) as _);
    }
}

/// Those that plans or results still hold.
#[derive(Default)]
pub(crate) struct WatchedDefinitions(Mutex<HashMap<Dependency, Weak<Definitions>>>);

impl WatchedDefinitions {
    pub fn watch(&self, definitions: Definitions) -> Arc<Definitions> {
        let mut watched = self.0.lock();
        if watched.len() == watched.capacity() {
            watched.retain(|_, definitions| definitions.strong_count() > 0);
        }
        let known = watched.entry(Dependency::definitions(&definitions)).or_default();
        known.upgrade().unwrap_or_else(|| {
            let definitions = Arc::new(definitions);
            *known = Arc::downgrade(&definitions);
            definitions
        })
    }

    /// Outdates the plans and results whose names have changed.
    pub async fn check<DB: Dialect>(&self, connection: &mut DB::Connection, graph: &Graph) -> Result<()> {
        let watched: Vec<Arc<Definitions>> = self.0.lock().values().filter_map(Weak::upgrade).collect();
        if watched.is_empty() {
            return Ok(());
        }
        let mut now = Definitions::default();
        now.add::<DB>(connection, watched.iter().flat_map(|it| &it.0).map(|(name, _)| name.clone()).collect()).await?;
        let now: HashSet<&(String, String)> = now.0.iter().collect();
        let changed = watched.iter().filter(|then| !then.0.iter().all(|name| now.contains(name)));
        let hits: Vec<Dependency> = changed.map(Dependency::definitions).collect();
        if !hits.is_empty() {
            self.0.lock().retain(|dependency, _| !hits.contains(dependency));
            graph.hit(&[&hits[..], &[Dependency::any_commit()]].concat());
        }
        Ok(())
    }
}
