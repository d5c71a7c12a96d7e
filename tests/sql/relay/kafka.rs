use std::time::Duration;

use flowstore::codec::Json;
use flowstore::relay::Broker;
use flowstore::relay::rdkafka::ClientConfig;
use flowstore::relay::rdkafka::mocking::MockCluster;
use flowstore::relay::rdkafka::producer::{DefaultProducerContext, FutureProducer, FutureRecord};
use flowstore::relay::rdkafka::types::{RDKafkaApiKey, RDKafkaRespErr};
use flowstore::{FlowStore, StoreEvent};

use super::{Rig, next_error_of, shared_tests};
use crate::place::{get, one, put};
use crate::servers::Server;
use crate::streams::{PATIENCE, assert_mentions, next_commit, next_event};

struct Cluster {
    mock: MockCluster<'static, DefaultProducerContext>,
    config: ClientConfig,
    server: Option<Server>,
}

impl Cluster {
    /// For the tests that inject faults.
    fn mock() -> Self {
        let (mock, mut config) = (MockCluster::new(1).unwrap(), ClientConfig::new());
        config
            .set("bootstrap.servers", mock.bootstrap_servers())
            .set("fetch.wait.max.ms", "10")
            .set("allow.auto.create.topics", "true");
        Self { mock, config, server: None }
    }

    async fn start() -> Self {
        let mut cluster = Self::mock();
        if let Ok(real) = std::env::var("FLOWSTORE_TEST_KAFKA") {
            cluster.server = (real == "nisshi").then(Server::nisshi);
            cluster.config.set("bootstrap.servers", cluster.server.as_ref().map_or(real, Server::kafka_address));
        }
        cluster
    }

    fn broker(&self) -> Broker {
        Broker::kafka(self.config.clone()).unwrap()
    }
}

shared_tests!(Cluster);

/// The mock can neither delete a topic nor forget its offsets.
mod real_broker {
    use flowstore::relay::rdkafka::admin::{AdminClient, AdminOptions};
    use flowstore::relay::rdkafka::client::DefaultClientContext;

    use super::*;
    use crate::relay::until_reset;

    async fn followers_reset_and_go_on(lose_topics: impl AsyncFnOnce(&mut Server, &ClientConfig, &str)) {
        let (mut server, mut config) = (Server::nisshi(), ClientConfig::new());
        config.set("bootstrap.servers", server.kafka_address()).set("fetch.wait.max.ms", "10");
        let rig = Rig::new(Broker::kafka(config.clone()).unwrap()).await;
        let relay = rig.relay();
        let follower = rig.follower::<i64>("numbers").await;
        for value in 0..3 {
            rig.put("a", value, &follower).await;
        }
        assert_eq!(get(&follower, "a").await, Some(2));
        let mut events = follower.subscribe();

        lose_topics(&mut server, &config, &rig.broker.topic("numbers")).await;
        rig.put("a", 3, &follower).await;
        until_reset(&mut events).await;
        assert_eq!(get(&follower, "a").await, Some(3));
        rig.put("a", 4, &follower).await;
        assert_eq!(get(&follower, "a").await, Some(4));
        drop(relay);
    }

    #[tokio::test]
    #[ignore = "scripts/test-kafka runs it"]
    async fn a_restart_that_loses_the_topics_is_a_reset() {
        followers_reset_and_go_on(async |server, _, _| {
            server.stop();
            server.start();
        })
        .await;
    }

    #[tokio::test]
    #[ignore = "scripts/test-kafka runs it"]
    async fn a_topic_that_is_deleted_is_made_again_with_a_reset() {
        followers_reset_and_go_on(async |_, config, topic| {
            let admin: AdminClient<DefaultClientContext> = config.create().unwrap();
            admin.delete_topics(&[topic], &AdminOptions::new()).await.unwrap().remove(0).unwrap();
        })
        .await;
    }
}

