//! The query cache, and the dependencies that it and derived values find in SQL.

mod api;
mod bad_input;
mod differential;
#[cfg(feature = "postgres")]
mod postgres;
mod random_sql;
mod schema;
#[cfg(feature = "postgres")]
mod sessions;
mod traps;
mod unknown;

use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::{Explanation, QueryCache};
use flowstore::sqlx::query::Query;
use flowstore::sqlx::{self, AssertSqlSafe, Pool, Row, TypeInfo, ValueRef};

use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, eventually};

#[derive(Clone, Debug)]
pub enum Argument {
    Int(i64),
    Float(f64),
    Text(String),
    /// An array on PostgreSQL, and JSON on SQLite.
    Ints(Vec<i64>),
    Null,
}

pub fn text(text: &str) -> Argument {
    Argument::Text(text.into())
}

/// Each row is printed, with `|` between its values.
pub type Rows = Arc<[String]>;

/// Any query, on either database.
pub trait Asks: Engine {
    fn cached(
        cache: &QueryCache<Self>,
        sql: &str,
        arguments: &[Argument],
    ) -> impl Future<Output = sqlx::Result<Rows>> + Send;

    fn direct(pool: &Pool<Self>, sql: &str, arguments: &[Argument]) -> impl Future<Output = sqlx::Result<Rows>> + Send;

    fn explain(cache: &QueryCache<Self>, sql: &str, arguments: &[Argument])
    -> impl Future<Output = Explanation> + Send;
}

macro_rules! implement {
    ($database:ty, $module:ident, $list:expr, $print:expr) => {
        mod $module {
            use super::*;

            type Arguments = <$database as sqlx::Database>::Arguments;

            fn bound(sql: &str, arguments: &[Argument]) -> Query<'static, $database, Arguments> {
                arguments.iter().cloned().fold(sqlx::query(AssertSqlSafe(sql)), |query, argument| match argument {
                    Argument::Int(number) => query.bind(number),
                    Argument::Float(number) => query.bind(number),
                    Argument::Text(text) => query.bind(text),
                    Argument::Ints(numbers) => query.bind($list(numbers)),
                    Argument::Null => query.bind(None::<i64>),
                })
            }

            fn print(row: <$database as sqlx::Database>::Row) -> String {
                let value = |place| match row.try_get_raw(place).unwrap() {
                    value if value.is_null() => "NULL".into(),
                    value => $print(&row, place, value.type_info().name()),
                };
                (0..row.len()).map(value).collect::<Vec<String>>().join("|")
            }

            impl Asks for $database {
                async fn cached(cache: &QueryCache<Self>, sql: &str, arguments: &[Argument]) -> sqlx::Result<Rows> {
                    cache.fetch_all(bound(sql, arguments).map(print)).await
                }

                async fn direct(pool: &Pool<Self>, sql: &str, arguments: &[Argument]) -> sqlx::Result<Rows> {
                    let rows = bound(sql, arguments).persistent(false).fetch_all(pool).await?;
                    Ok(rows.into_iter().map(print).collect())
                }

                async fn explain(cache: &QueryCache<Self>, sql: &str, arguments: &[Argument]) -> Explanation {
                    cache.explain(bound(sql, arguments)).await.unwrap()
                }
            }
        }
    };
}

implement!(
    sqlx::Sqlite,
    on_sqlite,
    |numbers| format!("{numbers:?}"),
    |row: &sqlx::sqlite::SqliteRow, place, _: &str| {
        String::from_utf8_lossy(&row.get_unchecked::<Vec<u8>, _>(place)).into_owned()
    }
);

#[cfg(feature = "postgres")]
implement!(sqlx::Postgres, on_postgres, std::convert::identity, |row: &sqlx::postgres::PgRow, place, name: &str| {
    match name {
        "INT2" | "INT4" | "INT8" => row.get_unchecked::<i64, _>(place).to_string(),
        _ => row.try_get_raw(place).unwrap().as_bytes().unwrap().escape_ascii().to_string(),
    }
});

