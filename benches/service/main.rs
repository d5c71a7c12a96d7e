//! A forum's workload on PostgreSQL: flowstore against no cache, Redis and Moka. It needs `redis-server`.
//!
//! It prints a table for each case, and `NAME RATIO` lines. Arguments choose cases by name.

mod clients;
#[path = "../support/cpu.rs"]
mod cpu;
mod forum;
mod ours;
mod peers;
mod queries;
mod running;
#[path = "../../tests/support/servers.rs"]
mod servers;
#[path = "../support/zipf.rs"]
mod zipf;

use std::time::Duration;

use clients::{CLIENTS, Counts, Run};
use flowstore::sqlx::postgres::PgPoolOptions;
use flowstore::sqlx::{self, AssertSqlSafe, PgPool};
use running::{CHILD, Running};
use servers::Server;

const TIME_TO_LIVE: Duration = Duration::from_secs(5);
/// As long as Moka's entries live, so that its misses count in full.
const TIME: Duration = TIME_TO_LIVE;
const WARM_UP: Duration = Duration::from_secs(1);
const ROUNDS: usize = 3;

struct Case {
    name: &'static str,
    percent_writes: u32,
    processes: u32,
    ratios: &'static [Ratio],
}

/// Its name, our design, the peer's, and the least that it must be.
type Ratio = (&'static str, &'static str, &'static str, Option<f64>);

#[rustfmt::skip]
const CASES: [Case; 5] = [
    Case { name: "usual", percent_writes: 5, processes: 2, ratios: &[
        ("service_vs_redis", "derive", "redis", Some(1.5)),
        ("service_vs_sql", "derive", "sql", Some(4.0)),
        ("service_vs_ttl", "derive", "ttl", Some(0.6)),
        ("query_cache_vs_redis", "queries", "redis", Some(1.0)),
    ] },
    Case { name: "few_writes", percent_writes: 1, processes: 2, ratios: &[
        ("service_vs_redis_at_1", "derive", "redis", Some(3.5)),
        ("query_cache_vs_redis_at_1", "queries", "redis", None),
    ] },
    Case { name: "many_writes", percent_writes: 20, processes: 2, ratios: &[
        ("service_vs_redis_at_20", "derive", "redis", Some(1.1)),
        ("query_cache_vs_redis_at_20", "queries", "redis", None),
    ] },
    Case { name: "transactions", percent_writes: 5, processes: 2, ratios: &[
        ("service_vs_redis_in_transactions", "derive_tx", "redis_tx", None),
    ] },
    Case { name: "processes", percent_writes: 5, processes: 8, ratios: &[
        ("service_vs_redis_on_8", "derive", "redis", None),
    ] },
];

async fn be_child(settings: &str) {
    let [design, process, postgres, redis] = settings.splitn(4, ' ').collect::<Vec<_>>()[..] else {
        panic!("{settings}")
    };
    let pool = PgPoolOptions::new().max_connections(2 * CLIENTS).connect(postgres).await.unwrap();
    let (process, in_transactions) = (process.parse().unwrap(), design.ends_with("_tx"));
    match design.trim_end_matches("_tx") {
        "derive" => clients::serve(ours::Joined::open(pool, in_transactions).await.unwrap(), process).await,
        "queries" => clients::serve(queries::Queries::open(pool).await.unwrap(), process).await,
        "sql" => clients::serve(peers::Sql(pool), process).await,
        "ttl" => clients::serve(peers::InMemory::new(pool, TIME_TO_LIVE), process).await,
        _ => {
            let client = redis::Client::open(redis).unwrap();
            let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None);
            let connection = client.get_multiplexed_async_connection_with_config(&patient).await.unwrap();
            clients::serve(peers::Redis { pool, connection, in_transactions }, process).await;
        }
    }
}

struct Measured {
    requests_a_second: f64,
    missed: u64,
    /// The rest of its row in the table.
    details: String,
}

