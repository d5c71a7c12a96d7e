//! A compare-and-set sees a change that fired no trigger.

use std::time::Duration;

use flowstore::sql::AdoptedStore;
use flowstore::{Database, Version};

use super::{ITEMS, Item, item, items, until_qty};
use crate::log::stopped;
use crate::place::{Engine, Place};
use crate::streams::eventually;

on_each_database!(
    a_migration_is_a_conflict_before_and_after_it_is_noticed,
    an_adoption_script_hides_no_migration,
    a_write_between_two_adoptions_is_a_conflict,
    a_version_from_a_lock_holds_until_the_row_changes,
);

type Items<DB> = AdoptedStore<i64, Item, DB>;

/// Multiplies every quantity by 100, and fires no trigger.
fn migration<DB: Engine>() -> String {
    let rebuild = format!(
        "BEGIN; {}; INSERT INTO rebuilt SELECT id, name, qty * 100, note FROM items;
         DROP TABLE items; ALTER TABLE rebuilt RENAME TO items; COMMIT",
        ITEMS.replace("items", "rebuilt")
    );
    DB::pick(rebuild, "ALTER TABLE items ALTER qty TYPE bigint USING qty * 100".into())
}

/// A process that looks at the log only once it has committed something.
async fn unaware<DB: Engine>(place: &Place<DB>) -> (Database<DB>, Items<DB>) {
    place.shell(&format!("{ITEMS}; INSERT INTO items VALUES (1, 'tea', 1, '')"));
    let db = place.connect_with(stopped()).await;
    let store = db.adopt("items").open().await.unwrap();
    (db, store)
}

async fn version<DB: Engine>(store: &Items<DB>) -> Version {
    store.get_versioned(&1).await.unwrap().unwrap().version()
}

/// Whether a `put_if` is taken. It is rolled back.
async fn takes<DB: Engine>(db: &Database<DB>, store: &Items<DB>, seen: Version) -> bool {
    let mut tx = db.begin().await.unwrap();
    let put = store.put_if(&mut tx, &1, Some(seen), Item { name: None, qty: -1 }).await;
    tx.rollback().await.unwrap();
    put.inspect_err(|error| assert!(error.is_conflict(), "{error}")).is_ok()
}

/// Waits until the store gives this quantity, at a version that `put_if` takes.
async fn until_agreed<DB: Engine>(db: &Database<DB>, store: &Items<DB>, qty: i64) {
    until_qty(store, 1, Some(qty)).await;
    eventually(async || takes(db, store, version(store).await).await).await;
}

async fn a_migration_is_a_conflict_before_and_after_it_is_noticed<DB: Engine>(place: Place<DB>) {
    let (db, store) = unaware(&place).await;
    let seen = version(&store).await;
    place.shell(&migration::<DB>());
    assert!(!takes(&db, &store, seen).await, "before anyone has noticed");

    let db = place.connect().await;
    let store = db.adopt("items").open().await.unwrap();
    until_agreed(&db, &store, 100).await;
    let raised = version(&store).await;
    assert!(raised > seen && !takes(&db, &store, seen).await);

    db.prune(Duration::ZERO).await.unwrap();
    store.invalidate_all();
    assert_eq!(version(&store).await, raised, "pruning must keep it");
    place.shell("UPDATE items SET qty = 101");
    until_agreed(&db, &store, 101).await;
    assert!(version(&store).await > raised);
}

async fn an_adoption_script_hides_no_migration<DB: Engine>(place: Place<DB>) {
    let (db, store) = unaware(&place).await;
    let (seen, script) = (version(&store).await, db.adopt::<i64, Item>("items").sql().await.unwrap());
    place.shell(&format!("{}; BEGIN; {script} COMMIT", migration::<DB>()));
    assert!(!takes(&db, &store, seen).await);
}

async fn a_write_between_two_adoptions_is_a_conflict<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    let seen = version(&store).await;
    drop(store);
    db.undo_adoption("items").await.unwrap();
    place.shell("UPDATE items SET qty = 2");
    let store = db.adopt("items").open().await.unwrap();
    until_agreed(&db, &store, 2).await;
    assert!(!takes(&db, &store, seen).await);
}

