//! What cannot be followed goes to the database, in the query cache and in derived values alike.

use std::sync::Arc;
use std::time::Duration;

use flowstore::Health;
use flowstore::sql::Derived;
use futures::StreamExt;

use super::{Asks, Site, text};
use crate::place::{Place, put, with_numbers};
use crate::streams::{PATIENCE, eventually, next};

on_each_database!(
    it_is_answered_and_not_cached,
    a_max_age_lets_it_be_cached_and_its_tables_still_drop_it,
    a_table_is_cached_from_when_it_is_tracked,
    odd_queries_are_cached,
    a_function_that_reads_nothing_through_cx_is_not_cached,
);

pub async fn numbers<DB: Asks>(site: &Site<DB>) -> Derived<String, i64> {
    site.db.derive("numbers", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await?) }).open().await.unwrap()
}

async fn it_is_answered_and_not_cached<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell(DB::pick(
        "CREATE VIRTUAL TABLE words USING fts5 (text); CREATE VIEW recent AS SELECT * FROM a WHERE x < unixepoch(); CREATE TABLE loose (n)",
        "CREATE MATERIALIZED VIEW frozen AS TABLE a; CREATE VIEW recent AS SELECT * FROM a WHERE x < extract(epoch FROM now());
         CREATE TABLE loose (n int); CREATE SEQUENCE numbers; CREATE TYPE mood AS ENUM ('sad');
         CREATE FUNCTION total(a) RETURNS bigint LANGUAGE sql IMMUTABLE AS 'SELECT count(*) FROM b';
         CREATE FUNCTION caught() RETURNS bigint LANGUAGE plpgsql AS $$ DECLARE n bigint; BEGIN
             BEGIN n := (SELECT count(*) FROM b); RAISE 'undo'; EXCEPTION /* any */ WHEN OTHERS THEN END; RETURN n; END $$;
         CREATE FUNCTION near(bigint, bigint) RETURNS boolean LANGUAGE sql AS 'SELECT $1 - $2 < count(*) FROM b';
         CREATE OPERATOR <~> (function = near, leftarg = bigint, rightarg = bigint);
         CREATE FUNCTION weigh(c) RETURNS bigint LANGUAGE sql AS 'SELECT count(*) FROM b';
         CREATE CAST (c AS bigint) WITH FUNCTION weigh",
    ));
    let numbers = numbers(&site).await;
    let mut cases = vec![
        ("a WHERE random() <> 0", "random"),
        ("a WHERE CURRENT_TIMESTAMP IS NOT NULL", "clock"),
        ("recent", "clock"),
        ("loose", "flowstore track loose"),
    ];
    cases.extend(DB::pick(
        &[
            ("a WHERE date('now') > ''", "clock"),
            ("words", "virtual table"),
            ("sqlite_schema", "catalog"),
            ("a WHERE changes() < 9", "who asks"),
        ][..],
        &[
            ("a WHERE now() > '2000-01-01'", "clock"),
            ("a WHERE timestamptz 'Today' > '2000-01-01'", "clock"),
            ("a WHERE ('no' || 'w')::date > '2000-01-01'", "clock"),
            ("a TABLESAMPLE BERNOULLI (100)", "bernoulli"),
            ("frozen", "materialized view"),
            ("numbers", "sequence"),
            ("pg_tables WHERE tablename = 'a'", "may read anything"),
            ("pg_class WHERE relname = 'a'", "catalog"),
            ("unnest(enum_range(NULL::mood))", "enum_range"),
            ("a WHERE a.total > 0", "total"),
            ("a WHERE caught() > 0", "caught"),
            ("a WHERE x <~> y", "<~>"),
            ("c WHERE c::bigint > 0", "cast"),
            ("query_to_xml('TABLE b', false, false, '')", "query_to_xml"),
            ("a WHERE current_user <> ''", "who asks"),
            ("a WHERE current_setting('app.tenant', true) IS NULL", "who asks"),
        ],
    ));
    for (rows, cause) in cases {
        let sql = format!("SELECT count(*) FROM {rows}");
        let truth = DB::direct(site.db.pool(), &sql, &[]).await.unwrap();
        assert_eq!(
            [site.get(&sql, &[]).await[0].clone(), numbers.get(&sql).await.unwrap().to_string()],
            [&*truth[0]; 2]
        );
        let reasons = [
            site.reason(&sql),
            DB::explain(&site.cache, &sql, &[]).await.reason.unwrap_or_default(),
            numbers.status().last_error().map(ToString::to_string).unwrap_or_default(),
        ];
        assert!(reasons.iter().all(|reason| reason.contains(cause)), "{sql}: {reasons:?}");
        assert_eq!([site.cache.stats().entries, numbers.stats().entries], [0, 0], "{sql}");
    }
    assert_eq!(site.cache.status().health(), Health::Uncached);

    let timed = DB::pick("SELECT datetime($1)", "SELECT $1::timestamptz");
    assert!(!Arc::ptr_eq(&site.get(timed, &[text(" NOW")]).await, &site.get(timed, &[text(" NOW")]).await));
}

