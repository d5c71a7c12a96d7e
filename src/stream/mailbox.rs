//! One subscriber's bounded queue. Commits are shared between queues, not copied.

use std::collections::VecDeque;

use foldhash::HashMap;
use tokio::sync::Notify;

use crate::sync::Mutex;
use crate::{Commit, Key, StoreEvent, Version, VersionedMapEvent};

#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub commits: usize,
    pub deltas: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Gap {
    Lagged,
    Reset,
}

/// The newest change of each key; no delta means that its value is unavailable.
type Merged<K, V> = HashMap<K, (Version, Option<VersionedMapEvent<K, V>>)>;

pub(crate) struct Mailbox<K, V> {
    queue: Mutex<Queue<K, V>>,
    arrived: Notify,
    buffer: Buffer,
    /// A view needs only each key's newest change, so it merges what overflows and drops nothing
    /// until too many keys have changed.
    pub(super) merges: bool,
}

struct Queue<K, V> {
    /// What stands for the events that overflowed. These come before `events`.
    gap: Option<Gap>,
    merged: Merged<K, V>,
    events: VecDeque<StoreEvent<K, V>>,
    deltas: usize,
    closed: bool,
}

impl<K: Key, V> Queue<K, V> {
    fn pop(&mut self) -> Option<StoreEvent<K, V>> {
        let event = self.events.pop_front()?;
        if let StoreEvent::Commit(commit) = &event {
            self.deltas -= commit.len();
        }
        Some(event)
    }

    fn merge(&mut self, commit: &Commit<K, V>) {
        let deltas = commit.deltas().iter().map(|delta| (delta.key(), delta.version(), Some(delta.clone())));
        let unavailable = commit.unavailable().iter().map(|(key, version)| (key, *version, None));
        for (key, version, delta) in deltas.chain(unavailable) {
            if self.merged.get(key).is_none_or(|(newest, _)| *newest < version) {
                self.merged.insert(key.clone(), (version, delta));
            }
        }
    }

    fn take_merged(&mut self) -> Commit<K, V> {
        let (mut deltas, mut unavailable) = (Vec::new(), Vec::new());
        for (key, (version, delta)) in std::mem::take(&mut self.merged) {
            match delta {
                Some(delta) => deltas.push(delta),
                None => unavailable.push((key, version)),
            }
        }
        Commit::of(deltas, unavailable, None)
    }
}

impl<K: Key, V> Mailbox<K, V> {
    pub(super) fn new(buffer: Buffer, merges: bool) -> Self {
        let queue = Queue { gap: None, merged: Merged::default(), events: VecDeque::new(), deltas: 0, closed: false };
        Self { queue: Mutex::new(queue), arrived: Notify::new(), buffer, merges }
    }

    /// Whether this made the subscriber start to lag.
    pub(super) fn push(&self, event: StoreEvent<K, V>) -> bool {
        let mut queue = self.queue.lock();
        let had_gap = queue.gap.is_some();
        if let StoreEvent::Commit(commit) = &event {
            queue.deltas += commit.len();
        }
        queue.events.push_back(event);
        while queue.events.len() > self.buffer.commits || (queue.deltas > self.buffer.deltas && queue.events.len() > 1)
        {
            match queue.pop() {
                Some(StoreEvent::Commit(commit)) if self.merges && queue.gap.is_none() => queue.merge(&commit),
                Some(StoreEvent::Reset) => queue.gap = Some(Gap::Reset),
                _ => queue.gap = queue.gap.max(Some(Gap::Lagged)),
            }
            if queue.merged.len() > self.buffer.deltas || queue.gap.is_some() {
                queue.merged = Merged::default();
                queue.gap = queue.gap.max(Some(Gap::Lagged));
            }
        }
        let began_to_lag = !had_gap && queue.gap.is_some();
        drop(queue);
        self.arrived.notify_one();
        began_to_lag
    }

    pub(super) fn close(&self) {
        self.queue.lock().closed = true;
        self.arrived.notify_one();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.queue.lock().closed
    }

    pub(super) fn take(&self) -> Option<StoreEvent<K, V>> {
        let mut queue = self.queue.lock();
        match queue.gap.take() {
            Some(Gap::Lagged) => Some(StoreEvent::Lagged),
            Some(Gap::Reset) => Some(StoreEvent::Reset),
            None if queue.merged.is_empty() => queue.pop(),
            None => Some(StoreEvent::Commit(queue.take_merged())),
        }
    }

    /// The next event, or `None` once closed and empty. Cancel safe.
    pub(super) async fn next(&self) -> Option<StoreEvent<K, V>> {
        loop {
            if let Some(event) = self.take() {
                return Some(event);
            }
            if self.is_closed() {
                return self.take();
            }
            self.arrived.notified().await;
        }
    }
}
