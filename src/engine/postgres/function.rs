//! The function that a PostgreSQL table's triggers call.
//!
//! It must never fail its caller's statement, whatever DDL has done since it was made. So it has two halves:
//!
//! 1. A block that catches every error checks that the table still has the columns that the function
//!    names, in types that are safe to print. It writes nothing, so it takes no subtransaction id.
//! 2. Plain inserts then log the change. If the check failed, they log a reset instead.
//!
//! It reads neither the table nor the log, so it needs no right to the first, and adds no conflict
//! between SERIALIZABLE transactions.

use super::catalog::{Layout, PgTable};
use crate::engine::adoption::{Printing, object_name};
use crate::engine::{Column, Home, Logging, join, marker};

/// What decides how values are printed, so that every session gives the same JSON.
const PRINTING: &str = "SET timezone = 'UTC' SET extra_float_digits = 3 SET bytea_output = 'hex' \
                        SET datestyle = 'ISO, YMD' SET intervalstyle = 'iso_8601'";

/// The types whose JSON depends on none of those.
const PLAIN_TYPES: [&str; 12] = [
    "smallint",
    "integer",
    "bigint",
    "numeric",
    "boolean",
    "text",
    "character varying",
    "uuid",
    "json",
    "jsonb",
    "date",
    "timestamp without time zone",
];

/// Whether the columns print alike under any settings. Changing those is slow, so it is done only where needed.
pub(super) fn are_plain(columns: &[&Column]) -> bool {
    columns.iter().all(|column| column.printing == Printing::Json && PLAIN_TYPES.contains(&&*column.base_type))
}

pub(super) fn settings(table: &PgTable, logging: &Logging) -> String {
    let printing = if are_plain(&table.logged_columns(logging)) { String::new() } else { format!("\n    {PRINTING}") };
    format!("SET search_path = pg_catalog, pg_temp SET jit = off{printing}{}", money_setting(table))
}

/// No one locale suits every database, since it decides where the decimal point is. So each table keeps its adopter's.
fn money_setting(table: &PgTable) -> String {
    let Layout { money, lc_monetary, .. } = &table.extra;
    if money.is_empty() { String::new() } else { format!(" SET lc_monetary = {}", literal(lc_monetary)) }
}

/// As JSON, more text or bytes than this could pass PostgreSQL's limit of a gigabyte.
const LARGEST_ROW: u64 = 128 << 20;

/// Reads the same whether or not `standard_conforming_strings` is on.
pub(super) fn literal(text: &str) -> String {
    let quoted = format!("'{}'", text.replace('\'', "''"));
    if text.contains('\\') { format!("E{}", quoted.replace('\\', "\\\\")) } else { quoted }
}

pub(super) fn next_version(home: &Home) -> String {
    format!("nextval({})", literal(&format!("{home}.flowstore_version")))
}

/// A line of the source that stands for the key's columns. The same in every release.
pub(super) fn key_stamp(table: &PgTable) -> String {
    format!("-- {}", object_name(&join(&table.key, ",", Column::quoted), "key"))
}

/// A column's value in a form for which `to_json` runs no code of another role's.
pub(super) fn printable(row: &str, column: &Column) -> String {
    let value = format!("{row}.{}", column.quoted());
    // Not `::text`, which can be a user's cast too.
    let text = format!("CASE num_nulls({value}) WHEN 0 THEN pg_catalog.format('%s', {value}) END");
    match column.printing {
        Printing::Json => value,
        Printing::Text => text,
        Printing::TextArray => format!("({text})::text[]"),
    }
}

/// The columns of `row`, as the relation `r`.
pub(super) fn record(row: &str, columns: &[&Column]) -> String {
    format!("(SELECT {}) r", join(columns, ", ", |column| format!("{} AS {}", printable(row, column), column.quoted())))
}

struct Source<'a> {
    table: &'a PgTable,
    columns: Vec<&'a Column>,
    logging: &'a Logging,
}

