//! SQLite. It has one writer at a time, so versions are in commit order and number the log too.

mod adopted;
mod catalog;
mod displaced;
mod fingerprint;
mod index_sql;
mod json;
mod numbers;
mod planning;
mod reads;
mod setup;
mod tags;
mod triggers;
mod versions;

use std::time::Duration;

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, TryFutureExt};
use sqlx::sqlite::{SqliteArguments, SqliteConnectOptions, SqliteRow};
use sqlx::{AssertSqlSafe, Executor, Row as _, Sqlite, SqliteConnection, TypeInfo, ValueRef};

use super::dialect::{MANAGED_COLUMNS, Sql};
use super::driver::transaction_ended;
use super::{
    Access, Batch, Cell, DatabaseOptions, Dialect, Home, Isolation, LogFilter, LogPage, LogRange, Param, Query, Row,
    TempFolder, is_not_dropped,
};
use crate::{Error, Result};

/// Takes the write lock, for a transaction that began with a plain BEGIN.
const TAKE_LOCK: &str = "UPDATE flowstore_meta SET version = version WHERE 0";

/// The parameters `$1` to `$3` are a `LogFilter`.
const IS_WANTED: &str = "($1 = '[]' OR store IN (SELECT value FROM json_each($1))) AND ($3 OR codec <> 'tags')";
const HAS_VALUES: &str = "(NOT $3 OR store IN (SELECT value FROM json_each($2)))";
/// The size of a log row's values.
const BYTES: &str = "coalesce(octet_length(value), 0) + coalesce(octet_length(old_value), 0)";
/// The last version of the commit that `log` is in. Commits that marked no end count as one.
const LAST_OF_COMMIT: &str =
    "coalesce((SELECT min(last_version) FROM flowstore_commits WHERE last_version >= log.version),
                              (SELECT version FROM flowstore_meta))";

impl Dialect for Sqlite {}

fn entry_columns() -> String {
    format!(
        "version, store, key, codec, iif({HAS_VALUES}, value, NULL), old_codec, iif({HAS_VALUES}, old_value, NULL), tags"
    )
}

fn filtered(sql: String, filter: LogFilter) -> Query {
    let is_limited = i64::from(filter.values_of.is_some());
    Query::new(sql).bind(filter.stores).bind(filter.values_of.unwrap_or_default()).bind(is_limited)
}

/// Binds a range's filter, its first version, and the first one past it.
fn in_range(sql: String, range: LogRange) -> Query {
    let next = |snapshot: &str| snapshot.split(':').nth(1).and_then(|next| next.parse().ok()).unwrap_or(i64::MAX);
    let first = next(&range.since).max(range.after.saturating_add(1));
    filtered(sql, range.filter).bind(first).bind(next(&range.until))
}

fn bound(query: Query) -> sqlx::query::Query<'static, Sqlite, SqliteArguments> {
    query.params.into_iter().fold(sqlx::query(AssertSqlSafe(query.sql)), |query, param| match param {
        Param::Int(number) => query.bind(number),
        Param::Float(number) => query.bind(number),
        Param::Text(text) => query.bind(text),
        Param::Bytes(bytes) => query.bind(bytes),
        Param::Texts(texts) => query.bind(serde_json::Value::from(texts).to_string()),
        #[cfg(feature = "postgres")]
        Param::ByteArrays(_) => unreachable!("only PostgreSQL's statements bind arrays of bytes"),
    })
}

fn cells(row: &SqliteRow) -> Result<Row> {
    let cells = (0..row.len()).map(|column| {
        let value = row.try_get_raw(column)?;
        Ok(match value.type_info().name() {
            _ if value.is_null() => Cell::Null,
            "INTEGER" => Cell::Int(row.try_get_unchecked(column)?),
            _ => Cell::Bytes(row.try_get_unchecked(column)?),
        })
    });
    Ok(Row(cells.collect::<Result<Vec<_>>>()?.into_iter()))
}

