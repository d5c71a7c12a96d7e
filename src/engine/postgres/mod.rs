//! PostgreSQL. Writers run side by side, so the log is read by the difference of two snapshots.

mod adopted;
mod calls;
mod catalog;
mod function;
mod log;
mod planning;
mod reads;
mod roles;
mod setup;
mod side;
mod spellings;
mod tags;
mod triggers;
mod versions;
mod wakeups;

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use sqlx::postgres::{PgArguments, PgConnectOptions, PgRow};
use sqlx::{AssertSqlSafe, Executor, PgConnection, PgPool, Postgres, Row as _, TypeInfo, ValueRef};

use super::dialect::{MANAGED_COLUMNS, Sql};
use super::driver::transaction_ended;
use super::{
    Access, Batch, Cell, DatabaseOptions, Dialect, Home, Isolation, LogPage, LogRange, Param, Query, Row, TempFolder,
    Wakeups, driver_code, is_not_dropped, standby_refused,
};
use crate::model::Kind;
use crate::{Error, Result};

impl Dialect for Postgres {}

fn bound(query: Query) -> sqlx::query::Query<'static, Postgres, PgArguments> {
    query.params.into_iter().fold(sqlx::query(AssertSqlSafe(query.sql)), |query, param| match param {
        Param::Int(number) => query.bind(number),
        Param::Text(text) => query.bind(text),
        Param::Bytes(bytes) => query.bind(bytes),
        Param::Texts(texts) => query.bind(texts),
        Param::ByteArrays(arrays) => query.bind(arrays),
        #[cfg(feature = "sqlite")]
        Param::Float(number) => query.bind(number),
    })
}

fn cells(row: &PgRow) -> Result<Row> {
    let cells = (0..row.len()).map(|column| {
        let value = row.try_get_raw(column)?;
        Ok(match value.type_info().name() {
            _ if value.is_null() => Cell::Null,
            "INT8" | "INT4" => Cell::Int(row.try_get_unchecked(column)?),
            _ => Cell::Bytes(value.as_bytes().map_err(Error::other)?.to_vec()),
        })
    });
    Ok(Row(cells.collect::<Result<Vec<_>>>()?.into_iter()))
}

/// Keeps other set-up and upkeep out until the transaction ends. The number is "flowstor" in ASCII.
const TAKE_UPKEEP_LOCK: &str = "pg_advisory_xact_lock(7380396448181088114)";

const THIS_TRANSACTION: &str = "pg_current_xact_id()::text::bigint";

/// For the rest of a transaction. Servers before PostgreSQL 17 have no such setting.
const NO_TRANSACTION_TIMEOUT: &str = "SELECT set_config('transaction_timeout', '0', true) \
                                      WHERE current_setting('transaction_timeout', true) <> '0'";

