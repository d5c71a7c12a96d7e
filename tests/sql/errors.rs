//! How the database's errors read, and what can be found in them.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};

use flowstore::sqlx;

use crate::place::{Engine, Place};

on_each_database!(a_report_of_a_refusal_names_its_cause_once, a_lost_race_shows_through_an_error_that_hides_ours);

async fn a_report_of_a_refusal_names_its_cause_once<DB: Engine>(place: Place<DB>) {
    let mut connection = place.connect().await.pool().acquire().await.unwrap();
    let error = flowstore::Error::from(DB::run(&mut connection, "SELECT * FROM nowhere").await.unwrap_err());
    let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
    let report = Vec::from_iter(chain.map(ToString::to_string));
    assert!(report[0].contains("nowhere") && error.downcast_ref::<sqlx::Error>().is_some());
    assert_eq!(report[1..], [DB::pick("database error code 1", "database error code 42P01")]);
}

async fn a_lost_race_shows_through_an_error_that_hides_ours<DB: Engine>(place: Place<DB>) {
    #[derive(Debug, thiserror::Error)]
    #[error(transparent)]
    struct Theirs(flowstore::Error);

    place.shell("CREATE TABLE t (n bigint); INSERT INTO t VALUES (1)");
    let (db, attempts) = (place.connect().await, AtomicUsize::new(0));
    let mut racer = db.pool().acquire().await.unwrap();
    let begin = DB::pick("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ");
    DB::run(&mut racer, &format!("{begin}; SELECT n FROM t")).await.unwrap();
    place.shell("UPDATE t SET n = 2");
    let lost = flowstore::Error::from(DB::run(&mut racer, "UPDATE t SET n = 3").await.unwrap_err());
    DB::run(&mut racer, "ROLLBACK").await.unwrap();

    let work = db.transact(async |_| match attempts.fetch_add(1, Ordering::SeqCst) {
        0 => Err(Box::<dyn Error>::from(Theirs(lost.clone()))),
        earlier => Ok(earlier),
    });
    assert_eq!(work.await.unwrap(), 1);
}
