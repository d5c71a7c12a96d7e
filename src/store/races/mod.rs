//! The hot set, the sequencer and the commit path on several threads, under seeded schedules.
//!
//! Shuttle may switch threads at each lock of [`crate::sync`], and inside each load. A thread that
//! waits for a wake-up that never comes fails the test as a deadlock.
//!
//! Poll streams on one thread only: `async_stream` keeps state in a thread-local, which shuttle's
//! threads share.

mod history;

use std::collections::BTreeMap;
use std::sync::Arc;

use futures::{FutureExt, StreamExt};
use shuttle::future::block_on;
use shuttle::thread;

use self::history::History;
use super::{CacheLoader, CacheWriter, FlowStore, MutableFlowStore, Written};
use crate::memory::{MemoryConnection, MemoryDatabase, MemoryTable};
use crate::sync::explored::explore;
use crate::{Commit, Loaded, Result, StoreEvent, Version, VersionedMapEvent};

const SCHEDULES: usize = 500;
const KEY: u32 = 1;
/// Competes with `KEY` for the one place in the hot set.
const RIVAL: u32 = 2;

type Owner = MutableFlowStore<u32, i64, MemoryConnection>;

/// A table whose loads pause between reading the row and answering.
#[derive(Clone)]
struct Pausing {
    table: MemoryTable<u32, i64>,
    /// Answers "no row" for a tombstone, as a table with hard deletes does.
    forgets: bool,
}

impl CacheLoader<u32, i64> for Pausing {
    async fn load(&self, key: &u32) -> Result<Loaded<i64>> {
        let loaded = self.table.load(key).await?;
        shuttle::future::yield_now().await;
        Ok(if self.forgets && matches!(loaded, Loaded::Removed(_)) { Loaded::Absent } else { loaded })
    }
}

impl CacheWriter<u32, i64> for Pausing {
    type Connection = MemoryConnection;

    async fn write(&self, connection: &mut MemoryConnection, key: &u32, value: &i64) -> Result<Written<i64>> {
        self.table.write(connection, key, value).await
    }

    async fn delete(&self, connection: &mut MemoryConnection, key: &u32) -> Result<Option<Version>> {
        self.table.delete(connection, key).await
    }
}

/// A database in which `KEY` has a value, and its history.
struct World {
    db: MemoryDatabase,
    table: Pausing,
    history: History,
}

impl World {
    fn new() -> Arc<Self> {
        let db = MemoryDatabase::new();
        let forgets = shuttle::rand::Rng::r#gen(&mut shuttle::rand::thread_rng());
        let world = Self { table: Pausing { table: db.table(), forgets }, db, history: History::default() };
        block_on(world.write_behind_stores(Some(0)));
        Arc::new(world)
    }

    /// With a weigher, Moka evicts at once and not by the clock.
    fn owner_of_one_entry(&self) -> Owner {
        MutableFlowStore::builder(self.table.clone()).max_weight(1, |_, _| 1).build().unwrap()
    }

    /// Commits as another process would.
    async fn write_behind_stores(&self, value: Option<i64>) -> VersionedMapEvent<u32, i64> {
        let mut connection = self.db.transaction();
        let version = match &value {
            Some(value) => self.table.write(&mut connection, &KEY, value).await.unwrap().version,
            None => self.table.delete(&mut connection, &KEY).await.unwrap().unwrap(),
        };
        crate::Transaction::commit(connection).await;
        self.history.committed(version, value);
        VersionedMapEvent::new(KEY, value.map(Arc::new), version)
    }

    async fn write(&self, owner: &Owner, value: Option<i64>) {
        let receipt = match value {
            Some(value) => self.db.auto_commit().put(owner, &KEY, value).await,
            None => self.db.auto_commit().remove(owner, &KEY).await,
        };
        let version = owner.version_in(&receipt.unwrap(), &KEY).unwrap();
        self.history.committed(version, value);
        self.history.acknowledged(version);
    }

    async fn read(&self, store: &FlowStore<u32, i64>) {
        self.history.read(store.get_versioned(&KEY)).await;
    }

    /// Readers that share loads, abandon one, and evict the key.
    fn spawn_readers(self: &Arc<Self>, store: &FlowStore<u32, i64>) -> [thread::JoinHandle<()>; 2] {
        let steady = spawn((self, store), async |(world, store)| {
            for _ in 0..3 {
                world.read(&store).await;
            }
        });
        let fickle = spawn((self, store), async |(world, store)| {
            drop(store.get(&KEY).now_or_never());
            for _ in 0..2 {
                store.get(&RIVAL).await.unwrap();
            }
            world.read(&store).await;
        });
        [steady, fickle]
    }

    /// Every commit has been acknowledged by now, so the last read must give the last of them.
    fn check(&self, store: &FlowStore<u32, i64>, threads: impl IntoIterator<Item = thread::JoinHandle<()>>) {
        join(threads);
        assert!(store.stats().entries <= 1, "an entry escaped eviction");
        block_on(self.read(store));
        self.history.check();
    }
}

/// Runs `work` on a thread, with its own clones of the two handles.
fn spawn<A: Clone + Send + 'static, B: Clone + Send + 'static>(
    (first, second): (&A, &B),
    work: impl AsyncFnOnce((A, B)) + Send + 'static,
) -> thread::JoinHandle<()> {
    let handles = (first.clone(), second.clone());
    thread::spawn(move || block_on(work(handles)))
}

