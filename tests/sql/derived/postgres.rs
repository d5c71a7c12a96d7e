//! Reads that PostgreSQL hides, and snapshots that DDL empties.

use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::{self, Postgres};
use tokio::sync::Barrier;

use super::{Blog, TABLES, TOTAL, number, queries, until_cached};
use crate::place::{Engine, Place, shared_postgres};
use crate::plain_sql::PlainSql;
use crate::servers::Server;

#[tokio::test(flavor = "multi_thread")]
async fn a_function_that_reads_a_table_is_not_cached() {
    let bodies = [
        "LANGUAGE sql STABLE AS 'SELECT count(*) FROM posts'",
        "LANGUAGE plpgsql AS $$ DECLARE n bigint; BEGIN EXECUTE 'SELECT count(*) FROM ' || 'posts' INTO n; RETURN n; END $$",
        "LANGUAGE plpgsql IMMUTABLE AS 'BEGIN RETURN (SELECT count(*) FROM posts); END'",
        "LANGUAGE sql IMMUTABLE RETURN (SELECT count(*) FROM posts)",
        "LANGUAGE plpgsql AS $$ DECLARE n bigint; BEGIN BEGIN n := (SELECT count(*) FROM posts); RAISE 'undo';
         EXCEPTION WHEN raise_exception THEN NULL; END; RETURN n; END $$",
    ];
    for body in bodies {
        let place = Postgres::place();
        if body.contains("IMMUTABLE RETURN") && place.is_postgres_before(14) {
            // It has no such syntax.
            continue;
        }
        place.shell(&format!("{TABLES}; CREATE FUNCTION size() RETURNS bigint {body}"));
        // With one connection, every run finds the plans of those before it.
        let pool = sqlx::postgres::PgPoolOptions::new().max_connections(1).connect(&place.url).await.unwrap();
        let blog = Blog::open(Database::new(pool).await.unwrap()).await;
        let queries = queries(&blog.db).await;
        for size in 4..12 {
            place.shell(&format!("INSERT INTO posts (id) VALUES ({})", 100 + size));
            assert_eq!(number(&queries, "SELECT size()").await, size + 1, "{body}");
        }
        place.shell("CREATE OR REPLACE FUNCTION size() RETURNS bigint LANGUAGE sql AS 'SELECT -1::bigint'");
        assert_eq!((number(&queries, "SELECT size()").await, queries.stats().entries), (-1, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partition_counts_as_its_adopted_table() {
    let place = Postgres::place();
    place.shell(
        "CREATE SCHEMA \"Odd.Name\"; SET search_path = \"Odd.Name\"; CREATE TABLE events (id bigint PRIMARY KEY) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF events FOR VALUES FROM (0) TO (10); CREATE TABLE high PARTITION OF events DEFAULT",
    );
    let db = place.connect().await;
    db.adopt::<i64, serde_json::Value>("\"Odd.Name\".events").install().await.unwrap();
    let queries = queries(&db).await;
    for (id, table) in (0..).zip(["events", "low"]) {
        let count = format!("SELECT count(*) FROM \"Odd.Name\".{table}");
        until_cached(&queries, &count, id).await;
        place.shell(&format!("INSERT INTO \"Odd.Name\".low VALUES ({id})"));
        until_cached(&queries, &count, id + 1).await;
    }
}

/// A snapshot from before a rewrite sees the table as empty.
#[tokio::test(flavor = "multi_thread")]
async fn a_run_starts_again_if_a_table_is_rewritten_under_it() {
    for way in 0..4 {
        let place = Postgres::place();
        let (blog, meeting) = (Blog::create(&place).await, Arc::new(Barrier::new(2)));
        let (posts, by_author, first) =
            (blog.posts.clone(), blog.by_author.clone(), Arc::new(parking_lot::Mutex::new(Some(meeting.clone()))));
        let found = blog.db.derive("found", move |cx, (): ()| async move {
            Postgres::number(&cx, "SELECT count(*) FROM users").await?;
            let first = first.lock().take();
            for meeting in first.iter().cycle().take(2) {
                meeting.wait().await;
            }
            Ok(match way {
                0 => Postgres::number(&cx, TOTAL).await? > 0,
                1 => cx.get(&posts, &10).await?.is_some(),
                2 => !cx.find(&by_author, &1).await?.is_empty(),
                _ => Postgres::number(&cx, "SELECT count(*) FROM posts WHERE author = 1").await? > 0,
            })
        });
        let found = found.open().await.unwrap();
        let (found, _) = tokio::join!(found.get(&()), async {
            meeting.wait().await;
            place.shell("ALTER TABLE posts ALTER score TYPE bigint USING score + 1");
            meeting.wait().await
        });
        assert!(*found.unwrap(), "way {way}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_work_through_a_transaction_pooler() {
    let (place, pooler) = (Postgres::place(), Server::pgbouncer(shared_postgres().port));
    place.shell(TABLES);
    let pooled: Place<Postgres> = crate::postgres::through(&place, pooler.port);
    let blog = Blog::open(pooled.connect_with(DatabaseOptions::new().transaction_pooler(true)).await).await;
    let queries = queries(&blog.db).await;
    for total in 15..25 {
        until_cached(&queries, TOTAL, total).await;
        assert_eq!(blog.keys_of(1).await, [10, 11]);
        place.shell("UPDATE posts SET score = score + 1 WHERE id = 10");
    }
}
