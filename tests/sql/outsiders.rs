//! On SQLite, other programs' commits have no boundaries and no values in the log. Ours must not suffer for it.

use flowstore::sqlx::Sqlite;

use crate::log::{next_logged, stopped};
use crate::place::{Engine, one, put, with_numbers};
use crate::plain_sql::PlainSql;
use crate::snapshots::{Item, items};
use crate::streams::{PATIENCE, next, next_commit};

#[tokio::test]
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

#[tokio::test]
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