async fn a_max_age_lets_it_be_cached_and_its_tables_still_drop_it<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let aged = Site { db: site.db.clone(), cache: site.cache.max_age(PATIENCE * 60) };
    let sql = "SELECT x FROM a WHERE id = 1 AND random() <> 0";
    assert!(!aged.drops(sql, &[], "DELETE FROM a WHERE id = 2").await);
    assert!(aged.drops(sql, &[], "UPDATE a SET x = 7").await);
    for stricter in [site.cache.clone(), site.cache.max_age(Duration::from_nanos(1))] {
        let kept = aged.cached(sql, &[]).await;
        assert!(!Arc::ptr_eq(&kept, &DB::cached(&stricter, sql, &[]).await.unwrap()));
    }

    let opaque = DB::pick("SELECT length(sqlite_version())", "SELECT length(version())");
    assert!(aged.drops(opaque, &[], "DELETE FROM c").await);
    let private = DB::pick("SELECT changes()", "SELECT current_user");
    assert!(!Arc::ptr_eq(&aged.get(private, &[]).await, &aged.get(private, &[]).await));

    let numbers = site.db.derive("aged", move |cx, (): ()| async move { Ok(DB::number(&cx, sql).await?) });
    let numbers = numbers.max_age(PATIENCE * 60).open().await.unwrap();
    assert_eq!((*numbers.get(&()).await.unwrap(), numbers.stats().entries), (7, 1));
    site.commit("UPDATE a SET x = 8").await;
    assert_eq!(*numbers.get(&()).await.unwrap(), 8);
}

async fn a_table_is_cached_from_when_it_is_tracked<DB: Asks>(place: Place<DB>) {
    let (site, sql) = (Site::create(&place).await, "SELECT count(*) FROM late WHERE n = 1");
    assert!(DB::cached(&site.cache, sql, &[]).await.is_err());
    place.shell("CREATE TABLE late (n bigint)");
    assert_eq!(*site.get(sql, &[]).await, ["0"]);
    site.db.track(["late"]).await.unwrap();
    site.until_cached(sql, &["0"]).await;
    site.commit("INSERT INTO late VALUES (1)").await;
    site.until_cached(sql, &["1"]).await;

    place.shell(DB::pick(
        "DROP TABLE late; CREATE VIEW late AS SELECT x AS n FROM b",
        "ALTER TABLE late DISABLE TRIGGER USER; DELETE FROM late",
    ));
    eventually(async || *site.get(sql, &[]).await == ["0"]).await;
}

async fn odd_queries_are_cached<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let numbers = numbers(&site).await;
    let mut queries = vec![
        "SELECT count(*) FROM c; -- note",
        "/* é */ SELECT count(*) FROM c WHERE id > 0;;",
        "VALUES ((SELECT count(*) FROM c))",
    ];
    queries.extend(DB::pick(
        &["SELECT count(*) FROM c, jsonb_each('[1]')", "SELECT count(*) FROM c WHERE id IN c"][..],
        &[
            "SELECT count(*) FROM c, jsonb_each('{\"a\": 1}')",
            "SELECT count(*) FROM (TABLE c) c WHERE id BETWEEN SYMMETRIC 99 AND 0",
            "SELECT count(to_char(DATE '2020-01-01' + id::int, 'YYYY') || json_build_object('id', id)) FROM c",
        ],
    ));
    for (id, sql) in (10..).zip(queries) {
        let before = numbers.get(sql).await.unwrap();
        assert!(Arc::ptr_eq(&before, &numbers.get(sql).await.unwrap()), "{sql}");
        assert!(site.drops(sql, &[], &format!("INSERT INTO c VALUES ({id})")).await);
        assert_eq!(*numbers.get(sql).await.unwrap(), *before + 1);
    }
}

async fn a_function_that_reads_nothing_through_cx_is_not_cached<DB: Asks>(place: Place<DB>) {
    let (db, store) = with_numbers(Site::create(&place).await.db).await;
    let (pool, elsewhere) = (place.connect().await.pool().clone(), store.clone());
    let around = db.derive("around", move |_, by_pool: bool| async move {
        Ok(match by_pool {
            true => DB::direct(&pool, "SELECT count(*) FROM c", &[]).await?[0].parse().unwrap(),
            false => *tokio::spawn(async move { elsewhere.get("n").await }).await.unwrap()?.unwrap(),
        })
    });
    let around = around.open().await.unwrap();
    for count in 1..3 {
        put(&db, &store, "n", count).await;
        assert_eq!([*around.get(&true).await.unwrap(), *around.get(&false).await.unwrap()], [count; 2]);
        place.shell(&format!("INSERT INTO c VALUES ({count})"));
    }
    assert!(around.status().last_error().unwrap().to_string().contains("nothing through `cx`"));

    let mut watch = around.watch(&true).map(|count| *count.unwrap());
    assert_eq!(next(&mut watch).await, 3);
    place.shell("DELETE FROM c");
    assert_eq!(next(&mut watch).await, 0);
}
