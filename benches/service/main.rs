//! A forum's workload on PostgreSQL, from two processes: flowstore against no cache, Redis and Moka.
//!
//! It prints a table for each share of writes, and then `NAME RATIO` lines. It needs `redis-server`.
//! Arguments are other shares of writes to run, in percent.

mod bound;
mod clients;
mod forum;
mod ours;
mod peers;
#[path = "../../tests/support/servers.rs"]
mod servers;
#[path = "../support/zipf.rs"]
mod zipf;

use std::process::Stdio;
use std::time::Duration;

use clients::{CLIENTS, Counts, Run};
use flowstore::sqlx::postgres::PgPoolOptions;
use flowstore::sqlx::{self, AssertSqlSafe, PgPool};
use ours::{Flowstore, Style};
use servers::Server;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

/// Holds the service's name, its process's number, its servers' URLs and a place for sockets, in a child.
const CHILD: &str = "FLOWSTORE_BENCH_SERVICE";
/// The ratios are those of the first, over each of the last three.
const SERVICES: [&str; 8] = ["flowstore", "catch_up", "indexes", "bound_adopted", "bound", "sql", "redis", "ttl"];

const TIME_TO_LIVE: Duration = Duration::from_secs(5);
/// As long as Moka's entries live, so that its misses count in full.
const TIME: Duration = TIME_TO_LIVE;
const WARM_UP: Duration = Duration::from_secs(1);

async fn be_child(settings: &str) {
    let [service, process, postgres, redis, sockets] = settings.splitn(5, ' ').collect::<Vec<_>>()[..] else {
        panic!("{settings}")
    };
    let (pool, process) =
        (PgPoolOptions::new().max_connections(2 * CLIENTS).connect(postgres).await.unwrap(), process.parse().unwrap());
    match service {
        "flowstore" => clients::serve(Flowstore::open(pool, Style::Derived).await.unwrap(), process).await,
        "catch_up" => clients::serve(Flowstore::open(pool, Style::CatchUp).await.unwrap(), process).await,
        "indexes" => clients::serve(Flowstore::open(pool, Style::Indexes).await.unwrap(), process).await,
        "sql" => clients::serve(peers::Sql(pool), process).await,
        "ttl" => clients::serve(peers::InMemory::new(pool, Some(TIME_TO_LIVE)), process).await,
        "bound" | "bound_adopted" => clients::serve(bound::Bound::new(pool, process, sockets), process).await,
        _ => {
            let client = redis::Client::open(redis).unwrap();
            let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None);
            let connection = client.get_multiplexed_async_connection_with_config(&patient).await.unwrap();
            clients::serve(peers::Redis(pool, connection), process).await;
        }
    }
}

/// A service's two processes.
struct Running(Vec<(Child, Lines<BufReader<ChildStdout>>)>);

