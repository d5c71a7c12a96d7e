//! Statements that must not run, and texts that are too much to analyze.

use std::sync::Arc;

use flowstore::sqlx;

use super::Argument::Int;
use super::{Asks, Site, text};
use crate::place::Place;

on_each_database!(
    a_write_is_refused,
    past_its_limits_the_analysis_gives_up_and_the_query_runs,
    endless_texts_do_not_grow_memory,
    names_and_literals_stay_text,
);

async fn a_write_is_refused<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell(DB::pick("SELECT 1", "CREATE SEQUENCE numbers"));
    let hidden = DB::pick(
        "WITH doomed AS (SELECT id FROM a) DELETE FROM a WHERE id IN doomed RETURNING id",
        "WITH gone AS (DELETE FROM a RETURNING id) SELECT count(*) FROM gone",
    );
    let mut refused = vec![
        "DELETE FROM a RETURNING id",
        "/* SELECT */ DROP TABLE a",
        "COMMIT",
        "",
        "SELECT 1; DELETE FROM a",
        hidden,
    ];
    refused.extend(DB::pick(
        &["PRAGMA foreign_keys = OFF", "SELECT 1); DELETE FROM a; SELECT (1"][..],
        &[
            "SELECT * FROM a FOR UPDATE",
            "SELECT nextval('numbers')",
            "SELECT pg_advisory_lock(1)",
            "SET ROLE postgres",
            "SELECT * INTO copy FROM a",
        ],
    ));
    for sql in refused {
        let refusal = DB::cached(&site.cache, sql, &[]).await;
        // PostgreSQL 13 cannot prepare a SELECT INTO, so there the refusal is the server's.
        let is_servers =
            matches!(&refusal, Err(sqlx::Error::Database(error)) if error.message().contains("INTO in a read-only"));
        assert!(
            is_servers || matches!(&refusal, Err(sqlx::Error::InvalidArgument(why)) if why.contains("read-only")),
            "{sql}: {refusal:?}"
        );
    }
    let unseen = [format!("{hidden} /* {} */", "long ".repeat(20_000)), "SELECT * INTO copy FROM a".into()];
    for sql in unseen {
        assert!(DB::cached(&site.cache, &sql, &[]).await.is_err(), "{sql:.80}");
    }
    assert_eq!(place.shell("SELECT count(*) FROM a"), "3");
}

async fn past_its_limits_the_analysis_gives_up_and_the_query_runs<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let nested = |open: &str, close: &str, depth| {
        format!("SELECT {}x{} FROM a WHERE id = 1", open.repeat(depth), close.repeat(depth))
    };
    let list = |length| format!("SELECT x FROM a WHERE id IN (1{})", ", 9".repeat(length));
    let texts = [
        format!("SELECT x FROM a WHERE id = 1 AND '{}' <> ''", "x".repeat(1 << 20)),
        nested("(", ")", 10_000),
        nested("(", ")", 50),
        nested("CASE WHEN 1 = 1 THEN ", " END", 39),
        nested("CAST(", " AS bigint)", 39),
        nested("(SELECT ", ")", 20),
        nested("", " + 0", 900),
        nested("", "+0", 30_000),
        list(100_000),
        list(5000),
    ];
    for (x, sql) in (7..).zip(texts) {
        for write in ["SELECT 1 WHERE 1 = 0".to_owned(), format!("UPDATE a SET x = {x}")] {
            site.commit(&write).await;
            let answers = [DB::cached(&site.cache, &sql, &[]).await, DB::direct(site.db.pool(), &sql, &[]).await];
            let [ours, theirs] = answers
                .map(|answer| answer.map_err(|error| error.into_database_error().unwrap().code().map(String::from)));
            assert_eq!(ours, theirs, "{sql:.80}");
        }
    }
}

async fn endless_texts_do_not_grow_memory<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let numbered = |number| format!("SELECT {number} /* {} */", "x".repeat(100_000));
    for number in 0..200 {
        assert_eq!(site.get(&numbered(number), &[]).await[0], number.to_string());
    }
    assert!(site.cache.statements().len() < 90);

    // These need no plan to be told apart from a query, so a thousand are quick.
    for number in 0..800 {
        DB::cached(&site.cache, &format!("COMMIT -- {number}"), &[]).await.unwrap_err();
    }
    let sql = "SELECT x FROM a WHERE id = 1";
    assert!(*site.get(sql, &[]).await == ["1"] && site.reason(sql).contains("second read"));
    site.cached(sql, &[]).await;
}

async fn names_and_literals_stay_text<DB: Asks>(place: Place<DB>) {
    let (table, column) = ("\"t; DROP TABLE a --\"", "\"$1 */ x\"");
    Site::create(&place).await;
    place.shell(&format!(
        "CREATE TABLE {table} ({column} text PRIMARY KEY, id bigint, \"a\"\"b'\" bigint); INSERT INTO {table} VALUES ('''); DROP TABLE a; --', 1, 1)"
    ));
    let site = Site::open(place.connect().await, &[table]).await;
    let join = |condition: &str| format!("SELECT a.x AS {column} FROM {table} t JOIN a USING (id) WHERE {condition}");
    let cases = [
        (join(&format!("t.{column} = '''); DROP TABLE a; --'")), vec![]),
        (join(&format!("t.{column} IN ($1, 'a\\', '''''', '\\''')")), vec![text("'); DROP TABLE a; --")]),
        (join("\"a\"\"b'\" = $1") + "; -- note", vec![Int(1)]),
    ];
    for (x, (sql, arguments)) in (7..).zip(&cases) {
        assert!(site.drops(sql, arguments, &format!("UPDATE a SET x = {x} WHERE id = 1")).await);
    }
    let kept = site.cached(&cases[0].0, &[]).await;
    site.commit("DELETE FROM a WHERE id = 2").await;
    assert!(Arc::ptr_eq(&kept, &site.get(&cases[0].0, &[]).await));
}
