//! On PostgreSQL, values that SQL calls equal have one tag.

use fastrand::Rng;
use flowstore::sqlx::Postgres;

use crate::place::Engine;

/// Each type, with spellings of a value. `#` is a digit from 1 to 9.
const TYPES: &[(&str, &[&str])] = &[
    ("smallint", &["#", "0#", "-#"]),
    ("integer", &["#", "-#"]),
    ("bigint", &["#", "-#", "#000000000000"]),
    ("small", &["#", "+#"]),
    ("numeric", &["#.5", "#.500", "#5e-1", "#", "NaN"]),
    ("real", &["#.5", "0", "-0", "NaN", "-NaN"]),
    ("double precision", &["#.5", "0", "-0", "NaN", "-NaN"]),
    ("boolean", &["t", "yes", "0"]),
    ("text", &["a#", "A#", "a# "]),
    ("varchar(9) COLLATE \"POSIX\"", &["a#", "A#"]),
    ("text COLLATE blind", &["é#", "É#", "e\u{301}#"]),
    ("char(4)", &["a#", "a# "]),
    ("bpchar", &["a#", "a#  "]),
    ("citext", &["a#", "A#"]),
    ("name", &["a#"]),
    ("bytea", &["#", "\\x3#"]),
    ("uuid", &["a000000#-0000-0000-0000-000000000000", "{A000000#000000000000000000000000}"]),
    ("mood", &["#"]),
    ("date", &["2030-01-0#", "January #, 2030"]),
    ("time", &["0#:00", "#:00 AM"]),
    ("timetz", &["0#:00+00", "0#:00Z"]),
    ("timestamp", &["2030-01-0#", "2030-01-0#T00:00:00.000"]),
    ("timestamptz", &["2030-01-0# 01:00+01", "2030-01-0# 00:00Z"]),
    ("interval", &["# months", "# years", "30 days", "720 hours"]),
    ("inet", &["10.0.0.#", "10.0.0.#/32"]),
    ("macaddr", &["08:00:2b:01:02:0#", "08002B01020#"]),
    ("jsonb", &["[#.0]", "[ # ]"]),
];

#[tokio::test(flavor = "multi_thread")]
async fn values_that_sql_calls_equal_have_one_tag() {
    let (place, mut random) = (Postgres::place(), Rng::with_seed(1));
    place.shell(
        "CREATE EXTENSION citext; CREATE DOMAIN small AS int; CREATE TYPE mood AS ENUM ('1', '2', '3', '4');
         CREATE COLLATION blind (provider = icu, locale = '@colStrength=secondary', deterministic = false)",
    );
    let db = place.connect().await;
    for (table, (sql_type, spellings)) in TYPES.iter().enumerate() {
        place.shell(&format!("CREATE TABLE t{table} (n float8, v {sql_type}); CREATE INDEX ON t{table} (v)"));
        db.track([format!("t{table}")]).await.unwrap();
        let mut value =
            |n| format!("({n}, '{}')", random.choice(*spellings).unwrap().replace('#', &random.u8(1..5).to_string()));
        let values = Vec::from_iter((1..=40).map(&mut value)).join(", ");
        // The updates log each value again, as an old one.
        let found = place.shell(&format!(
            "INSERT INTO t{table} VALUES {values}; CREATE TEMP TABLE was AS TABLE t{table}; UPDATE t{table} SET v = NULL;
             WITH logged AS (
                 SELECT (row_number() OVER (ORDER BY version) - 1) % 40 + 1 AS n, coalesce(tags[3], tags[2]) AS tag
                 FROM flowstore_log WHERE xid = pg_current_xact_id()
             ), tagged AS (SELECT v, tag FROM was JOIN logged USING (n))
             SELECT count(*) FILTER (WHERE a.v = b.v AND a.tag = b.tag) >= 160, count(*) FILTER (WHERE (a.v = b.v) <> (a.tag = b.tag))
             FROM tagged a, tagged b"
        ));
        assert_eq!(found, "t|0", "{sql_type}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_shows_which_columns_it_changed_whatever_their_types() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE t (id bigint, price numeric, doc json, spot point); INSERT INTO t VALUES (1, 1.5, '1', '(1,1)')",
    );
    place.connect().await.track(["t"]).await.unwrap();
    let changed = |set: &str| {
        place.shell(&format!("UPDATE t SET {set}; SELECT changed FROM flowstore_log WHERE xid = pg_current_xact_id()"))
    };
    assert_eq!(changed("id = 4294967296, doc = '1'"), "{t,f,f,f}");
    assert_eq!(changed("price = 1.50, spot = NULL"), "{f,t,f,t}");
}
