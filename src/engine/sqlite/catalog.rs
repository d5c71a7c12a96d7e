//! Finds a table's columns and indexes.

use sqlx::{Sqlite, SqliteConnection};

use super::index_sql::IndexSql;
use crate::Result;
use crate::engine::adoption::{Printing, cannot_follow};
use crate::engine::query::quote_name;
use crate::engine::{Column, Query, RowSecurity, TableIndex, TableInfo};

/// The `hashes_as` of every tagged column of a file. Text compares by its bytes in the file's encoding, so only in
/// UTF-8 does it sort as it does in Rust.
pub(super) const IN_UTF_8: &str = "any";
const IN_UTF_16: &str = "any in UTF-16";

/// What the triggers go by.
pub struct Layout {
    pub unique: Vec<UniqueIndex>,
    /// The names that tell one row from another: the rowid's, or else the key's.
    pub identity: Vec<String>,
}

/// An index, or the rowid, through which `OR REPLACE` can displace a row.
pub struct UniqueIndex {
    pub parts: Vec<IndexPart>,
    /// A partial index's condition.
    pub condition: Option<String>,
    /// It finds only a row with the very same key.
    pub is_exact_key: bool,
    pub is_rowid: bool,
}

pub struct IndexPart {
    /// `None` for an expression.
    pub column: Option<String>,
    pub sql: String,
    pub collation: String,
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

pub(super) async fn describe(connection: &mut SqliteConnection, name: &str) -> Result<Option<SqliteTable>> {
    let find = "SELECT name, type, wr FROM pragma_table_list WHERE schema = 'main' \
                AND (name = $1 COLLATE NOCASE OR name = $2 COLLATE NOCASE) ORDER BY name = $2 COLLATE NOCASE";
    let Some(mut found) = Query::new(find).bind(name).bind(unquote(name)).optional::<Sqlite>(connection).await? else {
        return Ok(None);
    };
    let (store, kind, without_rowid) = (found.text()?, found.text()?, found.flag()?);
    if kind != "table" {
        return Err(cannot_follow(format!("its type is {kind:?}, and only plain tables have the triggers needed")));
    }
    if ["flowstore_", "sqlite_"].iter().any(|prefix| store.to_lowercase().starts_with(prefix)) {
        return Err(cannot_follow("its name is reserved"));
    }
    let quoted = quote_name(&store);

    let has_tags = Query::new(OWN_COLLATION).bind(&*store).optional::<Sqlite>(connection).await?.is_none();
    let is_utf_8 = Query::new("SELECT 1 WHERE octet_length('a') = 1").optional::<Sqlite>(connection).await?.is_some();
    let (mut columns, mut key, mut unkeyed) = (Vec::new(), Vec::new(), None);
    let list = Query::new("SELECT name, upper(type), pk, hidden, \"notnull\" FROM pragma_table_xinfo($1) ORDER BY cid")
        .bind(&*store);
    for mut row in list.all::<Sqlite>(connection).await? {
        let (name, sql_type, place_in_key, hidden) = (row.text()?, row.text()?, row.int()?, row.int()?);
        let mut column = Column {
            is_exact: compares_bytes(connection, &quoted, &name).await,
            name,
            binary: sql_type.contains("BLOB"),
            base_type: if sql_type.starts_with("JSON") { "json".into() } else { sql_type.clone() },
            is_discrete: sql_type == "DATE" || ["INT", "BOOL", "UUID"].iter().any(|word| sql_type.contains(word)),
            sql_type,
            generated: hidden != 0,
            is_virtual: hidden == 2,
            not_null: row.flag()?,
            readable: true,
            is_canonical: false,
            printing: Printing::Json,
            hashes_as: has_tags.then(|| if is_utf_8 { IN_UTF_8 } else { IN_UTF_16 }.into()),
        };
        if place_in_key > 0 {
            if ["REAL", "FLOA", "DOUB"].iter().any(|float| column.sql_type.contains(float)) {
                unkeyed = Some(format!("its key column {:?} is a float", column.name));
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
        unkeyed = Some("it has no primary key".into());
    }
    key.sort_by_key(|(place, _)| *place);

    let key: Vec<Column> = key.into_iter().map(|(_, column)| column).collect();
    let key_names: Vec<String> = key.iter().map(|column| column.name.clone()).collect();

    let Indexes { mut all, mut unique, has_key } = indexes(connection, &store).await?;
    // A rowid table with no index on its key has the rowid as its key.
    let key_is_rowid = !without_rowid && !has_key && !key.is_empty();
    let is_free = |alias: &&str| columns.iter().all(|column| !column.name.eq_ignore_ascii_case(alias));
    let rowid = match key_is_rowid {
        true => Some(&*key[0].name),
        false => ROWID_NAMES.into_iter().find(is_free).filter(|_| !without_rowid),
    };
    all.extend(key_is_rowid.then(|| TableIndex { columns: key_names.clone(), is_unique: true }));
    unique.extend(rowid.map(|name| UniqueIndex {
        parts: vec![IndexPart { column: Some(name.into()), sql: quote_name(name), collation: "BINARY".into() }],
        condition: None,
        is_exact_key: key_is_rowid,
        is_rowid: true,
    }));
    let identity = rowid.map_or(key_names, |name| vec![name.into()]);
    Ok(Some(TableInfo {
        store,
        quoted,
        columns,
        key,
        unkeyed,
        indexes: all,
        row_security: RowSecurity::Off,
        obstacle: None,
        obstacle_to_adoption: None,
        may_repair: true,
        takes_upserts: true,
        extra: Layout { unique, identity },
    }))
}

/// Gives a row if the table may use a collation of the user's own, which could call any two texts equal.
const OWN_COLLATION: &str = "
    SELECT 1 FROM pragma_collation_list AS list, sqlite_schema AS s
    WHERE upper(list.name) NOT IN ('BINARY', 'NOCASE', 'RTRIM') AND s.name = $1 AND s.sql LIKE '%COLLATE%'
        AND instr(upper(s.sql), upper(list.name))";

/// No pragma tells a column's collation, but a compound query takes on that of its first part.
async fn compares_bytes(connection: &mut SqliteConnection, table: &str, column: &str) -> bool {
    let sample = format!("SELECT {} AS c FROM {table} WHERE 0 UNION ALL SELECT 'a' LIMIT 1", quote_name(column));
    let differs = Query::new(format!("SELECT 1 FROM ({sample}) WHERE c <> 'A' AND c <> 'a '"));
    // A collation that this connection lacks is an error.
    differs.optional::<Sqlite>(connection).await.is_ok_and(|row| row.is_some())
}

pub(super) const ROWID_NAMES: [&str; 3] = ["rowid", "_rowid_", "oid"];

#[derive(Default)]
struct Indexes {
    /// With the foreign keys.
    all: Vec<TableIndex>,
    unique: Vec<UniqueIndex>,
    /// One is the primary key's.
    has_key: bool,
}

async fn indexes(connection: &mut SqliteConnection, table: &str) -> Result<Indexes> {
    let list = "SELECT list.name, (SELECT sql FROM sqlite_schema WHERE name = list.name), list.\"unique\", origin = 'pk' \
                FROM pragma_index_list($1) AS list ORDER BY list.name";
    let mut found = Indexes::default();
    for mut index in Query::new(list).bind(table).all::<Sqlite>(connection).await? {
        let (name, sql, is_unique, is_key) = (index.text()?, index.optional_text()?, index.flag()?, index.flag()?);
        let IndexSql { parts: written, condition } = IndexSql::split(&sql.unwrap_or_default());
        let list = Query::new("SELECT name, coll FROM pragma_index_xinfo($1) WHERE key ORDER BY seqno").bind(&*name);
        let mut parts = Vec::new();
        for mut part in list.all::<Sqlite>(connection).await? {
            let (column, collation) = (part.optional_text()?, part.text()?);
            let expression = || format!("({})", written.get(parts.len()).map_or("NULL", String::as_str));
            parts.push(IndexPart { sql: column.as_deref().map_or_else(expression, quote_name), column, collation });
        }
        let columns: Vec<String> = parts.iter().filter_map(|part| part.column.clone()).collect();
        found
            .all
            .push(TableIndex { is_unique: is_unique && condition.is_none() && columns.len() == parts.len(), columns });
        let is_exact_key = is_key && parts.iter().all(|part| part.collation.eq_ignore_ascii_case("BINARY"));
        found.unique.extend(is_unique.then_some(UniqueIndex { parts, condition, is_exact_key, is_rowid: false }));
        found.has_key |= is_key;
    }
    let foreign = Query::new("SELECT \"from\" FROM pragma_foreign_key_list($1)").bind(table);
    for mut part in foreign.all::<Sqlite>(connection).await? {
        found.all.push(TableIndex { columns: vec![part.text()?], is_unique: false });
    }
    Ok(found)
}

pub(super) type SqliteTable = TableInfo<Layout>;
