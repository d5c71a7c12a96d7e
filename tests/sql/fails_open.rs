//! What cannot be shown to be fresh is read from the database, and the status says why.

use std::time::Duration;

use flowstore::sql::{Derived, Index};
use flowstore::sqlx::Sqlite;
use flowstore::{Database, FlowStore, Health, Status, WhenStale};
use futures::StreamExt;
use serde_json::{Value, json};

use crate::log::stopped;
use crate::place::{Engine, Place};
use crate::plain_sql::PlainSql;
use crate::snapshots::{Item, Items, items};
use crate::streams::{Mirror, PATIENCE, assert_mentions, eventually, next};

on_each_database!(
    a_table_that_is_no_longer_adopted_is_read_from_the_database,
    watches_and_views_read_through_while_the_feed_is_behind,
    reads_that_go_around_the_cache_share_no_run,
    a_refused_write_needs_no_second_connection_of_the_pool,
    a_store_that_follows_an_uncached_one_is_uncached,
    a_derived_value_follows_the_ddl_of_a_table_that_is_not_adopted,
    a_read_follows_ddl_while_the_feed_is_behind,
    an_uncached_watch_sees_a_field_that_is_not_serialized,
    verify_finds_nothing_to_repair_while_nothing_is_cached,
);

/// Short, since watches and views read again this often.
const BOUND: Duration = Duration::from_millis(500);

/// Every way to read the first row of `items`.
struct Readers<DB: Engine> {
    db: Database<DB>,
    store: Items<DB>,
    by_note: Index<String, i64, Item>,
    /// By SQL, by key and by group.
    derived: Derived<u8, i64>,
}

impl<DB: Engine> Readers<DB> {
    async fn open(db: Database<DB>, policy: WhenStale) -> Self {
        let store = db.adopt::<i64, Item>("items").max_staleness(BOUND).when_stale(policy).open().await.unwrap();
        let by_note = store.index("note").max_staleness(BOUND).when_stale(policy).open().await.unwrap();
        let (rows, groups) = (store.clone(), by_note.clone());
        let derived = db.derive("n", move |cx, way: u8| async move {
            Ok(match way {
                0 => DB::number(&cx, "SELECT n FROM items").await?,
                1 => cx.get(&rows, &1).await?.unwrap().n,
                _ => cx.find(&groups, "").await?.iter().map(|(_, item)| item.n).sum(),
            })
        });
        Self { derived: derived.max_staleness(BOUND).when_stale(policy).open().await.unwrap(), db, store, by_note }
    }

    async fn read(&self) -> Vec<flowstore::Result<i64>> {
        let mut reads = self.store.get_many(&[1, 1]).await;
        reads.extend([self.store.get(&1).await, self.by_note.get_one("").await]);
        let mut reads = Vec::from_iter(reads.into_iter().map(|item| Ok(item?.unwrap().n)));
        for way in 0..3 {
            reads.push(self.derived.get(&way).await.map(|n| *n));
        }
        reads
    }

    /// No read may fail.
    async fn give(&self, n: i64) -> bool {
        self.read().await.into_iter().filter(|read| *read.as_ref().unwrap() != n).count() == 0
    }

    fn statuses(&self) -> [Status; 3] {
        [self.store.status(), self.by_note.status(), self.derived.status()]
    }

    /// Then checks that a change is read at once, with nothing to announce it.
    async fn until_uncached(&self, place: &Place<DB>, n: i64, cause: &str) {
        let says_why = |status: &Status| {
            json!(status.health()) == "uncached" && status.last_error().unwrap().to_string().contains(cause)
        };
        eventually(async || self.give(n - 1).await && self.statuses().iter().all(says_why)).await;
        place.shell(&format!("UPDATE items SET n = {n}"));
        assert!(self.give(n).await && self.store.get_cached(&1).is_none());
        assert_mentions(self.db.auto_commit().put(&self.store, &1, Item { n: 0 }).await, &["items", cause]);
    }

    async fn until_cached(&self, n: i64) {
        let loads = || [self.store.stats(), self.by_note.stats(), self.derived.stats()].map(|stats| stats.loads);
        eventually(async || {
            let before = loads();
            self.give(n).await && loads() == before && json!(self.db.status().health) == "live"
        })
        .await;
    }

