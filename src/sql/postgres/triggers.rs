//! The triggers that capture a PostgreSQL table. They name no column but the key's, so others can
//! come and go.

use super::catalog::FullNames;
use crate::sql::adopted::{Column, TableInfo, join, object_name};
use crate::sql::dialect::Home;

type Table = TableInfo<FullNames>;

/// Triggers fire in the order of their names, and these should see old rows first.
pub(super) const TRIGGERS: [&str; 2] = ["0_flowstore_rows", "0_flowstore_truncate"];

/// What decides how values are printed, so that every session gives the same JSON.
const PRINTING: &str = "SET timezone = 'UTC' SET extra_float_digits = 3 SET bytea_output = 'hex' \
                        SET datestyle = 'ISO, YMD' SET intervalstyle = 'iso_8601'";

/// Reads the same whether or not `standard_conforming_strings` is on.
pub(super) fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

pub(super) fn next_version(home: &Home) -> String {
    format!("nextval({})", literal(&format!("{home}.flowstore_version")))
}

fn dollar_quoted(body: &str) -> String {
    let mut tag = "$body$".to_owned();
    while body.contains(&tag) {
        tag.insert(1, '_');
    }
    format!("{tag}\n{body}\n{tag}")
}

/// A line of the trigger's source that stands for the key's columns. The same in every release.
pub(super) fn key_stamp(table: &Table) -> String {
    format!("-- {}", object_name(&join(&table.key, ",", Column::quoted), "key"))
}

pub(super) fn capture_sql(table: &Table, old_values: bool) -> String {
    let (store, target, home) = (literal(&table.store), &table.quoted, &table.extra.home);
    let next_version = format!("nextval({})", literal(&format!("{home}.flowstore_version")));
    let (capture, json) = (object_name(&table.store, "capture"), object_name(&table.store, "json"));
    let key_json = |row: &str| table.key_json(|column| format!("to_json({row}.{})::text", column.quoted()));
    let (old_codec, old_row) =
        if old_values { ("'row'", "convert_to(to_json(OLD)::text, 'UTF8')") } else { ("NULL", "NULL::bytea") };
    // The row is read again, since another trigger may have changed it after NEW was made. Under
    // REPEATABLE READ a row that another transaction has deleted is still seen, hence the `age`.
    let record = |row: &str, key: &str, old: &str| {
        let same_key = join(table.key.iter().zip(&table.extra.equals), " AND ", |(column, equals)| {
            format!("t.{0} {equals} {row}.{0}", column.quoted())
        });
        format!(
            "INSERT INTO {home}.flowstore_log (version, store, key, codec, value, old_codec, old_value)
        VALUES ({next_version}, {store}, {key}, 'row',
            (SELECT convert_to(to_json(t.*)::text, 'UTF8') FROM {target} t
             WHERE {same_key} AND age(t.xmin) <= 0 AND {} = {key}),
            {old_codec}, {old})
        RETURNING version, value IS NULL INTO drawn, gone;
        IF gone THEN
            DELETE FROM {home}.flowstore_entries WHERE store = {store} AND key = {key};
        ELSE
            INSERT INTO {home}.flowstore_entries (store, key, version, codec) VALUES ({store}, {key}, drawn, 'row')
            ON CONFLICT (store, key) DO UPDATE SET version = excluded.version;
        END IF;",
            key_json("t"),
        )
    };
    let body = format!(
        "#variable_conflict use_variable
{}
DECLARE
    old_key text;
    new_key text;
    drawn bigint;
    gone boolean;
BEGIN
    IF TG_OP = 'TRUNCATE' THEN
        DELETE FROM {home}.flowstore_entries WHERE store = {store};
        INSERT INTO {home}.flowstore_log (version, store, codec) VALUES ({next_version}, {store}, 'row');
        RETURN NULL;
    END IF;
    old_key := {};
    new_key := {};
    IF old_key IS NOT NULL THEN
        {}
    END IF;
    IF new_key IS NOT NULL AND new_key IS DISTINCT FROM old_key THEN
        {}
    END IF;
    RETURN NULL;
END",
        key_stamp(table),
        key_json("OLD"),
        key_json("NEW"),
        record("OLD", "old_key", old_row),
        record("NEW", "new_key", "NULL"),
    );
    let [rows, truncate] = TRIGGERS;
    format!(
        "CREATE OR REPLACE FUNCTION {home}.{json}(anyelement) RETURNS text LANGUAGE plpgsql STABLE
    {PRINTING}
    AS 'BEGIN RETURN pg_catalog.to_json($1); END';
-- It runs with its owner's rights, so that the table's writers need no new grants.
CREATE OR REPLACE FUNCTION {home}.{capture}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    SET search_path = pg_catalog, pg_temp
    {PRINTING}
    AS {};
REVOKE ALL ON FUNCTION {home}.{capture}() FROM PUBLIC;
DROP TRIGGER IF EXISTS \"{rows}\" ON {target};
DROP TRIGGER IF EXISTS \"{truncate}\" ON {target};
CREATE TRIGGER \"{rows}\" AFTER INSERT OR UPDATE OR DELETE ON {target} FOR EACH ROW EXECUTE FUNCTION {home}.{capture}();
CREATE TRIGGER \"{truncate}\" AFTER TRUNCATE ON {target} EXECUTE FUNCTION {home}.{capture}();
ALTER TABLE {target} ENABLE ALWAYS TRIGGER \"{rows}\", ENABLE ALWAYS TRIGGER \"{truncate}\";",
        dollar_quoted(&body),
    )
}

pub(super) fn undo_sql(store: &str) -> String {
    // Loads need the second function, so stores that are still open fail rather than go stale.
    format!(
        "DROP FUNCTION IF EXISTS {}(), {}(anyelement) CASCADE;",
        object_name(store, "capture"),
        object_name(store, "json")
    )
}
