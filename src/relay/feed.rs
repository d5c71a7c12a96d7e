//! A broker's channel, as a store's feed: decodes what `Reading` gives, and retries after faults.

use std::sync::Arc;

use async_stream::stream;

use super::adapter::{Adapter, Channel};
use super::assemble::Assembled;
use super::reading::Reading;
use crate::codec::format::{Age, Format};
use crate::store::Signal;
use crate::task::Backoff;
use crate::{Feed, Key, Result, StoreEvent};

/// Takes its place now, and connects when first polled.
pub(super) async fn open<K: Key, V: Send + Sync + 'static>(
    adapter: Arc<dyn Adapter>,
    channel: Channel,
    format: Format<K, V>,
) -> Result<Feed<K, V>> {
    let has_checkpoints = matches!(channel, Channel::Relayed(_));
    // Without checkpoints nothing else would bound how stale a broken feed gets.
    let fault = if has_checkpoints { Signal::Interrupted } else { Signal::Failed };
    let mut reading = Reading::at_end(adapter, channel).await?;
    let signals = stream! {
        // Set from a fault of the broker until a message comes.
        let mut broker_backoff: Option<Backoff> = None;
        loop {
            let assembled = match reading.next().await {
                Ok(assembled) => assembled,
                Err(error) => {
                    yield fault(error);
                    broker_backoff.get_or_insert_with(Backoff::new).wait().await;
                    continue;
                }
            };
            if reading.is_connected() && broker_backoff.is_some() {
                yield Signal::Recovered;
            }
            broker_backoff.take_if(|_| reading.has_heard);
            for item in assembled {
                let mut codec_backoff = Backoff::new();
                // A commit is tried until its codec answers, so none is skipped.
                let signals = loop {
                    match decode(&item, &format).await {
                        Ok(signals) => break signals,
                        Err(error) => yield fault(error),
                    }
                    codec_backoff.wait().await;
                };
                for signal in signals {
                    yield signal;
                }
            }
        }
    };
    Ok(Feed::resumable(Box::pin(signals), has_checkpoints))
}

/// Fails only for a cause that may pass.
async fn decode<K: Key, V: Send + Sync + 'static>(
    item: &Assembled,
    format: &Format<K, V>,
) -> Result<Vec<Signal<K, V>>> {
    let (error, events) = match item {
        Assembled::Reset => (None, vec![StoreEvent::Reset]),
        Assembled::Checkpoint(checkpoint) => (None, vec![StoreEvent::Checkpoint(checkpoint.clone())]),
        Assembled::Unreadable(error) => (Some(error.clone()), vec![StoreEvent::Lagged]),
        Assembled::Commit(deltas) => {
            let mut decoded = format.commit(deltas, Age::Current).await?;
            (decoded.error.take(), decoded.into_events(false))
        }
    };
    Ok(error.map(Signal::Report).into_iter().chain(events.into_iter().map(Signal::Event)).collect())
}
