//! flowstore's own tables, their format, and the list of stores.

use super::{Dialect, Home, Query, Row, Runner, Work};
use crate::{Error, Result};

/// The format that this build reads and writes.
const FORMAT: i64 = 2;
const LONGEST_NAME: usize = 255;

/// The format of flowstore's tables, if they are there. Fails if it is a later one than this build's.
async fn format<DB: Dialect>(connection: &mut DB::Connection) -> Result<Option<i64>> {
    if Query::new(DB::HAS_META).optional::<DB>(connection).await?.is_none() {
        return Ok(None);
    }
    // A later format may have no other column in common with this one.
    let meta = Query::new("SELECT format FROM flowstore_meta").optional::<DB>(connection).await?;
    match meta.map(|mut meta| meta.int()).transpose()? {
        known @ (None | Some(1..=FORMAT)) => Ok(known),
        Some(other) => Err(Error::invalid(format!(
            "the database has flowstore format {other}, and this build reads format {FORMAT}: use a newer flowstore"
        ))),
    }
}

/// The database's identity, if flowstore's tables are there and of this build's format.
pub(crate) async fn identify<DB: Dialect>(connection: &mut DB::Connection) -> Result<Option<u64>> {
    if format::<DB>(connection).await? != Some(FORMAT) {
        return Ok(None);
    }
    Query::new("SELECT database_id FROM flowstore_meta").one::<DB>(connection).await?.unsigned().map(Some)
}

impl<DB: Dialect> Runner<DB> {
    pub(crate) async fn format(&self) -> Result<Option<i64>> {
        self.transaction(Work::Quick, async |look| format::<DB>(look).await).await
    }

    /// By name.
    pub(crate) async fn stores(&self) -> Result<Vec<StoreInfo>> {
        if !self.is_set_up && self.format().await?.is_none() {
            return Ok(Vec::new());
        }
        let rows = self.run(Query::new("SELECT name, adopted FROM flowstore_stores ORDER BY name")).await?;
        rows.into_iter().map(|mut row| Ok(StoreInfo { name: row.text()?, adopted: row.flag()? })).collect()
    }
}

/// A subscriber stops at the first row of a table that it lacks.
pub(crate) async fn refuse_to_stop_replication<DB: Dialect>(tx: &mut DB::Connection) -> Result<()> {
    let Some(sql) = DB::PUBLISHES_NEW_TABLES else { return Ok(()) };
    let is_upgrade = Query::new(DB::HAS_META).optional::<DB>(tx).await?.is_some();
    let Some(mut publication) = Query::new(sql).optional::<DB>(tx).await?.filter(|_| !is_upgrade) else {
        return Ok(());
    };
    Err(Error::invalid(format!(
        "the publication {:?} would send flowstore's tables to subscribers that lack them, which stops replication: \
         make it list its tables. Or, on each subscriber, run `flowstore sql` and `DELETE FROM flowstore_meta`, \
         and then run `flowstore sql` here",
        publication.text()?
    )))
}

pub(crate) fn validate_name(name: &str) -> Result<()> {
    if name.is_empty() || name.len() > LONGEST_NAME || name.contains('\0') {
        let rule = format!("a name must be 1 to {LONGEST_NAME} bytes long, with no NUL");
        return Err(Error::invalid(rule).in_store(&format!("{name:.300}")));
    }
    Ok(())
}

/// A store's row in `flowstore_stores`.
#[derive(Clone, Copy)]
pub(crate) struct StoreRow {
    pub adopted: bool,
    pub old_values: bool,
}

impl StoreRow {
    pub fn query(store: &str) -> Query {
        Query::new("SELECT adopted, old_values FROM flowstore_stores WHERE name = $1").bind(store)
    }

    pub async fn find<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<Option<Self>> {
        Self::read(runner.run(Self::query(store)).await?.pop())
    }

    pub fn read(row: Option<Row>) -> Result<Option<Self>> {
        row.map(|mut row| Ok(Self { adopted: row.flag()?, old_values: row.flag()? })).transpose()
    }
}

/// The `position` in `flowstore_schemas` of the mark that says a store was dropped.
pub(crate) const DROPPED: i64 = -2;

/// A condition on the store `$1`.
pub(crate) fn is_not_dropped(home: &Home) -> String {
    format!("NOT EXISTS (SELECT 1 FROM {home}.flowstore_schemas WHERE store = $1 AND position = {DROPPED})")
}

/// A store in a database.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct StoreInfo {
    /// Its name.
    pub name: String,
    /// Whether it is an adopted table.
    pub adopted: bool,
}
