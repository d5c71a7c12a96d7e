//! Reads whole adopted tables in one database snapshot.

use std::sync::Arc;

use async_stream::try_stream;
use futures::StreamExt;
use futures::stream::BoxStream;

use crate::capture::{Fetcher, Purpose};
use crate::engine::{Column, Dialect, Home, Paging, Row, TableInfo, Work};
use crate::model::{RawDelta, RawValue};
use crate::schema::{Inspection, Inspector, TableStamp, check_row_security, mend_table};
use crate::table::ensure_not_hidden;
use crate::{Result, Version};

/// One table, with the columns that its changes come with.
pub(crate) struct Scan<DB: Dialect> {
    table: Arc<TableInfo<DB::Extra>>,
    columns: Vec<Column>,
}

/// Some adopted tables' schemas, as a snapshot had them.
#[derive(Clone)]
pub(crate) struct Schemas(Vec<TableStamp>);

impl Schemas {
    /// Of those stores that are adopted. `None` if DDL has run that no reset in the log stands for yet.
    pub async fn if_announced<DB: Dialect>(
        connection: &mut DB::Connection,
        home: &Home,
        stores: &[String],
    ) -> Result<Option<Self>> {
        let mut now = TableStamp::of::<DB>(connection, home, stores).await?;
        now.retain(|now| now.logging.is_adopted);
        Ok((now.iter().all(TableStamp::is_stamped)).then_some(Self(now)))
    }

    /// False if DDL has run on any of the tables since.
    pub async fn still_hold<DB: Dialect>(&self, connection: &mut DB::Connection, home: &Home) -> Result<bool> {
        let stores: Vec<String> = self.0.iter().map(|then| then.store.clone()).collect();
        let now = TableStamp::of::<DB>(connection, home, &stores).await?;
        Ok(self.0.iter().all(|then| now.iter().any(|now| now.store == then.store && now.reads_like(then))))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<DB: Dialect> Scan<DB> {
    /// Call it before the snapshot. Triggers that are damaged would refuse that, and a reset logged later would void it.
    pub async fn mend_first(inspector: &Inspector<DB>, stores: &[String]) -> Result<()> {
        let found = inspector.runner.transaction(Work::Quick, async |look| inspector.inspect(look, stores).await);
        for found in found.await?.iter().filter(|found| found.life().needs_repair()) {
            if let Err(error) = mend_table(&inspector.runner, &found.state.store).await {
                tracing::debug!(store = found.state.store, kind = ?error.kind(), "could not mend a table before its snapshot");
            }
        }
        Ok(())
    }

    /// Of those stores that are adopted. With no names, of all. Fails unless their capture is whole.
    pub async fn of(
        inspector: &Inspector<DB>,
        snapshot: &mut DB::Connection,
        stores: &[String],
    ) -> Result<(Vec<Self>, Schemas)> {
        // The open stores are to decode these rows, so they must know of any DDL.
        let mut found = inspector.look(snapshot, stores).await?;
        found.retain(|found| found.state.logging.is_adopted);
        let fetcher = Fetcher::new(inspector, Purpose::Copy);
        let scan = |found: &Inspection<DB>| {
            found.ensure_captured()?;
            let (table, _) = found.table.as_ref().map_err(Clone::clone)?;
            check_row_security(table.row_security, found.state.logging.sees_every_row)?;
            Ok(Self {
                table: Arc::clone(table),
                columns: fetcher.columns_of(found, table).into_iter().cloned().collect(),
            })
        };
        let scans =
            found.iter().map(|found| scan(found).map_err(|error: crate::Error| error.in_store(&found.state.store)));
        Ok((scans.collect::<Result<_>>()?, Schemas(found.iter().map(|found| found.state.clone()).collect())))
    }

    pub fn store(&self) -> &str {
        &self.table.store
    }

    /// For a FROM.
    pub fn table(&self) -> &str {
        &self.table.quoted
    }

    /// Versions cost a look-up for each row. Without them, each is 0.
    pub fn rows<'a>(
        &'a self,
        snapshot: &'a mut DB::Connection,
        with_versions: bool,
    ) -> BoxStream<'a, Result<RawDelta>> {
        let columns: Vec<&Column> = self.columns.iter().collect();
        let codec = self.table.codec_of(&columns);
        let read = move |mut row: Row| {
            ensure_not_hidden(&row)?;
            let (key, json) = (row.text()?, row.bytes()?.unwrap_or_default());
            Ok(RawDelta { key, value: RawValue::Bytes(json), version: Version::new(row.int()?), codec: codec.into() })
        };
        if !with_versions {
            return DB::rows(snapshot, DB::scan(&self.table, &columns)).map(move |row| read(row?)).boxed();
        }
        Box::pin(try_stream! {
            let mut paging = Paging::new();
            while let Some(after) = paging.next_page() {
                let after = after.map(|key| self.table.key_fields(&key)).transpose()?;
                for await row in DB::rows(snapshot, DB::page(&self.table, &columns, after.as_ref())) {
                    let row = row?;
                    paging.count(&row)?;
                    yield read(row)?;
                }
            }
        })
    }
}
