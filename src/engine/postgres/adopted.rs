//! PostgreSQL's statements for adopted tables. Rows travel as JSON, and the server converts them.

use futures::future::BoxFuture;
use sqlx::{PgConnection, Postgres};

use super::catalog::{Layout, PgTable};
use super::function::{are_plain, literal, printable, record};
use super::{TAKE_UPKEEP_LOCK, THIS_TRANSACTION, catalog, setup, spellings, tags, triggers, versions};
use crate::engine::adoption::Printing;
use crate::engine::{
    Apart, Capture, Column, Fields, Generation, Home, Logging, PAGE, Put, Query, Repair, RowSecurity, Triggers, join,
};
use crate::model::{Footprint, Tag};
use crate::{Result, Version};

/// The rows as the relation `input`, and the parameter `$1` that it reads.
fn input<'a>(columns: impl IntoIterator<Item = &'a Column>, rows: &[Fields]) -> (String, String) {
    let columns: Vec<&Column> = columns.into_iter().collect();
    let given = join(&columns, ", ", |column| format!("{} {}", column.quoted(), given_type(column)));
    let typed =
        join(&columns, ", ", |column| format!("{}::{} AS {}", in_utc(column), column.sql_type, column.quoted()));
    // The planner takes a set for 100 rows, and might scan a small table for one key.
    let (function, json) = match rows {
        [only] => ("json_to_record", serde_json::to_string(only)),
        _ => ("json_to_recordset", serde_json::to_string(rows)),
    };
    (format!("(SELECT {typed} FROM {function}($1::json) AS given ({given})) AS input"), json.unwrap_or_default())
}

const ZONELESS: &str = "timestamp without time zone";

/// JSON comes as text: read as part of the record, `null` would be SQL's NULL, and `\u0000` an error.
fn given_type(column: &Column) -> &str {
    match column {
        _ if column.is_json() || column.base_type == ZONELESS => "text",
        _ if column.is_json_array() => "text[]",
        _ => &column.sql_type,
    }
}

/// A timestamp with no zone reads as UTC, and the server would just drop a given one's offset.
fn in_utc(column: &Column) -> String {
    match column.quoted() {
        name if column.base_type == ZONELESS => format!(
            "CASE WHEN {name} ~ 'T.*[+-][0-9][0-9]:[0-9][0-9]$' THEN {name}::timestamptz AT TIME ZONE 'UTC' \
             ELSE {name}::timestamp END"
        ),
        name => name,
    }
}

/// A domain over an enum has no operators of its own. The cast costs nothing, and keeps the index.
fn comparable(column: &Column, row: &str) -> String {
    match format!("{row}.{}", column.quoted()) {
        value if column.sql_type == column.base_type => value,
        value => format!("{value}::{}", column.base_type),
    }
}

fn key_of(table: &PgTable, row: &str) -> String {
    join(&table.key, ", ", |column| comparable(column, row))
}

/// Prints `value`, which is made of these columns.
fn to_json(table: &PgTable, columns: &[&Column], value: &str) -> String {
    match are_plain(columns) {
        true => format!("pg_catalog.to_json({value})::text"),
        false => format!("{}.flowstore_json({value})", table.extra.home),
    }
}

fn key_and_row(table: &PgTable, columns: &[&Column]) -> String {
    let key = table.key_json(|column| to_json(table, &[column], &printable("t", column)));
    format!("{key}, (SELECT {} FROM {})", to_json(table, columns, "r.*"), record("t", columns))
}

/// A connection's role can change, and a hidden row must not read as absent.
fn if_hidden(table: &PgTable) -> String {
    match table.row_security {
        RowSecurity::Off => String::new(),
        _ => format!("UNION ALL SELECT NULL, NULL, NULL WHERE row_security_active({})", literal(&table.quoted)),
    }
}

fn select_from(table: &PgTable, columns: &[&Column], source: &str) -> String {
    select_with(table, columns, source, &versions::of_found(table))
}

