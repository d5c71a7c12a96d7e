//! What a result depends on, for people.

use std::collections::BTreeSet;
use std::fmt;

use serde::Serialize;

/// Whether a result is cached, and what drops it. It prints as a few lines, and serializes with these fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Explanation {
    /// Whether its result would be cached.
    pub cached: bool,
    /// Why not, and what to do about that.
    pub reason: Option<String>,
    /// The tables whose changes drop it, by name.
    pub tables: Vec<TableDependency>,
    /// Why it is dropped more often than its SQL suggests.
    pub notes: Vec<String>,
}

/// Which changes to one table drop a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TableDependency {
    /// Its name, as `Database::stores` gives it.
    pub table: String,
    /// Which of its rows matter.
    pub scope: Scope,
    /// The columns that pick those rows. It is empty for a whole table.
    pub by: BTreeSet<String>,
    /// An update matters only if it changes one of these. `None` if any does.
    pub columns: Option<BTreeSet<String>>,
}

/// Which of a table's rows a result depends on. It serializes in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scope {
    /// Those that have certain values.
    Rows,
    /// All of them.
    Table,
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.reason {
            Some(reason) => write!(f, "not cached: {reason}")?,
            None => f.write_str("cached")?,
        }
        self.tables.iter().try_for_each(|table| write!(f, "\n  {table}"))?;
        self.notes.iter().try_for_each(|note| write!(f, "\n  note: {note}"))
    }
}

impl fmt::Display for TableDependency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
        match self.scope {
            Scope::Rows => write!(f, "{}: rows by {}", self.table, list(&self.by))?,
            Scope::Table => write!(f, "{}: the whole table", self.table)?,
        }
        match &self.columns {
            Some(columns) if columns.is_empty() => f.write_str("; no update matters"),
            Some(columns) => write!(f, "; updates of {}", list(columns)),
            None => Ok(()),
        }
    }
}
