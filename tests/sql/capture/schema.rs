//! After DDL, a running store gives the table's rows or an error that names the change.

use flowstore::StoreEvent;
use flowstore::sqlx::Sqlite;
use serde_json::Value;

use super::{ITEMS, Item, item, items, until_qty, until_refused};
use crate::adopted::{Person, people, person};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions, eventually, next_commit, next_event};

on_each_database!(
    a_column_that_goes_is_named_until_it_is_back,
    a_new_column_shows_in_a_value_that_takes_any,
    a_table_that_is_made_again_is_followed,
    a_renamed_table_is_named_until_it_is_back,
    own_writes_are_read_before_the_store_has_noticed_ddl,
    a_users_trigger_that_rewrites_the_row_is_seen,
    columns_can_be_added_and_adoption_undone,
);

async fn a_column_that_goes_is_named_until_it_is_back<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    let steps = [
        ("RENAME name TO title", "RENAME title TO name", Some("tea")),
        // As an `Option`, serde alone would read the missing column as `None`.
        ("DROP COLUMN name", "ADD name text DEFAULT 'new'", Some("new")),
    ];
    for (qty, (change, mend, name)) in (2..).zip(steps) {
        place.shell(&format!("ALTER TABLE items {change}; UPDATE items SET qty = {qty}"));
        until_refused(&store, "no column \"name\"").await;
        assert_mentions(db.auto_commit().put(&store, &1, item("", 0)).await, &["items", "no column \"name\""]);
        place.shell(&format!("ALTER TABLE items {mend}"));
        until_qty(&store, 1, Some(qty)).await;
        assert_eq!(store.get(&1).await.unwrap().unwrap().name.as_deref(), name);
    }
}

async fn a_new_column_shows_in_a_value_that_takes_any<DB: Engine>(place: Place<DB>) {
    let (db, _) = items(&place).await;
    let rows = db.adopt::<i64, Value>("items").open().await.unwrap();
    rows.get(&1).await.unwrap();
    for (statement, price) in [("ALTER TABLE items ADD price integer DEFAULT 5", 5), ("UPDATE items SET price = 6", 6)]
    {
        place.shell(statement);
        eventually(async || rows.get(&1).await.unwrap().unwrap()["price"] == price).await;
    }
}

async fn a_table_that_is_made_again_is_followed<DB: Engine>(place: Place<DB>) {
    let (_db, store) = items(&place).await;
    place.shell(&format!("DROP TABLE items; {ITEMS}; INSERT INTO items VALUES (1, 'tea', 2, '')"));
    until_qty(&store, 1, Some(2)).await;
    place.shell("UPDATE items SET qty = 3");
    until_qty(&store, 1, Some(3)).await;
}

async fn own_writes_are_read_before_the_store_has_noticed_ddl<DB: Engine>(place: Place<DB>) {
    let (db, store) = items(&place).await;
    let made_again = format!("DROP TABLE items; {ITEMS}; INSERT INTO items (id, qty) VALUES (1, 0)");
    for (qty, ddl) in (2..).zip([&*made_again, "ALTER TABLE items RENAME note TO remark", &made_again]) {
        // In the writer's own transaction, so that nothing can have repaired the triggers.
        let mut tx = db.begin().await.unwrap();
        DB::run(tx.connection(), ddl).await.unwrap();
        store.put(&mut tx, &1, item("own", qty)).await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!(store.get(&1).await.unwrap().as_deref(), Some(&item("own", qty)), "{ddl}");
        // Or the store could notice this DDL during the next transaction, and refuse its write.
        eventually(async || db.check(&["items"]).await.unwrap()[0].problem.is_none()).await;
        until_qty(&store, 1, Some(qty)).await;
    }
}

async fn a_renamed_table_is_named_until_it_is_back<DB: Engine>(place: Place<DB>) {
    let (_db, store) = items(&place).await;
    place.shell("ALTER TABLE items RENAME TO goods; UPDATE goods SET qty = 2");
    until_refused(&store, "renamed").await;
    place.shell("ALTER TABLE goods RENAME TO items");
    until_qty(&store, 1, Some(2)).await;
}

