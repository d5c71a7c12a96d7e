//! Queries for which a plausible rule keeps a stale result, and writes that must drop nothing.

use flowstore::sqlx::Sqlite;

use super::Argument::{Float, Int, Ints, Null};
use super::{Argument, Asks, Site, sorted, text};
use crate::place::{Engine, Place};

on_each_database!(
    each_trap_gives_the_new_result,
    two_spellings_of_one_value_are_one_group,
    only_what_a_write_concerns_is_dropped,
    a_set_that_is_too_large_widens_its_bound,
    every_change_of_a_commit_counts,
);

const RESTORE: &str =
    "DELETE FROM a; DELETE FROM b; DELETE FROM c; INSERT INTO a VALUES (1, 1, 1), (2, 2, 1), (3, 3, 2);
                       INSERT INTO b VALUES (1, 1, 5), (2, 2, 6); INSERT INTO c VALUES (5)";

async fn each_trap_gives_the_new_result<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let delete = |table: &str, id: u8| format!("DELETE FROM {table} WHERE id = {id}");
    let mut traps: Vec<(&str, String, &[&str])> = vec![
        ("SELECT id FROM a WHERE id = 1 AND x IS DISTINCT FROM 9 OR y = 2", delete("a", 3), &["1"]),
        ("SELECT a.id FROM a LEFT JOIN b ON b.a_id = a.id AND a.id = 1", delete("a", 3), &["1", "2"]),
        ("SELECT a.id FROM b RIGHT JOIN a ON b.a_id = a.id AND a.id = 1", delete("a", 3), &["1", "2"]),
        ("SELECT count(*) FROM a FULL JOIN b ON b.a_id = a.id AND b.id = 1 AND a.id = 1", delete("b", 2), &["3"]),
        (
            "SELECT a.id FROM a LEFT JOIN b ON b.a_id = a.id AND EXISTS (SELECT 1 FROM c WHERE c.id = b.x) WHERE a.id = 1 AND b.x IS NULL",
            delete("c", 5),
            &["1"],
        ),
        ("SELECT c.id FROM b JOIN c ON c.id = b.x WHERE b.id = 1 AND (b.a_id > 5 OR b.x > 0)", delete("c", 5), &[]),
        ("SELECT id FROM a WHERE x NOT IN (SELECT a_id FROM b WHERE id = 1)", delete("a", 3), &["2"]),
        ("SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE a_id = a.id AND b.id = 1)", delete("a", 3), &["2"]),
        ("SELECT id FROM a WHERE NOT (id = 1)", delete("a", 3), &["2"]),
        (
            "SELECT id FROM a WHERE EXISTS (SELECT count(*) FROM b WHERE a_id = a.id AND b.id = 1)",
            delete("a", 3),
            &["1", "2"],
        ),
        ("SELECT id FROM (SELECT * FROM a ORDER BY x LIMIT 2) s WHERE id = 3", delete("a", 1), &["3"]),
        ("SELECT r FROM (SELECT id, row_number() OVER (ORDER BY x) r FROM a) s WHERE id = 3", delete("a", 1), &["2"]),
        (
            "SELECT (SELECT count(*) + (SELECT count(*) FROM b WHERE a_id = y) FROM c WHERE y = 1) FROM a WHERE id = 3",
            delete("b", 2),
            &["0"],
        ),
        ("SELECT a.id FROM a JOIN b USING (id) WHERE b.id = 1 OR b.x > 0", delete("a", 2), &["1"]),
        (
            "SELECT a.id FROM a, (SELECT x FROM b WHERE id = 1 UNION SELECT y FROM a WHERE id = 3) s WHERE a.id = s.x",
            delete("a", 2),
            &[],
        ),
        ("SELECT count(*) FROM a JOIN b USING (x)", "UPDATE b SET x = 1 WHERE id = 1".into(), &["1"]),
        ("SELECT count(*) FROM a NATURAL JOIN b", "UPDATE b SET x = 1 WHERE id = 1".into(), &["1"]),
        ("SELECT count(*) FROM b WHERE a_id = 1", "UPDATE b SET a_id = 2 WHERE id = 1".into(), &["0"]),
        (
            "SELECT c.id FROM (SELECT x FROM a WHERE id = 1) p FULL JOIN (SELECT x FROM b WHERE id = 1) q USING (x) JOIN c ON c.id = x",
            delete("c", 5),
            &[],
        ),
        ("WITH a AS (SELECT id FROM c) SELECT id FROM a WHERE id = 5", delete("c", 5), &[]),
        ("SELECT id FROM a FULL JOIN b USING (id) WHERE id = 9", "INSERT INTO b (id) VALUES (9)".into(), &["9"]),
        (
            "SELECT a.id FROM a, (SELECT id FROM b WHERE id = 1 UNION SELECT id - 2 FROM c) s WHERE a.id = s.id",
            delete("a", 3),
            &["1"],
        ),
        (
            "WITH RECURSIVE r AS (SELECT id FROM b WHERE a_id = 1 UNION SELECT a.id FROM a, r WHERE a.y = r.id) SELECT id FROM r WHERE id = 3",
            delete("a", 2),
            &[],
        ),
    ];
    traps.extend(DB::pick(
        [
            ("SELECT id FROM (SELECT id, max(x) FROM a GROUP BY y) WHERE id = 1", delete("a", 2), &["1"][..]),
            ("SELECT id FROM a WHERE id = 2 AND id = (SELECT a_id FROM b)", delete("b", 1), &["2"]),
        ],
        [
            ("SELECT id FROM (SELECT DISTINCT ON (y) id FROM a ORDER BY y, x) s WHERE id = 2", delete("a", 1), &["2"]),
            ("SELECT length(to_json(b)::text) FROM b WHERE id = 1", "UPDATE b SET x = 50".into(), &["24"]),
        ],
    ));
    for (sql, write, expected) in traps {
        let notes = DB::explain(&site.cache, sql, &[]).await.notes;
        assert!(notes.is_empty(), "{sql} was not analyzed: {notes:?}");
        assert_ne!(sorted(&site.cached(sql, &[]).await), expected, "{sql} proves nothing");
        site.commit(&write).await;
        assert_eq!(sorted(&site.get(sql, &[]).await), expected, "{sql}");
        site.commit(RESTORE).await;
    }
}

