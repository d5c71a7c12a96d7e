//! What one process has seen of one store, through its reads, its subscriber and its view.

use std::collections::HashMap;

use flowstore::{StoreEvent, Version, ViewEvent};

use crate::KEYS;
use crate::heard::Heard;
use crate::oracle::{Contents, Count, Truth};
use crate::orders::report;

pub fn in_view(n: i64) -> bool {
    n % 3 != 0
}

#[derive(Default)]
pub struct Observed {
    pub heard: Heard,
    view: Contents,
    /// The newest version that a read, a delta or a commit has shown.
    newest: HashMap<i64, Version>,
    /// Reads that went back in a round with a restore. A load can find the restored rows before the feed has
    /// noticed, so they count only if no reset follows.
    went_back: u64,
}

/// The oldest version that a read may give, taken before the read begins.
pub struct Floor {
    version: Option<Version>,
    epoch: u64,
}

impl Observed {
    pub fn raise(&mut self, key: i64, version: Version) {
        self.newest.entry(key).and_modify(|newest| *newest = version.max(*newest)).or_insert(version);
    }

    pub fn hear(&mut self, event: &StoreEvent<i64, Count>) {
        match event {
            StoreEvent::Commit(commit) => {
                self.heard.commit(commit);
                commit.deltas().iter().for_each(|delta| self.raise(*delta.key(), delta.version()));
            }
            StoreEvent::Lagged => self.heard.gap(),
            StoreEvent::Reset => {
                self.heard.reset();
                if self.heard.restoring {
                    self.newest.clear();
                    self.went_back = 0;
                }
            }
            _ => {}
        }
    }

    pub fn mirror(&mut self, event: ViewEvent<i64, Count>) {
        match event {
            ViewEvent::Reset => self.view.clear(),
            ViewEvent::Delta(delta) => drop(match delta.value() {
                Some(count) => self.view.insert(*delta.key(), count.n),
                None => self.view.remove(delta.key()),
            }),
            _ => {}
        }
    }

    pub fn floor(&self, key: i64) -> Floor {
        Floor { version: self.newest.get(&key).copied(), epoch: self.heard.epoch }
    }

    pub fn check_read(&mut self, key: i64, version: Version, floor: Floor) {
        // A read that spans a restore's reset can be from either side of it.
        if self.heard.epoch != floor.epoch {
            return;
        }
        let went_back = u64::from(Some(version) < floor.version);
        match self.heard.restoring {
            true => self.went_back += went_back,
            false => report("backwards reads", went_back),
        }
        self.raise(key, version);
    }

    pub fn stale_keys_in_view(&self, truth: &Truth) -> u64 {
        let expected = |key: &i64| truth.contents.get(key).filter(|n| in_view(**n));
        (0..KEYS).filter(|key| self.view.get(key) != expected(key)).count() as u64
    }

    /// Counts what is wrong, by its name in the tally.
    pub fn errors(&self, truth: &Truth) -> Vec<(&'static str, u64)> {
        let own = [("stale keys", self.stale_keys_in_view(truth)), ("backwards reads", self.went_back)];
        [&self.heard.errors(&truth.history)[..], &own].concat()
    }

    pub fn end_round(&mut self) {
        self.heard.end_round();
        self.went_back = 0;
    }
}
