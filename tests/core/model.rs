//! Random interleavings against an oracle. The seed decides each step; which keys Moka evicts
//! also depends on the hasher.

use std::collections::HashMap;
use std::sync::Arc;

use flowstore::memory::MemoryConnection;
use flowstore::{FlowStore, MutableFlowStore, PendingCommit, Result, Transaction, TxContext, Version, Versioned};
use futures::future::BoxFuture;
use futures::{FutureExt, StreamExt, poll};
use tokio::sync::oneshot;

use crate::rig::{Delta, Deltas, Rig, Then, following, run_tasks};

const KEYS: u32 = 12;

struct Read {
    store: usize,
    key: u32,
    /// The newest version returned or announced before it began.
    floor: Version,
    future: BoxFuture<'static, Result<Option<Versioned<i64>>>>,
    release: Option<oneshot::Sender<Then>>,
}

#[derive(Default, Debug)]
struct Seen {
    hits: u64,
    evictions: u64,
    races: u64,
    cancellations: u64,
    rollbacks: u64,
}

struct Model {
    rig: Rig,
    random: fastrand::Rng,
    owner: MutableFlowStore<u32, i64, MemoryConnection>,
    /// The owner's read side, and a consumer.
    stores: [FlowStore<u32, i64>; 2],
    feed: Deltas,
    /// The oracle: every committed change of each key.
    history: HashMap<u32, Vec<Delta>>,
    floors: HashMap<(usize, u32), Version>,
    undelivered: Vec<Delta>,
    unreported: Vec<(PendingCommit<MemoryConnection>, Delta)>,
    reads: Vec<Read>,
    writes: i64,
}

impl Model {
    fn new(seed: u64) -> Self {
        let rig = Rig::new();
        let owner = MutableFlowStore::builder(rig.gated(seed.is_multiple_of(2)))
            .max_capacity(3)
            .buffered_commits(10_000)
            .build()
            .unwrap();
        let (consumer, feed) = following(rig.builder(seed.is_multiple_of(2)).max_capacity(3));
        Self {
            rig,
            random: fastrand::Rng::with_seed(seed),
            stores: [owner.read_only(), consumer],
            owner,
            feed,
            history: HashMap::new(),
            floors: HashMap::new(),
            undelivered: Vec::new(),
            unreported: Vec::new(),
            reads: Vec::new(),
            writes: 0,
        }
    }

    fn raise(&mut self, store: usize, key: u32, version: Version) {
        let floor = self.floors.entry((store, key)).or_insert(version);
        *floor = version.max(*floor);
    }

    fn pick<T>(random: &mut fastrand::Rng, items: &mut Vec<T>) -> Option<T> {
        (!items.is_empty()).then(|| items.swap_remove(random.usize(..items.len())))
    }

    async fn write(&mut self, seen: &mut Seen) {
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
        connection.commit().await;
        self.history.entry(key).or_default().push(delta.clone());
        self.undelivered.push(delta.clone());
        self.unreported.push((pending, delta));
    }

    fn report(&mut self) {
        if let Some((pending, delta)) = Self::pick(&mut self.random, &mut self.unreported) {
            pending.committed();
            self.raise(0, *delta.key(), delta.version());
        }
    }

    async fn deliver(&mut self, seen: &mut Seen, may_repeat: bool) {
        let Some(delta) = Self::pick(&mut self.random, &mut self.undelivered) else { return };
        seen.races += self.reads.iter().filter(|read| (read.store, read.key) == (1, *delta.key())).count() as u64;
        self.feed.send(&delta).await;
        self.raise(1, *delta.key(), delta.version());
        if may_repeat && self.random.u8(..3) == 0 {
            self.undelivered.push(delta);
        }
    }

    async fn start_read(&mut self) {
        let (store, key) = (self.random.usize(..2), self.random.u32(..KEYS));
        let handle = self.stores[store].clone();
        let floor = self.floors.get(&(store, key)).copied().unwrap_or(Version::new(0));
        let release = self.random.bool().then(|| self.rig.hold_next_load());
        self.advance(Read {
            store,
            key,
            floor,
            future: async move { handle.get_versioned(&key).await }.boxed(),
            release,
        })
        .await;
    }

    async fn advance(&mut self, mut read: Read) {
        let polled = poll!(tokio::task::unconstrained(&mut read.future));
        self.rig.hold_no_load();
        let std::task::Poll::Ready(result) = polled else { return self.reads.push(read) };
        let Read { store, key, floor, .. } = read;
        let history = self.history.get(&key).map_or(&[][..], Vec::as_slice);
        let mut candidates = history.iter().filter(|delta| delta.version() >= floor);
        let version = match result.unwrap() {
            Some(entry) => {
                let committed = history
                    .iter()
                    .any(|delta| (delta.version(), delta.value()) == (entry.version(), Some(entry.value())));
                assert!(committed, "G1: {entry:?} was never committed");
                assert!(entry.version() >= floor, "G3, G4: store {store} gave key {key} as {entry:?} after {floor}");
                entry.version()
            }
            None if floor.get() == 0 => floor,
            None => candidates
                .find(|delta| delta.value().is_none())
                .unwrap_or_else(|| panic!("G4: store {store} lost key {key}"))
                .version(),
        };
        self.raise(store, key, version);
    }

    async fn step(&mut self, seen: &mut Seen) {
        match self.random.u8(..100) {
            0..12 => self.write(seen).await,
            12..24 => self.report(),
            24..42 => self.deliver(seen, true).await,
            42..70 => self.start_read().await,
            70..88 => {
                if let Some(mut read) = Self::pick(&mut self.random, &mut self.reads) {
                    read.release = None;
                    self.advance(read).await;
                }
            }
            88..91 => seen.cancellations += u64::from(Self::pick(&mut self.random, &mut self.reads).is_some()),
            91..93 => self.stores[self.random.usize(..2)].invalidate(&self.random.u32(..KEYS)),
            93 => self.stores[self.random.usize(..2)].invalidate_all(),
            // Makes Moka evict now.
            _ => drop(self.stores[self.random.usize(..2)].stats()),
        }
    }

    /// Lets everything in flight end, then requires the truth of both caches.
    async fn settle(&mut self, seen: &mut Seen) {
        while !self.unreported.is_empty() || !self.undelivered.is_empty() {
            self.report();
            self.deliver(seen, false).await;
        }
        while let Some(mut read) = Self::pick(&mut self.random, &mut self.reads) {
            read.release = None;
            self.advance(read).await;
        }
        for key in 0..KEYS {
            let truth = self.history.get(&key).and_then(|history| history.last()?.value().cloned());
            for store in &self.stores {
                assert_eq!(store.get(&key).await.unwrap(), truth, "G2: key {key} stayed stale");
            }
        }
    }
}

#[tokio::test]
async fn caches_never_show_what_the_oracle_forbids() {
    let mut seen = Seen::default();
    for seed in 0..40 {
        let mut model = Model::new(seed);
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
        let history = std::mem::take(&mut model.history);
        drop(model);
        run_tasks().await;
        let mut heard: HashMap<u32, Vec<Delta>> = HashMap::new();
        for delta in published.collect::<Vec<_>>().await.into_iter().map(Result::unwrap) {
            heard.entry(*delta.key()).or_default().push(delta);
        }
        assert_eq!(heard, history, "G1, G2: subscribers must get exactly what committed, in order (seed {seed})");
    }
    let Seen { hits, evictions, races, cancellations, rollbacks } = seen;
    assert!([hits, evictions, races, cancellations, rollbacks].iter().all(|count| *count > 100), "{seen:?}");
}
