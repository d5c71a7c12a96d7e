//! Tells whether DDL may have changed a SQLite table.

/// Changes with any DDL but a CREATE that has nothing to do with the table. `name` is SQL for the table's name.
///
/// `schema_version` counts DDL statements. What was dropped and made again shows in nothing else.
pub(super) fn of_table(name: &str) -> String {
    format!(
        "(SELECT ((SELECT schema_version FROM pragma_schema_version) - count(*)) || '/' || total(s.tbl_name = {name} COLLATE NOCASE
             AND (s.type <> 'index' OR s.sql LIKE 'CREATE UNIQUE%')) FROM sqlite_schema AS s WHERE s.name NOT LIKE 'sqlite\\_%' ESCAPE '\\')"
    )
}
