//! A conformance suite for back ends: ours, or your own loader and writer.
//!
//! ```
//! use flowstore::{MutableFlowStore, memory::MemoryDatabase, testkit};
//!
//! # #[tokio::main] async fn main() -> flowstore::Result<()> {
//! let db = MemoryDatabase::new();
//! let store = MutableFlowStore::builder(db.table()).build()?;
//! testkit::check_conformance(&store, async || Ok(db.begin())).await
//! # }
//! ```

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use crate::{CacheLoader, Error, MutableFlowStore, Result, StoreEvent, Subscription, TxContext, Version};

/// The value that the suite stores, under text keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// Any text without NUL.
    pub text: String,
    /// Any number.
    pub number: i64,
}

impl Record {
    /// A record of these fields.
    pub fn new(text: impl Into<String>, number: i64) -> Self {
        Self { text: text.into(), number }
    }
}

/// Runs an empty store through what the guarantees need of a back end: isolation, rollback,
/// savepoints, rising versions, locking, batches and scans. `begin` opens a transaction on its
/// database, which must allow five connections.
///
/// # Errors
/// The back end's.
///
/// # Panics
/// At the first rule that is broken, naming it.
pub async fn check_conformance<C: Send + 'static>(
    store: &MutableFlowStore<String, Record, C>,
    begin: impl AsyncFn() -> Result<TxContext<'static, C>>,
) -> Result<()> {
    let mut suite = Suite { store, begin, events: store.subscribe() };
    assert_eq!(suite.scan().await?, BTreeMap::new(), "the store must start empty");
    suite.only_commits_are_seen().await?;
    suite.savepoints_undo_their_writes().await?;
    suite.versions_rise_across_removal().await?;
    suite.text_stays_text().await?;
    suite.compare_and_set().await?;
    suite.locks_serialize_writers().await?;
    suite.batches_and_scans().await
}

struct Suite<'a, C, B> {
    store: &'a MutableFlowStore<String, Record, C>,
    begin: B,
    events: Subscription<String, Record>,
}

fn record(number: i64) -> Record {
    Record::new("", number)
}

