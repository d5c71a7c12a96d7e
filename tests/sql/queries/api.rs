//! What callers see of the query cache.

use std::sync::Arc;
use std::time::Duration;

use flowstore::sql::{CacheKind, Mode, Scope};
use flowstore::sqlx::{self, Row, Sqlite};
use flowstore::{Health, Receipt};
use futures::FutureExt;
use futures::future::join_all;
use serde_json::json;

use super::Argument::Int;
use super::{Asks, Site};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions};

on_each_database!(
    it_follows_own_commits_at_once_and_others_by_their_receipt,
    it_tells_what_drops_a_result_and_what_did,
    many_callers_share_one_load_and_outlive_its_leader,
    off_and_shadow_answer_from_the_database,
    it_is_bounded_in_bytes,
    an_error_is_the_databases_and_is_not_cached,
    without_the_log_every_read_goes_to_the_database,
    results_that_are_not_read_again_stop_being_cached,
    derived_values_explain_themselves,
);

const X: &str = "SELECT x FROM a WHERE id = $1";

#[derive(Debug, PartialEq)]
struct Point {
    x: i64,
}

/// Each way to make a query, on a task.
macro_rules! every_form_is_cached {
    ($name:ident, $database:ty, $checked:tt) => {
        #[tokio::test(flavor = "multi_thread")]
        async fn $name() {
            let place = <$database>::place();
            let site = Site::create(&place).await;
            let read = |id: i64| {
                let cache = site.cache.clone();
                tokio::spawn(async move {
                    let borrowed = &id;
                    let mapped = sqlx::query(X)
                        .bind(borrowed)
                        .map(|row: <$database as sqlx::Database>::Row| row.get::<i64, _>(0));
                    Ok::<_, sqlx::Error>([
                        cache.fetch_all(sqlx::query!($checked, borrowed)).await?[0].x,
                        cache.fetch_one(sqlx::query_as!(Point, $checked, id)).await?.x,
                        *cache.fetch_optional(sqlx::query_scalar!($checked, id)).await?.unwrap(),
                        cache.fetch_one(sqlx::query_as::<_, (i64,)>(X).bind(id)).await?.0,
                        cache.max_age(PATIENCE).fetch_all(sqlx::query_scalar::<_, i64>(X).bind(id)).await?[0],
                        *cache.fetch_one(mapped).await?,
                    ])
                })
            };
            for id in [1, 2, 1, 2] {
                assert_eq!(read(id).await.unwrap().unwrap(), [id; 6]);
            }
            site.commit("UPDATE a SET x = 7 WHERE id = 1").await;
            assert_eq!([read(1).await.unwrap().unwrap(), read(2).await.unwrap().unwrap()], [[7; 6], [2; 6]]);
            assert_eq!((site.cache.stats().hits, site.cache.stats().loads), (18, 18));

            let missing = || site.cache.fetch_one(sqlx::query_scalar::<_, i64>(X).bind(9_i64));
            assert!(matches!(
                [missing().await, missing().await],
                [Err(sqlx::Error::RowNotFound), Err(sqlx::Error::RowNotFound)]
            ));
            assert_eq!(site.cache.stats().loads, 19);

            // One closure, which gives other values for equal rows.
            for offset in [10, 20] {
                let moved = sqlx::query(X)
                    .bind(2_i64)
                    .map(move |row: <$database as sqlx::Database>::Row| row.get::<i64, _>(0) + offset);
                assert_eq!(*site.cache.fetch_one(moved).await.unwrap(), 2 + offset);
            }
            assert!(site.reason(X).contains("mapper captures"));
        }
    };
}

