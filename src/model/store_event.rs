use std::sync::Arc;

use derive_where::derive_where;
use tokio::time::Instant;

use super::{Cursor, LogPosition, ServerClock, Version, VersionedMapEvent};

/// An item of a [`Subscription`](crate::Subscription) or of a feed.
#[derive_where(Clone)]
#[derive(Debug)]
#[non_exhaustive]
pub enum StoreEvent<K, V> {
    /// One transaction's changes to the store.
    Commit(Commit<K, V>),
    /// Every commit up to here has been delivered. Only stores that follow a change log send it.
    Checkpoint(Checkpoint),
    /// Some changes were missed. Read again whatever you keep; versions go on rising.
    Lagged,
    /// Anything may have changed, and versions may have gone back. Forget whatever you keep.
    Reset,
}

/// One transaction's changes to one store, the last for each key. Cheap to clone.
#[derive_where(Clone)]
#[derive(Debug)]
pub struct Commit<K, V> {
    changes: Arc<CommitBody<K, V>>,
    /// Set by sources that deliver in order and once: it committed later than this.
    pub(crate) not_before: Option<Instant>,
}

#[derive(Debug)]
struct CommitBody<K, V> {
    deltas: Vec<VersionedMapEvent<K, V>>,
    unavailable: Vec<(K, Version)>,
}

impl<K, V> Commit<K, V> {
    /// A commit of these deltas, for a feed of your own.
    pub fn new(deltas: Vec<VersionedMapEvent<K, V>>) -> Self {
        Self::of(deltas, Vec::new(), None)
    }

    /// Like [`new`](Self::new), with keys whose values are [unavailable](Self::unavailable).
    pub fn with_unavailable(deltas: Vec<VersionedMapEvent<K, V>>, unavailable: Vec<(K, Version)>) -> Self {
        Self::of(deltas, unavailable, None)
    }

    /// The deltas.
    pub fn deltas(&self) -> &[VersionedMapEvent<K, V>] {
        &self.changes.deltas
    }

    /// Keys that changed at these versions, to values that did not decode or were too large to
    /// send. Read them through the store.
    pub fn unavailable(&self) -> &[(K, Version)] {
        &self.changes.unavailable
    }

    pub(crate) fn of(
        deltas: Vec<VersionedMapEvent<K, V>>,
        unavailable: Vec<(K, Version)>,
        not_before: Option<Instant>,
    ) -> Self {
        Self { changes: Arc::new(CommitBody { deltas, unavailable }), not_before }
    }

    pub(crate) fn len(&self) -> usize {
        self.deltas().len() + self.unavailable().len()
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &K> {
        self.deltas().iter().map(VersionedMapEvent::key).chain(self.unavailable().iter().map(|(key, _)| key))
    }
}

/// How far a feed has got.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub(crate) cursor: Cursor,
    /// Everything committed before this instant is behind the cursor.
    pub(crate) as_of: Instant,
    pub(crate) server: ServerClock,
}

impl Checkpoint {
    /// The place in the change log.
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// At the start of an empty log.
    #[cfg(test)]
    pub(crate) fn now() -> Self {
        Self {
            cursor: super::Position::default().into(),
            as_of: Instant::now(),
            server: ServerClock { time: 0, started: 0 },
        }
    }

    /// Whether it is a later read of the same log, in which nothing has been logged since.
    pub(crate) fn adds_nothing_to(&self, earlier: &Self) -> bool {
        let logged = |at: &Self| {
            let position = at.cursor.position();
            let history = (position.database, position.era, at.server.started, at.cursor.recovered_at);
            (history, position.witness, position.since())
        };
        self.as_of > earlier.as_of
            && logged(self) == logged(earlier)
            && self.cursor.position().read.includes(&earlier.cursor.position().read)
    }

    pub(crate) fn covers(&self, commit: LogPosition) -> bool {
        self.cursor.has_passed(commit) && self.server.time >= commit.time
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_later_read_stands_for_an_earlier_one_only_if_nothing_was_logged_between_them() {
        let at = |cursor: &str| Checkpoint { cursor: cursor.parse().unwrap(), ..Checkpoint::now() };
        // Transaction 7 is open, and the last row is of transaction 8.
        let earlier = at("c1.1.1.10-7.8.80.5");
        let later = |cursor| Checkpoint { as_of: earlier.as_of + Duration::from_millis(1), ..at(cursor) };
        let stands_for_it = |cursor| later(cursor).adds_nothing_to(&earlier);
        assert!(stands_for_it("c1.1.1.10-7.8.80.5"));
        assert!(stands_for_it("c1.1.1.20-7-15.8.80.5"), "later transactions logged nothing");
        assert!(!stands_for_it("c1.1.1.20-7.15.90.6"), "one of them did");
        assert!(!stands_for_it("c1.1.1.10.8.80.5"), "transaction 7 may have");
        assert!(!stands_for_it("c1.1.1.9-7.8.80.5"), "its snapshot is older");
        assert!(!stands_for_it("c1.1.1.10-7.8.80.6"), "another history");
        assert!(!stands_for_it("c1.1.2.10-7.8.80.5"), "another era");
        assert!(!stands_for_it("c1.1.1.10-7.8.80.5.r3"), "a crash");
        let restarted = Checkpoint { server: ServerClock { time: 0, started: 1 }, ..later("c1.1.1.10-7.8.80.5") };
        assert!(!restarted.adds_nothing_to(&earlier) && !earlier.adds_nothing_to(&earlier));
    }
}
