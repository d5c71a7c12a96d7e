use std::collections::BTreeMap;
use std::time::Duration;

use flowstore::codec::Json;
use flowstore::relay::async_nats::jetstream::stream::{Config, DiscardPolicy, StorageType};
use flowstore::relay::async_nats::jetstream::{self, Context};
use flowstore::relay::async_nats::{self, HeaderMap};
use flowstore::relay::{Broker, Relay};
use flowstore::{FlowStore, Health, StoreEvent};
use tokio_util::task::AbortOnDropHandle;

use super::{Rig, next_error_of, shared_tests, until_reset};
use crate::place::{get, one, put, sql};
use crate::servers::Server;
use crate::streams::{PATIENCE, assert_mentions, eventually, next_commit, next_event};

struct Cluster {
    server: Server,
    jetstream: Context,
}

impl Cluster {
    async fn start() -> Self {
        let server = Server::nats();
        Self { jetstream: jetstream::new(async_nats::connect(server.nats_url()).await.unwrap()), server }
    }

    fn broker(&self) -> Broker {
        Broker::nats(self.jetstream.clone())
    }

    async fn last(&self, subject: &str) -> (HeaderMap, Vec<u8>) {
        let stream = self.jetstream.get_stream(self.jetstream.stream_by_subject(subject).await.unwrap()).await.unwrap();
        let message = stream.get_last_raw_message_by_subject(subject).await.unwrap();
        (message.headers, message.payload.into())
    }

    async fn publish(&self, subject: &str, headers: HeaderMap, payload: impl Into<Vec<u8>>) {
        self.jetstream
            .publish_with_headers(subject.to_owned(), headers, payload.into().into())
            .await
            .unwrap()
            .await
            .unwrap();
    }
}

shared_tests!(Cluster);

#[tokio::test]
async fn commits_arrive_whole_as_kotlin_events() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let _relay = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let (mut events, mut tx) = (follower.subscribe(), rig.db.begin().await.unwrap());
    rig.numbers.put_all(&mut tx, (0..3000).map(|number| (format!("{number:04}"), number))).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(next_commit(&mut events).await.len(), 3000);

    let (headers, payload) = cluster.last(&rig.broker.topic("numbers")).await;
    assert_eq!(String::from_utf8(payload).unwrap(), r#"{"type":"upsert","key":"2999","value":2999,"version":3000}"#);
    let expected =
        [("type", "upsert"), ("key", "IjI5OTki"), ("version", "3000"), ("codec", "json"), ("commit", "3000/2999/3000")];
    for (name, value) in expected {
        assert_eq!(headers.get(format!("flowstore-{name}")).unwrap().as_str(), value);
    }
}

#[cfg(feature = "avro")]
#[tokio::test(flavor = "multi_thread")]
async fn an_avro_message_is_the_stored_record() {
    use crate::schemas::{V1, v1};

    let cluster = Cluster::start().await;
    let (rig, codec) = (Rig::new(cluster.broker()).await, v1());
    let _relay = rig.relay();
    let feed = rig.broker.feed("users", codec.clone()).await.unwrap();
    let users = rig.db.store::<u8, V1>("users").codec(codec).follow(feed).open().await.unwrap();
    eventually(async || users.status().health() == Health::Live).await;
    let mut events = users.subscribe();
    rig.db.auto_commit().put(&users, &1, V1 { name: "a".into() }).await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(1, Some(V1 { name: "a".into() }))]);
    let topic = rig.broker.topic("users");
    assert_eq!(
        hex::encode_upper(cluster.last(&topic).await.1),
        rig.place.shell("SELECT hex(value) FROM flowstore_entries")
    );
    rig.db.auto_commit().remove(&users, &1).await.unwrap();
    assert_eq!((next_commit(&mut events).await, cluster.last(&topic).await.1), (vec![(1, None)], Vec::new()));
}