async fn measure(running: &mut Running, admin: &PgPool, servers: [&Server; 2], percent_writes: u32) -> Measured {
    let write_share = f64::from(percent_writes) / 100.0;
    running.run(Run { write_share, time: WARM_UP }).await;
    sqlx::raw_sql("SELECT pg_stat_statements_reset()").execute(admin).await.unwrap();
    let cpu =
        |running: &Running| [running.cpu_time(), servers.iter().map(|server| cpu::server_time(server.pid())).sum()];
    let before = cpu(running);
    let Counts { reads, missed, mut times } = running.run(Run { write_share, time: TIME }).await;
    let (after, writes) = (cpu(running), (times.len() as u64 - reads).max(1));
    let [service, servers] =
        [0, 1].map(|part| after[part].saturating_sub(before[part]).as_micros() / u128::from(writes));
    let statements: f64 =
        sqlx::query_scalar("SELECT sum(calls)::float8 FROM pg_stat_statements").fetch_one(admin).await.unwrap();
    times.sort_unstable();
    let (requests, micros) =
        (times.len() as f64, |percentile: usize| times[times.len() * percentile / 100] as f64 / 1000.0);
    let (statements, share_missed) = (statements / requests, 100.0 * missed as f64 / reads as f64);
    let details = format!(
        "{:>9.1} {:>9.0} {statements:>10.3} {share_missed:>9.2}% {service:>8} {servers:>8}",
        micros(50),
        micros(99)
    );
    Measured { requests_a_second: requests / TIME.as_secs_f64(), missed, details }
}

async fn run_case(case: &Case) {
    let (postgres, redis) =
        (Server::postgres_with(&["fsync=on", "shared_preload_libraries=pg_stat_statements"]), Server::redis());
    let admin = PgPool::connect(&postgres.postgres_url("postgres")).await.unwrap();
    sqlx::raw_sql("CREATE EXTENSION pg_stat_statements").execute(&admin).await.unwrap();

    let mut designs = std::collections::BTreeMap::new();
    for design in std::collections::BTreeSet::from_iter(case.ratios.iter().flat_map(|&(_, ours, peer, _)| [ours, peer]))
    {
        // Each has a database of its own, so that the peers have no triggers.
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE of_{design}"))).execute(&admin).await.unwrap();
        let url = postgres.postgres_url(&format!("of_{design}"));
        let pool = PgPool::connect(&url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(forum::schema())).execute(&pool).await.unwrap();
        pool.close().await;
        let running = Running::start(design, case.processes, &url, &format!("redis://127.0.0.1:{}", redis.port)).await;
        designs.insert(design, (running, Vec::new()));
    }
    // They take turns, so that a slow minute of the machine's falls on all.
    for _ in 0..ROUNDS {
        for (running, rounds) in designs.values_mut() {
            rounds.push(measure(running, &admin, [&postgres, &redis], case.percent_writes).await);
        }
    }

    println!("\n# {}% writes, {} processes", case.percent_writes, case.processes);
    println!(
        "#           requests/s    p50 µs    p99 µs statements missed own  service  servers (processor µs, over the writes)"
    );
    for (design, (_, rounds)) in &mut designs {
        rounds.sort_by(|a, b| a.requests_a_second.total_cmp(&b.requests_a_second));
        let (median, all) =
            (&rounds[ROUNDS / 2], Vec::from_iter(rounds.iter().map(|round| round.requests_a_second.round())));
        println!("# {design:<9} {:>10.0} {}  of {all:?}", median.requests_a_second, median.details);
    }
    for &(name, ours, peer, must) in case.ratios {
        let (ours, peer) = (&designs[ours].1, &designs[peer].1);
        assert!(ours.iter().all(|round| round.missed == 0), "a read of {name} missed its own write");
        let ratio = ours[ROUNDS / 2].requests_a_second / peer[ROUNDS / 2].requests_a_second;
        let verdict =
            must.map(|must| format!("  # must be {must} or more{}", if ratio < must { ": MISSED" } else { "" }));
        println!("{name} {ratio:.2}{}", verdict.unwrap_or_default());
    }
}

#[tokio::main]
async fn main() {
    if let Ok(settings) = std::env::var(CHILD) {
        return be_child(&settings).await;
    }
    let asked = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    for case in CASES.iter().filter(|case| asked.is_empty() || asked.iter().any(|name| name == case.name)) {
        run_case(case).await;
    }
}