impl Sql for Sqlite {
    const FUNCTIONS_ARE_CURRENT: &str = "SELECT 1";
    const HAS_META: &str = "SELECT 1 FROM sqlite_schema WHERE name = 'flowstore_meta'";
    const HOME: &str = "SELECT 'main', ''";
    const PUBLISHES_NEW_TABLES: Option<&str> = None;
    const SHORT_LOCK_WAITS: &str = "";
    const WRITERS_AT_ONCE: Option<usize> = Some(1);
    const KEYS_LOGGED_SINCE: Option<&str> = Some(
        "SELECT version, store, key, codec, NULL, NULL, NULL, tags FROM flowstore_log WHERE version > $1 ORDER BY version LIMIT $2",
    );
    const LOCKS_ROWS: bool = false;
    const ERROR_ABORTS: bool = false;
    const WRITES_IN_ONE_STATEMENT: bool = false;
    const LOG_NAMES_TRANSACTIONS: bool = false;
    const SKIP_LOCKED: &str = "";
    const AWAIT_WRITERS: Option<&str> = None;
    // With a plain BEGIN, a transaction that reads and then writes fails at once if another is writing.
    const BEGIN: &str = "BEGIN IMMEDIATE";
    const CAN_GO_SILENT: bool = false;
    const CANCEL: Option<&str> = None;
    const NOW: &str = "CAST(unixepoch('subsec') * 1000 AS INTEGER)";
    const TRANSACTION: &str = "(SELECT version FROM flowstore_meta)";
    const ALL_COMMITTED: &str = Self::TRANSACTION;
    const BARRIER: &str = "0";
    const RUNNING_ELSEWHERE: &str = "SELECT 0 WHERE false";
    const ORIGIN: &str = "''";
    const RECOVERED_AT: Option<&str> = None;
    const IS_RESTORED: &str = "SELECT 1";
    // Not a SELECT, whose snapshot would make the transaction's first write fail if another is writing.
    const ADDRESS: &str = "PRAGMA database_list";
    const FIRE_DEFERRED: Option<&str> = None;
    const SEAL: Option<&str> = Some(
        "INSERT OR IGNORE INTO flowstore_commits SELECT version FROM flowstore_meta UNION ALL SELECT $1 WHERE $1 > 0",
    );

