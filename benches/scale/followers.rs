//! What followers cost PostgreSQL, on the log and through NATS. Each has its own connections.

use std::time::{Duration, Instant};

use flowstore::Database;
use flowstore::codec::Json;
use flowstore::relay::{Broker, Relay, async_nats};
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::postgres::PgPoolOptions;
use flowstore::sqlx::{self, Postgres};

use crate::cpu::server_time;
use crate::servers::Server;

const SECONDS: u32 = 4;
const COMMITS_A_SECOND: u32 = 50;

async fn broker(server: &Server) -> Broker {
    Broker::nats(async_nats::jetstream::new(async_nats::connect(server.nats_url()).await.unwrap()))
}

pub async fn measure() {
    for topology in ["log", "polled log", "NATS"] {
        let (postgres, nats) = (Server::postgres(true), Server::nats());
        let url = postgres.postgres_url("postgres");
        let db = Database::<Postgres>::connect(&url).await.unwrap();
        let store = db.store::<u32, u32>("numbers").open().await.unwrap();
        let relay = Relay::new(&db, &broker(&nats).await);
        let relay = (topology == "NATS").then(|| tokio::spawn(relay.run()));
        let mut followers = Vec::new();
        for count in [1, 10, 100] {
            while followers.len() < count {
                let pool = PgPoolOptions::new()
                    .max_connections(1)
                    .idle_timeout(Duration::from_millis(500))
                    .connect(&url)
                    .await
                    .unwrap();
                let options = DatabaseOptions::new().transaction_pooler(topology == "polled log").retention(None);
                let mut follower = Database::new_with(pool, options).await.unwrap().store::<u32, u32>("numbers");
                if relay.is_some() {
                    follower = follower.follow(broker(&nats).await.feed("numbers", Json).await.unwrap());
                }
                followers.push(follower.open().await.unwrap());
            }
            // Until the pools have closed the connections that they opened with.
            tokio::time::sleep(Duration::from_secs(2)).await;
            let mut shares = Vec::new();
            for writes in [false, true] {
                let (started, before) = (Instant::now(), server_time(postgres.pid()));
                let mut ticks = tokio::time::interval(Duration::from_secs(1) / COMMITS_A_SECOND);
                for tick in 0..SECONDS * COMMITS_A_SECOND {
                    ticks.tick().await;
                    if writes {
                        db.auto_commit().put(&store, &(tick % 100), tick).await.unwrap();
                    }
                }
                shares.push(
                    100.0 * server_time(postgres.pid()).saturating_sub(before).as_secs_f64()
                        / started.elapsed().as_secs_f64(),
                );
            }
            let receipt = db.auto_commit().put(&store, &0, 0).await.unwrap();
            for follower in &followers {
                follower.wait_for(&receipt, Duration::from_secs(30)).await.unwrap();
            }
            let connections =
                sqlx::query_scalar("SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'");
            let connections: i64 = connections.fetch_one(db.pool()).await.unwrap();
            println!(
                "{topology}, {count} followers: {connections} connections, {:.1}% of a core idle, {:.1}% busy",
                shares[0], shares[1]
            );
        }
        relay.iter().for_each(|relay| relay.abort());
    }
}
