//! Every row of some stores, and the place in the log that they stand at.
//!
//! Both come from one database snapshot. So the commits after that place are exactly those that the rows lack.

use std::time::Duration;

use async_stream::try_stream;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryStreamExt};
use tokio::time::Instant;

use super::scan::{Scan, Schemas};
use crate::capture::{Head, era, recovered_at};
use crate::engine::{
    Dialect, Isolation, LONGEST_LOCK_WAIT, Query, Row, dedicated_connection, is_lock_timeout, no_answer, within,
};
use crate::model::{RawDelta, RawValue};
use crate::schema::Inspector;
use crate::task::Backoff;
use crate::{Checkpoint, Cursor, Error, Result, Version};

/// How long one store may take to read.
const LONGEST_SCAN: Duration = Duration::from_secs(3600);
/// How often it starts again because DDL or a restore came in between.
const ATTEMPTS: usize = 4;

/// An open snapshot. Read it promptly, since it holds back DDL and vacuuming. Dropping it closes its connection.
pub(crate) struct Snapshot<DB: Dialect> {
    pub at: Checkpoint,
    pub schemas: Schemas,
    connection: DB::Connection,
    /// How long the next row may take. It is longer than the server waits for a lock, whose error tells more.
    longest_pause: Duration,
    /// The table of managed stores' rows.
    entries: String,
    managed: Vec<String>,
    adopted: Vec<Scan<DB>>,
}

impl<DB: Dialect> Snapshot<DB> {
    /// With no names, of every store.
    pub async fn take(inspector: &Inspector<DB>, stores: &[String]) -> Result<Self> {
        let (started, mut backoff, mut attempts) = (Instant::now(), Backoff::new(), 0);
        while attempts < ATTEMPTS {
            Scan::mend_first(inspector, stores).await?;
            match within(6 * inspector.runner.options.patience, Self::try_to_take(inspector, stores)).await {
                Ok(Some(snapshot)) => return Ok(snapshot),
                Ok(None) => attempts += 1,
                Err(error) if is_lock_timeout(&error) && started.elapsed() < LONGEST_LOCK_WAIT => backoff.wait().await,
                Err(error) => return Err(error),
            }
        }
        Err(Error::retryable("a table was rewritten during every attempt at a snapshot"))
    }

    async fn try_to_take(inspector: &Inspector<DB>, stores: &[String]) -> Result<Option<Self>> {
        let (mut connection, as_of) = (dedicated_connection(&inspector.runner.pool).await?, Instant::now());
        DB::script(&mut connection, inspector.runner.begin_sql(Isolation::Snapshot, LONGEST_SCAN)).await?;
        let head = Head::fetch::<DB>(&mut connection, None).await?;
        if head.is_foreign {
            return era::begin_new_era(&inspector.runner).await.map(|()| None);
        }
        let mut managed = Vec::new();
        for mut row in
            Query::new("SELECT name FROM flowstore_stores WHERE kind = 'managed'").all::<DB>(&mut connection).await?
        {
            managed.extend(Some(row.text()?).filter(|name| stores.is_empty() || stores.contains(name)));
        }
        let (adopted, schemas) = Scan::of(inspector, &mut connection, stores).await?;
        let tables: Vec<String> = adopted.iter().map(|scan| scan.store().to_owned()).collect();
        if let Some(unknown) = stores.iter().find(|name| !managed.contains(name) && !tables.contains(name)) {
            return Err(
                Error::invalid("there is no such store, or no longer: open it, or adopt its table").in_store(unknown)
            );
        }

        // A migration that holds the next table may need one that is locked here. Waiting would end it in a deadlock.
        DB::script(&mut connection, DB::SHORT_LOCK_WAITS.into()).await?;
        // Once a table is locked it cannot be rewritten, so the check holds to the end.
        for scan in &adopted {
            DB::script(&mut connection, format!("SELECT 1 FROM {} LIMIT 0", scan.table())).await?;
        }
        if let Some(rewritten) = DB::any_rewritten(&inspector.runner.home, tables)
            && rewritten.optional::<DB>(&mut connection).await?.is_some()
        {
            return Ok(None);
        }
        let mut cursor = Cursor::from(head.end);
        cursor.recovered_at = recovered_at::<DB>(&mut connection).await?;
        let at = Checkpoint { cursor, as_of, server: head.server };
        Ok(Some(Self {
            at,
            schemas,
            connection,
            longest_pause: 3 * inspector.runner.options.patience,
            entries: format!("{}.flowstore_entries", inspector.runner.home),
            managed,
            adopted,
        }))
    }

    pub fn stores(&self) -> Vec<String> {
        self.managed.iter().cloned().chain(self.adopted.iter().map(|scan| scan.store().to_owned())).collect()
    }

    /// How many rows a store has, counted no further than `most`.
    pub async fn count(&mut self, store: &str, most: u64) -> Result<u64> {
        let rows = match self.adopted.iter().find(|scan| scan.store() == store) {
            Some(scan) => scan.table().to_owned(),
            None => format!("{} WHERE store = {} AND value IS NOT NULL", self.entries, DB::literal(store)),
        };
        let count = Query::new(format!("SELECT count(*) FROM (SELECT 1 FROM {rows} LIMIT $1) AS counted")).bind(most);
        within(2 * self.longest_pause, count.one::<DB>(&mut self.connection)).await?.unsigned()
    }

    /// In any order. Without `with_versions`, an adopted table's are 0, which is far quicker.
    pub fn rows<'a>(&'a mut self, store: &'a str, with_versions: bool) -> BoxStream<'a, Result<RawDelta>> {
        let longest_pause = self.longest_pause;
        let mut rows = match self.adopted.iter().find(|scan| scan.store() == store) {
            Some(scan) => scan.rows(&mut self.connection, with_versions),
            None => {
                let select = format!(
                    "SELECT key, version, codec, value FROM {} WHERE store = $1 AND value IS NOT NULL",
                    self.entries
                );
                DB::rows(&mut self.connection, Query::new(select).bind(store)).map(|row| read_managed_row(row?)).boxed()
            }
        };
        let in_time = try_stream! {
            loop {
                // Most rows have arrived already, and need no timer.
                let next = match rows.next().now_or_never() {
                    Some(next) => next,
                    None => tokio::time::timeout(longest_pause, rows.next()).await.map_err(|_| no_answer(longest_pause))?,
                };
                let Some(row) = next else { return };
                yield row?;
            }
        };
        in_time.map_err(move |error: Error| error.in_store(store)).boxed()
    }
}

fn read_managed_row(mut row: Row) -> Result<RawDelta> {
    let (key, version, codec) = (row.text()?, Version::new(row.int()?), row.text()?);
    Ok(RawDelta { key, version, codec, value: row.bytes()?.map_or(RawValue::Removed, RawValue::Bytes) })
}
