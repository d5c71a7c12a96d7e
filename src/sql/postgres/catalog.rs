//! Finds a table's columns and primary key.

use sqlx::{PgConnection, Postgres};

use crate::Result;
use crate::sql::adopted::{Column, TableInfo, cannot_capture};
use crate::sql::query::Query;

/// Names that the triggers spell out, since they search no schema but the system's.
pub struct FullNames {
    /// The schema that holds flowstore's tables, quoted.
    pub home: String,
    /// For each key column, the operator by which its index finds equal values.
    pub equals: Vec<String>,
}

const TABLE: &str = "
    SELECT CASE WHEN c.relnamespace = home.relnamespace THEN quote_ident(c.relname) ELSE qualified END,
        qualified, home.relnamespace::regnamespace::text,
        CASE WHEN c.relkind = 'p' OR EXISTS (SELECT FROM pg_inherits WHERE c.oid IN (inhrelid, inhparent))
                THEN 'it is partitioned or in an inheritance tree, where rows can come and go unseen'
            WHEN c.relkind <> 'r' THEN 'it is a view or other relation, not a plain table'
            WHEN c.relname LIKE 'flowstore\\_%' THEN 'its name is reserved'
            WHEN c.relpersistence <> 'p' THEN 'it is unlogged or temporary, so it can be emptied unseen'
            WHEN c.relrowsecurity THEN 'it has row-level security, which a shared cache would bypass'
            WHEN pk.oid IS NULL THEN 'it has no primary key'
            WHEN pk.condeferrable THEN 'its primary key is deferrable, so writes to one key are not ordered'
        END
    FROM pg_class c
    JOIN pg_class home ON home.oid = 'flowstore_meta'::regclass
    LEFT JOIN pg_constraint pk ON pk.conrelid = c.oid AND pk.contype = 'p',
    LATERAL format('%s.%I', c.relnamespace::regnamespace, c.relname) AS qualified
    WHERE c.oid = to_regclass($1)";

// Types come without their modifiers: a look-up must not round or refuse its key.
const COLUMNS: &str = "
    SELECT a.attname::text, format_type(a.atttypid, -1), ('bytea'::regtype IN (t.oid, t.typbasetype))::int,
        (a.attgenerated <> '' OR a.attidentity = 'a' AND a.attnum <> ALL (pk.conkey))::int, array_position(pk.conkey, a.attnum)
    FROM pg_attribute a
    JOIN pg_type t ON t.oid = a.atttypid
    JOIN pg_constraint pk ON pk.conrelid = a.attrelid AND pk.contype = 'p'
    WHERE a.attrelid = to_regclass($1) AND a.attnum > 0 AND NOT a.attisdropped ORDER BY a.attnum";

const EQUALS: &str = "
    SELECT format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname)
    FROM pg_index i, unnest(i.indclass::oid[]) WITH ORDINALITY AS part (class, place)
    JOIN pg_opclass c ON c.oid = part.class
    JOIN pg_amop m ON (m.amopfamily, m.amoplefttype, m.amoprighttype, m.amopstrategy) = (c.opcfamily, c.opcintype, c.opcintype, 3)
    JOIN pg_operator o ON o.oid = m.amopopr
    WHERE i.indrelid = to_regclass($1) AND i.indisprimary ORDER BY part.place";

pub(super) async fn describe(connection: &mut PgConnection, name: &str) -> Result<Option<TableInfo<FullNames>>> {
    let Some(mut found) = Query::new(TABLE).bind(name).optional::<Postgres>(connection).await? else { return Ok(None) };
    let (store, quoted, home) = (found.text()?, found.text()?, found.text()?);
    if let Some(why) = found.optional_text()? {
        return Err(cannot_capture(why));
    }
    let (mut columns, mut key) = (Vec::new(), Vec::new());
    for mut row in Query::new(COLUMNS).bind(&*quoted).all::<Postgres>(connection).await? {
        let column = Column { name: row.text()?, sql_type: row.text()?, binary: row.flag()?, generated: row.flag()? };
        key.extend(row.optional_int()?.map(|place| (place, column.clone())));
        columns.push(column);
    }
    key.sort_by_key(|(place, _)| *place);
    let key = key.into_iter().map(|(_, column)| column).collect();
    let equals = Query::new(EQUALS).bind(&*quoted).all::<Postgres>(connection).await?;
    let equals = equals.into_iter().map(|mut row| row.text()).collect::<Result<_>>()?;
    Ok(Some(TableInfo { store, quoted, columns, key, extra: FullNames { home, equals } }))
}