    /// Checks that watches and views find a change that no feed brings.
    async fn follow_a_change(&self, place: &Place<DB>, n: i64) {
        let (mut row, mut group, mut sum) = (self.store.watch(&1), self.by_note.watch(""), self.derived.watch(&0));
        let (mut view, mut copy) = (self.store.view(|_, _| true), None);
        for n in [n - 1, n] {
            place.shell(&format!("UPDATE items SET n = {n}"));
            while next(&mut row).await.unwrap().unwrap().value().n != n {}
            while next(&mut group).await.unwrap().iter().all(|(_, item)| item.n != n) {}
            while *next(&mut sum).await.unwrap() != n {}
            while copy != Some(n) {
                if let flowstore::ViewEvent::Delta(delta) = next(&mut view).await.unwrap() {
                    copy = delta.value().map(|item| item.n);
                }
            }
        }
    }
}

async fn a_table_that_is_no_longer_adopted_is_read_from_the_database<DB: Engine>(place: Place<DB>) {
    let (owner, _) = items(&place, 1).await;
    let readers = Readers::open(place.connect().await, WhenStale::ReadThrough).await;
    let strict = Readers::open(place.connect().await, WhenStale::Fail).await;
    readers.until_cached(1).await;

    owner.undo_adoption("items").await.unwrap();
    readers.until_uncached(&place, 2, "not adopted").await;
    readers.follow_a_change(&place, 4).await;
    let names_it =
        |read: &flowstore::Result<i64>| read.as_ref().is_err_and(|error| error.to_string().contains("adopted"));
    eventually(async || strict.read().await.iter().all(names_it)).await;
    assert_eq!(strict.store.status().health(), Health::LoadsFailing);

    owner.adopt::<i64, serde_json::Value>("items").install().await.unwrap();
    readers.until_cached(4).await;
}

async fn watches_and_views_read_through_while_the_feed_is_behind<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    Readers::open(place.connect_with(stopped()).await, WhenStale::ReadThrough).await.follow_a_change(&place, 3).await;

    let db = place.connect_with(stopped()).await;
    let strict = Readers::open(db, WhenStale::Fail).await;
    let streams = [
        strict.store.watch(&1).map(|item| item.map(drop)).boxed(),
        strict.store.view(|_, _| true).map(|item| item.map(drop)).boxed(),
        strict.derived.watch(&0).map(|item| item.map(drop)).boxed(),
    ];
    for stream in streams {
        let mut errors = stream.filter(|item| std::future::ready(item.is_err()));
        assert!(assert_mentions(next(&mut errors).await, &["behind"]).is_retryable());
    }
}

async fn reads_that_go_around_the_cache_share_no_run<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE loose (n bigint); INSERT INTO loose VALUES (1)");
    let (db, (tell, mut has_read)) = (place.connect().await, tokio::sync::mpsc::unbounded_channel());
    let loose = db.derive("loose", move |cx, (): ()| async move {
        let (n, (go_on, may_go_on)) = (DB::number(&cx, "SELECT n FROM loose").await?, tokio::sync::oneshot::channel());
        tell.send(go_on).unwrap();
        may_go_on.await.map(|()| n).map_err(flowstore::Error::other)
    });
    let loose = loose.load_timeout(PATIENCE).open().await.unwrap();
    // The first time, nobody knows yet that its table cannot be followed.
    for n in [1, 2] {
        let later = async {
            let go_on = has_read.recv().await.unwrap();
            place.shell("UPDATE loose SET n = n + 1");
            let release_both = async {
                go_on.send(()).unwrap();
                tokio::time::timeout(PATIENCE, has_read.recv()).await.unwrap().unwrap().send(()).unwrap();
            };
            tokio::join!(biased; loose.get(&()), release_both).0
        };
        let (earlier, later) = tokio::join!(loose.get(&()), later);
        assert_eq!((*earlier.unwrap(), *later.unwrap()), (n, n + 1));
    }
}

async fn a_refused_write_needs_no_second_connection_of_the_pool<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place, 1).await;
    db.undo_adoption("items").await.unwrap();
    let mut tx = db.begin().await.unwrap();
    let _rest_of_the_pool = futures::future::try_join_all((1..10).map(|_| db.pool().acquire())).await.unwrap();
    assert_mentions(store.put(&mut tx, &1, Item { n: 2 }).await.map(drop), &["not adopted"]);
}