impl Sql for Postgres {
    const FUNCTIONS_ARE_CURRENT: &str = "SELECT 1 WHERE flowstore_revision() >= 2";
    const HAS_META: &str = "SELECT 1 WHERE has_table_privilege(to_regclass('flowstore_meta'), 'SELECT')";
    const HOME: &str = "SELECT coalesce((SELECT relnamespace::regnamespace::text FROM pg_class \
                        WHERE oid = to_regclass('flowstore_meta')), quote_ident(current_schema()), 'public'), current_user::text";
    // `pg_publication_namespace` is new in PostgreSQL 15, but `pg_depend` is in every version.
    const PUBLISHES_NEW_TABLES: Option<&str> = Some(
        "SELECT pubname::text FROM pg_publication p
         WHERE EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database() AND plugin = 'pgoutput')
         AND (puballtables OR oid IN (SELECT prpubid FROM pg_publication_rel WHERE prrelid = to_regclass('flowstore_log'))
             OR EXISTS (SELECT FROM pg_depend publication JOIN pg_depend schema USING (classid, objid)
             WHERE (publication.refclassid, publication.refobjid) = ('pg_publication'::regclass, p.oid)
             AND (schema.refclassid, schema.refobjid) = ('pg_namespace'::regclass, to_regnamespace(quote_ident(current_schema())))))",
    );
    const SHORT_LOCK_WAITS: &str = "SET LOCAL lock_timeout = 100";
    const WRITERS_AT_ONCE: Option<usize> = None;
    const KEYS_LOGGED_SINCE: Option<&str> = None;
    const LOCKS_ROWS: bool = true;
    const ERROR_ABORTS: bool = true;
    const WRITES_IN_ONE_STATEMENT: bool = true;
    const LOG_NAMES_TRANSACTIONS: bool = true;
    const SKIP_LOCKED: &str = "FOR UPDATE SKIP LOCKED";
    const AWAIT_WRITERS: Option<&str> = Some("LOCK TABLE flowstore_entries IN SHARE MODE");
    const BEGIN: &str = "BEGIN";
    const CAN_GO_SILENT: bool = true;
    const CANCEL: Option<&str> = Some(
        "SELECT pg_cancel_backend(pid)::int FROM pg_stat_activity WHERE state = 'active' \
                          AND starts_with(query, $1) AND query_start < clock_timestamp() - $2 * interval '1 ms'",
    );
    const NOW: &str = "floor(date_part('epoch', clock_timestamp()) * 1000)::bigint";
    const TRANSACTION: &str = "coalesce(pg_current_xact_id_if_assigned()::text::bigint, 0)";
    // A reader that has seen this transaction end has seen every one that had ended before it began.
    const ALL_COMMITTED: &str = THIS_TRANSACTION;
    const BARRIER: &str = THIS_TRANSACTION;
    const RUNNING_ELSEWHERE: &str = "
        SELECT backend_xid::text::bigint FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND datname <> current_database()
        UNION ALL SELECT transaction::text::bigint FROM pg_prepared_xacts WHERE database <> current_database()";
    const ORIGIN: &str = "flowstore_origin()";
    // Recovery discards the statistics, and a clean shutdown keeps them.
    const RECOVERED_AT: Option<&str> =
        Some("SELECT (date_part('epoch', pg_stat_get_bgwriter_stat_reset_time()) * 1000)::bigint");
    // pg_restore adds the keys once it has copied the rows.
    const IS_RESTORED: &str = "SELECT 1 FROM pg_index WHERE indisprimary \
                               AND indrelid IN ('flowstore_log'::regclass, 'flowstore_entries'::regclass) HAVING count(*) = 2";
    const FIRE_DEFERRED: Option<&str> = Some("SET CONSTRAINTS ALL IMMEDIATE");
    const ADDRESS: &str = "SELECT extract(epoch FROM pg_postmaster_start_time())::text, current_database()::text";
    const SEAL: Option<&str> = None;

    fn setup_sql() -> &'static str {
        &setup::SCRIPT
    }

    fn connect_options(url: &str, options: &DatabaseOptions) -> Result<(PgConnectOptions, TempFolder)> {
        if !["postgres://", "postgresql://"].iter().any(|scheme| url.starts_with(scheme)) {
            return Err(Error::invalid("a PostgreSQL URL starts with `postgres://`"));
        }
        let (through_pooler, options) = (options.transaction_pooler, url.parse::<PgConnectOptions>()?);
        Ok((if through_pooler { options.statement_cache_capacity(0).extra_float_digits(None) } else { options }, None))
    }

    fn begin_own(isolation: Isolation, limit: Duration, patience: Duration) -> String {
        // Taking it does not refresh the session's cached look-ups of missing tables, but opening any table does.
        let lock = &format!("SELECT {TAKE_UPKEEP_LOCK}; SELECT FROM pg_catalog.pg_am");
        // The server ends the session of a process that goes silent, which frees its locks.
        format!(
            "BEGIN ISOLATION LEVEL {}; SET LOCAL idle_in_transaction_session_timeout = {}; \
             SET LOCAL lock_timeout = {}; SET LOCAL statement_timeout = {}; {NO_TRANSACTION_TIMEOUT}; {}",
            if isolation == Isolation::Snapshot { "REPEATABLE READ" } else { "READ COMMITTED" },
            patience.as_millis(),
            2 * patience.as_millis(),
            limit.as_millis(),
            if isolation == Isolation::Exclusive { lock } else { "" },
        )
    }

    fn use_home(home: &Home) -> String {
        format!("SET LOCAL search_path = {home}")
    }

    fn access<'a>(connection: &'a mut PgConnection, home: &'a Home) -> BoxFuture<'a, Result<Access>> {
        Box::pin(roles::access(connection, home))
    }

    fn load_all(home: &Home) -> String {
        // Written as a look-up for each key, which stale statistics cannot turn into a scan of the store.
        format!(
            "SELECT e.* FROM unnest($2) AS wanted (key), LATERAL (SELECT key, version, codec, value \
             FROM {home}.flowstore_entries WHERE store = $1 AND key = wanted.key LIMIT 1) AS e"
        )
    }

    fn prepare(connection: &mut PgConnection) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move {
            if connection.server_version_num().is_some_and(|version| version < 13_00_00) {
                return Err(Error::invalid("flowstore needs PostgreSQL 13 or later"));
            }
            // Sent as text, which needs no transaction behind a pooler.
            match connection.fetch_optional("SELECT WHERE pg_is_in_recovery()").await? {
                Some(_) => Err(standby_refused().with_kind(Kind::Invalid)),
                None => Ok(()),
            }
        })
    }

    fn rows(connection: &mut PgConnection, query: Query) -> BoxStream<'_, Result<Row>> {
        connection.fetch(bound(query)).map(|row| cells(&row?)).boxed()
    }

    fn first_row(connection: &mut PgConnection, query: Query) -> BoxFuture<'_, Result<Option<Row>>> {
        Box::pin(async { connection.fetch_optional(bound(query)).await?.as_ref().map(cells).transpose() })
    }

    fn script(connection: &mut PgConnection, sql: String) -> BoxFuture<'_, Result<()>> {
        Box::pin(connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).map_ok(drop).err_into())
    }

    fn ensure_open(connection: &mut PgConnection) -> BoxFuture<'_, Result<()>> {
        // A savepoint is refused both in an aborted transaction and outside any.
        Box::pin(connection.execute("SAVEPOINT flowstore_probe; RELEASE flowstore_probe").map_ok(drop).map_err(
            |error| {
                let code = driver_code(&error);
                if code.is_some_and(|code| code.starts_with("25P")) { transaction_ended() } else { error.into() }
            },
        ))
    }

    fn proves_rollback(code: &str) -> bool {
        // A lost connection, a shutdown or an internal fault can also come after the commit.
        !["08", "57", "58", "XX", "40003"].iter().any(|class| code.starts_with(class))
    }

    fn write(mut batch: Batch<'_>) -> Query {
        // The server would plan a statement with arrays anew for each single row.
        let (input, keys, values) = match batch.keys.len() {
            1 => ("(VALUES ($3, $4))", Param::Text(batch.keys.remove(0)), Param::Bytes(batch.values.remove(0))),
            _ => ("unnest($3, $4)", Param::Texts(batch.keys), Param::ByteArrays(batch.values)),
        };
        let (home, next_version, is_not_dropped) =
            (batch.home, function::next_version(batch.home), is_not_dropped(batch.home));
        // An update draws its version once it has the row's lock. An insert draws it earlier, so
        // it first takes a transaction number, by which pruning knows that it is running.
        let upsert = format!(
            "INSERT INTO {home}.flowstore_entries (store, key, version, codec, value, removed_in)
             SELECT $1, key, CASE WHEN pg_current_xact_id() IS NOT NULL THEN {next_version} END,
                 $2, value, CASE WHEN value IS NULL THEN {THIS_TRANSACTION} END
             FROM {input} AS input (key, value) WHERE {is_not_dropped}
             ON CONFLICT (store, key) DO UPDATE SET version = {next_version},
                 codec = excluded.codec, value = excluded.value, removed_in = excluded.removed_in
             RETURNING key, version"
        );
        let old_row = format!("SELECT * FROM {home}.flowstore_entries WHERE store = $1 AND key = written.key LIMIT 1");
        let (old, from_old) = match batch.with_old {
            false => ("NULL, NULL", String::new()),
            true => ("coalesce(old.codec, ''), old.value", format!("LEFT JOIN LATERAL ({old_row}) AS old ON true")),
        };
        let sql = match batch.logged {
            false => format!("{upsert}, 0, 0"),
            true => format!(
                "WITH written AS ({upsert}, value), logged AS (INSERT INTO {home}.flowstore_log ({MANAGED_COLUMNS})
                     SELECT written.version, $1, written.key, $2, written.value, {old} FROM written {from_old})
                 SELECT key, version, (SELECT {THIS_TRANSACTION}), (SELECT {}) FROM written",
                Self::NOW
            ),
        };
        Query::new(sql).bind(batch.store).bind(batch.codec).bind(keys).bind(values)
    }

    fn lock(home: &Home, store: &str, mut sorted_keys: Vec<String>) -> Query {
        let (input, keys) = match sorted_keys.len() {
            1 => ("(VALUES ($2))", Param::Text(sorted_keys.remove(0))),
            _ => ("unnest($2)", Param::Texts(sorted_keys)),
        };
        // FOR UPDATE would lock nothing for an absent key.
        let sql = format!(
            "INSERT INTO {home}.flowstore_entries AS e (store, key, version, codec, removed_in)
             SELECT $1, key, 0, '', {THIS_TRANSACTION} FROM {input} AS input (key)
             ON CONFLICT (store, key) DO UPDATE SET version = e.version RETURNING key, version, codec, value"
        );
        Query::new(sql).bind(store).bind(keys)
    }

    fn poll_log(witness: [u64; 3], range: Option<LogRange>) -> Query {
        log::poll(witness, range.unwrap_or_default())
    }

    fn list_log(range: LogRange, limit: u64) -> Query {
        log::list(range, limit)
    }

    fn read_page(page: LogPage) -> Query {
        log::page(page)
    }

    fn own_entries(home: &Home, above: i64, stores: Vec<String>, with_others: bool) -> Query {
        let sql =
            format!("SELECT {}, {}, * FROM {home}.flowstore_own($1, $2, $3, $4 = 1)", Self::TRANSACTION, Self::NOW);
        Query::new(sql).bind(&*home.schema).bind(above).bind(stores).bind(i64::from(with_others))
    }

    fn prune_log() -> Query {
        log::delete(
            "SELECT xid, version FROM flowstore_log
             WHERE xid < $1::text::xid8 AND xid <> ALL ($2::xid8[]) AND (SELECT horizon FROM flowstore_meta) = $3
             ORDER BY xid, version LIMIT 1000 FOR UPDATE SKIP LOCKED",
        )
    }

    fn forget_transactions() -> Vec<Query> {
        let tombstones =
            "UPDATE flowstore_entries SET removed_in = 0 WHERE ctid = ANY (ARRAY(SELECT ctid FROM flowstore_entries
             WHERE removed_in > pg_current_xact_id()::text::bigint LIMIT 10000 FOR UPDATE SKIP LOCKED)) RETURNING 0";
        vec![
            log::delete("SELECT xid, version FROM flowstore_log ORDER BY xid, version LIMIT 10000"),
            Query::new(tombstones),
        ]
    }

    fn carry_wakeups(
        pool: impl Fn() -> PgPool + Send + 'static,
        wakeups: Arc<Wakeups>,
        patience: Duration,
    ) -> BoxFuture<'static, ()> {
        Box::pin(wakeups::carry(pool, wakeups, patience))
    }
}
