//! All that the relay and the feed need of a broker.

use std::collections::BTreeMap;

use futures::future::BoxFuture;
use futures::stream::BoxStream;

use crate::Result;

/// An ordered sequence of messages: a partition, or a whole JetStream stream.
pub(super) type Lane = i32;

/// For each lane, the offset of the next message.
pub(super) type Offsets = BTreeMap<Lane, u64>;

/// Where one store's messages go.
#[derive(Clone)]
pub(super) enum Channel {
    /// The data topic's name. The control topic adds `.control`.
    Relayed(String),
    /// Someone else's stream or topic.
    Plain(String),
}

impl Channel {
    pub fn name(&self) -> &str {
        let (Self::Relayed(name) | Self::Plain(name)) = self;
        name
    }

    pub fn control_name(&self) -> String {
        format!("{}.control", self.name())
    }
}

/// What a channel holds now.
pub(super) struct Extent {
    /// Changes if the channel is re-created, where the broker tells.
    pub identity: String,
    pub starts: Offsets,
    pub ends: Offsets,
    /// Headers and payload together, if the channel has a limit of its own.
    pub largest_message: Option<usize>,
}

#[derive(Default, Hash)]
pub(super) struct Message {
    pub is_control: bool,
    /// What a broker with partitions goes by.
    pub key: Option<String>,
    /// The values are printable ASCII.
    pub headers: Vec<(&'static str, String)>,
    pub payload: Option<Vec<u8>>,
}

pub(super) struct Received {
    pub lane: Lane,
    pub offset: u64,
    pub message: Message,
}

/// Where the broker stored a message, or `None` if it was too large.
pub(super) type Acknowledgement = BoxFuture<'static, Result<Option<(Lane, u64)>>>;

pub(super) trait Adapter: Send + Sync + 'static {
    fn kind(&self) -> &'static str;

    /// Whether a channel is one lane with no holes in its offsets, so that commits arrive whole.
    fn is_one_lane(&self) -> bool;

    /// Whether a channel of this name would be taken for another store's control channel.
    fn confuses(&self, _store: &str) -> bool {
        false
    }

    /// Creates a relayed channel if it is missing.
    fn extent<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Extent>>;

    /// Whether the broker says anything about this channel, be it a refusal. If so, the channel's failure is its own.
    fn answers<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, bool>;

    fn last_control<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Option<Message>>>;

    /// Queues a message, in order with earlier ones. `None` if it is too large.
    fn send<'a>(&'a self, channel: &'a Channel, message: Message) -> BoxFuture<'a, Result<Option<Acknowledgement>>>;

    /// Reads every lane from these offsets. The stream may skip, stall or end.
    fn read<'a>(
        &'a self,
        channel: &'a Channel,
        from: &'a Offsets,
    ) -> BoxFuture<'a, Result<BoxStream<'static, Result<Received>>>>;
}
