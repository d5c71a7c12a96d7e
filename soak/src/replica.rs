//! A child process that reads, subscribes to and perhaps writes the two stores.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use flowstore::codec::Json;
use flowstore::sql::SqlStore;
use flowstore::{Database, Health, StoreEvent, Subscription, ViewEvent};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::faults::Fault;
use crate::heard::Heard;
use crate::ledger::Ledger;
use crate::observed::{Observed, in_view};
use crate::oracle::{ADOPTED, Count, Slot, Truth, contents_of, now};
use crate::orders::{Marker, Order, Orders, RECOVERY_TIME, report};
use crate::plain_sql::PlainSql;
use crate::round::Round;
use crate::writes::Writer;
use crate::{Failure, KEYS, PATIENCE, Role, Settings, comes_true, relay, retry};

struct Replica<DB: PlainSql> {
    settings: Settings,
    db: Database<DB>,
    stores: [SqlStore<i64, Count, DB>; 2],
    observed: [Mutex<Observed>; 2],
    ledger: Ledger<DB>,
    round: Round,
    /// The stores' hits, evictions and repairs that the supervisor has been told of.
    reported: Mutex<[u64; 3]>,
    paused: AtomicBool,
}

pub async fn run<DB: PlainSql>(settings: Settings, role: Role) -> Result<(), Failure> {
    let mut random = fastrand::Rng::with_seed(settings.seed);
    let replica = Replica::<DB>::open(settings).await?;
    let (mut orders, mut tasks) = (Orders::new(), JoinSet::new());
    while let Some(order) = orders.next().await? {
        match order {
            Order::Run { fault, writes } => {
                for observed in &replica.observed {
                    observed.lock().heard.restoring = fault.is_some_and(Fault::restores);
                }
                replica.round.set(fault);
                replica.paused.store(false, SeqCst);
                tasks.spawn(Arc::clone(&replica).use_ledger(random.fork(), writes && role == Role::Writer, fault));
                tasks.spawn(Arc::clone(&replica).read(random.fork()));
                for _ in 0..if writes && role == Role::Writer { 2 } else { 0 } {
                    tasks.spawn(Arc::clone(&replica).write(random.fork(), fault));
                }
            }
            Order::Flood => drop(tasks.spawn(Arc::clone(&replica).flood())),
            Order::Recover(marker) => {
                let recovered = tokio::time::timeout(RECOVERY_TIME, retry(async || replica.probe(&marker).await)).await;
                report("hangs", u64::from(!matches!(recovered, Ok(Ok(())))));
            }
            Order::Notice => report("hangs", u64::from(!comes_true(async || replica.has_noticed().await).await?)),
            Order::Pause => {
                replica.paused.store(true, SeqCst);
                std::mem::take(&mut tasks).join_all().await;
            }
            Order::Compare(marker) => replica.compare(&marker).await?,
        }
    }
    Ok(())
}

impl<DB: PlainSql> Replica<DB> {
    async fn open(settings: Settings) -> Result<Arc<Self>, Failure> {
        let db = Database::<DB>::connect(&settings.url).await?;
        let (names, period) = (settings.store_names(), Duration::from_millis(100));
        let mut managed = db.store(&names[0]).max_capacity(8).buffered_commits(100_000).verify_every(period, 8);
        // With a maximum age, a stale entry could go before it is found.
        let mut adopted =
            db.adopt(&names[1]).max_age(None).max_capacity(8).buffered_commits(100_000).verify_every(period, 8);
        if let Some(url) = &settings.broker {
            let broker = relay::connect(url).await?;
            managed = managed.follow(broker.feed(&names[0], Json).await?);
            adopted = adopted.follow(broker.feed(&names[1], Json).await?);
        }
        let stores = [managed.open().await?, SqlStore::<_, _, DB>::clone(&*adopted.open().await?)];
        while stores.iter().any(|store| store.status().health() != Health::Live) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let (observed, reported, paused) = Default::default();
        let round = Round::default();
        let ledger = Ledger::open(&db, &settings, round.clone()).await?;
        let replica = Arc::new(Self { settings, db, stores, observed, ledger, round, reported, paused });
        for (place, store) in replica.stores.iter().enumerate() {
            let events = store.subscribe();
            replica.observed[place].lock().heard = Heard::starting_now();
            tokio::spawn(Arc::clone(&replica).subscribe(place, events));
            tokio::spawn(Arc::clone(&replica).mirror(place, store.view(|_, count| in_view(count.n))));
        }
        Ok(replica)
    }

    async fn subscribe(self: Arc<Self>, store: usize, mut events: Subscription<i64, Count>) {
        while let Some(event) = events.next().await {
            self.observed[store].lock().hear(&event);
            report("resets", u64::from(matches!(event, StoreEvent::Lagged | StoreEvent::Reset)));
        }
    }

    async fn mirror(
        self: Arc<Self>,
        store: usize,
        mut view: impl Stream<Item = flowstore::Result<ViewEvent<i64, Count>>> + Unpin,
    ) {
        while let Some(event) = view.next().await {
            // After an error the view starts over by itself.
            if let Some(event) = self.round.answer(event) {
                self.observed[store].lock().mirror(event);
            }
        }
    }

    async fn check_read(&self, (store, key): Slot) {
        let floor = self.observed[store].lock().floor(key);
        if let Some(Some(entry)) = self.round.answer(self.stores[store].get_versioned(&key).await) {
            self.observed[store].lock().check_read(key, entry.version(), floor);
        }
    }

