//! Finds a table's columns, primary key and indexes.

use sqlx::{PgConnection, Postgres};

use crate::engine::adoption::{Printing, cannot_follow, object_name};
use crate::engine::{Column, Home, Query, RowSecurity, TableIndex, TableInfo};
use crate::{Error, Result};

/// What the triggers go by.
pub struct Layout {
    pub home: Home,
    pub is_partitioned: bool,
    /// It is a partition or a child, so its rows can be written through another table.
    pub has_parent: bool,
    /// A role with grants on some columns alone may not.
    pub may_read_xmin: bool,
    /// This role owns it, and may lock its writers out.
    pub may_lock: bool,
    pub virtual_columns: Vec<VirtualColumn>,
    /// The columns that hold `money`, which is printed and parsed by `lc_monetary`.
    pub money: Vec<String>,
    /// The one that the triggers print by, or else this session's.
    pub lc_monetary: String,
    /// The table has money, and its triggers print that by each writer's locale.
    pub lacks_lc_monetary: bool,
}

/// A trigger's rows lack it, so the trigger computes it.
pub struct VirtualColumn {
    pub name: String,
    pub sql: String,
    /// The columns that the SQL reads.
    pub reads: Vec<String>,
}

const TABLE: &str = "
    SELECT CASE WHEN c.relnamespace::regnamespace::text = $2 THEN quote_ident(relname) ELSE qualified END,
        qualified, (relkind = 'p')::int, EXISTS (SELECT FROM pg_inherits WHERE inhrelid = c.oid)::int,
        coalesce(has_table_privilege(c.oid, 'SELECT'), false)::int,
        coalesce(pg_has_role(relowner, 'USAGE') AND has_table_privilege(c.oid, 'UPDATE, DELETE, TRUNCATE'), false)::int,
        relrowsecurity::int, row_security_active(c.oid)::int,
        -- A rule for UPDATE or INSERT forbids ON CONFLICT, and so does a key WITHOUT OVERLAPS.
        (NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = c.oid AND ev_type IN ('2', '3'))
            AND NOT EXISTS (SELECT FROM pg_index WHERE indexrelid = pk.conindid AND indisexclusion))::int,
        CASE WHEN relkind NOT IN ('r', 'p') THEN 'it is a view or other relation, not a table'
            WHEN relname LIKE 'flowstore\\_%' THEN 'its name is reserved'
        END,
        CASE WHEN relkind = 'r' AND EXISTS (SELECT FROM pg_inherits WHERE inhparent = c.oid)
                THEN 'other tables inherit from it, and their rows can come and go unseen'
            WHEN relpersistence <> 'p' THEN 'it is unlogged or temporary, so it can be emptied unseen'
            WHEN EXISTS (WITH RECURSIVE tree (id) AS (SELECT c.oid UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id)
                         SELECT FROM tree JOIN pg_class p ON p.oid = id WHERE p.relpersistence <> 'p' OR p.relkind = 'f')
                THEN 'a partition is unlogged or foreign, so it can change unseen'
        END,
        CASE WHEN pk.condeferrable THEN 'its primary key is deferrable, so writes to one key are not ordered' END
    FROM pg_class c
    LEFT JOIN pg_constraint pk ON pk.conrelid = c.oid AND pk.contype = 'p',
    LATERAL format('%s.%I', c.relnamespace::regnamespace, c.relname) AS qualified
    WHERE c.oid = to_regclass($1)";

// The planner is kept from seeing `$1`, or it would plan this anew for each table, which takes longer than running it.
//
// Types come without their modifiers: a look-up must not round or refuse its key.
//
// `to_json` runs any cast to json that a type's owner has made. So a column is left to it only if every
// type in it belongs to a role that has the rights of the triggers' owner anyway.
const COLUMNS: &str = "
    WITH RECURSIVE parts (attnum, id, is_column) AS (
        SELECT attnum, atttypid, true FROM pg_attribute WHERE attrelid = (SELECT to_regclass($1)) AND attnum > 0 AND NOT attisdropped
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
        (a.attgenerated <> '' OR a.attidentity = 'a' AND a.attnum <> ALL (coalesce(pk.conkey, '{}')))::int, a.attnotnull::int,
        -- NULL for a column that has been dropped since this statement's snapshot.
        coalesce(has_column_privilege(a.attrelid, a.attnum, 'SELECT'), true)::int,
        (coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = a.attcollation), true) AND (base.typtype = 'e' OR base.oid = ANY (
            '{int2, int4, int8, bool, text, varchar, name, bytea, uuid, date, time, timestamp, timestamptz, inet}'::regtype[])))::int,
        EXISTS (SELECT FROM types t WHERE t.attnum = a.attnum AND t.oid >= 16384 AND t.typtype <> 'd' AND NOT pg_has_role(t.typowner,
            coalesce((SELECT proowner FROM pg_proc WHERE proname = $2::name AND pronamespace::regnamespace::text = $3),
                     (SELECT oid FROM pg_roles WHERE rolname = current_user)), 'MEMBER'))::int,
        (base.typcategory = 'A' AND base.typdelim = ',')::int,
        EXISTS (SELECT FROM types t WHERE t.attnum = a.attnum AND t.oid = ANY ('{money, money[]}'::regtype[]))::int,
        -- Deterministic collations all hash the bytes.
        CASE WHEN base.oid = ANY ('{int2, int4, int8}'::regtype[]) THEN 'integer'
            WHEN base.oid = ANY ('{text, varchar}'::regtype[]) THEN 'text'
            WHEN base.typtype = 'e' OR EXISTS (SELECT FROM pg_opclass JOIN pg_am m ON m.oid = opcmethod
                JOIN pg_amproc ON (amprocfamily, amproclefttype, amprocnum) = (opcfamily, opcintype, 2)
                WHERE opcintype = base.oid AND opcdefault AND amname = 'hash') THEN base.full_name
        END || coalesce((SELECT ' COLLATE ' || CASE WHEN collisdeterministic THEN 'pg_catalog.\"C\"'
            ELSE format('%s.%I', collnamespace::regnamespace, collname) END FROM pg_collation WHERE oid = a.attcollation), ''),
        (base.typtype = 'e' OR base.oid = ANY ('{int2, int4, int8, uuid, bool, date}'::regtype[]))::int,
        (SELECT json_build_array(format('(%s)::%s', pg_get_expr(adbin, adrelid), format_type(a.atttypid, a.atttypmod)),
             ARRAY(SELECT r.attname FROM pg_depend JOIN pg_attribute r ON (r.attrelid, r.attnum) = (refobjid, refobjsubid)
                   WHERE (classid, objid, refobjid) = (d.tableoid, d.oid, adrelid) AND r.attnum <> adnum ORDER BY r.attnum))::text
         FROM pg_attrdef d WHERE a.attgenerated = 'v' AND (adrelid, adnum) = (a.attrelid, a.attnum)),
        array_position(pk.conkey, a.attnum)
    FROM pg_attribute a
    JOIN types declared ON declared.attnum = a.attnum AND declared.is_column AND declared.oid = a.atttypid
    JOIN types base ON base.attnum = a.attnum AND base.is_column AND base.typtype <> 'd'
    LEFT JOIN pg_constraint pk ON pk.conrelid = a.attrelid AND pk.contype = 'p'
    WHERE a.attrelid = (SELECT to_regclass($1)) ORDER BY a.attnum";

