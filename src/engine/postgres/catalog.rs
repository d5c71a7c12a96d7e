//! Finds a table's columns and primary key.

use sqlx::{PgConnection, Postgres};

use crate::engine::adoption::{Printing, cannot_capture, object_name};
use crate::engine::{Column, Home, Query, RowSecurity, TableInfo};
use crate::{Error, Result};

/// What the triggers go by.
pub struct Layout {
    pub home: Home,
    pub schema: String,
    pub name: String,
    pub is_partitioned: bool,
    /// Statement triggers would miss writes, or could fail.
    pub needs_row_trigger: bool,
    /// The columns that hold `money`, which is printed and parsed by `lc_monetary`.
    pub money: Vec<String>,
    /// The one that the triggers print by, or else this session's.
    pub lc_monetary: String,
    /// The table has money, and its triggers print that by each writer's locale.
    pub lacks_lc_monetary: bool,
}

const TABLE: &str = "
    SELECT CASE WHEN c.relnamespace::regnamespace::text = $2 THEN quote_ident(relname) ELSE qualified END,
        qualified, nspname::text, relname::text, (relkind = 'p')::int,
        (relkind = 'p' OR EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid) OR getdatabaseencoding() <> 'UTF8')::int,
        relrowsecurity::int, row_security_active(c.oid)::int,
        -- A rule for UPDATE or INSERT forbids ON CONFLICT, and so does a key WITHOUT OVERLAPS.
        (NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type IN ('2', '3'))
            AND NOT EXISTS (SELECT FROM pg_index WHERE indexrelid = pk.conindid AND indisexclusion))::int,
        CASE WHEN relkind NOT IN ('r', 'p') THEN 'it is a view or other relation, not a table'
            WHEN relname LIKE 'flowstore\\_%' THEN 'its name is reserved'
            WHEN pk.oid IS NULL THEN 'it has no primary key'
        END,
        CASE WHEN relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
                THEN 'other tables inherit from it, and their rows can come and go unseen'
            WHEN relpersistence <> 'p' THEN 'it is unlogged or temporary, so it can be emptied unseen'
            WHEN EXISTS (WITH RECURSIVE tree (id) AS (SELECT c.oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
                         SELECT FROM tree JOIN pg_class p ON p.oid = id WHERE p.relpersistence <> 'p' OR p.relkind = 'f')
                THEN 'a partition is unlogged or foreign, so it can change unseen'
            WHEN pk.condeferrable THEN 'its primary key is deferrable, so writes to one key are not ordered'
        END
    FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace
    LEFT JOIN pg_constraint pk ON pk.conrelid = c.oid AND pk.contype = 'p',
    LATERAL format('%s.%I', c.relnamespace::regnamespace, c.relname) AS qualified
    WHERE c.oid = to_regclass($1)";

// Types come without their modifiers: a look-up must not round or refuse its key.
//
// `to_json` runs any cast to json that a type's owner has made. So a column is left to it only if every
// type in it belongs to a role that has the rights of the triggers' owner anyway.
const COLUMNS: &str = "
    WITH RECURSIVE parts (attnum, id, is_column) AS (
        SELECT attnum, atttypid, true FROM pg_attribute WHERE attrelid = to_regclass($1) AND attnum > 0 AND NOT attisdropped
        UNION
        SELECT attnum, part, is_column AND part = typbasetype FROM parts JOIN pg_type t ON t.oid = id,
            unnest(ARRAY[typelem, typbasetype] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)) part
        WHERE id >= 16384 AND part <> 0
    ), types AS (
        SELECT t.*, attnum, is_column, CASE WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN format_type(t.oid, -1)
            WHEN t.typcategory = 'A' AND t.typtype = 'b' THEN (SELECT format('%s.%I[]', typnamespace::regnamespace, typname) FROM pg_type WHERE oid = t.typelem)
            ELSE format('%s.%I', t.typnamespace::regnamespace, t.typname) END AS full_name
        FROM parts JOIN pg_type t ON t.oid = id
    )
    SELECT a.attname::text, declared.full_name, base.full_name,
        (a.attgenerated <> '' OR a.attidentity = 'a' AND a.attnum <> ALL (pk.conkey))::int, a.attnotnull::int,
        -- NULL for a column that has been dropped since this statement's snapshot.
        coalesce(has_column_privilege(a.attrelid, a.attnum, 'SELECT'), true)::int,
        (coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true) AND (base.typtype = 'e' OR base.oid = ANY (
            '{int2, int4, int8, bool, text, varchar, name, bytea, uuid, date, time, timestamp, timestamptz, inet}'::regtype[])))::int,
        EXISTS (SELECT FROM types t WHERE t.attnum = a.attnum AND t.oid >= 16384 AND t.typtype <> 'd' AND NOT pg_has_role(t.typowner,
            coalesce((SELECT proowner FROM pg_proc WHERE proname = $2::name AND pronamespace::regnamespace::text = $3),
                     (SELECT oid FROM pg_roles WHERE rolname = current_user)), 'MEMBER'))::int,
        (base.typcategory = 'A' AND base.typdelim = ',')::int,
        EXISTS (SELECT FROM types t JOIN pg_cast ON castsource = t.oid AND casttarget = 'json'::regtype
                WHERE t.attnum = a.attnum AND t.oid >= 16384)::int,
        EXISTS (SELECT FROM types t WHERE t.attnum = a.attnum AND t.oid = ANY ('{money, money[]}'::regtype[]))::int,
        array_position(pk.conkey, a.attnum)
    FROM pg_attribute a
    JOIN types declared ON declared.attnum = a.attnum AND declared.is_column AND declared.oid = a.atttypid
    JOIN types base ON base.attnum = a.attnum AND base.is_column AND base.typtype <> 'd'
    JOIN pg_constraint pk ON pk.conrelid = a.attrelid AND pk.contype = 'p'
    WHERE a.attrelid = to_regclass($1) ORDER BY a.attnum";

