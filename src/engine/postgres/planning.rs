//! Asks PostgreSQL about a caller's query. Preparing it locks each relation that it names, behind any views.

use std::collections::BTreeSet;

use futures::future::BoxFuture;
use sqlx::postgres::PgRow;
use sqlx::{Arguments, AssertSqlSafe, Executor, PgConnection, Postgres, Row as _, SqlSafeStr};

use super::function::literal;
use super::{calls, side};
use crate::engine::dialect::Sql;
use crate::engine::{
    Calls, Carrier, Column, GapKind, Grammar, Home, Inventory, Planning, Query, Relation, Row, Sent, Verdict,
    is_timeout, join, quote_name,
};
use crate::{Error, Result};

/// Each relation that this transaction has locked, and whether that is only to read it. Predicate locks outlive their
/// transaction, so they are left out. The view `pg_locks` would itself be among them.
const LOCKED: &str = "
    SELECT relation::int8, mode = 'AccessShareLock' FROM pg_lock_status()
    WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode <> 'SIReadLock'";

const RELATIONS: &str = "
    SELECT c.oid::int8, nspname::text, relname::text, format('%I.%I', nspname, relname), pg_table_is_visible(c.oid)::int,
        to_json(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))::text,
        CASE WHEN relkind = 'v' THEN pg_get_viewdef(c.oid) END,
        to_json(ARRAY(
            SELECT CASE p.relnamespace::regnamespace::text WHEN $2 THEN '' ELSE p.relnamespace::regnamespace || '.' END || quote_ident(p.relname)
            FROM pg_class p WHERE c.relkind IN ('r', 'p') AND c.oid >= 16384
                AND p.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(c.oid))) ORDER BY p.oid <> c.oid, p.relispartition DESC))::text,
        CASE WHEN relpersistence = 't' THEN 't' WHEN c.oid < 16384 THEN 'c' ELSE relkind::text END,
        relrowsecurity::int, row_security_active(c.oid)::int
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY ($1::oid[]) AND relkind NOT IN ('i', 'I', 't', 'c') ORDER BY c.oid";

/// A row's xmin changes with the row. The empty name stands for the casts and operators that are not known to be safe.
const DEFINITIONS: &str = "
    SELECT name, concat_ws('/',
        (SELECT string_agg(concat_ws(' ', c.oid, relnamespace, relrowsecurity, relforcerowsecurity, CASE WHEN relkind = 'v' THEN
                concat(c.xmin, ARRAY(SELECT xmin FROM pg_rewrite WHERE ev_class = c.oid ORDER BY oid),
                    ARRAY(SELECT xmin FROM pg_attribute WHERE attrelid = c.oid ORDER BY attnum)) END), ',' ORDER BY c.oid)
            FROM pg_class c WHERE relname = name::name AND relpersistence <> 't'),
        (SELECT string_agg(concat(oid, ' ', xmin), ',' ORDER BY oid) FROM pg_proc WHERE proname = name::name AND oid >= 16384),
        CASE WHEN name = '' THEN (SELECT sum(hashtext(concat(id, ' ', code)))
            FROM (SELECT oid, castfunc FROM pg_cast WHERE oid >= 16384 UNION ALL SELECT oid, oprcode FROM pg_operator WHERE oid >= 16384) used (id, code)
            WHERE (SELECT provolatile <> 'i' OR prolang NOT IN (12, 13) FROM pg_proc WHERE oid = code)) END)
    FROM unnest($1) name";

/// Names the types `$1` as `Column::base_type` does. Where `$2` says so, it names their elements' types.
const TYPE_NAMES: &str = "
    SELECT CASE WHEN t.typnamespace = 'pg_catalog'::regnamespace THEN format_type(t.oid, -1)
        ELSE format('%s.%I', t.typnamespace::regnamespace, t.typname) END
    FROM unnest($1::oid[], $2::bool[]) WITH ORDINALITY asked (id, is_list, place) JOIN pg_type whole ON whole.oid = id
    JOIN pg_type t ON t.oid = CASE WHEN is_list AND whole.typelem <> 0 THEN whole.typelem ELSE id END ORDER BY place";

const INTEGERS: [&str; 3] = ["smallint", "integer", "bigint"];

/// Prepares a query with these types of parameter, and runs the script that `script` makes of its name. The inner error is
/// the server's, and leaves the transaction usable.
async fn with_prepared(
    connection: &mut PgConnection,
    types: &[String],
    sql: &str,
    script: impl FnOnce(&str) -> String,
) -> Result<Result<Vec<PgRow>>> {
    let name = format!("flowstore_{:016x}", fastrand::u64(..));
    let types = if types.is_empty() { String::new() } else { format!("({})", types.join(", ")) };
    // Sent as a prepared statement itself, which the server takes only one of.
    let prepare = sqlx::query(AssertSqlSafe(format!("PREPARE {name} {types} AS {sql}"))).persistent(false);
    let (found, forget) = match connection.execute(prepare).await {
        Ok(_) => {
            let script = sqlx::raw_sql(AssertSqlSafe(format!("{}; DEALLOCATE {name}", script(&name))));
            (connection.fetch_all(script).await, format!("DEALLOCATE {name}"))
        }
        Err(error) => (Err(error), String::new()),
    };
    if found.is_err() {
        Postgres::script(connection, format!("ROLLBACK TO flowstore_plan; {forget}")).await?;
    }
    match found.map_err(Error::from) {
        Err(error) if is_timeout(&error) => Err(error),
        found => Ok(found),
    }
}

