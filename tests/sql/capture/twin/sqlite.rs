//! SQLite's statements: each form of ALTER TABLE, both ways to rebuild a table, indexes, triggers and pragmas.

use flowstore::sqlx::{self, AssertSqlSafe, Executor, Row, Sqlite, SqliteConnection};
use serde_json::Value;

use super::{Outcome, Twin};

#[tokio::test(flavor = "multi_thread")]
async fn a_captured_table_behaves_as_its_bare_twin() {
    super::run_seeds::<Sqlite>().await;
}

impl Twin for Sqlite {
    const PRELUDE: &str =
        "PRAGMA journal_mode = WAL; CREATE TABLE teams (id INTEGER PRIMARY KEY); CREATE TABLE other (x)";

    const START_OVER: &str = "PRAGMA legacy_alter_table = OFF; DROP VIEW IF EXISTS v; DROP TABLE IF EXISTS t; DROP TABLE IF EXISTS u;
        INSERT OR IGNORE INTO teams VALUES (1), (2), (3), (4), (5), (6);
        CREATE TABLE t (id INTEGER PRIMARY KEY, name TEXT, qty INT, a); INSERT INTO t (name, qty) VALUES ('a', 1), ('b', 2), ('c', 3)";

    const TYPES: &[(&str, &str)] = &[
        ("INTEGER", "7"),
        ("INT", "-9223372036854775807"),
        ("REAL", "0.5"),
        ("NUMERIC", "'1.25'"),
        ("BOOLEAN", "1"),
        ("", "NULL"),
        ("TEXT", "'é\"\\'"),
        ("TEXT COLLATE NOCASE", "'Tea'"),
        ("VARCHAR(3)", "'line\nbreak'"),
        ("BLOB", "x'00ff'"),
        ("DATETIME", "'2030-01-02 03:04:05'"),
        ("ANY", "'any'"),
    ];

    const DDL: &[&str] = &[
        "ALTER TABLE t ADD b {T} DEFAULT {v}",
        "ALTER TABLE t ADD {c} {T} NOT NULL DEFAULT {v} CHECK ({c} <> {n})",
        "ALTER TABLE t ADD b AS (length(qty) + {n})",
        "ALTER TABLE t ADD {c} REFERENCES teams ON DELETE SET NULL",
        "ALTER TABLE t DROP {c}",
        "ALTER TABLE t DROP {c}; ALTER TABLE t ADD {c} {T} DEFAULT {v}",
        "ALTER TABLE t RENAME {c} TO {d}",
        "ALTER TABLE t RENAME {c} TO z; ALTER TABLE t RENAME {d} TO {c}; ALTER TABLE t RENAME z TO {d}",
        "ALTER TABLE t ALTER {c} SET NOT NULL",
        "ALTER TABLE t ALTER {c} DROP NOT NULL",
        "ALTER TABLE t ADD CONSTRAINT rule CHECK ({c} <> {n})",
        "ALTER TABLE t DROP CONSTRAINT rule",
        "ALTER TABLE t RENAME TO u",
        "ALTER TABLE u RENAME TO t",
        "ALTER TABLE other RENAME TO another; ALTER TABLE another RENAME TO other",
        "CREATE TABLE u (id INTEGER PRIMARY KEY, name {T} UNIQUE, qty, a); INSERT OR IGNORE INTO u SELECT id, name, {n}, {v} FROM t;
         DROP TABLE t; ALTER TABLE u RENAME TO t",
        "ALTER TABLE t RENAME TO u; CREATE TABLE t (id {T} PRIMARY KEY, name, qty REFERENCES teams ON DELETE CASCADE);
         INSERT OR IGNORE INTO t SELECT id, {v}, {n} FROM u; DROP TABLE u",
        "DROP TABLE t; CREATE TABLE t (id INT, name TEXT DEFAULT 'a', qty INT UNIQUE ON CONFLICT REPLACE, PRIMARY KEY (name, id)) WITHOUT ROWID, STRICT;
         INSERT INTO t VALUES (1, 'a', 1), (2, 'a', 2)",
        "DROP TABLE t; CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, name, qty, a AS (qty % 3) STORED UNIQUE); INSERT INTO t VALUES (1, 'a', 1)",
        "DROP TABLE t",
        "CREATE UNIQUE INDEX ix ON t ({c})",
        "CREATE UNIQUE INDEX ix ON t ({c} COLLATE NOCASE, {d})",
        "CREATE UNIQUE INDEX ix ON t ({c}) WHERE {d} > {n}",
        "CREATE UNIQUE INDEX ix ON t (lower({c}))",
        "CREATE INDEX ix ON t ({c})",
        "DROP INDEX ix",
        "DROP INDEX ix; ALTER TABLE t DROP {c}",
        "CREATE TRIGGER own AFTER UPDATE ON t BEGIN SELECT RAISE(IGNORE); END",
        "CREATE TRIGGER own AFTER INSERT ON t BEGIN SELECT RAISE(FAIL, 'no'); END",
        "CREATE TRIGGER own BEFORE DELETE ON t BEGIN SELECT RAISE(IGNORE); END",
        "CREATE TRIGGER own AFTER INSERT ON t BEGIN UPDATE t SET qty = {n} WHERE id = NEW.id; END",
        "DROP TRIGGER own",
        "CREATE VIEW v AS SELECT * FROM t",
        "DROP VIEW v",
        "VACUUM",
        "REINDEX; ANALYZE t",
    ];

