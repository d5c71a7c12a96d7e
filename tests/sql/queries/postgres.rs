//! A query and its side query in one statement, and what else only PostgreSQL has.

use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::postgres::{PgPoolOptions, PgRow};
use flowstore::sqlx::{self, AssertSqlSafe, Column, Executor, Postgres, Row};
use futures::TryStreamExt;

use super::Argument::Int;
use super::unknown::numbers;
use super::{Asks, Site, TABLES};
use crate::place::{Engine, Place, shared_postgres};
use crate::servers::Server;

async fn with_one_connection(place: &Place<Postgres>) -> Site<Postgres> {
    let pool = PgPoolOptions::new().max_connections(1).connect(&place.url).await.unwrap();
    Site::open(Database::new(pool).await.unwrap(), &["a", "b", "c"]).await
}

fn describe(row: PgRow) -> String {
    let column = |it: &sqlx::postgres::PgColumn| {
        format!("{} {} {:?}", it.name(), it.type_info(), row.try_get_raw(it.ordinal()).unwrap().as_bytes().ok())
    };
    Vec::from_iter(row.columns().iter().map(column)).join(", ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mapper_sees_the_pools_columns_and_a_miss_is_one_statement() {
    let place = Postgres::place();
    place.shell(&format!("{TABLES}; CREATE TYPE mood AS ENUM ('sad'); CREATE DOMAIN name_ AS text NOT NULL"));
    let site = with_one_connection(&place).await;
    let carried = [
        "y::text",
        "y::varchar(9)",
        "y::text::name_",
        "to_json(y)",
        "to_jsonb(y)",
        "md5(y::text)::uuid",
        "y",
        "y::int",
        "y::int2",
        "'sad'::mood, y AS \"A b\", y AS \"A b\", NULL, 'x'",
    ];
    for (y, columns) in (10..).zip(carried.into_iter().chain(["y::numeric", "y > 11, y * 0.5"])) {
        let sql = format!("SELECT {columns} FROM b JOIN a ON a.id = a_id WHERE b.id = $1");
        let query = || sqlx::query(AssertSqlSafe(&*sql)).bind(1_i64).map(describe);
        let first = site.cache.fetch_all(query()).await.unwrap();
        site.commit("UPDATE a SET y = y + 1 WHERE id = 2").await;
        assert!(Arc::ptr_eq(&first, &site.cache.fetch_all(query()).await.unwrap()), "{sql}");
        site.commit(&format!("UPDATE a SET y = {y} WHERE id = 1")).await;
        site.db.catch_up(crate::streams::PATIENCE).await.unwrap();
        let second = site.cache.fetch_all(query()).await.unwrap();
        let last = place.shell(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'WITH flowstore_query%'",
        );
        assert_eq!(last == "1", carried.contains(&columns), "{sql}");
        assert_eq!(*second, query().fetch_all(site.db.pool()).await.unwrap());
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_keep_their_order_under_a_parallel_plan() {
    let place = Postgres::place();
    place.shell(&format!(
        "{TABLES}; INSERT INTO b SELECT i, 1, i * 7919 % 10007 FROM generate_series(10, 10000) i; ANALYZE;
         DO $$ DECLARE setting text; BEGIN
             FOREACH setting IN ARRAY '{{parallel_setup_cost, parallel_tuple_cost, min_parallel_table_scan_size}}'::text[] LOOP
                 EXECUTE format('ALTER DATABASE %I SET %s = 0', current_database(), setting);
             END LOOP; END $$"
    ));
    let (site, sql) = (with_one_connection(&place).await, "SELECT x, id FROM b WHERE a_id = $1 ORDER BY x DESC, id");
    let truth = Postgres::direct(site.db.pool(), sql, &[Int(1)]).await.unwrap();
    for _ in 0..8 {
        site.cache.invalidate_all();
        assert_eq!(site.cached(sql, &[Int(1)]).await, truth);
    }
    let name = "SELECT name FROM pg_prepared_statements WHERE statement LIKE 'WITH flowstore_query%ORDER BY x DESC%'";
    let name: String = sqlx::query_scalar(name).fetch_one(site.db.pool()).await.unwrap();
    let plan = Postgres::direct(site.db.pool(), &format!("EXPLAIN EXECUTE {name} (1)"), &[]).await.unwrap().join("\n");
    assert!(plan.starts_with("Append") && plan.contains("Gather"), "{plan}");
}

#[tokio::test(flavor = "multi_thread")]
async fn equal_bytes_of_two_types_are_two_keys() {
    let place = Postgres::place();
    let cache = Site::create(&place).await.cache;
    let printed = || sqlx::query_scalar::<_, String>("SELECT $1::text");
    assert_eq!(*cache.fetch_one(printed().bind(0x6162_6364_i32)).await.unwrap(), "1633837924");
    assert_eq!(*cache.fetch_one(printed().bind("abcd")).await.unwrap(), "abcd");
    assert_eq!(*cache.fetch_one(printed().bind("abce")).await.unwrap(), "abce");
    assert_eq!(cache.stats().entries, 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_function_that_writes_fails_and_a_new_overload_is_noticed() {
    let place = Postgres::place();
    let site = Site::create(&place).await;
    place.shell(
        "CREATE EXTENSION citext; CREATE FUNCTION purge() RETURNS int LANGUAGE sql AS 'DELETE FROM a; SELECT 1'",
    );
    for cache in [site.cache.clone(), site.cache.max_age(std::time::Duration::from_secs(60))] {
        let refusal = Postgres::cached(&cache, "SELECT purge()", &[]).await.unwrap_err();
        assert!(refusal.to_string().contains("read-only transaction"), "{refusal}");
    }
    // citext has a `replace` in SQL, but nothing here is of its type.
    let sql = "SELECT length(replace(x::text, '1', 'one')), abs(x::int2::int8) FROM a WHERE id = 1";
    site.until_cached(sql, &["3|1"]).await;
    place.shell("CREATE FUNCTION abs(text) RETURNS int LANGUAGE sql AS 'SELECT 1'");
    crate::streams::eventually(async || site.get(sql, &[]).await[0] == "3|1" && site.reason(sql).contains("calls abs"))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_serializable_transaction_before_it_and_a_pooler_change_nothing() {
    let (place, pooler) = (Postgres::place(), Server::pgbouncer(shared_postgres().port));
    place.shell(&format!("{TABLES}; CREATE TABLE loose (n int); CREATE TYPE mood AS ENUM ('sad')"));
    let site = with_one_connection(&place).await;
    // Its predicate locks last for as long as a transaction that overlaps it.
    let other = place.connect().await;
    let mut overlapping = other.pool().begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
    overlapping.execute("INSERT INTO c VALUES (9)").await.unwrap();
    site.db
        .pool()
        .execute("BEGIN ISOLATION LEVEL SERIALIZABLE; TABLE loose; UPDATE b SET x = 0; COMMIT")
        .await
        .unwrap();
    site.until_cached("SELECT x FROM a WHERE id = 1", &["1"]).await;
    let derived = numbers(&site).await;
    assert_eq!((*derived.get("SELECT count(*) FROM a").await.unwrap(), derived.stats().entries), (3, 1));
    overlapping.rollback().await.unwrap();

    let pooled = crate::postgres::through(&place, pooler.port);
    let site = Site::open(pooled.connect_with(DatabaseOptions::new().transaction_pooler(true)).await, &["a"]).await;
    let (derived, sql) = (numbers(&site).await, "SELECT y, 'sad'::mood FROM b JOIN a ON a.id = a_id WHERE b.id = 1");
    for y in 7..10 {
        site.commit(&format!("UPDATE a SET y = {y}")).await;
        assert_eq!(*site.cached(sql, &[]).await, [format!("{y}|sad")]);
        assert_eq!(*derived.get(sql).await.unwrap(), y);
    }
    site.cache.set_mode(flowstore::sql::Mode::Off);
    assert_eq!(*site.get("SELECT ARRAY['sad'::mood] IS NULL, 'sad'::mood", &[]).await, ["\\x00|sad"]);
}

/// The server sends little more than its reader takes, so it is still at work when the first row comes.
#[tokio::test(flavor = "multi_thread")]
async fn a_runs_rows_stream() {
    let place = Postgres::place();
    let (db, url) = (Site::create(&place).await.db, place.url.clone());
    let sums = db.derive("sums", move |cx, (): ()| async move {
        let observer = sqlx::PgPool::connect(&url).await?;
        let all =
            sqlx::query_scalar::<_, String>("SELECT repeat('x', 1000) FROM generate_series(1, 50000), a WHERE id = 1");
        let (mut rows, mut sum, mut was_running) = (all.fetch(&cx), 0, false);
        while let Some(row) = rows.try_next().await? {
            if sum == 0 {
                let running =
                    "SELECT count(*) = 1 FROM pg_stat_activity WHERE state = 'active' AND query LIKE 'WITH flowstore_query%50000%'";
                was_running = sqlx::query_scalar(running).fetch_one(&observer).await?;
            }
            sum += row.len();
        }
        Ok((sum, was_running))
    });
    let sums = sums.load_timeout(crate::streams::PATIENCE).open().await.unwrap();
    assert_eq!((*sums.get(&()).await.unwrap(), sums.stats().entries), ((50_000_000, true), 1));
}

/// Only planning reads the catalog, so a miss costs the same however large that is.
#[tokio::test(flavor = "multi_thread")]
async fn a_miss_scans_no_catalog() {
    let place = Postgres::place();
    place.shell(&format!("{TABLES}; CREATE FUNCTION unused() RETURNS int LANGUAGE plpgsql AS 'BEGIN RETURN 1; EXCEPTION WHEN OTHERS THEN END'"));
    let site = with_one_connection(&place).await;
    let derived = site.db.derive("x", |cx, id: i64| async move {
        Ok(sqlx::query_scalar::<_, i64>("SELECT count(*) FROM a WHERE id = $1").bind(id).fetch_one(&cx).await?)
    });
    let derived = derived.open().await.unwrap();
    for id in 0..20 {
        derived.get(&id).await.unwrap();
        site.get("SELECT x FROM a WHERE id = $1", &[Int(id)]).await;
    }
    let repeated = "SELECT statement FROM pg_prepared_statements WHERE generic_plans + custom_plans >= 20";
    if !place.is_postgres_before(14) {
        let repeated: Vec<String> = sqlx::query_scalar(repeated).fetch_all(site.db.pool()).await.unwrap();
        let scans =
            |sql: &String| ["pg_locks", "pg_lock_status", "pg_proc", "pg_stat"].iter().any(|name| sql.contains(name));
        assert!(repeated.len() == 3 && !repeated.iter().any(scans), "{repeated:#?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_type_does_not_hide_the_clock_or_the_catalog() {
    let place = Postgres::place();
    place.shell(
        "CREATE DOMAIN moment AS timestamptz; CREATE TYPE stamped AS (at date); CREATE DOMAIN tables AS regclass[];
         CREATE TABLE t (s text, at moment); CREATE TABLE r (names tables)",
    );
    let site = Site::open(place.connect().await, &["t", "r"]).await;
    let casts = ["s::moment", "CAST((s) AS public.moment)", "moment(s)", "s::stamped", "s::tstzrange", "s::t"];
    let clocks = casts.map(|cast| (format!("SELECT ({cast})::text FROM t"), "clock"));
    for (sql, cause) in clocks.into_iter().chain([("SELECT names::text FROM r".into(), "regclass")]) {
        site.get(&sql, &[]).await;
        assert!(site.reason(&sql).contains(cause), "{sql}: {:?}", site.reason(&sql));
    }
    site.cached("SELECT CAST(count(at) AS bigint) AS t FROM t", &[]).await;
}
