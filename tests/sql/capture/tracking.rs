//! Any table can be tracked, and none of its data is copied for that.

use std::time::Duration;

use flowstore::sql::{DatabaseOptions, TableState};
use flowstore::{Database, Health};
use futures::future::join_all;

use super::{ITEMS, Item, cached, item, items, until_qty};
use crate::log::next_logged;
use crate::place::{Engine, Place, put, with_numbers};
use crate::streams::{PATIENCE, assert_mentions, eventually, eventually_sees};

on_each_database!(
    a_table_with_no_key_is_followed,
    no_value_of_a_column_that_is_not_looked_up_reaches_the_log,
    an_unknown_name_changes_nothing,
    a_tracked_table_is_no_store,
    a_later_index_gets_its_tag,
    tracking_outlives_an_adoption_and_can_be_undone,
    the_script_tracks_a_new_database_and_can_run_twice,
    a_receipt_is_waited_for_by_every_cache,
    a_service_starts_while_its_triggers_are_gone,
    replicas_capture_the_same_tables_at_once,
);

async fn a_table_with_no_key_is_followed<DB: Engine>(place: Place<DB>) {
    place.shell(
        "CREATE TABLE follows (who bigint, whom bigint); CREATE TABLE users (id bigint, email text);
         CREATE UNIQUE INDEX emails ON users (lower(email))",
    );
    let db = place.connect().await;
    assert!(db.check(&["follows"]).await.unwrap()[0].trackable);
    db.track(["follows", "users"]).await.unwrap();
    let count = cached(&db, "SELECT count(*) FROM follows JOIN users ON id = whom WHERE who = 1").await;
    let replace = DB::pick("REPLACE INTO users VALUES (3, 'A')", "UPDATE users SET id = 3");
    let writes = [("INSERT INTO users VALUES (2, 'a'); INSERT INTO follows VALUES (1, 2), (1, 2)", 2), (replace, 0)];
    for (write, expected) in writes {
        place.shell(write);
        db.catch_up(PATIENCE).await.unwrap();
        assert_eq!(*count.get(&()).await.unwrap(), expected);
    }
    // A process reads its own commits at once.
    for (write, expected) in
        [("UPDATE follows SET whom = 3", 2), (DB::pick("DELETE FROM follows", "TRUNCATE follows"), 0)]
    {
        let mut tx = db.begin().await.unwrap();
        DB::run(tx.connection(), write).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(*count.get(&()).await.unwrap(), expected);
    }
}

async fn no_value_of_a_column_that_is_not_looked_up_reaches_the_log<DB: Engine>(place: Place<DB>) {
    place.shell(ITEMS);
    place.connect().await.track(["items"]).await.unwrap();
    place.shell("INSERT INTO items VALUES (123456789, 'tea', 1, 'secret'); UPDATE items SET note = 'secrets'; DELETE FROM items");
    let log = place.shell("SELECT * FROM flowstore_log; SELECT * FROM flowstore_meta; SELECT * FROM flowstore_entries");
    assert_eq!(
        place.shell("SELECT count(*) FROM flowstore_log WHERE tags IS NOT NULL AND key IS NULL AND value IS NULL"),
        "3"
    );
    assert!(!log.contains("secret") && !log.contains("tea"), "{log}");
    assert_eq!(log.contains("123456789"), DB::pick(true, false));
}

async fn an_unknown_name_changes_nothing<DB: Engine>(place: Place<DB>) {
    place.shell(&format!("{ITEMS}; CREATE VIEW names AS SELECT name FROM items; CREATE TABLE numbers (n int)"));
    let (db, _numbers) = place.numbers().await;
    assert_mentions(db.track(["items", "itmes"]).await, &["itmes", "no such table"]);
    assert_mentions(db.track(["items", "names"]).await, &["names", "view"]);
    assert_mentions(db.track(["items", "numbers"]).await, &["numbers", "managed store"]);
    assert_eq!(db.check(&["items"]).await.unwrap()[0].state, TableState::Adoptable);
}

