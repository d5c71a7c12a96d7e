//! A deadline on each call to a broker's client.
//!
//! A client's own timeouts are the user's settings, and do not cover a full queue. A relay that
//! waited for ever would go on renewing its lease, and keep out a standby that works.

use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use futures::stream::BoxStream;

use super::adapter::{Acknowledgement, Adapter, Channel, Extent, Message, Offsets, Received};
use crate::{Error, Result, task};

const LIMIT: Duration = Duration::from_secs(30);

pub(super) struct WithDeadline<A>(pub A);

async fn in_time<T>(mut call: BoxFuture<'_, Result<T>>) -> Result<T> {
    // Most sends and acknowledgements are ready at once, and need no timer.
    if let Some(answer) = (&mut call).now_or_never() {
        return answer;
    }
    let late = |_| Err(Error::retryable(format!("the broker did not answer within {LIMIT:?}")));
    task::timeout(LIMIT, call).await.unwrap_or_else(late)
}

impl<A: Adapter> Adapter for WithDeadline<A> {
    fn kind(&self) -> &'static str {
        self.0.kind()
    }

    fn is_one_lane(&self) -> bool {
        self.0.is_one_lane()
    }

    fn confuses(&self, store: &str) -> bool {
        self.0.confuses(store)
    }

    fn extent<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Extent>> {
        in_time(self.0.extent(channel)).boxed()
    }

    fn answers<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, bool> {
        task::timeout(LIMIT, self.0.answers(channel)).map(|answer| answer.unwrap_or(false)).boxed()
    }

    fn last_control<'a>(&'a self, channel: &'a Channel) -> BoxFuture<'a, Result<Option<Message>>> {
        in_time(self.0.last_control(channel)).boxed()
    }

    fn send<'a>(&'a self, channel: &'a Channel, message: Message) -> BoxFuture<'a, Result<Option<Acknowledgement>>> {
        Box::pin(async { Ok(in_time(self.0.send(channel, message)).await?.map(|stored| in_time(stored).boxed())) })
    }

    fn read<'a>(
        &'a self,
        channel: &'a Channel,
        from: &'a Offsets,
    ) -> BoxFuture<'a, Result<BoxStream<'static, Result<Received>>>> {
        in_time(self.0.read(channel, from)).boxed()
    }
}
