//! A PostgreSQL table's triggers: making them, and telling whether they are whole.

use sqlx::{PgConnection, Postgres};

use super::catalog::PgTable;
use super::function;
use super::function::literal;
use crate::Result;
use crate::codec::row;
use crate::engine::adoption::object_name;
use crate::engine::query::quote_name;
use crate::engine::{Home, Logging, Query, Repair, Triggers};

/// The bits of `pg_trigger.tgtype`.
const ROW: i64 = 1;
const WRITES: [i64; 3] = [4, 8, 16];
const TRUNCATE: i64 = 32;
const EVERY_ROW: i64 = ROW | WRITES[0] | WRITES[1] | WRITES[2];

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
    let mut create_function = format!(
        "-- It runs with its owner's rights, so that the table's writers need no new grants.
CREATE OR REPLACE FUNCTION {function} RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
    {}
    AS {};
REVOKE ALL ON FUNCTION {function} FROM PUBLIC;\n",
        function::settings(table, logging),
        dollar_quoted(&function::body(table, logging)),
    );
    if table.extra.is_partitioned {
        let grant = format!(
            " BEGIN\n-- Whoever adds a partition copies the row trigger to it.\n\
             EXECUTE {} || (SELECT string_agg(DISTINCT relowner::regrole::text, ', ')\n    \
             FROM pg_partition_tree({}) JOIN pg_class ON oid = relid WHERE NOT isleaf);\nEND ",
            literal(&format!("GRANT EXECUTE ON FUNCTION {function} TO ")),
            literal(target),
        );
        create_function += &format!("DO {};\n", dollar_quoted(&grant));
    }
    // A restore may be about to create the lost triggers under their old names.
    let suffix = if repair == Repair::Lost { format!("_{:08x}", fastrand::u32(..)) } else { String::new() };
    // Triggers fire in the order of their names, and these should see a change before others add to it.
    // A table may also have its parent's, and those of a name that it had before.
    let [rows, truncate] =
        ["rows", "truncate"].map(|role| quote_name(&format!("0_{}{suffix}", object_name(&table.store, role))));
    let create = |name: &str, events: &str, on: &str, each: &str| {
        format!(
            "CREATE TRIGGER {name} AFTER {events} ON {on} FOR EACH {each}\n    EXECUTE FUNCTION {function};\n\
             ALTER TABLE {on} ENABLE ALWAYS TRIGGER {name};\n"
        )
    };
    let mut create_triggers = create(&rows, "INSERT OR UPDATE OR DELETE", target, "ROW")
        + &create(&truncate, "TRUNCATE", target, "STATEMENT");
    if table.extra.is_partitioned {
        // A partition inherits only row triggers.
        let template =
            literal(&create(&truncate, "TRUNCATE", "\u{1}", "STATEMENT").replace('%', "%%").replace('\u{1}', "%1$s"));
        let each = format!(
            " DECLARE part regclass; BEGIN\nFOR part IN SELECT relid FROM pg_partition_tree({}) WHERE level > 0 LOOP\n\
             EXECUTE format({template}, part);\nEND LOOP; END ",
            literal(target)
        );
        create_triggers += &format!("DO {};\n", dollar_quoted(&each));
    }
    match repair {
        Repair::Function => create_function,
        Repair::Whole | Repair::Firing | Repair::Lost => {
            erase_if_replaced(table) + &undo_sql(home, &table.store) + &create_function + &create_triggers
        }
    }
}

/// The triggers open the store's log rows to the table's readers. So those of an earlier table of this name go first.
fn erase_if_replaced(table: &PgTable) -> String {
    let (home, store) = (&table.extra.home, literal(&table.store));
    let [schema, target, log] = [&*home.schema, &table.quoted, &format!("{home}.flowstore_log")].map(literal);
    let block = format!(
        " BEGIN
IF EXISTS (SELECT FROM {home}.flowstore_stores WHERE name = {store} AND kind IN ('adopted', 'tracked'))
    AND {home}.flowstore_source({target}::regclass, {store}, {log}) IS NULL THEN
    PERFORM {home}.flowstore_erase({schema}, {store}, '0');
    DELETE FROM {home}.flowstore_entries WHERE store = {store};
END IF; END "
    );
    format!("DO {};\n", dollar_quoted(&block))
}

