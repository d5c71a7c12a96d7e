//! SQLite's statements for adopted tables.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use serde_json::Value;
use serde_json::value::RawValue;
use sqlx::{Sqlite, SqliteConnection};

use super::catalog::{Layout, SqliteTable};
use super::json::{Runs, key_json, literal, row_json, value_json};
use super::numbers::Affinity;
use super::versions::IS_INDEXED;
use super::{catalog, numbers, setup, tags, triggers, versions};
use crate::engine::dialect::Sql;
use crate::engine::marker::MAYBE;
use crate::engine::query::quote_name;
use crate::engine::{
    Capture, Column, Fields, Generation, Home, Logging, PAGE, Param, Put, Query, Repair, Triggers, WriteBack, join,
};
use crate::model::{Footprint, Tag};
use crate::{Result, Version};

/// Keys looked up by one statement.
const KEYS_AT_ONCE: usize = 64;

fn param(column: &Column, json: &RawValue) -> Param {
    let as_json = || Param::Text(json.get().to_owned());
    match serde_json::from_str(json.get()) {
        Ok(Value::Null) => Param::Bytes(None),
        Ok(Value::Bool(flag)) => Param::Int(flag.into()),
        // As text wherever a float could lose digits.
        Ok(Value::Number(number)) if json.get().contains(['.', 'e', 'E']) && Affinity::of(column) != Affinity::Text => {
            number.as_f64().map_or_else(as_json, Param::Float)
        }
        Ok(Value::Number(number)) => number.as_i64().map_or_else(as_json, Param::Int),
        Ok(Value::String(text)) => column.binary.then(|| blob(&text)).flatten().unwrap_or(Param::Text(text)),
        _ => as_json(),
    }
}

/// The blob that prints as this text.
fn blob(text: &str) -> Option<Param> {
    Some(Param::Bytes(Some(hex::decode(text.strip_prefix("\\x")?).ok()?)))
}

/// What a column may hold for any of these spellings. Whatever its type, that may be a blob.
fn choices(column: &Column, spellings: &[Fields]) -> Vec<Param> {
    let distinct =
        BTreeMap::from_iter(spellings.iter().map(|fields| &fields[&column.name]).map(|json| (json.get(), json)));
    let with_blob = |param: Param| [if let Param::Text(text) = &param { blob(text) } else { None }, Some(param)];
    distinct.values().flat_map(|json| with_blob(param(column, json))).flatten().collect()
}

/// Binds these columns of each row in turn.
fn bind<'a>(sql: String, columns: impl IntoIterator<Item = &'a Column> + Clone, rows: &[Fields]) -> Query {
    let values = |row| {
        columns.clone().into_iter().filter_map(move |column| Some(param(column, Fields::get(row, &column.name)?)))
    };
    Query { params: rows.iter().flat_map(values).collect(), ..Query::new(sql) }
}

fn key_and_row(table: &SqliteTable, columns: &[&Column], row: &str) -> String {
    format!("{}, {}", key_json(table, row, Runs::Here), row_json(columns, row, Runs::Here))
}

fn key_of(table: &SqliteTable, row: &str) -> String {
    join(&table.key, ", ", |column| format!("{row}.{}", column.quoted()))
}

/// SQLite allows null in a primary key. No key can name such a row.
fn has_key(table: &SqliteTable) -> String {
    join(&table.key, " AND ", |column| format!("t.{} IS NOT NULL", column.quoted()))
}

fn select_where(table: &SqliteTable, columns: &[&Column], condition: &str) -> String {
    let (row, version) = (key_and_row(table, columns, "t."), versions::of_row(table));
    format!("SELECT {row}, {version} FROM {} AS t WHERE {condition}", table.quoted)
}

/// `column = value`, unless the column reads as that value already. Some things read alike that are stored
/// differently, such as NULL and a JSON `null`, or a blob and its hex.
fn assign(column: &Column, value: &str) -> String {
    let (name, reads_as) = (column.quoted(), |value: &str| value_json(value, column.is_json(), Runs::Here));
    let stays_binary = match column.is_json() {
        true => format!("WHEN typeof({name}) = 'blob' AND json_valid({name}, 8) THEN jsonb({value})"),
        false => String::new(),
    };
    format!("{name} = CASE WHEN {} = {} THEN {name} {stays_binary} ELSE {value} END", reads_as(&name), reads_as(value))
}