async fn two_spellings_of_one_value_are_one_group<DB: Asks>(place: Place<DB>) {
    let cases: Vec<(&str, &str, Vec<Argument>, &str)> = DB::pick(
        vec![
            ("text COLLATE NOCASE", "s = 'bo'", vec![], "'Bo'"),
            ("text COLLATE RTRIM", "s = $1", vec![text("bo")], "'bo  '"),
            ("integer", "s = '7'", vec![], "7"),
            ("text", "s = 7", vec![], "'7'"),
            ("real", "s = $1", vec![Int(7)], "7.0"),
            ("text", "s = $1", vec![Float(f64::INFINITY)], "9e999"),
            ("text", "s = $1", vec![Float(1e300)], "'1.0e+300'"),
            ("integer", "s IN (SELECT value FROM json_each($1))", vec![text("[7.0]")], "7"),
        ],
        vec![
            ("citext", "s = 'bo'", vec![], "'Bo'"),
            ("text COLLATE blind", "s = $1", vec![text("bo")], "'Bo'"),
            ("text", "s = $1 COLLATE blind", vec![text("bo")], "'Bo'"),
            ("text", "s = $1::blind_text", vec![text("bo")], "'Bo'"),
            ("numeric", "s = 1.5", vec![], "1.50"),
            ("numeric", "s = $1", vec![Int(2)], "2.00"),
            ("numeric", "s IN (SELECT x FROM b WHERE id = 1)", vec![], "5.0"),
            ("char(4)", "s = 'ab'", vec![], "'ab'"),
            ("varchar", "s = $1::char(2)", vec![text("ab")], "'ab '"),
            ("integer", "s = $1::numeric", vec![text("4.0")], "4"),
            ("integer", "s = $1", vec![Float(4.0)], "4"),
            ("smallint", "s = ANY($1)", vec![Ints(vec![1 << 40, 4])], "4"),
            (
                "uuid",
                "s = $1::uuid",
                vec![text("A0EEBC999C0B4EF8BB6D6BB9BD380A11")],
                "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'",
            ),
            ("timestamptz", "s = '2020-01-01 01:00+01'", vec![], "'2020-01-01 00:00+00'"),
            ("timestamptz", "s = DATE '2020-01-01'", vec![], "'2020-01-01'"),
        ],
    );
    place.shell(DB::pick(
        "SELECT 1",
        "CREATE EXTENSION citext; CREATE COLLATION blind (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
         CREATE DOMAIN blind_text AS text COLLATE blind",
    ));
    Site::create(&place).await;
    let tables = Vec::from_iter((0..cases.len()).map(|number| format!("n{number}")));
    let create =
        tables.iter().zip(&cases).map(|(table, (kind, ..))| format!("CREATE TABLE {table} (s {kind} UNIQUE);"));
    place.shell(&create.collect::<String>());
    let site = Site::open(place.connect().await, &Vec::from_iter(tables.iter().map(String::as_str))).await;
    for (table, (kind, condition, arguments, value)) in tables.iter().zip(cases) {
        let sql = format!("SELECT count(*) FROM {table} WHERE {condition}");
        assert_eq!(*site.cached(&sql, &arguments).await, ["0"]);
        site.commit(&format!("INSERT INTO {table} VALUES ({value})")).await;
        assert_eq!(*site.get(&sql, &arguments).await, ["1"], "{kind}: {condition}");
    }
}

