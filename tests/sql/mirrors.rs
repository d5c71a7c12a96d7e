use std::collections::BTreeMap;
use std::ops::Bound;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use flowstore::sql::{Mirror, MirrorIndex, MirrorTable};
use flowstore::{Database, Health};
use futures::StreamExt;

use crate::place::{Engine, Place, put};
use crate::snapshots::{Item, Items, items};
use crate::streams::{PATIENCE, assert_mentions, eventually, next};

on_each_database!(
    tables_agree_and_a_held_snapshot_stays_as_it_was,
    ranges_match_a_sorted_list,
    too_many_rows_are_an_error_until_some_go,
    a_bad_row_is_an_error_that_names_it_until_it_is_mended,
    a_rewrite_never_mixes_with_later_commits,
    a_mirror_that_is_behind_or_stopped_fails,
    catch_up_does_not_wait_for_a_mirror_that_serves_nothing,
    handles_and_stores_of_others_are_refused,
);

struct Mirrored {
    mirror: Mirror,
    table: MirrorTable<i64, Item>,
    by_n: MirrorIndex<i64, i64, Item>,
}

impl Mirrored {
    /// Of at most 100 rows. Its index function panics on 13.
    async fn open<DB: Engine>(db: &Database<DB>, store: &Items<DB>) -> flowstore::Result<Self> {
        let mut builder = db.mirror().max_rows(100);
        let table = builder.table(store);
        let by_n = builder.index(&table, |item| if item.n == 13 { panic!("on purpose") } else { item.n });
        Ok(Self { mirror: builder.open().await?, table, by_n })
    }

    async fn until_rows(&self, count: usize) {
        let has_them = |now: flowstore::sql::MirrorSnapshot| {
            (now.iter(&self.table).len(), now.range(&self.by_n, ..).count()) == (count, count)
        };
        eventually(async || {
            self.mirror.snapshot().is_ok_and(has_them) && self.mirror.status().health() == Health::Live
        })
        .await;
    }

    async fn until_refused(&self, words: &[&str]) {
        eventually(async || {
            self.mirror.snapshot().is_err_and(|error| words.iter().all(|word| error.to_string().contains(word)))
        })
        .await;
        assert_eq!(self.mirror.status().health(), Health::LoadsFailing);
    }
}

async fn tables_agree_and_a_held_snapshot_stays_as_it_was<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    let numbers = db.store("numbers").open().await.unwrap();
    put(&db, &numbers, "a", -1).await;
    let mut builder = db.mirror();
    let (adopted, managed) = (builder.table(&store), builder.table(&numbers));
    let mirror = builder.open().await.unwrap();
    let (held, mut snapshots) = (mirror.snapshot().unwrap(), mirror.snapshots());

    let writes = async {
        for n in 2..=50 {
            let mut tx = db.begin().await.unwrap();
            store.put(&mut tx, &1, Item { n }).await.unwrap();
            numbers.put(&mut tx, "a", -n).await.unwrap();
            let receipt = tx.commit().await.unwrap();
            if n % 10 == 0 {
                mirror.wait_for(&receipt, PATIENCE).await.unwrap();
                assert_eq!(mirror.snapshot().unwrap().get(&managed, "a"), Some(&-n));
            }
        }
    };
    let checks = async {
        let mut last = 0;
        while last < 50 {
            let now = next(&mut snapshots).await.unwrap();
            let n = now.get(&adopted, &1).unwrap().n;
            assert!(n > last && now.get(&managed, "a") == Some(&-n));
            last = n;
        }
    };
    tokio::join!(writes, checks);
    let elsewhere = mirror.clone();
    let with_no_runtime = std::thread::spawn(move || elsewhere.snapshot().unwrap().get(&managed, "a").copied());
    assert_eq!(
        (held.get(&managed, "a"), held.get(&managed, "b"), with_no_runtime.join().unwrap()),
        (Some(&-1), None, Some(-50))
    );
    drop(mirror);
    assert!(snapshots.next().await.is_none());
}

async fn ranges_match_a_sorted_list<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    let Mirrored { mirror, table, by_n } = Mirrored::open(&db, &store).await.unwrap();
    let (mut random, mut truth) = (fastrand::Rng::with_seed(1), BTreeMap::from([(1, 1)]));
    for _ in 0..10 {
        let mut tx = db.begin().await.unwrap();
        for _ in 0..30 {
            let (key, n) = (random.i64(0..90), random.i64(-2..10));
            if n < 0 {
                truth.remove(&key);
                store.remove(&mut tx, &key).await.unwrap();
            } else {
                truth.insert(key, n);
                store.put(&mut tx, &key, Item { n }).await.unwrap();
            }
        }
        mirror.wait_for(&tx.commit().await.unwrap(), PATIENCE).await.unwrap();
        let now = mirror.snapshot().unwrap();
        assert!(now.iter(&table).rev().map(|(key, item)| (key, &item.n)).eq(truth.iter().rev()));
        for _ in 0..100 {
            let [start, end] = [(); 2].map(|()| {
                let n = random.i64(-1..11);
                random.choice([Bound::Included(n), Bound::Excluded(n), Bound::Unbounded]).unwrap()
            });
            let mut expected: Vec<(i64, i64)> = truth.iter().map(|(key, n)| (*n, *key)).collect();
            expected.retain(|(n, _)| std::ops::RangeBounds::contains(&(start, end), n));
            expected.sort_unstable();
            let (mut found, mut expected) =
                (now.range(&by_n, (start, end)).map(|(key, item)| (item.n, *key)), expected.into_iter());
            for _ in 0..=expected.len() {
                let pair = if random.bool() {
                    (found.next(), expected.next())
                } else {
                    (found.next_back(), expected.next_back())
                };
                assert_eq!(pair.0, pair.1, "{start:?} to {end:?}");
            }
        }
    }
}

