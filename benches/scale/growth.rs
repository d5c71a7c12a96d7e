//! Each job at its usual size and at ten times that.

use std::time::{Duration, Instant};

use flowstore::sql::{DatabaseOptions, Dialect};
use flowstore::sqlx::{self, AssertSqlSafe, Postgres, Sqlite};
use flowstore::{Database, ViewEvent};
use futures::StreamExt;

use crate::cpu::cpu_time;
use crate::servers::Server;

const PATIENCE: Duration = Duration::from_secs(300);

pub fn measure() {
    // One thread, so that the allocation counter sees the log's reader.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let (server, folder) = (Server::postgres(true), tempfile::tempdir().unwrap());
    let url = server.postgres_url("postgres");
    runtime.block_on(async {
        bulk::<Sqlite>(&format!("sqlite:{}", folder.path().join("scale.db").display())).await;
        bulk::<Postgres>(&url).await;
        idle(&url).await;
    });
    for rows in [100_000, 1_000_000] {
        catch_up(&runtime, &url, rows);
    }
}

async fn bulk<DB: Dialect>(url: &str) {
    let db = Database::<DB>::connect(url).await.unwrap();
    for rows in [10_000, 100_000] {
        let store = db.store::<u64, String>(&format!("bulk {rows}")).max_capacity(rows).open().await.unwrap();
        let started = Instant::now();
        let mut tx = db.begin().await.unwrap();
        store.put_all(&mut tx, (0..rows).map(|key| (key, format!("{key:060}")))).await.unwrap();
        let (receipt, put_all) = (tx.commit().await.unwrap(), started.elapsed());
        store.wait_for(&receipt.to_string().parse().unwrap(), PATIENCE).await.unwrap();

        store.invalidate_all();
        let started = Instant::now();
        let events =
            store.view(|_, _| true).take_while(|event| std::future::ready(!matches!(event, Ok(ViewEvent::Ready))));
        assert_eq!(events.count().await as u64, rows + 1);
        let (view, started) = (started.elapsed(), Instant::now());
        assert_eq!(store.warm().await.unwrap(), rows);
        println!(
            "{} with {rows} rows: put_all {} ms, view {} ms, warm {} ms",
            DB::NAME,
            put_all.as_millis(),
            view.as_millis(),
            started.elapsed().as_millis()
        );
    }
}

async fn idle(url: &str) {
    let db = Database::<Postgres>::connect(url).await.unwrap();
    let mut stores = Vec::new();
    for count in [1, 1000] {
        while stores.len() < count {
            stores.push(db.store::<u64, u64>(&format!("idle {}", stores.len())).open().await.unwrap());
        }
        let before = cpu_time("self");
        tokio::time::sleep(Duration::from_secs(5)).await;
        println!(
            "idle with {count} stores: {:.2}% of a core",
            cpu_time("self").saturating_sub(before).as_secs_f64() * 20.0
        );
    }
}

/// The follower does not poll while the backlog builds up, in commits of ten.
fn catch_up(runtime: &tokio::runtime::Runtime, url: &str, rows: u64) {
    let _entered = runtime.enter();
    let (follower, deltas, receipt, _old_transaction) = runtime.block_on(async {
        let options = DatabaseOptions::new().poll_interval(Duration::MAX).transaction_pooler(true);
        let db = Database::<Postgres>::connect_with(url, options).await.unwrap();
        let writer = Database::<Postgres>::connect(url).await.unwrap();
        let other = writer.store::<u64, u64>("other").open().await.unwrap();
        let mut old = writer.begin().await.unwrap();
        other.put(&mut old, &rows, 0).await.unwrap();
        let follower = db.store::<u64, u64>("backlog").open().await.unwrap();
        let deltas = follower.subscribe().deltas();
        let backlog = format!(
            "DO $$ BEGIN FOR c IN 1..{} LOOP
                SET LOCAL synchronous_commit = off;
                INSERT INTO flowstore_log (version, store, key, codec, value)
                SELECT nextval('flowstore_version'), 'backlog', (c * 10 + i)::text, 'json', '1' FROM generate_series(0, 9) i;
                COMMIT;
             END LOOP; END $$",
            rows / 10
        );
        sqlx::raw_sql(AssertSqlSafe(backlog)).execute(writer.pool()).await.unwrap();
        (follower, deltas, writer.auto_commit().put(&other, &0, 0).await.unwrap(), old)
    });
    let started = Instant::now();
    let allocations = allocation_counter::measure(|| {
        runtime.block_on(async {
            let heard = deltas.take(rows as usize).fold(0, async |count, delta| delta.map(|_| count + 1).unwrap());
            let (waited, heard) = tokio::join!(follower.wait_for(&receipt, PATIENCE), tokio::spawn(heard));
            assert_eq!((waited.is_ok(), heard.unwrap()), (true, rows));
        });
    });
    println!(
        "catching up on {rows} log rows: {} ms, with at most {} KiB more",
        started.elapsed().as_millis(),
        allocations.bytes_max / 1024
    );
}
