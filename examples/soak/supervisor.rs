//! Starts the replicas, inflicts the faults, and gives the verdict.

use std::collections::BTreeMap;
use std::process::{ExitCode, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowstore::Database;
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::plain_sql::PlainSql;
use crate::servers::Server;
use crate::writes::{Count, oracle_tables};
use crate::{Failure, Role, Settings, Via};

const MUST_BE_ZERO: [&str; 6] =
    ["stale keys", "backwards reads", "lost changes", "uncommitted deltas", "unprovoked resets", "unexpected errors"];

#[derive(Default)]
struct Tally {
    counts: BTreeMap<String, u64>,
    /// Only the death of the broker can lose messages, and so provoke a reset.
    broker_killed_at: Option<Instant>,
}

impl Tally {
    fn add(&mut self, what: &str, count: u64) {
        let provoked = self.broker_killed_at.is_some_and(|at| at.elapsed() < Duration::from_secs(15));
        *self
            .counts
            .entry(if what == "resets" && !provoked { "unprovoked resets" } else { what }.into())
            .or_default() += count;
    }
}

struct Process {
    role: Role,
    child: Child,
    stages: mpsc::UnboundedReceiver<()>,
    started: bool,
}

impl Process {
    fn start(settings: &Settings, role: Role, seed: u64, tally: &Arc<Mutex<Tally>>) -> Result<Self, Failure> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--url", &settings.url, "--run", &settings.run.to_string(), "--seed", &seed.to_string()]);
        command
            .args(["--role", &format!("{role:?}").to_lowercase()])
            .args(settings.broker.iter().flat_map(|url| ["--broker", url]));
        // The name lets the supervisor cut these connections and no others.
        let mut child = command
            .env("PGAPPNAME", settings.name("child"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let ((reached, stages), tally) = (mpsc::unbounded_channel(), Arc::clone(tally));
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match line.split_once(' ') {
                    Some((_, "started" | "stopped" | "compared")) => drop(reached.send(())),
                    Some((count, what)) => tally.lock().add(what, count.parse().unwrap_or(1)),
                    None => {}
                }
            }
        });
        Ok(Self { role, child, stages, started: false })
    }

    async fn next_stage(&mut self) -> Result<(), Failure> {
        self.started = true;
        let reached = tokio::time::timeout(Duration::from_secs(120), self.stages.recv()).await;
        reached.ok().flatten().ok_or_else(|| format!("a {:?} died or hung", self.role).into())
    }

    async fn order(&mut self, line: &str) -> Result<(), Failure> {
        Ok(self.child.stdin.as_mut().ok_or("no input")?.write_all(format!("{line}\n").as_bytes()).await?)
    }
}

pub async fn run<DB: PlainSql>(mut settings: Settings) -> Result<ExitCode, Failure> {
    let db = Database::<DB>::connect(&settings.url).await?;
    let sql = async |sql: &str| DB::run(&mut *db.pool().acquire().await?, sql).await;
    sql(&oracle_tables(&settings)).await?;
    db.adopt::<i64, Count>(&settings.name("adopted")).open().await?;
    let marker = db.store::<i64, Count>(&settings.name("marker")).open().await?;
    let mut broker = (settings.via == Via::Nats).then(Server::nats);
    settings.broker = broker.as_ref().map(Server::nats_url);

    let (tally, mut random) = (Arc::<Mutex<Tally>>::default(), fastrand::Rng::with_seed(settings.seed));
    let mut seeds = random.fork();
    let mut start = |role| Process::start(&settings, role, seeds.u64(..), &tally);
    let mut relays = broker.iter().flat_map(|_| [Role::Relay; 2]).map(&mut start).collect::<Result<Vec<_>, _>>()?;
    let mut replicas = Vec::new();
    for role in [Role::Follower, Role::Follower, Role::Writer, Role::Writer, Role::Writer] {
        replicas.push(start(role)?);
    }
    for replica in &mut replicas {
        replica.next_stage().await?;
    }

    let mut faults = vec!["killed writers"];
    faults.extend((DB::NAME != "SQLite").then_some("terminated backends"));
    faults.extend(broker.iter().flat_map(|_| ["killed relays", "killed writers", "broker restarts"]));
    let deadline = Instant::now() + Duration::from_secs(settings.seconds);
    for fault in faults.iter().cycle().take_while(|_| Instant::now() < deadline) {
        tokio::time::sleep(Duration::from_millis(random.u64(300..900))).await;
        let mut count = 1;
        match (*fault, &mut broker) {
            // Replacing a process drops the old one, which sends it SIGKILL. One writer lives throughout.
            ("killed writers", _) => replicas[random.usize(3..5)] = start(Role::Writer)?,
            ("killed relays", _) => relays[random.usize(..2)] = start(Role::Relay)?,
            ("broker restarts", Some(broker)) => {
                tally.lock().broker_killed_at = Some(Instant::now());
                broker.stop();
                broker.start();
                tokio::time::sleep(Duration::from_secs(2)).await;
            }
            _ => {
                let ours = format!("application_name = '{}' AND random() < 0.3", settings.name("child"));
                count = sql(&format!("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE {ours}"))
                    .await?[0][0] as u64;
            }
        }
        tally.lock().add(fault, count);
    }

    // A process that a fault hit as it started up has given up, as a service would.
    for replica in &mut replicas {
        if !replica.started && replica.next_stage().await.is_err() {
            *replica = start(replica.role)?;
            replica.next_stage().await?;
        }
    }
    for relay in &mut relays {
        if relay.child.try_wait()?.is_some() {
            *relay = start(Role::Relay)?;
        }
    }
    for replica in &mut replicas {
        replica.order("stop").await?;
    }
    for replica in &mut replicas {
        replica.next_stage().await?;
    }
    // Waits for the locks of commits that were cancelled and are still finishing.
    let mut last = db.begin().await?;
    DB::run(last.connection(), &format!("UPDATE {} SET n = n", settings.name("counters"))).await?;
    marker.put(&mut last, &0, Count { n: 0 }).await?;
    let receipt = last.commit().await?.to_string();
    for replica in &mut replicas {
        replica.order(&receipt).await?;
    }
    for replica in &mut replicas {
        replica.next_stage().await?;
    }

    let counts = std::mem::take(&mut tally.lock().counts);
    Ok(verdict(&counts, &faults))
}

fn verdict(counts: &BTreeMap<String, u64>, faults: &[&str]) -> ExitCode {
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