#[tokio::test]
async fn a_feed_that_nobody_polled_resumes_after_the_broker_restarts() {
    let mut cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let _relay = rig.relay();
    let running = rig.follower::<i64>("numbers").await;
    let unpolled = rig.broker.feed::<String, i64>("numbers", Json).await.unwrap();
    let mut running_events = running.subscribe();
    cluster.server.stop();
    let receipt = put(&rig.db, &rig.numbers, "a", 1).await;
    cluster.server.start();

    let late = FlowStore::builder(rig.numbers.loader()).follow(unpolled).build().unwrap();
    for (store, events) in [(&late, &mut late.subscribe()), (&running, &mut running_events)] {
        assert_eq!(next_commit(events).await, one("a", 1));
        store.wait_for(&receipt, PATIENCE).await.unwrap();
    }
}

#[tokio::test]
async fn lost_retention_and_a_recreated_stream_are_resets() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let _relay = rig.relay();
    let running = rig.follower::<i64>("numbers").await;
    let name = rig.broker.topic("numbers").replace('.', "_");
    let behind = rig.broker.feed::<String, i64>("numbers", Json).await.unwrap();
    rig.put("a", 1, &running).await;
    cluster.jetstream.get_stream(&name).await.unwrap().purge().await.unwrap();
    let behind = FlowStore::builder(rig.numbers.loader()).follow(behind).build().unwrap();
    assert!(matches!(next_event(&mut behind.subscribe()).await, StoreEvent::Reset));

    let mut events = running.subscribe();
    cluster.jetstream.delete_stream(&name).await.unwrap();
    put(&rig.db, &rig.numbers, "a", 2).await;
    until_reset(&mut events).await;
    rig.put("b", 1, &running).await;
    assert_eq!(get(&running, "a").await, Some(2));
}

#[tokio::test]
async fn what_a_replaced_relay_still_sends_is_ignored() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let (first, topic) = (rig.relay(), rig.broker.topic("numbers"));
    let follower = rig.follower::<i64>("numbers").await;
    rig.put("a", 1, &follower).await;
    let control = format!("{topic}.control");
    let held_back = [(&topic, cluster.last(&topic).await), (&control, cluster.last(&control).await)];
    drop(first);
    let _second = rig.relay();
    rig.put("a", 2, &follower).await;

    let mut events = follower.subscribe();
    for (subject, (headers, payload)) in held_back {
        cluster.publish(subject, headers, payload).await;
    }
    rig.put("b", 1, &follower).await;
    assert_eq!((next_commit(&mut events).await, get(&follower, "a").await), (one("b", 1).into(), Some(2)));
}