pub(super) fn undo_sql(home: &Home, store: &str) -> String {
    // A table that format 1 adopted has the second function.
    let [capture, json] = ["capture", "json"].map(|role| object_name(store, role));
    format!("DROP FUNCTION IF EXISTS {home}.{capture}(), {home}.{json}(anyelement) CASCADE;\n")
}

const FUNCTION: &str = "
    SELECT f.oid::bigint, prosrc, coalesce(has_function_privilege('public', f.oid, 'EXECUTE'), false)::int,
        (SELECT bool_and(CASE relkind WHEN 'S' THEN has_sequence_privilege(proowner, c.oid, 'USAGE, UPDATE')
                                      ELSE has_table_privilege(proowner, c.oid, 'INSERT') END)
         FROM pg_class c WHERE relnamespace = pronamespace AND relname IN ('flowstore_log', 'flowstore_version'))::int
    FROM pg_proc f WHERE proname = $1::name AND pronamespace::regnamespace::text = $2";

/// The function's triggers on the table and on its partitions. Each comes with how many tables those are.
const TRIGGERS: &str = "
    WITH RECURSIVE tree (id) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
    SELECT (id = to_regclass($1))::int, tgname::text, tgtype::int, tgenabled::text, (SELECT count(*) FROM tree)
    FROM tree JOIN pg_trigger ON tgrelid = id AND tgfoid = $2::oid ORDER BY tgtype";

/// Gives a row if the owner of the table, or of a partition with partitions, may not use the function.
const SHUTS_OWNER_OUT: &str = "
    WITH RECURSIVE tree (id) AS (SELECT to_regclass($1)::oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
    SELECT 1 FROM tree JOIN pg_class ON oid = id WHERE relkind = 'p' AND NOT has_function_privilege(relowner, $2::oid, 'EXECUTE') LIMIT 1";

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
    let (mut found, mut tables) = (Vec::new(), 0);
    for mut row in Query::new(TRIGGERS).bind(&*table.quoted).bind(oid).all::<Postgres>(connection).await? {
        let (is_on_table, name, tgtype, enabled) = (row.flag()?, row.text()?, row.int()?, row.text()?);
        if enabled == "D" {
            return Ok(Triggers::Disabled(format!("the trigger {name} is disabled")));
        }
        tables = row.unsigned()? as usize;
        found.push(Trigger { is_on_table, tgtype, enabled });
    }
    let damaged = |why: &str, repair| Ok(Triggers::Damaged(why.into(), repair));
    if !found.iter().any(|trigger| trigger.is_on_table) {
        return damaged("its triggers are missing, as after the table is made again", Repair::Lost);
    }
    // As `ENABLE TRIGGER USER` leaves them after a bulk load. They fire for every session but a replica's.
    let are_enabled_anew =
        found.iter().all(|trigger| trigger.enabled == "O" || !trigger.is_on_table && trigger.tgtype == TRUNCATE)
            && Query::new(IS_SUBSCRIBED).bind(&*table.quoted).optional::<Postgres>(connection).await?.is_none();
    if !see_every_write(table, &found, "O") || !are_enabled_anew && !see_every_write(table, &found, "R") {
        return damaged("a trigger 0_flowstore_… is missing, or no longer sees every write", Repair::Whole);
    }
    if logging.is_adopted && !source.contains(&function::key_stamp(table)) {
        return damaged("its primary key has changed", Repair::Whole);
    }
    let logged =
        logging.generation.as_ref().map_or_else(|| logging.applied_to(table).logged, |_| logging.logged.clone());
    if !function::virtual_stamp(table, &logged)
        .map_or(!source.contains(function::VIRTUAL), |stamp| source.contains(&stamp))
    {
        return damaged("a virtual column has changed", Repair::Whole);
    }
    if !source.contains(&format!("INTO {home}.flowstore_log")) {
        return damaged("flowstore's tables have moved to another schema", Repair::Whole);
    }
    let count = |tgtype: i64| found.iter().filter(|trigger| trigger.tgtype == tgtype && trigger.enabled == "A").count();
    let are_as_made = [count(EVERY_ROW), count(TRUNCATE), found.len()] == [tables, tables, 2 * tables];
    let shuts_owner_out = table.extra.is_partitioned
        && Query::new(SHUTS_OWNER_OUT).bind(&*table.quoted).bind(oid).optional::<Postgres>(connection).await?.is_some();
    Ok(if are_enabled_anew {
        Triggers::Outdated(Repair::Firing)
    } else if !are_as_made || logging.generation.is_none() {
        Triggers::Outdated(Repair::Whole)
    } else if is_public
        || shuts_owner_out
        || table.extra.lacks_lc_monetary
        || source != function::body(table, &logging.applied_to(table))
    {
        Triggers::Outdated(Repair::Function)
    } else {
        Triggers::Current
    })
}

