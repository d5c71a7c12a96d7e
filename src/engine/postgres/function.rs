//! The function that a PostgreSQL table's triggers call.
//!
//! It must never fail its caller's statement, whatever DDL has done since it was made. So it has two halves:
//!
//! 1. A block that catches every error describes the change, if the table still has the columns that the function
//!    names, in types that are safe to print. It writes nothing, so it takes no subtransaction id.
//! 2. Plain inserts then log the change. If it could not be described, they log a reset instead.
//!
//! The first half keeps to PL/pgSQL's simple expressions where it can, since those start no query.
//!
//! It reads neither the table nor the log, so it needs no right to the first, and adds no conflict
//! between SERIALIZABLE transactions.

use super::catalog::{Layout, PgTable, VirtualColumn};
use super::tags;
use crate::engine::adoption::{Printing, object_name};
use crate::engine::query::quote_name;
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
    // With `row_security` off, the log's policy would fail the insert.
    format!("SET search_path = pg_catalog, pg_temp SET row_security = on{printing}{}", money_setting(table))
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

/// The same for the virtual ones among these columns, or `None` if there are none.
pub(super) fn virtual_stamp(table: &PgTable, columns: &[String]) -> Option<String> {
    let computed = table.extra.virtual_columns.iter().filter(|column| columns.contains(&column.name));
    let definitions = join(computed, ",", |column| format!("{} {}", column.name, column.sql));
    (!definitions.is_empty()).then(|| format!("-- {}", object_name(&definitions, VIRTUAL)))
}

pub(super) const VIRTUAL: &str = "virtual_columns";

/// A column's value in a form for which `to_json` runs no code of another role's.
pub(super) fn printable(row: &str, column: &Column) -> String {
    safe_to_print(format!("{row}.{}", column.quoted()), column)
}

fn safe_to_print(value: String, column: &Column) -> String {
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

/// What the function logs of an adopted table's rows.
struct Source<'a> {
    table: &'a PgTable,
    columns: Vec<&'a Column>,
    logging: &'a Logging,
}

