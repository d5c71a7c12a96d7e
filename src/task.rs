//! Background work and its retries.

use std::pin::pin;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::Duration;

use async_compat::Compat;
use async_stream::stream;
use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use futures::future::{BoxFuture, Either};
use futures::stream::BoxStream;
use futures::{FutureExt, Stream, StreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::time::error::Elapsed;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// A task that stops when this is dropped.
pub(crate) type Task = AbortOnDropHandle<()>;

pub(crate) fn spawn<T: Send + 'static>(work: impl Future<Output = T> + Send + 'static) -> Result<AbortOnDropHandle<T>> {
    let runtime = Handle::try_current().map_err(|_| Error::invalid("this must be called inside a tokio runtime"))?;
    Ok(AbortOnDropHandle::new(runtime.spawn(work)))
}

/// A runtime on a thread of its own, for callers that have none. It starts when first needed.
///
/// The runtime that a store was built on would not do: it may be blocked by that very caller, or gone.
static FALLBACK: LazyLock<Handle> =
    LazyLock::new(|| Compat::new(async { Handle::current() }).now_or_never().expect("the block awaits nothing"));

/// Lets work use tokio's timers, tasks and sockets under any executor. Await it where it is made.
pub(crate) fn in_runtime<F: Future>(work: F) -> Either<F, Compat<F>> {
    if Handle::try_current().is_ok() { Either::Left(work) } else { Either::Right(Compat::new(work)) }
}

/// Like [`in_runtime`], for a stream.
pub(crate) fn stream_in_runtime<S: Stream>(items: S) -> impl Stream<Item = S::Item> + Unpin {
    let mut items = Box::pin(items);
    futures::stream::poll_fn(move |cx| {
        let _entered = Handle::try_current().is_err().then(|| FALLBACK.enter());
        items.poll_next_unpin(cx)
    })
}

/// `tokio::time::timeout`, under any executor.
pub(crate) async fn timeout<F: Future>(limit: Duration, work: F) -> Result<F::Output, Elapsed> {
    in_runtime(async { tokio::time::timeout(limit, work).await }).await
}

/// Gives a hit back, after letting other tasks run if this one has used up tokio's budget. A hit awaits nothing else,
/// so a loop of hits would keep its thread from timers, and from the feed that it waits for.
///
/// It yields once at most, and wakes itself. Tokio's `consume_budget` would hang under another executor's `block_on`.
#[inline]
pub(crate) async fn cooperatively<T>(hit: T) -> T {
    let mut has_yielded = false;
    let turn = std::future::poll_fn(move |cx| {
        if let Poll::Ready(budget) = tokio::task::coop::poll_proceed(cx) {
            budget.made_progress();
        } else if !std::mem::replace(&mut has_yielded, true) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(())
    });
    turn.await;
    hit
}

/// Runs work for one store, and stops it when the store is dropped.
///
/// Streams read on such tasks. One that its owner has stopped polling would otherwise hold on to a
/// connection, or to a load that other reads wait for.
#[derive(Clone, Default)]
pub(crate) struct StoreTasks(CancellationToken);

impl StoreTasks {
    pub fn stop(&self) {
        self.0.cancel();
    }

    pub fn are_stopped(&self) -> bool {
        self.0.is_cancelled()
    }

    pub fn stopped_error() -> Error {
        Error::invalid("the store was dropped before the read was complete")
    }

    /// `None` if the store was dropped first.
    pub fn until_stopped<F: Future>(&self, work: F) -> impl Future<Output = Option<F::Output>> + use<F> {
        self.0.clone().run_until_cancelled_owned(work)
    }

    fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<BoxFuture<'static, Result<T>>> {
        let task = spawn(self.until_stopped(work))?;
        Ok(Box::pin(async { task.await.map_err(Error::other)?.ok_or_else(Self::stopped_error) }))
    }

    pub fn run<T: Send + 'static>(
        self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> BoxFuture<'static, Result<T>> {
        Box::pin(async move { self.spawn(work)?.await? })
    }

    /// Like [`run`](Self::run), for a stream of work. The task pauses only between items, so a slow reader times none out.
    pub fn drive<T: Send + 'static>(
        self,
        items: impl Stream<Item = Result<T>> + Send + 'static,
    ) -> BoxStream<'static, Result<T>> {
        Box::pin(stream! {
            let (sender, mut receiver) = mpsc::channel(64);
            let driver = self.spawn(async move {
                let mut items = pin!(items);
                while let Some(item) = items.next().await && sender.send(item).await.is_ok() {}
            })?;
            while let Some(item) = receiver.recv().await {
                yield item;
            }
            // A panic or a stop must not pass for the end.
            driver.await?;
        })
    }
}

/// The runtime that work began on, since it may be dropped on a thread that has none.
#[derive(Clone)]
pub(crate) struct Runtime(Option<Handle>);

impl Runtime {
    pub fn current() -> Self {
        Self(Handle::try_current().ok())
    }

    /// Lets work outlive its caller. If its runtime has shut down, the work is dropped.
    pub fn detach(&self, work: impl Future<Output = ()> + Send + 'static) {
        Handle::try_current().ok().or_else(|| self.0.clone()).unwrap_or_else(|| FALLBACK.clone()).spawn(work);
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
