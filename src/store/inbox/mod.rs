//! Decodes one store's share of each followed commit, so that a slow codec holds up no other store.
//!
//! A share that decodes at once goes down the route with the rest of its commit. Otherwise the
//! store is behind: the route only drops the share's keys from the cache, and the share waits in a
//! queue that a task of the store's own works off. Checkpoints wait in that queue too, so the
//! store goes stale, and receipts wait, by its own progress.
//!
//! The invariant: the store gets its shares in the log's order, and each before any checkpoint
//! that covers it. So while the queue has anything, everything goes through the queue.

#[cfg(test)]
mod races;

use std::collections::VecDeque;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

use super::{Dispatcher, FlowStore};
use crate::cache::{Clear, LARGEST_FOLLOWED_COMMIT, Progress};
use crate::codec::format::{Age, Format};
use crate::hub::{Delivery, Receiver, Share, delivery};
use crate::model::{Entry, split_at_reset};
use crate::sync::Mutex;
use crate::task::{Backoff, Task};
use crate::{Checkpoint, Key, Result, StoreEvent, task};

/// A store whose queue outgrows this is reset.
const MOST_ENTRIES: usize = 2 * LARGEST_FOLLOWED_COMMIT;
const MOST_BYTES: usize = 64 << 20;

pub(crate) struct Inbox<K, V> {
    decoder: Arc<Decoder<K, V>>,
    /// False for a store that has a feed of its own, or none.
    follows_hub: bool,
    /// Works off the queue. It is kept apart from `decoder`, which it holds, so that it stops with the store.
    task: Mutex<Option<Task>>,
}

struct Decoder<K, V> {
    dispatcher: Arc<Dispatcher<K, V>>,
    format: Arc<Format<K, V>>,
    progress: Arc<Progress>,
    queue: Mutex<Undecoded>,
}

#[derive(Default)]
struct Undecoded {
    /// Each with the latest checkpoint that came before the next. The first is being decoded.
    shares: VecDeque<(Share, Option<Checkpoint>)>,
    entries: usize,
    bytes: usize,
    /// Counts the times that it was emptied by a reset. A task from before one must deliver nothing.
    resets: u64,
}

type Decoding<K, V> = BoxFuture<'static, Result<Vec<StoreEvent<K, V>>>>;

fn bytes_of(share: &Share) -> usize {
    share.entries.iter().map(Entry::bytes).sum()
}

impl<K: Key, V: Send + Sync + 'static> Inbox<K, V> {
    pub fn new(store: &FlowStore<K, V>, format: Arc<Format<K, V>>) -> Self {
        let dispatcher = Arc::clone(&store.0.reader.dispatcher);
        let of_log = dispatcher.cache.freshness.as_ref().filter(|freshness| freshness.is_of_log());
        let follows_hub = of_log.is_some();
        let progress =
            of_log.map_or_else(|| Arc::new(Progress::new(false)), |freshness| Arc::clone(&freshness.progress));
        let decoder = Arc::new(Decoder { dispatcher, format, progress, queue: Mutex::new(Undecoded::default()) });
        Self { decoder, follows_hub, task: Mutex::new(None) }
    }

    fn empty_queue(&self) {
        let mut queue = self.decoder.queue.lock();
        *queue = Undecoded { resets: queue.resets + 1, ..Undecoded::default() };
        drop(queue);
        *self.task.lock() = None;
    }

    fn enqueue(&self, share: Share, begun: Option<Decoding<K, V>>) {
        let mut queue = self.decoder.queue.lock();
        (queue.entries, queue.bytes) = (queue.entries + share.entries.len(), queue.bytes + bytes_of(&share));
        queue.shares.push_back((share.clone(), None));
        if queue.shares.len() == 1 {
            let decoding = begun.unwrap_or_else(|| self.decoder.decode(&share));
            *self.task.lock() = task::spawn(Arc::clone(&self.decoder).work_off(share, decoding, queue.resets)).ok();
        } else if queue.entries > MOST_ENTRIES || queue.bytes > MOST_BYTES {
            drop(queue);
            self.reset();
        }
    }
}