fn join(threads: impl IntoIterator<Item = thread::JoinHandle<()>>) {
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

#[test]
fn own_commits_race_loads_and_evictions() {
    explore(SCHEDULES, || {
        let world = World::new();
        let owner = world.owner_of_one_entry();
        let writers = [Some(1), None].map(|value| {
            spawn((&world, &owner), async move |(world, owner)| {
                world.write(&owner, value).await;
                world.read(&owner).await;
            })
        });
        world.check(&owner, world.spawn_readers(&owner).into_iter().chain(writers));
    });
}

#[test]
fn own_commits_race_clears_and_invalidations() {
    explore(SCHEDULES, || {
        let world = World::new();
        let owner = world.owner_of_one_entry();
        let writers = [Some(1), None]
            .map(|value| spawn((&world, &owner), async move |(world, owner)| world.write(&owner, value).await));
        let readers = world.spawn_readers(&owner);
        owner.invalidate(&KEY);
        owner.invalidate_all();
        world.check(&owner, readers.into_iter().chain(writers));
    });
}

#[test]
fn followed_commits_and_gaps_race_loads_and_evictions() {
    explore(SCHEDULES, || {
        let world = World::new();
        let store = world.owner_of_one_entry().read_only();
        let follower = spawn((&world, &store), async |(world, store)| {
            let follow = |event: StoreEvent<u32, i64>, version: Version| {
                store.0.reader.dispatcher.follow(&event);
                world.history.acknowledged(version);
            };
            let missed = world.write_behind_stores(Some(1)).await;
            follow(StoreEvent::Lagged, missed.version());
            let (late, removal) = (world.write_behind_stores(Some(2)).await, world.write_behind_stores(None).await);
            for delta in [removal, late] {
                follow(StoreEvent::Commit(Commit::new(vec![delta.clone()])), delta.version());
            }
        });
        world.check(&store, world.spawn_readers(&store).into_iter().chain([follower]));
    });
}

#[test]
fn subscribers_and_watches_get_racing_commits_in_the_order_of_the_database() {
    explore(SCHEDULES, || {
        let world = World::new();
        let owner = MutableFlowStore::builder(world.table.clone()).build().unwrap();
        // A watch that missed would load on a tokio task, which shuttle does not run.
        block_on(world.read(&owner));
        let (deltas, mut watch) = (owner.subscribe().deltas(), owner.watch(&KEY));
        let writers = [1, 2, 3]
            .map(|value| spawn((&world, &owner), async move |(world, owner)| world.write(&owner, Some(value)).await));
        let mut watched = Vec::new();
        while watched.last() != Some(&Version::new(4)) {
            watched.push(block_on(watch.next()).unwrap().unwrap().unwrap().version);
        }
        join(writers);
        let heard: Vec<_> = block_on(deltas.take(3).map(Result::unwrap).collect());
        let heard: Vec<_> = heard.iter().map(|delta| (delta.version(), delta.value().map(|value| **value))).collect();
        assert_eq!(heard, world.history.commits()[1..]);
        assert!(watched.is_sorted_by(|earlier, later| earlier < later), "{watched:?}");
    });
}

#[test]
fn a_subscriber_ends_with_the_truth_though_the_sequencer_overflows() {
    explore(SCHEDULES, || {
        let world = World::new();
        let owner = MutableFlowStore::builder(world.table.clone()).buffered_commits(1).build().unwrap();
        let mut events = owner.subscribe();
        let writers = [1, 2, 3]
            .map(|value| spawn((&world, &owner), async move |(world, owner)| world.write(&owner, Some(value)).await));
        // The stream ends when the last writer drops its handle.
        drop(owner);
        let mut copy = BTreeMap::new();
        while let Some(event) = block_on(events.next()) {
            match event {
                StoreEvent::Commit(commit) => {
                    copy.extend(commit.deltas().iter().map(|delta| (*delta.key(), delta.version())));
                }
                _ => {
                    let reread = block_on(world.table.table.load(&KEY)).and_then(Loaded::into_entry);
                    copy.insert(KEY, reread.unwrap().unwrap().version);
                }
            }
        }
        join(writers);
        assert_eq!(copy, [(KEY, Version::new(4))].into());
    });
}

#[test]
fn whoever_hears_of_a_commit_from_one_store_finds_it_in_the_other() {
    explore(SCHEDULES, || {
        let db = MemoryDatabase::new();
        let stores: [Owner; 2] = [(); 2].map(|()| MutableFlowStore::builder(db.table()).build().unwrap());
        let write_both = async |(db, stores): (MemoryDatabase, [Owner; 2]), value: i64| {
            let mut tx = db.begin();
            for store in &stores {
                store.put(&mut tx, &KEY, value).await.unwrap();
            }
            tx.commit().await.unwrap();
        };
        block_on(write_both((db.clone(), stores.clone()), 0));
        let mut events = stores[0].subscribe();
        let writer = spawn((&db, &stores), async move |handles| write_both(handles, 1).await);
        block_on(events.next());
        let found = block_on(stores[1].get(&KEY)).unwrap();
        join([writer]);
        assert_eq!(found.as_deref(), Some(&1));
    });
}