impl<C: Send + 'static, B: AsyncFn() -> Result<TxContext<'static, C>>> Suite<'_, C, B> {
    async fn expect(&self, key: &str, expected: Option<Record>, rule: &str) -> Result<()> {
        let loaded = self.store.loader().load(&key.to_owned()).await?.into_entry()?;
        assert_eq!(loaded.as_ref().map(|entry| &*entry.value), expected.as_ref(), "the loader, for {key:?}: {rule}");
        assert_eq!(self.store.get_versioned(key).await?, loaded, "the cache, for {key:?}: {rule}");
        Ok(())
    }

    /// The next commit's numbers by key, and its highest version.
    async fn next_commit(&mut self) -> (BTreeMap<String, Option<i64>>, Option<Version>) {
        loop {
            match tokio::time::timeout(Duration::from_secs(30), self.events.next()).await {
                Ok(Some(StoreEvent::Checkpoint(_))) => {}
                Ok(Some(StoreEvent::Commit(commit))) => {
                    let deltas = commit.deltas().iter();
                    let numbers =
                        deltas.clone().map(|delta| (delta.key().clone(), delta.value().map(|value| value.number)));
                    return (numbers.collect(), deltas.map(|delta| delta.version()).max());
                }
                other => panic!("a commit must reach subscribers, but they got {other:?}"),
            }
        }
    }

    async fn scan(&self) -> Result<BTreeMap<String, i64>> {
        self.store.loader().scan().map_ok(|(key, entry)| (key, entry.value.number)).try_collect().await
    }

    async fn only_commits_are_seen(&mut self) -> Result<()> {
        let mut tx = (self.begin)().await?;
        self.store.put(&mut tx, "rolled back", record(1)).await?;
        tx.rollback().await?;
        let mut tx = (self.begin)().await?;
        self.store.put(&mut tx, "dropped", record(1)).await?;
        drop(tx);

        let mut tx = (self.begin)().await?;
        self.store.put(&mut tx, "kept", record(1)).await?;
        self.store.put(&mut tx, "kept", record(2)).await?;
        let inside = self.store.get_for_update(&mut tx, "kept").await?;
        assert_eq!(inside.map(|entry| entry.value.number), Some(2), "a locking read must see its transaction's writes");
        self.expect("kept", None, "an uncommitted write must not be seen outside").await?;
        tx.commit().await?;

        self.expect("kept", Some(record(2)), "a commit must be seen at once").await?;
        self.expect("rolled back", None, "a writer must not commit").await?;
        self.expect("dropped", None, "a dropped transaction must roll back").await?;
        assert_eq!(self.next_commit().await.0, [("kept".into(), Some(2))].into(), "only the commit must be published");
        Ok(())
    }

    async fn savepoints_undo_their_writes(&mut self) -> Result<()> {
        let (store, mut tx) = (self.store, (self.begin)().await?);
        store.put(&mut tx, "outer", record(1)).await?;
        let undone = tx.savepoint(async |tx| {
            store.put(tx, "outer", record(2)).await?;
            store.put(tx, "undone", record(2)).await?;
            Err(Error::other("undo"))
        });
        let undone: Result<()> = undone.await;
        assert_eq!(undone.map_err(|error| error.to_string()), Err("undo".into()), "savepoints must work");
        tx.savepoint(async |tx| store.put(tx, "released", record(3)).await).await?;
        tx.commit().await?;

        self.expect("outer", Some(record(1)), "a savepoint's writes must be undone").await?;
        self.expect("undone", None, "a savepoint's writes must be undone").await?;
        let published = [("outer".into(), Some(1)), ("released".into(), Some(3))];
        assert_eq!(self.next_commit().await.0, published.into(), "only what stayed must be published, as one commit");
        Ok(())
    }

    async fn versions_rise_across_removal(&mut self) -> Result<()> {
        let mut last = None;
        for number in [Some(1), Some(2), None, Some(3), None] {
            let mut tx = (self.begin)().await?;
            match number {
                Some(number) => self.store.put(&mut tx, "reborn", record(number)).await?,
                None => self.store.remove(&mut tx, "reborn").await?,
            };
            let version = self.store.version_in(&tx.commit().await?, "reborn");
            assert!(version > last, "versions must rise, across a removal too, but {version:?} followed {last:?}");
            assert_eq!(
                self.next_commit().await,
                ([("reborn".into(), number)].into(), version),
                "the delta must match the receipt"
            );
            self.expect("reborn", number.map(record), "a load must give the version that the write did").await?;
            last = version;
        }
        Ok(())
    }

    async fn text_stays_text(&mut self) -> Result<()> {
        for text in
            ["", "'; DROP TABLE x; --", "\"quoted\" \\ %_ $1 ?", "🦀 ünï\ncode", " padded ", "Case", "case", "007"]
        {
            let mut tx = (self.begin)().await?;
            self.store.put(&mut tx, text, Record::new(text, i64::MIN)).await?;
            tx.commit().await?;
            self.expect(text, Some(Record::new(text, i64::MIN)), "any text must round-trip").await?;
            assert_eq!(self.next_commit().await.0, [(text.into(), Some(i64::MIN))].into(), "any text must round-trip");
        }
        Ok(())
    }

    async fn compare_and_set(&mut self) -> Result<()> {
        let mut tx = (self.begin)().await?;
        self.store.put_if(&mut tx, "guarded", None, record(1)).await?;
        let version = self.store.version_in(&tx.commit().await?, "guarded");

        let mut tx = (self.begin)().await?;
        for wrong in [None, version.map(|version| Version::new(version.get() + 1))] {
            let refused = self.store.put_if(&mut tx, "guarded", wrong, record(2)).await;
            assert!(refused.is_err_and(|error| error.is_conflict()), "a locking read must give the row's version");
        }
        self.store.put_if(&mut tx, "guarded", version, record(3)).await?;
        tx.commit().await?;
        self.expect("guarded", Some(record(3)), "a conflict must leave the transaction usable").await
    }

    async fn locks_serialize_writers(&self) -> Result<()> {
        let increments = (0..4).map(|_| async {
            for _ in 0..5 {
                let mut tx = (self.begin)().await?;
                let count = self.store.get_for_update(&mut tx, "counter").await?.map_or(0, |entry| entry.value.number);
                tokio::task::yield_now().await;
                self.store.put(&mut tx, "counter", record(count + 1)).await?;
                tx.commit().await?;
            }
            Ok::<(), Error>(())
        });
        try_join_all(increments).await?;
        self.expect("counter", Some(record(20)), "a locking read must hold other writers off, even for an absent key")
            .await
    }

    async fn batches_and_scans(&self) -> Result<()> {
        let mut expected = self.scan().await?;
        let keys: Vec<String> = (0..1200).map(|number| format!("batch {number}")).collect();
        let mut tx = (self.begin)().await?;
        let twice = keys.iter().cloned().zip((0..).map(record)).chain([(keys[1].clone(), record(-1))]);
        assert_eq!(
            self.store.put_all(&mut tx, twice).await?.len(),
            keys.len(),
            "a batch must answer once for each key"
        );
        self.store.remove_all(&mut tx, [keys[0].clone(), "never written".into()]).await?;
        tx.commit().await?;
        expected.extend(keys.iter().cloned().zip(0..).skip(1).chain([(keys[1].clone(), -1)]));

        assert_eq!(self.scan().await?, expected, "a scan must give every entry and no removed one");
        let mut listed: Vec<String> = self.store.loader().load_all_keys().try_collect().await?;
        listed.sort();
        assert!(listed.iter().eq(expected.keys()), "the list of keys must have each entry once and no removed one");
        self.store.invalidate_all();
        for (key, found) in keys.iter().zip(self.store.get_many::<String>(&keys).await) {
            assert_eq!(found?.map(|value| value.number), expected.get(key).copied(), "a batch must load {key:?}");
        }
        Ok(())
    }
}
