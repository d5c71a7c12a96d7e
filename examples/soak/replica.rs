//! A child process. It reports counts on standard output, and takes orders on standard input.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use flowstore::codec::Json;
use flowstore::relay::{Broker, Relay, async_nats};
use flowstore::sql::SqlStore;
use flowstore::{Database, Health, StoreEvent, Subscription, Version, ViewEvent};
use futures::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::oracle::{Count, Slot};
use crate::orders::report;
use crate::plain_sql::PlainSql;
use crate::writes::Writer;
use crate::{Failure, KEYS, Role, Settings};

const PATIENCE: Duration = Duration::from_secs(60);

fn in_view(count: &Count) -> bool {
    count.n % 3 != 0
}

#[derive(Default)]
struct Observed {
    /// The newest version that a read, a delta or a commit has shown.
    floors: HashMap<Slot, Version>,
    upserts: HashSet<(Slot, i64)>,
    removals: HashMap<Slot, HashSet<Version>>,
    /// Each counter at the start or at the last gap. Earlier changes need not have been heard.
    excused: HashMap<Slot, i64>,
    views: [BTreeMap<i64, i64>; 2],
}

struct Replica<DB: PlainSql> {
    settings: Settings,
    db: Database<DB>,
    stores: [SqlStore<i64, Count, DB>; 2],
    observed: Mutex<Observed>,
    stopping: AtomicBool,
}

pub async fn run<DB: PlainSql>(settings: Settings, role: Role) -> Result<(), Failure> {
    let db = Database::<DB>::connect(&settings.url).await?;
    let mut orders = BufReader::new(tokio::io::stdin()).lines();
    let broker = match &settings.broker {
        Some(url) => {
            let client = async_nats::ConnectOptions::new().retry_on_initial_connect().connect(url).await?;
            Some(Broker::nats(async_nats::jetstream::new(client)))
        }
        None => None,
    };
    let names = ["managed", "adopted"].map(|part| settings.name(part));
    if let (Role::Relay, Some(broker)) = (role, &broker) {
        let relay = Relay::new(&db, broker).name(settings.name("relay")).lease(Duration::from_secs(1));
        return tokio::select! {
            ended = names.iter().fold(relay, Relay::store).run() => Ok(ended?),
            _ = orders.next_line() => Ok(()),
        };
    }

    let period = Duration::from_millis(100);
    let mut managed = db.store(&names[0]).max_capacity(8).buffered_commits(100_000).verify_every(period, 8);
    let mut adopted = db.adopt(&names[1]).max_capacity(8).buffered_commits(100_000).verify_every(period, 8);
    if let Some(broker) = &broker {
        managed = managed.follow(broker.feed(&names[0], Json).await?);
        adopted = adopted.follow(broker.feed(&names[1], Json).await?);
    }
    let stores = [managed.open().await?, SqlStore::<_, _, DB>::clone(&*adopted.open().await?)];
    while stores.iter().any(|store| store.status().health() != Health::Live) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let replica =
        Arc::new(Replica { settings, db, stores, observed: Mutex::default(), stopping: AtomicBool::new(false) });
    for (place, store) in replica.stores.iter().enumerate() {
        let events = store.subscribe();
        replica.excuse_until_now(place).await;
        tokio::spawn(Arc::clone(&replica).subscribe(place, events));
        tokio::spawn(Arc::clone(&replica).mirror(place, store.view(|_, count| in_view(count))));
    }
    let reading = tokio::spawn(Arc::clone(&replica).read());
    let writing =
        (0..if role == Role::Writer { 2 } else { 0 }).map(|task| tokio::spawn(Arc::clone(&replica).write(task)));
    let writing: Vec<_> = writing.collect();
    report("started", 1);

    orders.next_line().await?;
    replica.stopping.store(true, SeqCst);
    futures::future::try_join_all(writing.into_iter().chain([reading])).await?;
    report("stopped", 1);
    let receipt = orders.next_line().await?.ok_or("the supervisor is gone")?.parse()?;
    for store in &replica.stores {
        store.wait_for(&receipt, PATIENCE).await?;
    }
    replica.compare().await?;
    report("compared", 1);
    Ok(())
}

impl<DB: PlainSql> Replica<DB> {
    fn raise(&self, slot: Slot, version: Version) {
        self.observed.lock().floors.entry(slot).and_modify(|floor| *floor = version.max(*floor)).or_insert(version);
    }

