//! Data stored in format 1 must open whole in every later release. Never rewrite these fixtures.

use flowstore::listen::ChangeFilter;
use flowstore::sql::{DatabaseOptions, LogEvent};
use flowstore::{CacheLoader, Cursor, Database, Loaded, Receipt};
use futures::TryStreamExt;

use crate::adopted::{Person, person};
use crate::log::next_logged;
use crate::place::{Engine, Place, get, put, with_numbers};
use crate::streams::{PATIENCE, next, next_commit};

on_each_database!(opens_whole);

fn fixture(name: &str) -> String {
    format!("{}/tests/fixtures/format1/{name}", env!("CARGO_MANIFEST_DIR"))
}

fn stored<T: std::str::FromStr<Err = flowstore::Error>>(name: &str) -> T {
    std::fs::read_to_string(fixture(name)).unwrap().parse().unwrap()
}

/// Fills the place from its fixture.
pub fn load<DB: Engine>(place: &Place<DB>) {
    match DB::pick("sqlite", "postgres") {
        "sqlite" => drop(std::fs::copy(fixture("sqlite.db"), place.file("test.db")).unwrap()),
        _ => drop(place.shell(&std::fs::read_to_string(fixture("postgres.sql")).unwrap())),
    }
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log"), "5");
}

/// The fixtures' logs are older than the default retention.
async fn connect<DB: Engine>(place: &Place<DB>) -> Database<DB> {
    place.connect_with(DatabaseOptions::new().retention(None)).await
}

async fn opens_whole<DB: Engine>(place: Place<DB>) {
    let kind = DB::pick("sqlite", "postgres");
    load(&place);
    let (db, numbers) = with_numbers(connect(&place).await).await;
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

/// Resumes from each cursor of `KIND.cursors`, whose lines also say which stores' commits follow it.
async fn cursors_and_receipts_go_on<DB: Engine>(place: Place<DB>) {
    let kind = DB::pick("sqlite", "postgres");
    let (db, numbers) = with_numbers(connect(&place).await).await;
    let receipt = std::fs::read_to_string(fixture(&format!("{kind}.receipt"))).unwrap();
    numbers.wait_for(&receipt.parse().unwrap(), PATIENCE).await.unwrap();
    numbers.wait_for(&serde_json::from_value(receipt.trim().into()).unwrap(), PATIENCE).await.unwrap();

    // A new commit shows that nothing more came before it.
    put(&db, &db.store("end").open().await.unwrap(), "key", 0).await;
    for line in std::fs::read_to_string(fixture(&format!("{kind}.cursors"))).unwrap().lines() {
        let (text, expected) = line.split_once(' ').unwrap();
        let cursor: Cursor = text.parse().unwrap();
        assert_eq!(serde_json::from_value::<Cursor>(text.into()).unwrap(), cursor);
        let mut changes = db.changes().after(cursor).open().await.unwrap();
        let mut heard = Vec::<String>::new();
        while !heard.last().is_some_and(|last| last == "end" || last == "reset") {
            match next(&mut changes).await.unwrap() {
                LogEvent::Commit(commit) => heard.extend(commit.stores().map(String::from)),
                LogEvent::Reset(_) => heard.push("reset".into()),
                _ => {}
            }
        }
        assert_eq!(heard.join(" "), expected, "after {text}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn cursors_and_receipts_go_on_in_sqlite() {
    let place = flowstore::sqlx::Sqlite::place();
    load(&place);
    cursors_and_receipts_go_on(place).await;
}

/// A dump restored elsewhere is a reset, so this makes a server look like the one that was dumped: past the
/// fixture's transaction ids, and named as its origin.
#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn cursors_and_receipts_go_on_in_the_same_postgres_cluster() {
    let server = crate::servers::Server::postgres(false);
    let place = Place::<flowstore::sqlx::Postgres>::at(server.postgres_url("postgres"), tempfile::tempdir().unwrap());
    place.shell("DO $$ BEGIN WHILE pg_current_xact_id() < '800' LOOP COMMIT; END LOOP; END $$");
    load(&place);
    place.shell("UPDATE flowstore_meta SET origin = flowstore_origin()");
    cursors_and_receipts_go_on(place).await;
}

#[test]
fn a_receipt_with_no_place_in_a_log_parses() {
    assert_eq!("r1".parse::<Receipt>().unwrap().to_string(), "r2");
}
