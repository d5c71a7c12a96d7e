//! Kafka. A channel's lanes are the data topic's partitions, and the control topic's first.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use async_stream::stream;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication, TopicResult};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{Consumer, StreamConsumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Header, Headers, Message as _, OwnedHeaders};
use rdkafka::metadata::Metadata;
use rdkafka::producer::{FutureProducer, FutureRecord, Producer};
use rdkafka::{ClientConfig, Offset, TopicPartitionList};

use super::adapter::{Acknowledgement, Adapter, Channel, Extent, Lane, Message, Offsets, Received};
use super::wire::HEADERS;
use crate::model::Kind;
use crate::task::Backoff;
use crate::{Error, Result};

const CONTROL: Lane = -1;
const AUTO_CREATE: &str = "allow.auto.create.topics";
const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Kafka {
    config: ClientConfig,
    current: parking_lot::Mutex<Client>,
    /// Looks at others' topics. A broker may create any topic that `current` asks about. Made when first needed.
    onlooker: parking_lot::Mutex<Option<FutureProducer>>,
}

/// An idempotent producer never recovers from a fatal error, nor from a broker that has forgotten its id and
/// refuses its messages until they time out. After either it is replaced.
#[derive(Clone)]
struct Client {
    producer: FutureProducer,
    has_timed_out: Arc<AtomicBool>,
}

fn failure(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Error {
    Error::retryable(error).context("Kafka")
}

fn is_too_large(error: &KafkaError) -> bool {
    error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageSizeTooLarge)
}

/// librdkafka's requests, and the closing of its clients, block.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, KafkaError> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(failure)?.map_err(failure)
}

fn topic_and_partition(channel: &Channel, lane: Lane) -> (String, i32) {
    if lane == CONTROL { (channel.control_name(), 0) } else { (channel.name().to_owned(), lane) }
}

fn received(channel: &Channel, record: &BorrowedMessage<'_>) -> Received {
    let is_control = record.topic() != channel.name();
    let headers = record.headers().into_iter().flat_map(Headers::iter).filter_map(|header| {
        Some((
            HEADERS.into_iter().find(|name| *name == header.key)?,
            String::from_utf8_lossy(header.value?).into_owned(),
        ))
    });
    let message =
        Message { is_control, key: None, headers: headers.collect(), payload: record.payload().map(<[u8]>::to_vec) };
    Received {
        lane: if is_control { CONTROL } else { record.partition() },
        offset: record.offset().unsigned_abs(),
        message,
    }
}

fn new_client(config: &ClientConfig) -> Result<Client, KafkaError> {
    let mut config = config.clone();
    if config.get("message.timeout.ms").or(config.get("delivery.timeout.ms")).is_none() {
        config.set("message.timeout.ms", "15000");
    }
    // The partitioner is the Java client's, so that others can tell where a key is.
    let producer = config.set("enable.idempotence", "true").set("partitioner", "murmur2_random").create()?;
    Ok(Client { producer, has_timed_out: Arc::default() })
}

/// Closes its consumer off the runtime's threads.
struct Reader(Option<StreamConsumer>);

impl Drop for Reader {
    fn drop(&mut self) {
        if let (Some(consumer), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) {
            runtime.spawn_blocking(move || drop(consumer));
        }
    }
}

impl Kafka {
    pub fn new(config: ClientConfig) -> Result<Self> {
        // The client's message can quote a secret from the configuration.
        let client = new_client(&config).map_err(|error| match error {
            KafkaError::ClientConfig(_, _, setting, _) => {
                Error::invalid(format!("Kafka refuses the setting {setting:?}"))
            }
            other => Error::caused_by(Kind::Invalid, other).context("Kafka"),
        })?;
        Ok(Self { config, current: client.into(), onlooker: None.into() })
    }

    fn client(&self) -> Result<Client> {
        let mut current = self.current.lock();
        if current.has_timed_out.load(Ordering::Relaxed) || current.producer.client().fatal_error().is_some() {
            *current = new_client(&self.config).map_err(failure)?;
        }
        Ok(current.clone())
    }

