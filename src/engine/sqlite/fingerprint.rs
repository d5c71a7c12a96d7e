//! Tells whether DDL may have changed a SQLite table.
//!
//! Comparing the table's SQL is not enough: a column or a trigger can be dropped and made again, to the letter.
//! That shows only in `schema_version`, which counts the DDL statements and `VACUUM`s of the whole file.
//!
//! So the schema is *noted* now and then, and the statements since are accounted for. The differences from the
//! note took some number of them at least. To change a table and put its SQL back takes two more. A table whose
//! SQL is as noted, with at most one statement left over, therefore keeps its fingerprint.
//!
//! The note is in `flowstore_noted`. The invariant: taking it changes no table's fingerprint.
//!
//! | `name` | `id` | `definition` |
//! |---|---|---|
//! | empty | `schema_version` | every object, as JSON |
//! | a captured table | its fingerprint | its SQL |

const VERSION: &str = "(SELECT schema_version FROM pragma_schema_version)";

/// Of SQLite's own objects, only the first `ANALYZE` makes one with a statement to itself.
const OBJECTS: &str = r"
    SELECT coalesce(nullif(list.type, 'virtual'), s.type) AS kind, s.name, s.tbl_name AS owner,
        iif(list.type = 'table', (SELECT json_group_array(c.name) FROM pragma_table_xinfo(s.name, 'main') AS c), '') || '' AS columns
    FROM sqlite_schema AS s LEFT JOIN (SELECT name, type FROM pragma_table_list WHERE schema = 'main' LIMIT -1) AS list
        ON list.name = s.name AND s.type = 'table'
    WHERE s.name NOT GLOB 'sqlite_*' OR s.name = 'sqlite_stat1'";

/// The fewest statements that can turn the objects `was` into `now`. Too many would hide a change, so this leaves
/// out what another statement can bring along: a rename rewrites others' SQL, and a table takes its indexes with it.
const FEWEST_STATEMENTS: &str = "
    -- Each new name was created, or given by a rename.
    (SELECT count(*) FROM (SELECT kind, name FROM now WHERE kind <> 'shadow' EXCEPT SELECT kind, name FROM was))
    -- Each table that has other columns, or has lost an index or a trigger, was altered or replaced.
    + (SELECT count(*) FROM was JOIN now USING (kind, name) WHERE kind = 'table' AND (was.columns <> now.columns OR name IN (
        SELECT owner FROM was WHERE kind IN ('index', 'trigger') AND (kind, name) NOT IN (SELECT kind, name FROM now))))
    -- Tables and views were dropped.
    + max(0, (SELECT count(*) FROM was WHERE kind = 'table') - (SELECT count(*) FROM now WHERE kind = 'table'))
    + (SELECT count(*) FROM (SELECT name FROM was WHERE kind = 'view' EXCEPT SELECT name FROM now WHERE kind = 'view'))
    -- A virtual table's own tables are created one by one, but renamed and dropped with it.
    + max(0, (SELECT count(*) FROM now WHERE kind = 'shadow') - (SELECT count(*) FROM was WHERE kind = 'shadow'))";

/// Whether the object `s` bears on what the table holds or logs. `name` is SQL for the table's name, here and below.
fn bears_on(name: &str) -> String {
    format!("s.tbl_name = {name} COLLATE NOCASE AND (s.type <> 'index' OR s.sql LIKE 'CREATE UNIQUE%')")
}

/// The order of triggers matters, and is the only one that `VACUUM` keeps.
fn table_sql(name: &str) -> String {
    format!(
        "(SELECT coalesce(group_concat(sql, ';'), '') FROM (SELECT s.sql FROM sqlite_schema AS s WHERE {}
             ORDER BY s.type, iif(s.type = 'trigger', s.rowid, s.name)))",
        bears_on(name)
    )
}

fn statements_left_over() -> String {
    format!(
        "(SELECT iif({VERSION} = CAST(note.id AS INTEGER), 0, {VERSION} - note.id - (
    WITH now AS MATERIALIZED ({OBJECTS}
    ), was (kind, name, owner, columns) AS MATERIALIZED (
        SELECT value ->> 0, value ->> 1, value ->> 2, value ->> 3 FROM json_each(note.definition)
    ) SELECT {FEWEST_STATEMENTS}
    )) FROM flowstore_noted AS note WHERE note.name = '')"
    )
}

/// An expression. Until the table is first noted, it changes with any DDL but a CREATE of something else.
pub(super) fn of_table(name: &str) -> String {
    format!(
        r"coalesce((SELECT iif(noted.definition = {} AND {} IN (0, 1), noted.id, 'at ' || {VERSION})
        FROM flowstore_noted AS noted WHERE noted.name = {name}),
    (SELECT ({VERSION} - count(*)) || '/' || total({}) FROM sqlite_schema AS s WHERE s.name NOT LIKE 'sqlite\_%' ESCAPE '\'))",
        table_sql(name),
        statements_left_over(),
        bears_on(name),
    )
}

pub(super) fn is_noted() -> String {
    format!("EXISTS (SELECT 1 FROM flowstore_noted WHERE name = '' AND CAST(id AS INTEGER) = {VERSION})")
}

/// The first half of taking the note, for the captured tables in `stores`. With `only`, the DDL since the last
/// note is known to have been about that table alone.
pub(super) fn note_tables_sql(stores: &str, only: Option<&str>) -> String {
    format!(
        "REPLACE INTO flowstore_noted SELECT st.name, {}, {} FROM {stores} AS st
         WHERE st.kind IN ('adopted', 'tracked') AND st.name = {};\n",
        of_table("st.name"),
        table_sql("st.name"),
        only.unwrap_or("st.name"),
    )
}

pub(super) fn note_objects_sql() -> String {
    let objects = "json_group_array(json_array(kind, name, owner, columns))";
    format!("REPLACE INTO flowstore_noted SELECT '', {VERSION}, {objects} FROM ({OBJECTS});\n")
}
