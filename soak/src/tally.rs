//! Adds up what the children report, and gives the verdict.

use std::collections::BTreeMap;
use std::process::ExitCode;

use crate::faults::{Fault, round_label};

const MUST_HAPPEN: [&str; 13] = [
    "commits",
    "outside commits",
    "reads",
    "cache hits",
    "evictions",
    "streamed changes",
    "cancelled commits",
    "cut connections",
    "transfers",
    "derived reads",
    "query reads",
    "mirror reads",
    "snapshots",
];

const MUST_BE_ZERO: [&str; 17] = [
    "unexpected errors",
    "failed migrations",
    "failed reads",
    "hangs",
    "unhealthy stores",
    "unprovoked resets",
    "missed resets",
    "uncommitted deltas",
    "merged commits",
    "split commits",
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
    /// Behind a broker, `verify` can find what DDL changed before the relay's reset comes.
    pub has_broker: bool,
}

impl Tally {
    pub fn add(&mut self, what: &str, count: u64) {
        *self.counts.entry(what.into()).or_default() += count;
    }

    /// Takes a child's report, and tells at once of one that fails the soak.
    pub fn add_report(&mut self, from: &str, what: &str, count: u64) {
        let what = match what {
            "resets" if !self.round.is_some_and(Fault::may_reset) => "unprovoked resets",
            "repairs" if !(self.has_broker && self.round.is_some_and(Fault::is_ddl)) => "repaired keys",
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
