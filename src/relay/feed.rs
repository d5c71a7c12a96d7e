//! Follows a channel. Brokers' clients skip lost messages in silence, so continuity and the
//! channel's identity are checked here.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use async_stream::stream;
use foldhash::fast::FixedState;
use futures::StreamExt;
use futures::stream::BoxStream;

use super::adapter::{Adapter, Channel, Extent, Lane, Received};
use super::assemble::{Assembled, Assembler};
use crate::codec::format::{Age, Format};
use crate::error::Kind;
use crate::feed::Signal;
use crate::task::Backoff;
use crate::{Error, Feed, Key, Result, StoreEvent};

/// After this much silence the broker is asked whether there really is nothing.
const SILENCE: Duration = Duration::from_millis(1500);

struct Reading {
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    identity: String,
    assembler: Assembler,
    messages: Option<BoxStream<'static, Result<Received>>>,
    /// The hash of each lane's last message. A broker that loses its newest messages gives their
    /// offsets to others, so each connection reads that one again.
    last_seen: BTreeMap<Lane, u64>,
    /// The lanes that have yet to repeat it.
    unconfirmed: BTreeSet<Lane>,
    /// No message has come since connecting.
    is_fresh: bool,
    /// Grows while a connection is slow to give its first message.
    patience: Duration,
}

impl Reading {
    fn start_at_end(&mut self, extent: Extent) -> Vec<Assembled> {
        (self.identity, self.messages) = (extent.identity, None);
        self.assembler = Assembler::new(extent.ends, self.adapter.is_one_lane());
        self.last_seen.clear();
        vec![Assembled::Reset]
    }

    fn continues(&self, extent: &Extent) -> bool {
        let position = &self.assembler.position;
        let within = |(lane, offset)| extent.starts.get(lane) <= Some(offset) && Some(offset) <= extent.ends.get(lane);
        extent.identity == self.identity && extent.ends.len() == position.len() && position.iter().all(within)
    }

    /// Waits for one message, or for one check of the broker.
    async fn next(&mut self) -> Result<Vec<Assembled>> {
        let Some(mut messages) = self.messages.take() else {
            let extent = self.adapter.extent(&self.channel).await?;
            if !self.continues(&extent) {
                return Ok(self.start_at_end(extent));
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
            self.is_fresh = true;
            return Ok(Vec::new());
        };
        let Ok(received) = tokio::time::timeout(self.patience, messages.next()).await else {
            let extent = self.adapter.extent(&self.channel).await?;
            if self.continues(&extent) && extent.ends == self.assembler.position {
                self.messages = Some(messages);
            } else if self.is_fresh {
                self.patience = (self.patience * 2).min(Duration::from_secs(30));
            }
            return Ok(Vec::new());
        };
        let received = received.ok_or_else(|| Error::new(Kind::Retryable, "the broker ended the subscription"))??;
        let expected = self.assembler.position.get(&received.lane).copied();
        let hash = FixedState::default().hash_one(&received.message);
        if self.unconfirmed.remove(&received.lane) && expected == Some(received.offset + 1) {
            if self.last_seen.get(&received.lane) != Some(&hash) {
                return Ok(self.start_at_end(self.adapter.extent(&self.channel).await?));
            }
            self.messages = Some(messages);
            return Ok(Vec::new());
        }
        // Others' Kafka topics have holes where their transactions end. Lost retention is an error there.
        let holes_are_normal = matches!(self.channel, Channel::Plain(_)) && !self.adapter.is_one_lane();
        if expected != Some(received.offset) && !(holes_are_normal && expected < Some(received.offset)) {
            // Lost on the way, unless it is missing again when asked for by number.
            return Ok(if self.is_fresh {
                self.start_at_end(self.adapter.extent(&self.channel).await?)
            } else {
                Vec::new()
            });
        }
        (self.is_fresh, self.patience) = (false, SILENCE);
        self.last_seen.insert(received.lane, hash);
        let assembled = self.assembler.take(received);
        self.messages = (!self.assembler.lacks_a_lane()).then_some(messages);
        Ok(assembled)
    }
}

/// Takes its place now, and connects when first polled.
pub(super) async fn open<K: Key, V: Send + Sync + 'static>(
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    format: Format<K, V>,
) -> Result<Feed<K, V>> {
    let Extent { identity, ends, .. } = adapter.extent(&channel).await?;
    let has_checkpoints = matches!(channel, Channel::Relayed(_));
    let assembler = Assembler::new(ends, adapter.is_one_lane());
    let mut reading = Reading {
        adapter,
        channel,
        identity,
        assembler,
        messages: None,
        last_seen: BTreeMap::new(),
        unconfirmed: BTreeSet::new(),
        is_fresh: true,
        patience: SILENCE,
    };
    // Without checkpoints nothing else would bound how stale a broken feed gets.
    let fault = move |error| if has_checkpoints { Signal::Interrupted(error) } else { Signal::Failed(error) };
    let signals = stream! {
        let mut backoff = None;
        loop {
            let assembled = match reading.next().await {
                Ok(assembled) => assembled,
                Err(error) => {
                    yield fault(error);
                    backoff.get_or_insert_with(Backoff::new).wait().await;
                    continue;
                }
            };
            if reading.messages.is_some() && backoff.is_some() {
                yield Signal::Recovered;
            }
            backoff = backoff.filter(|_| reading.is_fresh);
            for item in assembled {
                match item {
                    Assembled::Reset => yield Signal::Event(StoreEvent::Reset),
                    Assembled::Checkpoint(checkpoint) => yield Signal::Event(StoreEvent::Checkpoint(checkpoint)),
                    Assembled::Unreadable(error) => {
                        yield Signal::Report(error);
                        yield Signal::Event(StoreEvent::Lagged);
                    }
                    Assembled::Commit(deltas) => {
                        let mut retries = None;
                        let decoded = loop {
                            match format.commit(&deltas, Age::Current).await {
                                Ok(decoded) => break decoded,
                                Err(error) => yield fault(error),
                            }
                            retries.get_or_insert_with(Backoff::new).wait().await;
                        };
                        if let Some(error) = decoded.error.clone() {
                            yield Signal::Report(error);
                        }
                        for event in decoded.into_events(false) {
                            yield Signal::Event(event);
                        }
                    }
                }
            }
        }
    };
    Ok(Feed::resumable(signals.boxed(), has_checkpoints))
}