/// Runs a query with NULL for each argument, or with `verb`, explains it. `None` if the server refuses.
async fn try_out(
    connection: &mut PgConnection,
    inventory: &Inventory,
    verb: &str,
    sql: &str,
) -> Result<Option<Vec<PgRow>>> {
    let types = &inventory.parameter_types;
    let nulls = if types.is_empty() { String::new() } else { format!("({})", join(types, ", ", |_| "NULL".into())) };
    Ok(with_prepared(connection, types, sql, |name| format!("{verb} EXECUTE {name} {nulls}")).await?.ok())
}

async fn argument_types(connection: &mut PgConnection, query: &Sent<Postgres>) -> Result<Vec<String>> {
    let types = join(1..=query.arguments.len(), ", ", |number| format!("pg_typeof(${number})::text"));
    let sql = AssertSqlSafe(format!("SELECT ARRAY[{types}]::text[]")).into_sql_str();
    let types = connection.fetch_one(query.with_sql(sql).once()).await?.try_get(0)?;
    // sqlx may have read the catalog to find them, and those locks are not the query's.
    Postgres::script(connection, "ROLLBACK TO flowstore_plan".into()).await.map(|()| types)
}

fn read_relation(mut row: Row) -> Result<(Relation, String, [bool; 2])> {
    let list = |json: String| serde_json::from_str::<Vec<String>>(&json).map_err(Error::other);
    let relation = Relation {
        id: row.int()?,
        schema: row.text()?,
        name: row.text()?,
        quoted: row.text()?,
        is_visible: row.flag()?,
        is_read: true,
        columns: list(row.text()?)?,
        definition: row.optional_text()?,
        stores: list(row.text()?)?,
    };
    Ok((relation, row.text()?, [row.flag()?, row.flag()?]))
}

async fn inventory(connection: &mut PgConnection, home: &Home, query: Sent<Postgres>) -> Result<Inventory> {
    let (given, mut found) = (argument_types(connection, &query).await?, Inventory::default());
    let ask = |name: &str| {
        format!("{LOCKED}; SELECT unnest(parameter_types)::text FROM pg_prepared_statements WHERE name = '{name}'")
    };
    let mut locked = BTreeSet::new();
    for row in with_prepared(connection, &given, query.sql.as_str(), ask).await?? {
        if row.len() == 1 {
            found.parameter_types.push(row.try_get(0)?);
        } else if row.try_get(1)? {
            locked.insert(row.try_get::<i64, _>(0)?.to_string());
        } else {
            found.gaps.push(GapKind::Writes.because("it writes or locks rows"));
        }
    }
    let relations = Query::new(RELATIONS).bind(Vec::from_iter(locked)).bind(&*home.schema);
    let relations = relations.all::<Postgres>(connection).await?.into_iter().map(read_relation);
    let relations = relations.collect::<Result<Vec<_>>>()?;
    // Behind a view, policies go by the view's owner.
    let has_view = relations.iter().any(|(relation, ..)| relation.definition.is_some());
    for (relation, kind, [has_policies, policies_apply]) in relations {
        let name = &relation.name;
        let unfollowed = |what: &str| Some(GapKind::Unfollowed.because(format!("it reads {what} {name}")));
        found.gaps.extend(match &*kind {
            _ if policies_apply || has_policies && has_view => {
                Some(GapKind::Private.because(format!("it reads the table {name}, which has row security")))
            }
            "t" => Some(GapKind::Private.because(format!("it reads {name}, which is temporary"))),
            "r" | "p" | "v" => None,
            "c" => unfollowed("the catalog's"),
            "m" => unfollowed("the materialized view"),
            "S" => unfollowed("the sequence"),
            _ => unfollowed("the foreign table"),
        });
        found.relations.push(relation);
    }
    Ok(found)
}

impl Planning for Postgres {
    const GRAMMAR: Grammar = Grammar::Postgres;
    const BEGIN_PLANNING: &str = "BEGIN READ ONLY; SET LOCAL lock_timeout = 100; SET LOCAL jit = off; \
                                  SET LOCAL plan_cache_mode = force_generic_plan; SAVEPOINT flowstore_plan";
    const PLANS_APART: bool = true;
    const CASTS_READ_THE_CLOCK: bool = true;
    // Not `current_schemas`, which would keep a query from using parallel workers.
    const SESSION: &str = "concat('the role ', current_user, ', the search path ', current_setting('search_path'), \
                           ', the time zone ', current_setting('TimeZone'), ' and the formats ', concat_ws('; ', \
                           current_setting('DateStyle'), current_setting('IntervalStyle'), current_setting('bytea_output'), \
                           current_setting('lc_monetary'), current_setting('lc_numeric'), current_setting('lc_time'), \
                           current_setting('default_text_search_config')))";