const INDEXES: &str = "
    SELECT to_json(ARRAY(SELECT attname FROM unnest(parts) WITH ORDINALITY AS part (attnum, place)
        JOIN pg_attribute USING (attnum) WHERE attrelid = (SELECT to_regclass($1)) ORDER BY place))::text, is_unique::int
    FROM (SELECT (indkey::int2[])[0:indnkeyatts - 1], indisunique AND indisvalid AND indpred IS NULL AND indexprs IS NULL
          FROM pg_index WHERE indrelid = (SELECT to_regclass($1))
          UNION SELECT conkey, false FROM pg_constraint WHERE conrelid = (SELECT to_regclass($1)) AND contype = 'f') list (parts, is_unique)";

/// Of the triggers' function: whether this role owns it, and its `lc_monetary`. Then the session's.
const FUNCTION: &str = "
    SELECT coalesce(pg_has_role(proowner, 'USAGE'), true)::int,
        (SELECT split_part(setting, '=', 2) FROM unnest(proconfig) setting WHERE starts_with(setting, 'lc_monetary=')),
        current_setting('lc_monetary')
    FROM (SELECT) one LEFT JOIN pg_proc ON proname = $1::name AND pronamespace::regnamespace::text = $2";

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
    let (store, quoted) = (found.text()?, found.text()?);
    let mut layout = Layout {
        home: home.clone(),
        is_partitioned: found.flag()?,
        has_parent: found.flag()?,
        may_read_xmin: found.flag()?,
        may_lock: found.flag()?,
        virtual_columns: Vec::new(),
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
        return Err(cannot_follow(why));
    }
    let (obstacle, obstacle_to_adoption) = (found.optional_text()?, found.optional_text()?);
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
        layout.money.extend(row.flag()?.then(|| name.clone()));
        let (hashes_as, is_discrete, computed) = (row.optional_text()?, row.flag()?, row.optional_text()?);
        if let Some(computed) = &computed {
            let (sql, reads) = serde_json::from_str(computed).map_err(Error::other)?;
            layout.virtual_columns.push(VirtualColumn { name: name.clone(), sql, reads });
        }
        let binary = base_type == "bytea";
        let is_canonical = is_exact && !["text", "character varying"].contains(&&*base_type);
        let column = Column {
            name,
            sql_type,
            base_type,
            binary,
            generated,
            is_virtual: computed.is_some(),
            not_null,
            readable,
            is_exact,
            is_canonical,
            printing,
            hashes_as,
            is_discrete,
        };
        key.extend(row.optional_int()?.map(|place| (place, column.clone())));
        columns.push(column);
    }
    let function = Query::new(FUNCTION).bind(object_name(&store, "capture")).bind(&*home.schema);
    let mut function = function.one::<Postgres>(connection).await?;
    let (may_repair, of_triggers, of_session) = (function.flag()?, function.optional_text()?, function.text()?);
    layout.lacks_lc_monetary = of_triggers.is_none() && !layout.money.is_empty();
    layout.lc_monetary = of_triggers.unwrap_or(of_session);

    let mut indexes = Vec::new();
    for mut row in Query::new(INDEXES).bind(&*quoted).all::<Postgres>(connection).await? {
        let columns = serde_json::from_str(&row.text()?).map_err(Error::other)?;
        indexes.push(TableIndex { columns, is_unique: row.flag()? });
    }
    key.sort_by_key(|(place, _)| *place);
    Ok(Some(TableInfo {
        store,
        quoted,
        columns,
        unkeyed: key.is_empty().then(|| "it has no primary key".into()),
        key: key.into_iter().map(|(_, column)| column).collect(),
        indexes,
        row_security,
        obstacle,
        obstacle_to_adoption,
        may_repair,
        takes_upserts,
        extra: layout,
    }))
}

pub(super) type PgTable = TableInfo<Layout>;
