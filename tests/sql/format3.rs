//! Data stored in format 3 must open whole in every later release. Never rewrite these fixtures.

use flowstore::sql::{DatabaseOptions, LogEvent, TableState};
use flowstore::{CacheLoader, Cursor, Loaded, Receipt};
use futures::TryStreamExt;

use crate::adopted::{Person, person};
use crate::log::next_logged;
use crate::place::{Engine, Place, get, put, with_numbers};
use crate::streams::{PATIENCE, eventually, next};

on_each_database!(opens_whole);

fn fixture<DB: Engine>(extension: &str) -> String {
    format!("{}/tests/fixtures/format3/{}.{extension}", env!("CARGO_MANIFEST_DIR"), DB::pick("sqlite", "postgres"))
}

async fn opens_whole<DB: Engine>(place: Place<DB>) {
    let text = |extension: &str| std::fs::read_to_string(fixture::<DB>(extension)).unwrap();
    if DB::NAME == "SQLite" {
        std::fs::copy(fixture::<DB>("db"), place.file("test.db")).unwrap();
    } else {
        let unlogged = if place.is_postgres_before(15) { "SEQUENCE" } else { "UNLOGGED SEQUENCE" };
        place.shell(&text("sql").replace("UNLOGGED SEQUENCE", unlogged));
        // As in the database that was dumped. A restore makes the tables anew, which raises their versions as a rebuild does.
        place.shell(
            "UPDATE flowstore_stores SET stamp = flowstore_fingerprint(name::regclass, 'flowstore_log', 'flowstore_version')
             WHERE stamp IS NOT NULL",
        );
    }
    let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().retention(None)).await).await;
    assert_eq!((get(&numbers, "pruned").await, get(&numbers, "kept").await), (Some(1), Some(2)));
    assert!(matches!(numbers.loader().load(&"removed".into()).await, Ok(Loaded::Removed(_))));
    let overview = db.overview().await.unwrap();
    assert_eq!((overview.stores.len(), &overview.tracked[..]), (2, &["follows".to_owned()][..]));

    let checks = db.check(&["people", "follows"]).await.unwrap();
    let checks =
        Vec::from_iter(checks.iter().map(|check| (check.state, check.logged.join(" "), check.tagged.join(" "))));
    assert_eq!(
        checks,
        [(TableState::Whole, "id name age".into(), "id age".into()), (TableState::Whole, "".into(), "who whom".into())]
    );
    let people = db.adopt::<i64, Person>("people").open().await.unwrap();
    let loader = people.loader();
    let rows = loader.scan().map_ok(|(id, row)| (id, Person::clone(row.value()), row.version().get()));
    let expected =
        [(1, person("before", 1), 0), (2, person("pruned", 2), 4), (3, person("logged", 3), DB::pick(9, 10))];
    assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap(), expected);

    let mut changes = db.changes().after(text("cursor").parse::<Cursor>().unwrap()).open().await.unwrap();
    if DB::NAME == "SQLite" {
        db.wait_for(&text("receipt").parse::<Receipt>().unwrap(), PATIENCE).await.unwrap();
        assert_eq!(next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas()[0].key(), "removed");
        assert_eq!(next_logged(&mut changes).await.deltas(&people).await.unwrap().deltas()[0].key(), &3);
    } else {
        assert!(matches!(next(&mut changes).await, Ok(LogEvent::Reset(_))), "a dump restored elsewhere is a reset");
    }

    let count = db.derive("count", |cx, (): ()| async move {
        Ok(DB::number(&cx, "SELECT count(*) FROM follows WHERE who = 1").await?)
    });
    let count = count.max_age(None).open().await.unwrap();
    assert_eq!(*count.get(&()).await.unwrap(), 1);
    place.shell("INSERT INTO follows VALUES (1, 3)");
    eventually(async || *count.get(&()).await.unwrap() == 2).await;
    assert!(numbers.version_in(&put(&db, &numbers, "removed", 1).await, "removed").unwrap().get() > 10);
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log WHERE codec = 'row:lost'"), "0", "opening is no reset");
}
