//! What each dialect does for adopted tables. Items are `pub` only because the sealed trait names them.

use std::collections::BTreeMap;
use std::hash::Hasher;

use futures::future::BoxFuture;
use serde_json::value::RawValue;

use crate::sql::query::{Query, quote_name};
use crate::{Error, Result};

/// A user's table, from the catalog.
pub struct TableInfo<Extra> {
    /// The store's name: the same however the table's name was written.
    pub store: String,
    /// Its name in SQL.
    pub quoted: String,
    pub columns: Vec<Column>,
    /// The primary key's columns, in its order.
    pub key: Vec<Column>,
    pub extra: Extra,
}

#[derive(Clone)]
pub struct Column {
    pub name: String,
    pub sql_type: String,
    /// It holds bytes.
    pub binary: bool,
    /// The database computes it.
    pub generated: bool,
}

/// Values by column name. Bytes are written `"\x00ff"`.
pub type Fields = BTreeMap<String, Box<RawValue>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Put {
    /// Updates first, so that columns which the value leaves out need no default.
    Upsert,
    /// The same, but gives no row for a key that someone else inserts meanwhile.
    UpsertUnlessRaced,
    /// Gives no row if the key is taken.
    IfAbsent,
    /// The database may generate the key.
    Insert,
}

/// Statements that give rows give each one's key and value as JSON, then its version.
pub trait Capture: sqlx::Database {
    type Extra: Send + Sync + 'static;

    /// `None` if there is no such table. Refuses one that cannot be captured.
    fn describe<'a>(
        connection: &'a mut Self::Connection,
        table: &'a str,
    ) -> BoxFuture<'a, Result<Option<TableInfo<Self::Extra>>>>;

    /// Whether the triggers still fit the table. Fails, naming it, if one is missing.
    fn is_current<'a>(
        connection: &'a mut Self::Connection,
        table: &'a TableInfo<Self::Extra>,
        old_values: bool,
    ) -> BoxFuture<'a, Result<bool>>;

    /// Creates or replaces the triggers.
    fn capture_sql(table: &TableInfo<Self::Extra>, old_values: bool) -> String;

    /// Drops what `capture_sql` made, even if the table is gone.
    fn undo_sql(store: &str) -> String;

    /// Logs that any of the store's keys may have changed.
    fn reset_sql(store: &str) -> String;

    fn literal(text: &str) -> String;

    fn select(table: &TableInfo<Self::Extra>, keys: &[Fields]) -> Vec<Query>;

    /// The next `PAGE` rows in key order.
    fn page(table: &TableInfo<Self::Extra>, after: Option<&Fields>) -> Query;

    /// Locks the rows, and keeps others who lock an absent key waiting. Unless that takes in every
    /// row, gives one for each that it locked.
    fn lock_rows(table: &TableInfo<Self::Extra>, keys: &[Fields]) -> Vec<Query>;

    /// Writes rows that all have the same fields, and gives them as stored.
    fn put(table: &TableInfo<Self::Extra>, rows: &[Fields], how: Put) -> Vec<Query>;

    fn delete(table: &TableInfo<Self::Extra>, keys: &[Fields]) -> Vec<Query>;
}

impl<Extra> TableInfo<Extra> {
    /// The columns that a row gives.
    pub fn columns_of(&self, row: &Fields) -> Vec<&Column> {
        self.columns.iter().filter(|column| row.contains_key(&column.name)).collect()
    }

    pub fn is_key(&self, column: &Column) -> bool {
        self.key.iter().any(|key| key.name == column.name)
    }

    /// SQL for the key as JSON, given SQL for each of its columns as JSON.
    pub fn key_json(&self, column_json: impl Fn(&Column) -> String) -> String {
        match &self.key[..] {
            [only] => column_json(only),
            several => format!("('[' || {} || ']')", join(several, " || ',' || ", column_json)),
        }
    }
}

impl Column {
    pub fn quoted(&self) -> String {
        quote_name(&self.name)
    }
}

pub fn join<T>(items: impl IntoIterator<Item = T>, between: &str, each: impl FnMut(T) -> String) -> String {
    items.into_iter().map(each).collect::<Vec<_>>().join(between)
}

/// The name of something that adoption creates: short, plain, and the same in every release.
pub fn object_name(store: &str, role: &str) -> String {
    let mut hash = fnv::FnvHasher::default();
    hash.write(store.as_bytes());
    format!("flowstore_{:016x}_{role}", hash.finish())
}

pub fn cannot_capture(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the table cannot be adopted: {why}"))
}

pub fn missing_trigger(name: &str) -> Error {
    Error::invalid(format!(
        "the trigger {name} is missing or disabled, so changes may be lost: undo the adoption and adopt again"
    ))
}
