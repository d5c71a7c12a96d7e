//! On SQLite, other programs' commits have no boundaries and no values in the log. Ours must not suffer for it.

use flowstore::sql::LogEvent;
use flowstore::sqlx::Sqlite;
use flowstore::{Cursor, Database};

use crate::log::{next_logged, stopped};
use crate::place::{Engine, Place, one, put, with_numbers};
use crate::plain_sql::PlainSql;
use crate::snapshots::{Item, items};
use crate::streams::{PATIENCE, next, next_commit};

#[tokio::test(flavor = "multi_thread")]
async fn commits_between_two_of_an_outsiders_arrive_one_by_one() {
    let place = Sqlite::place();
    let ((writer, written), _) = (place.numbers().await, items(&place, 1).await);
    let (reader, numbers) = with_numbers(place.connect_with(stopped()).await).await;
    let _adopted = reader.adopt::<i64, Item>("items").open().await.unwrap();
    let (mut events, mut changes) = (numbers.subscribe(), writer.changes().open().await.unwrap());

    place.shell("UPDATE items SET n = 10");
    for value in 1..=3 {
        put(&writer, &written, "a", value).await;
    }
    place.shell("UPDATE items SET n = 20");
    reader.catch_up(PATIENCE).await.unwrap();
    for value in 1..=3 {
        assert_eq!(next_commit(&mut events).await, one("a", value));
    }
    for store in ["items", "numbers", "numbers", "numbers", "items"] {
        assert_eq!(Vec::from_iter(next_logged(&mut changes).await.stores()), [store]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_of_a_process_with_no_store_open_arrive_one_by_one() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let (writer, reader) = (place.connect().await, place.connect_with(stopped()).await);
    let store = reader.adopt::<i64, Item>("items").open().await.unwrap();
    let mut events = store.subscribe().deltas();
    for n in 2..=4 {
        let mut tx = writer.begin().await.unwrap();
        Sqlite::run(tx.connection(), &format!("UPDATE items SET n = {n}")).await.unwrap();
        tx.commit().await.unwrap();
    }
    reader.catch_up(PATIENCE).await.unwrap();
    for n in 2..=4 {
        assert_eq!(next(&mut events).await.unwrap().value().unwrap().n, n);
    }
}

/// A `Database` whose own connections let an outsider update every row, five times, in the middle of their longer statements.
async fn overtaken(place: &Place<Sqlite>) -> Database<Sqlite> {
    use flowstore::sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};

    let (file, options) = (place.file("test.db"), place.url.parse::<SqliteConnectOptions>().unwrap());
    let pool = SqlitePoolOptions::new().after_connect(move |connection, _| {
        let mut outsider = std::process::Command::new(crate::servers::program("sqlite3"));
        outsider.args(["-cmd", ".timeout 30000", &file, "UPDATE items SET n = n + 1"]);
        Box::pin(async move {
            let mut turns = 0..5;
            // Only a statement that goes through thousands of log rows takes this many steps.
            let overtake = move || turns.next().is_none() || outsider.output().is_ok();
            connection.lock_handle().await?.set_progress_handler(40_000, overtake);
            Ok(())
        })
    });
    Database::new_with(pool.connect_lazy_with(options), stopped().retention(None)).await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_reaches_a_checkpoint_though_rows_change_during_each_round() {
    let place = Sqlite::place();
    let (db, store) = items(&place, 2500).await;
    let mut copy = db.changes().store("items").with_snapshot().open().await.unwrap();
    let saved: Cursor = loop {
        if let LogEvent::Checkpoint(cursor) = next(&mut copy).await.unwrap() {
            break cursor;
        }
    };
    drop((copy, db));
    place.shell("UPDATE items SET n = n + 1");

    let db = overtaken(&place).await;
    let mut copy = db.changes().store("items").with_snapshot().after(saved).open().await.unwrap();
    let rows = next_logged(&mut copy).await.deltas(&store).await.unwrap();
    assert_eq!((rows.deltas().len(), rows.unavailable().len()), (2500, 0));
    assert!(matches!(next(&mut copy).await, Ok(LogEvent::Checkpoint(_))));
    let newest: i64 = place.shell("SELECT max(n) FROM items").parse().unwrap();
    assert!(rows.deltas().iter().all(|delta| delta.value().unwrap().n < newest), "the outsider came too early");
}