const TABLES: &str = "
    CREATE TABLE a (id bigint PRIMARY KEY, x bigint, y bigint); INSERT INTO a VALUES (1, 1, 1), (2, 2, 1), (3, 3, 2);
    CREATE TABLE b (id bigint PRIMARY KEY, a_id bigint, x bigint); INSERT INTO b VALUES (1, 1, 5), (2, 2, 6);
    CREATE TABLE c (id bigint PRIMARY KEY); INSERT INTO c VALUES (5)";

/// One process, with a query cache.
pub struct Site<DB: Asks> {
    pub db: Database<DB>,
    pub cache: QueryCache<DB>,
}

impl<DB: Asks> Site<DB> {
    /// With the tables `a`, `b` and `c`.
    pub async fn create(place: &Place<DB>) -> Self {
        place.shell(TABLES);
        Self::open(place.connect().await, &["a", "b", "c"]).await
    }

    pub async fn open(db: Database<DB>, tracked: &[&str]) -> Self {
        db.track(tracked).await.unwrap();
        Self { cache: db.query_cache().open().await.unwrap(), db }
    }

    pub async fn get(&self, sql: &str, arguments: &[Argument]) -> Rows {
        DB::cached(&self.cache, sql, arguments).await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// Commits as this process's own.
    pub async fn commit(&self, sql: &str) {
        let mut tx = self.db.begin().await.unwrap();
        DB::run(tx.connection(), sql).await.unwrap_or_else(|error| panic!("{sql}: {error}"));
        tx.commit().await.unwrap();
    }

    /// Commits as another program would, and waits to hear of that.
    pub async fn commit_outside(&self, sql: &str) {
        DB::run(&mut self.db.pool().acquire().await.unwrap(), sql)
            .await
            .unwrap_or_else(|error| panic!("{sql}: {error}"));
        self.db.catch_up(PATIENCE).await.unwrap();
    }

    /// Gives a result that is in the cache.
    pub async fn cached(&self, sql: &str, arguments: &[Argument]) -> Rows {
        let (first, second) = (self.get(sql, arguments).await, self.get(sql, arguments).await);
        assert!(Arc::ptr_eq(&first, &second), "{sql} is {}", DB::explain(&self.cache, sql, arguments).await);
        second
    }

    /// Waits until the result is this one, and is served from the cache.
    pub async fn until_cached(&self, sql: &str, expected: &[&str]) -> Rows {
        let mut found = None;
        eventually(async || match (DB::cached(&self.cache, sql, &[]).await, DB::cached(&self.cache, sql, &[]).await) {
            (Ok(first), Ok(second)) => *first == *expected && Arc::ptr_eq(&first, found.insert(second)),
            _ => false,
        })
        .await;
        found.unwrap()
    }

    /// Whether a commit dropped the query's cached result. Either way, the cache must then agree with the database.
    pub async fn drops(&self, sql: &str, arguments: &[Argument], write: &str) -> bool {
        let before = self.cached(sql, arguments).await;
        self.commit(write).await;
        let after = self.get(sql, arguments).await;
        let truth = DB::direct(self.db.pool(), sql, arguments).await.unwrap();
        assert_eq!(sorted(&after), sorted(&truth), "{sql} after {write}");
        !Arc::ptr_eq(&before, &after)
    }

    /// Why the query's latest read went around the cache.
    pub fn reason(&self, sql: &str) -> String {
        let statement = self.cache.statements().into_iter().find(|statement| statement.sql == sql);
        statement.and_then(|statement| statement.reason).unwrap_or_default()
    }
}

pub fn sorted(rows: &[String]) -> Vec<&str> {
    let mut rows: Vec<&str> = rows.iter().map(String::as_str).collect();
    rows.sort_unstable();
    rows
}
