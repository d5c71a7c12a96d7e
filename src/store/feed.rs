use std::sync::Arc;

use derive_where::derive_where;
use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tokio::time::Instant;

use super::Dispatcher;
use crate::cache::{CacheSettings, Freshness, Progress};
use crate::task::Task;
use crate::{Commit, Error, Key, Result, StoreEvent, VersionedMapEvent, task};

/// A source of changes for [`follow`](crate::StoreBuilder::follow): any `Stream` of
/// [`FeedItem`]s converts into one, and brokers give their own.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
pub struct Feed<K, V> {
    signals: BoxStream<'static, Signal<K, V>>,
    has_checkpoints: bool,
    /// Its checkpoints are certain to come, so the store is stale until the first.
    awaits_checkpoint: bool,
}

/// What a feed tells its store. Public only to seal [`FeedItem`].
pub enum Signal<K, V> {
    Event(StoreEvent<K, V>),
    /// Changes may be lost from now until the next event.
    Failed(Error),
    /// The feed works again, though it has nothing to deliver yet.
    Recovered,
    /// The feed is down, and will resume with no loss.
    Interrupted(Error),
    /// A delta did not decode; an event says what to drop.
    Report(Error),
}

/// What a followed stream may yield: a [`VersionedMapEvent`], a [`StoreEvent`], or a `Result` of
/// either. Deltas may come late or twice. After an error the cache is cleared, and reads bypass it
/// until the next item.
pub trait FeedItem<K, V> {
    #[doc(hidden)]
    const HAS_CHECKPOINTS: bool;

    #[doc(hidden)]
    fn into_signal(self) -> Signal<K, V>;
}

impl<K, V> FeedItem<K, V> for VersionedMapEvent<K, V> {
    const HAS_CHECKPOINTS: bool = false;

    fn into_signal(self) -> Signal<K, V> {
        Signal::Event(StoreEvent::Commit(Commit::new(vec![self])))
    }
}

impl<K, V> FeedItem<K, V> for StoreEvent<K, V> {
    const HAS_CHECKPOINTS: bool = true;

    fn into_signal(mut self) -> Signal<K, V> {
        if let Self::Commit(commit) = &mut self {
            // The caller's stream may have reordered it.
            commit.not_before = None;
        }
        Signal::Event(self)
    }
}

impl<K, V, T: FeedItem<K, V>, E: Into<Box<dyn std::error::Error + Send + Sync>>> FeedItem<K, V> for Result<T, E> {
    const HAS_CHECKPOINTS: bool = T::HAS_CHECKPOINTS;

    fn into_signal(self) -> Signal<K, V> {
        match self.map_err(Error::other) {
            Ok(item) => item.into_signal(),
            Err(error) if error.is_reset() => Signal::Event(StoreEvent::Reset),
            Err(error) if error.is_gap() => Signal::Event(StoreEvent::Lagged),
            Err(error) => Signal::Failed(error),
        }
    }
}

impl<K: 'static, V: 'static, S: Stream<Item: FeedItem<K, V>> + Send + 'static> From<S> for Feed<K, V> {
    fn from(stream: S) -> Self {
        let signals = stream.map(|item| item.into_signal()).boxed();
        Self { signals, has_checkpoints: S::Item::HAS_CHECKPOINTS, awaits_checkpoint: false }
    }
}

impl<K: Key, V: Send + Sync + 'static> Feed<K, V> {
    pub(crate) fn resumable(signals: BoxStream<'static, Signal<K, V>>, has_checkpoints: bool) -> Self {
        Self { signals, has_checkpoints, awaits_checkpoint: has_checkpoints }
    }

    /// With a `max_staleness` of the user's, a feed without checkpoints is only as fresh as its last item.
    pub(crate) fn freshness(&self, settings: &CacheSettings) -> Freshness {
        let (progress, bounds_silence) = (Progress::new(self.has_checkpoints), settings.max_staleness.is_some());
        if !self.awaits_checkpoint {
            progress.advance(bounds_silence.then(Instant::now));
        }
        // Bare deltas have no way to say that one is missing.
        Freshness::of_feed(progress, settings.staleness_bound(), bounds_silence && !self.has_checkpoints)
    }

    /// Follows on a task.
    pub(crate) fn start(mut self, dispatcher: Arc<Dispatcher<K, V>>, freshness: &Freshness) -> Result<Task> {
        let (mut timed_by_checkpoints, bounds_silence) =
            (self.awaits_checkpoint, dispatcher.cache.settings.max_staleness.is_some());
        let follower = FeedFollower { dispatcher, progress: Arc::clone(&freshness.progress) };
        let following = async move {
            let FeedFollower { dispatcher, progress } = &follower;
            let mut failed = false;
            while let Some(signal) = self.signals.next().await {
                match signal {
                    Signal::Event(event) => {
                        if std::mem::take(&mut failed) {
                            dispatcher.follow(&StoreEvent::Lagged);
                        }
                        dispatcher.follow(&event);
                        if let StoreEvent::Checkpoint(checkpoint) = event {
                            timed_by_checkpoints = true;
                            dispatcher.cache.telemetry.feed_delayed_by(checkpoint.as_of.elapsed());
                            progress.reach(checkpoint);
                        } else if !timed_by_checkpoints {
                            progress.advance(bounds_silence.then(Instant::now));
                        }
                    }
                    Signal::Recovered => {
                        if std::mem::take(&mut failed) {
                            dispatcher.follow(&StoreEvent::Lagged);
                            progress.advance(bounds_silence.then(Instant::now));
                        }
                    }
                    Signal::Failed(error) => {
                        progress.fail(error.in_store(&dispatcher.cache.settings.name));
                        if !std::mem::replace(&mut failed, true) {
                            dispatcher.follow(&StoreEvent::Lagged);
                        }
                    }
                    Signal::Interrupted(error) => progress.interrupt(error.in_store(&dispatcher.cache.settings.name)),
                    Signal::Report(error) => progress.report(error.in_store(&dispatcher.cache.settings.name)),
                }
                tokio::task::consume_budget().await;
            }
        };
        task::spawn(freshness.collect_upstreams(following))
    }
}

/// Marks the feed ended however its task stops, by a panic too.
struct FeedFollower<K: Key, V: Send + Sync + 'static> {
    dispatcher: Arc<Dispatcher<K, V>>,
    progress: Arc<Progress>,
}

impl<K: Key, V: Send + Sync + 'static> Drop for FeedFollower<K, V> {
    fn drop(&mut self) {
        self.progress.end();
        self.dispatcher.close();
    }
}
