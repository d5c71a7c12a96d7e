//! Finds the rows that `OR REPLACE` removes, which fire no delete trigger.
//!
//! A BEFORE trigger logs each row that is in the way of a unique index. Whether it was removed shows only in the table.
//!
//! That trigger may not see the row as it will be stored: a rowid, a default in place of NULL, and the work of the user's
//! own triggers come later. So it notes the unique values that it expects, and an AFTER trigger logs a reset if the row has others.

use super::catalog::{IndexPart, ROWID_NAMES, SqliteTable, UniqueIndex};
use super::json::{Runs, key_json, literal, row_json};
use super::tags::tags_sql;
use super::triggers::{NEXT_VERSION, has_key, old_codec};
use crate::engine::query::quote_name;
use crate::engine::{Column, Generation, Logging, join, marker};

fn may_name(sql: &str, column: &str) -> bool {
    sql.to_lowercase().contains(&column.to_lowercase().replace('"', "\"\""))
}

fn named_in<'t>(table: &'t SqliteTable, sql: &'t str) -> impl Iterator<Item = &'t Column> {
    table.columns.iter().filter(|column| may_name(sql, &column.name))
}

/// A subquery of one row, whose columns have these names. It has no more, since a table may have as many as SQLite allows.
pub(super) fn one_row<'a>(names: impl Iterator<Item = &'a str>, value: impl Fn(&str) -> String) -> String {
    let columns = join(names.map(quote_name), ", ", |name| format!("{} AS {name}", value(&name)));
    format!("(SELECT {})", if columns.is_empty() { "NULL" } else { &columns })
}

/// In groups, to stay within SQLite's limit on the depth of an expression.
fn concatenated(texts: impl Iterator<Item = String>) -> String {
    join(Vec::from_iter(texts).chunks(32), " || ", |group| format!("({})", group.join(" || ")))
}

/// An expression: the subquery's value. A column that it names reads as NULL once it is dropped, so `DROP COLUMN` still works.
fn with_stand_ins(table: &SqliteTable, generation: &Generation, subquery: &str) -> String {
    // By the generation, so that DDL on other columns leaves the trigger's text as it should be.
    let computed = table.columns.iter().filter(|column| column.is_virtual).map(|column| &column.name);
    let names = generation.columns.iter().map(|column| &column.name).chain(computed);
    let stand_ins = one_row(names.map(String::as_str).filter(|name| may_name(subquery, name)), |_| "NULL".into());
    format!("(SELECT ({subquery}) FROM {stand_ins} AS NEW)")
}

/// For a FROM. A table of either name would hide the trigger's row.
fn source(table: &SqliteTable) -> String {
    let hides_row = ["new", "old"].iter().any(|row| table.store.eq_ignore_ascii_case(row));
    format!("{}{}", table.quoted, if hides_row { " AS stored" } else { "" })
}

/// The part's value for `NEW`. An expression may fail for a row that is outside the index, so it is NULL there.
fn of_new(table: &SqliteTable, index: &UniqueIndex, part: &IndexPart) -> String {
    if part.column.is_some() {
        return format!("NEW.{}", part.sql);
    }
    let condition = index.condition.as_ref().map(|partial| format!(" WHERE {partial}")).unwrap_or_default();
    let both = format!("{}{condition}", part.sql);
    let has_rowid = table.extra.unique.iter().any(|index| index.is_rowid);
    let rowids = ROWID_NAMES.into_iter().filter(|name| has_rowid && may_name(&condition, name));
    let names = named_in(table, &both).map(|column| &*column.name).chain(rowids);
    format!("(SELECT {} FROM {}{condition})", part.sql, one_row(names, |name| format!("NEW.{name}")))
}

/// The same for a row of the table.
fn of_stored(index: &UniqueIndex, part: &IndexPart) -> String {
    match &index.condition {
        Some(partial) if part.column.is_none() => format!("CASE WHEN {partial} THEN {} END", part.sql),
        _ => part.sql.clone(),
    }
}

/// A condition: the row is the trigger's `NEW` or `OLD`.
pub(super) fn is_row(table: &SqliteTable, row: &str) -> String {
    let same = join(&table.extra.identity, " AND ", |name| format!("{0} IS {row}.{0}", quote_name(name)));
    if same.is_empty() { "0".into() } else { same }
}

/// What is logged of a row that may be about to change.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Log {
    Tags,
    KeyAndTags,
    /// Its own AFTER trigger logs the tags.
    OldValue,
}