async fn only_what_a_write_concerns_is_dropped<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    place.shell("CREATE VIEW totals AS SELECT a_id AS owner, count(*) AS total FROM b GROUP BY a_id");
    let chain = "SELECT a.y, c.id FROM b JOIN a ON a.id = b.a_id LEFT JOIN c ON c.id = b.x WHERE b.id = $1";
    let listed =
        DB::pick("SELECT x FROM a WHERE id IN (SELECT value FROM json_each(?))", "SELECT x FROM a WHERE id = ANY($1)");
    let optional = "SELECT x FROM a WHERE $1 IS NULL OR y = $1";
    let cases = [
        (
            chain,
            Int(1),
            "UPDATE a SET y = 7 WHERE id = 2; INSERT INTO c VALUES (6); DELETE FROM b WHERE id = 2",
            "DELETE FROM c WHERE id = 5",
        ),
        (chain, Int(1), "UPDATE a SET x = 7", "UPDATE a SET y = 7 WHERE id = 1"),
        (listed, Ints(vec![1, 9]), "DELETE FROM a WHERE id = 2", "INSERT INTO a (id) VALUES (9)"),
        (optional, Int(1), "DELETE FROM a WHERE id = 3", "DELETE FROM a WHERE id = 2"),
        (optional, Null, "DELETE FROM b", "DELETE FROM a WHERE id = 3"),
        (
            "SELECT total FROM totals WHERE owner = $1",
            Int(1),
            "INSERT INTO b VALUES (3, 2, 0)",
            "INSERT INTO b VALUES (4, 1, 0)",
        ),
        ("SELECT max(x) FROM a WHERE x > $1", Int(0), "UPDATE a SET y = 7", "UPDATE a SET x = 7"),
        (
            "SELECT EXISTS (SELECT * FROM b WHERE a_id = $1 AND x = 5)",
            Int(2),
            "DELETE FROM b",
            "INSERT INTO b VALUES (1, 2, 5)",
        ),
    ];
    for (sql, argument, harmless, harmful) in cases {
        let arguments = [argument];
        assert!(!site.drops(sql, &arguments, harmless).await, "{harmless} dropped {sql}");
        assert!(site.drops(sql, &arguments, harmful).await, "{harmful} did not drop {sql}");
        site.commit(RESTORE).await;
    }
}

