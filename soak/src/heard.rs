//! What a subscriber or a change stream has delivered of one store in this round, and how that differs from the
//! oracle's history.

use std::collections::{BTreeMap, HashMap, HashSet};

use flowstore::Commit;
use serde::{Deserialize, Serialize};

use crate::oracle::{Count, MAY_MERGE, Write, now};

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Heard {
    /// Each key's values by version, which drops those that came twice. `None` is a removal. Each has the number of the
    /// `Commit` that brought it.
    deltas: BTreeMap<i64, BTreeMap<i64, (Option<i64>, i64)>>,
    commits: i64,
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

/// Takes keys, values and their commits, each key's in order. Gives each change's commit.
fn name_changes(deltas: impl DoubleEndedIterator<Item = (i64, Option<i64>, i64)>) -> HashMap<Change, i64> {
    let (mut next_value, mut changes) = (BTreeMap::new(), HashMap::new());
    for (key, value, commit) in deltas.rev() {
        let change = match value {
            Some(n) => {
                next_value.insert(key, n);
                Change::Upsert { key, n }
            }
            None => Change::Removal { key, before: next_value.get(&key).copied() },
        };
        changes.entry(change).or_insert(commit);
    }
    changes
}

impl Heard {
    pub fn commit(&mut self, commit: &Commit<i64, Count>) {
        self.commits += 1;
        for delta in commit.deltas() {
            let value = delta.value().map(|count| count.n);
            self.deltas.entry(*delta.key()).or_default().insert(delta.version().get(), (value, self.commits));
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
    pub fn errors(&self, history: &[Write]) -> [(&'static str, u64); 5] {
        let (optional, required): (Vec<&Write>, Vec<&Write>) =
            history.iter().partition(|write| write.made_in == MAY_MERGE);
        let optional: HashSet<_> = optional.iter().map(|write| (write.key, Some(write.n))).collect();
        let written = |after: i64| {
            let writes = required.iter().filter(|write| write.n > after);
            name_changes(writes.map(|write| (write.key, write.present.then_some(write.n), write.made_in)))
        };
        let deltas =
            self.deltas.iter().flat_map(|(key, values)| values.values().map(|(value, commit)| (*key, *value, *commit)));
        let heard = name_changes(deltas.filter(|(key, value, _)| !optional.contains(&(*key, *value))));
        let (committed, owed) = (written(0), written(self.excused_until));
        let is_new_upsert = |change: &&Change| matches!(change, Change::Upsert { n, .. } if *n > self.since);

        // Each transaction is one `Commit`, and each `Commit` one transaction, only if neither is in two pairs.
        let pairs: HashSet<(i64, i64)> =
            owed.iter().filter_map(|(change, made_in)| Some((*made_in, *heard.get(change)?))).collect();
        let (transactions, commits): (HashSet<i64>, HashSet<i64>) = pairs.iter().copied().unzip();
        [
            ("lost changes", owed.keys().filter(|change| !heard.contains_key(change)).count() as u64),
            ("merged commits", (pairs.len() - commits.len()) as u64),
            ("split commits", (pairs.len() - transactions.len()) as u64),
            (
                "uncommitted deltas",
                heard.keys().filter(is_new_upsert).filter(|change| !committed.contains_key(change)).count() as u64,
            ),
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