#[tokio::test]
async fn someone_elses_plain_deltas_can_be_followed() {
    let mut cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    assert_mentions(rig.broker.plain_feed::<String, i64>("theirs").await, &["not found"]);
    cluster.jetstream.create_stream("theirs").await.unwrap();
    let store = FlowStore::builder(rig.numbers.loader())
        .follow(rig.broker.plain_feed("theirs").await.unwrap())
        .build()
        .unwrap();
    let mut events = store.subscribe();
    cluster.publish("theirs", HeaderMap::new(), "not a delta").await;
    cluster.publish("theirs", HeaderMap::new(), r#"{"version":7,"value":1,"key":"a","type":"upsert"}"#).await;
    assert!(matches!(next_event(&mut events).await, StoreEvent::Lagged));
    assert_eq!(next_commit(&mut events).await, one("a", 1));
    assert_mentions(store.wait_for(&put(&rig.db, &rig.numbers, "a", 1).await, Duration::MAX).await, &["plain deltas"]);

    cluster.server.stop();
    eventually(async || store.status().health() == Health::Stale).await;
    cluster.server.start();
    eventually(async || store.status().health() == Health::Live).await;
}

#[tokio::test]
async fn a_broker_that_lost_its_newest_messages_and_has_others_in_their_place_gives_a_reset() {
    let mut cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let (relay, control) = (rig.relay(), format!("{}.control", rig.broker.topic("numbers")));
    let follower = rig.follower::<i64>("numbers").await;
    let (headers, payload) = cluster.last(&control).await;
    cluster.server.stop();
    cluster.server.copy("data", "backup");
    cluster.server.start();
    rig.put("a", 1, &follower).await;
    drop(relay);

    // The follower runs on this thread, so it sees nothing until the stream is longer than before.
    let mut events = follower.subscribe();
    cluster.server.stop();
    cluster.server.copy("backup", "data");
    cluster.server.start();
    let url = cluster.server.nats_url();
    let refill = async move {
        let jetstream = jetstream::new(async_nats::connect(url).await.unwrap());
        for _ in 0..1000 {
            let sent = jetstream.publish_with_headers(control.clone(), headers.clone(), payload.clone().into());
            sent.await.unwrap().await.unwrap();
        }
    };
    std::thread::spawn(|| tokio::runtime::Runtime::new().unwrap().block_on(refill)).join().unwrap();
    until_reset(&mut events).await;
}

#[tokio::test]
async fn a_client_that_allows_few_messages_in_flight_does_not_stall_the_relay() {
    let cluster = Cluster::start().await;
    let client = async_nats::connect(cluster.server.nats_url()).await.unwrap();
    let jetstream = jetstream::ContextBuilder::new().max_ack_inflight(4).backpressure_on_inflight(true).build(client);
    let rig = Rig::new(Broker::nats(jetstream)).await;
    let _relay = rig.relay();
    let follower = rig.follower::<i64>("numbers").await;
    let (mut events, mut tx) = (follower.subscribe(), rig.db.begin().await.unwrap());
    rig.numbers.put_all(&mut tx, (0..100).map(|number| (number.to_string(), number))).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(next_commit(&mut events).await.len(), 100);
}

#[tokio::test]
async fn a_silent_broker_is_an_error_whatever_its_clients_timeout() {
    let server = Server::nats();
    let (port, proxy) = crate::proxy::start(server.port).await;
    let patient = async_nats::ConnectOptions::new().request_timeout(None).ping_interval(Duration::from_secs(3600));
    let mut jetstream = jetstream::new(patient.connect(format!("nats://127.0.0.1:{port}")).await.unwrap());
    jetstream.set_timeout(Duration::from_secs(3600));
    proxy.silence();
    tokio::time::pause();
    let broker = Broker::nats(jetstream);
    let feed = tokio::time::timeout(PATIENCE, broker.feed::<String, i64>("numbers", Json)).await.unwrap();
    assert_mentions(feed, &["the broker did not answer"]);
}

/// Otherwise its successor would start at the log's end, past commits that followers wait for.
#[tokio::test(flavor = "multi_thread")]
async fn the_first_relay_announces_nothing_until_it_has_saved_its_cursor() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    rig.place.shell(
        "CREATE TRIGGER refuse BEFORE UPDATE OF cursor ON flowstore_relays BEGIN SELECT raise(ABORT, 'no saving'); END",
    );
    let (report, mut errors) = tokio::sync::mpsc::unbounded_channel();
    let relay = Relay::new(&rig.db, &rig.broker).on_error(move |error| _ = report.send(error.clone()));
    let _relay = AbortOnDropHandle::new(tokio::spawn(relay.run()));
    assert_mentions(Err::<(), _>(errors.recv().await.unwrap()), &["no saving"]);
    assert!(cluster.jetstream.stream_by_subject(rig.broker.topic("numbers")).await.is_err());

    sql(&rig.db, "DROP TRIGGER refuse").await;
    rig.put("a", 1, &rig.follower("numbers").await).await;
}