async fn a_store_that_follows_an_uncached_one_is_uncached<DB: Engine>(place: Place<DB>) {
    let (db, upstream) = items(&place, 1).await;
    let store = FlowStore::builder(upstream.loader()).follow(upstream.subscribe()).build().unwrap();
    db.undo_adoption("items").await.unwrap();
    eventually(async || store.status().health() == Health::Uncached).await;
    for n in [2, 3] {
        place.shell(&format!("UPDATE items SET n = {n}"));
        assert_eq!(store.get(&1).await.unwrap().unwrap().n, n);
    }
}

async fn a_derived_value_follows_the_ddl_of_a_table_that_is_not_adopted<DB: Engine>(place: Place<DB>) {
    let db = items(&place, 1).await.0;
    let rows = db.adopt::<i64, Value>("items").open().await.unwrap();
    let row = db.derive("row", move |cx, (): ()| async move { cx.get(&rows, &1).await }).open().await.unwrap();
    db.undo_adoption("items").await.unwrap();
    db.catch_up(PATIENCE).await.unwrap();
    place.shell("ALTER TABLE items DROP COLUMN note; ALTER TABLE items ADD COLUMN extra bigint DEFAULT 7");
    eventually(async || row.get(&()).await.is_ok_and(|row| json!(row) == json!({"id": 1, "n": 1, "extra": 7}))).await;
}

async fn a_read_follows_ddl_while_the_feed_is_behind<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    let rows =
        place.connect_with(stopped()).await.adopt::<i64, Value>("items").max_staleness(BOUND).open().await.unwrap();
    place.shell("ALTER TABLE items ADD COLUMN extra bigint DEFAULT 7");
    eventually(async || rows.get(&1).await.unwrap().unwrap()["extra"] == 7).await;
}

async fn an_uncached_watch_sees_a_field_that_is_not_serialized<DB: Engine>(place: Place<DB>) {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Secret {
        #[serde(skip_serializing)]
        n: i64,
    }
    let db = items(&place, 1).await.0;
    let store = db.adopt::<i64, Secret>("items").max_staleness(BOUND).open().await.unwrap();
    db.undo_adoption("items").await.unwrap();
    let mut watch = store.watch(&1);
    for n in [2, 3, 4, 5] {
        place.shell(&format!("UPDATE items SET n = {n}"));
        while next(&mut watch).await.unwrap().unwrap().value().n != n {}
    }
}

async fn verify_finds_nothing_to_repair_while_nothing_is_cached<DB: Engine>(place: Place<DB>) {
    let (owner, _) = items(&place, 1).await;
    let readers = Readers::open(place.connect().await, WhenStale::ReadThrough).await;
    let follower = FlowStore::builder(readers.store.loader()).follow(readers.store.subscribe()).build().unwrap();
    owner.undo_adoption("items").await.unwrap();
    readers.until_uncached(&place, 2, "not adopted").await;
    eventually(async || follower.status().health() == Health::Uncached).await;
    assert_eq!(follower.get(&1).await.unwrap().unwrap().n, 2);

    place.shell("UPDATE items SET n = 3");
    // The follower is first, since a repair upstream would empty it.
    let of_follower = follower.verify(10).await.unwrap();
    let (store, derived) = (readers.store.verify(10).await.unwrap(), readers.derived.verify(10).await.unwrap());
    assert_eq!([store.stale().len(), of_follower.stale().len(), derived.stale().len()], [0; 3]);

    owner.adopt::<i64, Value>("items").install().await.unwrap();
    readers.until_cached(3).await;
    eventually(async || follower.get(&1).await.unwrap().unwrap().n == 3 && follower.get_cached(&1).is_some()).await;
}

/// The repair waits for the load's lock.
#[tokio::test(flavor = "multi_thread")]
async fn reads_go_on_during_a_bulk_load_that_has_dropped_the_triggers() {
    let place = Sqlite::place();
    let readers = Readers::open(items(&place, 1).await.0, WhenStale::ReadThrough).await;
    let drop_triggers = place.shell(
        "SELECT format('DROP TRIGGER %w;', name) FROM sqlite_schema WHERE tbl_name = 'items' AND type = 'trigger'",
    );
    let mut loader = readers.db.pool().acquire().await.unwrap();
    let load = format!("BEGIN IMMEDIATE; {drop_triggers} COMMIT; BEGIN IMMEDIATE; UPDATE items SET n = 2");
    Sqlite::run(&mut loader, &load).await.unwrap();
    eventually(async || readers.store.status().health() == Health::Uncached).await;
    assert!(readers.give(1).await);
    Sqlite::run(&mut loader, "COMMIT").await.unwrap();
    readers.until_cached(2).await;
}

