//! The triggers that capture a SQLite table. They run in other programs' SQLite too, so they use
//! nothing newer than 3.38.
//!
//! A view gives each row as JSON, to loads and triggers alike. Inserting a key into that view logs
//! the row as it is by then, so the order of the user's own triggers does not matter.
//! `OR REPLACE` fires no delete trigger, so BEFORE triggers note the rows in its way.

use super::catalog::Conflicts;
use crate::sql::adopted::{Column, TableInfo, join, object_name};

type Table = TableInfo<Conflicts>;

/// Kind and role of everything that adoption creates, in an order fit for dropping.
pub(super) const OBJECTS: [(&str, &str); 8] = [
    ("TRIGGER", "before_insert"),
    ("TRIGGER", "before_update"),
    ("TRIGGER", "insert"),
    ("TRIGGER", "update"),
    ("TRIGGER", "delete"),
    ("TRIGGER", "record"),
    ("VIEW", "rows"),
    ("TABLE", "noted"),
];

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

/// `json_object` would round floats, write an invalid `Inf`, and refuse blobs.
fn column_json(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", column.quoted());
    let mut text = format!("json_quote({value} || '')");
    if column.sql_type.starts_with("JSON") {
        text = format!("iif(json_valid({value}), json({value}), {text})");
    }
    format!(
        "CASE typeof({value}) WHEN 'text' THEN {text} WHEN 'integer' THEN {value} || '' WHEN 'null' THEN 'null' \
         WHEN 'blob' THEN '\"\\\\x' || lower(hex({value})) || '\"' \
         ELSE CASE {value} WHEN 9e999 THEN '\"Infinity\"' WHEN -9e999 THEN '\"-Infinity\"' ELSE printf('%!.20e', {value}) END END"
    )
}

pub(super) fn key_json(table: &Table, row: &str) -> String {
    table.key_json(|column| column_json(row, column))
}

pub(super) fn row_json(table: &Table, row: &str) -> String {
    let fields = table.columns.iter().enumerate().map(|(place, column)| {
        let label = format!("{}{}:", if place == 0 { '{' } else { ',' }, serde_json::Value::from(column.name.as_str()));
        format!("{} || {}", literal(&label), column_json(row, column))
    });
    // In groups, to keep a wide table within SQLite's limit on the depth of an expression.
    let fields: Vec<String> = fields.collect();
    format!("{} || '}}'", join(fields.chunks(32), " || ", |group| format!("({})", group.join("\n        || "))))
}

/// The view's names for the key columns.
pub(super) fn key_aliases(table: &Table) -> String {
    join(0..table.key.len(), ", ", |place| format!("k{place}"))
}

/// The statement that creates each of `OBJECTS`, by its name.
pub(super) fn definitions(table: &Table, old_values: bool) -> Vec<(String, String)> {
    let name = |role: &str| object_name(&table.store, role);
    let (rows, noted, store, target) = (name("rows"), name("noted"), literal(&table.store), &table.quoted);
    let aliases = key_aliases(table);
    let key_of = |row: &str| join(&table.key, ", ", |column| format!("{row}.{}", column.quoted()));
    let same_key = |other: &str| {
        let parts = join(0..table.key.len(), " AND ", |place| format!("now.k{place} = {other}.k{place}"));
        format!("FROM {rows} AS now WHERE {parts} AND now.key = {other}.key")
    };
    let if_recorded = |old: String| if old_values { old } else { "NULL".to_owned() };
    let (old_key, new_key, old_row) =
        (key_json(table, "OLD"), key_json(table, "NEW"), if_recorded(row_json(table, "OLD")));

    let note_conflicts = join(&table.extra.0, "\n    ", |conflict| {
        format!(
            "INSERT INTO {noted} SELECT key, {}, {aliases} FROM {rows} WHERE ({aliases}) IN (SELECT {} FROM {target} WHERE {conflict})\n        \
             ON CONFLICT (key) DO UPDATE SET json = excluded.json;",
            if_recorded("json".into()),
            key_of(target),
        )
    });
    let record_displaced =
        format!("INSERT INTO {rows} SELECT * FROM {noted} WHERE NOT EXISTS (SELECT 1 {});", same_key(&noted));
    let record_old = format!("INSERT INTO {rows} SELECT {old_key}, {old_row}, {}", key_of("OLD"));
    let forget_old = format!("DELETE FROM {noted} WHERE key = {old_key};");
    let record_new = format!(
        "INSERT INTO {rows} SELECT {new_key}, (SELECT json FROM {noted} WHERE key = {new_key}), {}",
        key_of("NEW")
    );
    let trigger = |role: &str, when: &str, body: String| {
        (name(role), format!("CREATE TRIGGER {} {when} BEGIN\n    {body}\nEND", name(role)))
    };

    let record = format!(
        "UPDATE flowstore_meta SET version = version + 1;
    INSERT INTO flowstore_log (version, store, key, codec, value, old_codec, old_value)
        SELECT version, {store}, NEW.key, 'row', (SELECT now.json {current}), {}, NEW.json FROM flowstore_meta;
    DELETE FROM flowstore_entries WHERE store = {store} AND key = NEW.key;
    INSERT INTO flowstore_entries (store, key, version, codec)
        SELECT {store}, NEW.key, version, 'row' FROM flowstore_meta WHERE EXISTS (SELECT 1 {current});",
        if_recorded("'row'".into()),
        current = same_key("NEW"),
    );
    let has_key = join(0..table.key.len(), " AND ", |place| format!("NEW.k{place} IS NOT NULL"));
    let view = format!(
        "CREATE VIEW {rows} (key, json, {aliases}) AS SELECT\n    {},\n    {},\n    {} FROM {target} AS t",
        key_json(table, "t"),
        row_json(table, "t"),
        key_of("t"),
    );
    vec![
        (noted.clone(), format!("CREATE TABLE {noted} (key TEXT PRIMARY KEY, json TEXT, {aliases})")),
        (rows.clone(), view),
        trigger("record", &format!("INSTEAD OF INSERT ON {rows} WHEN {has_key}"), record),
        trigger("before_insert", &format!("BEFORE INSERT ON {target}"), note_conflicts.clone()),
        trigger("before_update", &format!("BEFORE UPDATE ON {target}"), note_conflicts),
        trigger(
            "insert",
            &format!("AFTER INSERT ON {target}"),
            format!("{record_displaced}\n    {record_new};\n    DELETE FROM {noted};"),
        ),
        trigger(
            "update",
            &format!("AFTER UPDATE ON {target}"),
            format!(
                "{forget_old}\n    {record_displaced}\n    {record_old};\n    {record_new} WHERE {new_key} <> {old_key};\n    DELETE FROM {noted};"
            ),
        ),
        trigger("delete", &format!("AFTER DELETE ON {target}"), format!("{forget_old}\n    {record_old};")),
    ]
}

pub(super) fn drop_all(store: &str) -> String {
    join(OBJECTS, "", |(kind, role)| format!("DROP {kind} IF EXISTS {};\n", object_name(store, role)))
}