impl Running {
    async fn start(service: &str, postgres: &str, redis: &str, sockets: &str) -> Self {
        let start = |process| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .env(CHILD, format!("{service} {process} {postgres} {redis} {sockets}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            let mut child = command.kill_on_drop(true).spawn().unwrap();
            let answers = BufReader::new(child.stdout.take().unwrap()).lines();
            (child, answers)
        };
        let mut running = Self((0..2).map(start).collect());
        for (_, answers) in &mut running.0 {
            answers.next_line().await.unwrap().unwrap();
        }
        running
    }

    async fn run(&mut self, run: Run) -> Counts {
        for (child, _) in &mut self.0 {
            child.stdin.as_mut().unwrap().write_all(format!("{}\n", serde_json::json!(run)).as_bytes()).await.unwrap();
        }
        let mut counts = Counts::default();
        for (_, answers) in &mut self.0 {
            counts = counts.add(serde_json::from_str(&answers.next_line().await.unwrap().unwrap()).unwrap());
        }
        counts
    }
}

/// Gives requests a second, and the table's row.
async fn measure(running: &mut Running, admin: &PgPool, percent: u32) -> (f64, String) {
    let write_share = f64::from(percent) / 100.0;
    running.run(Run { write_share, time: WARM_UP }).await;
    sqlx::raw_sql("SELECT pg_stat_statements_reset()").execute(admin).await.unwrap();
    let Counts { reads, missed, mut times } = running.run(Run { write_share, time: TIME }).await;
    let statements: f64 =
        sqlx::query_scalar("SELECT sum(calls)::float8 FROM pg_stat_statements").fetch_one(admin).await.unwrap();
    times.sort_unstable();
    let (requests, micros) =
        (times.len() as f64, |percentile: usize| times[times.len() * percentile / 100] as f64 / 1000.0);
    let (rate, missed) = (requests / TIME.as_secs_f64(), 100.0 * missed as f64 / reads as f64);
    (
        rate,
        format!("{rate:>10.0} {:>9.1} {:>9.0} {:>10.2} {missed:>8.2}%", micros(50), micros(99), statements / requests),
    )
}

/// Where the ratio falls through 1, between the two nearest shares.
fn break_even(shares: &[u32], ratios: &[f64]) -> String {
    match ratios.iter().position(|ratio| *ratio < 1.0) {
        None => format!("above {}%", shares[shares.len() - 1]),
        Some(0) => format!("below {}%", shares[0]),
        Some(lost) => {
            let part = ratios[lost - 1].ln() / (ratios[lost - 1] / ratios[lost]).ln();
            format!("about {:.0}%", f64::from(shares[lost - 1]) + part * f64::from(shares[lost] - shares[lost - 1]))
        }
    }
}

#[tokio::main]
async fn main() {
    if let Ok(settings) = std::env::var(CHILD) {
        return be_child(&settings).await;
    }
    let asked: Vec<u32> = std::env::args().filter_map(|argument| argument.parse().ok()).collect();
    let shares = if asked.is_empty() { vec![0, 1, 2, 5, 10, 50] } else { asked };
    let (postgres, redis) =
        (Server::postgres_with(&["fsync=on", "shared_preload_libraries=pg_stat_statements"]), Server::redis());
    let admin = PgPool::connect(&postgres.postgres_url("postgres")).await.unwrap();
    sqlx::raw_sql("CREATE EXTENSION pg_stat_statements").execute(&admin).await.unwrap();

    let mut results = Vec::new();
    for service in SERVICES {
        // Each has a database of its own, so that the peers have no triggers.
        sqlx::raw_sql(AssertSqlSafe(format!("CREATE DATABASE of_{service}"))).execute(&admin).await.unwrap();
        let url = postgres.postgres_url(&format!("of_{service}"));
        let pool = PgPool::connect(&url).await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(forum::schema())).execute(&pool).await.unwrap();
        if service == "bound_adopted" {
            bound::adopt(pool.clone()).await.unwrap();
        }
        pool.close().await;
        let redis_url = format!("redis://127.0.0.1:{}", redis.port);
        let (mut running, mut rows) =
            (Running::start(service, &url, &redis_url, &redis.path(service)).await, Vec::new());
        for share in &shares {
            rows.push(measure(&mut running, &admin, *share).await);
        }
        results.push(rows);
    }

    for (place, share) in shares.iter().enumerate() {
        println!("\n{share:>2}% writes    requests/s    p50 µs    p99 µs statements missed own");
        SERVICES.iter().zip(&results).for_each(|(service, rows)| println!("{service:<13} {}", rows[place].1));
    }
    for (peer, rows) in SERVICES.iter().zip(&results).skip(SERVICES.len() - 3) {
        let ratios: Vec<f64> = results[0].iter().zip(rows).map(|(ours, theirs)| ours.0 / theirs.0).collect();
        println!(
            "\n# against {peer}, flowstore stops winning at a share of writes of {}",
            break_even(&shares, &ratios)
        );
        for (share, ratio) in shares.iter().zip(ratios) {
            let suffix = if *share == 5 { String::new() } else { format!("_at_{share}") };
            println!("service_vs_{peer}{suffix} {ratio:.2}");
        }
    }
}