async fn a_tracked_table_is_no_store<DB: Engine>(place: Place<DB>) {
    place.shell(ITEMS);
    let (db, numbers) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    db.track(["items"]).await.unwrap();
    place.shell("INSERT INTO items (id) VALUES (1); ALTER TABLE items ADD later int");
    put(&db, &numbers, "a", 1).await;
    assert_eq!(Vec::from_iter(next_logged(&mut changes).await.stores()), ["numbers"]);
    let mut copy = db.changes().with_snapshot().open().await.unwrap();
    assert!(matches!(crate::streams::next(&mut copy).await, Ok(flowstore::sql::LogEvent::Reset(_))));
    assert_eq!(Vec::from_iter(next_logged(&mut copy).await.stores()), ["numbers"]);
    let overview = db.overview().await.unwrap();
    assert_eq!((overview.stores.len(), overview.tracked), (1, vec!["items".to_owned()]));
    assert_mentions(db.store::<u8, u8>("items").open().await, &["tracked table"]);
}

async fn a_later_index_gets_its_tag<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    let tagged = async || db.check(&["items"]).await.unwrap().remove(0).tagged.join(" ");
    assert_eq!(tagged().await, "id qty");
    let version = store.get_versioned(&1).await.unwrap().unwrap().version();
    place.shell("CREATE INDEX notes ON items (note)");
    eventually_sees(tagged, |tagged| tagged == "id qty note").await;
    store.invalidate_all();
    assert_eq!(store.get_versioned(&1).await.unwrap().unwrap().version(), version, "an index is no reset");
}

async fn tracking_outlives_an_adoption_and_can_be_undone<DB: Engine>(place: Place<DB>) {
    place.shell(&format!("{ITEMS}; INSERT INTO items VALUES (1, 'tea', 1, '')"));
    let db = place.connect().await;
    db.track(["items"]).await.unwrap();
    let sum = cached(&db, "SELECT CAST(sum(qty) AS bigint) FROM items").await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    db.track(["items"]).await.unwrap();
    db.auto_commit().put(&store, &1, item("tea", 2)).await.unwrap();
    assert_eq!(*sum.get(&()).await.unwrap(), 2);
    assert_mentions(db.undo_tracking("items").await, &["it is adopted"]);

    db.undo_adoption("items").await.unwrap();
    assert_eq!(store.status().health(), Health::Uncached);
    let check = db.check(&["items"]).await.unwrap().remove(0);
    assert_eq!((check.state, check.adopted, check.logged.len()), (TableState::Whole, false, 0));
    place.shell("UPDATE items SET qty = 3");
    db.catch_up(PATIENCE).await.unwrap();
    assert_eq!(*sum.get(&()).await.unwrap(), 3);

    db.undo_tracking("items").await.unwrap();
    place.shell("UPDATE items SET qty = 4");
    assert_eq!(*sum.get(&()).await.unwrap(), 4);
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log WHERE tags IS NOT NULL"), "0");
    let triggers = DB::pick(
        "sqlite_schema WHERE tbl_name = 'items' AND type = 'trigger'",
        "pg_trigger WHERE tgrelid = 'items'::regclass",
    );
    assert_eq!(place.shell(&format!("SELECT count(*) FROM {triggers}")), "0");
    assert_mentions(db.undo_tracking("items").await, &["not a tracked table"]);
    until_qty(&db.adopt("items").open().await.unwrap(), 1, Some(4)).await;
}

async fn the_script_tracks_a_new_database_and_can_run_twice<DB: Engine>(place: Place<DB>) {
    let partitions = "PARTITION BY LIST (n); CREATE TABLE one PARTITION OF parts FOR VALUES IN (1)";
    place.shell(&format!("{ITEMS}; CREATE TABLE parts (n int) {}", DB::pick("", partitions)));
    let looker = place.connect_with(DatabaseOptions::new().set_up(false)).await;
    let script = looker.track_sql(["items", "parts"]).await.unwrap();
    assert_eq!(looker.overview().await.unwrap().format, 0);
    place.shell(&format!("BEGIN; {script} {script} COMMIT"));
    let db = place.connect().await;
    let count = cached(&db, "SELECT count(*) FROM parts WHERE n = 1").await;
    assert!(db.check(&["items", "parts"]).await.unwrap().iter().all(|check| check.state == TableState::Whole));
    for (write, expected) in [
        (DB::pick("INSERT INTO parts VALUES (1)", "INSERT INTO one VALUES (1)"), 1),
        (DB::pick("DELETE FROM parts", "TRUNCATE one"), 0),
    ] {
        place.shell(write);
        db.catch_up(PATIENCE).await.unwrap();
        assert_eq!(*count.get(&()).await.unwrap(), expected);
    }
    let undo = db.undo_tracking_sql("parts").await.unwrap();
    let keeps_repairs_out =
        DB::pick("SELECT 1", "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()");
    let script = format!("{}{undo}{}{keeps_repairs_out}", DB::pick("BEGIN;", ""), DB::pick("COMMIT;", ""));
    assert_eq!(place.shell(&script).lines().last(), Some("1"));
    assert_eq!(db.overview().await.unwrap().tracked, ["items"]);
}

