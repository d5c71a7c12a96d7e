//! The change stream with snapshots.

use std::collections::BTreeMap;
use std::time::Duration;

use flowstore::sql::{AdoptedStore, ChangeStream, LogEvent};
use flowstore::{Cursor, Database};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

use crate::place::{Engine, Place, put, sql};
use crate::streams::{assert_mentions, next};

on_each_database!(
    rows_come_first_and_then_only_later_commits,
    only_a_cursor_of_a_whole_copy_of_the_same_stores_resumes,
    any_reset_is_a_new_snapshot,
    a_rewrite_is_a_new_snapshot_before_any_later_commit,
    a_paused_consumer_holds_no_snapshot_and_large_values_make_small_parts,
    a_checkpoint_is_exact_though_values_are_not_logged,
    a_store_that_cannot_be_followed_is_named,
    it_can_be_read_outside_tokio,
);

#[derive(PartialEq, Serialize, Deserialize)]
pub struct Item {
    pub n: i64,
}

pub type Items<DB> = AdoptedStore<i64, Item, DB>;

/// Makes the table `items`, in which each `n` is its key.
pub async fn items<DB: Engine>(place: &Place<DB>, count: u32) -> (Database<DB>, Items<DB>) {
    place.shell(&format!(
        "CREATE TABLE items (id bigint PRIMARY KEY, n bigint, note text);
         WITH RECURSIVE k (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM k WHERE i < {count}) INSERT INTO items SELECT i, i, '' FROM k"
    ));
    let db = place.connect().await;
    let store = db.adopt("items").open().await.unwrap();
    (db, store)
}

/// The manual's loop.
struct Consumer<DB: Engine> {
    changes: ChangeStream<DB>,
    store: Items<DB>,
    copy: BTreeMap<i64, i64>,
    /// That of each event so far, through its text.
    cursors: Vec<Cursor>,
    snapshots: usize,
}

impl<DB: Engine> Consumer<DB> {
    async fn open(db: &Database<DB>, store: &Items<DB>, after: Option<&Cursor>) -> Self {
        let changes = db.changes().store("items").with_snapshot().after(after.cloned()).open().await.unwrap();
        Self { changes, store: store.clone(), copy: BTreeMap::new(), cursors: Vec::new(), snapshots: 0 }
    }

    async fn until_checkpoint(&mut self) {
        loop {
            let Ok(event) = next(&mut self.changes).await else { continue };
            self.cursors.push(event.cursor().to_string().parse().unwrap());
            match event {
                LogEvent::Reset(_) => (self.copy, self.snapshots) = (BTreeMap::new(), self.snapshots + 1),
                LogEvent::Commit(commit) => {
                    assert!(!commit.resets("items"));
                    for delta in commit.deltas(&self.store).await.unwrap().deltas() {
                        match delta.value() {
                            Some(item) => self.copy.insert(*delta.key(), item.n),
                            None => self.copy.remove(delta.key()),
                        };
                    }
                }
                _ => return,
            }
        }
    }

    async fn until(&mut self, rows: &[(i64, i64)]) {
        while !self.copy.iter().map(|(key, n)| (*key, *n)).eq(rows.iter().copied()) {
            self.until_checkpoint().await;
        }
    }
}

async fn rows_come_first_and_then_only_later_commits<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 2).await;
    let numbers = db.store("numbers").open().await.unwrap();
    let written = db.auto_commit().put(&store, &2, Item { n: 7 }).await.unwrap();
    put(&db, &numbers, "gone", 0).await;
    db.auto_commit().remove(&numbers, "gone").await.unwrap();
    let kept = put(&db, &numbers, "kept", 1).await;
    let mut changes = db.changes().with_snapshot().open().await.unwrap();
    put(&db, &numbers, "later", 2).await;

    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))));
    let Ok(LogEvent::Commit(rows)) = next(&mut changes).await else { panic!("no rows") };
    let versions = Vec::from_iter(
        rows.deltas(&store).await.unwrap().deltas().iter().map(|delta| (*delta.key(), delta.version().get())),
    );
    assert_eq!(versions, [(1, 0), (2, store.version_in(&written, &2).unwrap().get())]);
    let managed = rows.deltas(&numbers).await.unwrap();
    let [only] = managed.deltas() else { panic!("{managed:?}") };
    assert_eq!((Some(only.version()), rows.is_last_part()), (numbers.version_in(&kept, "kept"), true));

    let later = crate::log::next_logged(&mut changes).await;
    assert_eq!(later.deltas(&numbers).await.unwrap().deltas()[0].key(), "later");
    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Checkpoint(_))));
}

