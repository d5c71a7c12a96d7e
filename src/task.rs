//! Background work and its retries.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use crate::{Error, Result};

/// A task that stops when this is dropped.
pub(crate) type Task = AbortOnDropHandle<()>;

pub(crate) fn spawn(work: impl Future<Output = ()> + Send + 'static) -> Result<Task> {
    let runtime = Handle::try_current().map_err(|_| Error::invalid("this must be called inside a tokio runtime"))?;
    Ok(AbortOnDropHandle::new(runtime.spawn(work)))
}

/// Lets work outlive its caller. With no runtime left, the work is dropped.
pub(crate) fn detach(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        runtime.spawn(work);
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