fn select_with(table: &PgTable, columns: &[&Column], source: &str, version: &str) -> String {
    format!(
        "WITH found (key, json) AS MATERIALIZED (SELECT {} FROM {source})
         SELECT key, json, {version} FROM found {}",
        key_and_row(table, columns),
        if_hidden(table),
    )
}

/// `column = source.column`, unless the column reads as that already. Some things read alike that are stored
/// differently, such as NULL and a JSON `null`, or arrays with other bounds.
fn assign(table: &PgTable, column: &Column, source: &str) -> String {
    let reads_as = |row: &str| to_json(table, &[column], &printable(row, column));
    // An array, or a type of the user's own. Only the names of those have a schema.
    let may_have_parts = !column.is_exact && column.printing != Printing::Text && column.base_type.contains(['[', '.']);
    match column.quoted() {
        name if column.is_json() && !column.not_null => {
            format!("{name} = coalesce({source}.{name}, CASE t.{name}::text WHEN 'null' THEN t.{name} END)")
        }
        name if may_have_parts => {
            format!(
                "{name} = CASE WHEN {} = {} THEN t.{name} ELSE {source}.{name} END",
                reads_as("t"),
                reads_as(source)
            )
        }
        name => format!("{name} = {source}.{name}"),
    }
}

/// A statement about the rows `t` that have these keys.
fn for_keys(table: &PgTable, keys: &[Fields], sql: impl Fn(&str) -> String) -> Query {
    let (input, json) = input(&table.key, keys);
    let rows = format!(
        "{} t WHERE ({}) IN (SELECT {} FROM {input})",
        table.quoted,
        key_of(table, "t"),
        key_of(table, "input")
    );
    Query::new(sql(&rows)).bind(json)
}

fn lock_in_order(table: &PgTable, rows: &str) -> String {
    format!("SELECT {0} FROM {rows} ORDER BY {0} FOR NO KEY UPDATE", key_of(table, "t"))
}

/// A condition on the row `t` that first locks the rows of all these keys, in key order, whatever
/// order the plan takes them in.
fn once_locked(table: &PgTable, input: &str) -> String {
    let key = key_of(table, "t");
    let rows = format!("{} t WHERE ({key}) IN (SELECT {} FROM {input})", table.quoted, key_of(table, "input"));
    // The count runs the look-up to its end before any row passes.
    format!(
        "({key}) IN (WITH locked AS MATERIALIZED ({}) SELECT * FROM locked WHERE (SELECT count(*) FROM locked) > 0)",
        lock_in_order(table, &rows)
    )
}

impl Capture for Postgres {
    type Extra = Layout;

    const IS_LISTED: &str = "= ANY ($1)";
    const TABLES: &str = "
        SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND NOT relispartition AND NOT starts_with(relname, 'flowstore_')
            AND nspname <> 'information_schema' AND NOT starts_with(nspname, 'pg_') AND has_schema_privilege(n.oid, 'USAGE')
        ORDER BY 1";

    const WRONG_GRANT: Option<&str> = Some(
        "SELECT format('the role %s can read more of it in flowstore_log than in the table', r.name)
         FROM pg_class log, (SELECT rolname FROM pg_roles WHERE oid >= 16384 UNION ALL SELECT 'public') r (name)
         WHERE log.oid = 'flowstore_log'::regclass AND CASE
             WHEN NOT has_table_privilege(r.name, log.oid, CASE WHEN relrowsecurity THEN 'TRIGGER' ELSE 'SELECT, UPDATE, TRIGGER' END) THEN false
             WHEN r.name = 'public' OR r.name NOT IN (SELECT rolname FROM pg_roles WHERE pg_has_role(oid, relowner, 'USAGE'))
                 THEN flowstore_access(r.name, flowstore_table($1, log.oid)) < 2 END
         UNION ALL SELECT format('PUBLIC has lost its grant on %s', name)
         FROM unnest('{flowstore_changes, flowstore_keys, flowstore_salts, flowstore_lastval}'::text[]) name
         WHERE NOT has_table_privilege('public', name, CASE name WHEN 'flowstore_lastval' THEN 'UPDATE' ELSE 'SELECT' END)
         LIMIT 1",
    );