/// The pool's one connection works, and no other can be made.
#[tokio::test(flavor = "multi_thread")]
async fn stores_open_and_answer_though_the_log_cannot_be_read() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let pool = flowstore::sqlx::sqlite::SqlitePoolOptions::new().max_connections(1).connect(&place.url).await.unwrap();
    let (options, db) = ((*pool.connect_options()).clone(), Database::new(pool).await.unwrap());
    db.pool().set_connect_options(options.clone().filename(place.file("no/such/file")));

    let store = db.adopt::<i64, Item>("items").max_staleness(BOUND).open().await.unwrap();
    let (mut view, mut copy) = (store.view(|_, _| true).map(|event| event.map(numbers)), Mirror::new());
    for n in [2, 3] {
        place.shell(&format!("UPDATE items SET n = {n}"));
        assert_eq!((store.get(&1).await.unwrap().unwrap().n, json!(store.status().health())), (n, json!("stale")));
    }
    copy.until(&mut view, |copy| copy.entries[&1] == 3).await;

    // The log's reader starts after this commit, so what was loaded before must not be served.
    place.shell("UPDATE items SET n = 4");
    db.pool().set_connect_options(options);
    eventually(async || json!(store.status().health()) == "live").await;
    assert_eq!(store.get(&1).await.unwrap().unwrap().n, 4);
    copy.until(&mut view, |copy| copy.entries[&1] == 4).await;
}

fn numbers(event: flowstore::ViewEvent<i64, Item>) -> flowstore::ViewEvent<i64, i64> {
    use flowstore::{VersionedMapEvent::Upsert, ViewEvent};
    match event {
        ViewEvent::Delta(Upsert { key, value, version }) => {
            ViewEvent::Delta(Upsert { key, value: value.n.into(), version })
        }
        ViewEvent::Ready => ViewEvent::Ready,
        _ => ViewEvent::Reset,
    }
}

#[cfg(feature = "postgres")]
mod postgres {
    use flowstore::sqlx::Postgres;

    use super::*;
    use crate::tenants::new_role;