impl Source<'_> {
    fn key(&self, row: &str) -> String {
        self.table.key_json(|column| format!("to_json({})::text COLLATE \"C\"", printable(row, column)))
    }

    /// At most the size of the row's JSON, found without making it.
    fn size(&self, row: &str) -> String {
        let is_long = |column: &&&Column| ["text", "character varying", "bytea"].contains(&&*column.base_type);
        let lengths = self.columns.iter().filter(is_long);
        let lengths = join(lengths, "", |column| format!(" + coalesce(octet_length({row}.{}), 0)", column.quoted()));
        format!("0::bigint{lengths}")
    }

    /// The row as JSON, or no bytes if it is too large to log.
    fn value(&self, row: &str) -> String {
        let (json, record) = ("convert_to(to_json(r.*)::text, 'UTF8')", record(row, &self.columns));
        let (largest, json) = match self.logging.size_cap().map(|cap| cap.min(LARGEST_ROW)) {
            None => (LARGEST_ROW, format!("SELECT {json} FROM {record}")),
            Some(cap) => (
                cap,
                format!(
                    "SELECT CASE WHEN length(j) <= {cap} THEN j ELSE '' END FROM (SELECT {json} FROM {record} OFFSET 0) _ (j)"
                ),
            ),
        };
        format!("CASE WHEN {} > {largest} THEN '' ELSE\n                ({json}) END", self.size(row))
    }

    /// Gives the types that go to `to_json`, and whether the others are as they were.
    fn check(&self, row: &str) -> String {
        // `coalesce` looks through a domain.
        let type_of = |column: &&Column| format!("pg_typeof(coalesce({row}.{}, NULL))", column.quoted());
        let (json, text): (Vec<&Column>, Vec<&Column>) =
            self.columns.iter().partition(|column| column.printing == Printing::Json);
        let unchanged =
            join(&text, "", |column| format!(" AND {}::text = {}", type_of(column), literal(&column.base_type)));
        // The size is only parsed here, which shows that its functions still take these columns.
        format!(
            "ARRAY[{}]::oid[],\n                (true OR {} > 0){unchanged}",
            join(&json, ", ", type_of),
            self.size(row)
        )
    }

    /// Logs each row of `changes`, which gives a key, its value or null, and its old value.
    fn log(&self, changes: &str) -> String {
        let (home, store) = (&self.table.extra.home, literal(&self.table.store));
        let codec = literal(self.table.codec_of(&self.columns));
        let old = if self.logging.old_values { format!("{codec}, was") } else { "NULL, NULL".into() };
        format!(
            "INSERT INTO {home}.flowstore_log (version, store, key, slot, stamp, codec, value, old_codec, old_value)
        SELECT {}, {store}, k, hashtextextended(k, hashtext({store} COLLATE \"C\")), statement_timestamp(),
            CASE v WHEN '' THEN '{}' ELSE {codec} END, v, {old}
        FROM ({changes}) change (k, v, was) WHERE k IS NOT NULL;",
            next_version(home),
            marker::KEY_ONLY,
        )
    }
}

pub(super) fn body(table: &PgTable, logging: &Logging, by_statement: bool) -> String {
    let source = Source { table, columns: table.logged_columns(logging), logging };
    let (Layout { home, schema, name, .. }, store) = (&table.extra, literal(&table.store));
    let [log, versions, spare] =
        ["log", "version", "lastval"].map(|name| literal(&format!("{home}.flowstore_{name}")) + "::regclass");
    let mut is_the_table = format!("(TG_TABLE_SCHEMA, TG_TABLE_NAME) = ({}, {})", literal(schema), literal(name));
    if table.extra.is_partitioned {
        is_the_table = format!("{}::regclass IN (SELECT pg_partition_ancestors(TG_RELID))", literal(&table.quoted));
    }
    let statement_level = |sql: String| if by_statement { sql } else { String::new() };
    let keys = |rows: &str| {
        format!(
            "ROW(ARRAY(SELECT ROW({}) FROM {rows} t))",
            join(&table.key, ", ", |column| format!("t.{}", column.quoted()))
        )
    };
    let check_statement = statement_level(format!(
        "
        ELSIF TG_OP = 'UPDATE' THEN
            SELECT {0},
                NOT record_image_eq({1}, {2})
            INTO types, fits, keys_moved FROM changed t LIMIT 1;
            IF NOT FOUND THEN RETURN NULL; END IF;
        ELSE
            SELECT {0} INTO types, fits FROM changed t LIMIT 1;
            IF NOT FOUND THEN RETURN NULL; END IF;",
        source.check("t"),
        keys("old_rows"),
        keys("changed"),
    ));
    let check_types = match are_plain(&source.columns) {
        true => format!(
            "-- Other types would print by the writer's settings.
        fits := fits AND types <@ '{{{}}}'::regtype[]::oid[];",
            PLAIN_TYPES.join(", ")
        ),
        false => "-- A type's owner can give it a cast, which must not run with this function's rights.
        IF fits AND 16384 <= ANY (types) THEN
            fits := NOT EXISTS (SELECT FROM pg_type WHERE oid = ANY (types) AND oid >= 16384 AND NOT pg_has_role(typowner, current_user, 'MEMBER'));
        END IF;"
            .to_owned(),
    };
    let key = source.key("t");
    let log_statement = statement_level(format!(
        "
    ELSE
        IF keys_moved THEN
        {}
        END IF;
        {}",
        source.log(&format!("SELECT k, NULL::bytea, NULL FROM (SELECT {key} FROM old_rows t EXCEPT SELECT {key} FROM changed t) left_keys (k)")),
        source.log(&format!("SELECT {key}, CASE WHEN TG_OP <> 'DELETE' THEN {} END, NULL FROM changed t OFFSET 0", source.value("t"))),
    ));
    let old_row = if logging.old_values {
        format!("\n                old_row := {};", source.value("OLD"))
    } else {
        String::new()
    };
    format!(
        "
#variable_conflict use_column
{key_stamp}
DECLARE
    can_log boolean; fits boolean; is_checked boolean; keys_moved boolean; types oid[]; writers_lastval bigint;
    old_key text; new_key text; old_row bytea; new_row bytea;
BEGIN
    -- Checks that the table is still as this function expects.
    BEGIN
        can_log := has_table_privilege({log}, 'INSERT') AND has_sequence_privilege({versions}, 'USAGE, UPDATE');
        IF TG_OP = 'TRUNCATE' OR NOT ({is_the_table}) THEN
            fits := false;
        ELSIF TG_LEVEL = 'ROW' THEN
            SELECT {check_row} INTO types, fits;{check_statement}
        END IF;
        {check_types}
        IF fits AND TG_LEVEL = 'ROW' THEN
            IF TG_OP <> 'INSERT' THEN
                old_key := {old_key};{old_row}
            END IF;
            IF TG_OP <> 'DELETE' THEN
                new_key := {new_key};
                new_row := {new_row};
            END IF;
        END IF;
        is_checked := true;
        -- Last, since it fails in a session that has drawn no number.
        IF has_sequence_privilege({spare}, 'UPDATE') THEN writers_lastval := lastval(); END IF;
    EXCEPTION WHEN OTHERS THEN
        IF is_checked IS NULL THEN
            fits := false;
            BEGIN
                IF has_sequence_privilege({spare}, 'UPDATE') THEN writers_lastval := lastval(); END IF;
            EXCEPTION WHEN OTHERS THEN
            END;
        END IF;
    END;
    IF can_log IS NOT TRUE THEN RETURN NULL; END IF;

    IF fits IS NOT TRUE THEN
        -- A row with no key has the caches start over.
        INSERT INTO {home}.flowstore_log (version, store, stamp, codec)
        VALUES ({next_version}, {store}, statement_timestamp(), CASE WHEN TG_OP = 'TRUNCATE' AND {is_the_root} THEN 'row' ELSE '{lost}' END);
    ELSIF TG_LEVEL = 'ROW' THEN
        {log_row}{log_statement}
    END IF;

    -- Drawing versions has changed what `lastval()` gives. The last call clears the number for others.
    IF writers_lastval IS NOT NULL THEN
        writers_lastval := nextval({spare}) * 0 + setval({spare}, writers_lastval) * 0 + setval({spare}, 0, false);
    END IF;
    RETURN NULL;
END
",
        key_stamp = key_stamp(table),
        is_the_root = format_args!("(TG_TABLE_SCHEMA, TG_TABLE_NAME) = ({}, {})", literal(schema), literal(name)),
        check_row = source.check("NEW"),
        old_key = source.key("OLD"),
        new_key = source.key("NEW"),
        new_row = source.value("NEW"),
        next_version = next_version(home),
        lost = marker::LOST,
        log_row = source.log("VALUES (nullif(old_key, new_key), NULL, old_row), (new_key, new_row, CASE new_key WHEN old_key THEN old_row END)"),
    )
}
