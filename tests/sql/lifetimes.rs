//! What stops when the last handle is dropped.

use crate::place::{Engine, Place, put};
use crate::streams::{eventually, next};

on_each_database!(streams_that_nobody_polls_do_not_keep_the_database_running);

const OTHER_SESSIONS: &str = "SELECT 'after: ' || query FROM pg_stat_activity WHERE datname = current_database() \
                              AND backend_type = 'client backend' AND pid <> pg_backend_pid()";

async fn streams_that_nobody_polls_do_not_keep_the_database_running<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    put(&db, &numbers, "a", 1).await;
    let _never_polled = (numbers.watch("a"), numbers.view(|_, _| true), numbers.subscribe());
    let (mut watch, mut view) = (numbers.watch("a"), numbers.view(|_, _| true));
    next(&mut watch).await.unwrap();
    for _ in 0..2 {
        next(&mut view).await.unwrap();
    }
    let tasks = || tokio::runtime::Handle::current().metrics().num_alive_tasks();
    assert!(tasks() > 0);

    drop((db, numbers));
    eventually(async || tasks() == 0).await;
    if DB::pick(false, true) {
        eventually(async || place.shell(OTHER_SESSIONS).is_empty()).await;
    }
}

/// As at the end of a test, where a server's task may still hold every handle.
#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn closing_the_pool_closes_every_other_connection() {
    use flowstore::sql::DatabaseOptions;

    use crate::plain_sql::PlainSql;
    use crate::streams::eventually_sees;

    let place = flowstore::sqlx::Postgres::place();
    place.shell("CREATE TABLE items (id bigint PRIMARY KEY, n bigint); INSERT INTO items VALUES (1, 1)");
    let db = place.connect_with(DatabaseOptions::new().poll_interval(std::time::Duration::MAX)).await;
    let items = db.adopt::<i64, serde_json::Value>("items").open().await.unwrap();
    let mut builder = db.mirror();
    builder.table(&items);
    let _mirror = builder.open().await.unwrap();
    let one = db.derive("one", |cx, (): ()| async move { Ok(PlainSql::number(&cx, "SELECT n FROM items").await?) });
    let one = one.open().await.unwrap();
    assert_eq!(*one.get(&()).await.unwrap(), 1);
    let mut tx = db.begin().await.unwrap();
    items.get_for_update(&mut tx, &2).await.unwrap();
    items.put(&mut tx, &2, serde_json::json!({"n": 2})).await.unwrap();
    tx.commit().await.unwrap();

    db.pool().close().await;
    eventually_sees(async || place.shell(OTHER_SESSIONS), String::is_empty).await;
}
