//! Three queries through the query cache, and what it says of them. The page asks for this each second.

use axum::Json;
use axum::extract::Query;
use axum::routing::{MethodRouter, get};
use flowstore::Database;
use flowstore::sql::Dialect;
use flowstore::sqlx::{self, Encode, FromRow, IntoArguments, Type};
use serde_json::json;

use super::routes::{Named, Refusal, failed};

/// Any change to a quantity drops its result.
const TOTAL: &str = "SELECT coalesce(sum(quantity), 0) FROM items";
/// Only a change to that item drops its result.
const HELD: &str = "SELECT quantity FROM items WHERE name = $1";
/// It reads the clock, so it is not cached.
const TIME: &str = "SELECT CAST(CURRENT_TIMESTAMP AS text)";

/// A service on one kind of database needs none of these bounds.
pub async fn open<DB: Dialect>(db: &Database<DB>) -> flowstore::Result<MethodRouter>
where
    DB::Arguments: IntoArguments<DB>,
    String: Type<DB> + for<'q> Encode<'q, DB>,
    (i32,): for<'r> FromRow<'r, DB::Row>,
    (i64,): for<'r> FromRow<'r, DB::Row>,
    (String,): for<'r> FromRow<'r, DB::Row>,
{
    let cache = db.query_cache().open().await?;
    let mut dropped_by = std::collections::BTreeMap::new();
    for sql in [TOTAL, HELD, TIME] {
        let tables = cache.explain(sqlx::query(sql)).await?.tables;
        dropped_by.insert(sql, Vec::from_iter(tables.iter().map(ToString::to_string)));
    }
    Ok(get(async move |Query(Named { name }): Query<Named>| {
        let total = cache.fetch_one(sqlx::query_scalar::<DB, i64>(TOTAL)).await.map_err(failed)?;
        let held = cache.fetch_optional(sqlx::query_scalar::<DB, i32>(HELD).bind(name)).await.map_err(failed)?;
        let time = cache.fetch_one(sqlx::query_scalar::<DB, String>(TIME)).await.map_err(failed)?;
        let statements = cache.statements();
        Ok::<_, Refusal>(Json(json!({
            "total": total, "held": held, "time": time, "statements": statements, "dropped_by": dropped_by,
        })))
    }))
}
