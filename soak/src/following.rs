//! The loop of a child process that follows the change stream, and saves what it has handled.

use std::path::Path;
use std::time::Duration;

use flowstore::sql::{ChangeStream, LogEvent};
use futures::StreamExt;
use serde::Serialize;
use tokio::time::Instant;

use crate::Failure;
use crate::plain_sql::PlainSql;

const SAVE_PERIOD: Duration = Duration::from_millis(50);

pub trait Follower<DB: PlainSql> {
    fn changes(&mut self) -> &mut ChangeStream<DB>;

    async fn handle(&mut self, event: Option<flowstore::Result<LogEvent<DB>>>) -> Result<(), Failure>;

    fn save(&self) -> Result<(), Failure>;

    async fn follow_until<T>(&mut self, end: impl Future<Output = T>) -> Result<T, Failure> {
        let (mut end, mut saved_at) = (std::pin::pin!(end), Instant::now());
        loop {
            tokio::select! {
                ended = &mut end => return Ok(ended),
                () = tokio::time::sleep_until(saved_at + SAVE_PERIOD) => {
                    saved_at = Instant::now();
                    self.save()?;
                }
                event = self.changes().next() => self.handle(event).await?,
            }
        }
    }
}

/// Renames it into place, since SIGKILL can come at any moment.
pub fn save_whole(file: &Path, state: &impl Serialize) -> Result<(), Failure> {
    let draft = file.with_extension("draft");
    std::fs::write(&draft, serde_json::to_vec(state)?)?;
    Ok(std::fs::rename(draft, file)?)
}
