//! The life of an adopted table's capture, as one process sees it.

use std::time::Duration;

use tokio::time::Instant;

/// Each try by a role without the rights leaves an error in the server's log.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    /// Its changes go unlogged, and no repair would help: the triggers are disabled, or cannot work on this table.
    NotCaptured,
    Whole,
    /// The triggers miss no change, but DDL has run that has yet to be dealt with.
    Outdated,
    /// The triggers miss changes.
    Damaged,
    BeingRepaired,
    /// A repair has failed in a way that will not pass soon.
    Unrepaired {
        until: Instant,
    },
}

/// What moves a table's life on.
#[derive(Clone, Copy, Debug)]
pub(super) enum Happening {
    /// An inspection found it so.
    Found(Life),
    /// Its fingerprint has changed.
    Altered,
    RepairBegan,
    RepairEnded {
        is_worth_retrying: bool,
    },
}

impl Life {
    pub fn needs_repair(self) -> bool {
        matches!(self, Self::Outdated | Self::Damaged)
    }

    /// The invariant: one repair runs at a time, and after a lasting failure, only DDL brings the next one forward.
    pub(super) fn step(self, happening: Happening, now: Instant) -> Self {
        match (self, happening) {
            (_, Happening::RepairBegan) => Self::BeingRepaired,
            // The next inspection tells whether it worked.
            (_, Happening::RepairEnded { is_worth_retrying: true }) => Self::Outdated,
            (_, Happening::RepairEnded { .. }) => Self::Unrepaired { until: now + PAUSE_AFTER_FAILURE },
            (Self::BeingRepaired, _) => self,
            (_, Happening::Altered) => Self::Outdated,
            (Self::Unrepaired { until }, Happening::Found(found)) if now < until && found.needs_repair() => self,
            (_, Happening::Found(found)) => found,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Happening::{Altered, Found, RepairBegan, RepairEnded};
    use super::*;

    #[test]
    fn a_failed_repair_is_tried_again_after_a_pause_or_after_ddl() {
        let now = Instant::now();
        let running =
            [RepairBegan, Altered, Found(Life::Damaged)].into_iter().fold(Life::Damaged, |life, it| life.step(it, now));
        assert_eq!(running, Life::BeingRepaired);
        let [passing, lasting] =
            [true, false].map(|is_worth_retrying| running.step(RepairEnded { is_worth_retrying }, now));
        let is_due = |life: Life, then| life.step(Found(Life::Damaged), then).needs_repair();
        assert!(is_due(passing, now) && !is_due(lasting, now));
        assert!(is_due(lasting, now + PAUSE_AFTER_FAILURE) && is_due(lasting.step(Altered, now), now));
        assert_eq!(lasting.step(Found(Life::Whole), now), Life::Whole);
    }
}
