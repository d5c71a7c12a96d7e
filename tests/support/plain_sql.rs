//! The user's own SQL, on either database.
#![allow(dead_code, reason = "each user needs some of it")]

use std::sync::Arc;

use flowstore::Reads;
use flowstore::sql::{Dialect, QueryCache};
use flowstore::sqlx::{self, AssertSqlSafe, Executor, Row};

pub trait PlainSql: Dialect {
    /// Runs statements, and gives their rows, which must be of 64-bit integers.
    fn run(connection: &mut Self::Connection, sql: &str) -> impl Future<Output = sqlx::Result<Vec<Vec<i64>>>> + Send;

    /// Runs a query in a derived value's function, and gives its first number.
    fn number(cx: &Reads<Self>, sql: &str) -> impl Future<Output = sqlx::Result<i64>> + Send;

    /// Runs a query through a cache, and gives what `run` would.
    fn run_cached(cache: &QueryCache<Self>, sql: &str) -> impl Future<Output = sqlx::Result<Arc<[Vec<i64>]>>> + Send;
}

macro_rules! implement {
    ($database:ty) => {
        impl PlainSql for $database {
            async fn run(connection: &mut Self::Connection, sql: &str) -> sqlx::Result<Vec<Vec<i64>>> {
                let rows = connection.fetch_all(sqlx::raw_sql(AssertSqlSafe(sql))).await?;
                rows.iter().map(|row| (0..row.len()).map(|column| row.try_get(column)).collect()).collect()
            }

            async fn number(cx: &Reads<Self>, sql: &str) -> sqlx::Result<i64> {
                sqlx::query_scalar(AssertSqlSafe(sql)).fetch_one(cx).await
            }

            async fn run_cached(cache: &QueryCache<Self>, sql: &str) -> sqlx::Result<Arc<[Vec<i64>]>> {
                let numbers = |row: Self::Row| (0..row.len()).map(|column| row.try_get(column)).collect();
                cache.fetch_all(sqlx::query(AssertSqlSafe(sql)).try_map(numbers)).await
            }
        }
    };
}

implement!(sqlx::Sqlite);
#[cfg(feature = "postgres")]
implement!(sqlx::Postgres);
