//! Watches, views, groups, listeners, the change stream and opening, each beside the plain way, small and large.

use std::time::{Duration, Instant};

use flowstore::listen::{ChangeSet, ChangeSetListener, Listener};
use flowstore::sql::LogEvent;
use flowstore::sqlx::{self, AssertSqlSafe, PgConnection, Postgres};
use flowstore::{Database, ViewEvent};
use futures::{StreamExt, TryStreamExt};
use serde_json::{Map, Value};

use crate::adopted::{Product, run, tables};
use crate::servers::Server;
use crate::{compare, is_wanted, micros_each};

const PATIENCE: Duration = Duration::from_secs(60);

async fn select(db: &Database<Postgres>, rows: &str) -> Vec<(i32, String, i64, i64, String)> {
    sqlx::query_as(AssertSqlSafe(format!("SELECT * FROM {rows}"))).fetch_all(db.pool()).await.unwrap()
}

async fn restock(db: &Database<Postgres>, table: &str) {
    let update = format!("UPDATE {table} SET stock = stock + 1 WHERE id = 1");
    sqlx::query(AssertSqlSafe(update)).execute(db.pool()).await.unwrap();
}

/// A write, and then the new state of a group of this many rows.
async fn groups(db: &Database<Postgres>, rows: i64) {
    let store = tables(db, rows).await;
    run(db, "UPDATE captured SET price = 0; UPDATE plain SET price = 0").await;
    let by_price = store.index::<i64>("price").watch_interval(Duration::ZERO).open().await.unwrap();
    let plain = async || {
        micros_each(50, async || {
            restock(db, "plain").await;
            assert_eq!(select(db, "plain WHERE price = 0").await.len() as i64, rows);
        })
        .await
    };
    let mut watch = by_price.watch(&0);
    watch.try_next().await.unwrap();
    let watched = async || {
        micros_each(50, async || {
            restock(db, "captured").await;
            db.catch_up(PATIENCE).await.unwrap();
            assert_eq!(watch.try_next().await.unwrap().unwrap().len() as i64, rows);
        })
        .await
    };
    compare(&format!("feature_watch_vs_select_{rows}"), "µs", 5, watched, plain).await;
}

/// The time until a view has all its rows.
async fn view(db: &Database<Postgres>, rows: i64) {
    let store = tables(db, rows).await;
    let is_loading = |event: &flowstore::Result<_>| std::future::ready(!matches!(event, Ok(ViewEvent::Ready)));
    let ours = async || assert_eq!(store.view(|_, _| true).take_while(is_loading).count().await as i64, rows + 1);
    let plain = async || assert_eq!(select(db, "plain").await.len() as i64, rows);
    let (ours, plain) = (async || micros_each(3, &ours).await, async || micros_each(3, &plain).await);
    compare(&format!("feature_view_vs_select_{rows}"), "µs", 5, ours, plain).await;
}

struct Audit;

impl ChangeSetListener<PgConnection> for Audit {
    fn after_commit(&self, changes: &ChangeSet) {
        assert_eq!(changes.updated().count(), 1);
    }
}

/// A put that changes one of this many fields, with a listener and without.
async fn listener(db: &Database<Postgres>, fields: u32) {
    let heard = db.store::<u32, Value>(&format!("heard {fields}")).listen(&Listener::change_sets(Audit));
    let document: Map<_, _> = (0..fields).map(|field| (format!("field {field}"), field.into())).collect();
    let quiet = db.store::<u32, Value>(&format!("heard {fields}")).open().await.unwrap();
    db.auto_commit().put(&quiet, &0, document.clone().into()).await.unwrap();
    drop(quiet);
    let (heard, quiet) = (heard.open().await.unwrap(), db.store::<u32, Value>("quiet").open().await.unwrap());
    let put = async |store| {
        micros_each(100, async || {
            let mut changed = document.clone();
            changed["field 0"] = fastrand::u64(..).into();
            db.auto_commit().put(store, &0, Value::from(changed)).await.unwrap();
        })
        .await
    };
    let (ours, plain) = (async || put(&heard).await, async || put(&quiet).await);
    compare(&format!("feature_listener_vs_none_{fields}"), "µs", 5, ours, plain).await;
}

