//! Finds a table's columns and unique indexes.

use sqlx::{Sqlite, SqliteConnection};

use crate::Result;
use crate::sql::adopted::{Column, TableInfo, cannot_capture};
use crate::sql::query::{Query, quote_name};

/// For each unique index, a condition on the rows that `NEW` would displace under `OR REPLACE`.
pub struct Conflicts(pub Vec<String>);

/// A name as SQL would take it: with or without quotes and `main.`.
fn unquote(name: &str) -> String {
    let name = ["main.", "\"main\"."].iter().find_map(|schema| name.strip_prefix(schema)).unwrap_or(name);
    let inside = |open: char, close: char| name.strip_prefix(open)?.strip_suffix(close);
    inside('"', '"')
        .map(|name| name.replace("\"\"", "\""))
        .or(inside('`', '`').or(inside('[', ']')).map(str::to_owned))
        .unwrap_or(name.to_owned())
}

pub(super) async fn describe(connection: &mut SqliteConnection, name: &str) -> Result<Option<TableInfo<Conflicts>>> {
    let find = "SELECT name, type, wr FROM pragma_table_list WHERE schema = 'main' \
                AND (name = $1 COLLATE NOCASE OR name = $2 COLLATE NOCASE) ORDER BY name = $2 COLLATE NOCASE";
    let Some(mut found) = Query::new(find).bind(name).bind(unquote(name)).optional::<Sqlite>(connection).await? else {
        return Ok(None);
    };
    let (store, kind, without_rowid) = (found.text()?, found.text()?, found.flag()?);
    if kind != "table" {
        return Err(cannot_capture(format!("its type is {kind:?}, and only plain tables have the triggers needed")));
    }
    if ["flowstore_", "sqlite_"].iter().any(|prefix| store.to_lowercase().starts_with(prefix)) {
        return Err(cannot_capture("its name is reserved"));
    }
    let quoted = quote_name(&store);

    let (mut columns, mut key) = (Vec::new(), Vec::new());
    let list =
        Query::new("SELECT name, upper(type), pk, hidden FROM pragma_table_xinfo($1) ORDER BY cid").bind(&*store);
    for mut row in list.all::<Sqlite>(connection).await? {
        let (name, sql_type, place_in_key, generated) = (row.text()?, row.text()?, row.int()?, row.flag()?);
        let mut column = Column { name, binary: sql_type.contains("BLOB"), sql_type, generated };
        if place_in_key > 0 {
            if ["REAL", "FLOA", "DOUB"].iter().any(|float| column.sql_type.contains(float)) {
                return Err(cannot_capture(format!("its key column {:?} is a float", column.name)));
            }
            // sqlx stores a UUID as a blob, whatever the column is declared as.
            let sample = Query::new(format!("SELECT typeof({}) FROM {quoted} LIMIT 1", column.quoted()));
            let held = sample.optional::<Sqlite>(connection).await?.map(|mut row| row.text()).transpose()?;
            column.binary |= held.map_or(column.sql_type == "UUID", |held| held == "blob");
            key.push((place_in_key, column.clone()));
        }
        columns.push(column);
    }
    if key.is_empty() {
        return Err(cannot_capture("it has no primary key"));
    }
    key.sort_by_key(|(place, _)| *place);

    let mut conflicts = unique_indexes(connection, &store).await?;
    let is_free = |alias: &&str| columns.iter().all(|column| !column.name.eq_ignore_ascii_case(alias));
    if let Some(rowid) = ["rowid", "_rowid_", "oid"].into_iter().find(is_free).filter(|_| !without_rowid) {
        conflicts.push(format!("{rowid} = NEW.{rowid}"));
    }
    let key = key.into_iter().map(|(_, column)| column).collect();
    Ok(Some(TableInfo { store, quoted, columns, key, extra: Conflicts(conflicts) }))
}

async fn unique_indexes(connection: &mut SqliteConnection, table: &str) -> Result<Vec<String>> {
    let list = "SELECT list.name, iif(list.partial, (SELECT sql FROM sqlite_schema WHERE name = list.name), NULL) \
                FROM pragma_index_list($1) AS list WHERE list.\"unique\" ORDER BY list.name";
    let mut conflicts = Vec::new();
    for mut index in Query::new(list).bind(table).all::<Sqlite>(connection).await? {
        let (name, partial) = (index.text()?, index.optional_text()?);
        let mut conditions = Vec::new();
        let parts = Query::new("SELECT name, coll FROM pragma_index_xinfo($1) WHERE key ORDER BY seqno").bind(&*name);
        for mut part in parts.all::<Sqlite>(connection).await? {
            let on_expression = || {
                cannot_capture(format!(
                    "its unique index {name:?} is on an expression, so rows that it displaces cannot be seen"
                ))
            };
            let (column, collation) =
                (quote_name(&part.optional_text()?.ok_or_else(on_expression)?), quote_name(&part.text()?));
            conditions.push(format!("{column} = NEW.{column} COLLATE {collation}"));
        }
        // The index's own condition only lets the look-up use it. Without it, the look-up is a
        // slower one for more rows, and still right.
        if let Some(sql) = partial
            && let [(start, _)] = sql.to_ascii_uppercase().match_indices("WHERE").collect::<Vec<_>>()[..]
        {
            conditions.push(format!("({}\n)", &sql[start + "WHERE".len()..]));
        }
        conflicts.push(conditions.join(" AND "));
    }
    Ok(conflicts)
}
