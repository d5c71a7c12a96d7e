//! Several processes write and follow a few keys through tiny caches, while a supervisor inflicts faults on them
//! and on their servers.
//!
//! `cargo run --release -p soak -- --url URL --seconds 30`
//!
//! The soak goes in rounds. In each, the processes run and suffer faults. Then they pause, and every cache, view,
//! subscriber and change stream is compared with an oracle: plain tables written in the same transactions. A reset
//! excuses whatever was missed before it, so each fault that may cause one on the log has a round to itself.
//!
//! Use a scratch database: the soak leaves tables and stores named `soak_…` behind.

mod consumer;
mod copier;
mod faults;
mod following;
mod heard;
mod inflict;
mod ledger;
mod migrations;
mod observed;
mod oracle;
mod orders;
#[path = "../../tests/support/plain_sql.rs"]
mod plain_sql;
mod process;
#[path = "../../tests/support/proxy.rs"]
mod proxy;
mod relay;
mod replica;
mod round;
#[path = "../../tests/support/servers.rs"]
mod servers;
mod supervisor;
mod tally;
mod throwaway;
mod writes;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use faults::Fault;
use flowstore::sqlx::{Postgres, Sqlite};
use plain_sql::PlainSql;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Of the managed store and of the adopted table, each.
const KEYS: i64 = 12;

/// Only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Parser)]
struct Settings {
    /// sqlite:FILE or postgres://…; `sqlite` or `postgres` alone makes a throwaway one, which allows more faults
    #[arg(long)]
    url: String,
    /// It runs on past this until each fault has happened once
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// `nats` or `kafka` starts a broker and two relays, and kills those too; see scripts/test-kafka
    #[arg(long, value_enum, default_value_t = Via::Log)]
    via: Via,
    /// Faults to leave out
    #[arg(long, value_enum, value_delimiter = ',')]
    without: Vec<Fault>,
    #[arg(long, hide = true, value_enum)]
    role: Option<Role>,
    #[arg(long, hide = true)]
    broker: Option<String>,
    /// Where the consumer saves its cursor and its state.
    #[arg(long, hide = true)]
    state_file: Option<PathBuf>,
    /// Part of each table's name, so that runs do not meet.
    #[arg(long, hide = true, default_value_t = fastrand::u32(..))]
    run: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Via {
    Log,
    Nats,
    #[cfg(feature = "kafka")]
    Kafka,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Role {
    Writer,
    Follower,
    Consumer,
    Copier,
    Relay,
}

impl Settings {
    fn name(&self, part: &str) -> String {
        format!("soak_{}_{part}", self.run)
    }

    fn store_names(&self) -> [String; 2] {
        ["managed", "adopted"].map(|part| self.name(part))
    }
}

/// Repeats what a fault can make fail for a while.
async fn retry<T, E: Into<Failure>>(mut attempt: impl AsyncFnMut() -> Result<T, E>) -> Result<T, Failure> {
    let started = std::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if started.elapsed() < PATIENCE => tokio::time::sleep(Duration::from_millis(20)).await,
            outcome => return outcome.map_err(Into::into),
        }
    }
}

/// Waits for a condition. False if it never came.
async fn comes_true(mut holds: impl AsyncFnMut() -> Result<bool, Failure>) -> Result<bool, Failure> {
    let started = std::time::Instant::now();
    while !holds().await? {
        if started.elapsed() > PATIENCE {
            return Ok(false);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    Ok(true)
}

async fn run<DB: PlainSql>(settings: Settings) -> Result<ExitCode, Failure> {
    match settings.role {
        None => return supervisor::run::<DB>(settings).await,
        Some(Role::Consumer) => consumer::run::<DB>(settings).await?,
        Some(Role::Copier) => copier::run::<DB>(settings).await?,
        Some(Role::Relay) => relay::run::<DB>(settings).await?,
        Some(role) => replica::run::<DB>(settings, role).await?,
    }
    Ok(ExitCode::SUCCESS)
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<ExitCode, Failure> {
    let settings = Settings::parse();
    if settings.url.starts_with("postgres") { run::<Postgres>(settings).await } else { run::<Sqlite>(settings).await }
}
