//! A PostgreSQL table's triggers: making them, and telling whether they are whole.

use sqlx::{PgConnection, Postgres};

use super::catalog::PgTable;
use super::function;
use super::function::literal;
use crate::Result;
use crate::codec::row;
use crate::engine::adoption::object_name;
use crate::engine::query::quote_name;
use crate::engine::{Home, Logging, Query, Repair, Triggers, join};

struct Trigger {
    role: &'static str,
    events: &'static str,
    transition_tables: &'static str,
    /// As `pg_trigger` has them. An odd type is a row trigger.
    tgtype: i64,
    tgenabled: &'static str,
}

const TRUNCATE: Trigger =
    Trigger { role: "truncate", events: "TRUNCATE", transition_tables: "", tgtype: 32, tgenabled: "A" };
const ROWS: Trigger =
    Trigger { role: "rows", events: "INSERT OR UPDATE OR DELETE", transition_tables: "", tgtype: 29, tgenabled: "A" };

const BY_ROW: &[Trigger] = &[ROWS, TRUNCATE];

/// Far cheaper for many rows. Logical replication fires no statement trigger, so it keeps the row trigger.
const BY_STATEMENT: &[Trigger] = &[
    Trigger { role: "insert", events: "INSERT", transition_tables: "NEW TABLE AS changed", tgtype: 4, tgenabled: "O" },
    Trigger { role: "delete", events: "DELETE", transition_tables: "OLD TABLE AS changed", tgtype: 8, tgenabled: "O" },
    Trigger {
        role: "update",
        events: "UPDATE",
        transition_tables: "OLD TABLE AS old_rows NEW TABLE AS changed",
        tgtype: 16,
        tgenabled: "O",
    },
    Trigger { tgenabled: "R", ..ROWS },
    TRUNCATE,
];

/// Transition tables do not pair a row's old value with its new one.
fn is_by_statement(table: &PgTable, logging: &Logging) -> bool {
    !table.extra.needs_row_trigger && !logging.old_values
}

fn wanted(table: &PgTable, logging: &Logging) -> &'static [Trigger] {
    if is_by_statement(table, logging) { BY_STATEMENT } else { BY_ROW }
}

pub(super) fn dollar_quoted(body: &str) -> String {
    let mut tag = "$body$".to_owned();
    while body.contains(&tag) {
        tag.insert(1, '_');
    }
    format!("{tag}{body}{tag}")
}

pub(super) fn capture_sql(table: &PgTable, logging: &Logging, repair: Repair) -> String {
    let (home, target) = (&table.extra.home, &table.quoted);
    let function = format!("{home}.{}()", object_name(&table.store, "capture"));
    let create_function = format!(
        "-- It runs with its owner's rights, so that the table's writers need no new grants.
CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    {}
    AS {};
REVOKE ALL ON FUNCTION {function} FROM PUBLIC;\n",
        function::settings(table, logging),
        dollar_quoted(&function::body(table, logging, is_by_statement(table, logging))),
    );
    // A restore may be about to create the lost triggers under their old names.
    let suffix = if repair == Repair::Lost { format!("_{:08x}", fastrand::u32(..)) } else { String::new() };
    let create_triggers = join(wanted(table, logging), "", |trigger| {
        // Triggers fire in the order of their names, and these should see a change before others add to it.
        let name = quote_name(&format!("0_flowstore_{}{suffix}", trigger.role));
        let how = match trigger.transition_tables {
            "" if trigger.tgtype % 2 == 1 => " FOR EACH ROW".to_owned(),
            "" => String::new(),
            tables => format!(" REFERENCING {tables}"),
        };
        let enable = match trigger.tgenabled {
            "A" => format!("ALTER TABLE {target} ENABLE ALWAYS TRIGGER {name};\n"),
            "R" => format!("ALTER TABLE {target} ENABLE REPLICA TRIGGER {name};\n"),
            _ => String::new(),
        };
        format!(
            "CREATE TRIGGER {name} AFTER {} ON {target}{how}\n    EXECUTE FUNCTION {function};\n{enable}",
            trigger.events
        )
    });
    match repair {
        Repair::Function => create_function,
        Repair::Whole | Repair::Firing | Repair::Lost => {
            undo_sql(home, &table.store) + &create_function + &create_triggers
        }
    }
}

pub(super) fn undo_sql(home: &Home, store: &str) -> String {
    // Only format 1 made the second function.
    let [capture, json] = ["capture", "json"].map(|role| object_name(store, role));
    format!("DROP FUNCTION IF EXISTS {home}.{capture}(), {home}.{json}(anyelement) CASCADE;\n")
}

const FUNCTION: &str = "
    SELECT f.oid::bigint, prosrc, coalesce(has_function_privilege('public', f.oid, 'EXECUTE'), false)::int,
        (SELECT bool_and(CASE relkind WHEN 'S' THEN has_sequence_privilege(proowner, c.oid, 'USAGE, UPDATE')
                                      ELSE has_table_privilege(proowner, c.oid, 'INSERT') END)
         FROM pg_class c WHERE relnamespace = pronamespace AND relname IN ('flowstore_log', 'flowstore_version'))::int
    FROM pg_proc f WHERE proname = $1::name AND pronamespace::regnamespace::text = $2";

