//! Several processes write and follow a few keys through tiny caches, while writers are killed,
//! connections cut and commits cancelled. At the end every cache, view and subscriber is compared
//! with an oracle: plain tables written in the same transactions.
//!
//! `cargo run --release --all-features --example soak -- --url URL --seconds 30`
//!
//! Use a scratch database: the soak leaves tables and stores named `soak_…` behind.

mod oracle;
mod orders;
#[path = "../../tests/support/plain_sql.rs"]
mod plain_sql;
mod process;
mod replica;
#[path = "../../tests/support/servers.rs"]
mod servers;
mod supervisor;
mod tally;
mod writes;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use flowstore::sqlx::{Postgres, Sqlite};
use plain_sql::PlainSql;

type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Of the managed store and of the adopted table, each.
const KEYS: i64 = 12;

#[derive(Clone, Parser)]
struct Settings {
    /// sqlite:FILE or postgres://…; `sqlite` or `postgres` alone makes a throwaway one
    #[arg(long)]
    url: String,
    #[arg(long, default_value_t = 30)]
    seconds: u64,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// `nats` starts a broker and two relays, and kills those too
    #[arg(long, value_enum, default_value_t = Via::Log)]
    via: Via,
    #[arg(long, hide = true, value_enum)]
    role: Option<Role>,
    #[arg(long, hide = true)]
    broker: Option<String>,
    /// Part of each table's name, so that runs do not meet.
    #[arg(long, hide = true, default_value_t = fastrand::u32(..))]
    run: u32,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Via {
    Log,
    Nats,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Role {
    Writer,
    Follower,
    Relay,
}

impl Settings {
    fn name(&self, part: &str) -> String {
        format!("soak_{}_{part}", self.run)
    }
}

async fn run<DB: PlainSql>(settings: Settings) -> Result<ExitCode, Failure> {
    match settings.role {
        None => supervisor::run::<DB>(settings).await,
        Some(role) => replica::run::<DB>(settings, role).await.map(|()| ExitCode::SUCCESS),
    }
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<ExitCode, Failure> {
    let mut settings = Settings::parse();
    let (folder, server) = (
        (settings.url == "sqlite").then(tempfile::tempdir).transpose()?,
        (settings.url == "postgres").then(|| servers::Server::postgres(false)),
    );
    if let Some(folder) = &folder {
        settings.url = format!("sqlite:{}", folder.path().join("soak.db").display());
    }
    if let Some(server) = &server {
        settings.url = server.postgres_url("postgres");
    }
    if settings.url.starts_with("postgres") { run::<Postgres>(settings).await } else { run::<Sqlite>(settings).await }
}
