//! Reads a channel's messages with none missing.
//!
//! Brokers' clients skip lost messages in silence, so that is checked here. A *lane* is a partition, or a
//! JetStream stream.
//!
//! The invariant: each lane's messages reach the assembler by consecutive offsets, all from one history of the
//! channel. Where that cannot be kept, reading goes on from the channel's end, with a reset.
//!
//! | It finds | Which may be | So it |
//! |---|---|---|
//! | another identity, or its place outside the channel | a re-created channel, or lost retention | resets |
//! | another message at its last offset | a broker that lost its newest messages, and used their offsets again | resets |
//! | a hole | a message lost on the way | connects again, and resets if the hole is still there |
//! | silence, though the channel has more | a dead subscription | connects again |
//! | another number of lanes | an added partition | resets |

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use futures::StreamExt;
use futures::stream::BoxStream;
use tokio::time::Instant;

use super::adapter::{Adapter, Channel, Extent, Lane, Received};
use super::assemble::{Assembled, Assembler};
use crate::model::Kind;
use crate::{Error, Result};

/// After this much silence the broker is asked whether there really is nothing.
const SILENCE: Duration = Duration::from_millis(1500);

/// How often a plain feed that is never silent looks for new partitions. A relay names its own.
const LANE_CHECK: Duration = Duration::from_secs(3);

type Messages = BoxStream<'static, Result<Received>>;

pub(super) struct Reading {
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    identity: String,
    assembler: Assembler,
    /// `None` while disconnected.
    messages: Option<Messages>,
    /// The hash of each lane's last message, which each connection reads again.
    last_seen: BTreeMap<Lane, u64>,
    /// The lanes that have yet to repeat it.
    unconfirmed: BTreeSet<Lane>,
    /// A new message has come since it last connected.
    pub has_heard: bool,
    /// Grows while a connection is slow to give its first message.
    patience: Duration,
    next_lane_check: Instant,
}

impl Reading {
    pub async fn at_end(adapter: Arc<dyn Adapter>, channel: Channel) -> Result<Self> {
        let Extent { identity, ends, .. } = adapter.extent(&channel).await?;
        let assembler = Assembler::new(ends, adapter.is_one_lane());
        let (last_seen, unconfirmed) = Default::default();
        Ok(Self {
            adapter,
            channel,
            identity,
            assembler,
            messages: None,
            last_seen,
            unconfirmed,
            has_heard: false,
            patience: SILENCE,
            next_lane_check: Instant::now() + LANE_CHECK,
        })
    }

    pub fn is_connected(&self) -> bool {
        self.messages.is_some()
    }

    /// Waits for one message, or for one check of the broker. An error leaves it disconnected.
    pub async fn next(&mut self) -> Result<Vec<Assembled>> {
        match self.messages.take() {
            None => self.connect().await,
            Some(messages) if self.is_others_topic() && Instant::now() >= self.next_lane_check => {
                self.check_lanes(messages).await
            }
            Some(mut messages) => match tokio::time::timeout(self.patience, messages.next()).await {
                Err(_) => self.after_silence(messages).await.map(|()| Vec::new()),
                Ok(None) => Err(Error::new(Kind::Retryable, "the broker ended the subscription")),
                Ok(Some(received)) => self.take(received?, messages).await,
            },
        }
    }

    fn is_others_topic(&self) -> bool {
        matches!(self.channel, Channel::Plain(_)) && !self.adapter.is_one_lane()
    }

    async fn check_lanes(&mut self, messages: Messages) -> Result<Vec<Assembled>> {
        let extent = self.adapter.extent(&self.channel).await?;
        self.next_lane_check = Instant::now() + LANE_CHECK;
        self.messages = (extent.ends.len() == self.assembler.position.len()).then_some(messages);
        Ok(if self.is_connected() { Vec::new() } else { self.reset(extent) })
    }

    fn reset(&mut self, extent: Extent) -> Vec<Assembled> {
        (self.identity, self.assembler) = (extent.identity, Assembler::new(extent.ends, self.adapter.is_one_lane()));
        self.last_seen.clear();
        vec![Assembled::Reset]
    }

    fn continues(&self, extent: &Extent) -> bool {
        let position = &self.assembler.position;
        let within = |(lane, offset)| extent.starts.get(lane) <= Some(offset) && Some(offset) <= extent.ends.get(lane);
        extent.identity == self.identity && extent.ends.len() == position.len() && position.iter().all(within)
    }

    async fn connect(&mut self) -> Result<Vec<Assembled>> {
        let extent = self.adapter.extent(&self.channel).await?;
        if !self.continues(&extent) {
            return Ok(self.reset(extent));
        }
        let mut from = self.assembler.position.clone();
        self.unconfirmed.clear();
        for (lane, offset) in &mut from {
            if self.last_seen.contains_key(lane) && extent.starts.get(lane) < Some(offset) {
                *offset -= 1;
                self.unconfirmed.insert(*lane);
            }
        }
        self.messages = Some(self.adapter.read(&self.channel, &from).await?);
        self.has_heard = false;
        Ok(Vec::new())
    }