/// The function's triggers on the table, and on its partitions.
const TRIGGERS: &str = "
    WITH RECURSIVE tree (id) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
    SELECT tgname::text, tgtype::int, tgenabled::text, (id = to_regclass($1))::int
    FROM tree JOIN pg_trigger ON tgrelid = id WHERE tgfoid = $2::oid ORDER BY tgtype";

/// Gives a row if logical replication writes the table or a partition.
const IS_SUBSCRIBED: &str = "
    WITH RECURSIVE tree (id) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
    SELECT 1 FROM tree JOIN pg_subscription_rel ON srrelid = id LIMIT 1";

pub(super) async fn examine(connection: &mut PgConnection, table: &PgTable, logging: &Logging) -> Result<Triggers> {
    let (home, name) = (&table.extra.home, object_name(&table.store, "capture"));
    let found = Query::new(FUNCTION).bind(&*name).bind(&*home.schema).optional::<Postgres>(connection).await?;
    let Some(mut function) = found else {
        return Ok(Triggers::Damaged(format!("the triggers' function {name} is missing"), Repair::Lost));
    };
    let (oid, source, is_public) = (function.int()?, function.text()?, function.flag()?);
    if function.optional_int()? != Some(1) {
        return Ok(Triggers::Damaged(
            format!("the owner of the function {name} may not write flowstore_log"),
            Repair::Whole,
        ));
    }
    let (mut on_table, mut on_partitions) = (Vec::new(), Vec::new());
    for mut row in Query::new(TRIGGERS).bind(&*table.quoted).bind(oid).all::<Postgres>(connection).await? {
        let (name, tgtype, tgenabled) = (row.text()?, row.int()?, row.text()?);
        if tgenabled == "D" {
            return Ok(Triggers::Disabled(format!("the trigger {name} is disabled")));
        }
        if row.flag()? { &mut on_table } else { &mut on_partitions }.push((tgtype, tgenabled));
    }
    let are = |wanted: &[Trigger]| {
        on_table
            .iter()
            .map(|(tgtype, tgenabled)| (*tgtype, &**tgenabled))
            .eq(wanted.iter().map(|one| (one.tgtype, one.tgenabled)))
    };
    let wanted = wanted(table, logging);
    let damaged = |why: &str, repair| Ok(Triggers::Damaged(why.into(), repair));
    // As `ENABLE TRIGGER USER` leaves them after a bulk load. They fire for every session but a replica's.
    let are_enabled_anew = on_table.iter().map(|(tgtype, _)| *tgtype).eq(wanted.iter().map(|one| one.tgtype))
        && on_table.iter().chain(&on_partitions).all(|(_, tgenabled)| tgenabled == "O")
        && Query::new(IS_SUBSCRIBED).bind(&*table.quoted).optional::<Postgres>(connection).await?.is_none();
    let are_as_made = (are(wanted) || are(BY_ROW)) && on_partitions.iter().all(|(_, tgenabled)| tgenabled == "A");
    if !are_as_made && !are_enabled_anew {
        return match on_table.len() {
            0 => damaged("its triggers are missing, as after the table is made again", Repair::Lost),
            _ if are(BY_STATEMENT) => {
                damaged("it has become a partition, or changed so that it needs other triggers", Repair::Whole)
            }
            _ => damaged("a trigger 0_flowstore_… is missing, or was enabled in another way", Repair::Whole),
        };
    }
    if !source.contains(&function::key_stamp(table)) {
        return damaged("its primary key has changed", Repair::Whole);
    }
    if !source.contains(&format!("INTO {home}.flowstore_log")) {
        return damaged("flowstore's tables have moved to another schema", Repair::Whole);
    }
    // Format 1's function has no `slot`, and comes with a second one that must go.
    Ok(if are_enabled_anew {
        Triggers::Outdated(Repair::Firing)
    } else if !are(wanted) || logging.is_of_format_1() {
        Triggers::Outdated(Repair::Whole)
    } else if is_public
        || table.extra.lacks_lc_monetary
        || source != function::body(table, logging, is_by_statement(table, logging))
    {
        Triggers::Outdated(Repair::Function)
    } else {
        Triggers::Current
    })
}

/// Whether the function is the one that would be made now for the columns that it was made for. If not, its check
/// of those columns may fail, and it then logs resets.
pub(super) async fn logs_keys(connection: &mut PgConnection, table: &PgTable, logging: &Logging) -> Result<bool> {
    if logging.is_of_format_1() {
        return Ok(true);
    }
    let (home, name) = (&table.extra.home, object_name(&table.store, "capture"));
    let found = Query::new(FUNCTION).bind(&*name).bind(&*home.schema).optional::<Postgres>(connection).await?;
    let Some(mut function) = found else { return Ok(false) };
    let (_oid, source) = (function.int()?, function.text()?);
    let as_made = Logging { wanted: Some(logging.logged.iter().cloned().collect()), ..logging.clone() };
    // The codec also tells whether the table has other columns.
    let any_codec = |source: &str| source.replace(&literal(row::PARTIAL), &literal(row::NAME));
    let is_it = |by_statement| any_codec(&function::body(table, &as_made, by_statement)) == any_codec(&source);
    Ok(is_it(true) || is_it(false))
}

pub(super) fn reset_sql(home: &Home, store: &str, codec: &str) -> String {
    let (version, store) = (function::next_version(home), literal(store));
    format!("INSERT INTO {home}.flowstore_log (version, store, codec) VALUES ({version}, {store}, '{codec}');\n")
}
