//! Starts the replicas, inflicts the faults, and gives the verdict.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowstore::Database;
use parking_lot::Mutex;

use crate::oracle::{Count, oracle_tables};
use crate::plain_sql::PlainSql;
use crate::process::Process;
use crate::servers::Server;
use crate::tally::{Tally, verdict};
use crate::{Failure, Role, Settings, Via};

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