    const LOGS_IN_ORDER: bool = false;
    const PREFERS_PLAIN_PUTS: bool = true;

    fn script_head() -> String {
        format!(
            "-- Run this in one transaction. It fails if a table stays locked, so that writers do not queue behind it.\n\
             SET LOCAL lock_timeout = '2s';\n\
             -- The upkeep lock. A repair that is under way would otherwise write over what this does.\n\
             DO 'BEGIN PERFORM {TAKE_UPKEEP_LOCK}; END';\n"
        )
    }

    fn keeps_writers_out(repair: Option<Repair>) -> bool {
        matches!(repair, Some(Repair::Whole | Repair::Firing | Repair::Lost))
    }

    fn table_of(home: &Home, store: &str) -> String {
        let is_qualified = store.split('"').step_by(2).any(|unquoted| unquoted.contains('.'));
        if is_qualified { store.to_owned() } else { format!("{home}.{store}") }
    }

    fn describe<'a>(
        connection: &'a mut PgConnection,
        home: &'a Home,
        table: &'a str,
    ) -> BoxFuture<'a, Result<Option<PgTable>>> {
        Box::pin(catalog::describe(connection, home, table))
    }

    fn examine<'a>(
        connection: &'a mut PgConnection,
        table: &'a PgTable,
        logging: &'a Logging,
    ) -> BoxFuture<'a, Result<Triggers>> {
        Box::pin(triggers::examine(connection, table, logging))
    }

    fn set_up_sql(home: &Home, is_upgrade: bool) -> String {
        setup::unless_done(home, is_upgrade)
    }

    fn guard_sql(home: &Home) -> String {
        let call = format!(" BEGIN PERFORM {home}.flowstore_guard({}); END ", literal(&home.schema));
        format!("DO {};\n", triggers::dollar_quoted(&call))
    }

    fn hold_sql(table: &PgTable, repair: Option<Repair>) -> String {
        // A role whose DDL is going to be refused keeps nobody waiting for that.
        let mode = match repair.filter(|_| table.may_repair && table.extra.may_lock) {
            None | Some(Repair::Function) => "ROW EXCLUSIVE",
            Some(Repair::Lost) => "SHARE ROW EXCLUSIVE",
            Some(Repair::Whole | Repair::Firing) => "ACCESS EXCLUSIVE",
        };
        format!("LOCK TABLE {} IN {mode} MODE", table.quoted)
    }

    fn capture_sql(table: &PgTable, logging: &Logging, repair: Repair) -> String {
        triggers::capture_sql(table, logging, repair)
    }

    fn undo_sql(home: &Home, store: &str, forget: &str) -> String {
        let drop = triggers::undo_sql(home, store);
        let block = format!(
            "\nBEGIN\nIF to_regclass({}) IS NULL THEN\n{drop}RETURN;\nEND IF;\n{}{forget}PERFORM {home}.flowstore_guard({});\nEND\n",
            literal(&format!("{home}.flowstore_log")),
            triggers::erase_sql(home, store, "true", &drop),
            literal(&home.schema),
        );
        format!("DO {};\n", triggers::dollar_quoted(&block))
    }

    fn erase_sql(home: &Home, store: &str, condition: &str, locking: &str) -> String {
        triggers::erase_sql(home, store, condition, locking)
    }

    fn logs_others_sql(columns: &str) -> String {
        format!("NOT (settings::jsonb -> 'logged') || coalesce(settings::jsonb -> 'former', '[]') <@ {columns}")
    }

    fn refuse_sql(condition: &str, message: &str) -> String {
        let block =
            format!(" BEGIN IF {condition} THEN\n    RAISE USING MESSAGE = {};\nEND IF; END ", literal(message));
        format!("DO {};\n", triggers::dollar_quoted(&block))
    }

    fn reset_sql(home: &Home, store: &str, codec: &str) -> String {
        triggers::reset_sql(home, store, codec)
    }

    fn access_sql(home: &Home, name: &str) -> String {
        format!(
            "coalesce({home}.flowstore_access(current_user, {home}.flowstore_table({name}, {})), 0)",
            literal(&format!("{home}.flowstore_log"))
        )
    }

    fn indexes_sql(home: &Home, name: &str) -> String {
        format!(
            "(SELECT concat(ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = relation AND indisvalid ORDER BY 1),
                            ARRAY(SELECT oid FROM pg_constraint WHERE conrelid = relation AND contype = 'f' ORDER BY 1))
              FROM (SELECT {home}.flowstore_table({name}, {}) OFFSET 0) found (relation))",
            literal(&format!("{home}.flowstore_log"))
        )
    }

    fn tag_sql(generation: &Generation, column: &Column, value: &str) -> String {
        tags::tag_sql(generation.seed, column.hashes_as.as_deref().unwrap_or_default(), value)
    }

    fn read_tag(text: &str) -> Option<Tag> {
        text.parse().ok()
    }

    fn read_footprint(text: &str) -> Option<Footprint> {
        tags::read_footprint(text)
    }

    fn literal(text: &str) -> String {
        literal(text)
    }

    fn select(table: &PgTable, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        vec![for_keys(table, keys, |rows| select_from(table, columns, rows))]
    }

    fn select_locked(table: &PgTable, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        let version = format!(
            "CASE WHEN current_setting('transaction_isolation') <> 'serializable' THEN {} END",
            versions::of_found(table),
        );
        vec![for_keys(table, keys, |rows| select_with(table, columns, rows, &version))]
    }

    fn versions_apart(table: &PgTable, keys: &[Fields], found: Vec<String>) -> Option<Apart> {
        if !table.extra.may_read_xmin {
            return None;
        }
        // Under one snapshot, a row that is no older than the transaction is its own.
        let any_written = for_keys(table, keys, |rows| format!("SELECT FROM {rows} AND age(t.xmin) <= 0 LIMIT 1"));
        let versions = format!(
            "WITH found (key) AS MATERIALIZED (SELECT unnest($1)) SELECT {} FROM found",
            versions::of_found(table)
        );
        Some(Apart { any_written, versions: Query::new(versions).bind(found) })
    }

    fn select_values(table: &PgTable, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        vec![for_keys(table, keys, |rows| format!("SELECT {}, 0 FROM {rows}", key_and_row(table, columns)))]
    }

    fn page(table: &PgTable, columns: &[&Column], after: Option<&Fields>) -> Query {
        let key = key_of(table, "t");
        let page = |condition: &str| {
            select_from(table, columns, &format!("{} t {condition} ORDER BY {key} LIMIT {PAGE}", table.quoted))
        };
        let Some(after) = after else { return Query::new(page("")) };
        let (input, json) = input(&table.key, std::slice::from_ref(after));
        let bounds = join(&table.key, ", ", |column| format!("(SELECT {} FROM {input})", comparable(column, "input")));
        Query::new(page(&format!("WHERE ({key}) > ({bounds})"))).bind(json)
    }

    fn scan(table: &PgTable, columns: &[&Column]) -> Query {
        Query::new(format!("SELECT {}, 0 FROM {} t {}", key_and_row(table, columns), table.quoted, if_hidden(table)))
    }

    fn any_rewritten(home: &Home, stores: Vec<String>) -> Option<Query> {
        (!stores.is_empty()).then(|| super::reads::any_rewritten(home, stores))
    }

    fn next_changes(table: &PgTable, changes: &[(&str, Version)]) -> Query {
        let (keys, versions): (Vec<_>, Vec<_>) =
            changes.iter().map(|(key, version)| ((*key).to_owned(), version.to_string())).unzip();
        let home = &table.extra.home;
        let change = |version: &str| {
            format!(
                "{home}.flowstore_keys WHERE slot = hashtextextended(given.key COLLATE \"C\", hashtext($1 COLLATE \"C\"))
                 AND version = {version} AND store = $1 LIMIT 1"
            )
        };
        let sql = format!(
            "SELECT given.version, next.*, 0 FROM unnest($2, $3::bigint[]) AS given (key, version),
             LATERAL (SELECT next_version FROM {}) this, LATERAL (SELECT old_codec, old_value FROM {}) next",
            change("given.version"),
            change("this.next_version"),
        );
        Query::new(sql).bind(&*table.store).bind(keys).bind(versions)
    }

    fn sorts_by_bytes(column: &Column) -> bool {
        ["uuid", "bytea"].contains(&&*column.base_type)
    }

    fn key_type_admits(column: &Column, json: &str) -> bool {
        let fits = |bits: u32| json.parse::<i128>().map_or(true, |number| matches!(number >> (bits - 1), 0 | -1));
        match &*column.base_type {
            "smallint" => fits(16),
            "integer" => fits(32),
            "bigint" => fits(64),
            _ => {
                !json.contains("\\u0000") || serde_json::from_str::<String>(json).is_ok_and(|text| !text.contains('\0'))
            }
        }
    }

    fn only_match(column: &Column, json: &str) -> Option<String> {
        spellings::only_match(column, json)
    }

    fn convert(columns: &[&Column], value: &Fields) -> Option<Query> {
        let (input, json) = input(columns.iter().copied(), std::slice::from_ref(value));
        Some(Query::new(format!("SELECT num_nulls(input.*) FROM {input}")).bind(json))
    }

    fn select_group(table: &PgTable, columns: &[&Column], by: &[&Column], spellings: &[Fields]) -> Query {
        let (input, json) = input(by.iter().copied(), spellings);
        let is = if spellings.len() == 1 { "=" } else { "IN" };
        let has_value = join(by, " AND ", |column| {
            format!("{} {is} (SELECT {} FROM {input})", comparable(column, "t"), comparable(column, "input"))
        });
        let sql = format!(
            "(SELECT {}, 0 FROM {} t WHERE {has_value} ORDER BY {}) {}",
            key_and_row(table, columns),
            table.quoted,
            key_of(table, "t"),
            if_hidden(table),
        );
        Query::new(sql).bind(json)
    }

    fn lock_rows(table: &PgTable, keys: &[Fields]) -> Vec<Query> {
        // A key whose row is absent, or goes while its lock is awaited, gets a placeholder to lock.
        let (input, home) = (input(&table.key, keys).0, &table.extra.home);
        let json = to_json(table, &table.key.iter().collect::<Vec<_>>(), "r.*");
        let json = format!("SELECT {json} FROM {}", record("absent", &table.key.iter().collect::<Vec<_>>()));
        let folded = join(&table.key, ", ", spellings::folded);
        let salt = format!("(SELECT salt FROM {home}.flowstore_salts WHERE name = $2)");
        let absent = for_keys(table, keys, |rows| {
            format!(
                "WITH locked AS ({}) INSERT INTO {home}.flowstore_entries AS e (store, key, version, codec, removed_in)
                 SELECT DISTINCT $2, concat('lock ', encode(sha256({salt} || convert_to(({json}), 'UTF8')), 'hex')), 0, '', {THIS_TRANSACTION}
                 FROM (SELECT {folded} FROM (SELECT * FROM {input} EXCEPT SELECT * FROM locked) AS given) AS absent ORDER BY 2
                 ON CONFLICT (store, key) DO UPDATE SET version = e.version",
                lock_in_order(table, rows),
            )
        });
        // A batch must not wait here for a row that was inserted since, which is out of order.
        let wait = if keys.len() > 1 { "SKIP LOCKED" } else { "" };
        vec![absent.bind(&*table.store), for_keys(table, keys, |rows| format!("{} {wait}", lock_in_order(table, rows)))]
    }

    fn lock_in_order(table: &PgTable, keys: &[Fields]) -> Vec<Query> {
        vec![for_keys(table, keys, |rows| lock_in_order(table, rows))]
    }

    fn unfit_session(table: &PgTable, rows: &[Fields]) -> Option<Query> {
        let name = table.extra.money.iter().find(|name| rows.iter().any(|row| row.contains_key(*name)))?;
        let sql = "SELECT format('the column %I holds money as lc_monetary %L spells it, and this session has %L: set it back', \
                   $1, $2, setting) FROM current_setting('lc_monetary') AS setting WHERE setting <> $2";
        Some(Query::new(sql).bind(&**name).bind(&*table.extra.lc_monetary))
    }

    fn put(table: &PgTable, returned: &[&Column], rows: &[Fields], how: Put) -> Vec<Query> {
        let (target, columns) = (&table.quoted, rows.first().map(|row| table.columns_of(row)).unwrap_or_default());
        let returning = match returned {
            [] => String::new(),
            _ => format!("RETURNING {}, 0", key_and_row(table, returned)),
        };
        if columns.is_empty() {
            return vec![Query::new(format!("INSERT INTO {target} AS t DEFAULT VALUES {returning}"))];
        }
        let (input, json) = input(columns.iter().copied(), rows);
        let (names, key) = (join(&columns, ", ", |column| column.quoted()), join(&table.key, ", ", Column::quoted));
        let insert = format!("INSERT INTO {target} AS t ({names}) OVERRIDING SYSTEM VALUE SELECT * FROM {input}");
        let changes = |source: &str| {
            let changed = columns.iter().filter(|column| !table.is_key(column));
            join(changed, ", ", |column| assign(table, column, source))
        };
        let same_key = format!("({}) = ({})", key_of(table, "t"), key_of(table, "input"));
        let if_new = format!("WHERE NOT EXISTS (SELECT FROM {target} t WHERE {same_key}) ON CONFLICT ({key})");
        let queries = match how {
            Put::Insert => vec![format!("{insert} {returning}")],
            Put::IfAbsent => vec![format!("{insert} ON CONFLICT ({key}) DO NOTHING {returning}")],
            Put::Update => {
                vec![format!("UPDATE {target} t SET {} FROM {input} WHERE {same_key} {returning}", changes("input"))]
            }
            Put::Upsert | Put::UpsertUnlessRaced if changes("input").is_empty() => {
                vec![
                    format!("{insert} {if_new} DO NOTHING"),
                    format!("SELECT {}, 0 FROM {target} t, {input} WHERE {same_key}", key_and_row(table, returned)),
                ]
            }
            Put::Upsert | Put::UpsertUnlessRaced => {
                let locked = if rows.len() > 1 { once_locked(table, &input) } else { "true".into() };
                let if_raced =
                    if how == Put::Upsert { format!("UPDATE SET {}", changes("excluded")) } else { "NOTHING".into() };
                let aliases = join(0..table.key.len(), ", ", |place| format!("k{place}"));
                vec![format!(
                    "WITH updated (key, json, version, {aliases}) AS (
                         UPDATE {target} t SET {} FROM {input} WHERE {same_key} AND {locked} {returning}, {}),
                     inserted AS (
                         {insert} WHERE NOT EXISTS (SELECT FROM updated WHERE ({}) = ({}))
                         ON CONFLICT ({key}) DO {if_raced} {returning})
                     SELECT key, json, version FROM updated UNION ALL SELECT * FROM inserted",
                    changes("input"),
                    key_of(table, "t"),
                    join(0..table.key.len(), ", ", |place| format!("updated.k{place}")),
                    key_of(table, "input"),
                )]
            }
        };
        queries.into_iter().map(|sql| Query::new(sql).bind(&*json)).collect()
    }

    fn delete(table: &PgTable, keys: &[Fields]) -> Vec<Query> {
        if keys.len() == 1 {
            return vec![for_keys(table, keys, |rows| format!("DELETE FROM {rows}"))];
        }
        let (input, json) = input(&table.key, keys);
        vec![Query::new(format!("DELETE FROM {} t WHERE {}", table.quoted, once_locked(table, &input))).bind(json)]
    }
}