    async fn read(self: Arc<Self>, mut random: fastrand::Rng) {
        while !self.paused.load(SeqCst) {
            for _ in 0..10 {
                let slots: Vec<Slot> = (0..10).map(|_| (random.usize(..2), random.i64(0..KEYS))).collect();
                futures::future::join_all(slots.into_iter().map(|slot| self.check_read(slot))).await;
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            report("reads", 100);
            self.report_stats();
        }
    }

    fn may_fail_with(&self, write: &flowstore::Error) -> bool {
        let names_damage = ["column", "trigger"].iter().any(|word| write.to_string().contains(word));
        write.is_retryable() || write.is_outcome_unknown() || names_damage && self.round.is(Fault::damages_capture)
    }

    async fn use_ledger(self: Arc<Self>, mut random: fastrand::Rng, writes: bool, fault: Option<Fault>) {
        while !self.paused.load(SeqCst) {
            if writes
                && random.u8(..3) == 0
                && let Err(error) = self.ledger.write(&mut random, fault == Some(Fault::Silence)).await
                && !self.may_fail_with(&error)
            {
                eprintln!("a transfer failed for good: {error}");
                report("unexpected errors", 1);
            }
            self.ledger.read(Ledger::<DB>::pick_team(&mut random)).await;
            tokio::time::sleep(Duration::from_millis(30)).await;
        }
    }

    async fn flood(self: Arc<Self>) {
        let never_cached = -now();
        let keys = Vec::from_iter(
            (0..2 * self.db.pool().options().get_max_connections()).map(|n| never_cached - i64::from(n)),
        );
        futures::future::join_all(keys.iter().map(|key| self.stores[ADOPTED].get(key))).await;
    }

    fn report_stats(&self) {
        let mut reported = self.reported.lock();
        let [first, second] = self.stores.each_ref().map(|store| store.stats());
        let totals = [first.hits + second.hits, first.evictions + second.evictions, first.repairs + second.repairs];
        for (place, what) in ["cache hits", "evictions", "repairs"].into_iter().enumerate() {
            report(what, totals[place] - std::mem::replace(&mut reported[place], totals[place]));
        }
    }

    fn writer(&self, random: fastrand::Rng, may_go_silent: bool) -> Writer<'_, DB> {
        Writer { db: &self.db, stores: &self.stores, settings: &self.settings, random, may_go_silent }
    }

    async fn write(self: Arc<Self>, random: fastrand::Rng, fault: Option<Fault>) {
        let mut writer = self.writer(random, fault == Some(Fault::Silence));
        let may_go_unlogged = |store: usize| store == ADOPTED && fault.is_some_and(Fault::damages_capture);
        while !self.paused.load(SeqCst) {
            let epochs = self.observed.each_ref().map(|observed| observed.lock().heard.epoch);
            match writer.transact().await {
                Ok(None) => {}
                Ok(Some((receipt, slots))) => {
                    report("commits", 1);
                    for (store, key) in slots {
                        let version = self.stores[store].version_in(&receipt, &key);
                        // Until the triggers are repaired, a write is logged as a reset, or not at all.
                        report("lost changes", u64::from(version.is_none() && !may_go_unlogged(store)));
                        if let (Some(version), mut observed) = (version, self.observed[store].lock())
                            && observed.heard.epoch == epochs[store]
                        {
                            observed.raise(key, version);
                        }
                        self.check_read((store, key)).await;
                    }
                }
                Err(error) if self.may_fail_with(&error) => {}
                Err(error) => {
                    eprintln!("a write failed for good: {error}");
                    report("unexpected errors", 1);
                }
            }
            // SQLite's lock is not fair between processes.
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// Follows, loads and writes, with no timeout but the library's.
    async fn probe(&self, marker: &Marker) -> Result<(), Failure> {
        for store in &self.stores {
            store.wait_for(&marker.receipt, PATIENCE).await?;
            let never_cached = -marker.n;
            store.get(&never_cached).await?;
        }
        self.writer(fastrand::Rng::with_seed(self.settings.seed), true).commit_one().await?;
        Ok(())
    }

    async fn has_noticed(&self) -> Result<bool, Failure> {
        let (store, truth) = (&self.stores[ADOPTED], &Truth::read(&self.db, &self.settings).await?[ADOPTED]);
        // The view shows it best, since nothing is evicted from that. With no triggers, health must tell instead.
        let shows_it =
            store.status().health() != Health::Live || self.observed[ADOPTED].lock().stale_keys_in_view(truth) == 0;
        Ok(shows_it && truth.stale_keys_in(&contents_of(store).await?) == 0 && self.ledger.stale_keys().await? == 0)
    }

    async fn compare(&self, marker: &Marker) -> Result<(), Failure> {
        let truths = Truth::read(&self.db, &self.settings).await?;
        let is_behind_kafka = self.settings.broker.as_ref().is_some_and(|url| url.starts_with("kafka:"));
        for ((store, observed), truth) in self.stores.iter().zip(&self.observed).zip(&truths) {
            store.wait_for(&marker.receipt, PATIENCE).await?;
            report("stale keys", truth.stale_keys_in(&contents_of(store).await?));

            // Views and subscribers take their events on tasks, a little later than the cache.
            let errors = || {
                let mut errors = observed.lock().errors(truth);
                // Kafka spreads a commit over partitions.
                errors.retain(|(what, _)| !(is_behind_kafka && *what == "split commits"));
                errors.push(("unhealthy stores", u64::from(store.status().health() != Health::Live)));
                errors
            };
            comes_true(async || Ok(errors().iter().all(|(_, count)| *count == 0))).await?;
            errors().into_iter().for_each(|(what, count)| report(what, count));
            observed.lock().end_round();
        }
        self.report_stats();
        self.round.set(None);
        self.ledger.compare().await
    }
}