impl<K: Key, V: Send + Sync + 'static> Decoder<K, V> {
    fn decode(self: &Arc<Self>, share: &Share) -> Decoding<K, V> {
        let (decoder, Share { entries, not_before }) = (Arc::clone(self), share.clone());
        Box::pin(async move {
            let (reset, deltas) = split_at_reset(entries.iter());
            let mut decoded = decoder.format.commit(deltas, Age::Current).await?;
            decoded.commit.not_before = not_before;
            decoded.error.take().into_iter().for_each(|error| decoder.progress.report(error));
            not_before.into_iter().for_each(|then| decoder.dispatcher.cache.telemetry.feed_delayed_by(then.elapsed()));
            Ok(decoded.into_events(reset))
        })
    }

    async fn work_off(self: Arc<Self>, mut share: Share, mut decoding: Decoding<K, V>, resets: u64) {
        let mut backoff = Backoff::new();
        loop {
            match decoding.await {
                Ok(events) => {
                    let Some(next) = self.deliver_first(events, resets) else { return };
                    (share, backoff) = (next, Backoff::new());
                    tokio::task::consume_budget().await;
                }
                Err(error) => {
                    self.progress.interrupt(error);
                    backoff.wait().await;
                }
            }
            decoding = self.decode(&share);
        }
    }

    /// Gives the next share, if any. The lock is held throughout, so that no reset comes in between.
    fn deliver_first(&self, events: Vec<StoreEvent<K, V>>, resets: u64) -> Option<Share> {
        let mut queue = self.queue.lock();
        let (share, checkpoint) = (queue.resets == resets).then(|| queue.shares.pop_front())??;
        (queue.entries, queue.bytes) = (queue.entries - share.entries.len(), queue.bytes - bytes_of(&share));
        delivery::deliver(&mut [self.dispatcher.followed(events)]);
        checkpoint.into_iter().for_each(|checkpoint| self.progress.reach(checkpoint));
        queue.shares.front().map(|(next, _)| next.clone())
    }
}

impl<K: Key, V: Send + Sync + 'static> Receiver for Inbox<K, V> {
    fn store(&self) -> &str {
        &self.decoder.format.store
    }

    fn progress(&self) -> Option<&Progress> {
        self.follows_hub.then_some(&self.decoder.progress)
    }

    fn commit(self: Arc<Self>, share: Share) -> Option<Box<dyn Delivery>> {
        if share.entries.iter().any(Entry::is_reset) {
            self.empty_queue();
        }
        let mut begun = None;
        if self.decoder.queue.lock().shares.is_empty() {
            let mut decoding = self.decoder.decode(&share);
            match (&mut decoding).now_or_never() {
                Some(Ok(events)) => return Some(Box::new(self.decoder.dispatcher.followed(events))),
                Some(Err(error)) => self.decoder.progress.interrupt(error),
                None => begun = Some(decoding),
            }
        }
        Some(Box::new(Postponed { inbox: self, share, begun }))
    }

    fn checkpoint(&self, at: &Checkpoint) {
        match self.decoder.queue.lock().shares.back_mut() {
            Some((_, after)) => *after = Some(at.clone()),
            None => self.decoder.progress.reach(at.clone()),
        }
    }

    fn reset(&self) {
        self.empty_queue();
        self.decoder.dispatcher.follow(&StoreEvent::Reset);
    }

    fn end(&self) {
        self.empty_queue();
        self.decoder.progress.end();
        self.decoder.dispatcher.close();
    }

    fn drop_ahead(&self, entries: Option<&[Entry]>) {
        let Decoder { dispatcher, format, .. } = &*self.decoder;
        let Some((reset, deltas)) = entries.map(split_at_reset) else {
            return dispatcher.cache.hot_set.clear(Clear::Gap);
        };
        if reset {
            return dispatcher.cache.hot_set.clear(Clear::Reset);
        }
        for delta in deltas {
            match format.key(&delta.key, &delta.codec) {
                Ok(key) => dispatcher.cache.hot_set.invalidate(&key, Some(delta.version)),
                Err(_) => return dispatcher.cache.hot_set.clear(Clear::Gap),
            }
        }
    }

    fn reread(&self) {
        self.decoder.dispatcher.reread_all(Clear::Reset);
    }
}

/// A share that is not decoded yet, on the route.
struct Postponed<K, V> {
    inbox: Arc<Inbox<K, V>>,
    share: Share,
    begun: Option<Decoding<K, V>>,
}

impl<K: Key, V: Send + Sync + 'static> Delivery for Postponed<K, V> {
    /// Whoever hears of the commit from another store must not find older data in this one.
    fn apply(&mut self) {
        self.inbox.drop_ahead(Some(&self.share.entries));
    }

    /// Queued only now, or the task could announce it before the other stores have it.
    fn announce(&mut self) {
        self.inbox.enqueue(self.share.clone(), self.begun.take());
    }
}
