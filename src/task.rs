//! Background work and its retries.

use std::pin::pin;
use std::time::Duration;

use async_stream::stream;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::{Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// A task that stops when this is dropped.
pub(crate) type Task = AbortOnDropHandle<()>;

pub(crate) fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<AbortOnDropHandle<T>> {
    let runtime = Handle::try_current().map_err(|_| Error::invalid("this must be called inside a tokio runtime"))?;
    Ok(AbortOnDropHandle::new(runtime.spawn(work)))
}

/// Does work on a task, for a stream. A stream that its owner has stopped polling would otherwise
/// hold on to a connection, or to a load that other reads wait for.
pub(crate) async fn run<T: Send + 'static>(work: impl Future<Output = Result<T>> + Send + 'static) -> Result<T> {
    spawn(work)?.await.map_err(Error::other)?
}

/// Like [`run`], for a stream of work. The task pauses only between items.
pub(crate) fn drive<T: Send + 'static>(
    items: impl Stream<Item = Result<T>> + Send + 'static,
) -> impl Stream<Item = Result<T>> + Send {
    stream! {
        let (sender, mut receiver) = mpsc::channel(64);
        let driver = spawn(async move {
            let mut items = pin!(items);
            while let Some(item) = items.next().await && sender.send(item).await.is_ok() {}
        })?;
        while let Some(item) = receiver.recv().await {
            yield item;
        }
        // A panic must not pass for the end.
        driver.await.map_err(Error::other)?;
    }
}

/// The runtime that work began on, since it may be dropped on a thread that has none.
#[derive(Clone)]
pub(crate) struct Runtime(Option<Handle>);

impl Runtime {
    pub fn current() -> Self {
        Self(Handle::try_current().ok())
    }

    /// Lets work outlive its caller. With no runtime left, the work is dropped.
    pub fn detach(&self, work: impl Future<Output = ()> + Send + 'static) {
        if let Some(runtime) = Handle::try_current().ok().as_ref().or(self.0.as_ref()) {
            runtime.spawn(work);
        }
    }
}

pub(crate) struct Backoff(ExponentialBackoff);

impl Backoff {
    const LONGEST: Duration = Duration::from_secs(2);

    pub fn new() -> Self {
        let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(20)).with_max_delay(Self::LONGEST);
        Self(delays.with_jitter().without_max_times().build())
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.0.next().unwrap_or(Self::LONGEST)).await;
    }
}
