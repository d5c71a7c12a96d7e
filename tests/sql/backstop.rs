//! A change that nothing announces is found after the default `max_age`.

use std::time::Duration;

use flowstore::sqlx::Sqlite;

use crate::place::Engine;
use crate::plain_sql::PlainSql;
use crate::snapshots::{Item, items};
use crate::streams::{PATIENCE, eventually, next};

const MINUTE: Duration = Duration::from_secs(60);

#[tokio::test]
async fn rows_and_groups_last_five_minutes_and_derived_values_one() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let db = place.connect_with(flowstore::sql::DatabaseOptions::new().retention(None)).await;
    // The feed stays fresh across the jumps in time.
    let store = db.adopt::<i64, Item>("items").max_staleness(60 * MINUTE).open().await.unwrap();
    let index = store.index::<String>("note").max_staleness(60 * MINUTE).open().await.unwrap();
    let sum = db.derive("sum", |cx, (): ()| async move { Ok(Sqlite::number(&cx, "SELECT n FROM items").await?) });
    let sum = sum.max_staleness(60 * MINUTE).open().await.unwrap();
    let read = async || {
        let rows = [store.get(&1).await, index.get_one("").await].map(|row| row.unwrap().unwrap().n);
        (rows, *sum.get(&()).await.unwrap())
    };
    let pass = async |time| {
        db.catch_up(PATIENCE).await.unwrap();
        tokio::time::pause();
        tokio::time::advance(time).await;
        tokio::time::resume();
    };
    let mut watch = store.watch(&1);
    db.catch_up(PATIENCE).await.unwrap();
    assert_eq!((read().await, next(&mut watch).await.unwrap().unwrap().value().n), (([1, 1], 1), 1));
    place.shell("BEGIN; UPDATE items SET n = 2; DELETE FROM flowstore_log WHERE key IS NOT NULL; DELETE FROM flowstore_entries; COMMIT");

    pass(MINUTE).await;
    eventually(async || read().await == ([1, 1], 2)).await;
    pass(4 * MINUTE).await;
    assert_eq!(store.get_cached(&1).flatten().unwrap().n, 1);
    eventually(async || read().await == ([2, 2], 2)).await;
    assert_eq!(next(&mut watch).await.unwrap().unwrap().value().n, 2);
}
