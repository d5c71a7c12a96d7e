//! PostgreSQL's statements for adopted tables. Rows travel as JSON, and the server converts them.

use futures::future::BoxFuture;
use sqlx::{PgConnection, Postgres};

use super::THIS_TRANSACTION;
use super::catalog::{self, FullNames};
use super::triggers::{self, TRIGGERS, literal};
use crate::sql::adopted::{Capture, Column, Fields, Put, TableInfo, join, missing_trigger, object_name};
use crate::sql::managed::PAGE;
use crate::sql::query::Query;
use crate::{Error, Result};

type Table = TableInfo<FullNames>;

/// The rows as the relation `input`, and the parameter `$1` that it reads.
fn input<'a>(columns: impl IntoIterator<Item = &'a Column>, rows: &[Fields]) -> (String, String) {
    let columns = join(columns, ", ", |column| format!("{} {}", column.quoted(), column.sql_type));
    // The planner takes a set for 100 rows, and might scan a small table for one key.
    let (function, json) = match rows {
        [only] => ("json_to_record", serde_json::to_string(only)),
        _ => ("json_to_recordset", serde_json::to_string(rows)),
    };
    (format!("{function}($1::json) AS input ({columns})"), json.unwrap_or_default())
}

fn key_of(table: &Table, row: &str) -> String {
    join(&table.key, ", ", |column| format!("{row}.{}", column.quoted()))
}

fn key_json(table: &Table) -> String {
    let json = object_name(&table.store, "json");
    table.key_json(|column| match column.sql_type.as_str() {
        // No setting changes how these print, and the function's settings cost more than a look-up.
        "smallint" | "integer" | "bigint" | "text" | "character varying" | "uuid" => {
            format!("pg_catalog.to_json(t.{})::text", column.quoted())
        }
        _ => format!("{json}(t.{})", column.quoted()),
    })
}

fn key_and_row(table: &Table) -> String {
    format!("{}, {}(t.*)", key_json(table), object_name(&table.store, "json"))
}

fn select_from(table: &Table, source: &str) -> String {
    let version = format!(
        "SELECT version FROM flowstore_entries e WHERE e.store = {} AND e.key = {} COLLATE \"C\"",
        literal(&table.store),
        key_json(table)
    );
    format!("SELECT {}, coalesce(({version}), 0) FROM {source}", key_and_row(table))
}

/// A statement about the rows `t` that have these keys.
fn for_keys(table: &Table, keys: &[Fields], sql: impl Fn(&str) -> String) -> Query {
    let (input, json) = input(&table.key, keys);
    let rows = format!("{} t WHERE ({}) IN (SELECT * FROM {input})", table.quoted, key_of(table, "t"));
    Query::new(sql(&rows)).bind(json)
}

fn lock_in_order(table: &Table, rows: &str) -> String {
    format!("SELECT {0} FROM {rows} ORDER BY {0} FOR NO KEY UPDATE", key_of(table, "t"))
}

/// A condition on the row `t` that first locks the rows of all these keys, in key order, whatever
/// order the plan takes them in.
fn once_locked(table: &Table, input: &str) -> String {
    let key = key_of(table, "t");
    let rows = format!("{} t WHERE ({key}) IN (SELECT {} FROM {input})", table.quoted, key_of(table, "input"));
    // The count runs the look-up to its end before any row passes.
    format!(
        "({key}) IN (WITH locked AS MATERIALIZED ({}) SELECT * FROM locked WHERE (SELECT count(*) FROM locked) > 0)",
        lock_in_order(table, &rows)
    )
}

impl Capture for Postgres {
    type Extra = FullNames;

    fn describe<'a>(connection: &'a mut PgConnection, table: &'a str) -> BoxFuture<'a, Result<Option<Table>>> {
        Box::pin(catalog::describe(connection, table))
    }

