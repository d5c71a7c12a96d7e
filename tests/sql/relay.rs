//! NATS is a real server. Kafka is librdkafka's mock cluster, or the broker that
//! `FLOWSTORE_TEST_KAFKA` names: an address, or `nisshi` to start one for each test.

use std::time::Duration;

use flowstore::codec::Json;
use flowstore::relay::{Broker, Relay};
use flowstore::sql::SqlStore;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Health, StoreEvent, Subscription};
use futures::StreamExt;
use tokio_util::task::AbortOnDropHandle;

use crate::place::{Engine, Numbers, Place, get, one, put};
use crate::streams::{PATIENCE, assert_mentions, eventually, next, next_commit, next_event};

#[cfg(feature = "kafka")]
mod kafka;
#[cfg(feature = "nats")]
mod nats;

type Errors = futures::channel::mpsc::UnboundedReceiver<flowstore::Error>;

struct Rig {
    place: Place<Sqlite>,
    db: Database<Sqlite>,
    numbers: Numbers<Sqlite>,
    broker: Broker,
}

impl Rig {
    async fn new(broker: Broker) -> Self {
        let place = Sqlite::place();
        let (db, numbers) = place.numbers().await;
        Self { place, db, numbers, broker: broker.prefix(&format!("test-{}", fastrand::u32(..))).unwrap() }
    }

    fn relay(&self) -> AbortOnDropHandle<()> {
        self.relay_and_errors().0
    }

    fn relay_and_errors(&self) -> (AbortOnDropHandle<()>, Errors) {
        let (report, errors) = futures::channel::mpsc::unbounded();
        let relay = Relay::new(&self.db, &self.broker).lease(Duration::from_millis(900));
        let relay = relay.on_error(move |error| _ = report.unbounded_send(error.clone()));
        (AbortOnDropHandle::new(tokio::spawn(async { relay.run().await.unwrap() })), errors)
    }

    /// A store of another process that follows the broker, once the relay's first checkpoint has come.
    async fn follower<V>(&self, name: &str) -> SqlStore<String, V, Sqlite>
    where
        V: serde::Serialize + serde::de::DeserializeOwned + Send + Sync + 'static,
    {
        let feed = self.broker.feed(name, Json).await.unwrap();
        let store = self
            .place
            .connect()
            .await
            .store(name)
            .follow(feed)
            .max_staleness(Duration::from_secs(3))
            .open()
            .await
            .unwrap();
        eventually(async || store.status().health() == Health::Live).await;
        store
    }

    async fn put(&self, key: &str, value: i64, follower: &Numbers<Sqlite>) {
        follower.wait_for(&put(&self.db, &self.numbers, key, value).await, PATIENCE).await.unwrap();
    }
}

/// The relay's next error that concerns this store.
async fn next_error_of(store: &str, errors: &mut Errors) -> flowstore::Result<()> {
    Err(next(&mut errors.filter(|error| std::future::ready(error.store() == Some(store)))).await)
}

async fn until_reset(events: &mut Subscription<String, i64>) {
    while !matches!(next_event(events).await, StoreEvent::Reset) {}
}

async fn deltas_and_receipts_arrive(rig: Rig) {
    let _relay = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let mut events = follower.subscribe();
    for key in ["plain", "a.b *> c", "", "🦀\r\nNats-Expected-Stream: other"] {
        assert_eq!(get(&follower, key).await, None);
        rig.put(key, 1, &follower).await;
        assert_eq!((get(&follower, key).await, next_commit(&mut events).await), (Some(1), one(key, 1).into()));
    }
    let loads = follower.stats().loads;
    rig.put("plain", 2, &follower).await;
    follower.wait_for(&rig.db.auto_commit().remove(&rig.numbers, "").await.unwrap(), PATIENCE).await.unwrap();
    assert_eq!(
        (get(&follower, "plain").await, get(&follower, "").await, follower.stats().loads),
        (Some(2), None, loads)
    );

    let odd = rig.follower::<i64>("a store.with *").await;
    odd.wait_for(&put(&rig.db, &rig.db.store("a store.with *").open().await.unwrap(), "k", 1).await, PATIENCE)
        .await
        .unwrap();
}

