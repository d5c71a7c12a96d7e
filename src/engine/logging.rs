//! What a table's triggers are asked to log.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Generation, Row, StoreKind, TableInfo, marker};
use crate::{Error, Result};

/// Kept as JSON in the table's row of `flowstore_stores`.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Logging {
    /// Keys and values are logged. Otherwise the table is only tracked. This and the next have columns of their own.
    #[serde(skip)]
    pub is_adopted: bool,
    #[serde(skip)]
    pub old_values: bool,
    /// Someone has asked for tracking, so that stays if the adoption is undone.
    pub is_tracked: bool,
    /// `None` for every column. A name stays while the table lacks it, since a migration may bring it back.
    pub wanted: Option<BTreeSet<String>>,
    /// The columns whose values the triggers were made to log.
    pub logged: Vec<String>,
    /// Wanted columns that were logged until the table lost them. The log may still have their values.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub former: BTreeSet<String>,
    /// The most bytes of a value to log.
    pub cap: Option<u64>,
    /// The table was adopted in spite of row-level security.
    pub sees_every_row: bool,
    /// `None` for triggers that log no tags.
    pub generation: Option<Generation>,
}

impl Logging {
    /// Reads `kind`, `old_values` and `settings`.
    pub(crate) fn read(row: &mut Row) -> Result<Self> {
        let (is_adopted, old_values) = (StoreKind::read(row)? == StoreKind::Adopted, row.flag()?);
        let bad = |error| Error::invalid(format!("its row of flowstore_stores is damaged: {error}"));
        let settings = serde_json::from_str(row.optional_text()?.as_deref().unwrap_or("{}")).map_err(bad)?;
        Ok(Self { is_adopted, old_values, ..settings })
    }

    /// An old value cannot be fetched later, so with those there is no cap.
    pub fn size_cap(&self) -> Option<u64> {
        self.cap.filter(|_| !self.old_values)
    }

    /// The codec of a log row which says that anything may have changed. Only queries read a tracked table's.
    pub fn lost_codec(&self) -> &'static str {
        if self.is_adopted { marker::LOST } else { marker::TAGS }
    }

    /// The command that makes the triggers again.
    pub fn repair_command(&self) -> &'static str {
        if self.is_adopted { "flowstore adopt --repair" } else { "flowstore track --repair" }
    }

    pub(crate) fn wants(&self, column: &str) -> bool {
        self.wanted.as_ref().is_none_or(|wanted| wanted.contains(column))
    }

    /// The columns whose values the log may have.
    pub(crate) fn in_log(&self) -> impl Iterator<Item = &String> {
        self.logged.iter().chain(&self.former)
    }

    /// As it is once the triggers have been made for this table.
    pub(crate) fn applied_to<Extra>(&self, table: &TableInfo<Extra>) -> Self {
        let logged = Vec::from_iter(table.logged_columns(self).into_iter().map(|column| column.name.clone()));
        let former = self.in_log().filter(|name| self.wants(name) && !logged.contains(name)).cloned().collect();
        let seed = self.generation.as_ref().map_or_else(|| fastrand::u32(1..), |generation| generation.seed);
        Self { logged, former, generation: Some(Generation::of(table, seed)), ..self.clone() }
    }

    /// Whether the triggers were made for the table's columns and indexes as they are now.
    pub fn has_tags_of<Extra>(&self, table: &TableInfo<Extra>) -> bool {
        self.generation.as_ref().is_some_and(|generation| *generation == Generation::of(table, generation.seed))
    }
}
