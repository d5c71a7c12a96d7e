//! Adds up what the children report, and gives the verdict.

use std::collections::BTreeMap;
use std::process::ExitCode;
use std::time::{Duration, Instant};

const MUST_BE_ZERO: [&str; 6] =
    ["stale keys", "backwards reads", "lost changes", "uncommitted deltas", "unprovoked resets", "unexpected errors"];

#[derive(Default)]
pub struct Tally {
    pub counts: BTreeMap<String, u64>,
    /// Only the death of the broker can lose messages, and so provoke a reset.
    pub broker_killed_at: Option<Instant>,
}

impl Tally {
    pub fn add(&mut self, what: &str, count: u64) {
        let provoked = self.broker_killed_at.is_some_and(|at| at.elapsed() < Duration::from_secs(15));
        *self
            .counts
            .entry(if what == "resets" && !provoked { "unprovoked resets" } else { what }.into())
            .or_default() += count;
    }
}

pub fn verdict(counts: &BTreeMap<String, u64>, faults: &[&str]) -> ExitCode {
    let mut must_happen = vec!["commits", "reads", "cache hits", "evictions", "cancelled commits", "cut connections"];
    for fault in faults {
        if !must_happen.contains(fault) {
            must_happen.push(fault);
        }
    }
    let mut passed = true;
    for what in must_happen.iter().chain(&["resets"]).chain(&MUST_BE_ZERO) {
        let count = counts.get(*what).copied().unwrap_or(0);
        let wrong = if count == 0 { must_happen.contains(what) } else { MUST_BE_ZERO.contains(what) };
        println!("{what:>20} {count}{}", if wrong { "  <- FAILED" } else { "" });
        passed &= !wrong;
    }
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
