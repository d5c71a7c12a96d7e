//! Only what is needed is logged, and what the log lacks is fetched or said to be unavailable.

use serde_json::{Value, json};

use super::{ITEMS, Item, item, items};
use crate::log::next_logged;
use crate::place::{Engine, Place, sql};
use crate::streams::next_commit;

on_each_database!(
    a_column_that_no_value_asks_for_stays_in_its_table,
    a_long_column_that_no_value_asks_for_takes_no_room_in_the_log,
    a_later_store_adds_its_columns,
    a_value_over_the_cap_is_fetched_or_unavailable,
    a_value_with_named_columns_has_only_those,
    a_column_that_is_no_longer_logged_leaves_the_log,
    an_undone_adoption_leaves_nothing_in_the_log,
    a_column_that_was_dropped_before_the_narrowing_leaves_the_log,
    a_narrowing_script_works_outside_a_transaction,
    a_script_that_was_printed_earlier_erases_what_it_stops_logging,
    a_tracking_script_that_was_printed_earlier_leaves_an_adoption_alone,
);

/// Logs through a `TxContext`, since SQLite logs the values of those alone.
async fn update<DB: Engine>(db: &flowstore::Database<DB>, statement: &str) {
    let mut tx = db.begin().await.unwrap();
    DB::run(tx.connection(), statement).await.unwrap();
    tx.commit().await.unwrap();
}

fn logged<DB: Engine>(place: &Place<DB>) -> String {
    let text = |column: &str| DB::pick(format!("CAST({column} AS TEXT)"), format!("convert_from({column}, 'UTF8')"));
    place.shell(&format!("SELECT {}, {} FROM flowstore_log", text("value"), text("old_value")))
}

async fn a_column_that_no_value_asks_for_stays_in_its_table<DB: Engine>(place: Place<DB>) {
    let (db, _) = items(&place).await;
    update(&db, "UPDATE items SET name = 'first'").await;
    let _audited = db.adopt::<i64, Item>("items").record_old_values().open().await.unwrap();
    update(&db, "UPDATE items SET name = 'second'").await;
    place.shell("DELETE FROM items");
    let log = logged(&place);
    assert!(log.contains("first") && log.contains("second") && !log.contains("secret"), "{log}");
}

async fn a_long_column_that_no_value_asks_for_takes_no_room_in_the_log<DB: Engine>(place: Place<DB>) {
    let (db, _store) = items(&place).await;
    // Random, so that it does not compress.
    let mut random = fastrand::Rng::with_seed(1);
    let note: String = (0..20_000).map(|_| random.alphanumeric()).collect();
    place.shell(&format!("UPDATE items SET note = '{note}'"));
    update(&db, &"UPDATE items SET qty = qty + 1;".repeat(500)).await;
    let size = DB::pick(
        "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
        "SELECT pg_total_relation_size('flowstore_log')",
    );
    let bytes = sql(&db, size).await[0][0];
    assert!(bytes < 3_000_000, "{bytes}");
}

async fn a_later_store_adds_its_columns<DB: Engine>(place: Place<DB>) {
    let (db, narrow) = items(&place).await;
    let wide = place.connect().await.adopt::<i64, Value>("items").open().await.unwrap();
    let (mut narrow_events, mut wide_events) = (narrow.subscribe(), wide.subscribe());
    update(&db, "UPDATE items SET qty = 2").await;
    assert_eq!(next_commit(&mut narrow_events).await, [(1, Some(item("tea", 2)))]);
    let row = json!({"id": 1, "name": "tea", "qty": 2, "note": "secret"});
    assert_eq!(next_commit(&mut wide_events).await, [(1, Some(row))]);
    assert!(logged(&place).contains("secret"));
}

async fn a_value_over_the_cap_is_fetched_or_unavailable<DB: Engine>(place: Place<DB>) {
    place.shell(ITEMS);
    let db = place.connect().await;
    let store = db.adopt::<i64, Item>("items").max_logged_value(100).open().await.unwrap();
    let (mut events, mut changes) = (store.subscribe(), db.changes().open().await.unwrap());
    let long = "x".repeat(20_000);
    place.shell(&format!("INSERT INTO items VALUES (1, '{long}', 0, '')"));
    assert_eq!(next_commit(&mut events).await, [(1, Some(item(&long, 0)))]);
    assert_eq!(next_logged(&mut changes).await.deltas(&store).await.unwrap().deltas().len(), 1);
    for qty in 1..=2 {
        update(&db, &format!("UPDATE items SET qty = {qty}")).await;
        assert_eq!(next_commit(&mut events).await, [(1, Some(item(&long, qty)))]);
    }
    assert_eq!(sql(&db, "SELECT CAST(max(length(value)) AS bigint) FROM flowstore_log").await, [[0]]);

    // The change stream comes too late for the first value.
    let late = next_logged(&mut changes).await.deltas(&store).await.unwrap();
    assert_eq!((late.deltas().len(), late.unavailable().len()), (0, 1));
    let late = next_logged(&mut changes).await.deltas(&store).await.unwrap();
    assert_eq!((late.deltas()[0].value().unwrap().qty, late.unavailable().len()), (2, 0));
}

