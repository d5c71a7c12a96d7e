//! The triggers that capture a SQLite table. They run in other programs' SQLite too.
//!
//! SQLite refuses DDL that would break a trigger or a view, so these name as little as they can. They
//! log keys, and whoever reads the log fetches the rows.
//!
//! | Trigger | Logs |
//! |---|---|
//! | AFTER insert, update, delete | the row's key |
//! | AFTER an update that moves a key | the old key |
//! | BEFORE insert, update | the key of each row in the way of a unique index, as `row:maybe` |
//!
//! `OR REPLACE` removes such a row without firing a delete trigger. Whether it did shows only in the table.
//! With old values, BEFORE triggers log every row that may change as `row:maybe`, with its value.
//!
//! The invariant: a statement that changes, moves or displaces a row logs that row's key, in its own transaction.
//! Each log row takes the next version. SQLite has one writer at a time, so versions are in commit order.
//!
//! A look-up must name other columns than the key's. It sits inside `FROM (SELECT NULL AS column) AS NEW`,
//! which answers for a column once it is dropped, so that `DROP COLUMN` still works.

use sqlx::{Sqlite, SqliteConnection};

use super::catalog::{ROWID_NAMES, SqliteTable, UniqueIndex};
use super::json::{Runs, key_json, literal, row_json};
use crate::Result;
use crate::engine::adoption::object_name;
use crate::engine::query::quote_name;
use crate::engine::{Logging, Query, Repair, Triggers, join, marker};

const TRIGGERS: [&str; 7] = ["before_insert", "before_update", "before_delete", "insert", "update", "move", "delete"];
/// What format 1 had besides, in an order fit for dropping.
const FORMAT_1: [(&str, &str); 3] = [("TRIGGER", "record"), ("VIEW", "rows"), ("TABLE", "noted")];

const NEXT_VERSION: &str = "UPDATE flowstore_meta SET version = version + 1 WHERE only_row = 1";

fn has_key(table: &SqliteTable, row: &str) -> String {
    // SQLite allows null in a primary key. No key can name such a row.
    join(&table.key, " AND ", |column| format!("{row}{} IS NOT NULL", column.quoted()))
}

fn log_key(table: &SqliteTable, row: &str, codec: &str, old_codec: &str) -> String {
    // A null value is a removal, and pruning forgets a removed key's version.
    let value = if codec == marker::KEY_REMOVED { "NULL" } else { "x''" };
    format!(
        "WHEN {} BEGIN\n    {NEXT_VERSION};\n    INSERT INTO flowstore_log (version, store, codec, value, old_codec, key) \
         VALUES ((SELECT version FROM flowstore_meta), {}, '{codec}', {value}, {old_codec},\n        {});\nEND",
        has_key(table, row),
        literal(&table.store),
        key_json(table, row, Runs::Anywhere),
    )
}

/// Logs the row that meets the condition, if there is one.
fn log_maybe(table: &SqliteTable, logging: &Logging, condition: &str) -> String {
    let (target, logged) = (&table.quoted, table.logged_columns(logging));
    let old = match logging.old_values {
        // Through `*`, the names stay as they are when a column is renamed.
        true => format!(
            "(SELECT {} FROM (SELECT * FROM {target} WHERE {condition}))",
            row_json(&logged, "", Runs::Anywhere)
        ),
        false => "NULL".into(),
    };
    let text = format!("{condition} {old}").to_lowercase();
    let named = table.columns.iter().filter(|column| text.contains(&column.name.to_lowercase().replace('"', "\"\"")));
    format!(
        "    INSERT INTO flowstore_log (version, store, codec, value, old_codec, key, old_value)
    SELECT version + 1, {store}, '{maybe}', NULL, {old_codec}, k, was FROM flowstore_meta, (
        SELECT (SELECT {key} FROM {target} WHERE {condition} AND {has_key}) AS k, {old} AS was
        FROM (SELECT NULL{stand_ins}) AS NEW
    ) WHERE k IS NOT NULL;
    {NEXT_VERSION} AND changes();\n",
        store = literal(&table.store),
        maybe = marker::MAYBE,
        old_codec = old_codec(table, logging),
        key = key_json(table, "", Runs::Anywhere),
        has_key = has_key(table, ""),
        stand_ins = join(named, "", |column| format!(", NULL AS {}", column.quoted())),
    )
}

fn old_codec(table: &SqliteTable, logging: &Logging) -> String {
    if logging.old_values { literal(table.codec_of(&table.logged_columns(logging))) } else { "NULL".into() }
}

/// The rows that `NEW` would displace through this index.
fn conflicts(index: &UniqueIndex) -> String {
    let equal = join(&index.parts, " AND ", |(name, collation)| {
        format!("{0} = NEW.{0} COLLATE {1}", quote_name(name), quote_name(collation))
    });
    index.condition.as_ref().map_or(equal.clone(), |condition| format!("{equal} AND ({condition}\n)"))
}

