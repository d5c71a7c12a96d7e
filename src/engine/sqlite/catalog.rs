//! Finds a table's columns and unique indexes.

use sqlx::{Sqlite, SqliteConnection};

use crate::Result;
use crate::engine::adoption::{Printing, cannot_capture};
use crate::engine::query::quote_name;
use crate::engine::{Column, Query, RowSecurity, TableInfo};

/// An index, or the rowid, through which `OR REPLACE` can displace a row.
pub struct UniqueIndex {
    /// Each column's name and collation.
    pub parts: Vec<(String, String)>,
    /// A partial index's condition.
    pub condition: Option<String>,
    /// It finds only a row with the very same key.
    pub is_exact_key: bool,
}

/// A name as SQL would take it: with or without quotes and `main.`.
fn unquote(name: &str) -> String {
    let name = ["main.", "\"main\"."].iter().find_map(|schema| name.strip_prefix(schema)).unwrap_or(name);
    let inside = |open: char, close: char| name.strip_prefix(open)?.strip_suffix(close);
    inside('"', '"')
        .map(|name| name.replace("\"\"", "\""))
        .or(inside('`', '`').or(inside('[', ']')).map(str::to_owned))
        .unwrap_or(name.to_owned())
}

pub(super) async fn describe(
    connection: &mut SqliteConnection,
    name: &str,
) -> Result<Option<TableInfo<Vec<UniqueIndex>>>> {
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
    let list = Query::new("SELECT name, upper(type), pk, hidden, \"notnull\" FROM pragma_table_xinfo($1) ORDER BY cid")
        .bind(&*store);
    for mut row in list.all::<Sqlite>(connection).await? {
        let (name, sql_type, place_in_key, generated) = (row.text()?, row.text()?, row.int()?, row.flag()?);
        let mut column = Column {
            is_exact: compares_bytes(connection, &quoted, &name).await,
            name,
            binary: sql_type.contains("BLOB"),
            base_type: if sql_type.starts_with("JSON") { "json".into() } else { sql_type.clone() },
            sql_type,
            generated,
            not_null: row.flag()?,
            readable: true,
            is_canonical: false,
            printing: Printing::Json,
        };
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

    let (mut indexes, obstacle) = unique_indexes(connection, &store).await?;
    // A rowid table with no index on its key has the rowid as its key.
    let key_is_rowid = !without_rowid && !indexes.iter().any(|(_, is_key)| *is_key);
    let is_free = |alias: &&str| columns.iter().all(|column| !column.name.eq_ignore_ascii_case(alias));
    let rowid = if key_is_rowid {
        Some(&*key[0].1.name)
    } else {
        ROWID_NAMES.into_iter().find(is_free).filter(|_| !without_rowid)
    };
    let rowid = rowid.map(|name| UniqueIndex {
        parts: vec![(name.into(), "BINARY".into())],
        condition: None,
        is_exact_key: key_is_rowid,
    });
    let indexes = indexes.drain(..).map(|(index, _)| index).chain(rowid).collect();
    let key = key.into_iter().map(|(_, column)| column).collect();
    Ok(Some(TableInfo {
        store,
        quoted,
        columns,
        key,
        row_security: RowSecurity::Off,
        obstacle,
        takes_upserts: true,
        extra: indexes,
    }))
}

/// No pragma tells a column's collation, but a compound query takes on that of its first part.
async fn compares_bytes(connection: &mut SqliteConnection, table: &str, column: &str) -> bool {
    let sample = format!("SELECT {} AS c FROM {table} WHERE 0 UNION ALL SELECT 'a' LIMIT 1", quote_name(column));
    let differs = Query::new(format!("SELECT 1 FROM ({sample}) WHERE c <> 'A' AND c <> 'a '"));
    // A collation that this connection lacks is an error.
    differs.optional::<Sqlite>(connection).await.is_ok_and(|row| row.is_some())
}

pub(super) const ROWID_NAMES: [&str; 3] = ["rowid", "_rowid_", "oid"];

/// Each with whether it is the primary key's. Also names one that triggers cannot look through.
async fn unique_indexes(
    connection: &mut SqliteConnection,
    table: &str,
) -> Result<(Vec<(UniqueIndex, bool)>, Option<String>)> {
    let list = "SELECT list.name, iif(list.partial, (SELECT sql FROM sqlite_schema WHERE name = list.name), NULL), origin = 'pk' \
                FROM pragma_index_list($1) AS list WHERE list.\"unique\" ORDER BY list.name";
    let (mut indexes, mut obstacle) = (Vec::new(), None);
    for mut index in Query::new(list).bind(table).all::<Sqlite>(connection).await? {
        let (name, partial, is_key) = (index.text()?, index.optional_text()?, index.flag()?);
        let list = Query::new("SELECT name, coll FROM pragma_index_xinfo($1) WHERE key ORDER BY seqno").bind(&*name);
        let parts = list.all::<Sqlite>(connection).await?.into_iter();
        let parts = parts.map(|mut part| Ok(part.optional_text()?.zip(part.optional_text()?)));
        let Some(parts) = parts.collect::<Result<Option<Vec<(String, String)>>>>()? else {
            obstacle = Some(format!(
                "its unique index {name:?} is on an expression, so rows that it displaces cannot be seen"
            ));
            continue;
        };
        let is_exact_key = is_key && parts.iter().all(|(_, collation)| collation.eq_ignore_ascii_case("BINARY"));
        indexes
            .push((UniqueIndex { parts, condition: partial.as_deref().and_then(condition_of), is_exact_key }, is_key));
    }
    Ok((indexes, obstacle))
}

/// What follows the WHERE of a `CREATE INDEX`: the first one after a `)` that is not in quotes or a comment.
fn condition_of(mut sql: &str) -> Option<String> {
    let mut after_columns = false;
    loop {
        if after_columns && sql.get(..5).is_some_and(|word| word.eq_ignore_ascii_case("WHERE")) {
            return Some(sql[5..].trim().to_owned());
        }
        let pairs = [("'", "'"), ("\"", "\""), ("`", "`"), ("[", "]"), ("--", "\n"), ("/*", "*/")];
        sql = match pairs.into_iter().find_map(|(open, close)| Some((sql.strip_prefix(open)?, close))) {
            Some((inside, close)) => inside.split_once(close)?.1,
            None => {
                let first = sql.chars().next()?;
                after_columns |= first == ')';
                &sql[first.len_utf8()..]
            }
        };
    }
}

pub(super) type SqliteTable = TableInfo<Vec<UniqueIndex>>;
