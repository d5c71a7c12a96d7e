//! `explain`.

use flowstore::Database;
use flowstore::sql::Dialect;
use flowstore::sqlx::{AssertSqlSafe, raw_sql};

use crate::Failure;
use crate::output::print_json;

pub async fn run<DB: Dialect>(db: &Database<DB>, sql: String) -> Result<(), Failure> {
    let cache = db.query_cache().open().await?;
    print_json(&cache.explain(raw_sql(AssertSqlSafe(sql))).await?)
}
