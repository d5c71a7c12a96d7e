//! SQL that prints a SQLite row as JSON. `json_object` would round floats, write an invalid `Inf`, and refuse blobs.

use super::catalog::SqliteTable;
use crate::engine::{Column, join};

/// Whose SQLite runs the SQL.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Runs {
    Here,
    /// In a trigger, where JSON functions may be missing or distrusted. Control characters then stay
    /// as they are, and a JSON column's text stays text. Readers of the log make up for both.
    Anywhere,
}

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn value_json(value: &str, holds_json: bool, runs: Runs) -> String {
    let text = match runs {
        Runs::Anywhere => format!(r#"'"' || replace(replace({value}, '\', '\\'), '"', '\"') || '"'"#),
        Runs::Here if holds_json => format!("iif(json_valid({value}), json({value}), json_quote({value} || ''))"),
        Runs::Here => format!("json_quote({value} || '')"),
    };
    let mut blob = format!(r#"'"\\x' || lower(hex({value})) || '"'"#);
    if holds_json && runs == Runs::Here {
        // 9 takes both SQLite's binary JSON, and JSON text that was bound as bytes.
        blob = format!("iif(json_valid({value}, 9), json({value}), {blob})");
    }
    format!(
        "CASE typeof({value}) WHEN 'integer' THEN {value} || '' WHEN 'text' THEN {text} WHEN 'null' THEN 'null' \
         WHEN 'blob' THEN {blob} \
         ELSE CASE {value} WHEN 9e999 THEN '\"Infinity\"' WHEN -9e999 THEN '\"-Infinity\"' ELSE printf('%!.20e', {value}) END END"
    )
}

/// `row` qualifies the columns, as `NEW.` does, or is empty.
pub(super) fn key_json(table: &SqliteTable, row: &str, runs: Runs) -> String {
    table.key_json(|column| value_json(&format!("{row}{}", column.quoted()), false, runs))
}

pub(super) fn row_json(columns: &[&Column], row: &str, runs: Runs) -> String {
    let fields = columns.iter().enumerate().map(|(place, column)| {
        let label = format!("{}{}:", if place == 0 { '{' } else { ',' }, serde_json::Value::from(column.name.as_str()));
        format!("{} || {}", literal(&label), value_json(&format!("{row}{}", column.quoted()), column.is_json(), runs))
    });
    // In groups, to keep a wide table within SQLite's limit on the depth of an expression.
    let fields: Vec<String> = fields.collect();
    format!("{} || '}}'", join(fields.chunks(32), " || ", |group| format!("({})", group.join("\n        || "))))
}
