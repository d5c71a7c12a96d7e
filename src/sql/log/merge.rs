//! Joins SQLite's commits where the first one's value is gone.
//!
//! SQLite's triggers log only keys. If a key has changed again by the time its row is fetched, the
//! commits from the one change to the other are given as one. So every key still comes with a value,
//! and no commit is split.

use foldhash::HashSet;

use super::{Entry, Missing, TailCommit};
use crate::feed::LARGEST_FOLLOWED_COMMIT;

#[derive(Default)]
pub(super) struct Merger {
    held: Option<TailCommit>,
    /// The stores and keys whose later change has not come yet.
    awaited: HashSet<(String, String)>,
}

impl Merger {
    pub fn is_holding(&self) -> bool {
        self.held.is_some()
    }

    /// Gives what is held, with the missing values unavailable.
    pub fn flush(&mut self) -> Option<TailCommit> {
        self.awaited.clear();
        self.held.take()
    }

    /// Takes the next commit, and gives those that are ready.
    pub fn push(&mut self, mut commit: TailCommit) -> [Option<TailCommit>; 2] {
        let size = commit.entries.len() + self.held.as_ref().map_or(0, |held| held.entries.len());
        if commit.part > 0 || !commit.is_last_part || size > LARGEST_FOLLOWED_COMMIT {
            return [self.flush(), Some(commit)];
        }
        for entry in &commit.entries {
            match entry {
                Entry::Change { store, delta, missing: Some(Missing::Overtaken), .. } => {
                    self.awaited.insert((store.clone(), delta.key.clone()));
                }
                _ if self.awaited.is_empty() => {}
                Entry::Change { store, delta, .. } => _ = self.awaited.remove(&(store.clone(), delta.key.clone())),
                Entry::Reset { store, .. } => self.awaited.retain(|(awaited, _)| awaited != store),
            }
        }
        if let Some(mut held) = self.held.take() {
            held.entries.append(&mut commit.entries);
            commit.entries = held.entries;
        }
        self.held = Some(commit);
        [self.held.take_if(|_| self.awaited.is_empty()), None]
    }
}