async fn a_receipt_is_waited_for_by_every_cache<DB: Engine>(place: Place<DB>) {
    let (writer, numbers) = with_numbers(items(&place).await.0).await;
    let never = DatabaseOptions::new().poll_interval(Duration::from_secs(3600));
    let (reader, followed) = with_numbers(place.connect_with(never).await).await;
    let store = reader.adopt::<i64, Item>("items").open().await.unwrap();
    let sum = cached(&reader, "SELECT CAST(sum(qty) AS bigint) FROM items").await;
    assert!(followed.get("a").await.unwrap().is_none() && store.get(&1).await.unwrap().is_some());
    place.shell("UPDATE items SET qty = 2");
    reader.wait_for(&put(&writer, &numbers, "a", 1).await, PATIENCE).await.unwrap();
    assert_eq!(followed.get("a").await.unwrap().as_deref(), Some(&1));
    assert_eq!((store.get(&1).await.unwrap().unwrap().qty, *sum.get(&()).await.unwrap()), (2, 2));

    let elsewhere = DB::place();
    let foreign = Database::<DB>::connect(&elsewhere.url).await.unwrap().receipt().await.unwrap();
    assert_mentions(reader.wait_for(&foreign, PATIENCE).await, &["another database"]);
}

async fn a_service_starts_while_its_triggers_are_gone<DB: Engine>(place: Place<DB>) {
    place.shell(ITEMS);
    place.connect().await.track(["items"]).await.unwrap();
    place.shell(DB::pick(&*format!("DROP TABLE items; {ITEMS}"), "ALTER TABLE items DISABLE TRIGGER USER"));
    let db = place.connect().await;
    assert!(db.check(&["items"]).await.unwrap()[0].problem.as_ref().unwrap().contains("flowstore track --repair"));
    db.track(["items"]).await.unwrap();
    place.shell(DB::pick("SELECT 1", "ALTER TABLE items ENABLE TRIGGER USER"));
    let count = cached(&db, "SELECT count(*) FROM items").await;
    place.shell("INSERT INTO items (id) VALUES (1)");
    eventually(async || {
        *count.get(&()).await.unwrap() == 1 && db.check(&["items"]).await.unwrap()[0].state == TableState::Whole
    })
    .await;
}

async fn replicas_capture_the_same_tables_at_once<DB: Engine>(place: Place<DB>) {
    let tables = Vec::from_iter((0..12).map(|number| format!("items{number}")));
    let on_each = |sql: &str| place.shell(&String::from_iter(tables.iter().map(|name| sql.replace("items", name))));
    on_each(&format!("{ITEMS}; INSERT INTO items VALUES (1, 'tea', 1, 'green');"));
    // Each table is wanted in three ways, and by two replicas in each.
    let start = async |replica: usize| {
        let (db, mut stores) = (place.connect().await, Vec::new());
        for table in &tables {
            if replica.is_multiple_of(3) {
                db.track([table]).await.unwrap();
                continue;
            }
            let store = db.adopt::<i64, Item>(table).open().await.unwrap();
            if replica % 3 == 2 {
                assert_eq!(store.index::<String>("note").open().await.unwrap().get("green").await.unwrap().len(), 1);
            }
            assert_eq!(store.get(&1).await.unwrap().unwrap().qty, 1);
            stores.push(store);
        }
        (db, stores)
    };
    let replicas = join_all((0..6).map(start)).await;
    on_each("UPDATE items SET qty = 2;");
    for store in replicas.iter().flat_map(|(_, stores)| stores) {
        until_qty(store, 1, Some(2)).await;
    }
    let db = &replicas[0].0;
    for table in &tables {
        assert!(db.check(&[table]).await.unwrap()[0].logged.contains(&"note".to_owned()), "an index's wish was lost");
        db.undo_adoption(table).await.unwrap();
        assert_eq!(db.check(&[table]).await.unwrap()[0].state, TableState::Whole, "its tracking was lost");
    }
}
