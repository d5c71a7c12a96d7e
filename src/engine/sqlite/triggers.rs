//! The triggers that capture a SQLite table. They run in other programs' SQLite too.
//!
//! SQLite refuses DDL that would break a trigger or a view, so these name as little as they can. They
//! log keys and tags, and whoever reads the log fetches the rows.
//!
//! | Trigger | Logs |
//! |---|---|
//! | AFTER insert, update, delete | the row's key and tags; for a tracked table, or a key that is NULL, its tags alone |
//! | AFTER an update that moves a key | the old key |
//! | BEFORE insert, update | each row that may be displaced: see `displaced.rs` |
//!
//! With old values, BEFORE triggers log every row that may change as `row:maybe`, with its value.
//!
//! The invariant: a statement that changes, moves or displaces a row logs that row, in its own transaction.
//! Each log row takes the next version. SQLite has one writer at a time, so versions are in commit order.

use sqlx::{Sqlite, SqliteConnection};

use super::catalog::{ROWID_NAMES, SqliteTable};
use super::displaced::{self, Log};
use super::json::{Runs, key_json, literal};
use super::tags::tags_sql;
use crate::Result;
use crate::engine::adoption::object_name;
use crate::engine::query::quote_name;
use crate::engine::{Generation, Logging, Query, Repair, Triggers, join, marker};

const TRIGGERS: [&str; 9] =
    ["before_insert", "before_update", "before_delete", "inserted", "updated", "insert", "update", "move", "delete"];
/// What a table that format 1 adopted has besides, in an order fit for dropping.
const FORMAT_1: [(&str, &str); 3] = [("TRIGGER", "record"), ("VIEW", "rows"), ("TABLE", "noted")];

pub(super) const NEXT_VERSION: &str = "UPDATE flowstore_meta SET version = version + 1 WHERE only_row = 1";

pub(super) fn has_key(table: &SqliteTable, row: &str) -> String {
    // SQLite allows null in a primary key. No key can name such a row.
    join(&table.key, " AND ", |column| format!("{row}{} IS NOT NULL", column.quoted()))
}

pub(super) fn old_codec(table: &SqliteTable, logging: &Logging) -> String {
    if logging.old_values { literal(table.codec_of(&table.logged_columns(logging))) } else { "NULL".into() }
}

/// Draws the next version, and leaves the tags of these states of the row beside it.
///
/// They name every column, and must not keep one from being dropped. So each has a stand-in, which answers once it is
/// gone. A rename would rewrite the column's name and not the stand-in's, but it passes over a second `ON CONFLICT`.
fn draw_with_tags(generation: &Generation, rows: &[&str]) -> String {
    if rows.is_empty() {
        return format!("UPDATE flowstore_meta SET version = version + 1, tags = {}", tags_sql(generation, rows));
    }
    let stand_ins = displaced::one_row(generation.columns.iter().map(|column| &*column.name), |_| "NULL".into());
    // Nested, since a join would make a temporary table for each row.
    let tags = rows.iter().fold(format!("(SELECT {})", tags_sql(generation, rows)), |tags, row| {
        format!("(SELECT {tags}\n        FROM {stand_ins} AS {})", row.trim_end_matches('.'))
    });
    format!(
        "INSERT INTO flowstore_meta VALUES (1, 0, -1, 0, '', NULL, 0, NULL) ON CONFLICT (database_id) DO NOTHING
    ON CONFLICT DO UPDATE SET version = version + 1, tags = {tags}"
    )
}

/// An AFTER trigger's body. It logs the key of `row`, and the tags of `rows`.
fn log_change(
    table: &SqliteTable,
    logging: &Logging,
    generation: &Generation,
    (row, codec): (&str, &str),
    rows: &[&str],
) -> String {
    let (mut key, mut codec_sql) = ("NULL".to_owned(), literal(marker::TAGS));
    if logging.is_adopted {
        let has_key = has_key(table, row);
        key = format!("CASE WHEN {has_key} THEN {} END", key_json(table, row, Runs::Anywhere));
        codec_sql = format!("iif({has_key}, '{codec}', {codec_sql})");
    }
    format!(
        "BEGIN\n    {};\n    INSERT INTO flowstore_log (version, tags, store, codec, old_codec, key)
    SELECT version, tags, {}, {codec_sql}, {},\n        {key}\n    FROM flowstore_meta WHERE only_row = 1;\nEND",
        draw_with_tags(generation, rows),
        literal(&table.store),
        old_codec(table, logging),
    )
}

