//! SQLite's statements for versions.

use sqlx::Sqlite;

use super::catalog::SqliteTable;
use super::fingerprint;
use super::json::{Runs, key_json, literal};
use crate::engine::marker::MAYBE;
use crate::engine::versions::Versions;
use crate::engine::{Home, floor_sql};

/// The condition of the log's index on keys.
pub(super) const IS_INDEXED: &str = "codec BETWEEN 'row' AND 'row:z'";

/// An expression: the version of the row `t`.
pub(super) fn of_row(table: &SqliteTable) -> String {
    let (store, logged_key) = (literal(&table.store), key_json(table, "t.", Runs::Anywhere));
    format!(
        "max(coalesce((SELECT l.version FROM flowstore_log AS l WHERE l.store = {store} AND l.key = {logged_key}
                       AND l.{IS_INDEXED} AND l.codec <> '{MAYBE}' ORDER BY l.version DESC LIMIT 1), 0),
             coalesce((SELECT e.version FROM flowstore_entries AS e WHERE e.store = {store} AND e.key = {logged_key}), 0),
             {})",
        floor_sql::<Sqlite>(&Home { schema: "main".into(), ..Home::default() }, &table.store),
    )
}

impl Versions for Sqlite {
    fn fingerprint_sql(_: &Home, store: &str) -> String {
        fingerprint::of_table(store)
    }

    fn note_schema_sql(only: Option<&str>) -> String {
        fingerprint::note_tables_sql("flowstore_stores", only.map(literal).as_deref())
            + &fingerprint::note_objects_sql()
    }

    fn is_noted_sql() -> String {
        fingerprint::is_noted()
    }

    fn new_version_sql(_: &Home) -> String {
        "(SELECT version FROM flowstore_meta)".into()
    }
}