    fn inventory<'a>(
        connection: &'a mut PgConnection,
        home: &'a Home,
        query: Sent<Self>,
        _: fn(&str, Grammar) -> Vec<String>,
    ) -> BoxFuture<'a, Result<Inventory>> {
        Box::pin(inventory(connection, home, query))
    }

    fn definitions(names: Vec<String>) -> Query {
        Query::new(DEFINITIONS).bind(names)
    }

    fn judge<'a>(
        connection: &'a mut PgConnection,
        inventory: &'a Inventory,
        calls: &'a Calls,
    ) -> BoxFuture<'a, Result<Verdict>> {
        Box::pin(calls::judge(connection, inventory, calls))
    }

    fn program<'a>(
        connection: &'a mut PgConnection,
        inventory: &'a Inventory,
        sql: &'a str,
    ) -> BoxFuture<'a, Result<Option<String>>> {
        Box::pin(async move {
            let lines = try_out(connection, inventory, "EXPLAIN (VERBOSE, COSTS OFF)", sql).await?;
            Ok(lines.map(|lines| lines.iter().map(|line| line.try_get::<&str, _>(0)).collect()).transpose()?)
        })
    }

    fn types_of<'a>(
        connection: &'a mut PgConnection,
        inventory: &'a Inventory,
        values: Vec<(&'a str, bool)>,
    ) -> BoxFuture<'a, Result<Option<Vec<String>>>> {
        Box::pin(async move {
            let types = join(&values, ", ", |(value, _)| format!("pg_typeof({value})"));
            let sql = format!("SELECT unnest(ARRAY[{types}]::oid[])::text");
            let Some(ids) = try_out(connection, inventory, "", &sql).await? else { return Ok(None) };
            let ids = ids.iter().map(|id| id.try_get(0)).collect::<sqlx::Result<Vec<String>>>()?;
            let lists = Vec::from_iter(values.iter().map(|(_, is_list)| is_list.to_string()));
            let names = Query::new(TYPE_NAMES).bind(ids).bind(lists).all::<Self>(connection).await?;
            names.into_iter().map(|mut name| name.text().map(Some)).collect()
        })
    }

    fn carrier<'a>(
        connection: &'a mut PgConnection,
        inventory: &'a Inventory,
        sql: &'a str,
    ) -> BoxFuture<'a, Result<Option<Carrier>>> {
        Box::pin(async move {
            let nulls = format!(
                "SELECT query.* FROM (SELECT) one LEFT JOIN (SELECT * FROM (\n{sql}\n) query LIMIT 0) query ON true"
            );
            Ok(try_out(connection, inventory, "", &nulls).await?.and_then(|rows| side::carrier(rows.first()?)))
        })
    }

    // A session's temporary table can take a name, and a policy can be added. Neither may wait for the next look for DDL.
    fn is_unchanged_sql(inventory: &Inventory) -> String {
        let checks = join(&inventory.relations, "", |Relation { id, name, is_visible, stores, .. }| {
            let is_same = format!(" AND {}::regclass::oid = {id}::oid", literal(&quote_name(name)));
            let is_open = format!(" AND NOT row_security_active({id}::oid)");
            [(*is_visible, is_same), (!stores.is_empty(), is_open)]
                .into_iter()
                .filter(|it| it.0)
                .map(|it| it.1)
                .collect()
        });
        format!("true{checks}")
    }

    fn compares_as(column: &Column) -> Option<String> {
        column.hashes_as.clone()
    }

    fn fit(column: &Column, value: &str, its_type: &str, is_list: bool) -> Option<String> {
        let base = &*column.base_type;
        let is_integer = INTEGERS.contains(&base);
        let fits = match its_type {
            // A literal takes the column's type.
            "unknown" => true,
            // Read as the column's kind of text, it can only equal more values.
            "text" | "character varying" => {
                ["text", "character varying", "bpchar"].contains(&base) || base.ends_with(".citext")
            }
            _ if INTEGERS.contains(&its_type) => is_integer || base == "numeric",
            _ => its_type == base || its_type == column.sql_type,
        };
        let (base, brackets) = (if is_integer { "bigint" } else { base }, if is_list { "[]" } else { "" });
        // `unnest` would take an array of arrays apart.
        (fits && !(is_list && base.ends_with(']'))).then(|| format!("CAST({value} AS {base}{brackets})"))
    }

    fn elements_sql(list: &str) -> String {
        format!("(SELECT unnest({list}) AS value) elements")
    }

    fn is_element_sql(column: &str, list: &str) -> String {
        format!("{column} = ANY ({list})")
    }
}