async fn a_rewrite_is_a_new_snapshot_before_any_later_commit<DB: Engine>(place: Place<DB>) {
    let rewrite = |n: i64| {
        let rewrite = DB::pick(
            format!("ALTER TABLE items DROP COLUMN n; ALTER TABLE items ADD n bigint DEFAULT {n}"),
            format!("ALTER TABLE items ALTER n TYPE bigint USING {n}"),
        );
        place.shell(&format!("BEGIN; {rewrite}; UPDATE items SET n = n + 1 WHERE id = 1; COMMIT"));
    };
    let (db, store) = items(&place, 2).await;
    let mut running = Consumer::open(&db, &store, None).await;
    running.until_checkpoint().await;
    rewrite(20);
    let mut news =
        running.changes.by_ref().filter(|event| std::future::ready(!matches!(event, Ok(LogEvent::Checkpoint(_)))));
    assert!(matches!(next(&mut news).await, Ok(LogEvent::Reset(_))));
    running.until(&[(1, 21), (2, 20)]).await;

    let saved = running.cursors.pop();
    drop(running);
    rewrite(30);
    let mut resumed = Consumer::open(&db, &store, saved.as_ref()).await;
    resumed.until_checkpoint().await;
    assert_eq!((resumed.snapshots, resumed.copy), (1, [(1, 31), (2, 30)].into()));
}

async fn only_a_cursor_of_a_whole_copy_of_the_same_stores_resumes<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 10_001).await;
    let mut first = Consumer::open(&db, &store, None).await;
    first.until_checkpoint().await;
    let [reset, first_part, last_part, checkpoint] = &first.cursors[..] else { panic!("{:?}", first.cursors) };
    assert_eq!(first.copy.len(), 10_001);
    place.shell("DELETE FROM items WHERE id > 1; UPDATE items SET n = 5");

    let of_all = next(&mut db.changes().with_snapshot().open().await.unwrap().skip(1)).await.unwrap().cursor().clone();
    let plain = next(&mut db.changes().store("items").open().await.unwrap()).await.unwrap().cursor().clone();
    for (cursor, snapshots) in [(reset, 1), (first_part, 1), (&of_all, 1), (&plain, 1), (last_part, 0), (checkpoint, 0)]
    {
        let mut resumed = Consumer::open(&db, &store, Some(cursor)).await;
        resumed.copy.clone_from(&first.copy);
        resumed.until(&[(1, 5)]).await;
        assert_eq!(resumed.snapshots, snapshots, "{cursor}");
    }
    crate::log::next_logged(&mut db.changes().after(checkpoint.clone()).open().await.unwrap()).await;
}

async fn any_reset_is_a_new_snapshot<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 2).await;
    let mut consumer = Consumer::open(&db, &store, None).await;
    consumer.until(&[(1, 1), (2, 2)]).await;
    let (early, early_copy) = (consumer.cursors[1].clone(), consumer.copy.clone());
    DB::back_up(&place);

    place.shell(DB::pick(
        "DELETE FROM items; INSERT INTO items VALUES (3, 3, '')",
        "TRUNCATE items; INSERT INTO items VALUES (3, 3, '')",
    ));
    consumer.until(&[(3, 3)]).await;
    place.shell(DB::pick(
        "BEGIN; CREATE TABLE new (id bigint PRIMARY KEY, n bigint); INSERT INTO new SELECT id, n + 1 FROM items;
         DROP TABLE items; ALTER TABLE new RENAME TO items; COMMIT",
        "ALTER TABLE items ALTER n TYPE bigint USING n + 1",
    ));
    consumer.until(&[(3, 4)]).await;

    db.prune(Duration::ZERO).await.unwrap();
    let mut late = Consumer { copy: early_copy, ..Consumer::open(&db, &store, Some(&early)).await };
    late.until(&[(3, 4)]).await;

    DB::restore(&place);
    consumer.until(&[(1, 1), (2, 2)]).await;
}

