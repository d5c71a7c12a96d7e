//! What committed, and what a store may therefore show.

use std::collections::HashMap;

use flowstore::{Version, Versioned};

use crate::rig::Delta;

pub const NO_VERSION: Version = Version::new(0);

#[derive(Default)]
pub struct Oracle {
    /// Every committed change of each key.
    pub history: HashMap<u32, Vec<Delta>>,
    /// The newest version that each store has returned or announced for each key.
    floors: HashMap<(usize, u32), Version>,
}

impl Oracle {
    pub fn floor(&self, store: usize, key: u32) -> Version {
        self.floors.get(&(store, key)).copied().unwrap_or(NO_VERSION)
    }

    pub fn raise(&mut self, store: usize, key: u32, version: Version) {
        self.floors.insert((store, key), version.max(self.floor(store, key)));
    }

    pub fn truth(&self, key: u32) -> Option<i64> {
        self.history.get(&key)?.last()?.value().map(|value| **value)
    }

    /// Checks a store's answer, and gives the oldest version that it can stand for.
    pub fn check(&mut self, store: usize, key: u32, floor: Version, answer: Option<&Versioned<i64>>) -> Version {
        let history = self.history.get(&key).map_or(&[][..], Vec::as_slice);
        let version = match answer {
            Some(entry) => {
                let committed = history
                    .iter()
                    .any(|delta| (delta.version(), delta.value()) == (entry.version(), Some(entry.value())));
                assert!(committed, "G1: {entry:?} was never committed");
                assert!(entry.version() >= floor, "G3, G4: store {store} gave key {key} as {entry:?} after {floor}");
                entry.version()
            }
            None if floor == NO_VERSION => floor,
            None => history
                .iter()
                .find(|delta| delta.version() >= floor && delta.value().is_none())
                .unwrap_or_else(|| panic!("G4: store {store} lost key {key}"))
                .version(),
        };
        self.raise(store, key, version);
        version
    }
}