    async fn after_silence(&mut self, messages: Messages) -> Result<()> {
        let extent = self.adapter.extent(&self.channel).await?;
        if self.continues(&extent) && extent.ends == self.assembler.position {
            self.messages = Some(messages);
        } else if !self.has_heard {
            // A connection that is only slow to start must not be cut off on every try.
            self.patience = (self.patience * 2).min(Duration::from_secs(30));
        }
        Ok(())
    }

    async fn take(&mut self, received: Received, messages: Messages) -> Result<Vec<Assembled>> {
        let expected = self.assembler.position.get(&received.lane).copied();
        let hash = FixedState::default().hash_one(&received.message);
        let is_repeat = self.unconfirmed.remove(&received.lane) && expected == Some(received.offset + 1);
        // Others' Kafka topics have holes where their transactions end. Lost retention is an error there.
        let holes_are_normal = self.is_others_topic();
        let is_next = expected == Some(received.offset) || holes_are_normal && expected < Some(received.offset);

        if is_repeat && self.last_seen.get(&received.lane) == Some(&hash) {
            self.messages = Some(messages);
            return Ok(Vec::new());
        }
        // The offset was used again, or a message is missing though it was asked for by number.
        if is_repeat || !is_next && !self.has_heard {
            let extent = self.adapter.extent(&self.channel).await?;
            return Ok(self.reset(extent));
        }
        if !is_next {
            return Ok(Vec::new());
        }
        (self.has_heard, self.patience) = (true, SILENCE);
        self.last_seen.insert(received.lane, hash);
        let assembled = self.assembler.take(received);
        // A new partition takes a new subscription.
        self.messages = (!self.assembler.lacks_a_lane()).then_some(messages);
        Ok(assembled)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicI32, Ordering};

    use futures::FutureExt;
    use futures::future::BoxFuture;

    use super::super::adapter::{Acknowledgement, Message, Offsets};
    use super::*;

    /// A topic with a message in each partition every second. Kafka's mock cluster cannot add a partition.
    struct Busy {
        partitions: AtomicI32,
        began: Instant,
    }

    impl Adapter for Busy {
        fn kind(&self) -> &'static str {
            "busy"
        }

        fn is_one_lane(&self) -> bool {
            false
        }

        fn extent<'a>(&'a self, _: &'a Channel) -> BoxFuture<'a, Result<Extent>> {
            let all = |offset| (0..self.partitions.load(Ordering::Relaxed)).map(|lane| (lane, offset)).collect();
            let (starts, ends) = (all(0), all(self.began.elapsed().as_secs()));
            async { Ok(Extent { identity: String::new(), starts, ends, largest_message: None }) }.boxed()
        }

        fn answers<'a>(&'a self, _: &'a Channel) -> BoxFuture<'a, bool> {
            unreachable!()
        }

        fn last_control<'a>(&'a self, _: &'a Channel) -> BoxFuture<'a, Result<Option<Message>>> {
            unreachable!()
        }

        fn send<'a>(&'a self, _: &'a Channel, _: Message) -> BoxFuture<'a, Result<Option<Acknowledgement>>> {
            unreachable!()
        }

        fn read<'a>(&'a self, _: &'a Channel, from: &'a Offsets) -> BoxFuture<'a, Result<Messages>> {
            let began = self.began;
            let lanes = from.iter().map(|(&lane, &offset)| {
                let messages = futures::stream::iter(offset..).then(move |offset| async move {
                    tokio::time::sleep_until(began + Duration::from_secs(offset + 1)).await;
                    let delta = format!(r#"{{"type":"removed","key":{lane},"version":{offset}}}"#);
                    Ok(Received {
                        lane,
                        offset,
                        message: Message { payload: Some(delta.into()), ..Message::default() },
                    })
                });
                messages.boxed()
            });
            std::future::ready(Ok(futures::stream::select_all(lanes).boxed())).boxed()
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_partition_added_under_a_busy_plain_feed_is_read_after_a_reset() {
        let topic = Arc::new(Busy { partitions: 1.into(), began: Instant::now() });
        let mut reading = Reading::at_end(topic.clone(), Channel::Plain("theirs".into())).await.unwrap();
        let mut heard_in_ten_seconds = async || {
            let (until, mut heard) = (Instant::now() + Duration::from_secs(10), BTreeSet::new());
            while Instant::now() < until {
                heard.extend(reading.next().await.unwrap().into_iter().map(|assembled| match assembled {
                    Assembled::Commit(deltas) => deltas[0].key.clone(),
                    Assembled::Reset => "reset".into(),
                    _ => unreachable!(),
                }));
            }
            Vec::from_iter(heard)
        };
        assert_eq!(heard_in_ten_seconds().await, ["0"]);
        topic.partitions.store(2, Ordering::Relaxed);
        assert_eq!(heard_in_ten_seconds().await, ["0", "1", "reset"]);
    }
}
