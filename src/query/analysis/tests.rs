use super::*;
use crate::engine::Grammar::{self, Postgres, Sqlite};

/// In each table `id` is the key, and the second field has an index. Those named `note` have no tag, and are text.
fn catalog(grammar: Grammar) -> Catalog {
    let table = |name: &str, fields: &str, definition: Option<&str>| Table {
        schema: "public".into(),
        name: name.into(),
        is_visible: true,
        fields: (fields.split(' ').map(|name| Field {
            name: name.into(),
            compares_as: Some(if name == "note" { "text" } else { "integer" }.into()),
            has_tag: name != "note",
            is_time_or_number: name != "note",
        }))
        .collect(),
        indexes: vec![(vec![0], true), (vec![1], false)],
        definition: definition.map(str::to_owned),
    };
    let tables = vec![
        table("a", "id x y note", None),
        table("b", "id a_id x", None),
        table("c", "id z", None),
        table("v", "key total", Some("SELECT a_id, sum(x) FROM b GROUP BY a_id")),
    ];
    Catalog { grammar, tables, aggregates: ["count", "sum", "max"].map(String::from).into() }
}

/// Each occurrence, as `table(field=values, field<-source | another alternative)`.
fn bounds_in(grammar: Grammar, sql: &str, nulls: u64) -> String {
    let catalog = catalog(grammar);
    let analysis = analyze(sql, &catalog).unwrap_or_else(|why| panic!("{sql}: {why}"));
    let bounds = bind(&analysis, &catalog, (nulls, Detail::Joins), |_, _, _| true);
    let table = |occurrence: usize| &catalog.tables[analysis.occurrences[occurrence].table];
    let print = |occurrence: usize, (field, set): &(usize, Set)| {
        let (sign, parts): (_, Vec<String>) = match set {
            Set::Values(values) => ("=", values.iter().map(|value| analysis.values[*value].sql.clone()).collect()),
            Set::Joined(sources) => {
                let name = |occurrence, field: usize| {
                    format!("{}.{}", table(occurrence).name, table(occurrence).fields[field].name)
                };
                ("<-", sources.iter().map(|it| name(it.occurrence, it.field)).collect())
            }
        };
        format!("{}{sign}{}", table(occurrence).fields[*field].name, parts.join("+"))
    };
    let each = (0..analysis.occurrences.len()).map(|occurrence| {
        let alternatives = bounds.iter().filter(|it| it.0 == occurrence).flat_map(|it| &it.1);
        let alternatives =
            alternatives.map(|it| it.iter().map(|it| print(occurrence, it)).collect::<Vec<_>>().join(", "));
        format!("{}({})", table(occurrence).name, alternatives.collect::<Vec<_>>().join(" | "))
    });
    each.collect::<Vec<_>>().join(" ")
}

fn assert_bounds(cases: &[(&str, &str)]) {
    for (sql, expected) in cases {
        for grammar in [Postgres, Sqlite] {
            assert_eq!(bounds_in(grammar, sql, 0), *expected, "{sql}");
        }
    }
}

#[test]
fn values_bound_their_columns() {
    assert_bounds(&[
        ("SELECT * FROM a WHERE id = $1", "a(id=$1)"),
        ("SELECT * FROM a WHERE $1 = x AND y IN (1, -2) AND note = 'n'", "a(x=$1, y=1+(-2))"),
        ("SELECT * FROM a WHERE x = lower($1) OR id = 2", "a(x=lower($1) | id=2)"),
        ("SELECT * FROM a WHERE x = 1 OR y > 2", "a()"),
        ("SELECT * FROM a WHERE NOT x = 1 AND id NOT IN (1) AND y + 0 = 1", "a()"),
        ("SELECT * FROM a WHERE x = $1 COLLATE nocase AND y = NULL", "a()"),
        ("SELECT * FROM a WHERE id = 1 AND x IS DISTINCT FROM 9 OR y = 2", "a(id=1 | y=2)"),
    ]);
    assert_eq!(bounds_in(Postgres, "SELECT * FROM a WHERE id = ANY($1::int[])", 0), "a(id=($1::INT[]))");
    assert_eq!(
        bounds_in(Sqlite, "SELECT * FROM a WHERE y > ? AND id IN (SELECT value FROM json_each(?))", 0),
        "a(id=$2)"
    );
    assert_eq!(bounds_in(Sqlite, "SELECT * FROM a WHERE id = CAST($1 AS text)", 0), "a()");
}

#[test]
fn a_test_for_null_is_decided_first() {
    let sql = "SELECT * FROM a WHERE ($1 IS NULL OR x = $1) AND ($2 IS NULL OR y = $2)";
    assert_eq!(
        [0, 1, 2, 3].map(|nulls| bounds_in(Postgres, sql, nulls)),
        ["a(x=$1, y=$2)", "a(y=$2)", "a(x=$1)", "a()"]
    );
    let never = "SELECT count(*), (SELECT count(*) FROM b) FROM a WHERE $1 IS NULL";
    assert_eq!(bounds_in(Postgres, never, 0), "a() b()");
}

