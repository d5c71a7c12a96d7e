//! Prints `NAME RATIO` lines: flowstore against a peer, as the median of interleaved rounds. The
//! figures behind each go to standard error. Arguments filter by the start of a name.

mod adopted;
mod cache;
mod codecs;
mod command;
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

/// What a ratio must be. Release 0.1's figures are taken on the same machine, at the same time.
const TARGETS: &[(&str, &str)] = &[
    ("hit_vs_moka", "at most 0.5"),
    ("index_hit_vs_get", "at most 2"),
    ("derived_hit_vs_get", "at most 2"),
    ("derived_miss_vs_bare", "at most 1.8"),
    ("overload_vs_pool", "at least 0.8"),
    ("commit_with_100k_derived", "at most 2"),
    ("useful_drops", "at least 0.4"),
    ("social_vs_sql", "at least 1"),
    ("query_hit_vs_select", "at most 0.03"),
    ("query_miss_vs_bare", "at most 1.5"),
    ("never_hit_vs_bare", "at most 1.15"),
    ("write_vs_bare", "at least 0.8"),
    ("hit_vs_quick_cache", "at most 1.5"),
    ("hot_key_vs_quick_cache", "at most 1.5"),
    ("mixed_vs_moka", "at most 0.8"),
    ("hit_ratio_vs_moka", "at least 0.97"),
    ("miss_vs_bare", "at most 1.2"),
    ("memory_vs_moka", "at most 1.34"),
    ("mirror_get_vs_btree", "at most 2"),
    ("mirror_commit_1m_vs_10k", "at most 3"),
    ("mirror_load_vs_select", "at most 3"),
    ("sqlite_mirror_load_vs_select", "at most 3"),
    ("write_vs_autocommit", "at least 0.6"),
    ("tx_write_vs_bare", "at least 0.75"),
    ("adopted_write_vs_bare", "at least 0.5"),
    ("batch_vs_single", "at least 5"),
    ("fanout_vs_broadcast", "at least 5"),
    ("watchers_10k_vs_1", "at most 1.3"),
    ("follow_vs_notify", "at most 2.2"),
    ("catch_up_vs_select", "at most 5"),
    ("relay_vs_bare", "at least 0.5"),
    ("plain_write_vs_bare", "no lower than 0.1's"),
    ("tracked_write_vs_bare", "at least 1.1 times 0.1's plain_write_vs_bare"),
    ("bulk_vs_bare", "at most twice 0.1's"),
    ("sqlite_bulk_vs_bare", "at most 1.5 times 0.1's"),
];

/// Takes a name, or the start of several.
fn is_wanted(name: &str) -> bool {
    let filters: Vec<String> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    filters.is_empty() || filters.iter().any(|filter| name.starts_with(filter) || filter.starts_with(name))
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
    TARGETS.iter().filter(|(of, _)| *of == name).for_each(|(_, target)| eprintln!("    it must be {target}"));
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
    command::all().await;
}
