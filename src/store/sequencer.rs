//! Orders the broadcast of an owner that has no feed.
//!
//! Tasks can finish their commits in another order than the database did. Each takes a turn before
//! COMMIT, while it holds its row locks, and is held until earlier turns on its keys have ended.

use std::collections::{BTreeSet, VecDeque};

use foldhash::HashMap;

use super::Dispatcher;
use crate::sync::Mutex;
use crate::{Commit, Key, StoreEvent};

pub(super) struct Sequencer<K, V>(Mutex<Turns<K, V>>);

struct Turns<K, V> {
    next: u64,
    by_key: HashMap<K, VecDeque<u64>>,
    held: HashMap<u64, Commit<K, V>>,
    held_deltas: usize,
    open: BTreeSet<u64>,
    /// The latest turn whose commit did not fit in the buffer.
    dropped: Option<u64>,
}

impl<K: Key, V> Turns<K, V> {
    fn is_first(&self, turn: u64, commit: &Commit<K, V>) -> bool {
        commit.keys().all(|key| self.by_key.get(key).and_then(VecDeque::front) == Some(&turn))
    }

    /// Ends a turn, and notes who is first on its keys now.
    fn end(&mut self, turn: u64, commit: &Commit<K, V>, successors: &mut BTreeSet<u64>) {
        self.open.remove(&turn);
        for key in commit.keys() {
            let Some(turns) = self.by_key.get_mut(key) else { continue };
            turns.retain(|other| *other != turn);
            match turns.front() {
                Some(&next) => drop(successors.insert(next)),
                None => drop(self.by_key.remove(key)),
            }
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Sequencer<K, V> {
    pub fn new() -> Self {
        Self(Mutex::new(Turns {
            next: 0,
            by_key: HashMap::default(),
            held: HashMap::default(),
            held_deltas: 0,
            open: BTreeSet::new(),
            dropped: None,
        }))
    }

    pub fn take_turn(&self, commit: &Commit<K, V>) -> u64 {
        let turns = &mut *self.0.lock();
        turns.next += 1;
        turns.open.insert(turns.next);
        for key in commit.keys() {
            turns.by_key.entry(key.clone()).or_default().push_back(turns.next);
        }
        turns.next
    }

    pub fn end_turn(&self, turn: u64, commit: Commit<K, V>, committed: bool, dispatcher: &Dispatcher<K, V>) {
        let turns = &mut *self.0.lock();
        let buffer = dispatcher.broadcast.buffer;
        if committed {
            if turns.is_first(turn, &commit) {
                dispatcher.publish(&StoreEvent::Commit(commit.clone()));
            } else if turns.held.len() < buffer.commits && turns.held_deltas < buffer.deltas {
                turns.held_deltas += commit.len();
                turns.held.insert(turn, commit);
                return;
            } else {
                dispatcher.publish(&StoreEvent::Lagged);
                turns.dropped = turns.dropped.max(Some(turn));
            }
        }
        let mut successors = BTreeSet::new();
        turns.end(turn, &commit, &mut successors);
        while let Some(next) = successors.pop_first() {
            if turns.held.get(&next).is_some_and(|commit| turns.is_first(next, commit))
                && let Some(commit) = turns.held.remove(&next)
            {
                turns.held_deltas -= commit.len();
                turns.end(next, &commit, &mut successors);
                dispatcher.publish(&StoreEvent::Commit(commit));
            }
        }
        // Earlier turns, published since, would hide the dropped commit from one who had just caught up.
        if turns.dropped.take_if(|dropped| turns.open.first().is_none_or(|oldest| oldest > dropped)).is_some() {
            dispatcher.publish(&StoreEvent::Lagged);
        }
    }
}
