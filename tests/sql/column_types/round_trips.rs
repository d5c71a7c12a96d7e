//! Getting a row and putting it back changes no column. What a column cannot keep is refused.

use flowstore::sql::AdoptedStore;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Result};
use rust_decimal::Decimal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::place::{Engine, Place};
use crate::plain_sql::PlainSql;
use crate::streams::assert_mentions;

on_each_database!(
    a_document_keeps_the_digits_that_its_field_drops,
    a_string_field_holds_a_documents_text_and_a_value_a_string,
    a_skipped_field_under_flatten_is_stored,
);

trait Field: Clone + Serialize + DeserializeOwned + Send + Sync + 'static {}
impl<T: Clone + Serialize + DeserializeOwned + Send + Sync + 'static> Field for T {}

#[derive(Clone, Serialize, Deserialize)]
struct Row<T> {
    v: T,
    n: i64,
}

/// A table whose column `v` is read as a `T`.
struct Subject<'a, T, DB: Engine> {
    place: &'a Place<DB>,
    db: &'a Database<DB>,
    table: String,
    store: AdoptedStore<i64, Row<T>, DB>,
}

impl<'a, T: Field, DB: Engine> Subject<'a, T, DB> {
    /// Has a row for each SQL expression, from the key 1 on.
    async fn new(place: &'a Place<DB>, db: &'a Database<DB>, sql_type: &str, values: &[&str]) -> Self {
        let table = format!("t{}", fastrand::u64(..));
        let mut sql = format!("CREATE TABLE {table} (id bigint PRIMARY KEY, v {sql_type}, n bigint);");
        sql.extend((1..).zip(values).map(|(id, value)| format!("INSERT INTO {table} VALUES ({id}, {value}, 0);")));
        // Not by the shell, whose SQLite may be too old for `jsonb`.
        DB::run(&mut db.pool().acquire().await.unwrap(), &sql).await.unwrap();
        Self { place, db, store: db.adopt(&table).open().await.unwrap(), table }
    }

    /// Each row's `v`, exactly.
    fn held(&self) -> String {
        let exact = DB::pick("quote(v)", "quote_nullable(v::text)");
        self.place.shell(&format!("SELECT {exact} FROM {} ORDER BY id", self.table))
    }

    async fn get(&self, id: i64) -> T {
        self.store.get(&id).await.unwrap().unwrap().v.clone()
    }

    async fn put(&self, id: i64, v: T) -> Result<()> {
        self.db.auto_commit().put(&self.store, &id, Row { v, n: 1 }).await.map(drop)
    }
}

/// Puts back each row alone, and then all together. Says what went wrong, if anything did.
async fn round_trip<T: Field, DB: Engine>(
    (place, db): (&Place<DB>, &Database<DB>),
    sql_type: &str,
    values: &[&str],
) -> Option<String> {
    let subject = Subject::<T, DB>::new(place, db, sql_type, values).await;
    let (before, mut rows) = (subject.held(), Vec::new());
    let case = format!("{sql_type} as {}", std::any::type_name::<T>());
    for id in (1..).take(values.len()) {
        let v = subject.get(id).await;
        if let Err(error) = subject.put(id, v.clone()).await {
            return Some(format!("{case}: {error}"));
        }
        rows.push((id, Row { v, n: 2 }));
    }
    let mut tx = db.begin().await.unwrap();
    subject.store.put_all(&mut tx, rows).await.unwrap();
    tx.commit().await.unwrap();
    let after = subject.held();
    (after != before).then(|| format!("{case}: {before:?} became {after:?}"))
}