    /// A role with the manual's grants, which may neither adopt `items` nor mend its triggers.
    fn service(place: &Place<Postgres>) -> Place<Postgres> {
        let (role, as_role) = new_role(place);
        let grants = include_str!("../../docs/setup.md").split("```sql").nth(1).unwrap().split("```").next().unwrap();
        place.shell(&format!("{}; GRANT SELECT, INSERT, UPDATE ON items TO {role}", grants.replace("service", &role)));
        as_role
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn reads_go_on_while_triggers_are_disabled_and_caching_comes_back() {
        for has_least_grants in [false, true] {
            let place = Postgres::place();
            items(&place, 1).await.0.shutdown().await;
            let service = has_least_grants.then(|| service(&place));
            let open = async || {
                Readers::open(service.as_ref().unwrap_or(&place).connect().await, WhenStale::ReadThrough).await
            };
            let running = open().await;
            running.until_cached(1).await;

            place.shell("ALTER TABLE items DISABLE TRIGGER USER");
            running.until_uncached(&place, 2, "is disabled").await;
            let started_since = open().await;
            started_since.until_uncached(&place, 3, "is disabled").await;
            running.follow_a_change(&place, 5).await;

            place.shell("ALTER TABLE items ENABLE TRIGGER USER");
            for n in [5, 6] {
                running.until_cached(n).await;
                started_since.until_cached(n).await;
                place.shell("UPDATE items SET n = n + 1");
            }
            let problem = running.db.check(&["items"]).await.unwrap().remove(0).problem;
            assert!(
                !has_least_grants || problem.unwrap().contains("replica"),
                "only the owner can restore how they fire"
            );
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_repair_that_a_long_reader_kept_out_is_tried_again() {
        let place = Postgres::place();
        let (db, store) = items(&place, 1).await;
        place.shell("ALTER TABLE items DISABLE TRIGGER USER");
        eventually(async || store.status().health() == Health::Uncached).await;
        let mut reader = db.pool().begin().await.unwrap();
        Postgres::run(&mut reader, "SELECT n FROM items").await.unwrap();
        let stamp = || place.shell("SELECT stamp FROM flowstore_stores WHERE kind = 'adopted'");
        let before = stamp();
        place.shell("ALTER TABLE items ENABLE TRIGGER USER");
        eventually(async || stamp() != before && store.status().health() == Health::Live).await;
        reader.commit().await.unwrap();
        eventually(async || db.check(&["items"]).await.unwrap()[0].problem.is_none()).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn runs_that_wait_for_a_locked_table_hold_up_no_other_key() {
        let place = Postgres::place();
        let db = items(&place, 1).await.0;
        place.shell("CREATE TABLE locked (n bigint); INSERT INTO locked VALUES (7)");
        let (tell, mut has_begun) = tokio::sync::mpsc::unbounded_channel();
        let derived = db.derive("n", move |cx, key: u8| async move {
            tell.send(key).unwrap();
            Ok(Postgres::number(&cx, if key == 0 { "SELECT n FROM items" } else { "SELECT n FROM locked" }).await?)
        });
        let derived = derived.load_timeout(PATIENCE).open().await.unwrap();
        let mut lock = place.connect().await.pool().begin().await.unwrap();
        Postgres::run(&mut lock, "LOCK TABLE locked").await.unwrap();
        let other_key = async {
            let mut begun = std::collections::BTreeSet::new();
            while begun.len() < 10 {
                begun.insert(has_begun.recv().await);
            }
            assert_eq!(*derived.get(&0).await.unwrap(), 1);
            lock.rollback().await.unwrap();
        };
        let keys = Vec::from_iter(1..=10);
        let (waiting, ()) =
            tokio::join!(futures::future::try_join_all(keys.iter().map(|key| derived.get(key))), other_key);
        assert_eq!(waiting.unwrap(), vec![7.into(); 10]);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_table_that_this_role_may_not_adopt_is_read_until_its_owner_has() {
        let place = Postgres::place();
        place.shell(
            "CREATE TABLE items (id bigint PRIMARY KEY, n bigint, note text); INSERT INTO items VALUES (1, 1, '')",
        );
        let owner = place.connect().await;
        let readers = Readers::open(service(&place).connect().await, WhenStale::ReadThrough).await;
        readers.until_uncached(&place, 2, "not adopted").await;
        owner.adopt::<i64, serde_json::Value>("items").install().await.unwrap();
        readers.until_cached(2).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_schema_that_this_role_has_lost_stops_no_other_store() {
        let place = Postgres::place();
        items(&place, 1).await;
        place.shell(
            "CREATE SCHEMA other; CREATE TABLE other.notes (id bigint PRIMARY KEY);
             GRANT USAGE ON SCHEMA other TO PUBLIC; GRANT SELECT ON other.notes TO PUBLIC",
        );
        let readers = Readers::open(service(&place).connect().await, WhenStale::ReadThrough).await;
        let notes = readers.db.adopt::<i64, Value>("other.notes").open().await.unwrap();
        place.shell("REVOKE USAGE ON SCHEMA other FROM PUBLIC");
        eventually(async || notes.status().health() == Health::LoadsFailing).await;
        assert_mentions(notes.get(&1).await, &["USAGE"]);
        place.shell("UPDATE items SET n = 2");
        readers.store.wait_for(&readers.db.receipt().await.unwrap(), PATIENCE).await.unwrap();
        assert!(readers.give(2).await);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_look_for_ddl_that_stalls_fails_no_read() {
        let place = Postgres::place();
        let (owner, db) = (items(&place, 1).await.0, place.connect_with(stopped()).await);
        let store = db.adopt::<i64, Item>("items").max_staleness(BOUND).open().await.unwrap();
        eventually(async || store.status().health() == Health::Stale).await;
        let mut holder = owner.pool().begin().await.unwrap();
        Postgres::run(&mut *holder, "LOCK TABLE pg_enum").await.unwrap();
        // With the feed behind, the first read looks for DDL, which reads that catalog.
        assert_eq!(store.get(&1).await.unwrap().unwrap().n, 1);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn a_table_that_can_no_longer_be_captured_is_read_from_the_database() {
        let place = Postgres::place();
        let running = Readers::open(items(&place, 1).await.0, WhenStale::ReadThrough).await;
        place.shell("ALTER TABLE items SET UNLOGGED");
        running.until_uncached(&place, 2, "unlogged").await;
        Readers::open(place.connect().await, WhenStale::ReadThrough).await.until_uncached(&place, 3, "unlogged").await;
        place.shell("ALTER TABLE items SET LOGGED");
        running.until_cached(3).await;
    }
}