every_form_is_cached!(every_form_is_cached_on_sqlite, Sqlite, r#"SELECT x AS "x!" FROM a WHERE id = ?"#);
#[cfg(feature = "postgres")]
every_form_is_cached!(every_form_is_cached_on_postgres, sqlx::Postgres, r#"SELECT x AS "x!" FROM a WHERE id = $1"#);

async fn it_follows_own_commits_at_once_and_others_by_their_receipt<DB: Asks>(place: Place<DB>) {
    let (site, other) = (Site::create(&place).await, place.connect().await);
    assert!(site.drops(X, &[Int(1)], "UPDATE a SET x = 7 WHERE id = 1").await);
    let kept = site.cached(X, &[Int(1)]).await;
    let mut undone = site.db.begin().await.unwrap();
    DB::run(undone.connection(), "UPDATE a SET x = 8").await.unwrap();
    undone.rollback().await.unwrap();
    site.db.catch_up(PATIENCE).await.unwrap();
    assert!(Arc::ptr_eq(&kept, &site.get(X, &[Int(1)]).await), "a rollback, or the log's copy of a commit, dropped it");

    let mut tx = other.begin().await.unwrap();
    DB::run(tx.connection(), "UPDATE a SET x = 9").await.unwrap();
    let receipt: Receipt = tx.commit().await.unwrap();
    site.db.wait_for(&receipt, PATIENCE).await.unwrap();
    assert_eq!(*site.get(X, &[Int(1)]).await, ["9"]);
    site.commit_outside(DB::pick("DELETE FROM a", "TRUNCATE a")).await;
    assert!(site.get(X, &[Int(1)]).await.is_empty());
}

async fn it_tells_what_drops_a_result_and_what_did<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let sql = "SELECT y, (SELECT count(*) FROM c) FROM b JOIN a ON a.id = a_id WHERE b.id = $1";
    let expected = json!({"cached": true, "reason": null, "notes": [], "tables": [
        {"table": "a", "scope": "rows", "by": ["id"], "columns": ["id", "y"]},
        {"table": "b", "scope": "rows", "by": ["id"], "columns": ["a_id", "id"]},
        {"table": "c", "scope": "table", "by": [], "columns": []},
    ]});
    for arguments in [&[][..], &[Int(1)]] {
        assert_eq!(json!(DB::explain(&site.cache, sql, arguments).await), expected);
    }
    let printed = "cached\n  a: rows by id; updates of id, y\n  b: rows by id; updates of a_id, id\n  c: the whole table; no update matters";
    assert_eq!(DB::explain(&site.cache, sql, &[]).await.to_string(), printed);

    for write in ["UPDATE a SET y = 7", "INSERT INTO c VALUES (6)", "INSERT INTO c VALUES (7)"] {
        assert!(site.drops(sql, &[Int(1)], write).await);
    }
    let (statement, status) = (site.cache.statements().remove(0), site.db.status());
    assert_eq!((&*statement.sql, statement.hits, statement.misses, statement.bypasses), (sql, 5, 4, 0));
    assert_eq!(
        [json!(statement.drops), json!(site.cache.stats().drops)],
        [json!({"a": 1, "c": 2}), json!({"a": 1, "c": 2})]
    );
    assert_eq!(
        (status.health, &*status.caches[0].name, status.caches[0].kind),
        (Health::Live, "queries", CacheKind::QueryCache)
    );
}

async fn many_callers_share_one_load_and_outlive_its_leader<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    // No load can begin until the connections are given back.
    let whole_pool = join_all((0..10).map(|_| site.db.pool().acquire())).await;
    let mut reads = Vec::from_iter((0..50).map(|_| Box::pin(site.get(X, &[Int(1)]))));
    assert!(reads.iter_mut().all(|read| read.now_or_never().is_none()));
    drop((reads.remove(0), whole_pool));
    let results = join_all(reads).await;
    assert!(results.iter().all(|rows| **rows == ["1"] && Arc::ptr_eq(rows, &results[0])));
    assert_eq!(site.cache.stats().loads, 1);
}

async fn off_and_shadow_answer_from_the_database<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell("CREATE TABLE unseen (n bigint); INSERT INTO unseen VALUES (1)");
    let (aged, sql) = (site.cache.max_age(PATIENCE * 60), "SELECT n FROM unseen");
    let read = async || DB::cached(&aged, sql, &[]).await.unwrap()[0].clone();
    let counts = || site.cache.statements().iter().map(|it| [it.hits, it.mismatches, it.bypasses]).next().unwrap();
    site.cache.set_mode(Mode::Shadow);
    assert_eq!(([read().await, read().await], counts()), (["1".into(), "1".into()], [1, 0, 0]));
    place.shell("UPDATE unseen SET n = 2");
    assert_eq!((&*read().await, counts()), ("2", [2, 1, 0]));

    read().await;
    site.cache.set_mode(Mode::Off);
    place.shell("UPDATE unseen SET n = 3");
    assert_eq!((&*read().await, counts(), site.cache.stats().entries), ("3", [2, 1, 1], 0));
    site.cache.set_mode(Mode::On);
    read().await;
    place.shell("UPDATE unseen SET n = 4");
    assert_eq!((&*read().await, aged.mode()), ("3", Mode::On));
}

