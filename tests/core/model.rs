//! Random interleavings against an oracle. The seed decides each step; which keys Moka evicts, and
//! the order of a scan, also depend on the hasher.

mod oracle;
mod replica;
mod streams;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use flowstore::memory::MemoryConnection;
use flowstore::{FlowStore, MutableFlowStore, PendingCommit, Result, Transaction, TxContext, Version, Versioned};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, poll};
use tokio::sync::oneshot;
use tokio::time::Instant;

use self::oracle::Oracle;
use self::replica::{LAG, Replica};
use self::streams::{View, Watch};
use crate::rig::{Delta, Deltas, Rig, Then, following, get, run_tasks};

const KEYS: u32 = 12;
/// Longer than any run, since the model holds loads for as long as it likes.
const LOAD_TIMEOUT: Duration = Duration::from_secs(3600);

/// What a run has besides writes, reads, deltas and evictions.
#[derive(Clone, Copy, Default)]
struct Extras {
    streams: bool,
    unknown_outcomes: bool,
    replica: bool,
}

struct Read {
    store: usize,
    key: u32,
    /// The newest version returned or announced before it began.
    floor: Version,
    future: BoxFuture<'static, Result<Option<Versioned<i64>>>>,
    release: Option<oneshot::Sender<Then>>,
}

/// How often the interesting things happened. A run in which they do not proves nothing.
#[derive(Default, Debug)]
struct Seen {
    hits: u64,
    evictions: u64,
    races: u64,
    cancellations: u64,
    rollbacks: u64,
    watch_items: u64,
    view_events: u64,
    unknown_commits: u64,
    unknown_rollbacks: u64,
    reads_ahead_of_replica: u64,
}

struct Model {
    extras: Extras,
    rig: Rig,
    random: fastrand::Rng,
    owner: MutableFlowStore<u32, i64, MemoryConnection>,
    /// The owner's read side, and a consumer.
    stores: [FlowStore<u32, i64>; 2],
    feed: Deltas,
    oracle: Oracle,
    undelivered: Vec<Delta>,
    unreported: Vec<(PendingCommit<MemoryConnection>, Delta)>,
    /// A transaction that the owner has given up on, and that the database has yet to end.
    undecided: Option<(MemoryConnection, Delta)>,
    /// The writes of all such transactions.
    unknown: Vec<Delta>,
    replica: Option<Replica>,
    reads: Vec<Read>,
    watches: Vec<Watch>,
    views: Vec<View>,
    /// Loads of watches and views that have read their row and wait.
    held_loads: Vec<oneshot::Sender<Then>>,
    writes: i64,
}

impl Model {
    fn new(seed: u64, extras: Extras) -> Self {
        let rig = Rig::new();
        let replica = extras.replica.then(Replica::new);
        *rig.loads.replica.lock() = replica.as_ref().map(|replica| replica.table.clone());
        let lag = if extras.replica { LAG } else { Duration::ZERO };
        // `replica_lag` requires a loader that keeps tombstones.
        let forgets = seed.is_multiple_of(2) && !extras.replica;
        let owner = MutableFlowStore::builder(rig.gated(forgets))
            .max_capacity(3)
            .buffered_commits(10_000)
            .replica_lag(lag)
            .load_timeout(LOAD_TIMEOUT)
            .build()
            .unwrap();
        // The small buffer makes the consumer's views merge commits.
        let consumer = rig.builder(forgets).max_capacity(3).buffered_commits(4);
        let (consumer, feed) = following(consumer.replica_lag(lag).load_timeout(LOAD_TIMEOUT));
        Self {
            extras,
            rig,
            random: fastrand::Rng::with_seed(seed),
            stores: [owner.read_only(), consumer],
            owner,
            feed,
            oracle: Oracle::default(),
            undelivered: Vec::new(),
            unreported: Vec::new(),
            undecided: None,
            unknown: Vec::new(),
            replica,
            reads: Vec::new(),
            watches: Vec::new(),
            views: Vec::new(),
            held_loads: Vec::new(),
            writes: 0,
        }
    }

