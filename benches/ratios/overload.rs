//! Derived reads that arrive at twice the rate that the pool can serve.

use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use flowstore::Database;
use flowstore::sqlx::{self, PgExecutor, Postgres};
use futures::future::join_all;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::adopted::tables;
use crate::{compare, is_wanted};

/// It takes 100 ms, so a pool of ten serves 100 a second.
const QUERY: &str = "SELECT count(*) + $1 FROM captured, pg_sleep(0.1)";
const BETWEEN_READS: Duration = Duration::from_millis(5);
/// By then the queue is as long as the default `load_timeout` lets it be.
const WARM_UP: Duration = Duration::from_secs(25);
const COUNTED: Duration = Duration::from_secs(10);

async fn count(executor: impl PgExecutor<'_>, key: i64) -> flowstore::Result<i64> {
    Ok(sqlx::query_scalar(QUERY).bind(key).fetch_one(executor).await?)
}

/// Reads a second that succeed once the queue has built up. No key is read twice, and readers do not wait for each other.
async fn served<F: Future<Output = bool> + Send + 'static>(read: impl Fn(i64) -> F) -> f64 {
    static NEXT_KEY: AtomicI64 = AtomicI64::new(0);
    let (mut due, mut reads) = (Instant::now(), Vec::new());
    let (from, until) = (due + WARM_UP, due + WARM_UP + COUNTED);
    while due < until {
        sleep_until(due).await;
        let read = timeout_at(until, read(NEXT_KEY.fetch_add(1, Ordering::Relaxed)));
        reads.push(tokio::spawn(async move { read.await == Ok(true) && Instant::now() >= from }));
        due += BETWEEN_READS;
    }
    join_all(reads).await.into_iter().flatten().filter(|is_counted| *is_counted).count() as f64 / COUNTED.as_secs_f64()
}

pub async fn derived() {
    if !is_wanted("overload_vs_pool") {
        return;
    }
    let server = crate::servers::Server::postgres(true);
    let db = Database::<Postgres>::connect(&server.postgres_url("postgres")).await.unwrap();
    let _store = tables(&db, 1).await;
    let counts = db.derive("counts", |cx, key: i64| async move { count(&cx, key).await }).open().await.unwrap();
    let ours = |key| {
        let counts = counts.clone();
        async move { counts.get(&key).await.is_ok() }
    };
    let bare = |key| {
        let pool = db.pool().clone();
        async move { count(&pool, key).await.is_ok() }
    };
    compare("overload_vs_pool", "reads a second", 1, async || served(ours).await, async || served(bare).await).await;
}
