//! What stops when the last handle is dropped.

use crate::place::{Engine, Place, put};
use crate::streams::{eventually, next};

on_each_database!(streams_that_nobody_polls_do_not_keep_the_database_running);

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
        let others = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() \
                      AND backend_type = 'client backend' AND pid <> pg_backend_pid()";
        eventually(async || place.shell(others) == "0").await;
    }
}