async fn it_is_bounded_in_bytes<DB: Asks>(place: Place<DB>) {
    let mut site = Site::create(&place).await;
    assert_mentions(site.db.query_cache().max_bytes(0).open().await, &["max_bytes"]);
    site.cache = site.db.query_cache().max_bytes(1 << 20).open().await.unwrap();
    let page = DB::pick("SELECT printf('%.*c', $1, 'x')", "SELECT repeat('x', $1::int)");
    for size in 100_000..100_100 {
        assert_eq!(site.get(page, &[Int(size)]).await[0].len() as i64, size);
    }
    assert!((1..=10).contains(&site.cache.stats().entries));
    assert!((100_000..=1 << 20).contains(&site.cache.statements()[0].bytes));
    let (first, second) = (site.get(page, &[Int(2 << 20)]).await, site.get(page, &[Int(2 << 20)]).await);
    assert!(first == second && !Arc::ptr_eq(&first, &second) && site.reason(page).contains("larger than the cache"));
}

async fn an_error_is_the_databases_and_is_not_cached<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let fails_on_data = DB::pick(
        "SELECT abs(-9223372036854775807 - x) FROM a WHERE id = $1",
        "SELECT 1 / (x - 1) FROM a WHERE id = $1",
    );
    for sql in [fails_on_data, "SELECT nothing FROM a WHERE id = $1", "SELEC $1", "SELECT $1, 'open"] {
        let errors = [DB::cached(&site.cache, sql, &[Int(1)]).await, DB::direct(site.db.pool(), sql, &[Int(1)]).await];
        let [ours, theirs] = errors.map(|error| error.unwrap_err().into_database_error().unwrap());
        assert_eq!((ours.code(), ours.message()), (theirs.code(), theirs.message()));
    }
    assert_eq!((site.cache.status().health(), site.cache.stats().entries), (Health::Live, 0));
    site.commit("UPDATE a SET x = 0").await;
    assert!(!site.drops(fails_on_data, &[Int(1)], "DELETE FROM a WHERE id = 2").await);

    let cache = site.cache.clone();
    let inside =
        site.db.derive("inside", move |_, (): ()| async move { Ok(DB::cached(&cache, X, &[Int(1)]).await.is_ok()) });
    assert_mentions(inside.open().await.unwrap().get(&()).await, &["no dependency"]);
}

async fn without_the_log_every_read_goes_to_the_database<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    site.cached(X, &[Int(1)]).await;
    site.db.shutdown().await;
    place.shell("UPDATE a SET x = 7");
    assert_eq!((&*site.get(X, &[Int(1)]).await[0], site.cache.status().health()), ("7", Health::Ended));
    assert!(site.reason(X).contains("down or behind"));
}

async fn results_that_are_not_read_again_stop_being_cached<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    for id in 0..1200 {
        site.get(X, &[Int(id)]).await;
    }
    assert!(site.cache.statements()[0].bypasses > 150 && site.reason(X).contains("seldom read again"));
    assert!(DB::explain(&site.cache, X, &[]).await.notes[0].contains("seldom read again"));
    site.cached(X, &[Int(1199)]).await;
}

async fn derived_values_explain_themselves<DB: Asks>(place: Place<DB>) {
    let db = Site::create(&place).await.db;
    let numbers = db.derive("numbers", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await?) });
    let numbers = numbers.load_timeout(Duration::from_secs(60)).open().await.unwrap();
    let found = numbers.explain("SELECT count(*) FROM b WHERE a_id = 1").await.unwrap();
    assert_eq!((found.cached, &*found.tables[0].table, found.tables[0].scope), (true, "b", Scope::Rows));
    let random = numbers.explain("SELECT count(*) FROM b WHERE random() <> 0").await.unwrap();
    assert!(!random.cached && random.reason.unwrap().contains("random"));
    assert_eq!(numbers.stats().entries, 0);
}
