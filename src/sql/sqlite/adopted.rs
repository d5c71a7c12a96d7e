//! SQLite's statements for adopted tables.

use futures::future::BoxFuture;
use serde_json::Value;
use serde_json::value::RawValue;
use sqlx::{Sqlite, SqliteConnection};

use super::catalog::{self, Conflicts};
use super::triggers::{self, key_aliases, literal};
use crate::Result;
use crate::sql::adopted::{Capture, Column, Fields, Put, TableInfo, join, missing_trigger, object_name};
use crate::sql::managed::PAGE;
use crate::sql::query::{Param, Query};

type Table = TableInfo<Conflicts>;

/// Keys looked up by one statement.
const KEYS_AT_ONCE: usize = 64;

fn param(column: &Column, json: &RawValue) -> Param {
    let as_json = || Param::Text(json.get().to_owned());
    match serde_json::from_str(json.get()) {
        Ok(Value::Null) => Param::Bytes(None),
        _ if column.sql_type.starts_with("JSON") => as_json(),
        Ok(Value::Bool(flag)) => Param::Int(flag.into()),
        Ok(Value::Number(number)) if number.is_f64() => number.as_f64().map_or_else(as_json, Param::Float),
        Ok(Value::Number(number)) => number.as_i64().map_or_else(as_json, Param::Int),
        Ok(Value::String(text)) => {
            let bytes = text.strip_prefix("\\x").filter(|_| column.binary).and_then(|digits| hex::decode(digits).ok());
            bytes.map_or(Param::Text(text), |bytes| Param::Bytes(Some(bytes)))
        }
        _ => as_json(),
    }
}

/// Binds these columns of each row in turn.
fn bind<'a>(sql: String, columns: impl IntoIterator<Item = &'a Column> + Clone, rows: &[Fields]) -> Query {
    let values = |row| {
        columns.clone().into_iter().filter_map(move |column| Some(param(column, Fields::get(row, &column.name)?)))
    };
    Query { sql: sql.into(), params: rows.iter().flat_map(values).collect() }
}

fn select_where(table: &Table, condition: &str) -> String {
    format!(
        "SELECT t.key, t.json, coalesce((SELECT version FROM flowstore_entries AS e WHERE e.store = {} AND e.key = t.key), 0) \
         FROM {} AS t WHERE {condition}",
        literal(&table.store),
        object_name(&table.store, "rows"),
    )
}

fn placeholders(count: usize) -> String {
    join(0..count, ", ", |_| "?".to_owned())
}

/// A statement for each batch of keys, given a condition that `columns` is one of them.
fn for_keys(table: &Table, keys: &[Fields], columns: &str, sql: impl Fn(&str) -> String) -> Vec<Query> {
    let one = format!("({columns}) = ({})", placeholders(table.key.len()));
    keys.chunks(KEYS_AT_ONCE).map(|keys| bind(sql(&join(keys, " OR ", |_| one.clone())), &table.key, keys)).collect()
}

impl Capture for Sqlite {
    type Extra = Conflicts;

    fn describe<'a>(connection: &'a mut SqliteConnection, table: &'a str) -> BoxFuture<'a, Result<Option<Table>>> {
        Box::pin(catalog::describe(connection, table))
    }

    fn is_current<'a>(
        connection: &'a mut SqliteConnection,
        table: &'a Table,
        old_values: bool,
    ) -> BoxFuture<'a, Result<bool>> {
        Box::pin(async move {
            let mut current = true;
            for (name, wanted) in triggers::definitions(table, old_values) {
                let found = Query::new("SELECT sql FROM sqlite_schema WHERE name = $1")
                    .bind(&*name)
                    .optional::<Self>(connection)
                    .await?;
                current &= found.ok_or_else(|| missing_trigger(&name))?.text()? == wanted;
            }
            Ok(current)
        })
    }

    fn capture_sql(table: &Table, old_values: bool) -> String {
        triggers::drop_all(&table.store) + &join(triggers::definitions(table, old_values), "", |(_, sql)| sql + ";\n")
    }

    fn undo_sql(store: &str) -> String {
        triggers::drop_all(store)
    }

    fn reset_sql(store: &str) -> String {
        format!(
            "UPDATE flowstore_meta SET version = version + 1;\n\
             INSERT INTO flowstore_log (version, store, codec) SELECT version, {}, 'row' FROM flowstore_meta;\n",
            literal(store),
        )
    }

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn select(table: &Table, keys: &[Fields]) -> Vec<Query> {
        for_keys(table, keys, &key_aliases(table), |condition| select_where(table, condition))
    }

    fn page(table: &Table, after: Option<&Fields>) -> Query {
        let aliases = key_aliases(table);
        // SQLite allows null in a primary key. No key can name such a row.
        let mut condition = join(0..table.key.len(), " AND ", |place| format!("k{place} IS NOT NULL"));
        if after.is_some() {
            condition += &format!(" AND ({aliases}) > ({})", placeholders(table.key.len()));
        }
        let sql = format!("{} ORDER BY {aliases} LIMIT {PAGE}", select_where(table, &condition));
        bind(sql, &table.key, after.map(std::slice::from_ref).unwrap_or_default())
    }

    fn lock_rows(_: &Table, _: &[Fields]) -> Vec<Query> {
        vec![Query::new(super::TAKE_LOCK)]
    }

    fn put(table: &Table, rows: &[Fields], how: Put) -> Vec<Query> {
        let (target, columns) = (&table.quoted, rows.first().map(|row| table.columns_of(row)).unwrap_or_default());
        let value =
            |column: &Column| format!("?{}", 1 + columns.iter().take_while(|other| other.name != column.name).count());
        let assign = |column: &Column| format!("{} = {}", column.quoted(), value(column));
        let (names, values) =
            (join(&columns, ", ", |column| column.quoted()), join(&columns, ", ", |column| value(column)));
        let has_key = join(&table.key, " AND ", assign);
        let insert_if_absent = format!(
            "INSERT INTO {target} ({names}) SELECT {values} WHERE NOT EXISTS (SELECT 1 FROM {target} WHERE {has_key})"
        );
        let returning =
            format!("RETURNING {}, {}, 0", triggers::key_json(table, target), triggers::row_json(table, target));
        let sql = match how {
            Put::Insert if columns.is_empty() => format!("INSERT INTO {target} DEFAULT VALUES {returning}"),
            Put::Insert => format!("INSERT INTO {target} ({names}) VALUES ({values}) {returning}"),
            Put::IfAbsent => format!("{insert_if_absent} {returning}"),
            Put::Upsert | Put::UpsertUnlessRaced => {
                let changes = join(columns.iter().copied().filter(|column| !table.is_key(column)), ", ", assign);
                let update = if changes.is_empty() {
                    String::new()
                } else {
                    format!("UPDATE {target} SET {changes} WHERE {has_key};")
                };
                let stored =
                    select_where(table, &format!("({}) = ({})", key_aliases(table), join(&table.key, ", ", value)));
                format!("{update} {insert_if_absent}; {stored}")
            }
        };
        rows.chunks(1).map(|row| bind(sql.clone(), columns.iter().copied(), row)).collect()
    }

    fn delete(table: &Table, keys: &[Fields]) -> Vec<Query> {
        let columns = join(&table.key, ", ", Column::quoted);
        for_keys(table, keys, &columns, |condition| format!("DELETE FROM {} WHERE {condition}", table.quoted))
    }
}
