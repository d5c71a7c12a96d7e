//! What threads wrote and read of one key, checked once they have all ended.

use parking_lot::Mutex;

use crate::{Version, Versioned};

/// Its lock is never held across a switch, so its order is the order in which things happened.
#[derive(Default)]
pub(super) struct History(Mutex<Vec<Step>>);

#[derive(Debug)]
enum Step {
    /// The database has this version; no value is a removal.
    Committed(Version, Option<i64>),
    /// The store has taken this version, so reads that begin now must be as new.
    Acknowledged(Version),
    /// A read ended, which began when the history had this many steps.
    Read(usize, Option<Versioned<i64>>),
}

impl History {
    pub fn committed(&self, version: Version, value: Option<i64>) {
        self.0.lock().push(Step::Committed(version, value));
    }

    pub fn acknowledged(&self, version: Version) {
        self.0.lock().push(Step::Acknowledged(version));
    }

    pub async fn read(&self, read: impl Future<Output = crate::Result<Option<Versioned<i64>>>>) {
        let began = self.0.lock().len();
        let answer = read.await.unwrap();
        self.0.lock().push(Step::Read(began, answer));
    }

    /// Every change, in the database's order.
    pub fn commits(&self) -> Vec<(Version, Option<i64>)> {
        let steps = self.0.lock();
        let commits = steps.iter().filter_map(|step| match step {
            Step::Committed(version, value) => Some((*version, *value)),
            _ => None,
        });
        let mut commits: Vec<_> = commits.collect();
        commits.sort_unstable();
        commits
    }

    /// G1, G3 and G4: each read gave a commit no older than what came before it. The key had a value at first.
    pub fn check(&self) {
        let (commits, steps) = (self.commits(), self.0.lock());
        // For each length of the history, the newest version acknowledged or read by then.
        let mut floors = vec![Version::new(0)];
        for step in steps.iter() {
            let shown = match step {
                Step::Committed(..) => Version::new(0),
                Step::Acknowledged(version) => *version,
                Step::Read(began, answer) => {
                    let explains = |(version, value): &&(Version, Option<i64>)| match answer {
                        Some(entry) => (entry.version, Some(*entry.value)) == (*version, *value),
                        None => value.is_none(),
                    };
                    let oldest = commits.iter().filter(|(version, _)| *version >= floors[*began]).find(explains);
                    oldest.unwrap_or_else(|| panic!("{step:?} is stale or was never committed, in {steps:?}")).0
                }
            };
            floors.push(shown.max(floors[floors.len() - 1]));
        }
    }
}
