//! Data stored in format 1 must open whole in every later release. Never rewrite these fixtures.

use flowstore::listen::ChangeFilter;
use flowstore::sql::LogEvent;
use flowstore::{CacheLoader, Cursor, Loaded, Receipt};
use futures::TryStreamExt;

use crate::adopted::{Person, person};
use crate::log::next_logged;
use crate::place::{Engine, Place, get, put};
use crate::streams::{PATIENCE, next, next_commit};

on_each_database!(opens_whole);

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/format1/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn stored<T: std::str::FromStr<Err = flowstore::Error>>(name: &str) -> T {
    std::fs::read_to_string(fixture(name)).unwrap().parse().unwrap()
}

async fn opens_whole<DB: Engine>(place: Place<DB>) {
    let kind = DB::pick("sqlite", "postgres");
    match kind {
        "sqlite" => drop(std::fs::copy(fixture("sqlite.db"), place.file("test.db")).unwrap()),
        _ => drop(place.shell(&std::fs::read_to_string(fixture("postgres.sql")).unwrap())),
    }
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log"), "5");
    let (db, numbers) = place.numbers().await;
    let people = db.adopt::<i64, Person>("people").record_old_values().open().await.unwrap();
    assert_eq!((get(&numbers, "pruned").await, get(&numbers, "kept").await), (Some(1), Some(2)));
    assert!(
        matches!(numbers.loader().load(&"removed".into()).await, Ok(Loaded::Removed(version)) if version.get() == 4)
    );
    let rows: Vec<_> = people
        .loader()
        .scan()
        .map_ok(|(id, row)| (id, Person::clone(row.value()), row.version().get()))
        .try_collect()
        .await
        .unwrap();
    assert_eq!(rows, [(1, person("before", 1), 0), (3, person("after", 3), 6)]);
    #[cfg(feature = "avro")]
    {
        let users =
            db.store::<u8, crate::schemas::V2>("users").codec(crate::schemas::v2("int".into())).open().await.unwrap();
        assert_eq!(users.get(&1).await.unwrap().unwrap().name, "avro");
    }

    let mut changes = db.changes().after(stored::<Cursor>(&format!("{kind}.cursor"))).open().await.unwrap();
    let receipt: Receipt = stored(&format!("{kind}.receipt"));
    if kind == "sqlite" {
        assert_eq!(next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas()[0].key(), "removed");
        let set = next_logged(&mut changes).await.change_set(&ChangeFilter::new()).await.unwrap();
        assert_eq!(set.deleted().next().unwrap().old_value().unwrap()["name"], "doomed");
        numbers.wait_for(&receipt, PATIENCE).await.unwrap();
    } else {
        assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))), "a dump restored elsewhere is a reset");
    }

    let mut events = people.subscribe();
    place.shell("UPDATE people SET age = 9 WHERE id = 1");
    assert_eq!(next_commit(&mut events).await, [(1, Some(person("before", 9)))]);
    assert!(numbers.version_in(&put(&db, &numbers, "removed", 1).await, "removed").unwrap().get() > 8);
}
