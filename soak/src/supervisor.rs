//! Starts the children, and takes them through the rounds.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowstore::Database;
use flowstore::sql::SqlStore;
use parking_lot::Mutex;

use crate::faults::{Fault, round_label};
use crate::oracle::{self, Count};
use crate::orders::{Marker, Order};
use crate::plain_sql::PlainSql;
use crate::process::Process;
use crate::servers::Server;
use crate::tally::Tally;
use crate::throwaway::Throwaway;
use crate::{Failure, PATIENCE, Role, Settings, ledger, relay, retry};

pub struct Supervisor<DB: PlainSql> {
    /// First, so that they are gone before their servers.
    pub children: Vec<Process>,
    /// As the children get them.
    pub settings: Settings,
    pub tally: Arc<Mutex<Tally>>,
    pub random: fastrand::Rng,
    pub broker: Option<Server>,
    pub db: Database<DB>,
    markers: SqlStore<i64, Count, DB>,
    /// What a child that starts now must be told.
    standing_order: Order,
    pub throwaway: Option<Throwaway>,
}

pub async fn run<DB: PlainSql>(settings: Settings) -> Result<ExitCode, Failure> {
    let folder = tempfile::tempdir()?;
    let mut supervisor = Supervisor::<DB>::start(settings, folder.path()).await?;
    let faults = supervisor.possible_faults();
    let outcome = supervisor.run_rounds(&faults).await;
    let verdict = supervisor.tally.lock().verdict(&faults);
    outcome.map(|()| verdict)
}

impl<DB: PlainSql> Supervisor<DB> {
    async fn start(mut settings: Settings, folder: &std::path::Path) -> Result<Self, Failure> {
        let throwaway = Throwaway::start(&settings.url, folder).await;
        let db = Database::<DB>::connect(throwaway.as_ref().map_or(&settings.url, |own| &own.url)).await?;
        DB::run(&mut *db.pool().acquire().await?, &oracle::create_tables(&settings)).await?;
        db.adopt::<i64, Count>(&settings.name("adopted")).open().await?;
        DB::run(&mut *db.pool().acquire().await?, &ledger::create_tables(&settings)).await?;
        for table in ledger::table_names(&settings) {
            db.adopt::<i64, serde_json::Value>(&table).install().await?;
        }
        let markers = db.store(&settings.name("marker")).open().await?;
        let (broker, broker_url) = relay::start_broker(settings.via).unzip();
        settings.broker = broker_url;
        settings.state_file = Some(folder.join("consumer.json"));
        if let Some(own) = &throwaway {
            settings.url.clone_from(&own.children_url);
        }

        let (tally, mut random) = (Arc::<Mutex<Tally>>::default(), fastrand::Rng::with_seed(settings.seed));
        tally.lock().has_broker = broker.is_some();
        let relays = broker.iter().flat_map(|_| [Role::Relay; 2]);
        let roles = relays.chain([Role::Follower; 2]).chain([Role::Writer; 3]).chain([Role::Consumer, Role::Copier]);
        let children = roles.map(|role| Process::start(&settings, role, random.u64(..), &tally));
        let (children, standing_order) = (children.collect::<Result<_, _>>()?, Order::Pause);
        let mut supervisor = Self { children, settings, tally, random, broker, db, markers, standing_order, throwaway };
        supervisor.wait_for_children().await?;
        Ok(supervisor)
    }

    async fn run_rounds(&mut self, faults: &[Fault]) -> Result<(), Failure> {
        let (started, length) = (Instant::now(), Duration::from_secs(self.settings.seconds));
        let (alone, mixed): (Vec<Fault>, Vec<Fault>) = faults.iter().partition(|fault| fault.has_own_round());
        let rounds: Vec<Option<Fault>> = [None].into_iter().chain(alone.into_iter().map(Some)).collect();
        for (number, round) in rounds.iter().cycle().enumerate() {
            if number >= rounds.len() && started.elapsed() >= length {
                break;
            }
            self.tally.lock().round = *round;
            match round {
                Some(fault) => self.inflict(*fault).await?,
                None => self.inflict_in_turn(&mixed, (length / 2).min(Duration::from_secs(20))).await?,
            }
            self.compare().await?;
            eprintln!("{:>6.1} s  finished a round of {}", started.elapsed().as_secs_f64(), round_label(*round));
        }
        Ok(())
    }

    /// Stops the children's reads and writes.
    pub async fn pause(&mut self) -> Result<(), Failure> {
        self.order(Order::Pause).await?;
        // Waits for the locks of commits that were cancelled and are still finishing.
        retry(async || self.sql(&format!("UPDATE {} SET n = n", self.settings.name("counters"))).await).await.map(drop)
    }

    async fn compare(&mut self) -> Result<(), Failure> {
        self.pause().await?;
        self.order(Order::Compare(self.commit_marker().await?)).await?;

        // This keeps comparisons and backups as quick in a long soak as in a short one.
        retry(async || self.sql(&format!("DELETE FROM {}", self.settings.name("history"))).await).await?;
        if self.throwaway.is_some() {
            retry(async || self.db.prune(PATIENCE).await).await?;
        }
        Ok(())
    }

    pub async fn sql(&self, sql: &str) -> Result<Vec<Vec<i64>>, Failure> {
        Ok(DB::run(&mut *self.db.pool().acquire().await?, sql).await?)
    }

    pub async fn commit_marker(&self) -> Result<Marker, Failure> {
        let n = oracle::now();
        let receipt = retry(async || self.db.auto_commit().put(&self.markers, &0, Count { n }).await).await?;
        Ok(Marker { receipt, n })
    }

    /// Gives every child an order, and waits until they have carried it out.
    pub async fn order(&mut self, order: Order) -> Result<(), Failure> {
        self.send(order).await?;
        self.wait_for_children().await
    }

    pub async fn send(&mut self, order: Order) -> Result<(), Failure> {
        for child in &mut self.children {
            child.order(&order).await?;
        }
        self.standing_order = order;
        Ok(())
    }

    async fn wait_for_children(&mut self) -> Result<(), Failure> {
        for place in 0..self.children.len() {
            let child = &mut self.children[place];
            if let Err(failure) = child.finish().await {
                // One that a fault hit as it started up has given up, as a service would.
                if child.started || !child.has_exited().await {
                    return Err(failure);
                }
                self.replace(place).await?;
                self.children[place].finish().await?;
            }
        }
        Ok(())
    }

    /// Sends a child SIGKILL, and starts another in its place.
    pub async fn replace(&mut self, place: usize) -> Result<(), Failure> {
        let child = &mut self.children[place];
        child.kill().await?;
        *child = Process::start(&self.settings, child.role, self.random.u64(..), &self.tally)?;
        child.order(&self.standing_order).await
    }

    pub fn places_of(&self, role: Role) -> Vec<usize> {
        (0..self.children.len()).filter(|place| self.children[*place].role == role).collect()
    }
}