/// Reading and decoding a backlog of this many changes, against selecting as many rows from an outbox.
async fn changes(db: &Database<Postgres>, rows: i64) {
    let store = tables(db, rows).await;
    let mut from = db.changes().store("captured").open().await.unwrap();
    let from = from.try_next().await.unwrap().unwrap().cursor().clone();
    run(db, "UPDATE captured SET stock = 1").await;
    db.catch_up(PATIENCE).await.unwrap();
    let ours = async || {
        let (mut events, mut left) =
            (db.changes().store("captured").after(Some(from.clone())).open().await.unwrap(), rows);
        while left > 0 {
            if let Some(LogEvent::Commit(commit)) = events.try_next().await.unwrap() {
                left -= commit.deltas(&store).await.unwrap().deltas().len() as i64;
            }
        }
    };
    let plain = async || assert_eq!(select(db, "plain ORDER BY id").await.len() as i64, rows);
    let (ours, plain) = (async || micros_each(1, &ours).await, async || micros_each(1, &plain).await);
    compare(&format!("feature_changes_vs_select_{rows}"), "µs", 5, ours, plain).await;
}

/// A process's start, on tables that are adopted already, against a new pool that reads a row of each.
async fn start(db: &Database<Postgres>, url: &str, count: usize) {
    let names = Vec::from_iter((0..count).map(|number| format!("t{count}_{number}")));
    for name in &names {
        run(
            db,
            &format!(
                "CREATE TABLE {name} (id integer PRIMARY KEY, name text, price bigint, stock bigint, vendor text)"
            ),
        )
        .await;
    }
    let ours = async || {
        let (started, mut stores) = (Instant::now(), Vec::new());
        let db = Database::<Postgres>::connect(url).await.unwrap();
        for name in &names {
            stores.push(db.adopt::<i64, Product>(name).open().await.unwrap());
            stores[stores.len() - 1].get(&1).await.unwrap();
        }
        let time = started.elapsed().as_secs_f64() * 1e3;
        db.shutdown().await;
        time
    };
    let plain = async || {
        let (started, pool) = (Instant::now(), sqlx::PgPool::connect(url).await.unwrap());
        for name in &names {
            sqlx::query(AssertSqlSafe(format!("SELECT * FROM {name} WHERE id = 1"))).execute(&pool).await.unwrap();
        }
        started.elapsed().as_secs_f64() * 1e3
    };
    compare(&format!("feature_start_vs_pool_{count}"), "ms", 3, ours, plain).await;
}

/// The statements of an idle process with one store and a mirror of it, over those with the store alone.
async fn idle() {
    let server = Server::postgres_with(&["shared_preload_libraries=pg_stat_statements"]);
    let db = Database::<Postgres>::connect(&server.postgres_url("postgres")).await.unwrap();
    run(&db, "CREATE EXTENSION pg_stat_statements").await;
    let store = tables(&db, 100).await;
    let statements = async || {
        run(&db, "DO $$ BEGIN PERFORM pg_stat_statements_reset(); END $$").await;
        tokio::time::sleep(Duration::from_secs(4)).await;
        let count = sqlx::query_scalar::<_, f64>("SELECT sum(calls)::float8 FROM pg_stat_statements");
        count.fetch_one(db.pool()).await.unwrap() / 4.0
    };
    let mirrored = async || {
        let mut builder = db.mirror();
        builder.table(&store);
        let _mirror = builder.open().await.unwrap();
        statements().await
    };
    compare("feature_idle_mirror_vs_none", "statements a second", 3, mirrored, &statements).await;
}

pub async fn all() {
    if !is_wanted("feature_") {
        return;
    }
    idle().await;
    let server = Server::postgres(true);
    let url = server.postgres_url("postgres");
    let db = Database::<Postgres>::connect(&url).await.unwrap();
    for (group, table, fields, tables) in [(10, 100, 10, 1), (10_000, 100_000, 1000, 100)] {
        groups(&db, group).await;
        view(&db, table).await;
        listener(&db, fields).await;
        changes(&db, table).await;
        start(&db, &url, tables).await;
    }
}