async fn too_many_rows_are_an_error_until_some_go<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 101).await;
    assert_mentions(Mirrored::open(&db, &store).await, &["items", "more than 100 rows", "max_rows"]);
    place.shell("DELETE FROM items WHERE id = 13");
    let mirrored = Mirrored::open(&db, &store).await.unwrap();
    place.shell("INSERT INTO items VALUES (0, 0, '')");
    mirrored.until_refused(&["more than 100 rows"]).await;
    place.shell("DELETE FROM items WHERE id > 5");
    mirrored.until_rows(6).await;
}

async fn a_bad_row_is_an_error_that_names_it_until_it_is_mended<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 3).await;
    let mirrored = Mirrored::open(&db, &store).await.unwrap();
    for (bad, words) in [("NULL", "does not decode"), ("13", "index function panicked")] {
        place.shell(&format!("UPDATE items SET n = {bad} WHERE id = 2"));
        mirrored.until_refused(&["items", "key 2", words]).await;
        assert_mentions(Mirrored::open(&db, &store).await, &["key 2", words]);
        place.shell("UPDATE items SET n = 2 WHERE id = 2");
        mirrored.until_rows(3).await;
    }
    place.shell("ALTER TABLE items RENAME n TO m");
    mirrored.until_refused(&["no column \"n\""]).await;
    place.shell("DELETE FROM items WHERE id = 1; ALTER TABLE items RENAME m TO n");
    mirrored.until_rows(2).await;

    let (small, mut builder) = (db.adopt::<u8, Item>("items").open().await.unwrap(), db.mirror());
    builder.table(&small);
    let mirror = builder.open().await.unwrap();
    place.shell("UPDATE items SET id = 300 WHERE id = 3");
    eventually(async || mirror.snapshot().is_err_and(|error| error.key() == Some("300"))).await;
    place.shell("DELETE FROM items WHERE id = 300");
    eventually(async || mirror.snapshot().is_ok()).await;
}

async fn a_rewrite_never_mixes_with_later_commits<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 2).await;
    let Mirrored { mirror, table, .. } = Mirrored::open(&db, &store).await.unwrap();
    let mut snapshots = mirror.snapshots();
    let rewrite = DB::pick(
        "ALTER TABLE items DROP COLUMN n; ALTER TABLE items ADD n bigint DEFAULT 20",
        "ALTER TABLE items ALTER n TYPE bigint USING 20",
    );
    place.shell(&format!("BEGIN; {rewrite}; UPDATE items SET n = 21 WHERE id = 1; COMMIT"));
    loop {
        match Vec::from_iter(next(&mut snapshots).await.unwrap().iter(&table).map(|(_, item)| item.n))[..] {
            [1, 2] => {}
            [21, 20] => break,
            ref never => panic!("the table never had {never:?}"),
        }
    }
}

async fn a_mirror_that_is_behind_or_stopped_fails<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = crate::place::with_numbers(place.connect_with(crate::log::stopped()).await).await;
    let mut builder = db.mirror().max_staleness(Duration::from_millis(300));
    builder.table(&numbers);
    let mirror = builder.open().await.unwrap();
    let mut errors = mirror.snapshots().filter(|now| std::future::ready(now.is_err()));
    assert!(assert_mentions(next(&mut errors).await, &["numbers", "behind"]).is_retryable());
    assert_eq!(mirror.status().health(), Health::Stale);

    eventually(async || {
        mirror.wait_for(&put(&db, &numbers, "a", 1).await, PATIENCE).await.is_ok() && mirror.snapshot().is_ok()
    })
    .await;
    db.shutdown().await;
    eventually(async || mirror.snapshot().is_err_and(|error| error.to_string().contains("stopped"))).await;
}

async fn catch_up_does_not_wait_for_a_mirror_that_serves_nothing<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    let mirrored = Mirrored::open(&db, &store).await.unwrap();
    place.shell("DROP TABLE items");
    db.catch_up(PATIENCE).await.unwrap();
    mirrored.until_refused(&["items", "gone"]).await;
    db.catch_up(PATIENCE).await.unwrap();

    place.shell("CREATE TABLE items (id bigint PRIMARY KEY, n bigint, note text)");
    mirrored.until_rows(0).await;
    place.shell("INSERT INTO items VALUES (1, 1, '')");
    db.catch_up(PATIENCE).await.unwrap();
    assert_eq!(mirrored.mirror.snapshot().unwrap().iter(&mirrored.table).len(), 1);
}

async fn handles_and_stores_of_others_are_refused<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    let (one, other) = (Mirrored::open(&db, &store).await.unwrap(), Mirrored::open(&db, &store).await.unwrap());
    let now = one.mirror.snapshot().unwrap();
    let misuses: [&dyn Fn(); 4] = [
        &|| _ = now.get(&other.table, &1),
        &|| _ = now.iter(&other.table),
        &|| _ = now.range(&other.by_n, ..),
        &|| _ = db.mirror().index(&other.table, |item| item.n),
    ];
    assert!(misuses.into_iter().all(|misuse| catch_unwind(AssertUnwindSafe(misuse)).is_err()));

    assert_mentions(Mirrored::open(&place.connect().await, &store).await, &["items", "another `Database`"]);
    assert_mentions(db.mirror().open().await, &["needs a table"]);
    let mirror = one.mirror;
    let around = db.derive("around", move |_, (): ()| async move { Ok(mirror.snapshot().is_ok()) });
    assert_mentions(around.open().await.unwrap().get(&()).await, &["no dependency"]);
}
