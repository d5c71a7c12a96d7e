//! Finds the values that the log lacks, in the table.
//!
//! A change's value is the row as it is now, if the key has not changed since. Otherwise it is the
//! next change's old value, if that was logged. Otherwise it is gone, and the entry stays unknown.
//! A row and its version come from one statement, so this is right in any later snapshot.

use std::collections::BTreeSet;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use serde_json::value::RawValue as RawJson;

use super::entry::{escape_controls, read_old_value};
use crate::codec::columns::Columns;
use crate::codec::row;
use crate::engine::{Column, Dialect, Fields, Query, TableInfo, read_and_let_go};
use crate::hub::of_type;
use crate::model::{Entry, Missing, OldValue, RawDelta, RawValue};
use crate::schema::{Fit, Inspection, Inspector};
use crate::{Result, Version};

/// Whom the values are for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The open stores' caches.
    Caches,
    /// A change stream, for which a row with all the columns of its day is whole.
    Stream,
    /// The same, for a copy, which must learn of every value that it did not get.
    Copy,
    /// A broker, which gets only the columns that the table logs.
    Broker,
    /// The transaction that made the changes.
    Writer,
    /// The same, to put them in the log. So it gets only the columns that the table logs.
    WriteBack,
}

/// Finds the entries that need a fetch, and fetches for them.
pub(crate) struct Fetcher<'a, DB: Dialect> {
    inspector: &'a Inspector<DB>,
    purpose: Purpose,
    /// What each open store takes from the log.
    needed: Vec<(String, Arc<Columns>)>,
}

/// What one snapshot has of some keys.
struct Fetched {
    codec: &'static str,
    rows: HashMap<String, (Vec<u8>, Version)>,
    /// By the version of each change that another has followed.
    next_old_values: HashMap<Version, Option<OldValue>>,
}

impl<'a, DB: Dialect> Fetcher<'a, DB> {
    pub fn new(inspector: &'a Inspector<DB>, purpose: Purpose) -> Self {
        let only_logged = matches!(purpose, Purpose::Broker | Purpose::WriteBack);
        let fits = if only_logged { Vec::new() } else { of_type::<Fit<DB>>(inspector.hub.of_tables()) };
        let needed = fits.iter().filter_map(|fit| Some((fit.store.clone(), fit.columns.load_full()?))).collect();
        Self { inspector, purpose, needed }
    }

    fn is_for_stores_alone(&self) -> bool {
        matches!(self.purpose, Purpose::Caches | Purpose::Writer)
    }

    fn needed_of<'s>(&'s self, store: &'s str) -> impl Iterator<Item = &'s Columns> {
        self.needed.iter().filter(move |(name, _)| name == store).map(|(_, columns)| &**columns)
    }

    /// Whether its value is not logged, or is logged without a column that an open store needs.
    pub fn wants(&self, entry: &Entry) -> bool {
        let Entry::Change { store, delta, missing, .. } = entry else { return false };
        let may_lack = delta.codec == row::PARTIAL
            || delta.codec == row::NAME && !matches!(self.purpose, Purpose::Stream | Purpose::Copy);
        match &delta.value {
            RawValue::Bytes(json) if may_lack => self.needed_of(store).any(|columns| !columns.are_in(json)),
            // Derived values hear of tables that no store has open, and need only their keys.
            _ => missing.is_some() && (!self.is_for_stores_alone() || self.needed_of(store).next().is_some()),
        }
    }

    /// Fills in what it can. A table that cannot be read leaves its entries as they are.
    pub async fn fill(&self, tx: &mut DB::Connection, entries: &mut [Entry]) -> Result<()> {
        let mut wanted: Vec<&mut Entry> = entries.iter_mut().filter(|entry| self.wants(entry)).collect();
        for entry in wanted.iter_mut().filter(|_| self.purpose == Purpose::Copy) {
            if let Entry::Change { missing, .. } = entry {
                missing.get_or_insert(Missing::Value);
            }
        }
        wanted.sort_by(|a, b| a.store().cmp(b.store()));
        let stores: BTreeSet<String> = wanted.iter().map(|entry| entry.store().to_owned()).collect();
        if stores.is_empty() {
            return Ok(());
        }
        let is_reader = !matches!(self.purpose, Purpose::Writer | Purpose::WriteBack);
        if is_reader {
            // A table that is locked must not hold up the other stores.
            DB::script(tx, DB::SHORT_LOCK_WAITS.into()).await?;
        }
        let tables = self.inspector.inspect(tx, &Vec::from_iter(stores)).await?;
        for entries in wanted.chunk_by_mut(|a, b| a.store() == b.store()) {
            let Some(inspected) = tables.iter().find(|table| table.state.store == entries[0].store()) else { continue };
            let Ok((table, _)) = &inspected.table else { continue };
            if is_reader {
                self.inspector.remember(inspected);
            }
            for entry in entries.iter_mut() {
                if let Entry::Change { old: Some(old), missing: Some(Missing::Maybe), .. } = entry {
                    as_loaded::<DB>(tx, old, table).await?;
                }
            }
            let deltas: Vec<(&RawDelta, Option<Missing>)> = entries.iter().filter_map(|entry| entry.change()).collect();
            let found = match DB::ERROR_ABORTS {
                false => self.find(tx, inspected, table, &deltas).await,
                true => read_and_let_go::<DB, _>(tx, async |tx| self.find(tx, inspected, table, &deltas).await).await?,
            };
            match found {
                Ok(found) => entries.iter_mut().for_each(|entry| self.resolve(entry, &found)),
                Err(error) => {
                    tracing::warn!(store = table.store, kind = ?error.kind(), "could not fetch rows that the log lacks")
                }
            }
        }
        Ok(())
    }