async fn a_users_trigger_that_rewrites_the_row_is_seen<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let store = people(&db).await;
    place.shell(DB::pick(
        "CREATE TRIGGER cap AFTER INSERT ON people BEGIN UPDATE people SET age = 100 WHERE id = NEW.id; END",
        r#"CREATE FUNCTION cap() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE people SET age = 100 WHERE id = NEW.id; RETURN NULL; END';
           CREATE TRIGGER "!first" AFTER INSERT ON people FOR EACH ROW EXECUTE FUNCTION cap()"#,
    ));
    let mut events = store.subscribe();
    db.auto_commit().put(&store, &1, person("a", 500)).await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(1, Some(person("a", 100)))]);
    assert_eq!(store.get(&1).await.unwrap().unwrap().age, 100);
}

async fn columns_can_be_added_and_adoption_undone<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let objects = DB::pick(
        "SELECT count(*) FROM sqlite_schema",
        "SELECT (SELECT count(*) FROM pg_trigger) + (SELECT count(*) FROM pg_proc)",
    );
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY, name text, age bigint)");
    let before = place.shell(objects);
    let store = db.adopt::<i64, Person>("t").open().await.unwrap();
    let mut events = store.subscribe();
    place.shell("ALTER TABLE t ADD COLUMN email text");
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    place.shell("INSERT INTO t VALUES (1, 'a', 1, 'a@example.org')");
    eventually(async || store.get(&1).await.unwrap().as_deref() == Some(&person("a", 1))).await;
    let newer = place.connect().await.adopt::<i64, serde_json::Value>("t").open().await.unwrap();
    newer.wait_for(&db.auto_commit().put(&store, &1, person("a", 2)).await.unwrap(), PATIENCE).await.unwrap();
    assert_eq!(newer.get(&1).await.unwrap().unwrap()["email"], "a@example.org");

    db.catch_up(PATIENCE).await.unwrap();
    let mut events = store.subscribe();
    db.undo_adoption("t").await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!((store.get(&1).await.unwrap().unwrap().age, store.get_cached(&1)), (2, None));
    assert_mentions(db.auto_commit().put(&store, &1, person("b", 9)).await, &["not adopted"]);
    assert_eq!(
        (place.shell(objects), place.shell("UPDATE t SET age = 3; SELECT * FROM t")),
        (before, "1|a|3|a@example.org".into())
    );
    assert_mentions(db.undo_adoption("t").await, &["not an adopted table"]);

    db.adopt::<i64, Person>("t").open().await.unwrap();
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset), "what was written meanwhile is a gap");
    assert_eq!(store.get(&1).await.unwrap().unwrap().age, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_displaced_through_a_new_or_generated_unique_column_are_followed() {
    let place = Sqlite::place();
    let (_db, store) = items(&place).await;
    place.shell("CREATE UNIQUE INDEX names ON items (name); REPLACE INTO items VALUES (2, 'tea', 2, '')");
    until_qty(&store, 1, None).await;
    until_qty(&store, 2, Some(2)).await;

    place.shell("ALTER TABLE items ADD loud AS (upper(name)); CREATE UNIQUE INDEX louds ON items (loud)");
    eventually(async || {
        place.shell("SELECT count(*) FROM sqlite_schema WHERE type = 'trigger' AND sql LIKE '%loud%'") != "0"
    })
    .await;
    place.shell("INSERT INTO items VALUES (3, 'rum', 3, '')");
    until_qty(&store, 3, Some(3)).await;
    for (statement, displaced) in [
        ("REPLACE INTO items VALUES (4, 'TEA', 4, '')", 2),
        ("UPDATE OR REPLACE items SET name = 'RUM' WHERE id = 4", 3),
    ] {
        until_qty(&store, displaced, Some(displaced)).await;
        place.shell(statement);
        until_qty(&store, displaced, None).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_later_trigger_that_raises_hides_no_change() {
    for raise in ["IGNORE", "FAIL, 'no'"] {
        let place = Sqlite::place();
        let (db, store) = items(&place).await;
        place.shell(&format!("CREATE TRIGGER later AFTER UPDATE ON items BEGIN SELECT RAISE({raise}); END"));
        for qty in 2..5 {
            let update = format!("UPDATE items SET qty = {qty}");
            let _either_outcome =
                <Sqlite as crate::plain_sql::PlainSql>::run(&mut db.pool().acquire().await.unwrap(), &update).await;
            until_qty(&store, 1, Some(qty)).await;
        }
    }
}

#[cfg(feature = "postgres")]
mod postgres {
    use flowstore::sqlx::Postgres;

    use super::*;
    use crate::servers::{program, run};

    #[tokio::test(flavor = "multi_thread")]
    async fn a_rewrite_and_triggers_that_were_off_are_noticed() {
        let place = Postgres::place();
        let (_db, store) = items(&place).await;
        place.shell("ALTER TABLE items ALTER qty TYPE bigint USING qty * 100");
        until_qty(&store, 1, Some(100)).await;
        place.shell(
            "ALTER TABLE items DISABLE TRIGGER ALL; UPDATE items SET qty = 2; ALTER TABLE items ENABLE TRIGGER ALL",
        );
        until_qty(&store, 1, Some(2)).await;

        place.shell("ALTER TABLE items DISABLE TRIGGER USER; UPDATE items SET qty = 3");
        crate::capture::until_uncached(&store, "is disabled", 3).await;
        place.shell("ALTER TABLE items ENABLE TRIGGER USER");
        until_qty(&store, 1, Some(3)).await;
        place.shell("SET session_replication_role = replica; UPDATE items SET qty = 4");
        until_qty(&store, 1, Some(4)).await;
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn absences_read_in_the_middle_of_a_restore_do_not_stay() {
        let place = Postgres::place();
        let (_db, store) = items(&place).await;
        Postgres::back_up(&place);
        place.shell("UPDATE items SET qty = 2");
        until_qty(&store, 1, Some(2)).await;

        let restore = ["--clean", "--if-exists", "-f", "-", &place.file("backup")];
        let script = run(std::process::Command::new(program("pg_restore")).args(restore));
        let (before, after) = script.split_at(script.find("COPY public.items").unwrap());
        let run_part = |part: &str| {
            let statements: Vec<&str> = part.lines().filter(|line| !line.contains("restrict ")).collect();
            std::fs::write(place.file("part"), statements.join("\n")).unwrap();
            place.shell(&format!("\\i {}", place.file("part")));
        };
        run_part(before);
        eventually(async || !matches!(store.get(&1).await, Ok(Some(_)))).await;
        run_part(after);
        until_qty(&store, 1, Some(1)).await;
        place.shell("UPDATE items SET qty = 3");
        until_qty(&store, 1, Some(3)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_does_not_take_a_rewrite_for_a_fault() {
    let place = flowstore::sqlx::Sqlite::place();
    items(&place).await;
    let db = place.connect_with(flowstore::sql::DatabaseOptions::new()).await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    store.get(&1).await.unwrap();
    place.shell("BEGIN; ALTER TABLE items DROP qty; ALTER TABLE items ADD qty integer DEFAULT 7; COMMIT");
    assert!(store.verify(10).await.unwrap().stale().is_empty());
    until_qty(&store, 1, Some(7)).await;
}

/// A snapshot from before the restore committed would find the new table empty.
#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn a_check_that_waited_for_a_restore_still_finds_the_table_adopted() {
    use flowstore::sqlx::Postgres;

    use crate::plain_sql::PlainSql;

    let place = Postgres::place();
    let (db, store) = items(&place).await;
    let mut events = store.subscribe();
    let mut restore = db.pool().begin().await.unwrap();
    let refill = "CREATE TEMP TABLE dump AS TABLE flowstore_stores;
                  TRUNCATE flowstore_stores; INSERT INTO flowstore_stores TABLE dump";
    Postgres::run(&mut restore, refill).await.unwrap();
    crate::postgres_tables::until_waiting(&db, 1).await;
    restore.commit().await.unwrap();

    place.shell("UPDATE items SET qty = 2");
    assert_eq!(next_commit(&mut events).await, [(1, Some(item("tea", 2)))]);
    assert_eq!(store.get_cached(&1).flatten().as_deref(), Some(&item("tea", 2)), "a refusal would have emptied it");
}
