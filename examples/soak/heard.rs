//! What a subscriber or a change stream has delivered of one store in this round, and how that differs from the
//! oracle's history.

use std::collections::{BTreeMap, HashSet};

use flowstore::Commit;
use serde::{Deserialize, Serialize};

use crate::oracle::{Count, Write, now};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Heard {
    /// Each key's values by version, which drops those that came twice. `None` is a removal.
    deltas: BTreeMap<i64, BTreeMap<i64, Option<i64>>>,
    /// When the round began. A broker can repeat older writes, which the history no longer has.
    since: i64,
    /// The time of the start or of the last gap. Earlier writes need not have been heard.
    excused_until: i64,
    /// Whether the database is restored in this round.
    pub restoring: bool,
    /// How many resets came in rounds with a restore. Versions compare only while this stays the same.
    pub epoch: u64,
    epoch_at_start: u64,
}

/// A delta, named so that the history and a stream agree. A removal has no value, so it goes by the next one.
#[derive(PartialEq, Eq, Hash)]
enum Change {
    Upsert { key: i64, n: i64 },
    Removal { key: i64, before: Option<i64> },
}

/// Takes keys and values, each key's in order.
fn name_changes(deltas: impl DoubleEndedIterator<Item = (i64, Option<i64>)>) -> HashSet<Change> {
    let mut next_value = BTreeMap::new();
    let name = |(key, value)| match value {
        Some(n) => {
            next_value.insert(key, n);
            Change::Upsert { key, n }
        }
        None => Change::Removal { key, before: next_value.get(&key).copied() },
    };
    deltas.rev().map(name).collect()
}

impl Heard {
    pub fn commit(&mut self, commit: &Commit<i64, Count>) {
        for delta in commit.deltas() {
            let value = delta.value().map(|count| count.n);
            self.deltas.entry(*delta.key()).or_default().insert(delta.version().get(), value);
        }
    }

    pub fn gap(&mut self) {
        self.excused_until = now();
    }

    pub fn reset(&mut self) {
        self.gap();
        // Only a restore undoes commits. After any other reset, what was heard must still be in the history.
        if self.restoring {
            self.deltas.clear();
            self.epoch += 1;
        }
    }

    pub fn excuses(&self, n: i64) -> bool {
        n <= self.excused_until
    }

    /// Counts what is wrong, by its name in the tally.
    pub fn errors(&self, history: &[Write]) -> [(&'static str, u64); 3] {
        let written = |after: i64| {
            let writes = history.iter().filter(|write| write.n > after);
            name_changes(writes.map(|write| (write.key, write.present.then_some(write.n))))
        };
        let deltas = self.deltas.iter().flat_map(|(key, values)| values.values().map(|value| (*key, *value)));
        let (heard, committed) = (name_changes(deltas), written(0));
        let is_new_upsert = |change: &&Change| matches!(change, Change::Upsert { n, .. } if *n > self.since);
        [
            ("lost changes", written(self.excused_until).difference(&heard).count() as u64),
            ("uncommitted deltas", heard.difference(&committed).filter(is_new_upsert).count() as u64),
            ("missed resets", u64::from(self.restoring && self.epoch == self.epoch_at_start)),
        ]
    }

    pub fn end_round(&mut self) {
        let (since, epoch) = (now(), self.epoch);
        *self = Self { since, excused_until: since, epoch, epoch_at_start: epoch, ..Self::default() };
    }

    /// For a listener that starts now, perhaps partway through a round.
    pub fn starting_now() -> Self {
        let mut heard = Self::default();
        heard.end_round();
        heard
    }
}