/// Spares most updates the look-ups. A generated column changes with columns that are not known here.
fn of_columns(table: &SqliteTable, indexes: &[&UniqueIndex]) -> String {
    let is_in = |name: &str, index: &&UniqueIndex| {
        let in_condition = index
            .condition
            .as_ref()
            .is_some_and(|condition| condition.to_lowercase().contains(&name.to_lowercase().replace('"', "\"\"")));
        in_condition || index.parts.iter().any(|(part, _)| part == name)
    };
    let indexed: Vec<_> =
        table.columns.iter().filter(|column| indexes.iter().any(|index| is_in(&column.name, index))).collect();
    if indexed.iter().any(|column| column.generated) {
        return String::new();
    }
    format!(" OF {}", join(indexed.iter().map(|column| &*column.name).chain(ROWID_NAMES), ", ", quote_name))
}

/// The statement that creates each trigger, by its name.
fn definitions(table: &SqliteTable, logging: &Logging) -> Vec<(String, String)> {
    let compare_key = |row: &str, how: &str, between: &str| {
        join(&table.key, between, |column| format!("{row}{0} {how} OLD.{0} COLLATE BINARY", column.quoted()))
    };
    let indexes: Vec<&UniqueIndex> =
        table.extra.iter().filter(|index| logging.old_values || !index.is_exact_key).collect();
    let look_ups =
        |but: &str| join(&indexes, "", |index| log_maybe(table, logging, &format!("{}{but}", conflicts(index))));
    let old_row = if logging.old_values {
        let same_key = join(&table.key, " AND ", |column| format!("{0} = OLD.{0}", column.quoted()));
        log_maybe(table, logging, &same_key)
    } else {
        String::new()
    };
    let others = look_ups(&format!(" AND ({})", compare_key("", "IS NOT", " OR ")));
    let of = if logging.old_values { String::new() } else { of_columns(table, &indexes) };
    let before = |body: String| (!body.is_empty()).then(|| format!("BEGIN\n{body}END"));
    let after = |row: &str, codec: &str| log_key(table, row, codec, &old_codec(table, logging));
    let moved = after("OLD.", marker::KEY_REMOVED).replacen(
        "WHEN ",
        &format!("WHEN ({}) AND ", compare_key("NEW.", "IS NOT", " OR ")),
        1,
    );
    let triggers = [
        ("BEFORE INSERT".to_owned(), before(look_ups(""))),
        (format!("BEFORE UPDATE{of}"), before(old_row.clone() + &others)),
        ("BEFORE DELETE".into(), before(old_row)),
        ("AFTER INSERT".into(), Some(after("NEW.", marker::KEY_ONLY))),
        ("AFTER UPDATE".into(), Some(after("NEW.", marker::KEY_ONLY))),
        ("AFTER UPDATE".into(), Some(moved)),
        ("AFTER DELETE".into(), Some(after("OLD.", marker::KEY_REMOVED))),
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

/// Stored triggers may log an empty value with these codecs. Nothing reads it, so they are as good.
fn without_unread_values(trigger: String) -> String {
    [marker::KEY_REMOVED, marker::MAYBE]
        .iter()
        .fold(trigger, |sql, codec| sql.replace(&format!("'{codec}', x''"), &format!("'{codec}', NULL")))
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
    let found =
        found.map(|mut row| Ok((row.text()?, without_unread_values(row.text()?)))).collect::<Result<Vec<_>>>()?;
    let prefix = object_name(&table.store, "");
    let is_ours = |(name, _): &&(String, String)| name.starts_with(&prefix);
    let (ours, wanted): (Vec<_>, _) = (found.iter().filter(is_ours).collect(), definitions(table, logging));
    let damaged = |why: String| Ok(Triggers::Damaged(why, Repair::Whole));

    if logging.is_of_format_1() && ours.len() == 5 {
        return Ok(Triggers::Outdated(Repair::Whole));
    }
    if ours.is_empty() {
        return damaged("its triggers are missing, as after the table is rebuilt".into());
    }
    if let Some((name, _)) = wanted.iter().find(|wanted| !ours.contains(wanted)) {
        return damaged(format!(
            "the trigger {name} is missing, or no longer fits the table's columns and unique indexes"
        ));
    }
    // The newest trigger fires first, and one that raises keeps the rest from firing.
    let mut newer = found.iter().skip_while(|trigger| !is_ours(trigger)).filter(|trigger| !is_ours(trigger)).peekable();
    let is_outdated = newer.peek().is_some() || ours.len() > wanted.len();
    match newer.find(|(_, sql)| sql.to_uppercase().contains("RAISE")) {
        Some((name, _)) => {
            damaged(format!("the trigger {name} fires before flowstore's, and can keep them from firing"))
        }
        None if is_outdated => Ok(Triggers::Outdated(Repair::Whole)),
        None => Ok(Triggers::Current),
    }
}