async fn a_paused_consumer_holds_no_snapshot_and_large_values_make_small_parts<DB: Engine>(place: Place<DB>) {
    let (db, _) = items(&place, 12).await;
    let store = db.adopt::<i64, serde_json::Value>("items").open().await.unwrap();
    place.shell(DB::pick(
        "UPDATE items SET note = hex(zeroblob(550000))",
        "UPDATE items SET note = repeat('0', 1100000)",
    ));
    let mut changes = db.changes().store("items").with_snapshot().open().await.unwrap();
    assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))));

    // An open snapshot would keep either from finishing.
    let done =
        place.shell(DB::pick("PRAGMA wal_checkpoint(TRUNCATE)", "SET lock_timeout = '30s'; TRUNCATE items; SELECT 0"));
    assert!(done.starts_with('0'), "{done}");
    for part in 0..3 {
        let commit = crate::log::next_logged(&mut changes).await;
        assert_eq!(
            (commit.part(), commit.is_last_part(), commit.deltas(&store).await.unwrap().deltas().len()),
            (part, part == 2, 4)
        );
    }
}

/// A backlog is read in pages, each with a later look at the table. Writes in between overtake its values.
async fn a_checkpoint_is_exact_though_values_are_not_logged<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 3000).await;
    db.adopt::<i64, Item>("items").max_logged_value(1).install().await.unwrap();
    let mut consumer = Consumer::open(&db, &store, None).await;
    let writes = async {
        for step in 1..=8 {
            let ids = if step % 2 == 0 { "id > 1" } else { "id = 2 OR id = 3000" };
            let count = if step % 2 == 0 { 2999 } else { 2 };
            sql(&db, &format!("BEGIN; UPDATE items SET n = n + 1 WHERE {ids}; UPDATE items SET n = n - {count} WHERE id = 1; COMMIT")).await;
        }
    };
    let checks = async {
        while consumer.copy.get(&2) != Some(&10) {
            consumer.until_checkpoint().await;
            assert_eq!(consumer.copy.values().sum::<i64>(), 3000 * 3001 / 2);
        }
    };
    tokio::join!(writes, checks);
}

async fn a_store_that_cannot_be_followed_is_named<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    assert_mentions(db.changes().store("itmes").with_snapshot().open().await, &["itmes", "no such store"]);
    let mut consumer = Consumer::open(&db, &store, None).await;
    consumer.until(&[(1, 1)]).await;
    db.undo_adoption("items").await.unwrap();
    assert_mentions(
        next(&mut consumer.changes.by_ref().filter(|event| std::future::ready(event.is_err()))).await,
        &["items", "adopt"],
    );

    place.shell("UPDATE items SET n = 2");
    db.adopt::<i64, Item>("items").install().await.unwrap();
    consumer.until(&[(1, 2)]).await;
}

async fn it_can_be_read_outside_tokio<DB: Engine>(place: Place<DB>) {
    let (db, _store) = items(&place, 2).await;
    let changes = db.changes().store("items").with_snapshot().open().await.unwrap();
    let reader = std::thread::spawn(|| Vec::from_iter(futures::executor::block_on_stream(changes).take(3)));
    let events = tokio::task::spawn_blocking(|| reader.join().unwrap()).await.unwrap();
    assert!(matches!(events[..], [Ok(LogEvent::Reset(_)), Ok(LogEvent::Commit(_)), Ok(LogEvent::Checkpoint(_))]));
}