#[tokio::test]
async fn a_store_whose_stream_is_refused_holds_up_no_other() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let rival = Config { name: "rival".into(), subjects: vec![rig.broker.topic("extra")], ..Config::default() };
    cluster.jetstream.create_stream(rival).await.unwrap();
    let extra = rig.db.store("extra").open().await.unwrap();
    let (_relay, mut errors) = rig.relay_and_errors();
    let follower = rig.follower::<i64>("numbers").await;
    let receipt = put(&rig.db, &extra, "a", 1).await;
    rig.put("a", 1, &follower).await;
    assert_mentions(next_error_of("extra", &mut errors).await, &["overlap"]);

    cluster.jetstream.delete_stream("rival").await.unwrap();
    rig.follower::<i64>("extra").await.wait_for(&receipt, PATIENCE).await.unwrap();
    assert_eq!(
        cluster.last(&rig.broker.topic("extra")).await.1,
        br#"{"type":"upsert","key":"a","value":1,"version":1}"#
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_stream_holds_up_no_other_and_then_gets_what_it_missed() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let extra = rig.db.store("extra").open().await.unwrap();
    let (mut relay, mut errors) = rig.relay_and_errors();
    let (follower, behind) = (rig.follower::<i64>("numbers").await, rig.follower::<i64>("extra").await);
    let mut events = behind.subscribe();
    let mut stream = cluster.jetstream.get_stream(rig.broker.topic("extra").replace('.', "_")).await.unwrap();
    let roomy = stream.cached_info().config.clone();

    for (first, is_replaced) in [(10, false), (20, true)] {
        let max_messages = stream.info().await.unwrap().state.messages.cast_signed() + 20;
        let small = Config { max_messages, discard: DiscardPolicy::New, ..roomy.clone() };
        cluster.jetstream.update_stream(small).await.unwrap();
        let mut tx = rig.db.begin().await.unwrap();
        extra.put_all(&mut tx, (0..100).map(|key| (key.to_string(), first))).await.unwrap();
        tx.commit().await.unwrap();
        put(&rig.db, &extra, "a", first).await;
        let saved = || rig.place.shell("SELECT cursor FROM flowstore_relays");
        rig.put("a", first, &follower).await;
        assert_mentions(next_error_of("extra", &mut errors).await, &["maximum messages"]);
        if is_replaced {
            eventually(async || follower.status().cursor().is_some_and(|cursor| cursor.to_string() == saved())).await;
            drop(relay);
            (relay, errors) = rig.relay_and_errors();
        }

        cluster.jetstream.update_stream(&roomy).await.unwrap();
        // A commit may come twice. A reset would be a panic.
        let mut missed =
            vec![(0..100).map(|key| (key.to_string(), Some(first))).collect(), BTreeMap::from(one("a", first))];
        while !missed.is_empty() {
            let commit = BTreeMap::from_iter(next_commit(&mut events).await);
            missed.retain(|missed| *missed != commit);
        }
        put(&rig.db, &extra, "a", first + 1).await;
        while next_commit(&mut events).await != one("a", first + 1) {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_too_long_for_a_header_is_a_reset() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    rig.place.shell("CREATE TABLE pages (url text PRIMARY KEY, hits bigint)");
    let pages = rig.db.adopt::<String, serde_json::Value>("pages").open().await.unwrap();
    let _relay = rig.relay();
    let feed = rig.broker.feed::<String, serde_json::Value>("pages", Json).await.unwrap();
    let follower = FlowStore::builder(pages.loader()).follow(feed).build().unwrap();
    eventually(async || follower.status().health() == Health::Live).await;
    let (mut events, long) = (follower.subscribe(), "k".repeat(50_000));
    assert_eq!(follower.get(&long).await.unwrap(), None);

    sql(&rig.db, &format!("INSERT INTO pages VALUES ('{long}', 1)")).await;
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(follower.get(&long).await.unwrap().unwrap()["hits"], 1);
    sql(&rig.db, "INSERT INTO pages VALUES ('short', 2)").await;
    assert_eq!(next_commit(&mut events).await[0].0, "short");
}

#[tokio::test]
async fn a_backlog_of_large_messages_does_not_get_the_client_cut_off() {
    let cluster = Cluster::start().await;
    let rig = Rig::new(cluster.broker()).await;
    let theirs = Config { name: "theirs".into(), storage: StorageType::Memory, ..Config::default() };
    cluster.jetstream.create_stream(theirs).await.unwrap();
    let feed = rig.broker.plain_feed("theirs").await.unwrap();
    // The server holds 64 MiB for a client. These are not JSON, which spares the test their parsing.
    for _ in 0..150 {
        cluster.publish("theirs", HeaderMap::new(), vec![0; 900_000]).await;
    }
    cluster.publish("theirs", HeaderMap::new(), r#"{"type":"upsert","key":"a","value":1,"version":1}"#).await;

    let store = FlowStore::builder(rig.numbers.loader()).follow(feed).build().unwrap();
    let mut events = store.subscribe();
    while !matches!(next_event(&mut events).await, StoreEvent::Commit(_)) {}
    let log = std::fs::read_to_string(cluster.server.path("log")).unwrap();
    assert!(!log.contains("Slow Consumer"), "{log}");
}