const LC_MONETARY: &str = "
    SELECT (SELECT split_part(setting, '=', 2) FROM pg_proc, unnest(proconfig) setting
            WHERE proname = $1::name AND pronamespace::regnamespace::text = $2 AND starts_with(setting, 'lc_monetary=')),
        current_setting('lc_monetary')";

/// `to_regclass` fails on such a name. That would end a transaction that is looking at other tables too.
const CLOSED_SCHEMA: &str = "SELECT 1 FROM pg_namespace WHERE starts_with($1, quote_ident(nspname) || '.') AND NOT has_schema_privilege(oid, 'USAGE')";

pub(super) async fn describe(
    connection: &mut PgConnection,
    home: &Home,
    name: &str,
) -> Result<Option<TableInfo<Layout>>> {
    if Query::new(CLOSED_SCHEMA).bind(name).optional::<Postgres>(connection).await?.is_some() {
        return Err(Error::invalid("this role has no USAGE on the table's schema"));
    }
    let found = Query::new(TABLE).bind(name).bind(&*home.schema).optional::<Postgres>(connection).await?;
    let Some(mut found) = found else { return Ok(None) };
    let (store, quoted, schema, name) = (found.text()?, found.text()?, found.text()?, found.text()?);
    let mut layout = Layout {
        home: home.clone(),
        schema,
        name,
        is_partitioned: found.flag()?,
        needs_row_trigger: found.flag()?,
        money: Vec::new(),
        lc_monetary: String::new(),
        lacks_lc_monetary: false,
    };
    let row_security = match (found.flag()?, found.flag()?) {
        (false, _) => RowSecurity::Off,
        (true, false) => RowSecurity::Bypassed,
        (true, true) => RowSecurity::Applies,
    };
    let takes_upserts = found.flag()?;
    if let Some(why) = found.optional_text()? {
        return Err(cannot_capture(why));
    }
    let obstacle = found.optional_text()?;
    let (mut columns, mut key) = (Vec::new(), Vec::new());
    let list = Query::new(COLUMNS).bind(&*quoted).bind(object_name(&store, "capture")).bind(&*home.schema);
    for mut row in list.all::<Postgres>(connection).await? {
        let (name, sql_type, base_type) = (row.text()?, row.text()?, row.text()?);
        let (generated, not_null, readable, is_exact) = (row.flag()?, row.flag()?, row.flag()?, row.flag()?);
        let printing = match (row.flag()?, row.flag()?) {
            (false, _) => Printing::Json,
            (true, false) => Printing::Text,
            (true, true) => Printing::TextArray,
        };
        // A cast can fail, and only the row trigger turns every failure into a reset.
        layout.needs_row_trigger |= row.flag()? && printing == Printing::Json;
        layout.money.extend(row.flag()?.then(|| name.clone()));
        let binary = base_type == "bytea";
        let is_canonical = is_exact && !["text", "character varying"].contains(&&*base_type);
        let column = Column {
            name,
            sql_type,
            base_type,
            binary,
            generated,
            not_null,
            readable,
            is_exact,
            is_canonical,
            printing,
        };
        key.extend(row.optional_int()?.map(|place| (place, column.clone())));
        columns.push(column);
    }
    if !layout.money.is_empty() {
        let locale = Query::new(LC_MONETARY).bind(object_name(&store, "capture")).bind(&*home.schema);
        let mut locales = locale.one::<Postgres>(connection).await?;
        let (of_triggers, of_session) = (locales.optional_text()?, locales.text()?);
        (layout.lacks_lc_monetary, layout.lc_monetary) = (of_triggers.is_none(), of_triggers.unwrap_or(of_session));
    }
    key.sort_by_key(|(place, _)| *place);
    let key = key.into_iter().map(|(_, column)| column).collect();
    Ok(Some(TableInfo { store, quoted, columns, key, row_security, obstacle, takes_upserts, extra: layout }))
}

pub(super) type PgTable = TableInfo<Layout>;
