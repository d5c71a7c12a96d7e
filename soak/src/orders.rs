//! What the supervisor and its children say to each other. A child takes orders on standard input, a line of JSON
//! each. On standard output it reports counts, and says when it has started and when it has carried out an order.

use std::time::Duration;

use flowstore::Receipt;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader, Lines, Stdin};

use crate::Failure;
use crate::faults::Fault;

pub const DONE: &str = "done";

/// How soon everything must work again after connections go silent.
pub const RECOVERY_TIME: Duration = Duration::from_secs(40);

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    /// Start to read, and with `writes` to write. `fault` is set if the round is that fault's own.
    Run { fault: Option<Fault>, writes: bool },
    /// Start more loads from the adopted table than the pool has connections.
    Flood,
    /// Show within `RECOVERY_TIME` that you get as far as this commit, and can read and write.
    Recover(Marker),
    /// Notice by yourself what was written past the triggers, and read what the oracle has. Nobody is writing.
    Notice,
    /// Stop reading and writing.
    Pause,
    /// Get as far as this commit, and compare what you have with the oracle. That ends the round.
    Compare(Marker),
}

/// A commit of the supervisor's, to a store of its own.
#[derive(Clone, Serialize, Deserialize)]
pub struct Marker {
    pub receipt: Receipt,
    /// The value that it wrote, which is the time.
    pub n: i64,
}

pub struct Orders(Lines<BufReader<Stdin>>);

impl Orders {
    pub fn new() -> Self {
        Self(BufReader::new(tokio::io::stdin()).lines())
    }

    /// Tells that the start or the last order is done, and waits for the next. `None` if the supervisor is gone.
    pub async fn next(&mut self) -> Result<Option<Order>, Failure> {
        println!("{DONE}");
        Ok(self.0.next_line().await?.map(|line| serde_json::from_str(&line)).transpose()?)
    }
}

pub fn report(what: &str, count: u64) {
    if count > 0 {
        println!("{count} {what}");
    }
}