    fn pick<T>(random: &mut fastrand::Rng, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(random.usize(..items.len())))
    }

    async fn write(&mut self, seen: &mut Seen) {
        // It holds the database's one write lock.
        self.decide(seen).await;
        let (key, mut connection) = (self.random.u32(..KEYS), self.rig.db.transaction());
        let mut tx = TxContext::borrowed(&mut connection);
        self.writes += 1;
        let delta = if self.random.u8(..3) == 0 {
            Delta::Removed { key, version: self.owner.remove(&mut tx, &key).await.unwrap().version().unwrap() }
        } else {
            let version = self.owner.put(&mut tx, &key, self.writes).await.unwrap().version().unwrap();
            Delta::Upsert { key, value: Arc::new(self.writes), version }
        };
        let pending = tx.prepare().await.unwrap();
        if self.random.u8(..5) == 0 {
            seen.rollbacks += 1;
            return pending.rolled_back();
        }
        if self.extras.unknown_outcomes && self.random.u8(..4) == 0 {
            drop(pending);
            self.unknown.push(delta.clone());
            self.undecided = Some((connection, delta));
            return;
        }
        self.commit(connection, &delta).await;
        self.unreported.push((pending, delta));
    }

    async fn commit(&mut self, connection: MemoryConnection, delta: &Delta) {
        connection.commit().await;
        self.oracle.history.entry(*delta.key()).or_default().push(delta.clone());
        self.undelivered.push(delta.clone());
        if let Some(replica) = &mut self.replica {
            replica.send(delta.clone());
        }
    }

    /// Ends the undecided transaction either way, and tells the owner nothing.
    async fn decide(&mut self, seen: &mut Seen) {
        let Some((connection, delta)) = self.undecided.take() else { return };
        if self.random.bool() {
            seen.unknown_commits += 1;
            self.commit(connection, &delta).await;
        } else {
            seen.unknown_rollbacks += 1;
        }
    }

    fn report(&mut self) {
        if let Some((pending, delta)) = Self::pick(&mut self.random, &mut self.unreported) {
            pending.committed();
            self.oracle.raise(0, *delta.key(), delta.version());
        }
    }

    async fn deliver(&mut self, seen: &mut Seen, may_repeat: bool) {
        let Some(delta) = Self::pick(&mut self.random, &mut self.undelivered) else { return };
        seen.races += self.reads.iter().filter(|read| (read.store, read.key) == (1, *delta.key())).count() as u64;
        self.feed.send(&delta).await;
        self.oracle.raise(1, *delta.key(), delta.version());
        if may_repeat && self.random.u8(..3) == 0 {
            self.undelivered.push(delta);
        }
    }

    async fn start_read(&mut self, seen: &mut Seen) {
        let (store, key) = (self.random.usize(..2), self.random.u32(..KEYS));
        let (handle, floor) = (self.stores[store].clone(), self.oracle.floor(store, key));
        seen.reads_ahead_of_replica += u64::from(self.replica.as_ref().is_some_and(|replica| replica.lacks(key)));
        let release = self.random.bool().then(|| self.rig.hold_next_load());
        let future = async move { handle.get_versioned(&key).await }.boxed();
        self.advance(Read { store, key, floor, future, release }).await;
    }

    async fn resume_read(&mut self) {
        if let Some(mut read) = Self::pick(&mut self.random, &mut self.reads) {
            read.release = None;
            self.advance(read).await;
        }
    }

    async fn advance(&mut self, mut read: Read) {
        let polled = poll!(tokio::task::unconstrained(&mut read.future));
        self.rig.hold_no_load();
        let std::task::Poll::Ready(result) = polled else { return self.reads.push(read) };
        self.oracle.check(read.store, read.key, read.floor, result.unwrap().as_ref());
    }

    /// Lets time pass, and keeps the replica just within its lag.
    async fn tick(&mut self, time: Duration) {
        if let Some(replica) = &mut self.replica {
            replica.catch_up_for(Instant::now() + time).await;
            tokio::time::advance(time).await;
        }
    }

    async fn step_stream(&mut self, seen: &mut Seen) {
        let store = self.random.usize(..2);
        match self.random.u8(..100) {
            0..4 => {
                self.watches.insert(0, Watch::new(&self.stores, store, self.random.u32(..KEYS), &self.oracle));
                self.watches.truncate(4);
            }
            4 => {
                self.views.insert(0, View::new(&self.stores, store));
                self.views.truncate(2);
            }
            5..35 => {
                if let Some(watch) = self.random.choice(&mut self.watches) {
                    seen.watch_items += u64::from(watch.poll(&mut self.oracle));
                }
            }
            35..75 => {
                if let Some(view) = self.random.choice(&mut self.views) {
                    (0..self.random.u8(1..6)).for_each(|_| seen.view_events += u64::from(view.poll(&mut self.oracle)));
                }
            }
            _ => drop(Self::pick(&mut self.random, &mut self.held_loads)),
        }
        if self.random.u8(..4) == 0 {
            self.held_loads.push(self.rig.hold_next_load());
        }
        tokio::task::yield_now().await;
        self.rig.hold_no_load();
        self.held_loads.retain(|release| !release.is_closed());
    }

    async fn step(&mut self, seen: &mut Seen) {
        match self.random.u8(..100) {
            0..12 => self.write(seen).await,
            12..24 => self.report(),
            24..42 => self.deliver(seen, true).await,
            42..70 => self.start_read(seen).await,
            70..88 => self.resume_read().await,
            88..91 => seen.cancellations += u64::from(Self::pick(&mut self.random, &mut self.reads).is_some()),
            91..93 => self.stores[self.random.usize(..2)].invalidate(&self.random.u32(..KEYS)),
            93 => self.stores[self.random.usize(..2)].invalidate_all(),
            // Makes Moka evict now.
            _ => drop(self.stores[self.random.usize(..2)].stats()),
        }
        if self.extras.streams {
            self.step_stream(seen).await;
        }
        if self.extras.unknown_outcomes && self.random.u8(..10) == 0 {
            self.decide(seen).await;
        }
        if self.extras.replica && self.random.u8(..8) == 0 {
            self.tick(LAG / 4).await;
        }
    }

    /// Runs reads and streams until they have had nothing to do for longer than any of their waits.
    async fn run_until_quiet(&mut self) {
        self.held_loads.clear();
        let mut quiet_rounds = 0;
        for _ in 0..1000 {
            for mut read in std::mem::take(&mut self.reads) {
                read.release = None;
                self.advance(read).await;
            }
            let mut is_busy = !self.reads.is_empty();
            for watch in &mut self.watches {
                is_busy |= watch.poll(&mut self.oracle);
            }
            for view in &mut self.views {
                while view.poll(&mut self.oracle) {
                    is_busy = true;
                }
            }
            run_tasks().await;
            self.tick(LAG / 2).await;
            quiet_rounds = if is_busy { 0 } else { quiet_rounds + 1 };
            // A view may take a few rounds, with no event, for each commit that it has queued.
            let views_agree = self.views.iter().all(|view| view.is_caught_up(&self.oracle));
            if quiet_rounds >= if views_agree { 8 } else { 300 } {
                return;
            }
        }
        panic!("reads or streams never came to rest");
    }

    /// Lets everything in flight end, then requires the truth of both caches and of every stream.
    async fn settle(&mut self, seen: &mut Seen) {
        self.decide(seen).await;
        while !self.unreported.is_empty() || !self.undelivered.is_empty() {
            self.report();
            self.deliver(seen, false).await;
        }
        self.run_until_quiet().await;
        self.watches.iter().for_each(|watch| watch.assert_caught_up(&self.oracle));
        self.views.iter().for_each(|view| view.assert_caught_up(&self.oracle));
        for key in 0..KEYS {
            for store in &self.stores {
                assert_eq!(get(store, key).await, self.oracle.truth(key), "G2: key {key} stayed stale");
            }
        }
    }
}