/// Nobody else can have noticed a transaction's own DDL.
async fn a_version_from_a_lock_holds_until_the_row_changes<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    let mut tx = db.begin().await.unwrap();
    DB::run(tx.connection(), "ALTER TABLE items ADD price integer").await.unwrap();
    let seen = store.get_for_update(&mut tx, &1).await.unwrap().unwrap().version();
    store.put_if(&mut tx, &1, Some(seen), item("tea", 2)).await.unwrap();
    assert!(store.put_if(&mut tx, &1, Some(seen), item("tea", 3)).await.unwrap_err().is_conflict());
    tx.commit().await.unwrap();
    until_agreed(&db, &store, 2).await;
}

#[cfg(feature = "postgres")]
mod postgres {
    use flowstore::sqlx::Postgres;
    use serde_json::Value;

    use super::*;
    use crate::capture::rights::service;
    use crate::plain_sql::PlainSql;

    const IS_STAMPED: &str =
        "SELECT stamp = flowstore_fingerprint('items'::regclass, 'flowstore_log', 'flowstore_version')
                              FROM flowstore_stores WHERE name = 'items'";

    #[tokio::test(flavor = "multi_thread")]
    async fn a_write_while_triggers_are_disabled_is_a_conflict() {
        let place = Postgres::place();
        let (db, store) = unaware(&place).await;
        let seen = version(&store).await;
        let other = place.connect().await;
        let watching = other.adopt("items").open().await.unwrap();
        place.shell("ALTER TABLE items DISABLE TRIGGER USER");
        eventually(async || place.shell(IS_STAMPED) == "t").await;
        place.shell("UPDATE items SET qty = 2");
        assert!(!takes(&db, &store, seen).await, "in a process that takes the triggers for whole");

        place.shell("ALTER TABLE items ENABLE TRIGGER USER");
        until_agreed(&other, &watching, 2).await;
        assert!(!takes(&other, &watching, seen).await);
    }

    /// Its version is older than any that is drawn for the migration.
    #[tokio::test(flavor = "multi_thread")]
    async fn a_write_that_is_under_way_when_a_migration_is_noticed_is_not_lost() {
        let place = Postgres::place();
        let (first, _) = unaware(&place).await;
        place.shell(&migration::<Postgres>());
        let mut slow = first.pool().begin().await.unwrap();
        Postgres::run(&mut slow, "UPDATE items SET qty = 101").await.unwrap();

        let db = place.connect().await;
        let store = db.adopt("items").open().await.unwrap();
        let has_tried = format!(
            "SELECT ({IS_STAMPED}) OR EXISTS (SELECT FROM flowstore_stores WHERE floor > 0 OR next_floor IS NOT NULL)"
        );
        eventually(async || place.shell(&has_tried) == "t").await;
        store.invalidate_all();
        let seen = version(&store).await;
        slow.commit().await.unwrap();
        until_agreed(&db, &store, 101).await;
        assert!(!takes(&db, &store, seen).await);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn triggers_that_can_only_log_resets_let_no_write_be_overwritten() {
        let place = Postgres::place();
        drop(unaware(&place).await);
        let db = service(&place, "SELECT, INSERT, UPDATE").1.connect().await;
        let store = db.adopt("items").open().await.unwrap();
        // This role cannot make the function again, and here need not.
        place.shell("ALTER TABLE items DROP note; UPDATE items SET qty = 2");
        until_agreed(&db, &store, 2).await;

        place.shell("ALTER TABLE items ALTER name TYPE int USING NULL");
        eventually(async || place.shell(IS_STAMPED) == "t").await;
        store.invalidate_all();
        let seen = version(&store).await;
        place.shell("UPDATE items SET qty = 3");
        assert!(!takes(&db, &store, seen).await);

        place.shell("ALTER TABLE items ALTER name TYPE timestamptz USING NULL");
        eventually(async || place.shell(IS_STAMPED) == "t").await;
        store.invalidate_all();
        let seen = version(&store).await;
        place.shell("UPDATE items SET qty = 4");
        place.connect().await.adopt::<Value, Value>("items").as_adopted().install().await.unwrap();
        until_qty(&store, 1, Some(4)).await;
        let locked =
            async || store.get_for_update(&mut db.begin().await.unwrap(), &1).await.unwrap().unwrap().version();
        eventually(async || locked().await == version(&store).await).await;
        assert!(locked().await > seen, "the repair must raise it");
    }
}