    fn is_current<'a>(connection: &'a mut PgConnection, table: &'a Table, _: bool) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            for name in TRIGGERS {
                let find = Query::new(
                    "SELECT prosrc FROM pg_trigger JOIN pg_proc ON pg_proc.oid = tgfoid \
                     WHERE tgrelid = to_regclass($1) AND tgname = $2 AND tgenabled IN ('A', 'O')",
                );
                let found = find.bind(&*table.quoted).bind(name).optional::<Self>(connection).await?;
                if !found.ok_or_else(|| missing_trigger(name))?.text()?.contains(&triggers::key_stamp(table)) {
                    return Err(Error::invalid("the primary key has changed: undo the adoption and adopt again"));
                }
            }
            Ok(true)
        })
    }

    fn capture_sql(table: &Table, old_values: bool) -> String {
        triggers::capture_sql(table, old_values)
    }

    fn undo_sql(store: &str) -> String {
        triggers::undo_sql(store)
    }

    fn reset_sql(store: &str) -> String {
        format!(
            "INSERT INTO flowstore_log (version, store, codec) VALUES (nextval('flowstore_version'), {}, 'row');\n",
            literal(store)
        )
    }

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn select(table: &Table, keys: &[Fields]) -> Vec<Query> {
        vec![for_keys(table, keys, |rows| select_from(table, rows))]
    }

    fn page(table: &Table, after: Option<&Fields>) -> Query {
        let key = key_of(table, "t");
        let page = |condition: &str| {
            select_from(table, &format!("{} t {condition} ORDER BY {key} LIMIT {PAGE}", table.quoted))
        };
        let Some(after) = after else { return Query::new(page("")) };
        let (input, json) = input(&table.key, std::slice::from_ref(after));
        let bounds = join(&table.key, ", ", |column| format!("(SELECT input.{} FROM {input})", column.quoted()));
        Query::new(page(&format!("WHERE ({key}) > ({bounds})"))).bind(json)
    }

    fn lock_rows(table: &Table, keys: &[Fields]) -> Vec<Query> {
        // A key whose row is absent, or goes while its lock is awaited, gets a placeholder to lock.
        // That is not the triggers' entry: they take it with the row held, and would deadlock.
        let (input, json) = (input(&table.key, keys).0, object_name(&table.store, "json"));
        let absent = for_keys(table, keys, |rows| {
            format!(
                "WITH locked AS ({}) INSERT INTO flowstore_entries AS e (store, key, version, codec, removed_in)
                 SELECT DISTINCT $2, 'lock ' || hashtextextended({json}(absent.*), 0), 0, '', {THIS_TRANSACTION}
                 FROM (SELECT * FROM {input} EXCEPT SELECT * FROM locked) AS absent ORDER BY 2
                 ON CONFLICT (store, key) DO UPDATE SET version = e.version",
                lock_in_order(table, rows),
            )
        });
        // A batch must not wait here for a row that was inserted since, which is out of order.
        let wait = if keys.len() > 1 { "SKIP LOCKED" } else { "" };
        vec![absent.bind(&*table.store), for_keys(table, keys, |rows| format!("{} {wait}", lock_in_order(table, rows)))]
    }

    fn put(table: &Table, rows: &[Fields], how: Put) -> Vec<Query> {
        let (target, columns) = (&table.quoted, rows.first().map(|row| table.columns_of(row)).unwrap_or_default());
        let returning = format!("RETURNING {}, 0", key_and_row(table));
        if columns.is_empty() {
            return vec![Query::new(format!("INSERT INTO {target} AS t DEFAULT VALUES {returning}"))];
        }
        let (input, json) = input(columns.iter().copied(), rows);
        let (names, key) = (join(&columns, ", ", |column| column.quoted()), join(&table.key, ", ", Column::quoted));
        let insert = format!("INSERT INTO {target} AS t ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {input}");
        let changes = |source: &str| {
            let changed = columns.iter().filter(|column| !table.is_key(column));
            join(changed, ", ", |column| format!("{0} = {source}.{0}", column.quoted()))
        };
        let same_key = format!("({}) = ({})", key_of(table, "t"), key_of(table, "input"));
        let if_new = format!("WHERE NOT EXISTS (SELECT FROM {target} t WHERE {same_key}) ON CONFLICT ({key})");
        let queries = match how {
            Put::Insert => vec![format!("{insert} {returning}")],
            Put::IfAbsent => vec![format!("{insert} ON CONFLICT ({key}) DO NOTHING {returning}")],
            Put::Upsert | Put::UpsertUnlessRaced if changes("input").is_empty() => {
                vec![
                    format!("{insert} {if_new} DO NOTHING"),
                    select_from(table, &format!("{target} t, {input} WHERE {same_key}")),
                ]
            }
            Put::Upsert | Put::UpsertUnlessRaced => {
                let locked = if rows.len() > 1 { once_locked(table, &input) } else { "true".into() };
                let if_raced =
                    if how == Put::Upsert { format!("UPDATE SET {}", changes("excluded")) } else { "NOTHING".into() };
                let aliases = join(0..table.key.len(), ", ", |place| format!("k{place}"));
                vec![format!(
                    "WITH updated (key, json, version, {aliases}) AS (
                         UPDATE {target} t SET {} FROM {input} WHERE {same_key} AND {locked} {returning}, {}),
                     inserted AS (
                         {insert} WHERE NOT EXISTS (SELECT FROM updated WHERE ({}) = ({}))
                         ON CONFLICT ({key}) DO {if_raced} {returning})
                     SELECT key, json, version FROM updated UNION ALL SELECT * FROM inserted",
                    changes("input"),
                    key_of(table, "t"),
                    join(0..table.key.len(), ", ", |place| format!("updated.k{place}")),
                    key_of(table, "input"),
                )]
            }
        };
        queries.into_iter().map(|sql| Query::new(sql).bind(&*json)).collect()
    }

    fn delete(table: &Table, keys: &[Fields]) -> Vec<Query> {
        if keys.len() == 1 {
            return vec![for_keys(table, keys, |rows| format!("DELETE FROM {rows}"))];
        }
        let (input, json) = input(&table.key, keys);
        vec![Query::new(format!("DELETE FROM {} t WHERE {}", table.quoted, once_locked(table, &input))).bind(json)]
    }
}