/// Logs the row that meets the condition, if there is one.
pub(super) fn log_row(
    table: &SqliteTable,
    logging: &Logging,
    generation: &Generation,
    condition: &str,
    what: Log,
) -> String {
    // Through `*`, the names stay as they are when a column is renamed.
    let of_row = |value: String| {
        with_stand_ins(
            table,
            generation,
            &format!("SELECT {value} FROM (SELECT * FROM {} WHERE {condition})", source(table)),
        )
    };
    let key = match what {
        Log::Tags => "NULL".into(),
        _ => with_stand_ins(
            table,
            generation,
            &format!(
                "SELECT {} FROM {} WHERE {condition} AND {}",
                key_json(table, "", Runs::Anywhere),
                source(table),
                has_key(table, "")
            ),
        ),
    };
    let old = logging.old_values.then(|| of_row(row_json(&table.logged_columns(logging), "", Runs::Anywhere)));
    let tags = of_row(tags_sql(generation, if what == Log::OldValue { &[] } else { &[""] }));
    format!(
        "    INSERT INTO flowstore_log (version, store, codec, old_codec, key, old_value, tags)
    SELECT version + 1, {store}, iif(k IS NULL, '{}', '{}'), {}, k, iif(k IS NULL, NULL, was), found FROM flowstore_meta, (
        SELECT {key} AS k, {} AS was,\n            {tags} AS found
    ) WHERE found IS NOT NULL;
    {NEXT_VERSION} AND changes();\n",
        marker::TAGS,
        marker::MAYBE,
        old_codec(table, logging),
        old.as_deref().unwrap_or("NULL"),
        store = literal(&table.store),
    )
}

/// The BEFORE trigger's statements. `but` is a further condition on the rows.
pub(super) fn look_ups(table: &SqliteTable, logging: &Logging, generation: &Generation, but: &str) -> String {
    let look_up = |index: &UniqueIndex| {
        let same = join(&index.parts, " AND ", |part| {
            format!("{} = {} COLLATE {}", part.sql, of_new(table, index, part), quote_name(&part.collation))
        });
        let condition = join(&index.condition, "", |partial| format!("({partial}) AND ")) + &same;
        // A row with the very same key is logged by the write itself, but for its old value.
        let needs_key = logging.is_adopted && (logging.old_values || !index.is_exact_key);
        log_row(table, logging, generation, &(condition + but), if needs_key { Log::KeyAndTags } else { Log::Tags })
    };
    let mut statements = join(&table.extra.unique, "", look_up);
    if let Some(mut values) = unique_values(table, |index, part| of_new(table, index, part)) {
        if indexed_columns(table).any(|column| column.generated) {
            // A BEFORE trigger gets only the columns that it names, and a generated one is computed from those.
            let named = generation.columns.iter().map(|column| format!("iif(0, NEW.{}, '')", quote_name(&column.name)));
            values = concatenated([values].into_iter().chain(named));
        }
        statements += &format!(
            "    INSERT INTO flowstore_expected VALUES ({}, {})\n    ON CONFLICT (name) DO UPDATE SET expected = excluded.expected;\n",
            literal(&table.store),
            with_stand_ins(table, generation, &format!("SELECT {values}")),
        );
    }
    statements
}

/// The AFTER trigger's condition and body, if the row can differ from what was expected.
pub(super) fn verification(table: &SqliteTable, logging: &Logging, generation: &Generation) -> Option<String> {
    let (values, store) = (unique_values(table, of_stored)?, literal(&table.store));
    let stored = with_stand_ins(
        table,
        generation,
        &format!("SELECT {values} FROM {} WHERE {}", source(table), is_row(table, "NEW")),
    );
    Some(format!(
        "WHEN (SELECT expected FROM flowstore_expected WHERE name = {store}) IS NOT {stored} BEGIN
    {NEXT_VERSION};
    INSERT INTO flowstore_log (version, store, codec) SELECT version, {store}, '{}' FROM flowstore_meta;\nEND",
        logging.lost_codec(),
    ))
}

/// An expression that prints them all. A new rowid displaces nothing, so it is left out.
fn unique_values(table: &SqliteTable, value: impl Fn(&UniqueIndex, &IndexPart) -> String) -> Option<String> {
    let parts = table.extra.unique.iter().filter(|index| !index.is_rowid);
    let parts = parts.flat_map(|index| index.parts.iter().map(move |part| (index, part)));
    // The key may be the rowid under another name. Then no two rows have the same values in that index anyway.
    let is_rowid = |part: &IndexPart| {
        table.extra.unique.iter().any(|index| index.is_rowid && index.parts[0].column == part.column)
    };
    let values =
        parts.filter(|(_, part)| !is_rowid(part)).map(|(index, part)| format!("quote({})", value(index, part)));
    Some(concatenated(values)).filter(|sql| !sql.is_empty())
}

fn indexed_columns(table: &SqliteTable) -> impl Iterator<Item = &Column> {
    let is_in = |column: &Column, index: &UniqueIndex| {
        let expressions = index.parts.iter().filter(|part| part.column.is_none()).map(|part| &part.sql);
        index.parts.iter().any(|part| part.column.as_ref() == Some(&column.name))
            || expressions.chain(&index.condition).any(|sql| named_in(table, sql).any(|named| named == column))
    };
    table.columns.iter().filter(move |column| table.extra.unique.iter().any(|index| is_in(column, index)))
}

/// Spares most updates the look-ups. A generated column changes with columns that are not known here.
pub(super) fn of_columns(table: &SqliteTable) -> String {
    if indexed_columns(table).any(|column| column.generated) {
        return String::new();
    }
    format!(" OF {}", join(indexed_columns(table).map(|column| &*column.name).chain(ROWID_NAMES), ", ", quote_name))
}
