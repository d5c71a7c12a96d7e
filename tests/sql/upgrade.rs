//! From format 1 to format 2.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::{Postgres, Sqlite};
use serde_json::{Value, json};

use crate::adopted::{Person, person};
use crate::place::{Engine, get, put, with_numbers};
use crate::streams::{assert_mentions, eventually, next_commit};
use crate::tenants::new_role;

#[tokio::test(flavor = "multi_thread")]
async fn a_role_without_ddl_rights_is_told_what_to_run_and_keeps_its_grants() {
    let place = Postgres::place();
    crate::format1::load(&place);
    let (role, as_service) = new_role(&place);
    place.shell(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON flowstore_meta, flowstore_stores, flowstore_entries, flowstore_log,
             flowstore_marks, flowstore_schemas, flowstore_relays, people TO {role};
         GRANT USAGE ON flowstore_version TO {role}"
    ));
    assert_mentions(Database::<Postgres>::connect(&as_service.url).await, &["flowstore sql"]);
    assert_eq!(place.shell("SELECT format FROM flowstore_meta"), "1");

    // This leaves the table's triggers as they were.
    place.shell(Database::<Postgres>::setup_sql());
    let (db, numbers) = with_numbers(as_service.connect().await).await;
    let people = db.adopt::<i64, Person>("people").record_old_values().open().await.unwrap();
    put(&db, &numbers, "new", 3).await;
    assert_eq!((get(&numbers, "kept").await, get(&numbers, "new").await), (Some(2), Some(3)));
    for age in [7, 8] {
        let mut events = people.subscribe();
        let receipt = db.auto_commit().put(&people, &3, person("after", age)).await.unwrap();
        assert_eq!(next_commit(&mut events).await, [(3, Some(person("after", age)))]);
        db.prune(Duration::ZERO).await.unwrap();
        people.invalidate_all();
        assert_eq!(people.get_versioned(&3).await.unwrap().map(|row| row.version()), people.version_in(&receipt, &3));
        // The second time, they are the new ones.
        place.connect().await.adopt::<Value, Value>("people").as_adopted().install().await.unwrap();
    }
}

#[tokio::test]
async fn an_upgrade_that_fails_changes_nothing() {
    let place = Postgres::place();
    crate::format1::load(&place);
    place.shell("CREATE TABLE flowstore_changes ()");
    assert_mentions(Database::<Postgres>::connect(&place.url).await, &["flowstore_changes"]);
    assert_eq!(place.shell("SELECT format, to_regclass('flowstore_slots') FROM flowstore_meta"), "1|");
    let unchanged = place.connect_with(DatabaseOptions::new().set_up(false)).await;
    assert_mentions(unchanged.store::<String, i64>("numbers").open().await, &["older format"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "scripts/check-upgrade builds the release and runs this"]
async fn a_running_release_gives_right_values_or_errors() {
    upgrade_under_a_running_release::<Sqlite>().await;
    upgrade_under_a_running_release::<Postgres>().await;
}

async fn upgrade_under_a_running_release<DB: Engine>() {
    let place = DB::place();
    place.shell("CREATE TABLE items (id bigint PRIMARY KEY, qty bigint, note text)");
    let mut old = Command::new(std::env::var("RELEASED_SERVICE").unwrap());
    let mut old = old.arg(&place.url).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut input, mut output) = (old.stdin.take().unwrap(), BufReader::new(old.stdout.take().unwrap()).lines());
    let mut ask = move |command: &str, store: &str, qty: i64| -> Result<Value, String> {
        writeln!(input, "{}", json!([command, store, 1, qty])).unwrap();
        let answer = serde_json::from_str(&output.next().unwrap().unwrap()).unwrap();
        println!("{} {command} {store}: {answer:?}", DB::NAME);
        answer
    };
    for store in ["managed", "items"] {
        assert_eq!((ask("put", store, 1), ask("get", store, 0)), (Ok(json!(1)), Ok(json!(1))));
    }

    let db = place.connect().await;
    let managed = db.store::<i64, Value>("managed").open().await.unwrap();
    let items = db.adopt::<i64, Value>("items").open().await.unwrap();
    let mut ask_later = async |store: &str, qty: i64| {
        // The old process may serve its cache for as long as its staleness bound.
        tokio::time::sleep(Duration::from_secs(1)).await;
        assert!(ask("get", store, 0).ok().is_none_or(|found| found == qty), "{store} should be {qty}");
        ask("put", store, qty + 1).map_or(qty, |_| qty + 1)
    };
    for store in [&managed, &*items] {
        db.auto_commit().put(store, &1, json!({"qty": 2})).await.unwrap();
        let last = ask_later(store.name(), 2).await;
        eventually(async || store.get(&1).await.unwrap().unwrap()["qty"] == last).await;
        assert_eq!(
            place.shell("SELECT count(*) FROM items WHERE qty = 3"),
            if store.name() == "items" && last == 3 { "1" } else { "0" }
        );
    }
    place.shell("UPDATE items SET qty = 4");
    ask_later("items", 4).await;
    let heard = ask("heard", "items", 0).unwrap();
    assert!(heard.as_array().unwrap().iter().all(Value::is_i64), "no row was removed: {heard}");
    drop(ask);
    assert!(old.wait().unwrap().success());
}