fn placeholders(count: usize) -> String {
    join(0..count, ", ", |_| "?".to_owned())
}

/// A statement for each batch of keys, given a condition that `columns` is one of them.
fn for_keys(table: &SqliteTable, keys: &[Fields], columns: &str, sql: impl Fn(&str) -> String) -> Vec<Query> {
    let one = format!("({columns}) = ({})", placeholders(table.key.len()));
    keys.chunks(KEYS_AT_ONCE).map(|keys| bind(sql(&join(keys, " OR ", |_| one.clone())), &table.key, keys)).collect()
}

impl Capture for Sqlite {
    type Extra = Layout;

    const IS_LISTED: &str = "IN (SELECT value FROM json_each($1))";
    const TABLES: &str = "SELECT name FROM pragma_table_list WHERE schema = 'main' AND type IN ('table', 'virtual') \
                          AND name NOT GLOB 'sqlite_*' AND name NOT GLOB 'flowstore_*' ORDER BY name";

    const WRITE_BACK: Option<WriteBack> = Some(WriteBack {
        // A cast gives the file's encoding, and readers expect UTF-8. So a file in UTF-16 keeps the text.
        fill: "
            UPDATE flowstore_log SET codec = filled.value ->> 1,
                value = iif(octet_length('a') = 1, CAST(filled.value ->> 2 AS BLOB), filled.value ->> 2),
                old_value = iif(octet_length('a') = 1, CAST(filled.value ->> 3 AS BLOB), filled.value ->> 3)
            FROM json_each($1) AS filled WHERE version = filled.value ->> 0 AND (filled.value ->> 2 IS NULL OR NOT EXISTS (
                SELECT 1 FROM flowstore_stores AS st
                WHERE st.name = flowstore_log.store AND NOT st.old_values AND st.settings ->> 'cap' < octet_length(filled.value ->> 2)))",
        delete: "DELETE FROM flowstore_log WHERE version IN (SELECT value FROM json_each($1))",
    });
    const LOGS_IN_ORDER: bool = true;
    const READ_BINARY_JSON: Option<&str> =
        Some("SELECT json(bytes) FROM (SELECT unhex($1) AS bytes) WHERE json_valid(bytes, 9)");
    const PREFERS_PLAIN_PUTS: bool = false;
    const BEFORE_READ_TO_WRITE: Option<&str> = Some(super::TAKE_LOCK);

    fn keeps_writers_out(_: Option<Repair>) -> bool {
        true
    }

    fn script_head() -> String {
        "/* Run this in one transaction. */\n".into()
    }

    fn table_of(_: &Home, store: &str) -> String {
        quote_name(store)
    }