#[test]
fn joins_lead_from_what_is_bound() {
    assert_bounds(&[
        ("SELECT * FROM a JOIN b ON a_id = a.id WHERE a.id = $1", "a(id=$1) b(a_id=$1)"),
        ("SELECT * FROM c, a, b WHERE b.id = $1 AND a.id = a_id AND c.id = y", "c(id<-a.y) a(id<-b.a_id) b(id=$1)"),
        ("SELECT * FROM a JOIN b USING (x) WHERE a.id = 1", "a(id=1) b(x<-a.x)"),
        ("SELECT * FROM a NATURAL JOIN c WHERE id = 1", "a(id=1) c(id=1)"),
        ("SELECT * FROM a JOIN b ON a_id = a.id", "a() b()"),
        ("SELECT * FROM a JOIN b ON a_id = note WHERE a.id = 1", "a(id=1) b()"),
    ]);
}

#[test]
fn an_on_reaches_only_the_side_that_may_be_null() {
    assert_bounds(&[
        ("SELECT * FROM a LEFT JOIN b ON a_id = a.id AND a.id = 1", "a() b(a_id=1)"),
        ("SELECT * FROM b RIGHT JOIN a ON a_id = a.id AND a.id = 1", "b(a_id=1) a()"),
        ("SELECT * FROM a FULL JOIN b ON a_id = a.id AND a.id = 1", "a() b()"),
        ("SELECT * FROM a FULL JOIN b USING (id) WHERE id = 9", "a() b()"),
        ("SELECT * FROM a LEFT JOIN b ON a_id = a.id WHERE a.x = $1", "a(x=$1) b(a_id<-a.id)"),
    ]);
    let comma = "SELECT * FROM c, a RIGHT JOIN b ON a.id = 1 AND a.x = b.x WHERE b.id = 2";
    assert_eq!(bounds_in(Postgres, comma, 0), "c() a(id=1) b(id=2)");
}

#[test]
fn subqueries_give_and_take_facts() {
    assert_bounds(&[
        ("SELECT (SELECT count(*) FROM b WHERE a_id = a.id) FROM a WHERE x = $1", "a(x=$1) b(a_id<-a.id)"),
        ("SELECT 1 FROM a WHERE id IN (SELECT a_id FROM b WHERE id = $1)", "a(id<-b.a_id) b(id=$1)"),
        ("SELECT 1 FROM a WHERE EXISTS (SELECT 1 FROM b WHERE a_id = a.id AND b.id = 1)", "a(id<-b.a_id) b(id=1)"),
        ("SELECT 1 FROM a WHERE id = 1 AND NOT EXISTS (SELECT 1 FROM b WHERE a_id = a.id)", "a(id=1) b(a_id=1)"),
        ("SELECT 1 FROM a WHERE x NOT IN (SELECT a_id FROM b WHERE id = 1)", "a() b(id=1)"),
        ("SELECT 1 FROM a WHERE EXISTS (SELECT count(*) FROM b WHERE a_id = a.id AND b.id = 1)", "a() b(id=1)"),
        ("SELECT (SELECT count(*) + (SELECT max(id) FROM c WHERE z = y) FROM b WHERE y = 1) FROM a", "a() b() c()"),
        ("SELECT 1 FROM a WHERE id = 1 AND id = (SELECT a_id FROM b)", "a(id=1) b()"),
    ]);
}

#[test]
fn a_fact_enters_a_subquery_only_where_rows_owe_nothing_to_others() {
    assert_bounds(&[
        ("SELECT * FROM (SELECT DISTINCT id AS k FROM a) s WHERE k = 3", "a(id=3)"),
        ("SELECT * FROM (SELECT * FROM a ORDER BY x LIMIT 2) s WHERE id = 3", "a()"),
        ("SELECT * FROM (SELECT id, row_number() OVER (ORDER BY x) r FROM a) s WHERE id = 3", "a()"),
        ("SELECT * FROM (SELECT id, max(x) FROM a GROUP BY y) s WHERE id = 1", "a()"),
        ("SELECT * FROM (SELECT id, (SELECT max(a.x) FROM c) m FROM a) s WHERE id = 1", "a() c()"),
        ("SELECT * FROM (SELECT y, max(x) FROM a GROUP BY 1) s WHERE y = 1", "a(y=1)"),
        ("SELECT * FROM (SELECT id FROM a EXCEPT SELECT z FROM c) s WHERE id = 1", "a(id=1) c(z=1)"),
        (
            "SELECT * FROM b WHERE x IN (SELECT y FROM a WHERE id = 1 UNION SELECT z FROM c WHERE id = 2)",
            "b(x<-a.y+c.z) a(id=1) c(id=2)",
        ),
        ("SELECT total FROM v WHERE key = $1", "b(a_id=$1)"),
    ]);
    assert_eq!(bounds_in(Postgres, "SELECT * FROM (SELECT DISTINCT ON (y) id FROM a) s WHERE id = 1", 0), "a()");
    let lateral =
        "SELECT * FROM a, LATERAL (SELECT x FROM b WHERE a_id = a.id ORDER BY x LIMIT 1) s WHERE a.id = 1 AND s.x = 2";
    assert_eq!(bounds_in(Postgres, lateral, 0), "a(id=1) b(a_id=1)");
}

