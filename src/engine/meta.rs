//! flowstore's own tables, their format, and the list of stores.

use super::{Dialect, Home, Query, Row, Runner, Work};
use crate::{Error, Result};

/// The format that this build reads and writes.
const FORMAT: i64 = 3;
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
    let is_current = format::<DB>(connection).await? == Some(FORMAT)
        && Query::new(DB::FUNCTIONS_ARE_CURRENT).optional::<DB>(connection).await?.is_some();
    if !is_current {
        return Ok(None);
    }
    Query::new("SELECT database_id FROM flowstore_meta").one::<DB>(connection).await?.unsigned().map(Some)
}

impl<DB: Dialect> Runner<DB> {
    pub(crate) async fn format(&self) -> Result<Option<i64>> {
        self.transaction(Work::Quick, async |look| format::<DB>(look).await).await
    }

    /// Whether flowstore's tables are there in an earlier format. A handle with set-up off can still look at those.
    pub(crate) async fn is_of_older_format(&self) -> Result<bool> {
        Ok(!self.is_set_up && self.format().await?.is_some_and(|format| format < FORMAT))
    }

    /// The stores and the tracked tables, by name.
    pub(crate) async fn registered(&self) -> Result<Vec<(String, StoreKind)>> {
        if !self.is_set_up && self.format().await?.is_none() {
            return Ok(Vec::new());
        }
        let kind = match self.is_of_older_format().await? {
            true => "CASE adopted WHEN 0 THEN 'managed' ELSE 'adopted' END",
            false => "kind",
        };
        let sql = format!("SELECT name, {kind} FROM flowstore_stores WHERE {kind} <> 'gone' ORDER BY name");
        self.run(Query::new(sql))
            .await?
            .into_iter()
            .map(|mut row| Ok((row.text()?, StoreKind::read(&mut row)?)))
            .collect()
    }

    /// By name.
    pub(crate) async fn stores(&self) -> Result<Vec<StoreInfo>> {
        let stores = self.registered().await?.into_iter().filter(|(_, kind)| *kind != StoreKind::Tracked);
        Ok(stores.map(|(name, kind)| StoreInfo { name, adopted: kind == StoreKind::Adopted }).collect())
    }
}

/// A subscriber stops at the first row of a table or a column that it lacks.
pub(crate) async fn refuse_to_stop_replication<DB: Dialect>(tx: &mut DB::Connection) -> Result<()> {
    let Some(sql) = DB::PUBLISHES_NEW_TABLES else { return Ok(()) };
    let Some(mut publication) = Query::new(sql).optional::<DB>(tx).await? else { return Ok(()) };
    let advice = match Query::new(DB::HAS_META).optional::<DB>(tx).await? {
        Some(_) => "run `flowstore sql` on each subscriber, and then here",
        None => {
            "make it list its tables. Or, on each subscriber, run `flowstore sql` and `DELETE FROM flowstore_meta`, \
             and then run `flowstore sql` here"
        }
    };
    Err(Error::invalid(format!(
        "the publication {:?} would send flowstore's tables to subscribers that lack them as they will be, \
         which stops replication: {advice}",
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

/// What a name in `flowstore_stores` stands for. The row of one that is `gone` stays: it has the floor of a table's
/// versions, and fails the writes of a dropped store.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum StoreKind {
    Managed,
    Adopted,
    Tracked,
}

impl StoreKind {
    pub fn read(row: &mut Row) -> Result<Self> {
        match &*row.text()? {
            "managed" => Ok(Self::Managed),
            "adopted" => Ok(Self::Adopted),
            "tracked" => Ok(Self::Tracked),
            other => Err(Error::invalid(format!("flowstore_stores is damaged: it has the kind {other:?}"))),
        }
    }
}

/// A row in `flowstore_stores`.
#[derive(Clone, Copy)]
pub(crate) struct StoreRow {
    pub kind: StoreKind,
    pub old_values: bool,
}

impl StoreRow {
    pub fn query(store: &str) -> Query {
        Query::new("SELECT kind, old_values FROM flowstore_stores WHERE name = $1 AND kind <> 'gone'").bind(store)
    }

    pub async fn find<DB: Dialect>(runner: &Runner<DB>, store: &str) -> Result<Option<Self>> {
        Self::read(runner.run(Self::query(store)).await?.pop())
    }

    pub fn read(row: Option<Row>) -> Result<Option<Self>> {
        row.map(|mut row| Ok(Self { kind: StoreKind::read(&mut row)?, old_values: row.flag()? })).transpose()
    }
}

/// A condition on the managed store `$1`.
pub(crate) fn is_not_dropped(home: &Home) -> String {
    format!("NOT EXISTS (SELECT 1 FROM {home}.flowstore_stores WHERE name = $1 AND kind <> 'managed')")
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
