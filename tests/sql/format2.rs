//! Data stored in format 2 must open whole in every later release. Never rewrite these fixtures.

use flowstore::sql::{DatabaseOptions, LogEvent, TableState};
use flowstore::{CacheLoader, Cursor, Health, Loaded, Receipt};
use futures::TryStreamExt;
use futures::future::join_all;

use crate::adopted::{Person, person};
use crate::log::next_logged;
use crate::place::{Engine, Place, get, put, with_numbers};
use crate::streams::{PATIENCE, eventually, next};

on_each_database!(opens_whole, replicas_upgrade_it_at_once);

fn fixture<DB: Engine>(extension: &str) -> String {
    format!("{}/tests/fixtures/format2/{}.{extension}", env!("CARGO_MANIFEST_DIR"), DB::pick("sqlite", "postgres"))
}

fn text<DB: Engine>(extension: &str) -> String {
    std::fs::read_to_string(fixture::<DB>(extension)).unwrap()
}

fn load<DB: Engine>(place: &Place<DB>) {
    let text = text::<DB>;
    match DB::NAME {
        "SQLite" => drop(std::fs::copy(fixture::<DB>("db"), place.file("test.db")).unwrap()),
        _ if place.is_postgres_before(15) => drop(place.shell(&text("sql").replace("UNLOGGED SEQUENCE", "SEQUENCE"))),
        _ => drop(place.shell(&text("sql"))),
    }
    if DB::NAME != "SQLite" {
        // As in the database that was dumped. A restore makes the table anew, which raises its versions as a rebuild does.
        place.shell(
            "UPDATE flowstore_schemas SET id = flowstore_fingerprint('people'::regclass, 'flowstore_log', 'flowstore_version')
             WHERE position = -1",
        );
    }
}

async fn opens_whole<DB: Engine>(place: Place<DB>) {
    let text = text::<DB>;
    load(&place);
    let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().retention(None)).await).await;
    assert_eq!((get(&numbers, "pruned").await, get(&numbers, "kept").await), (Some(1), Some(2)));
    assert!(matches!(numbers.loader().load(&"removed".into()).await, Ok(Loaded::Removed(_))));

    let check = db.check(&["people"]).await.unwrap().remove(0);
    assert_eq!(
        (check.state, check.logged.join(" "), check.max_logged_value),
        (TableState::Whole, "id name age".into(), Some(100))
    );
    let people = db.adopt::<i64, Person>("people").open().await.unwrap();
    let loader = people.loader();
    let rows = loader.scan().map_ok(|(id, row)| (id, Person::clone(row.value()), row.version().get()));
    let long = person(&"long".repeat(50), 4);
    let expected =
        [(1, person("before", 1), 0), (2, person("pruned", 2), 3), (3, person("logged", 3), 6), (4, long.clone(), 7)];
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap(), expected);

    let receipt: Receipt = text("receipt").parse().unwrap();
    let mut changes = db.changes().after(text("cursor").parse::<Cursor>().unwrap()).open().await.unwrap();
    if DB::NAME == "SQLite" {
        numbers.wait_for(&receipt, PATIENCE).await.unwrap();
        assert_eq!(next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas()[0].key(), "removed");
        assert_eq!(next_logged(&mut changes).await.deltas(&people).await.unwrap().deltas()[0].key(), &3);
        assert_eq!(**next_logged(&mut changes).await.deltas(&people).await.unwrap().deltas()[0].value().unwrap(), long);
    } else {
        assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))), "a dump restored elsewhere is a reset");
    }

    people.get(&1).await.unwrap();
    place.shell("UPDATE people SET age = 9 WHERE id = 1");
    eventually(async || people.get(&1).await.unwrap().unwrap().age == 9).await;
    assert!(numbers.version_in(&put(&db, &numbers, "removed", 1).await, "removed").unwrap().get() > 7);
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log WHERE codec = 'row:lost'"), "0", "opening is no reset");
}

async fn replicas_upgrade_it_at_once<DB: Engine>(place: Place<DB>) {
    load(&place);
    let start = async |_| {
        let db = place.connect_with(DatabaseOptions::new().retention(None)).await;
        db.adopt::<i64, Person>("people").open().await.unwrap()
    };
    let replicas = join_all((0..8).map(start)).await;
    place.shell("UPDATE people SET age = 9 WHERE id = 1");
    for people in &replicas {
        let look = async || (people.get(&1).await.unwrap().unwrap().age, people.status().health());
        eventually(async || look().await == (9, Health::Live)).await;
    }
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log WHERE codec = 'row:lost'"), "0", "opening is no reset");
}