#[tokio::test]
async fn faults_of_the_broker_lose_nothing() {
    let cluster = Cluster::mock();
    let rig = Rig::new(cluster.broker()).await;
    let _relay = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let keys: Vec<String> = (0..12).map(|key| key.to_string()).collect();
    let faults = [
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NOT_LEADER_FOR_PARTITION,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_MSG_SIZE_TOO_LARGE,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED,
        RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT,
    ];
    for (value, fault) in (0..).zip(faults) {
        follower.get_many::<String>(&keys).await;
        let mut tx = rig.db.begin().await.unwrap();
        rig.numbers.put_all(&mut tx, keys.iter().map(|key| (key.clone(), value))).await.unwrap();
        cluster.mock.request_errors(RDKafkaApiKey::Produce, &[fault]);
        follower.wait_for(&tx.commit().await.unwrap(), PATIENCE).await.unwrap();
        for key in &keys {
            assert_eq!(get(&follower, key).await, Some(value), "{fault:?}");
        }
    }
    // Each drops its connection. `broker_down` would give up the port, which another test could then take.
    for request in [RDKafkaApiKey::Produce, RDKafkaApiKey::Fetch] {
        cluster.mock.request_errors(request, &[RDKafkaRespErr::RD_KAFKA_RESP_ERR__TRANSPORT; 3]);
    }
    let receipt = put(&rig.db, &rig.numbers, "0", 99).await;
    follower.wait_for(&receipt, PATIENCE).await.unwrap();
    assert_eq!(get(&follower, "0").await, Some(99));
}

#[tokio::test]
async fn lost_retention_is_a_reset() {
    let cluster = Cluster::mock();
    let rig = Rig::new(cluster.broker()).await;
    let _relay = rig.relay();
    let running = rig.follower::<String>("texts").await;
    let behind = rig.broker.feed::<String, String>("texts", Json).await.unwrap();
    // The mock keeps about 5 MB of each partition.
    for _ in 0..10 {
        let receipt = rig.db.auto_commit().put(&running, "k", "v".repeat(900_000)).await.unwrap();
        running.wait_for(&receipt.to_string().parse().unwrap(), PATIENCE).await.unwrap();
    }
    let behind = FlowStore::builder(running.loader()).follow(behind).build().unwrap();
    assert!(matches!(next_event(&mut behind.subscribe()).await, StoreEvent::Reset));
}

#[tokio::test]
async fn someone_elses_plain_deltas_can_be_followed() {
    let cluster = Cluster::mock();
    cluster.mock.create_topic("theirs", 3, 1).unwrap();
    let rig = Rig::new(cluster.broker()).await;
    let store = FlowStore::builder(rig.numbers.loader())
        .follow(rig.broker.plain_feed("theirs").await.unwrap())
        .build()
        .unwrap();
    let (mut events, producer) = (store.subscribe(), cluster.config.create::<FutureProducer>().unwrap());
    for partition in 0..3 {
        let delta = format!(r#"{{"type":"upsert","key":"a","value":{partition},"version":{partition}}}"#);
        producer
            .send(FutureRecord::<(), _>::to("theirs").partition(partition).payload(&delta), Duration::ZERO)
            .await
            .unwrap();
        assert_eq!(next_commit(&mut events).await, one("a", partition.into()));
    }
}

#[tokio::test]
async fn a_mistyped_plain_feed_creates_no_topic() {
    let cluster = Cluster::mock();
    assert_mentions(cluster.broker().plain_feed::<String, i64>("thiers").await, &["\"thiers\"", "does not exist"]);
    cluster.mock.create_topic("thiers", 1, 1).expect("the name must still be free");
}

#[tokio::test]
async fn a_forbidden_topic_is_named_as_such_and_holds_up_no_other_store() {
    let cluster = Cluster::mock();
    let rig = Rig::new(cluster.broker()).await;
    rig.db.store::<String, i64>("extra").open().await.unwrap();
    let (topic, forbidden) = (rig.broker.topic("extra"), RDKafkaRespErr::RD_KAFKA_RESP_ERR_TOPIC_AUTHORIZATION_FAILED);
    cluster.mock.topic_error(&topic, forbidden).unwrap();
    let (_relay, mut errors) = rig.relay_and_errors();
    rig.put("a", 1, &rig.follower("numbers").await).await;
    assert_mentions(next_error_of("extra", &mut errors).await, &[&topic, "authorization failed"]);

    cluster.mock.topic_error(&topic, RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR).unwrap();
    rig.follower::<i64>("extra").await;
}

/// Kafka refuses a topic whose name differs from another's only in `.` and `_`.
#[test]
fn no_two_stores_have_topics_that_collide() {
    let broker = Cluster::mock().broker();
    let topics =
        ["access", "access_control", "access.control", "access_control_control"].map(|store| broker.topic(store));
    let topics = topics.iter().flat_map(|topic| [topic.clone(), format!("{topic}.control")]);
    assert_eq!(topics.map(|topic| topic.replace('.', "_")).collect::<std::collections::BTreeSet<_>>().len(), 8);
    assert_eq!(broker.topic("access_log"), "flowstore.access_log");
}
