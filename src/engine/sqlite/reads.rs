//! Runs a caller's queries on SQLite.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use futures::{StreamExt, TryFutureExt, TryStreamExt, stream};
use sqlx::sqlite::{SqliteArguments, SqliteRow};
use sqlx::{AssertSqlSafe, Either, Executor, Row, SqlSafeStr, Sqlite, SqliteConnection, TypeInfo, ValueRef};

use crate::Result;
use crate::engine::dialect::Sql;
use crate::engine::{Carrier, Fetching, Reading, Sent, SideAnswer, SideQuery, Take, join};

/// Dropping it interrupts the connection's statement, which would otherwise run to its end on its own thread.
pub struct Running(Arc<AtomicBool>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.store(false, Ordering::Relaxed);
    }
}

impl Reading for Sqlite {
    type Run = Running;

    fn begin_run(connection: &mut SqliteConnection, limit: Duration) -> BoxFuture<'_, Result<Running>> {
        Box::pin(async move {
            let is_running = Arc::new(AtomicBool::new(true));
            let running = Running(Arc::clone(&is_running));
            // The run's own deadline comes first. This one is for a task that the function has left behind.
            let (began, limit) = (Instant::now(), limit + Duration::from_secs(1));
            let may_go_on = move || is_running.load(Ordering::Relaxed) && began.elapsed() < limit;
            connection.lock_handle().await?.set_progress_handler(10_000, may_go_on);
            // Reading a table takes the snapshot.
            connection.execute(sqlx::query("BEGIN; SELECT 1 FROM main.flowstore_meta")).await?;
            Ok(running)
        })
    }

    fn end_run(connection: &mut SqliteConnection, run: Running) -> BoxFuture<'_, Result<()>> {
        drop(run);
        Box::pin(async move {
            connection.lock_handle().await?.remove_progress_handler();
            Self::script(connection, "ROLLBACK".into()).await
        })
    }

    // A query's program shows any write, so none gets this far.
    fn begin_read(_: &[&str]) -> String {
        "BEGIN".into()
    }

    fn send_script(connection: &mut SqliteConnection, sql: String) -> BoxFuture<'_, sqlx::Result<()>> {
        Box::pin(connection.execute(sqlx::query(AssertSqlSafe(sql))).map_ok(drop))
    }

    fn fetch(connection: &mut SqliteConnection, query: Sent<Self>, take: Take) -> Fetching<'_, Self> {
        match take {
            Take::All => connection.fetch_many(query),
            Take::First => {
                let first = connection.fetch_optional(query);
                first.map_ok(|row| stream::iter(row.map(Either::Right).map(Ok))).try_flatten_stream().boxed()
            }
        }
    }

    // sqlx shows them in no other way. Each value has its type with it, and no plan depends on that.
    fn write_arguments(arguments: &mut SqliteArguments, to: &mut Vec<u8>) -> usize {
        let _never_fails = write!(to, "{arguments:?}");
        0
    }

    fn are_null<'a>(
        connection: &'a mut SqliteConnection,
        query: &'a Sent<Self>,
        numbers: Vec<usize>,
    ) -> BoxFuture<'a, sqlx::Result<Vec<bool>>> {
        Box::pin(async move {
            let sql = format!("SELECT {}", join(&numbers, ", ", |number| format!("${number} IS NULL")));
            let row = connection.fetch_one(query.with_sql(AssertSqlSafe(sql).into_sql_str())).await?;
            (0..numbers.len()).map(|place| row.try_get(place)).collect()
        })
    }

    fn show_values(row: &SqliteRow, see: &mut dyn FnMut(Option<&[u8]>)) {
        // Each is read as what it is, and not borrowed. Otherwise sqlx could no longer convert it for the caller.
        let bytes = |place: usize| match row.try_get_raw(place).ok().filter(|it| !it.is_null())?.type_info().name() {
            "INTEGER" => row.try_get_unchecked(place).ok().map(|number: i64| number.to_le_bytes().to_vec()),
            "REAL" => row.try_get_unchecked(place).ok().map(|number: f64| number.to_le_bytes().to_vec()),
            _ => row.try_get_unchecked::<Vec<u8>, _>(place).ok(),
        };
        (0..row.len()).for_each(|place| see(bytes(place).as_deref()));
    }

    /// Each row has the number of a scalar or a list, and a value.
    fn side_sql(side: &SideQuery, _: Option<(&Carrier, &str)>) -> String {
        let with = if side.steps.is_empty() { String::new() } else { format!("WITH {} ", side.steps.join(", ")) };
        let scalars = join(side.scalars.iter().enumerate(), ", ", |(place, sql)| format!("({place}, {sql})"));
        let lists = join(side.lists.iter().zip(side.scalars.len()..), "", |(sql, place)| {
            format!(" UNION ALL SELECT {place}, * FROM ({sql})")
        });
        format!("{with}SELECT * FROM (VALUES {scalars}){lists}")
    }

    fn read_side<'a>(
        rows: &'a mut Fetching<'_, Self>,
        side: &'a SideQuery,
        _: Option<&'a Carrier>,
    ) -> BoxFuture<'a, sqlx::Result<Option<SideAnswer>>> {
        Box::pin(async move {
            let mut answer =
                SideAnswer { scalars: vec![None; side.scalars.len()], lists: vec![Vec::new(); side.lists.len()] };
            while let Some(fetched) = rows.try_next().await? {
                let Either::Right(row) = fetched else { continue };
                let (place, bytes): (u32, Option<Vec<u8>>) = (row.try_get(0)?, row.try_get_unchecked(1)?);
                let text = bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
                match (place as usize).checked_sub(side.scalars.len()) {
                    None => answer.scalars[place as usize] = text,
                    Some(list) => answer.lists[list].push(text),
                }
            }
            Ok(Some(answer))
        })
    }
}
