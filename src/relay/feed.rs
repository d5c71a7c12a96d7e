//! A broker's channel, as a store's feed: decodes what `Reading` gives, and retries after faults.

use std::collections::VecDeque;
use std::sync::Arc;

use futures::StreamExt;

use super::adapter::{Adapter, Channel};
use super::assemble::Assembled;
use super::reading::Reading;
use crate::codec::format::{Age, Format};
use crate::store::Signal;
use crate::task::Backoff;
use crate::{Error, Feed, Key, Result, StoreEvent};

enum FeedState {
    Reading,
    /// `assembled` has items.
    Decoding,
    AfterBrokerFault,
    /// The commit stays first in `assembled`, so none is skipped.
    AfterCodecFault,
}

struct BrokerFeed<K, V> {
    reading: Reading,
    format: Format<K, V>,
    has_checkpoints: bool,
    state: FeedState,
    assembled: VecDeque<Assembled>,
    /// Made, and not given yet.
    ready: VecDeque<Signal<K, V>>,
    /// Set from a fault of the broker until a message comes.
    broker_backoff: Option<Backoff>,
    codec_backoff: Backoff,
}

/// Takes its place now, and connects when first polled.
pub(super) async fn open<K: Key, V: Send + Sync + 'static>(
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    format: Format<K, V>,
) -> Result<Feed<K, V>> {
    let has_checkpoints = matches!(channel, Channel::Relayed(_));
    let feed = BrokerFeed {
        reading: Reading::at_end(adapter, channel).await?,
        format,
        has_checkpoints,
        state: FeedState::Reading,
        assembled: VecDeque::new(),
        ready: VecDeque::new(),
        broker_backoff: None,
        codec_backoff: Backoff::new(),
    };
    let signals = futures::stream::unfold(feed, |mut feed| async move {
        while feed.ready.is_empty() {
            feed.state = feed.step().await;
        }
        Some((feed.ready.pop_front()?, feed))
    });
    Ok(Feed::resumable(signals.boxed(), has_checkpoints))
}

impl<K: Key, V: Send + Sync + 'static> BrokerFeed<K, V> {
    async fn step(&mut self) -> FeedState {
        match self.state {
            FeedState::Reading => self.read().await,
            FeedState::Decoding => self.decode().await,
            FeedState::AfterBrokerFault => {
                self.broker_backoff.get_or_insert_with(Backoff::new).wait().await;
                FeedState::Reading
            }
            FeedState::AfterCodecFault => {
                self.codec_backoff.wait().await;
                FeedState::Decoding
            }
        }
    }

    fn fail(&mut self, error: Error, next: FeedState) -> FeedState {
        // Without checkpoints nothing else would bound how stale a broken feed gets.
        self.ready.push_back(if self.has_checkpoints { Signal::Interrupted(error) } else { Signal::Failed(error) });
        next
    }

    async fn read(&mut self) -> FeedState {
        match self.reading.next().await {
            Ok(assembled) => self.assembled.extend(assembled),
            Err(error) => return self.fail(error, FeedState::AfterBrokerFault),
        }
        if self.reading.is_connected() && self.broker_backoff.is_some() {
            self.ready.push_back(Signal::Recovered);
        }
        self.broker_backoff.take_if(|_| self.reading.has_heard);
        FeedState::Decoding
    }

    async fn decode(&mut self) -> FeedState {
        let events = match self.assembled.pop_front() {
            None => return FeedState::Reading,
            Some(Assembled::Reset) => vec![StoreEvent::Reset],
            Some(Assembled::Checkpoint(checkpoint)) => vec![StoreEvent::Checkpoint(checkpoint)],
            Some(Assembled::Unreadable(error)) => {
                self.ready.push_back(Signal::Report(error));
                vec![StoreEvent::Lagged]
            }
            Some(Assembled::Commit(deltas)) => match self.format.commit(&deltas, Age::Current).await {
                Ok(mut decoded) => {
                    self.codec_backoff = Backoff::new();
                    self.ready.extend(decoded.error.take().map(Signal::Report));
                    decoded.into_events(false)
                }
                Err(error) => {
                    self.assembled.push_front(Assembled::Commit(deltas));
                    return self.fail(error, FeedState::AfterCodecFault);
                }
            },
        };
        self.ready.extend(events.into_iter().map(Signal::Event));
        FeedState::Decoding
    }
}