    fn describe<'a>(
        connection: &'a mut SqliteConnection,
        _: &'a Home,
        table: &'a str,
    ) -> BoxFuture<'a, Result<Option<SqliteTable>>> {
        Box::pin(catalog::describe(connection, table))
    }

    fn examine<'a>(
        connection: &'a mut SqliteConnection,
        table: &'a SqliteTable,
        logging: &'a Logging,
    ) -> BoxFuture<'a, Result<Triggers>> {
        Box::pin(triggers::examine(connection, table, logging))
    }

    fn set_up_sql(_: &Home, is_upgrade: bool) -> String {
        if is_upgrade { Self::setup_sql() } else { setup::CURRENT }.into()
    }

    fn hold_sql(_: &SqliteTable, _: Option<Repair>) -> String {
        String::new()
    }

    fn capture_sql(table: &SqliteTable, logging: &Logging, _: Repair) -> String {
        triggers::capture_sql(table, logging)
    }

    fn undo_sql(_: &Home, store: &str, forget: &str) -> String {
        // SQLite has no way to skip a statement whose table is missing.
        format!("{}\n{}{}{forget}", setup::CURRENT, triggers::drop_all(store), triggers::erase_sql(store, "true"))
    }

    fn erase_sql(_: &Home, store: &str, condition: &str, locking: &str) -> String {
        triggers::erase_sql(store, condition) + locking
    }

    fn logs_others_sql(columns: &str) -> String {
        format!(
            "EXISTS (SELECT value FROM json_each(settings, '$.logged') UNION SELECT value FROM json_each(settings, '$.former')
        EXCEPT SELECT value FROM json_each({columns}))"
        )
    }

    fn refuse_sql(condition: &str, message: &str) -> String {
        // Only a trigger can raise an error, but a constraint that fails gives its name.
        format!(
            "CREATE TEMP TABLE flowstore_refusal (never CONSTRAINT {} CHECK (0));\n\
             INSERT INTO flowstore_refusal SELECT 1 WHERE {condition};\nDROP TABLE flowstore_refusal;\n",
            quote_name(message)
        )
    }

    fn reset_sql(_: &Home, store: &str, codec: &str) -> String {
        format!(
            "UPDATE flowstore_meta SET version = version + 1;\n\
             INSERT INTO flowstore_log (version, store, codec) SELECT version, {}, '{codec}' FROM flowstore_meta;\n",
            literal(store),
        )
    }

    fn access_sql(_: &Home, _: &str) -> String {
        "0".into()
    }

    fn indexes_sql(_: &Home, name: &str) -> String {
        format!(
            "(SELECT coalesce(group_concat(sql), '') FROM sqlite_schema WHERE type = 'index' AND tbl_name = {name} COLLATE NOCASE)"
        )
    }

    fn tag_sql(_: &Generation, _: &Column, value: &str) -> String {
        format!("quote({value})")
    }

    fn read_tag(text: &str) -> Option<Tag> {
        Some(tags::read_tag(text))
    }

    fn read_footprint(text: &str) -> Option<Footprint> {
        tags::read_footprint(text)
    }

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn select(table: &SqliteTable, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        for_keys(table, keys, &key_of(table, "t"), |condition| select_where(table, columns, condition))
    }

    fn select_values(table: &SqliteTable, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        let select = format!("SELECT {}, 0 FROM {} AS t", key_and_row(table, columns, "t."), table.quoted);
        for_keys(table, keys, &key_of(table, "t"), |condition| format!("{select} WHERE {condition}"))
    }

    fn page(table: &SqliteTable, columns: &[&Column], after: Option<&Fields>) -> Query {
        let key = key_of(table, "t");
        let mut condition = has_key(table);
        if after.is_some() {
            condition += &format!(" AND ({key}) > ({})", placeholders(table.key.len()));
        }
        let sql = format!("{} ORDER BY {key} LIMIT {PAGE}", select_where(table, columns, &condition));
        bind(sql, &table.key, after.map(std::slice::from_ref).unwrap_or_default())
    }

    fn scan(table: &SqliteTable, columns: &[&Column]) -> Query {
        Query::new(format!(
            "SELECT {}, 0 FROM {} AS t WHERE {}",
            key_and_row(table, columns, "t."),
            table.quoted,
            has_key(table)
        ))
    }

    fn any_rewritten(_: &Home, _: Vec<String>) -> Option<Query> {
        None
    }

    fn next_changes(_: &SqliteTable, changes: &[(&str, Version)]) -> Query {
        let sql = format!(
            "SELECT this.version, next.old_codec, next.old_value, next.codec = '{MAYBE}' FROM json_each($1) AS wanted
             CROSS JOIN flowstore_log AS this ON this.version = CAST(wanted.value AS INTEGER)
             CROSS JOIN flowstore_log AS next ON next.version = (SELECT version FROM flowstore_log
                 WHERE store = this.store AND key = this.key AND {IS_INDEXED} AND version > this.version ORDER BY version LIMIT 1)"
        );
        Query::new(sql).bind(changes.iter().map(|(_, version)| version.to_string()).collect::<Vec<_>>())
    }

    fn sorts_by_bytes(column: &Column) -> bool {
        column.is_exact && column.hashes_as.as_deref() == Some(catalog::IN_UTF_8)
    }

    fn key_type_admits(_: &Column, _: &str) -> bool {
        true
    }

    fn only_match(column: &Column, json: &str) -> Option<String> {
        let affinity = Affinity::of(column);
        // Outside a STRICT table, `ANY` is numeric.
        let reads_numbers = matches!(affinity, Affinity::Numeric | Affinity::Real) || column.sql_type == "ANY";
        match param(column, serde_json::from_str(json).ok()?) {
            Param::Int(number) => matches!(affinity, Affinity::Numeric | Affinity::Blob).then(|| number.to_string()),
            Param::Bytes(Some(bytes)) => Some(format!(r#""\\x{}""#, hex::encode(bytes))),
            Param::Text(text) if reads_numbers && text.trim().parse::<f64>().is_ok() => {
                Some(text.parse::<i64>().ok().filter(|_| affinity == Affinity::Numeric)?.to_string())
            }
            Param::Text(text) => column.is_exact.then(|| Value::from(text).to_string()),
            _ => None,
        }
    }

    fn changed_number(column: &Column, json: &str) -> Option<String> {
        numbers::changed(column, json)
    }

    fn convert(_: &[&Column], _: &Fields) -> Option<Query> {
        None
    }

    fn select_group(table: &SqliteTable, columns: &[&Column], by: &[&Column], spellings: &[Fields]) -> Query {
        let choices = Vec::from_iter(by.iter().map(|column| choices(column, spellings)));
        let is_among = |(column, choices): (&&Column, &Vec<Param>)| {
            format!("t.{} IN ({})", column.quoted(), placeholders(choices.len()))
        };
        let sql = format!(
            "SELECT {}, 0 FROM {} AS t WHERE {} AND {} ORDER BY {}",
            key_and_row(table, columns, "t."),
            table.quoted,
            join(by.iter().zip(&choices), " AND ", is_among),
            has_key(table),
            key_of(table, "t"),
        );
        Query { params: choices.concat(), ..Query::new(sql) }
    }

    fn lock_rows(_: &SqliteTable, _: &[Fields]) -> Vec<Query> {
        vec![Query::new(super::TAKE_LOCK)]
    }

    fn put(table: &SqliteTable, returned: &[&Column], rows: &[Fields], how: Put) -> Vec<Query> {
        let (target, columns) = (&table.quoted, rows.first().map(|row| table.columns_of(row)).unwrap_or_default());
        let value =
            |column: &Column| format!("?{}", 1 + columns.iter().take_while(|other| other.name != column.name).count());
        let assign = |column: &Column| assign(column, &value(column));
        let (names, values) =
            (join(&columns, ", ", |column| column.quoted()), join(&columns, ", ", |column| value(column)));
        let has_key = join(&table.key, " AND ", |column| format!("{target}.{} = {}", column.quoted(), value(column)));
        let insert_if_absent = format!(
            "INSERT INTO {target} ({names}) SELECT {values} WHERE NOT EXISTS (SELECT 1 FROM {target} WHERE {has_key})"
        );
        let returning = format!("RETURNING {}, 0", key_and_row(table, returned, &format!("{target}.")));
        let sql = match how {
            Put::Insert if columns.is_empty() => format!("INSERT INTO {target} DEFAULT VALUES {returning}"),
            Put::Insert => format!("INSERT INTO {target} ({names}) VALUES ({values}) {returning}"),
            Put::IfAbsent => format!("{insert_if_absent} {returning}"),
            Put::Update | Put::Upsert | Put::UpsertUnlessRaced => {
                let changes = join(columns.iter().copied().filter(|column| !table.is_key(column)), ", ", assign);
                let update = if changes.is_empty() {
                    String::new()
                } else {
                    format!("UPDATE {target} SET {changes} WHERE {has_key};")
                };
                let stored = format!(
                    "SELECT {}, 0 FROM {target} AS t WHERE ({}) = ({})",
                    key_and_row(table, returned, "t."),
                    key_of(table, "t"),
                    join(&table.key, ", ", value)
                );
                format!("{update} {insert_if_absent}; {stored}")
            }
        };
        rows.chunks(1).map(|row| bind(sql.clone(), columns.iter().copied(), row)).collect()
    }

    fn delete(table: &SqliteTable, keys: &[Fields]) -> Vec<Query> {
        for_keys(table, keys, &key_of(table, &table.quoted), |condition| {
            format!("DELETE FROM {} WHERE {condition}", table.quoted)
        })
    }
}