    /// The client that asks about this channel's topics.
    fn inquirer(&self, channel: &Channel) -> Result<FutureProducer> {
        if matches!(channel, Channel::Relayed(_)) {
            return Ok(self.client()?.producer);
        }
        let mut onlooker = self.onlooker.lock();
        if let Some(made) = &*onlooker {
            return Ok(made.clone());
        }
        Ok(onlooker.insert(self.config.clone().set(AUTO_CREATE, "false").create().map_err(failure)?).clone())
    }

    async fn metadata(&self, channel: &Channel, topic: &str) -> Result<Metadata> {
        let (inquirer, topic) = (self.inquirer(channel)?, topic.to_owned());
        blocking(move || inquirer.client().fetch_metadata(Some(&topic), TIMEOUT)).await
    }

    /// None if the topic is missing, or is still being created.
    async fn partitions(&self, channel: &Channel, topic: &str) -> Result<Vec<i32>> {
        let metadata = self.metadata(channel, topic).await?;
        let Some(found) = metadata.topics().first() else { return Ok(Vec::new()) };
        match found.error().map(RDKafkaErrorCode::from) {
            None | Some(RDKafkaErrorCode::UnknownTopicOrPartition | RDKafkaErrorCode::LeaderNotAvailable) => {
                Ok(found.partitions().iter().map(|partition| partition.id()).collect())
            }
            Some(code) => Err(failure(format!("the topic {topic:?} cannot be used: {code}"))),
        }
    }

    /// The topic's partitions. A relayed one that is missing is created with the broker's defaults.
    async fn ensure(&self, channel: &Channel, topic: &str) -> Result<Vec<i32>> {
        let partitions = self.partitions(channel, topic).await?;
        if !partitions.is_empty() {
            return Ok(partitions);
        }
        if matches!(channel, Channel::Plain(_)) {
            return Err(failure(format!("the topic {topic:?} does not exist")));
        }
        let admin: AdminClient<DefaultClientContext> = self.config.create().map_err(failure)?;
        let options = AdminOptions::new().request_timeout(Some(TIMEOUT)).operation_timeout(Some(TIMEOUT));
        let new = NewTopic::new(topic, -1, TopicReplication::Fixed(-1));
        admin.create_topics([&new], &options).await.map_err(failure)?.into_iter().try_for_each(created)?;
        // Brokers hear of a new topic a little later. The deadline on every call ends this.
        let mut backoff = Backoff::new();
        loop {
            match self.partitions(channel, topic).await? {
                partitions if partitions.is_empty() => backoff.wait().await,
                partitions => return Ok(partitions),
            }
        }
    }
}

/// The request succeeds even if the broker refuses the topic.
fn created(answer: TopicResult) -> Result<()> {
    match answer {
        Ok(_) | Err((_, RDKafkaErrorCode::TopicAlreadyExists)) => Ok(()),
        Err((topic, code)) => Err(failure(format!("the topic {topic:?} could not be created: {code}"))),
    }
}