    /// Rows of store, key, count, and whether the key was then present.
    async fn oracle(&self, table: &str) -> Vec<(Slot, i64, bool)> {
        let select = format!("SELECT store, id, n, present FROM {}", self.settings.name(table));
        loop {
            if let Ok(rows) = async { DB::run(&mut *self.db.pool().acquire().await?, &select).await }.await {
                return rows.iter().map(|row| ((row[0] as usize, row[1]), row[2], row[3] == 1)).collect();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn excuse_until_now(&self, store: usize) {
        let counters = self.oracle("counters").await.into_iter().filter(|(slot, ..)| slot.0 == store);
        self.observed.lock().excused.extend(counters.map(|(slot, n, _)| (slot, n)));
    }

    async fn subscribe(self: Arc<Self>, store: usize, mut events: Subscription<i64, Count>) {
        while let Some(event) = events.next().await {
            match event {
                StoreEvent::Commit(commit) => commit.deltas().iter().for_each(|delta| {
                    let slot = (store, *delta.key());
                    self.raise(slot, delta.version());
                    let mut observed = self.observed.lock();
                    match delta.value() {
                        Some(count) => observed.upserts.insert((slot, count.n)),
                        None => observed.removals.entry(slot).or_default().insert(delta.version()),
                    };
                }),
                StoreEvent::Checkpoint(_) => {}
                _ => {
                    report("resets", 1);
                    self.excuse_until_now(store).await;
                }
            }
        }
    }

    async fn mirror(
        self: Arc<Self>,
        store: usize,
        mut view: impl Stream<Item = flowstore::Result<ViewEvent<i64, Count>>> + Unpin,
    ) {
        while let Some(event) = view.next().await {
            let copy = &mut self.observed.lock().views[store];
            match event {
                Ok(ViewEvent::Reset) => copy.clear(),
                Ok(ViewEvent::Delta(delta)) => drop(match delta.value() {
                    Some(count) => copy.insert(*delta.key(), count.n),
                    None => copy.remove(delta.key()),
                }),
                _ => {}
            }
        }
    }

    async fn check_read(&self, slot: Slot) {
        let floor = self.observed.lock().floors.get(&slot).copied();
        if let Ok(Some(entry)) = self.stores[slot.0].get_versioned(&slot.1).await {
            report("backwards reads", u64::from(Some(entry.version()) < floor));
            self.raise(slot, entry.version());
        }
    }

    async fn read(self: Arc<Self>) {
        let (mut random, mut reported) = (fastrand::Rng::with_seed(self.settings.seed), [0; 3]);
        while !self.stopping.load(SeqCst) {
            for _ in 0..10 {
                let slots: Vec<Slot> = (0..10).map(|_| (random.usize(..2), random.i64(0..KEYS))).collect();
                futures::future::join_all(slots.into_iter().map(|slot| self.check_read(slot))).await;
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
            report("reads", 100);
            let [first, second] = self.stores.each_ref().map(|store| store.stats());
            let totals = [first.hits + second.hits, first.evictions + second.evictions, first.repairs + second.repairs];
            for ((what, total), before) in
                ["cache hits", "evictions", "stale keys"].into_iter().zip(totals).zip(&mut reported)
            {
                report(what, total - std::mem::replace(before, total));
            }
        }
    }

    async fn write(self: Arc<Self>, task: u64) {
        let random = fastrand::Rng::with_seed(self.settings.seed ^ (task + 1) << 32);
        let mut writer = Writer { db: &self.db, stores: &self.stores, settings: &self.settings, random };
        while !self.stopping.load(SeqCst) {
            match writer.transact().await {
                Ok(None) => {}
                Ok(Some((receipt, slots))) => {
                    report("commits", 1);
                    for slot in slots {
                        match self.stores[slot.0].version_in(&receipt, &slot.1) {
                            Some(version) => self.raise(slot, version),
                            None => report("lost changes", 1),
                        }
                        self.check_read(slot).await;
                    }
                }
                Err(error) if error.is_retryable() || error.is_outcome_unknown() => {}
                Err(error) => {
                    eprintln!("a write failed for good: {error}");
                    report("unexpected errors", 1);
                }
            }
            // SQLite's lock is not fair between processes.
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    async fn compare(&self) -> Result<(), Failure> {
        let (counters, history) = (self.oracle("counters").await, self.oracle("history").await);
        // Those in the cache first, before loads of the others can evict them.
        let mut found = Vec::new();
        for (place, store) in self.stores.iter().enumerate() {
            let keys: Vec<i64> = (0..KEYS).collect();
            found.push(store.get_many(&keys).await.into_iter().collect::<Result<Vec<_>, _>>()?);
            report("stale keys", u64::from(self.stores[place].status().health() != Health::Live));
        }
        let mut views = [BTreeMap::new(), BTreeMap::new()];
        for &((store, id), n, present) in &counters {
            let truth = present.then_some(Count { n });
            report("stale keys", u64::from(found[store][id as usize].as_deref() != truth.as_ref()));
            views[store].extend(truth.filter(in_view).map(|count| (id, count.n)));
        }

        // Views and subscribers take their events on tasks, a little later than the cache.
        let started = std::time::Instant::now();
        while (self.observed.lock().views != views || self.unheard(&history) > 0) && started.elapsed() < PATIENCE / 4 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        let copies = self.observed.lock().views.clone();
        let differing = counters.iter().filter(|((store, id), ..)| copies[*store].get(id) != views[*store].get(id));
        report("stale keys", differing.count() as u64);
        report("lost changes", self.unheard(&history));
        let observed = self.observed.lock();
        let committed: HashSet<(Slot, i64)> =
            history.iter().filter(|(.., present)| *present).map(|(slot, n, _)| (*slot, *n)).collect();
        report("uncommitted deltas", observed.upserts.difference(&committed).count() as u64);
        Ok(())
    }

    fn unheard(&self, history: &[(Slot, i64, bool)]) -> u64 {
        let observed = self.observed.lock();
        let (mut unheard, mut removals) = (0, HashMap::<Slot, usize>::new());
        for &(slot, n, present) in history.iter().filter(|(slot, n, _)| *n > observed.excused[slot]) {
            if present {
                unheard += usize::from(!observed.upserts.contains(&(slot, n)));
            } else {
                *removals.entry(slot).or_default() += 1;
            }
        }
        let heard = |slot| observed.removals.get(slot).map_or(0, HashSet::len);
        (unheard + removals.iter().map(|(slot, made)| made.saturating_sub(heard(slot))).sum::<usize>()) as u64
    }
}
