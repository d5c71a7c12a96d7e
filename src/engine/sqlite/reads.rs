//! Learns which tables a query reads from the program that SQLite compiles it to, before it runs.
//!
//! `EXPLAIN` shows each table and index that the program opens, behind any views. It is asked about
//! the query as a subquery, which also refuses writes, pragmas and a second statement.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use sqlx::{AssertSqlSafe, Executor, SqlSafeStr, SqlStr, Sqlite, SqliteConnection};

use crate::Result;
use crate::engine::dialect::Sql;
use crate::engine::read_tracking::ReadTracking;
use crate::engine::{Catalog, Home, OurRead, Query, TableRead};

pub struct Run {
    schema_version: i64,
    tables: BTreeSet<TableRead>,
    _running: Running,
}

/// Dropping it interrupts the connection's statement, which would otherwise run to its end on its own thread.
struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

/// Each query's tables, by its text with the schema's version.
pub struct Explained(moka::sync::Cache<Arc<str>, Arc<[TableRead]>>);

impl Default for Explained {
    fn default() -> Self {
        Self(
            moka::sync::Cache::builder()
                .weigher(|sql: &Arc<str>, _| sql.len().min(1 << 20) as u32 + 100)
                .max_capacity(4 << 20)
                .build(),
        )
    }
}

/// One instruction that opens a table or an index.
enum Open {
    Stored {
        root_page: i64,
        is_main: bool,
    },
    /// It is named only by its address.
    Virtual(String),
}

async fn explain(connection: &mut SqliteConnection, query: &str) -> Result<Vec<Open>> {
    let explain = format!(
        "EXPLAIN SELECT * FROM (\n{}\n)",
        query.trim_end_matches(|char: char| char == ';' || char.is_whitespace())
    );
    let mut opens = Vec::new();
    // Not kept prepared, since SQLite does not compile an EXPLAIN again after DDL.
    for row in connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(explain))).await? {
        use sqlx::Row;
        match row.try_get::<&str, _>("opcode")? {
            "OpenRead" | "ReopenIdx" => {
                opens.push(Open::Stored { root_page: row.try_get("p2")?, is_main: row.try_get::<i64, _>("p3")? == 0 })
            }
            "VOpen" => opens.push(Open::Virtual(row.try_get("p4")?)),
            _ => {}
        }
    }
    Ok(opens)
}

async fn tables_of(connection: &mut SqliteConnection, query: &str) -> Result<Arc<[TableRead]>> {
    let opens = explain(connection, query).await;
    let mut tables = Vec::new();
    for open in
        opens.map_err(|error| error.context(format_args!("{query:.200} must be one read-only query, with no write")))?
    {
        match open {
            Open::Stored { is_main: false, .. } => {
                tables.push(TableRead::Uncapturable("a temporary or attached table"))
            }
            Open::Stored { root_page, .. } => {
                let owner = Query::new("SELECT tbl_name FROM main.sqlite_schema WHERE rootpage = $1").bind(root_page);
                tables.push(match owner.optional::<Sqlite>(connection).await? {
                    Some(mut owner) => TableRead::Named(vec![owner.text()?]),
                    None => TableRead::Uncapturable("sqlite_schema"),
                });
            }
            Open::Virtual(address) => {
                let harmless = explain(connection, "SELECT 1 FROM json_each('1'), json_tree('1')").await?;
                if !harmless.iter().any(|open| matches!(open, Open::Virtual(known) if *known == address)) {
                    tables.push(TableRead::Uncapturable("a virtual table"));
                }
            }
        }
    }
    Ok(tables.into())
}

impl ReadTracking for Sqlite {
    type Run = Run;
    type Memory = Explained;

    // A table's own DDL shows in its fingerprint.
    const CATALOG: &str = "SELECT coalesce(group_concat(sql), ''), 0, 0 FROM sqlite_schema WHERE type = 'view'";

    fn begin_run(connection: &mut SqliteConnection, _: Catalog, limit: Duration) -> BoxFuture<'_, Result<Run>> {
        Box::pin(async move {
            let is_running = Arc::new(AtomicBool::new(true));
            let _running = Running(Arc::clone(&is_running));
            // The run's own deadline comes first. This one is for a task that the function has left behind.
            let (began, limit) = (Instant::now(), limit + Duration::from_secs(1));
            let may_go_on = move || is_running.load(Ordering::Relaxed) && began.elapsed() < limit;
            connection.lock_handle().await?.set_progress_handler(10_000, may_go_on);
            // Reading a table takes the snapshot, and brings the connection's copy of the schema up to date.
            let begin = Query::new("BEGIN; SELECT schema_version FROM main.flowstore_meta, pragma_schema_version");
            Ok(Run { schema_version: begin.one::<Self>(connection).await?.int()?, tables: BTreeSet::new(), _running })
        })
    }

    fn before_ours<'a>(_: &'a mut SqliteConnection, _: &'a mut Run, _: OurRead) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    fn before_theirs<'a>(
        connection: &'a mut SqliteConnection,
        run: &'a mut Run,
        explained: &'a Explained,
        sql: SqlStr,
    ) -> BoxFuture<'a, Result<SqlStr>> {
        Box::pin(async move {
            // With the version in its text, sqlx does not use a `SELECT *` that it prepared before a column was added.
            let versioned: Arc<str> = format!("/* schema {} */ {}", run.schema_version, sql.as_str()).into();
            let tables = match explained.0.get(&versioned) {
                Some(tables) => tables,
                None => {
                    let tables = tables_of(connection, sql.as_str()).await?;
                    explained.0.insert(Arc::clone(&versioned), Arc::clone(&tables));
                    tables
                }
            };
            run.tables.extend(tables.iter().cloned());
            Ok(AssertSqlSafe(versioned).into_sql_str())
        })
    }

    fn tables_read<'a>(
        _: &'a mut SqliteConnection,
        run: &'a mut Run,
        _: &'a Home,
        _: Vec<String>,
    ) -> BoxFuture<'a, Result<Option<Vec<TableRead>>>> {
        Box::pin(async { Ok(Some(run.tables.iter().cloned().collect())) })
    }

    fn end_run(connection: &mut SqliteConnection, run: Run) -> BoxFuture<'_, Result<()>> {
        drop(run);
        Box::pin(async move {
            connection.lock_handle().await?.remove_progress_handler();
            Self::script(connection, "ROLLBACK".into()).await
        })
    }
}
