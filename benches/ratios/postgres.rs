//! Writes and their delivery on a PostgreSQL that syncs its commits. Both sides share one pool.

use std::process::Stdio;
use std::time::{Duration, Instant, SystemTime};

use flowstore::Database;
use flowstore::sql::SqlStore;
use flowstore::sqlx::postgres::{PgListener, PgPoolOptions};
use flowstore::sqlx::{self, PgConnection, Postgres};
use futures::StreamExt;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::cache::{Account, account};
use crate::servers::Server;
use crate::{compare, is_wanted, median};

/// Holds the database's URL in the process that follows.
pub const FOLLOWER: &str = "FLOWSTORE_BENCH_FOLLOWER";
pub const WRITERS: u32 = 16;
const KEYS: i64 = 10_000;

type Accounts = SqlStore<String, Account, Postgres>;

fn any_key() -> String {
    format!("account-{}", fastrand::i64(0..KEYS))
}

async fn upsert_json(connection: &mut PgConnection) {
    let upsert = sqlx::query("INSERT INTO bare VALUES ($1, $2) ON CONFLICT (key) DO UPDATE SET value = excluded.value");
    upsert
        .bind(any_key())
        .bind(serde_json::to_vec(&account(fastrand::i64(..))).unwrap())
        .execute(connection)
        .await
        .unwrap();
}

pub async fn commits_a_second<F: Future<Output = ()> + Send>(commit: impl Fn() -> F + Clone + Send + 'static) -> f64 {
    let started = Instant::now();
    let writers = (0..WRITERS).map(|_| {
        let commit = commit.clone();
        tokio::spawn(async move {
            let mut count = 0;
            while started.elapsed() < Duration::from_secs(1) {
                commit().await;
                count += 1;
            }
            count
        })
    });
    f64::from(futures::future::try_join_all(writers).await.unwrap().iter().sum::<u32>())
        / started.elapsed().as_secs_f64()
}

/// Whether a write has a BEGIN and a COMMIT of the caller's.
#[derive(Clone, Copy, PartialEq)]
enum Commit {
    Auto,
    Explicit,
}

async fn puts_a_second(db: &Database<Postgres>, store: &Accounts, commit: Commit) -> f64 {
    let (db, store) = (db.clone(), store.clone());
    commits_a_second(move || {
        let (db, store) = (db.clone(), store.clone());
        async move {
            let (key, value) = (any_key(), account(fastrand::i64(..)));
            if commit == Commit::Auto {
                return drop(db.auto_commit().put(&store, &key, value).await.unwrap());
            }
            let mut tx = db.begin().await.unwrap();
            store.put(&mut tx, &key, value).await.unwrap();
            tx.commit().await.unwrap();
        }
    })
    .await
}

async fn upsert_columns(connection: &mut PgConnection) {
    let upsert = "INSERT INTO bare_rows VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET owner = $2, balance = $3";
    let Account { owner, balance } = account(fastrand::i64(..));
    sqlx::query(upsert).bind(any_key()).bind(owner).bind(balance).execute(connection).await.unwrap();
}

async fn upserts_a_second(db: &Database<Postgres>, in_columns: bool, commit: Commit) -> f64 {
    let pool = db.pool().clone();
    commits_a_second(move || {
        let pool = pool.clone();
        async move {
            if commit == Commit::Auto {
                return upsert_json(&mut pool.acquire().await.unwrap()).await;
            }
            let mut tx = pool.begin().await.unwrap();
            if in_columns {
                upsert_columns(&mut tx).await
            } else {
                upsert_json(&mut tx).await
            }
            tx.commit().await.unwrap();
        }
    })
    .await
}

