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

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;
use futures::StreamExt;
use futures::stream::BoxStream;

use super::adapter::{Adapter, Channel, Extent, Lane, Received};
use super::assemble::{Assembled, Assembler};
use crate::error::Kind;
use crate::{Error, Result};

/// After this much silence the broker is asked whether there really is nothing.
const SILENCE: Duration = Duration::from_millis(1500);

type Messages = BoxStream<'static, Result<Received>>;

enum State {
    Disconnected,
    Connected(Messages),
}

type Step = (State, Vec<Assembled>);

pub(super) struct Reading {
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    identity: String,
    assembler: Assembler,
    state: State,
    /// The hash of each lane's last message, which each connection reads again.
    last_seen: BTreeMap<Lane, u64>,
    /// The lanes that have yet to repeat it.
    unconfirmed: BTreeSet<Lane>,
    /// A new message has come since it last connected.
    pub has_heard: bool,
    /// Grows while a connection is slow to give its first message.
    patience: Duration,
}

impl Reading {
    pub async fn at_end(adapter: Arc<dyn Adapter>, channel: Channel) -> Result<Self> {
        let Extent { identity, ends, .. } = adapter.extent(&channel).await?;
        let (assembler, state) = (Assembler::new(ends, adapter.is_one_lane()), State::Disconnected);
        let (last_seen, unconfirmed) = Default::default();
        Ok(Self {
            adapter,
            channel,
            identity,
            assembler,
            state,
            last_seen,
            unconfirmed,
            has_heard: false,
            patience: SILENCE,
        })
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.state, State::Connected(_))
    }

    /// Waits for one message, or for one check of the broker. An error leaves it disconnected.
    pub async fn next(&mut self) -> Result<Vec<Assembled>> {
        let assembled;
        (self.state, assembled) = match std::mem::replace(&mut self.state, State::Disconnected) {
            State::Disconnected => self.connect().await?,
            State::Connected(mut messages) => match tokio::time::timeout(self.patience, messages.next()).await {
                Err(_) => (self.after_silence(messages).await?, Vec::new()),
                Ok(None) => return Err(Error::new(Kind::Retryable, "the broker ended the subscription")),
                Ok(Some(received)) => self.take(received?, messages).await?,
            },
        };
        Ok(assembled)
    }

    fn reset(&mut self, extent: Extent) -> Step {
        (self.identity, self.assembler) = (extent.identity, Assembler::new(extent.ends, self.adapter.is_one_lane()));
        self.last_seen.clear();
        (State::Disconnected, vec![Assembled::Reset])
    }

    fn continues(&self, extent: &Extent) -> bool {
        let position = &self.assembler.position;
        let within = |(lane, offset)| extent.starts.get(lane) <= Some(offset) && Some(offset) <= extent.ends.get(lane);
        extent.identity == self.identity && extent.ends.len() == position.len() && position.iter().all(within)
    }

    async fn connect(&mut self) -> Result<Step> {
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
        let messages = self.adapter.read(&self.channel, &from).await?;
        self.has_heard = false;
        Ok((State::Connected(messages), Vec::new()))
    }

    async fn after_silence(&mut self, messages: Messages) -> Result<State> {
        let extent = self.adapter.extent(&self.channel).await?;
        if self.continues(&extent) && extent.ends == self.assembler.position {
            return Ok(State::Connected(messages));
        }
        // A connection that is only slow to start must not be cut off on every try.
        if !self.has_heard {
            self.patience = (self.patience * 2).min(Duration::from_secs(30));
        }
        Ok(State::Disconnected)
    }

    async fn take(&mut self, received: Received, messages: Messages) -> Result<Step> {
        let expected = self.assembler.position.get(&received.lane).copied();
        let hash = FixedState::default().hash_one(&received.message);
        let is_repeat = self.unconfirmed.remove(&received.lane) && expected == Some(received.offset + 1);
        // Others' Kafka topics have holes where their transactions end. Lost retention is an error there.
        let holes_are_normal = matches!(self.channel, Channel::Plain(_)) && !self.adapter.is_one_lane();
        let is_next = expected == Some(received.offset) || holes_are_normal && expected < Some(received.offset);

        if is_repeat && self.last_seen.get(&received.lane) == Some(&hash) {
            return Ok((State::Connected(messages), Vec::new()));
        }
        // The offset was used again, or a message is missing though it was asked for by number.
        if is_repeat || !is_next && !self.has_heard {
            let extent = self.adapter.extent(&self.channel).await?;
            return Ok(self.reset(extent));
        }
        if !is_next {
            return Ok((State::Disconnected, Vec::new()));
        }
        (self.has_heard, self.patience) = (true, SILENCE);
        self.last_seen.insert(received.lane, hash);
        let assembled = self.assembler.take(received);
        // A new partition takes a new subscription.
        Ok((if self.assembler.lacks_a_lane() { State::Disconnected } else { State::Connected(messages) }, assembled))
    }
}