impl Source<'_> {
    fn virtual_column(&self, column: &Column) -> Option<&VirtualColumn> {
        self.table.extra.virtual_columns.iter().find(|computed| computed.name == column.name)
    }

    fn key(&self, row: &str) -> String {
        self.table.key_json(|column| format!("to_json({})::text", printable(row, column)))
    }

    fn field(&self, row: &str, column: &Column) -> String {
        let Some(computed) = self.virtual_column(column) else { return printable(row, column) };
        let inputs = join(&computed.reads, ", ", |name| format!("{row}.{}", quote_name(name)));
        safe_to_print(format!("(SELECT {} FROM (SELECT {inputs}) inputs)", computed.sql), column)
    }

    /// At most the size of the row's JSON, found without making it.
    fn size(&self, row: &str) -> String {
        let is_long = |column: &&&Column| {
            !column.is_virtual && ["text", "character varying", "bytea"].contains(&&*column.base_type)
        };
        let lengths = self.columns.iter().filter(is_long);
        let lengths = join(lengths, "", |column| format!(" + coalesce(octet_length({row}.{}), 0)", column.quoted()));
        format!("0::bigint{lengths}")
    }

    /// Sets the variable to the row as JSON, or to no bytes if it is too large to log.
    fn assign_value(&self, variable: &str, row: &str) -> String {
        let fields = self.columns.iter().enumerate().map(|(place, column)| {
            let label = format!("{}{}:", if place == 0 { '{' } else { ',' }, serde_json::Value::from(&*column.name));
            format!(
                "\n                        {}, coalesce(to_json({}), 'null')",
                literal(&label),
                self.field(row, column)
            )
        });
        // A function takes 100 arguments at most.
        let json = join(Vec::from_iter(fields).chunks(50), " || ", |fields| format!("concat({})", fields.join(",")));
        let cap = self.logging.size_cap().map(|cap| cap.min(LARGEST_ROW));
        let capped = cap
            .map(|cap| format!("\n                    IF length({variable}) > {cap} THEN {variable} := ''; END IF;"));
        format!(
            "{variable} := CASE WHEN {} > {} THEN '' ELSE convert_to({json} || '}}', 'UTF8') END;{}",
            self.size(row),
            cap.unwrap_or(LARGEST_ROW),
            capped.unwrap_or_default(),
        )
    }

    /// Sets `fits` to whether the columns' types are safe to print.
    fn check_types(&self) -> String {
        // `coalesce` looks through a domain.
        let type_of = |name: &str| format!("pg_typeof(coalesce(NEW.{}, NULL))", quote_name(name));
        let (json, text): (Vec<&Column>, Vec<&Column>) = self
            .columns
            .iter()
            .filter(|column| !column.is_virtual)
            .partition(|column| column.printing == Printing::Json);
        let types = format!("ARRAY[{}]::oid[]", join(&json, ", ", |column| type_of(&column.name)));
        let mut others =
            join(&text, "", |column| format!(" AND {}::text = {}", type_of(&column.name), literal(&column.base_type)));
        let inputs =
            self.columns.iter().filter_map(|column| self.virtual_column(column)).flat_map(|column| &column.reads);
        others += &join(inputs, "", |name| format!(" AND {}::oid < 16384", type_of(name)));
        match are_plain(&self.columns) {
            true => format!(
                "-- Other types would print by the writer's settings.
            fits := {types}
                <@ '{{{}}}'::regtype[]::oid[]{others};",
                PLAIN_TYPES.join(", ")
            ),
            false => format!(
                "-- A type's owner can give it a cast, which must not run with this function's rights.
            types := {types};
            fits := true{others};
            IF fits AND 16384 <= ANY (types) THEN
                fits := NOT EXISTS (SELECT FROM pg_type WHERE oid = ANY (types) AND oid >= 16384 AND NOT pg_has_role(typowner, current_user, 'MEMBER'));
            END IF;"
            ),
        }
    }

    /// The statements that set the keys and the rows, and then `is_described`.
    fn describe(&self) -> String {
        let old_row =
            self.logging.old_values.then(|| format!("\n                    {}", self.assign_value("old_row", "OLD")));
        format!(
            "{}
            IF fits THEN
                IF TG_OP <> 'INSERT' THEN
                    old_key := {};{}
                END IF;
                IF TG_OP <> 'DELETE' THEN
                    new_key := {};
                    {}
                END IF;
                is_described := true;
            END IF;
            ",
            self.check_types(),
            self.key("OLD"),
            old_row.unwrap_or_default(),
            self.key("NEW"),
            self.assign_value("new_row", "NEW"),
        )
    }

    fn log(&self) -> String {
        let (home, store) = (&self.table.extra.home, literal(&self.table.store));
        let (version, codec) = (next_version(home), literal(self.table.codec_of(&self.columns)));
        let old_codec = if self.logging.old_values { &codec } else { "NULL" };
        let insert = |key: &str, codec: &str, value: &str| {
            format!(
                "INSERT INTO {home}.flowstore_log (version, store, key, slot, stamp, codec, value, old_codec, old_value, tags, changed)
            VALUES ({version}, {store}, {key}, hashtextextended({key}, hashtext({store})), statement_timestamp(),
                {codec}, {value}, {old_codec}, old_row, tags, changed);"
            )
        };
        format!(
            "IF is_described THEN
        IF new_key IS NULL OR old_key <> new_key THEN
            {}
            old_row := NULL;
        END IF;
        IF new_key IS NOT NULL THEN
            {}
        END IF;
    ELSE
        -- A row with no key has the caches start over.
        INSERT INTO {home}.flowstore_log (version, store, stamp, codec)
        VALUES ({version}, {store}, statement_timestamp(), CASE WHEN is_emptied THEN 'row' ELSE '{}' END);
    END IF;",
            insert("old_key", &codec, "NULL"),
            insert("new_key", &format!("CASE new_row WHEN '' THEN '{}' ELSE {codec} END", marker::KEY_ONLY), "new_row"),
            marker::LOST,
        )
    }
}

