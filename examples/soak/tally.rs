//! Adds up what the children report, and gives the verdict.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use crate::faults::{Fault, round_label};

/// Stores look for DDL once a second, and a receipt does not wait for that.
pub const TIME_TO_NOTICE_DDL: Duration = Duration::from_secs(3);

const MUST_HAPPEN: [&str; 11] = [
    "commits",
    "reads",
    "cache hits",
    "evictions",
    "streamed changes",
    "cancelled commits",
    "cut connections",
    "transfers",
    "derived reads",
    "mirror reads",
    "snapshots",
];

const MUST_BE_ZERO: [&str; 13] = [
    "unexpected errors",
    "hangs",
    "unhealthy stores",
    "unprovoked resets",
    "missed resets",
    "uncommitted deltas",
    "repaired keys",
    "wrong totals",
    "wrong indexes",
    "missed own commits",
    "stale keys",
    "backwards reads",
    "lost changes",
];

#[derive(Default)]
pub struct Tally {
    counts: BTreeMap<String, u64>,
    /// The fault that has the present round to itself.
    pub round: Option<Fault>,
    /// The death of the broker can lose messages, and so provoke a reset until then.
    pub broker_recovers_by: Option<Instant>,
    /// Behind a broker, `verify` can find what DDL changed before the relay's reset comes.
    pub migrated_at: Option<Instant>,
}

impl Tally {
    pub fn add(&mut self, what: &str, count: u64) {
        *self.counts.entry(what.into()).or_default() += count;
    }

    /// Takes a child's report, and tells at once of one that fails the soak.
    pub fn add_report(&mut self, from: &str, what: &str, count: u64) {
        let provoked = self.round.is_some_and(Fault::may_reset)
            || self.broker_recovers_by.is_some_and(|then| Instant::now() < then);
        let what = match what {
            "resets" if !provoked => "unprovoked resets",
            "repairs" if self.migrated_at.is_none_or(|at| at.elapsed() > TIME_TO_NOTICE_DDL) => "repaired keys",
            _ => what,
        };
        if MUST_BE_ZERO.contains(&what) {
            eprintln!("a {from} had {count} {what} in a round of {}", round_label(self.round));
        }
        self.add(what, count);
    }

    pub fn count(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or(0)
    }

    /// Prints every count. A soak in which something never happened has proved nothing, so that fails too.
    pub fn verdict(&self, faults: &[Fault]) -> ExitCode {
        let must_happen: Vec<&str> = MUST_HAPPEN.into_iter().chain(faults.iter().map(|fault| fault.label())).collect();
        let mut passed = true;
        for what in must_happen.iter().chain(&["resets"]).chain(&MUST_BE_ZERO) {
            let count = self.count(what);
            let wrong = if count == 0 { must_happen.contains(what) } else { MUST_BE_ZERO.contains(what) };
            println!("{what:>20} {count}{}", if wrong { "  <- FAILED" } else { "" });
            passed &= !wrong;
        }
        if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