    fn setup_sql() -> &'static str {
        &setup::SCRIPT
    }

    fn connect_options(url: &str, options: &DatabaseOptions) -> Result<(SqliteConnectOptions, TempFolder)> {
        if url.split_once("://").is_some_and(|(scheme, _)| scheme != "sqlite") {
            return Err(Error::invalid("a SQLite URL starts with `sqlite:`"));
        }
        let (is_temporary, create) = (url.ends_with(":memory:"), options.set_up);
        let options = url
            .parse::<SqliteConnectOptions>()?
            .create_if_missing(create || is_temporary)
            .busy_timeout(Duration::from_secs(30));
        if !is_temporary {
            return Ok((options, None));
        }
        // In memory there is no WAL, so reads would wait for writers.
        let folder = tempfile::tempdir().map_err(Error::other)?;
        let options = options.in_memory(false).shared_cache(false).filename(folder.path().join("flowstore.db"));
        Ok((options.pragma("synchronous", "OFF"), Some(Box::new(folder))))
    }

    fn begin_own(isolation: Isolation, _: Duration, _: Duration) -> String {
        if isolation == Isolation::Exclusive { Self::BEGIN } else { "BEGIN" }.into()
    }

    fn use_home(_: &Home) -> String {
        String::new()
    }

    fn access<'a>(_: &'a mut SqliteConnection, _: &'a Home) -> BoxFuture<'a, Result<Access>> {
        Box::pin(async { Ok(Access::Direct) })
    }

    fn load_all(_: &Home) -> String {
        "SELECT e.key, e.version, e.codec, e.value FROM json_each($2) AS wanted \
         CROSS JOIN flowstore_entries AS e ON e.store = $1 AND e.key = wanted.value"
            .into()
    }

    fn prepare(connection: &mut SqliteConnection) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            match Query::new("PRAGMA journal_mode = WAL").one::<Self>(connection).await?.text()?.as_str() {
                "wal" => Ok(()),
                mode => Err(Error::invalid(format!(
                    "SQLite must be a file in WAL mode, not {mode:?}: for tests, use `Database::connect(\"sqlite::memory:\")`"
                ))),
            }
        })
    }

    fn rows(connection: &mut SqliteConnection, query: Query) -> BoxStream<'_, Result<Row>> {
        connection.fetch(bound(query)).map(|row| cells(&row?)).boxed()
    }

    fn first_row(connection: &mut SqliteConnection, query: Query) -> BoxFuture<'_, Result<Option<Row>>> {
        Box::pin(async { connection.fetch_optional(bound(query)).await?.as_ref().map(cells).transpose() })
    }

    fn script(connection: &mut SqliteConnection, sql: String) -> BoxFuture<'_, Result<()>> {
        Box::pin(connection.execute(sqlx::raw_sql(AssertSqlSafe(sql))).map_ok(drop).err_into())
    }

    fn ensure_open(connection: &mut SqliteConnection) -> BoxFuture<'_, Result<()>> {
        // After SQLite has rolled back by itself, statements commit one by one, and a BEGIN succeeds.
        Box::pin(async {
            match connection.execute("BEGIN; ROLLBACK").await {
                Ok(_) => Err(transaction_ended()),
                Err(sqlx::Error::Database(_)) => Ok(()),
                Err(error) => Err(error.into()),
            }
        })
    }

    fn proves_rollback(code: &str) -> bool {
        // BUSY, FULL or CONSTRAINT.
        code.parse::<u32>().is_ok_and(|code| matches!(code & 0xff, 5 | 13 | 19))
    }

    fn write(batch: Batch<'_>) -> Query {
        // SQLite has no arrays, so the values are one blob and the keys say where each lies. It
        // starts with a spare byte, since a part of an empty blob is null.
        let mut blob = vec![0];
        let parts: Vec<(&str, usize, Option<usize>)> = (batch.keys.iter().zip(&batch.values))
            .map(|(key, value)| {
                let start = blob.len() + 1;
                blob.extend(value.iter().flatten());
                (key.as_str(), start, value.as_ref().map(Vec::len))
            })
            .collect();
        let input = format!(
            "(SELECT part.value ->> 0 AS key, meta.version - $5 + part.key + 1 AS version, part.value ->> 1 AS start, \
              part.value ->> 2 AS length FROM flowstore_meta AS meta, json_each($3) AS part WHERE {}) AS input",
            is_not_dropped(batch.home)
        );
        let value = "substr($4, input.start, input.length)";
        let log = match (batch.logged, batch.with_old) {
            (false, _) => String::new(),
            (true, false) => format!(
                "INSERT INTO flowstore_log (version, store, key, codec, value) SELECT version, $1, key, $2, {value} FROM {input};"
            ),
            (true, true) => format!(
                "INSERT INTO flowstore_log ({MANAGED_COLUMNS})
                 SELECT input.version, $1, input.key, $2, {value}, coalesce(old.codec, ''), old.value
                 FROM {input} LEFT JOIN flowstore_entries AS old ON old.store = $1 AND old.key = input.key;"
            ),
        };
        let sql = format!(
            "UPDATE flowstore_meta SET version = version + $5;
             {log}
             INSERT INTO flowstore_entries (store, key, version, codec, removed_in, value)
             SELECT $1, key, version, $2, iif(length IS NULL, version, NULL), {value} FROM {input} WHERE true
             ON CONFLICT (store, key) DO UPDATE
             SET version = excluded.version, codec = excluded.codec, removed_in = excluded.removed_in, value = excluded.value
             RETURNING key, version, 0, 0"
        );
        let query = Query::new(sql).bind(batch.store).bind(batch.codec).bind(serde_json::json!(parts).to_string());
        query.bind(Param::Bytes(Some(blob))).bind(parts.len() as u64)
    }

    fn lock(home: &Home, store: &str, sorted_keys: Vec<String>) -> Query {
        Query::new(format!("{TAKE_LOCK}; {}", Self::load_all(home))).bind(store).bind(sorted_keys)
    }

    fn poll_log(witness: [u64; 3], range: Option<LogRange>) -> Query {
        let entry = entry_columns();
        let sql = format!(
            "WITH size AS MATERIALIZED (SELECT count(*) > 2000 OR total(bytes) > 4194304 AS backlog
                 FROM (SELECT iif({HAS_VALUES}, {BYTES}, 0) AS bytes FROM flowstore_log WHERE version >= $4 AND version < $5 LIMIT 2001))
             SELECT NULL, NULL, json_object(
                    'database', database_id, 'era', era, 'origin', origin, 'here', '', 'horizon', horizon,
                    'server', json_object('time', CAST(unixepoch('subsec') * 1000 AS INTEGER), 'started', 0),
                    'snapshot', printf('%d:%d:', version + 1, version + 1), 'backlog', (SELECT backlog FROM size),
                    'top', json((SELECT json_object('transaction', version, 'version', version, 'token', token)
                                 FROM flowstore_log ORDER BY version DESC LIMIT 1)),
                    'witnessed', EXISTS (SELECT 1 FROM flowstore_log WHERE version = $6 AND token = $7)),
                NULL, NULL, NULL, NULL, NULL, NULL
             FROM flowstore_meta
             UNION ALL
             SELECT {LAST_OF_COMMIT}, {entry} FROM flowstore_log AS log
             WHERE version >= $4 AND version < iif((SELECT backlog FROM size), 0, $5) AND {IS_WANTED}"
        );
        in_range(sql, range.unwrap_or_default()).bind(witness[1]).bind(witness[2])
    }

    fn list_log(range: LogRange, limit: u64) -> Query {
        let sql = format!(
            "WITH ends (last) AS (SELECT last_version FROM flowstore_commits WHERE last_version >= $4 AND last_version < $5 - 1
                                  UNION ALL SELECT $5 - 1),
                  spans AS MATERIALIZED (SELECT lag(last, 1, $4 - 1) OVER (ORDER BY last) AS previous, last FROM ends)
             SELECT last, store, 0, min(version), max(version), count(*), sum(iif({HAS_VALUES}, {BYTES}, 0))
             FROM spans CROSS JOIN flowstore_log ON version > previous AND version <= last
             WHERE {IS_WANTED} GROUP BY last, store ORDER BY last LIMIT $6"
        );
        in_range(sql, range).bind(limit)
    }

    fn read_page(page: LogPage) -> Query {
        // Commits do not overlap, so the spans are one range.
        let [first, last] = [page.spans.first().map(|span| span.first), page.spans.last().map(|span| span.last)];
        let sql = format!(
            "SELECT {} FROM flowstore_log WHERE version BETWEEN $4 AND $5 AND {IS_WANTED} ORDER BY version LIMIT $6",
            entry_columns()
        );
        filtered(sql, page.filter).bind(first.unwrap_or(0)).bind(last.unwrap_or(0)).bind(page.rows as u64)
    }

    /// Those of every adopted table, since this transaction alone can put their values in the log.
    fn own_entries(_: &Home, above: i64, _: Vec<String>, with_others: bool) -> Query {
        let sql = format!(
            "SELECT version, 0, {MANAGED_COLUMNS}, tags FROM flowstore_log NOT INDEXED \
             WHERE version > $1 AND (codec = 'row' OR codec GLOB 'row:*' OR codec = 'tags' AND $2) ORDER BY version"
        );
        Query::new(sql).bind(above).bind(i64::from(with_others))
    }

    fn prune_log() -> Query {
        Query::new(
            "
        DELETE FROM flowstore_commits WHERE last_version IN (SELECT last_version FROM flowstore_commits
            WHERE last_version < $1 AND (SELECT horizon FROM flowstore_meta) = $3 ORDER BY last_version LIMIT 1000);
        DELETE FROM flowstore_log WHERE version IN (SELECT version FROM flowstore_log
            WHERE version < $1 AND (SELECT horizon FROM flowstore_meta) = $3 ORDER BY version LIMIT 1000)
        RETURNING version, NULL",
        )
    }
}