async fn run(seeds: u64, extras: Extras) -> Seen {
    let mut seen = Seen::default();
    for seed in 0..seeds {
        // Shown only if the test fails.
        println!("seed {seed}");
        let mut model = Model::new(seed, extras);
        let published = model.owner.subscribe().deltas();
        for _ in 0..10 {
            for _ in 0..200 {
                model.step(&mut seen).await;
            }
            model.settle(&mut seen).await;
        }
        for stats in model.stores.iter().map(FlowStore::stats) {
            seen.hits += stats.hits;
            seen.evictions += stats.evictions;
        }
        let (mut history, unknown) = (std::mem::take(&mut model.oracle.history), std::mem::take(&mut model.unknown));
        drop(model);
        run_tasks().await;
        let (mut heard, mut gaps): (HashMap<u32, Vec<Delta>>, usize) = Default::default();
        for item in published.collect::<Vec<_>>().await {
            match item {
                Ok(delta) => heard.entry(*delta.key()).or_default().push(delta),
                Err(_) => gaps += 1,
            }
        }
        history.values_mut().for_each(|deltas| deltas.retain(|delta| !unknown.contains(delta)));
        history.retain(|_, deltas| !deltas.is_empty());
        assert_eq!(heard, history, "G1, G2: subscribers must get exactly what committed, in order");
        assert_eq!(gaps, 2 * unknown.len(), "G5: an unknown outcome is a gap as it arises, and as it is settled");
    }
    seen
}

#[track_caller]
fn assert_often(seen: &Seen, counts: &[u64]) {
    assert!(counts.iter().all(|count| *count > 100), "{seen:?}");
}

#[tokio::test(start_paused = true)]
async fn caches_never_show_what_the_oracle_forbids() {
    let seen = run(40, Extras::default()).await;
    assert_often(&seen, &[seen.hits, seen.evictions, seen.races, seen.cancellations, seen.rollbacks]);
}

#[tokio::test(start_paused = true)]
async fn watches_and_views_never_go_back_and_end_with_the_truth() {
    let seen = run(12, Extras { streams: true, ..Extras::default() }).await;
    assert_often(&seen, &[seen.hits, seen.races, seen.watch_items, seen.view_events]);
}

#[tokio::test(start_paused = true)]
async fn commits_of_unknown_outcome_leave_nothing_stale() {
    let seen = run(12, Extras { streams: true, unknown_outcomes: true, replica: false }).await;
    assert_often(&seen, &[seen.hits, seen.unknown_commits, seen.unknown_rollbacks, seen.view_events]);
}

#[tokio::test(start_paused = true)]
async fn a_replica_within_its_lag_breaks_no_guarantee() {
    let seen = run(12, Extras { streams: true, unknown_outcomes: true, replica: true }).await;
    assert_often(&seen, &[seen.hits, seen.reads_ahead_of_replica, seen.watch_items, seen.view_events]);
}