fn assert_none_changed(outcomes: Vec<Option<String>>) {
    let changed: Vec<String> = outcomes.into_iter().flatten().collect();
    assert!(changed.is_empty(), "{}", changed.join("\n"));
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_values_survive_in_a_column_of_any_type() {
    let place = Sqlite::place();
    let on = (&place, &place.connect().await);
    let anything = [
        "NULL",
        "7",
        "7.0",
        "0.1 + 0.2",
        "9e999",
        "-9223372036854775808",
        "''",
        "'007'",
        "'null'",
        "'tea'",
        "'\"tea\"'",
        r#"'{"b": 1.50,  "a": 123456789012345678901234567890}'"#,
        r"'\x00ff'",
        "x'00ff'",
        "x''",
        "'0A0A0A0A-0A0A-4A0A-8A0A-0A0A0A0A0A0A'",
        r#"jsonb('{"b":1.0,"a":[null]}')"#,
        "jsonb('1.0')",
        "jsonb('null')",
        "CAST('[1, 2]' AS BLOB)",
    ];
    let mut outcomes = Vec::new();
    for sql_type in ["", "INTEGER", "REAL", "NUMERIC", "TEXT", "BLOB", "JSON", "JSONB", "JSON TEXT"] {
        outcomes.push(round_trip::<Value, _>(on, sql_type, &anything).await);
        outcomes.push(round_trip::<Option<String>, _>(on, sql_type, &anything).await);
    }
    let uuids = ["x'0a0a0a0a0a0a4a0a8a0a0a0a0a0a0a0a'", "'0A0A0A0A-0A0A-4A0A-8A0A-0A0A0A0A0A0A'"];
    for sql_type in ["", "UUID", "TEXT", "BLOB"] {
        outcomes.push(round_trip::<Uuid, _>(on, sql_type, &uuids).await);
        outcomes.push(round_trip::<Vec<u8>, _>(on, sql_type, &["x'00ff'", "'[0, 255]'"]).await);
        outcomes.push(round_trip::<Decimal, _>(on, sql_type, &["7", "0.1 + 0.2", "'12.50'"]).await);
        outcomes.push(round_trip::<f64, _>(on, sql_type, &["7", "'0.30000000000000004'", "9007199254740993"]).await);
    }
    outcomes.push(round_trip::<f32, _>(on, "REAL", &["0.1 + 0.2"]).await);
    assert_none_changed(outcomes);
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_jsonb_reads_as_its_document_and_stays_jsonb() {
    let place = Sqlite::place();
    let db = place.connect().await;
    let subject = Subject::<Value, _>::new(&place, &db, "JSONB", &[r#"jsonb('{"a":1}')"#]).await;
    assert_eq!(subject.get(1).await, json!({"a": 1}));
    subject.put(1, json!({"a": 2})).await.unwrap();
    let is_jsonb = format!(r#"SELECT v = jsonb('{{"a":2}}') FROM {}"#, subject.table);
    assert_eq!((subject.get(1).await, crate::place::sql(&db, &is_jsonb).await), (json!({"a": 2}), vec![vec![1]]));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_old_value_of_sqlite_jsonb_is_its_document() {
    let place = Sqlite::place();
    let (db, heard) = (place.connect().await, crate::adopted::Heard::default());
    let subject = Subject::<Value, _>::new(&place, &db, "JSONB", &["jsonb('[1]')"]).await;
    let listener = flowstore::listen::Listener::change_sets(heard.clone());
    let _store = db.adopt::<i64, Value>(&subject.table).listen(&listener).open().await.unwrap();
    let mut tx = db.begin().await.unwrap();
    Sqlite::run(tx.connection(), &format!("UPDATE {} SET v = jsonb('[2]')", subject.table)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(heard.take(), ["Updated 1 v: [1] => [2]"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite_refuses_a_number_that_its_column_would_change() {
    let place = Sqlite::place();
    let db = place.connect().await;
    let (json, text) = (
        Subject::<Value, _>::new(&place, &db, "JSON", &[]).await,
        Subject::<Value, _>::new(&place, &db, "JSON TEXT", &[]).await,
    );
    for number in [json!(1.0), json!(u64::MAX)] {
        assert!(assert_mentions(json.put(1, number.clone()).await, &["\"v\"", "JSON TEXT"]).is_invalid());
        text.put(1, number.clone()).await.unwrap();
        assert_eq!(text.get(1).await, number);
    }
    for number in [json!(1), json!(0.1 + 0.2), json!(1e300), json!(i64::MIN)] {
        json.put(1, number.clone()).await.unwrap();
        assert_eq!(json.get(1).await, number);
    }
    Subject::<f64, _>::new(&place, &db, "JSON", &[]).await.put(1, 1.0).await.unwrap();

    let integers = Subject::<Value, _>::new(&place, &db, "INTEGER", &[]).await;
    assert_mentions(integers.put(1, json!(u64::MAX)).await, &["\"v\"", "TEXT"]);
    let decimals = Subject::<Decimal, _>::new(&place, &db, "DECIMAL(30, 2)", &[]).await;
    assert_mentions(decimals.put(1, "1234567890123456789.12".parse().unwrap()).await, &["\"v\"", "TEXT"]);
    decimals.put(1, "1200.50".parse().unwrap()).await.unwrap();
    assert_eq!((integers.held(), decimals.held()), (String::new(), "1200.5".into()));
}

async fn a_document_keeps_the_digits_that_its_field_drops<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let document = r#"'{"a": 1, "b": [0.12345678901234567890123], "c": 5}'"#;
    let subject = Subject::<Value, _>::new(&place, &db, "jsonb", &[document]).await;
    let mut changed = subject.get(1).await;
    changed["a"] = json!(2);
    changed.as_object_mut().unwrap().remove("c");
    subject.put(1, changed).await.unwrap();
    assert_eq!(subject.held().replace(' ', ""), r#"'{"a":2,"b":[0.12345678901234567890123]}'"#);
}

async fn a_string_field_holds_a_documents_text_and_a_value_a_string<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    let text = Subject::<String, _>::new(&place, &db, "jsonb", &[]).await;
    text.put(1, "[1]".into()).await.unwrap();
    let value = Subject::<Value, _>::new(&place, &db, "jsonb", &[]).await;
    value.put(1, json!("[1]")).await.unwrap();
    assert_eq!([text.held(), value.held()], ["'[1]'", r#"'"[1]"'"#]);
}

async fn a_skipped_field_under_flatten_is_stored<DB: Engine>(place: Place<DB>) {
    #[derive(Serialize, Deserialize)]
    struct Inner {
        #[serde(skip_serializing_if = "Option::is_none")]
        name: Option<String>,
        #[serde(default, skip_serializing)]
        #[expect(dead_code, reason = "nothing can read it back")]
        secret: String,
    }
    #[derive(Serialize, Deserialize)]
    struct Outer {
        #[serde(flatten)]
        inner: Inner,
        n: i64,
    }
    place.shell(
        "CREATE TABLE t (id bigint PRIMARY KEY, name text, secret text, other text, n bigint);
         INSERT INTO t VALUES (1, 'tea', 's', 'o', 0)",
    );
    let db = place.connect().await;
    let maps = db.adopt::<i64, Value>("t").open().await.unwrap();
    db.auto_commit().put(&maps, &1, json!({"n": 1})).await.unwrap();
    assert_eq!(place.shell("SELECT * FROM t"), "1|tea|s|o|1");
    let store = db.adopt::<i64, Outer>("t").open().await.unwrap();
    db.auto_commit().put(&store, &1, Outer { inner: Inner { name: None, secret: String::new() }, n: 2 }).await.unwrap();
    assert_eq!(place.shell("SELECT * FROM t WHERE name IS NULL"), "1||s|o|2");
}

#[cfg(feature = "postgres")]
mod postgres {
    use chrono::{DateTime, FixedOffset};
    use flowstore::sqlx::Postgres;

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn values_of_every_type_survive() {
        let place = Postgres::place();
        let on = (&place, &place.connect().await);
        place.shell("CREATE TYPE pair AS (a numeric, b jsonb, c int[]); CREATE DOMAIN documents AS jsonb[]");
        let documents = [
            "NULL",
            "'null'",
            "'\"[1]\"'",
            "'1.0'",
            "'18446744073709551616'",
            "'[1e2, -0]'",
            r#"'{"b": 1.50,  "a": 123456789012345678901234567890, "b": 2}'"#,
        ];
        let lists = ["NULL", "'{}'", "'{[1],[2]}'", r#"'{[1],"[2, 3]",1.50}'"#, "'{{1},{2}}'", r#"'{"null",NULL}'"#];
        let cases: &[(&str, &[&str])] = &[
            ("json", &documents),
            ("jsonb", &documents),
            ("json[]", &lists),
            ("jsonb[]", &lists),
            ("documents", &lists),
            ("numeric", &["12.50", "1234567890123456789.120", "1e30", "1e-30", "'NaN'"]),
            ("numeric[]", &["'{12.50,1234567890123456789.120}'"]),
            ("float8", &["'-0'", "'NaN'", "'-Infinity'", "5e-324"]),
            ("real", &["0.1", "3.4e38"]),
            ("int[]", &["'[0:1]={1,2}'", "'{{1,NULL},{3,4}}'"]),
            ("text[]", &[r#"'{"NULL",NULL,"","a,b"}'"#]),
            ("bytea[]", &[r"ARRAY['\x00ff'::bytea, NULL]"]),
            ("pair", &["ROW(1.50, 'null', '[0:0]={1}')", "ROW(NULL, NULL, NULL)", "NULL"]),
            ("char(3)", &["'a'"]),
            ("\"char\"", &["'a'"]),
            ("bit(3)", &["'101'"]),
            ("money", &["'-1234.56'"]),
            ("interval", &["'1 mon -2 days 25:00:00.5'"]),
            ("timetz", &["'24:00+05:30'"]),
            ("timestamp", &["'infinity'", "'0044-03-15 12:00 BC'"]),
            ("timestamptz", &["'1800-01-01 00:00:00.000001+05:53:28'"]),
            ("tstzrange", &["'[2030-01-01,)'", "'empty'"]),
            ("inet", &["'10.0.0.1/8'"]),
            ("point", &["'(0.1,1e300)'"]),
            ("box[]", &["'{(1,1),(0,0);(2,2),(0,0)}'"]),
            ("tsvector", &["'a:1A b'"]),
        ];
        let mut outcomes = Vec::new();
        for (sql_type, values) in cases {
            outcomes.push(round_trip::<Value, _>(on, sql_type, values).await);
        }
        outcomes.extend([
            round_trip::<Option<String>, _>(on, "jsonb", &documents).await,
            round_trip::<Decimal, _>(on, "numeric", &["0.1234567890123456789012345678901234"]).await,
            round_trip::<Decimal, _>(on, "jsonb", &["'12.50'"]).await,
            round_trip::<f32, _>(on, "float8", &["0.123456789012"]).await,
            round_trip::<Uuid, _>(on, "text", &["'0A0A0A0A-0A0A-4A0A-8A0A-0A0A0A0A0A0A'"]).await,
            round_trip::<Vec<Vec<u8>>, _>(on, "bytea[]", &[r"ARRAY['\x00ff'::bytea]"]).await,
        ]);
        assert_none_changed(outcomes);
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn new_values_are_stored_as_what_they_are() {
        let place = Postgres::place();
        let db = place.connect().await;
        let documents = Subject::<Value, _>::new(&place, &db, "jsonb[]", &[]).await;
        documents.put(1, json!([[1], [2], "a", null])).await.unwrap();
        assert_eq!(documents.held(), r#"E'{[1],[2],"\\"a\\"",NULL}'"#);

        let bytes = Subject::<Vec<Vec<u8>>, _>::new(&place, &db, "bytea[]", &[]).await;
        bytes.put(1, vec![vec![0, 255], vec![]]).await.unwrap();
        assert_eq!(bytes.get(1).await, [vec![0, 255], vec![]]);

        let integers = Subject::<Value, _>::new(&place, &db, "int[]", &[]).await;
        integers.put(1, json!([[7.0], [null]])).await.unwrap();
        assert_eq!(integers.held(), "'{{7},{NULL}}'");

        let times = Subject::<DateTime<FixedOffset>, _>::new(&place, &db, "timestamp", &[]).await;
        let time = "2030-01-02T03:04:05+02:00".parse().unwrap();
        times.put(1, time).await.unwrap();
        assert_eq!(times.get(1).await, time);
    }

    /// Every machine has both of these locales. That they print alike is more than their names tell.
    #[tokio::test(flavor = "multi_thread")]
    async fn money_is_logged_and_written_under_one_locale() {
        let place = Postgres::place();
        let db = place.connect().await;
        let subject = Subject::<String, _>::new(&place, &db, "money", &["'1234.56'"]).await;
        let pinned =
            "SELECT count(*) FROM pg_proc WHERE proname LIKE 'flowstore%capture' AND 'lc_monetary=C' = ANY (proconfig)";
        let (row, mut tx) = (Row { v: subject.get(1).await, n: 1 }, db.begin().await.unwrap());
        Postgres::run(tx.connection(), "SET LOCAL lc_monetary = 'POSIX'").await.unwrap();
        assert_mentions(subject.store.put(&mut tx, &1, row).await, &["lc_monetary", "POSIX"]);
        assert_eq!(place.shell(pinned), "1");
        tx.rollback().await.unwrap();

        let function = place.shell("SELECT proname FROM pg_proc WHERE proname LIKE 'flowstore%capture'");
        place.shell(&format!("ALTER FUNCTION {function} RESET lc_monetary"));
        place.connect().await.adopt::<i64, Row<String>>(&subject.table).open().await.unwrap();
        assert_eq!(place.shell(pinned), "1", "a function that lacks the setting is made again");
    }
}