pub async fn all() {
    let names = [
        "write_vs_bare",
        "adopted_write_vs_bare",
        "batch_vs_single",
        "follow_vs_notify",
        "wake_vs_lone_notify",
        "write_vs_autocommit",
        "tx_write_vs_bare",
    ];
    if !names.into_iter().any(is_wanted) {
        return;
    }
    let server = Server::postgres(true);
    let url = server.postgres_url("postgres");
    let db = Database::new(PgPoolOptions::new().max_connections(WRITERS).connect(&url).await.unwrap()).await.unwrap();
    let tables = "CREATE TABLE bare (key text PRIMARY KEY, value bytea);
                  CREATE TABLE bare_rows (id text PRIMARY KEY, owner text, balance bigint);
                  CREATE TABLE adopted (LIKE bare_rows INCLUDING ALL)";
    sqlx::raw_sql(tables).execute(db.pool()).await.unwrap();
    let store: Accounts = db.store("accounts").open().await.unwrap();
    for (name, ours, peer) in [
        (names[0], Commit::Auto, Commit::Explicit),
        (names[5], Commit::Auto, Commit::Auto),
        (names[6], Commit::Explicit, Commit::Explicit),
    ] {
        let (ours, peer) =
            (async || puts_a_second(&db, &store, ours).await, async || upserts_a_second(&db, false, peer).await);
        compare(name, "commits a second", 11, ours, peer).await;
    }

    let adopted = db.adopt("adopted").open().await.unwrap();
    compare(
        names[1],
        "commits a second",
        11,
        async || puts_a_second(&db, &adopted, Commit::Auto).await,
        async || upserts_a_second(&db, true, Commit::Explicit).await,
    )
    .await;
    drop(adopted);

    let rows_a_second = async |rows_in_each_put: usize| {
        let (keys, started) = ((0..1000).map(|key| format!("account-{key}")).collect::<Vec<_>>(), Instant::now());
        let mut tx = db.begin().await.unwrap();
        for keys in keys.chunks(rows_in_each_put) {
            store.put_all(&mut tx, keys.iter().map(|key| (key.clone(), account(0)))).await.unwrap();
        }
        tx.commit().await.unwrap();
        let rate = 1000.0 / started.elapsed().as_secs_f64();
        // Lets the log's reader finish, which would otherwise slow the other side's round.
        tokio::time::sleep(Duration::from_millis(50)).await;
        rate
    };
    compare(names[2], "rows a second", 15, async || rows_a_second(1000).await, async || rows_a_second(1).await).await;
    delivery(&db, &store, &url).await;
}

fn micros_since_1970() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as f64
}

/// Prints the time of each delta and each bare notification.
pub async fn be_the_follower(url: &str) {
    let store: Accounts = Database::<Postgres>::connect(url).await.unwrap().store("accounts").open().await.unwrap();
    let mut listener = PgListener::connect(url).await.unwrap();
    listener.listen("bare").await.unwrap();
    let mut arrivals = futures::stream::select(store.subscribe().deltas().map(drop), listener.into_stream().map(drop));
    println!("ready");
    let printing = tokio::spawn(async move {
        while arrivals.next().await.is_some() {
            println!("{}", micros_since_1970());
        }
    });
    printing.await.unwrap();
}

async fn delivery(db: &Database<Postgres>, store: &Accounts, url: &str) {
    let mut command = tokio::process::Command::new(std::env::current_exe().unwrap());
    let mut follower = command.env(FOLLOWER, url).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let arrivals = tokio::sync::Mutex::new(BufReader::new(follower.stdout.take().unwrap()).lines());
    arrivals.lock().await.next_line().await.unwrap();
    // `announce` gives the time to count from.
    let latency = async |announce: &mut dyn FnMut() -> futures::future::BoxFuture<'static, f64>| {
        let mut samples = Vec::new();
        for _ in 0..41 {
            tokio::time::sleep(Duration::from_millis(5)).await;
            let from = announce().await;
            samples.push(arrivals.lock().await.next_line().await.unwrap().unwrap().parse::<f64>().unwrap() - from);
        }
        median(samples)
    };
    let put = |from_before_commit: bool| {
        let (db, store) = (db.clone(), store.clone());
        futures::FutureExt::boxed(async move {
            let mut tx = db.begin().await.unwrap();
            store.put(&mut tx, &any_key(), account(0)).await.unwrap();
            let before = micros_since_1970();
            tx.commit().await.unwrap();
            if from_before_commit { before } else { micros_since_1970() }
        })
    };
    let notify = |with_a_write: bool| {
        let pool = db.pool().clone();
        futures::FutureExt::boxed(async move {
            let mut tx = pool.begin().await.unwrap();
            if with_a_write {
                upsert_json(&mut tx).await;
            }
            sqlx::query("NOTIFY bare").execute(&mut *tx).await.unwrap();
            let before = micros_since_1970();
            tx.commit().await.unwrap();
            before
        })
    };
    for (name, whole_commit) in [("follow_vs_notify", true), ("wake_vs_lone_notify", false)] {
        compare(
            name,
            "µs",
            9,
            async || latency(&mut || put(whole_commit)).await,
            async || latency(&mut || notify(whole_commit)).await,
        )
        .await;
    }
}
