//! Prints `NAME RATIO` lines: flowstore against a peer, as the median of interleaved rounds. The
//! figures behind each go to standard error. Arguments filter by the start of a name.

mod adopted;
mod cache;
mod codecs;
mod derived;
mod features;
mod mirrors;
mod overload;
#[path = "../../tests/support/plain_sql.rs"]
mod plain_sql;
mod postgres;
mod relay;
#[path = "../../tests/support/servers.rs"]
mod servers;
mod social;
mod sqlite_queries;
mod streams;
#[path = "../support/zipf.rs"]
mod zipf;

use std::time::Instant;

use flowstore::Database;
use flowstore::sqlx::Sqlite;

fn is_wanted(name: &str) -> bool {
    let filters: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    filters.is_empty() || filters.iter().any(|filter| name.starts_with(filter))
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn print(name: &str, unit: &str, rounds: &[(f64, f64)]) {
    let ratios: Vec<f64> = rounds.iter().map(|(ours, peer)| ours / peer).collect();
    let (low, high) = ratios.iter().fold((f64::MAX, 0.0_f64), |(low, high), ratio| (low.min(*ratio), high.max(*ratio)));
    let (ours, peer): (Vec<f64>, Vec<f64>) = rounds.iter().copied().unzip();
    let ratio = median(ratios);
    println!("{name} {ratio:.*}", if ratio < 0.1 { 4 } else { 2 });
    eprintln!("    {:.1} against {:.1} {unit}; rounds from {low:.2} to {high:.2}", median(ours), median(peer));
}

/// Runs one round of each to warm up, then takes turns going first.
async fn compare(
    name: &str,
    unit: &str,
    rounds: usize,
    mut ours: impl AsyncFnMut() -> f64,
    mut peer: impl AsyncFnMut() -> f64,
) {
    if !is_wanted(name) {
        return;
    }
    let mut results = Vec::new();
    for round in 0..=rounds {
        results.push(if round % 2 == 0 {
            (ours().await, peer().await)
        } else {
            let peer = peer().await;
            (ours().await, peer)
        });
    }
    print(name, unit, &results[1..]);
}

fn nanos_each(started: Instant, count: usize) -> f64 {
    started.elapsed().as_nanos() as f64 / count as f64
}

async fn micros_each(count: usize, mut job: impl AsyncFnMut()) -> f64 {
    let started = Instant::now();
    for _ in 0..count {
        job().await;
    }
    nanos_each(started, count) / 1000.0
}

async fn sqlite() -> (tempfile::TempDir, Database<Sqlite>) {
    let folder = tempfile::tempdir().unwrap();
    let db = Database::connect(&format!("sqlite:{}", folder.path().join("bench.db").display())).await.unwrap();
    (folder, db)
}

#[tokio::main]
async fn main() {
    if let Ok(url) = std::env::var(postgres::FOLLOWER) {
        return postgres::be_the_follower(&url).await;
    }
    cache::hits().await;
    cache::mixed().await;
    cache::hit_ratio().await;
    cache::misses().await;
    cache::memory();
    derived::hits().await;
    derived::commits().await;
    derived::postgres().await;
    social::site().await;
    social::statements().await;
    overload::derived().await;
    mirrors::all().await;
    streams::watchers().await;
    streams::fanout().await;
    postgres::all().await;
    adopted::sqlite().await;
    adopted::postgres().await;
    relay::backlog().await;
    features::all().await;
    codecs::all().await;
    sqlite_queries::all().await;
}
