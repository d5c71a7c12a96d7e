use std::pin::Pin;
use std::task::{Context, Poll};

use async_stream::stream;
use derive_where::derive_where;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::sync::watch;

use super::Broadcast;
use crate::model::Kind;
use crate::{Checkpoint, Error, Key, Result, StoreEvent, VersionedMapEvent};

/// A store's changes from the moment of [`subscribe`](crate::FlowStore::subscribe).
///
/// A subscriber that falls behind the store's buffer loses the oldest commits and gets
/// [`StoreEvent::Lagged`] in their place. The stream ends when the store's feed does, or its last
/// handle is dropped. `next` is cancel safe.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use = "a stream does nothing unless polled"]
pub struct Subscription<K, V>(pub(crate) BoxStream<'static, StoreEvent<K, V>>);

impl<K: Key, V: Send + Sync + 'static> Subscription<K, V> {
    pub(crate) fn new(broadcast: &Broadcast<K, V>, checkpoints: Option<watch::Receiver<Option<Checkpoint>>>) -> Self {
        let mailbox = broadcast.join(false);
        let events = stream! {
            if let Some(mut checkpoints) = checkpoints {
                checkpoints.mark_changed();
                loop {
                    tokio::select! {
                        biased;
                        event = mailbox.next() => match event {
                            Some(event) => yield event,
                            None => return,
                        },
                        changed = checkpoints.changed() => {
                            if changed.is_err() {
                                break;
                            }
                            // Read first: the commits that it covers are in the mailbox by then.
                            let checkpoint = checkpoints.borrow_and_update().clone();
                            while let Some(event) = mailbox.take() {
                                yield event;
                            }
                            if let Some(checkpoint) = checkpoint {
                                yield StoreEvent::Checkpoint(checkpoint);
                            }
                        }
                    }
                }
            }
            while let Some(event) = mailbox.next().await {
                yield event;
            }
        };
        Self(events.boxed())
    }

    /// Just the deltas, one by one. Wherever one is missing there is an error that
    /// [`is_gap`](Error::is_gap), and the stream goes on.
    pub fn deltas(self) -> impl Stream<Item = Result<VersionedMapEvent<K, V>>> + Send + Unpin + 'static {
        let gap = |why: &str| Err(Error::new(Kind::Gap, format!("some changes were missed: {why}")));
        Box::pin(stream! {
            for await event in self {
                match event {
                    StoreEvent::Commit(commit) => {
                        for delta in commit.deltas() {
                            yield Ok(delta.clone());
                        }
                        if !commit.unavailable().is_empty() {
                            yield gap("a value did not decode or was too large to send");
                        }
                    }
                    StoreEvent::Checkpoint(_) => {}
                    StoreEvent::Lagged => yield gap("the subscriber or the store's feed lagged"),
                    StoreEvent::Reset => yield gap("the store was reset").map_err(|gap| gap.with_kind(Kind::Reset)),
                }
            }
        })
    }
}

impl<K, V> Stream for Subscription<K, V> {
    type Item = StoreEvent<K, V>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(cx)
    }
}
