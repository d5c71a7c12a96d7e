//! An owner in memory, and consumers whose loads and deltas the test controls.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use flowstore::memory::{MemoryConnection, MemoryDatabase, MemoryTable};
use flowstore::{
    CacheLoader, CacheWriter, Error, FlowStore, FromLoader, Loaded, MutableFlowStore, Result, StoreBuilder, Version,
    VersionedMapEvent, Written,
};
use futures::Stream;
use futures::channel::mpsc;
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub type Delta = VersionedMapEvent<u32, i64>;

pub struct Rig {
    pub db: MemoryDatabase,
    pub table: MemoryTable<u32, i64>,
    pub owner: MutableFlowStore<u32, i64, MemoryConnection>,
    pub loads: Arc<Loads>,
}

/// What a held load does once released.
pub enum Then {
    Answer,
    Fail,
    Panic,
}

#[derive(Default)]
pub struct Loads {
    pub count: AtomicUsize,
    pub batches: Mutex<Vec<Vec<u32>>>,
    held: Mutex<Option<oneshot::Receiver<Then>>>,
    /// Reads this in place of the owner's table, as a lagging replica.
    pub replica: Mutex<Option<MemoryTable<u32, i64>>>,
}

pub struct GatedLoader {
    table: MemoryTable<u32, i64>,
    loads: Arc<Loads>,
    /// Answers "no row" for a tombstone, as a table with hard deletes does.
    forgets: bool,
}

impl CacheLoader<u32, i64> for GatedLoader {
    async fn load(&self, key: &u32) -> Result<Loaded<i64>> {
        self.loads.count.fetch_add(1, SeqCst);
        let table = self.loads.replica.lock().clone().unwrap_or_else(|| self.table.clone());
        let loaded = table.load(key).await?;
        let held = self.loads.held.lock().take();
        match if let Some(held) = held { held.await.unwrap_or(Then::Answer) } else { Then::Answer } {
            Then::Answer if self.forgets && matches!(loaded, Loaded::Removed(_)) => Ok(Loaded::Absent),
            Then::Answer => Ok(loaded),
            Then::Fail => Err(Error::retryable("the database is away")),
            Then::Panic => panic!("a loader's bug"),
        }
    }

    async fn load_all(&self, keys: &[u32]) -> Result<HashMap<u32, Loaded<i64>>> {
        self.loads.batches.lock().push(keys.to_vec());
        let table = self.loads.replica.lock().clone().unwrap_or_else(|| self.table.clone());
        table.load_all(keys).await
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<u32>> + Send {
        self.table.load_all_keys()
    }
}

impl CacheWriter<u32, i64> for GatedLoader {
    type Connection = MemoryConnection;

    async fn write(&self, connection: &mut MemoryConnection, key: &u32, value: &i64) -> Result<Written<i64>> {
        self.table.write(connection, key, value).await
    }

    async fn delete(&self, connection: &mut MemoryConnection, key: &u32) -> Result<Option<Version>> {
        self.table.delete(connection, key).await
    }

    async fn wait_until_settled(&self, keys: &[u32]) -> Result<()> {
        self.table.wait_until_settled(keys).await
    }
}

pub struct Deltas(pub mpsc::UnboundedSender<Result<Delta>>);

impl Deltas {
    /// Returns once the follower has taken it. Tests run on one thread.
    pub async fn send(&self, delta: &Delta) {
        self.0.unbounded_send(Ok(delta.clone())).unwrap();
        run_tasks().await;
    }
}

pub async fn run_tasks() {
    for _ in 0..4 {
        tokio::task::yield_now().await;
    }
}

pub type ConsumerBuilder = StoreBuilder<u32, i64, Infallible, FromLoader<GatedLoader>>;

impl Rig {
    pub fn new() -> Self {
        let db = MemoryDatabase::new();
        let table = db.table();
        Self { owner: MutableFlowStore::builder(table.clone()).build().unwrap(), db, table, loads: Arc::default() }
    }

    pub fn builder(&self, forgets: bool) -> ConsumerBuilder {
        FlowStore::builder(self.gated(forgets))
    }

    pub fn gated(&self, forgets: bool) -> GatedLoader {
        GatedLoader { table: self.table.clone(), loads: Arc::clone(&self.loads), forgets }
    }

    pub fn hold_no_load(&self) {
        self.loads.held.lock().take();
    }

    pub fn consumer(&self) -> (FlowStore<u32, i64>, Deltas) {
        following(self.builder(false))
    }

    /// The next load reads its row and then waits.
    pub fn hold_next_load(&self) -> oneshot::Sender<Then> {
        let (release, held) = oneshot::channel();
        *self.loads.held.lock() = Some(held);
        release
    }

    pub fn load_count(&self) -> usize {
        self.loads.count.load(SeqCst)
    }

    pub async fn put(&self, key: u32, value: i64) -> Delta {
        let receipt = self.db.auto_commit().put(&self.owner, &key, value).await.unwrap();
        Delta::Upsert { key, value: Arc::new(value), version: self.owner.version_in(&receipt, &key).unwrap() }
    }

    pub async fn remove(&self, key: u32) -> Delta {
        let receipt = self.db.auto_commit().remove(&self.owner, &key).await.unwrap();
        Delta::Removed { key, version: self.owner.version_in(&receipt, &key).unwrap() }
    }
}

pub fn following(builder: ConsumerBuilder) -> (FlowStore<u32, i64>, Deltas) {
    let (sender, receiver) = mpsc::unbounded();
    (builder.follow(receiver).build().unwrap(), Deltas(sender))
}

pub async fn get(store: &FlowStore<u32, i64>, key: u32) -> Option<i64> {
    store.get(&key).await.unwrap().map(|value| *value)
}
