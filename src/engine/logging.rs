//! What a table's triggers are asked to log.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Row, TableInfo};
use crate::{Error, Result};

/// Kept as JSON in `flowstore_schemas`. Format 1 has no such row, and logs every column.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Logging {
    /// Kept in `flowstore_stores`, as for any store.
    #[serde(skip)]
    pub old_values: bool,
    /// `None` for every column. A name stays while the table lacks it, since a migration may bring it back.
    pub wanted: Option<BTreeSet<String>>,
    /// The columns that the triggers were made for.
    pub logged: Vec<String>,
    /// The most bytes of a value to log.
    pub cap: Option<u64>,
    /// The table was adopted in spite of row-level security.
    pub sees_every_row: bool,
}

impl Logging {
    /// Reads `old_values` and the JSON.
    pub(crate) fn read(row: &mut Row) -> Result<Self> {
        let (old_values, json) = (row.flag()?, row.optional_text()?);
        let bad = |error| Error::invalid(format!("its row of flowstore_schemas is damaged: {error}"));
        Ok(Self { old_values, ..serde_json::from_str(json.as_deref().unwrap_or("{}")).map_err(bad)? })
    }

    /// Whether the triggers are still those of format 1, which listed no columns. Later ones list at least the key.
    pub fn is_of_format_1(&self) -> bool {
        self.logged.is_empty()
    }

    /// An old value cannot be fetched later, so with those there is no cap.
    pub fn size_cap(&self) -> Option<u64> {
        self.cap.filter(|_| !self.old_values)
    }

    /// As it is once the triggers have been made for this table.
    pub(crate) fn applied_to<Extra>(&self, table: &TableInfo<Extra>) -> Self {
        let logged = table.logged_columns(self).into_iter().map(|column| column.name.clone()).collect();
        Self { logged, ..self.clone() }
    }
}