struct Trigger {
    is_on_table: bool,
    tgtype: i64,
    /// `O` for ordinary sessions, `R` for those in the replica role, and `A` for all.
    enabled: String,
}

/// Whether some trigger fires for each kind of write by such sessions.
fn see_every_write(table: &PgTable, found: &[Trigger], sessions: &str) -> bool {
    let fires = |trigger: &Trigger| trigger.enabled == "A" || trigger.enabled == sessions;
    // A statement trigger misses what is written through another table, or by logical replication.
    let sees_rows = |trigger: &Trigger| {
        trigger.tgtype & ROW != 0 || sessions == "O" && !table.extra.is_partitioned && !table.extra.has_parent
    };
    let on_table = || found.iter().filter(|trigger| trigger.is_on_table && fires(trigger));
    WRITES.iter().all(|write| on_table().any(|trigger| trigger.tgtype & write != 0 && sees_rows(trigger)))
        && on_table().any(|trigger| trigger.tgtype == TRUNCATE)
        && found.iter().filter(|trigger| !trigger.is_on_table && trigger.tgtype != TRUNCATE).all(fires)
}

/// Whether the function is the one that would be made now for the columns that it was made for. If not, its check
/// of those columns may fail, and it then logs resets.
///
/// One with no generation cannot be compared. It is given an empty one at the first DDL that it is not made again for.
pub(super) async fn logs_keys(connection: &mut PgConnection, table: &PgTable, logging: &Logging) -> Result<bool> {
    if logging.generation.is_none() {
        return Ok(true);
    }
    let (home, name) = (&table.extra.home, object_name(&table.store, "capture"));
    let found = Query::new(FUNCTION).bind(&*name).bind(&*home.schema).optional::<Postgres>(connection).await?;
    let Some(mut function) = found else { return Ok(false) };
    let (_oid, source) = (function.int()?, function.text()?);
    let as_made = Logging { wanted: Some(logging.logged.iter().cloned().collect()), ..logging.clone() };
    // The codec also tells whether the table has other columns.
    let any_codec = |source: &str| source.replace(&literal(row::PARTIAL), &literal(row::NAME));
    Ok(any_codec(&function::body(table, &as_made)) == any_codec(&source))
}

/// Most rows are erased before the table is locked, so that its writers wait only for the few that come meanwhile.
pub(super) fn erase_sql(home: &Home, store: &str, condition: &str, locking: &str) -> String {
    let erase = |since: &str| format!("{home}.flowstore_erase({}, {}, {since})", literal(&home.schema), literal(store));
    let block = format!(
        " DECLARE rest xid8 := {};\nBEGIN\n{locking}PERFORM {};\nEND ",
        erase(&format!("CASE WHEN {condition} THEN xid8 '0' END")),
        erase("rest")
    );
    format!("DO {};\n", dollar_quoted(&block))
}

pub(super) fn reset_sql(home: &Home, store: &str, codec: &str) -> String {
    let (version, store) = (function::next_version(home), literal(store));
    format!("INSERT INTO {home}.flowstore_log (version, store, codec) VALUES ({version}, {store}, '{codec}');\n")
}
