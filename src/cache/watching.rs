//! The loop of every watch: read, give what is news, and wait for a reason to read again.

use futures::Stream;

use crate::Result;
use crate::task::{Backoff, stream_in_runtime};

pub(crate) trait Watch: Send + 'static {
    type Item: Send;

    /// `None` once there is nothing left to read from.
    fn read(&mut self) -> impl Future<Output = Option<Sighting<Self::Item>>> + Send;

    /// Returns when a read may give something else, or with false, when it never will.
    fn until_due(&mut self) -> impl Future<Output = bool> + Send;
}

/// What one read of a watch came to.
pub(crate) struct Sighting<T> {
    /// `None` if the watcher has it already.
    pub news: Option<Result<T>>,
    /// It failed, and may succeed with no change to wake the watch.
    pub may_pass: bool,
}

pub(crate) fn keep_watching<W: Watch>(mut watch: W) -> impl Stream<Item = Result<W::Item>> + Send + Unpin {
    stream_in_runtime(async_stream::stream! {
        let mut backoff = Backoff::new();
        while let Some(Sighting { news, may_pass }) = watch.read().await {
            if let Some(news) = news {
                yield news;
            }
            if !may_pass {
                backoff = Backoff::new();
            }
            tokio::select! {
                is_due = watch.until_due() => if !is_due { return },
                () = backoff.wait(), if may_pass => {}
            }
        }
    })
}