    const SETTINGS: &[&str] = &[
        "PRAGMA trusted_schema = OFF",
        "PRAGMA recursive_triggers = ON",
        "PRAGMA recursive_triggers = OFF",
        "PRAGMA foreign_keys = OFF",
        "PRAGMA foreign_keys = ON",
        "PRAGMA legacy_alter_table = ON",
        "PRAGMA case_sensitive_like = ON; PRAGMA automatic_index = OFF",
        "PRAGMA ignore_check_constraints = ON",
    ];

    const WRITES: &[&str] = &[
        "INSERT INTO other VALUES (0); INSERT INTO t (id, {c}) VALUES ({k}, {n}); SELECT last_insert_rowid()",
        "INSERT INTO t DEFAULT VALUES RETURNING id",
        "INSERT OR IGNORE INTO t (id, qty) VALUES ({k}, {n}), ({n}, {k}); SELECT changes()",
        "INSERT OR FAIL INTO t (id, qty) VALUES ({k}, {n}), ({n}, {k})",
        "REPLACE INTO t (id, {c}) VALUES ({k}, {n}); SELECT changes()",
        "REPLACE INTO t (rowid, id, qty) VALUES ({n}, {k}, {n})",
        "INSERT INTO t (id) VALUES ({k}) ON CONFLICT DO UPDATE SET {c} = {n}",
        "UPDATE t SET {c} = {n} WHERE id = {k}; SELECT changes()",
        "UPDATE OR REPLACE t SET {c} = {n} WHERE id >= {k}",
        "UPDATE OR IGNORE t SET qty = {v}",
        "UPDATE OR FAIL t SET id = id + 1",
        "DELETE FROM t WHERE id = {k}; SELECT changes()",
        "SAVEPOINT s; DELETE FROM teams; ROLLBACK TO s; RELEASE s",
        "DELETE FROM teams WHERE id = {k}",
        "UPDATE u SET qty = {n}",
    ];

    async fn outcome(connection: &mut SqliteConnection, sql: &str) -> Outcome {
        let rows = connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await.map_err(|error| error.to_string())?;
        Ok((rows.iter().map(|row| (0..row.len()).map(|column| row.get_unchecked(column)).collect()).collect(), 0))
    }

    async fn read(connection: &mut SqliteConnection, condition: &str) -> (Vec<String>, Vec<Value>) {
        let mut texts =
            async |sql: &str| Self::outcome(connection, sql).await.unwrap().0.into_iter().flatten().flatten();
        let key = texts("SELECT name FROM pragma_table_xinfo('t') WHERE pk ORDER BY pk").await.collect();
        let field =
            |name: String| format!(r"'{name}', iif(typeof({name}) = 'blob', '\x' || lower(hex({name})), {name})");
        let fields: Vec<String> = texts("SELECT name FROM pragma_table_xinfo('t')").await.map(field).collect();
        let rows = texts(&format!("SELECT json_object({}) FROM t WHERE {condition}", fields.join(", "))).await;
        (key, rows.map(|row| row.parse().unwrap()).collect())
    }

    fn is_unavoidable(history: &[String], error: &str) -> bool {
        let since_start = || history.iter().rev().take_while(|sql| *sql != Self::START_OVER);
        let has = |words: &str| since_start().any(|sql| sql.contains(words));
        let old_name = has("legacy_alter_table = ON") && has("RENAME TO") && error.contains("no such table: main.");
        old_name
            || has("RENAME") && error.contains("error in trigger flowstore_") && error.contains("after drop column")
    }
}
