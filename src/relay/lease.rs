//! Which relay is active, and how far it has got. Only the holder can move the cursor, so a relay
//! that was replaced can repeat messages but never skip any.

use std::convert::Infallible;
use std::time::Duration;

use crate::engine::{Dialect, Param, Query, Runner};
use crate::model::Kind;
use crate::{Cursor, Error, Result};

pub(crate) struct Lease<'a, DB: Dialect> {
    runner: &'a Runner<DB>,
    name: &'a str,
    length: Duration,
    /// Rises with each takeover. It follows the clock, so that it rises across a restore too.
    pub epoch: u64,
}

impl<'a, DB: Dialect> Lease<'a, DB> {
    /// The lease and the saved cursor, unless another relay is active.
    pub async fn acquire(
        runner: &'a Runner<DB>,
        name: &'a str,
        length: Duration,
    ) -> Result<Option<(Self, Option<Cursor>)>> {
        let now = DB::NOW;
        let take = format!(
            "INSERT INTO flowstore_relays AS r (name, epoch, expires_at) VALUES ($1, {now}, {now} + $2)
             ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at,
                 epoch = CASE WHEN excluded.epoch > r.epoch THEN excluded.epoch ELSE r.epoch + 1 END
             WHERE r.expires_at < {now} RETURNING epoch, cursor"
        );
        let Some(mut row) = runner.run_write(Query::new(take).bind(name).bind(length.as_millis() as u64)).await?.pop()
        else {
            return Ok(None);
        };
        let lease = Self { runner, name, length, epoch: row.unsigned()? };
        Ok(Some((lease, row.optional_text()?.map(|cursor| cursor.parse()).transpose()?)))
    }

    /// Renews the lease until that fails.
    pub async fn keep(&self) -> Result<Infallible> {
        loop {
            tokio::time::sleep(self.length / 3).await;
            self.update(&format!("expires_at = {} + $3", DB::NOW), self.length.as_millis() as u64).await?;
        }
    }

    pub async fn save(&self, cursor: &Cursor) -> Result<()> {
        self.update("cursor = $3", cursor.to_string()).await
    }

    pub async fn release(&self) -> Result<()> {
        self.update("expires_at = $3", 0_i64).await
    }

    async fn update(&self, assignment: &str, value: impl Into<Param>) -> Result<()> {
        let update = Query::new(format!(
            "UPDATE flowstore_relays SET {assignment} WHERE name = $1 AND epoch = $2 RETURNING epoch"
        ));
        let updated = self.runner.run_write(update.bind(self.name).bind(self.epoch).bind(value)).await?;
        if updated.is_empty() { Err(Error::new(Kind::Retryable, "another relay has taken over")) } else { Ok(()) }
    }
}