async fn a_set_that_is_too_large_widens_its_bound<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let fill = |group: u32, rows: u32, x: &str| {
        format!(
            "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {rows})
             INSERT INTO b SELECT {group} * 100000 + i, {group}, {x} FROM n;"
        )
    };
    // The last group's last row is past the rows that a step reads.
    site.commit_outside(
        &[fill(7, 900, "100 + i"), fill(8, 1100, "100 + i"), fill(9, 10_500, "100 + i / 10500")].concat(),
    )
    .await;
    let sql = "SELECT count(*) FROM b JOIN c ON c.id = b.x WHERE a_id = $1";
    assert!(!site.drops(sql, &[Int(7)], "INSERT INTO c VALUES (1050)").await);
    assert!(site.drops(sql, &[Int(8)], "INSERT INTO c VALUES (1200)").await);
    assert!(site.drops(sql, &[Int(9)], "INSERT INTO c VALUES (101)").await);
    assert!(DB::explain(&site.cache, sql, &[Int(8)]).await.to_string().contains("c: the whole table"));

    // A sum over a large group has a few dependencies.
    let sum = "SELECT count(x) FROM b WHERE a_id = $1";
    site.cached(sum, &[Int(9)]).await;
    assert!(site.cache.statements().iter().any(|it| it.sql == sum && (1..2000).contains(&it.bytes)));
}

async fn every_change_of_a_commit_counts<DB: Asks>(place: Place<DB>) {
    let site = Site::create(&place).await;
    let _adopted = site.db.adopt::<i64, serde_json::Value>("b").open().await.unwrap();
    let sql = "SELECT id FROM b WHERE a_id = 1";
    site.until_cached(sql, &["1"]).await;
    site.commit_outside("UPDATE b SET a_id = 7 WHERE id = 1; UPDATE b SET a_id = 8 WHERE id = 1").await;
    assert!(site.get(sql, &[]).await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rowid_is_not_taken_for_an_alias_or_a_column_with_no_name() {
    let place = Sqlite::place();
    place.shell("CREATE TABLE a (id INTEGER PRIMARY KEY, x bigint); INSERT INTO a VALUES (1, 1)");
    let site = Site::open(place.connect().await, &["a"]).await;
    for sql in [
        "SELECT count(*) FROM a WHERE rowid < 5",
        "SELECT rowid, x FROM a, (SELECT count(*) FROM a)",
        "SELECT (SELECT x FROM a WHERE rowid = value) FROM json_each('[1]')",
        "SELECT x AS oid FROM a WHERE oid = 1",
    ] {
        assert!(site.drops(sql, &[], "UPDATE a SET id = 9").await, "{sql}");
        site.commit("UPDATE a SET id = 1").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_column_that_is_named_before_its_table_is_followed() {
    let place = Sqlite::place();
    let site = Site::create(&place).await;
    for sql in [
        "SELECT e.value FROM json_each('[0]') z, json_each(y) e, a",
        "SELECT count(*) FROM json_each('[1]') e JOIN c ON value = y JOIN a",
        "SELECT count(*) FROM (SELECT count(*) FROM b) e JOIN c ON y = 2 JOIN a",
    ] {
        assert!(site.drops(sql, &[], "UPDATE a SET y = 7").await, "{sql}");
        site.commit(RESTORE).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_rowid_that_vacuum_renumbers_is_not_cached() {
    let place = Sqlite::place();
    place.shell("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2), (3); DELETE FROM t WHERE n = 1");
    let (site, sql) = (Site::open(place.connect().await, &["t"]).await, "SELECT min(rowid) FROM t");
    assert_eq!(*site.get(sql, &[]).await, ["2"]);
    site.commit_outside("VACUUM").await;
    assert_eq!(*site.get(sql, &[]).await, ["1"]);
}