async fn a_value_with_named_columns_has_only_those<DB: Engine>(place: Place<DB>) {
    let (db, _) = items(&place).await;
    let store = db.adopt::<i64, Value>("items").columns(["qty"]).open().await.unwrap();
    let mut events = store.subscribe();
    assert_eq!(*store.get(&1).await.unwrap().unwrap(), json!({"id": 1, "qty": 1}));
    place.shell("UPDATE items SET qty = 2");
    assert_eq!(next_commit(&mut events).await, [(1, Some(json!({"id": 1, "qty": 2})))]);
}

/// Logs the column `note`, and has `stop` end that.
async fn stop_logging<DB: Engine>(place: &Place<DB>, stop: impl AsyncFnOnce(&flowstore::Database<DB>)) {
    let (db, numbers) = crate::place::with_numbers(items(place).await.0).await;
    let store = db.adopt::<i64, Value>("items").record_old_values().open().await.unwrap();
    let mut changes = db.changes().open().await.unwrap();
    update(&db, "UPDATE items SET qty = 2").await;
    crate::place::put(&db, &numbers, "a", 1).await;
    let version = store.get_versioned(&1).await.unwrap().unwrap().version();
    drop(store);
    assert!(logged(place).contains("secret"));
    stop(&db).await;
    assert!(!logged(place).contains("secret"), "{}", logged(place));
    // The late reader loses nothing of other stores.
    assert!(next_logged(&mut changes).await.resets("items"));
    assert_eq!(next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas().len(), 1);
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    assert!(store.get_versioned(&1).await.unwrap().unwrap().version() > version);
}

async fn a_column_that_is_no_longer_logged_leaves_the_log<DB: Engine>(place: Place<DB>) {
    stop_logging(&place, async |db| drop(db.adopt::<i64, Item>("items").install().await.unwrap())).await;
}

async fn an_undone_adoption_leaves_nothing_in_the_log<DB: Engine>(place: Place<DB>) {
    stop_logging(&place, async |db| db.undo_adoption("items").await.unwrap()).await;
}

async fn a_column_that_was_dropped_before_the_narrowing_leaves_the_log<DB: Engine>(place: Place<DB>) {
    stop_logging(&place, async |db| {
        place.shell("ALTER TABLE items DROP COLUMN note");
        // The triggers are made again for the columns that are left.
        db.adopt::<i64, Value>("items").install().await.unwrap();
        db.adopt::<i64, Item>("items").install().await.unwrap();
    })
    .await;
}

/// The shell commits each statement of a file by itself.
fn run_as_file<DB: Engine>(place: &Place<DB>, script: &str) {
    std::fs::write(place.file("script.sql"), script).unwrap();
    place.shell(&format!("{} {}", DB::pick(".read", "\\i"), place.file("script.sql")));
}

async fn a_narrowing_script_works_outside_a_transaction<DB: Engine>(place: Place<DB>) {
    stop_logging(&place, async |db| {
        let script = db.adopt::<i64, Item>("items").sql().await.unwrap();
        for script in [&script, &db.undo_adoption_sql("items").await.unwrap()] {
            assert!(script.lines().next().unwrap().contains("one transaction"));
            assert_eq!(script.contains("SET LOCAL lock_timeout"), DB::pick(false, true));
        }
        run_as_file(&place, &script);
    })
    .await;
}

async fn a_script_that_was_printed_earlier_erases_what_it_stops_logging<DB: Engine>(place: Place<DB>) {
    let elsewhere = DB::place();
    elsewhere.shell(ITEMS);
    let script = elsewhere.connect().await.adopt::<i64, Item>("items").sql().await.unwrap();
    let script = format!("{}; {script} COMMIT", DB::pick("BEGIN IMMEDIATE", "BEGIN"));
    stop_logging(&place, async |db| {
        place.shell(&script);
        assert!(!logged(&place).contains("secret"));
        update(db, "UPDATE items SET name = 'kept'").await;
        place.shell(&script);
        assert!(logged(&place).contains("kept"), "the second run narrows nothing");
    })
    .await;
}

async fn a_tracking_script_that_was_printed_earlier_leaves_an_adoption_alone<DB: Engine>(place: Place<DB>) {
    place.shell(ITEMS);
    let db = place.connect().await;
    for columns in [&["name"][..], &["name", "qty"]] {
        let script = db.track_sql(["items"]).await.unwrap();
        let script = format!("{}; {script} COMMIT", DB::pick("BEGIN IMMEDIATE", "BEGIN"));
        place.shell(&script);
        db.adopt::<i64, Value>("items").columns(columns.iter().copied()).install().await.unwrap();
        let refusal = DB::shell(&place).arg(script).output().unwrap().stderr;
        assert!(String::from_utf8_lossy(&refusal).contains("print it again"));
        assert_eq!(db.check(&["items"]).await.unwrap()[0].logged[1..], *columns);
    }
}