impl Adapter for Kafka {
    fn kind(&self) -> &'static str {
        "kafka"
    }

    fn is_one_lane(&self) -> bool {
        false
    }

    /// Kafka allows no two topics whose names differ only in `.` and `_`.
    fn confuses(&self, store: &str) -> bool {
        store.ends_with("_control")
    }

    fn extent<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Extent>> {
        Box::pin(async move {
            let relayed = matches!(channel, Channel::Relayed(_));
            if channel.name().contains('\0') {
                return Err(Error::invalid("a topic's name cannot hold NUL"));
            }
            let mut lanes = self.ensure(channel, channel.name()).await?;
            if relayed {
                self.ensure(channel, &channel.control_name()).await?;
                lanes.push(CONTROL);
            }
            let (producer, channel) = (self.inquirer(channel)?, channel.clone());
            blocking(move || {
                // The client shows no topic id. A re-created topic is known by its offsets going
                // back, which the relay checks and announces too.
                let mut extent = Extent {
                    identity: String::new(),
                    starts: Offsets::new(),
                    ends: Offsets::new(),
                    largest_message: None,
                };
                for lane in lanes {
                    let (topic, partition) = topic_and_partition(&channel, lane);
                    let (start, end) = producer.client().fetch_watermarks(&topic, partition, TIMEOUT)?;
                    extent.starts.insert(lane, start.unsigned_abs());
                    extent.ends.insert(lane, end.unsigned_abs());
                }
                Ok(extent)
            })
            .await
        })
    }

    fn answers<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, bool> {
        self.metadata(channel, channel.name()).map(|metadata| metadata.is_ok()).boxed()
    }

    fn last_control<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Option<Message>>> {
        Box::pin(async move {
            let extent = self.extent(channel).await?;
            let Some(end) = extent.ends.get(&CONTROL).filter(|end| Some(*end) > extent.starts.get(&CONTROL)) else {
                return Ok(None);
            };
            let mut last = self.read(channel, &[(CONTROL, end - 1)].into()).await?;
            Ok(tokio::time::timeout(TIMEOUT, last.next()).await.map_err(failure)?.transpose()?.map(|last| last.message))
        })
    }

    fn send<'a>(&'a self, channel: &'a Channel, message: Message) -> BoxFuture<'a, Result<Option<Acknowledgement>>> {
        Box::pin(async move {
            let Message { is_control, key, headers, payload } = message;
            let topic = if is_control { channel.control_name() } else { channel.name().to_owned() };
            let headers = headers
                .iter()
                .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
            let partition = is_control.then_some(0);
            let mut record = FutureRecord {
                topic: &topic,
                partition,
                payload: payload.as_ref(),
                key: key.as_ref(),
                timestamp: None,
                headers: Some(headers),
            };
            let (delivery, has_timed_out) = loop {
                let client = self.client()?;
                match client.producer.send_result(record) {
                    Ok(delivery) => break (delivery, client.has_timed_out),
                    Err((error, _)) if is_too_large(&error) => return Ok(None),
                    Err((KafkaError::MessageProduction(RDKafkaErrorCode::QueueFull), unsent)) => record = unsent,
                    Err((error, _)) => return Err(failure(error)),
                }
                tokio::time::sleep(Duration::from_millis(10)).await;
            };
            let acknowledgement = delivery.map(move |delivered| match delivered.map_err(failure)? {
                Ok(stored) => {
                    Ok(Some((if is_control { CONTROL } else { stored.partition }, stored.offset.unsigned_abs())))
                }
                Err((error, _)) if is_too_large(&error) => Ok(None),
                Err((error, _)) => {
                    let is_timeout = error.rdkafka_error_code() == Some(RDKafkaErrorCode::MessageTimedOut);
                    has_timed_out.fetch_or(is_timeout, Ordering::Relaxed);
                    Err(failure(error))
                }
            });
            Ok(Some(acknowledgement.boxed()))
        })
    }

    fn read<'a>(
        &'a self,
        channel: &'a Channel,
        from: &'a Offsets,
    ) -> BoxFuture<'a, Result<BoxStream<'static, Result<Received>>>> {
        Box::pin(async move {
            let mut config = self.config.clone();
            // `assign` needs a group, though none is joined.
            config.set("group.id", self.config.get("group.id").unwrap_or("flowstore"));
            let consumer: StreamConsumer = config
                .set("enable.auto.commit", "false")
                .set(AUTO_CREATE, "false")
                .set("auto.offset.reset", "error")
                .create()
                .map_err(failure)?;
            let mut partitions = TopicPartitionList::new();
            for (lane, offset) in from {
                let (topic, partition) = topic_and_partition(channel, *lane);
                partitions
                    .add_partition_offset(&topic, partition, Offset::Offset(offset.cast_signed()))
                    .map_err(failure)?;
            }
            consumer.assign(&partitions).map_err(failure)?;
            let (reader, channel) = (Reader(Some(consumer)), channel.clone());
            let records = stream! {
                let reader = reader;
                while let Some(consumer) = &reader.0 {
                    yield consumer.recv().await.map(|record| received(&channel, &record)).map_err(failure);
                }
            };
            Ok(records.boxed())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The mock cluster takes no request to create a topic.
    #[test]
    fn a_refused_creation_names_its_cause() {
        let refusal = created(Err(("t".into(), RDKafkaErrorCode::PolicyViolation))).unwrap_err().to_string();
        assert!(refusal.contains("\"t\" could not be created: PolicyViolation"), "{refusal}");
        created(Err(("t".into(), RDKafkaErrorCode::TopicAlreadyExists))).unwrap();
    }
}