async fn oversized_and_undecodable_values_become_notices(rig: Rig) {
    let _relay = rig.relay();
    let follower = rig.follower::<String>("texts").await;
    let writer = rig.db.store::<String, serde_json::Value>("texts").open().await.unwrap();
    let mut events = follower.subscribe();
    for (value, length) in
        [("a".into(), Some(1)), ("b".repeat(2 << 20).into(), Some(2 << 20)), (7.into(), None), ("cc".into(), Some(2))]
    {
        follower.wait_for(&rig.db.auto_commit().put(&writer, "k", value).await.unwrap(), PATIENCE).await.unwrap();
        assert_eq!(follower.get("k").await.ok().map(|text| text.unwrap().len()), length);
        let StoreEvent::Commit(commit) = next_event(&mut events).await else { panic!("expected a commit") };
        assert_eq!(commit.unavailable().is_empty(), matches!(length, Some(1 | 2)));
    }
    assert_eq!(follower.status().last_error().and_then(|error| error.key()), Some("\"k\""));
}

async fn a_dead_relay_is_noticed_and_its_successor_loses_nothing(rig: Rig) {
    let first = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let mut events = follower.subscribe();
    get(&follower, "a").await;
    drop(first);
    let receipt = put(&rig.db, &rig.numbers, "a", 1).await;
    assert_mentions(follower.wait_for(&receipt, Duration::from_millis(10)).await, &["did not arrive"]);
    eventually(async || follower.status().health() == Health::Stale).await;
    assert_eq!(get(&follower, "a").await, Some(1));

    let _successors = (rig.relay(), rig.relay());
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    rig.put("a", 2, &follower).await;
    assert_eq!(next_commit(&mut events).await, one("a", 2), "only one relay may be active");
}

async fn a_pruned_or_restored_log_resets_followers(rig: Rig) {
    let relay = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let mut events = follower.subscribe();
    rig.put("a", 1, &follower).await;
    get(&follower, "a").await;
    drop(relay);
    put(&rig.db, &rig.numbers, "a", 2).await;
    rig.db.prune(Duration::ZERO).await.unwrap();
    let relay = rig.relay();
    until_reset(&mut events).await;
    assert_eq!(get(&follower, "a").await, Some(2));

    // The backup holds a saved cursor that is good in the restored log.
    let saved = || rig.place.shell("SELECT cursor FROM flowstore_relays");
    eventually(async || follower.status().cursor().is_some_and(|cursor| cursor.to_string() == saved())).await;
    Sqlite::back_up(&rig.place);
    rig.put("a", 3, &follower).await;
    drop(relay);
    // The restore blocks this thread, so the relay must have let go of the write lock first.
    put(&rig.db, &rig.numbers, "b", 0).await;
    Sqlite::restore(&rig.place);
    for value in 0..3 {
        put(&rig.db, &rig.numbers, "b", value).await;
    }
    let _relay = rig.relay();
    until_reset(&mut events).await;
    assert_eq!(get(&follower, "a").await, Some(2));
}

macro_rules! shared_tests {
    ($cluster:ident) => {
        shared_tests!($cluster: deltas_and_receipts_arrive, oversized_and_undecodable_values_become_notices,
            a_dead_relay_is_noticed_and_its_successor_loses_nothing, a_pruned_or_restored_log_resets_followers);
    };
    ($cluster:ident: $($test:ident),*) => {$(
        #[tokio::test]
        async fn $test() {
            let cluster = $cluster::start().await;
            super::$test(Rig::new(cluster.broker()).await).await;
        }
    )*};
}
use shared_tests;