    /// Those that are logged or that an open store needs, as far as this role may read them.
    pub(crate) fn columns_of<'t>(
        &self,
        inspected: &Inspection<DB>,
        table: &'t TableInfo<DB::Extra>,
    ) -> Vec<&'t Column> {
        let logged = table.logged_columns(&inspected.state.logging);
        let is_needed =
            |name: &str| self.needed_of(&table.store).any(|columns| columns.names.iter().any(|needed| needed == name));
        let mut columns = table.key_and(|name| is_needed(name) || logged.iter().any(|column| column.name == name));
        columns.retain(|column| column.readable);
        columns
    }

    async fn find(
        &self,
        tx: &mut DB::Connection,
        inspected: &Inspection<DB>,
        table: &TableInfo<DB::Extra>,
        changes: &[(&RawDelta, Option<Missing>)],
    ) -> Result<Fetched> {
        let columns = self.columns_of(inspected, table);
        let keys: HashSet<&str> = changes.iter().map(|(delta, _)| &*delta.key).collect();
        let keys = keys.into_iter().map(|key| table.key_fields(key)).collect::<Result<Vec<_>>>()?;
        let mut found =
            Fetched { codec: table.codec_of(&columns), rows: HashMap::default(), next_old_values: HashMap::default() };
        for query in DB::select(table, &columns, &keys) {
            for mut row in query.all::<DB>(tx).await? {
                found.rows.insert(row.text()?, (row.bytes()?.unwrap_or_default(), Version::new(row.int()?)));
            }
        }
        let overtaken = changes.iter().filter(|(delta, _)| found.row_as_of(delta).is_none());
        let overtaken: Vec<(&str, Version)> = overtaken.map(|(delta, _)| (&*delta.key, delta.version)).collect();
        if !overtaken.is_empty() {
            for mut row in DB::next_changes(table, &overtaken).all::<DB>(tx).await? {
                let (version, mut old) = (Version::new(row.int()?), read_old_value(&mut row)?);
                if let (true, Some(old)) = (row.flag()?, &mut old) {
                    as_loaded::<DB>(tx, old, table).await?;
                }
                found.next_old_values.insert(version, old);
            }
        }
        Ok(found)
    }

    fn resolve(&self, entry: &mut Entry, found: &Fetched) {
        let Entry::Change { delta, missing, .. } = entry else { return };
        let value = match (found.row_as_of(delta), found.next_old_values.get(&delta.version), *missing) {
            (Some(_), _, Some(Missing::Maybe)) => Err(Missing::Unchanged),
            (Some(json), ..) => Ok((found.codec, Some(json))),
            (None, Some(Some(next)), _) if next.is_known => Ok((&*next.codec, next.bytes.as_deref())),
            // What was logged of the value is better than nothing.
            (None, _, None) => return,
            (None, Some(_), Some(Missing::Removal)) if DB::LOGS_IN_ORDER => Ok((row::NAME, None)),
            (None, Some(_), _) => Err(Missing::Overtaken),
            (None, None, _) if found.rows.contains_key(&delta.key) => return,
            (None, None, Some(Missing::Removal | Missing::Maybe)) => Ok((row::NAME, None)),
            // A row can vanish unlogged by DDL, but not while the transaction that wrote it runs.
            (None, None, _) if self.purpose == Purpose::Writer => Ok((row::NAME, None)),
            (None, None, _) => return,
        };
        *missing = value.err();
        if let Ok((codec, json)) = value {
            (delta.codec, delta.value) =
                (codec.into(), json.map_or(RawValue::Removed, |json| RawValue::Bytes(json.into())));
        }
    }
}

impl Fetched {
    /// The row, unless a later change has made it.
    fn row_as_of(&self, delta: &RawDelta) -> Option<&[u8]> {
        self.rows.get(&delta.key).filter(|(_, version)| *version <= delta.version).map(|(json, _)| &json[..])
    }
}

/// Makes a row that a SQLite trigger printed, without JSON functions, read as a loaded one does.
async fn as_loaded<DB: Dialect>(
    tx: &mut DB::Connection,
    old: &mut OldValue,
    table: &TableInfo<DB::Extra>,
) -> Result<()> {
    let Some(text) = old.bytes.as_deref().and_then(|json| std::str::from_utf8(json).ok()) else { return Ok(()) };
    let Ok(mut row) = serde_json::from_str::<Fields>(&escape_controls(text)) else { return Ok(()) };
    for column in table.columns.iter().filter(|column| column.is_json()) {
        let text = row.get(&column.name).and_then(|value| serde_json::from_str::<String>(value.get()).ok());
        let Some(mut text) = text else { continue };
        if let Some((digits, read)) = text.strip_prefix("\\x").zip(DB::READ_BINARY_JSON) {
            let Some(mut document) = Query::new(read).bind(digits).optional::<DB>(tx).await? else { continue };
            text = document.text()?;
        }
        row.extend(RawJson::from_string(text).map(|json| (column.name.clone(), json)));
    }
    old.bytes = serde_json::to_vec(&row).ok().or(old.bytes.take());
    Ok(())
}