/// The statement that creates each trigger, by its name.
fn definitions(table: &SqliteTable, logging: &Logging) -> Vec<(String, String)> {
    let generation = &logging.generation.clone().unwrap_or_default();
    let old_row = match logging.old_values {
        true => displaced::log_row(table, logging, generation, &displaced::is_row(table, "OLD"), Log::OldValue),
        false => String::new(),
    };
    let look_ups = |but: &str| displaced::look_ups(table, logging, generation, but);
    let others = look_ups(&format!(" AND NOT ({})", displaced::is_row(table, "OLD")));
    let of = if logging.old_values { String::new() } else { displaced::of_columns(table) };
    let before = |body: String| (!body.is_empty()).then(|| format!("BEGIN\n{body}END"));
    let after = |key: (&str, &str), rows: &[&str]| log_change(table, logging, generation, key, rows);
    let has_moved =
        join(&table.key, " OR ", |column| format!("NEW.{0} IS NOT OLD.{0} COLLATE BINARY", column.quoted()));
    let moved = logging.is_adopted.then(|| format!("WHEN {has_moved} {}", after(("OLD.", marker::KEY_REMOVED), &[])));
    let key_names = table.key.iter().map(|column| &*column.name);
    // The newest fires first.
    let triggers = [
        ("BEFORE INSERT".to_owned(), before(look_ups(""))),
        (format!("BEFORE UPDATE{of}"), before(old_row.clone() + &others)),
        ("BEFORE DELETE".into(), before(old_row)),
        ("AFTER INSERT".into(), displaced::verification(table, logging, generation)),
        (format!("AFTER UPDATE{of}"), displaced::verification(table, logging, generation)),
        ("AFTER INSERT".into(), Some(after(("NEW.", marker::KEY_ONLY), &["NEW."]))),
        ("AFTER UPDATE".into(), Some(after(("NEW.", marker::KEY_ONLY), &["NEW.", "OLD."]))),
        (format!("AFTER UPDATE OF {}", join(key_names.chain(ROWID_NAMES), ", ", quote_name)), moved),
        ("AFTER DELETE".into(), Some(after(("OLD.", marker::KEY_REMOVED), &["OLD."]))),
    ];
    let named = TRIGGERS.into_iter().zip(triggers).filter_map(|(role, (event, action))| {
        let name = object_name(&table.store, role);
        let sql = format!("CREATE TRIGGER {name} {event} ON {} {}", table.quoted, action?);
        Some((name, sql))
    });
    named.collect()
}

pub(super) fn capture_sql(table: &SqliteTable, logging: &Logging) -> String {
    drop_all(&table.store) + &join(definitions(table, logging), "", |(_, sql)| sql + ";\n")
}

pub(super) fn drop_all(store: &str) -> String {
    let objects = TRIGGERS.into_iter().map(|role| ("TRIGGER", role)).chain(FORMAT_1);
    join(objects, "", |(kind, role)| format!("DROP {kind} IF EXISTS {};\n", object_name(store, role)))
}

pub(super) fn erase_sql(store: &str, condition: &str) -> String {
    format!(
        "UPDATE flowstore_log SET codec = iif(codec = '{tags}', codec, '{lost}'), key = NULL, value = NULL, old_codec = NULL, old_value = NULL, tags = NULL
WHERE store = {store} AND (tags IS NOT NULL OR key IS NOT NULL AND codec GLOB 'row*') AND {condition};
UPDATE flowstore_meta SET tags = NULL;
DELETE FROM flowstore_expected WHERE name = {store};\n",
        tags = marker::TAGS,
        lost = marker::LOST,
        store = literal(store),
    )
}

pub(super) async fn examine(
    connection: &mut SqliteConnection,
    table: &SqliteTable,
    logging: &Logging,
) -> Result<Triggers> {
    let list = Query::new(
        "SELECT name, sql FROM sqlite_schema WHERE type = 'trigger' AND tbl_name = $1 COLLATE NOCASE ORDER BY rowid",
    );
    let found = list.bind(&*table.store).all::<Sqlite>(connection).await?.into_iter();
    let found = found.map(|mut row| Ok((row.text()?, row.text()?))).collect::<Result<Vec<_>>>()?;
    let prefix = object_name(&table.store, "");
    let is_ours = |(name, _): &&(String, String)| name.starts_with(&prefix);
    let (ours, wanted): (Vec<_>, _) = (found.iter().filter(is_ours).collect(), definitions(table, logging));
    let damaged = |why: String| Ok(Triggers::Damaged(why, Repair::Whole));

    if ours.is_empty() {
        return damaged("its triggers are missing, as after the table is rebuilt".into());
    }
    // Triggers with no generation cannot be compared. The table's stamp tells whether they have missed anything.
    if logging.generation.is_none() {
        return Ok(Triggers::Outdated(Repair::Whole));
    }
    if let Some((name, _)) = wanted.iter().find(|wanted| !ours.contains(wanted)) {
        return damaged(format!(
            "the trigger {name} is missing, or no longer fits the table's columns and unique indexes"
        ));
    }
    // The newest trigger fires first, and one that raises keeps the rest from firing.
    let mut newer = found.iter().skip_while(|trigger| !is_ours(trigger)).filter(|trigger| !is_ours(trigger)).peekable();
    let is_outdated = newer.peek().is_some() || ours.len() > wanted.len() || !logging.has_tags_of(table);
    match newer.find(|(_, sql)| sql.to_uppercase().contains("RAISE")) {
        Some((name, _)) => {
            damaged(format!("the trigger {name} fires before flowstore's, and can keep them from firing"))
        }
        None if is_outdated => Ok(Triggers::Outdated(Repair::Whole)),
        None => Ok(Triggers::Current),
    }
}
