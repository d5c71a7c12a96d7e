//! The model's watches and views, each polled one item at a time.

use std::collections::{BTreeMap, HashMap};

use flowstore::{FlowStore, Result, Version, Versioned, ViewEvent};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};

use super::KEYS;
use super::oracle::{NO_VERSION, Oracle};
use crate::streams::Mirror;

fn try_next<T>(stream: &mut BoxStream<'static, Result<T>>) -> Option<T> {
    Some(tokio::task::unconstrained(stream.next()).now_or_never()?.expect("the stream ended").unwrap())
}

pub struct Watch {
    store: usize,
    key: u32,
    items: BoxStream<'static, Result<Option<Versioned<i64>>>>,
    floor: Version,
    latest: Option<Option<i64>>,
}

impl Watch {
    pub fn new(stores: &[FlowStore<u32, i64>], store: usize, key: u32, oracle: &Oracle) -> Self {
        Self { store, key, items: stores[store].watch(&key).boxed(), floor: oracle.floor(store, key), latest: None }
    }

    /// Whether there was an item.
    pub fn poll(&mut self, oracle: &mut Oracle) -> bool {
        let Some(entry) = try_next(&mut self.items) else { return false };
        oracle.check(self.store, self.key, self.floor, entry.as_ref());
        // The next item comes from a read that has yet to begin.
        self.floor = oracle.floor(self.store, self.key);
        self.latest = Some(entry.map(|entry| **entry.value()));
        true
    }

    pub fn assert_caught_up(&self, oracle: &Oracle) {
        let Self { store, key, latest, .. } = *self;
        assert_eq!(latest, Some(oracle.truth(key)), "G5: a watch of key {key} in store {store} stayed stale");
    }
}

fn matches(value: i64) -> bool {
    value % 3 != 0
}

fn matching(oracle: &Oracle) -> BTreeMap<u32, i64> {
    (0..KEYS).filter_map(|key| Some((key, oracle.truth(key).filter(|value| matches(*value))?))).collect()
}

pub struct View {
    store: usize,
    events: BoxStream<'static, Result<ViewEvent<u32, i64>>>,
    mirror: Mirror<u32, i64>,
    /// What the view has shown of each key since its last reset.
    shown: HashMap<u32, Version>,
}

impl View {
    pub fn new(stores: &[FlowStore<u32, i64>], store: usize) -> Self {
        let events = stores[store].view(|_, value| matches(*value)).boxed();
        Self { store, events, mirror: Mirror::new(), shown: HashMap::new() }
    }

    /// Whether there was an event.
    pub fn poll(&mut self, oracle: &mut Oracle) -> bool {
        let Some(event) = try_next(&mut self.events) else { return false };
        match &event {
            ViewEvent::Reset => self.shown.clear(),
            ViewEvent::Delta(delta) => {
                let (key, version) = (*delta.key(), delta.version());
                let before = self.shown.insert(key, version).unwrap_or(NO_VERSION);
                assert!(version > before, "G4: a view of store {} gave {delta:?} after {before}", self.store);
                if let Some(value) = delta.value() {
                    assert!(matches(**value), "{delta:?} does not belong in the view");
                    oracle.check(self.store, key, before, Some(&Versioned::new(**value, version)));
                }
            }
            _ => {}
        }
        self.mirror.apply(event);
        true
    }

    pub fn is_caught_up(&self, oracle: &Oracle) -> bool {
        self.mirror.ready && self.mirror.entries == matching(oracle)
    }

    pub fn assert_caught_up(&self, oracle: &Oracle) {
        let Mirror { ready, entries, .. } = &self.mirror;
        assert_eq!((*ready, entries), (true, &matching(oracle)), "G5: a view of store {} stayed stale", self.store);
    }
}