#[test]
fn each_use_of_a_cte_is_its_own() {
    assert_bounds(&[
        ("WITH w AS (SELECT * FROM a) SELECT * FROM w p, w q WHERE p.id = 1", "a(id=1) a()"),
        ("WITH a (id) AS (SELECT z FROM c) SELECT * FROM a WHERE id = 1", "c(z=1)"),
        (
            "WITH RECURSIVE r AS (SELECT id FROM a WHERE x = 1 UNION SELECT b.id FROM b, r WHERE a_id = r.id) SELECT * FROM r WHERE id = 2",
            "a(x=1) b()",
        ),
    ]);
}

#[test]
fn columns_are_mentioned_wherever_they_are_named() {
    for (sql, expected) in [
        ("SELECT count(*) FROM a", vec![vec![]]),
        ("SELECT to_json(a) FROM a", vec![vec![0, 1, 2, 3]]),
        ("SELECT count(*) FROM a JOIN b USING (x)", vec![vec![1], vec![2]]),
        ("SELECT id AS x FROM a WHERE EXISTS (SELECT * FROM c WHERE z = y) ORDER BY x", vec![vec![0, 2], vec![1]]),
        ("SELECT id AS x FROM a GROUP BY x, id ORDER BY sum(y) OVER (PARTITION BY note)", vec![vec![0, 1, 2, 3]]),
    ] {
        let analysis = analyze(sql, &catalog(Postgres)).unwrap();
        let mentioned: Vec<Vec<usize>> =
            analysis.occurrences.iter().map(|it| Vec::from_iter(it.mentioned.clone())).collect();
        assert_eq!(mentioned, expected, "{sql}");
    }
}

#[test]
fn a_filter_stops_at_a_side_that_may_be_null() {
    let sql = "SELECT 1 FROM a LEFT JOIN b ON a_id > 1 AND a.x > 2 WHERE b.x IS NULL AND y > 3 AND (a.id > 4 OR y = 5)";
    let filters = analyze(sql, &catalog(Postgres)).unwrap().occurrences.into_iter().map(|it| it.filters);
    assert_eq!(Vec::from_iter(filters), [[(2, "> 3".to_owned())], [(1, "> 1".to_owned())]]);
}

#[test]
fn the_printing_shows_how_it_was_understood() {
    let analysis =
        analyze("SELECT y FROM a t WHERE x = 1 OR NOT y < 2 + 3 AND id IS NULL", &catalog(Postgres)).unwrap();
    let printed = "SELECT t.y FROM a t WHERE ((t.x = 1) OR ((NOT (t.y < (2 + 3))) AND (t.id IS NULL)))";
    assert_eq!(analysis.printings[0].1, printed);
}

#[test]
fn a_time_that_is_parsed_from_stored_text_is_noticed() {
    let parses = |sql: &str| analyze(&format!("SELECT {sql} FROM a"), &catalog(Postgres)).unwrap().parses_times;
    assert!(["note::date", "date(note)", "CAST('no' || 'w' AS timestamptz)"].into_iter().all(parses));
    assert!(!["x::date", "date_trunc('day', x)::date", "$1::timestamptz", "note::int"].into_iter().any(parses));
}

#[test]
fn what_is_not_understood_ends_the_analysis() {
    let doubling = (1..30).map(|n| format!(", w{n} AS (SELECT 1 FROM w{0} p, w{0} q)", n - 1)).collect::<String>();
    for sql in [
        "SELECT a.total FROM a".to_owned(),
        "SELECT * FROM missing".into(),
        "SELECT * FROM a FOR UPDATE".into(),
        "SELECT * FROM a WHERE note = 'x''''y'".into(),
        format!("SELECT {}1{}", "(".repeat(10_000), ")".repeat(10_000)),
        format!("WITH w0 AS (SELECT 1){doubling} SELECT * FROM w29"),
    ] {
        assert!(analyze(&sql, &catalog(Postgres)).is_err(), "{sql:.100}");
    }
}

#[test]
fn tokens_tell_a_query_from_anything_else() {
    let length = |sql: &str| match Text::read(sql, Postgres) {
        Text::Query(words) => Ok(words.length),
        Text::Unread(_) => Err("unread"),
        Text::Refused => Err("refused"),
    };
    assert_eq!(length("/* /* ; */ */ (SELECT 'é;'\n); -- note"), Ok(29));
    for sql in [
        "",
        "-- SELECT\nDELETE FROM a",
        "SELECT 1; SELECT 2",
        "set x = 1",
        &format!("SELECT {}; COMMIT", "1+".repeat(40_000)),
    ] {
        assert_eq!(length(sql), Err("refused"), "{sql:.50}");
    }
    for sql in ["SELEC 1", "SHOW ALL", "SELECT 'open", &format!("SELECT {}1;", "1+".repeat(40_000))] {
        assert_eq!(length(sql), Err("unread"), "{sql:.50}");
    }
}
