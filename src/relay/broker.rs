use std::fmt;
use std::hash::Hasher;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use super::adapter::{Adapter, Channel};
use super::deadline::WithDeadline;
use crate::codec::format::{Format, in_time};
use crate::codec::{Codec, Json, Opening};
use crate::{Error, Feed, Key, Result};

/// A NATS JetStream or Kafka cluster, reached through your own client settings. Cheap to clone.
#[derive(Clone)]
pub struct Broker {
    pub(super) adapter: Arc<dyn Adapter>,
    pub(super) prefix: String,
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_' || c == '-'
}

impl Broker {
    /// NATS JetStream. Each store gets a stream, unless you have created it.
    #[cfg(feature = "nats")]
    pub fn nats(jetstream: async_nats::jetstream::Context) -> Self {
        Self::new(super::nats::Nats(jetstream))
    }

    /// Kafka. **Experimental**: it has been tested only on librdkafka's mock cluster, and may change.
    ///
    /// Each store gets a data and a control topic, unless you have created them. Idempotence and
    /// the handling of offsets are set over your configuration.
    ///
    /// # Errors
    /// librdkafka refuses the configuration.
    #[cfg(feature = "kafka")]
    pub fn kafka(config: rdkafka::ClientConfig) -> Result<Self> {
        super::kafka::Kafka::new(config).map(Self::new)
    }

    fn new(adapter: impl Adapter) -> Self {
        Self { adapter: Arc::new(WithDeadline(adapter)), prefix: "flowstore".into() }
    }

    /// What topics' names start with; the default is `flowstore`. Give each database its own.
    ///
    /// # Errors
    /// It is not 1 to 64 ASCII letters, digits and hyphens.
    pub fn prefix(self, prefix: &str) -> Result<Self> {
        if !(1..=64).contains(&prefix.len()) || !prefix.chars().all(|c| is_plain(c) && c != '_') {
            return Err(Error::invalid(format!(
                "the prefix {prefix:?} must be 1 to 64 ASCII letters, digits and hyphens"
            )));
        }
        Ok(Self { prefix: prefix.into(), ..self })
    }

    /// The subject or topic of a store's deltas: `flowstore.accounts`. A name with other
    /// characters than letters, digits, `_` and `-` is cleaned and given a hash. So, on Kafka, is one
    /// that ends in `_control`, which Kafka would take for the control topic of another store.
    pub fn topic(&self, store: &str) -> String {
        if (1..=100).contains(&store.len()) && store.chars().all(is_plain) && !self.adapter.confuses(store) {
            return format!("{}.{store}", self.prefix);
        }
        let mut hash = fnv::FnvHasher::default();
        hash.write(store.as_bytes());
        let cleaned: String = store.chars().take(100).map(|c| if is_plain(c) { c } else { '-' }).collect();
        format!("{}.{cleaned}-{:016x}", self.prefix, hash.finish())
    }

    /// A feed of what a relay publishes for this store, from now on. A store that follows it reads
    /// through until the relay's first checkpoint. For an adopted table, the codec is [`Json`].
    ///
    /// # Errors
    /// The broker's. Later failures show in the store's status, and are retried.
    pub async fn feed<K, V>(&self, store: &str, codec: impl Codec<V>) -> Result<Feed<K, V>>
    where
        K: Key + DeserializeOwned,
        V: Send + Sync + 'static,
    {
        let mut opening = Opening { store: store.into(), schemas: None, writes: false, migrated: Vec::new() };
        in_time(codec.open(&mut opening)).await??;
        let format = Format::new(store.into(), Arc::new(codec));
        let opened = super::feed::open(Arc::clone(&self.adapter), Channel::Relayed(self.topic(store)), format);
        opened.await.map_err(|error| error.in_store(store))
    }

    /// A feed of the JSON deltas that someone else, such as a Kotlin FlowStore, publishes to this
    /// JetStream stream or Kafka topic. It has no checkpoints, so no receipts can be waited for.
    ///
    /// # Errors
    /// The broker's, or there is no such stream or topic.
    pub async fn plain_feed<K, V>(&self, stream_or_topic: &str) -> Result<Feed<K, V>>
    where
        K: Key + DeserializeOwned,
        V: serde::Serialize + DeserializeOwned + Send + Sync + 'static,
    {
        let format = Format::new(stream_or_topic.into(), Arc::new(Json));
        super::feed::open(Arc::clone(&self.adapter), Channel::Plain(stream_or_topic.into()), format).await
    }
}

impl fmt::Debug for Broker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Broker").field("kind", &self.adapter.kind()).field("prefix", &self.prefix).finish()
    }
}