/// A condition: a row of this table has changed. Anyone who may call the function could put it on another.
fn check_table(table: &PgTable) -> String {
    let this = format!("{}::regclass", literal(&table.quoted));
    let is_this = match (table.extra.is_partitioned, table.extra.has_parent) {
        (false, _) => format!("TG_RELID = {this}"),
        (true, false) => format!("pg_partition_root(TG_RELID) = {this}"),
        (true, true) => format!("{this} IN (SELECT pg_partition_ancestors(TG_RELID))"),
    };
    format!("TG_LEVEL = 'ROW' AND {is_this}")
}

/// For the table's logged columns as they are now, and the tags of the generation that `logging` has.
pub(super) fn body(table: &PgTable, logging: &Logging) -> String {
    let source = Source { table, columns: table.logged_columns(logging), logging };
    let (home, store) = (&table.extra.home, literal(&table.store));
    let [log, versions, spare] =
        ["log", "version", "lastval"].map(|name| literal(&format!("{home}.flowstore_{name}")) + "::regclass");
    let save_lastval =
        format!("IF has_sequence_privilege({spare}, 'UPDATE') THEN writers_lastval := lastval(); END IF;");
    let [mut stamps, mut describe, mut if_truncated, mut after_log] = [const { String::new() }; 4];
    let mut declare = "";
    let insert = if logging.is_adopted {
        let names = Vec::from_iter(source.columns.iter().map(|column| column.name.clone()));
        stamps = join([key_stamp(table)].into_iter().chain(virtual_stamp(table, &names)), "", |stamp| stamp + "\n");
        declare = "\n    fits boolean; types oid[]; is_described boolean; is_emptied boolean;\n    old_key text; new_key text; old_row bytea; new_row bytea;";
        describe = source.describe();
        if_truncated = format!(
            "\n        ELSE\n            is_emptied := TG_OP = 'TRUNCATE' AND TG_RELID = {}::regclass;",
            literal(&table.quoted)
        );
        if table.extra.is_partitioned {
            let mark = format!("{store} || currval({versions})");
            if_truncated += &format!(
                "
            -- Truncating the table fires its partitions' triggers next, and they have nothing to add.
            IF TG_OP = 'TRUNCATE' AND current_setting('flowstore.emptied', true) <> '' THEN
                IF current_setting('flowstore.emptied') = {mark} THEN RETURN NULL; END IF;
            END IF;"
            );
            after_log = format!(
                "\n    IF is_emptied THEN PERFORM set_config('flowstore.emptied', {store} || lastval(), true); END IF;"
            );
        }
        source.log()
    } else {
        format!(
            "INSERT INTO {home}.flowstore_log (version, store, codec, tags, changed)\n    VALUES ({}, {store}, '{}', tags, changed);",
            next_version(home),
            marker::TAGS
        )
    };
    format!(
        "
#variable_conflict use_column
{stamps}DECLARE
    can_log boolean; changed boolean[]; tags bigint[]; writers_lastval bigint;{declare}
BEGIN
    BEGIN
        can_log := has_table_privilege({log}, 'INSERT') AND has_sequence_privilege({versions}, 'USAGE, UPDATE');
        IF {is_ours} THEN
            {describe}{tags}{if_truncated}
        END IF;
        -- Last, since it fails in a session that has drawn no number.
        {save_lastval}
    EXCEPTION WHEN OTHERS THEN
        BEGIN
            {save_lastval}
        EXCEPTION WHEN OTHERS THEN
        END;
    END;
    IF can_log IS NOT TRUE THEN RETURN NULL; END IF;

    {insert}{after_log}

    -- Drawing versions has changed what `lastval()` gives. The last call clears the number for others.
    IF writers_lastval IS NOT NULL THEN
        writers_lastval := nextval({spare}) * 0 + setval({spare}, writers_lastval) * 0 + setval({spare}, 0, false);
    END IF;
    RETURN NULL;
END
",
        is_ours = check_table(table),
        tags = logging.generation.as_ref().map(tags::assignments).unwrap_or_default(),
    )
}
