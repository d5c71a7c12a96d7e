//! The relay catching up from PostgreSQL, against the bare client publishing the same bytes.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use flowstore::Database;
use flowstore::relay::{Broker, Relay, async_nats};
use flowstore::sqlx::{self, Postgres};

use crate::cache::account;
use crate::servers::Server;
use crate::{compare, is_wanted};

const COMMITS: i64 = 5000;
const DELTAS: i64 = 10;

pub async fn backlog() {
    if !is_wanted("relay_vs_bare") {
        return;
    }
    let (postgres, nats) = (Server::postgres(false), Server::nats());
    let db = Database::<Postgres>::connect(&postgres.postgres_url("postgres")).await.unwrap();
    let jetstream = async_nats::jetstream::new(async_nats::connect(nats.nats_url()).await.unwrap());
    let (broker, store) = (Broker::nats(jetstream.clone()), db.store("accounts").open().await.unwrap());
    let start =
        futures::StreamExt::next(&mut db.changes().open().await.unwrap()).await.unwrap().unwrap().cursor().to_string();
    for commit in 0..COMMITS {
        let mut tx = db.begin().await.unwrap();
        store
            .put_all(&mut tx, (0..DELTAS).map(|delta| (format!("account-{}", commit * DELTAS + delta), account(delta))))
            .await
            .unwrap();
        tx.commit().await.unwrap();
    }
    drop(broker.feed::<String, i64>("accounts", flowstore::codec::Json).await.unwrap());
    let (stream, subject) = (jetstream.get_stream("flowstore_accounts").await.unwrap(), broker.topic("accounts"));
    let total = (COMMITS * DELTAS) as u64;

    let ours = async || {
        stream.purge().await.unwrap();
        let rewind = "INSERT INTO flowstore_relays VALUES ('bench', 0, 0, $1) ON CONFLICT (name) DO UPDATE SET expires_at = 0, cursor = $1";
        sqlx::query(rewind).bind(&start).execute(db.pool()).await.unwrap();
        let (started, relay) = (Instant::now(), tokio::spawn(Relay::new(&db, &broker).name("bench").run()));
        while stream.get_info().await.unwrap().state.messages <= total {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let rate = total as f64 / started.elapsed().as_secs_f64();
        tokio::time::sleep(Duration::from_millis(100)).await;
        relay.abort();
        rate
    };
    let peer = async || {
        let sample = stream.get_last_raw_message_by_subject(&subject).await.unwrap();
        stream.purge().await.unwrap();
        let (started, mut pending) = (Instant::now(), VecDeque::new());
        for _ in 0..total {
            pending.push_back(
                jetstream
                    .publish_with_headers(subject.clone(), sample.headers.clone(), sample.payload.clone())
                    .await
                    .unwrap(),
            );
            if pending.len() >= 1000 {
                pending.pop_front().unwrap().await.unwrap();
            }
        }
        for acknowledgement in pending {
            acknowledgement.await.unwrap();
        }
        total as f64 / started.elapsed().as_secs_f64()
    };
    compare("relay_vs_bare", "deltas a second", 7, ours, peer).await;
}
