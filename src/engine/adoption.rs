//! What each dialect does for adopted and tracked tables. Items are `pub` only because the sealed trait names them.

use std::collections::BTreeMap;
use std::hash::Hasher;

use futures::future::BoxFuture;
use serde_json::value::RawValue;

use super::query::quote_name;
use super::versions::Versions;
use super::{Apart, Generation, Home, Logging, Query};
use crate::codec::row;
use crate::model::{Footprint, Tag};
use crate::{Error, Result, Version};

/// A user's table, from the catalog.
pub struct TableInfo<Extra> {
    /// The store's name: the same however the table's name was written.
    pub store: String,
    /// Its name in SQL.
    pub quoted: String,
    pub columns: Vec<Column>,
    /// The primary key's columns, in its order.
    pub key: Vec<Column>,
    /// Why it cannot be read by a key. It can still be tracked.
    pub unkeyed: Option<String>,
    /// Its indexes, the primary key's too, and its foreign keys.
    pub indexes: Vec<TableIndex>,
    pub row_security: RowSecurity,
    /// Why no triggers could capture it as it is.
    pub obstacle: Option<String>,
    /// The same, for triggers that log its rows by key.
    pub obstacle_to_adoption: Option<String>,
    /// This role owns its triggers, or there are none.
    pub may_repair: bool,
    /// False if it takes only `Put::Update` and `Put::Insert`, and those perhaps with no columns returned.
    pub takes_upserts: bool,
    pub extra: Extra,
}

pub struct TableIndex {
    /// Its parts that are plain columns.
    pub columns: Vec<String>,
    /// No two rows have the same values in those.
    pub is_unique: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Column {
    pub name: String,
    pub sql_type: String,
    /// The type under any domains.
    pub base_type: String,
    /// It holds bytes.
    pub binary: bool,
    /// The database computes it.
    pub generated: bool,
    /// It does so at each read.
    pub is_virtual: bool,
    pub not_null: bool,
    /// This role may select it.
    pub readable: bool,
    /// SQL takes two of its values as equal only if they print alike.
    pub is_exact: bool,
    /// It stores each value in one form, which no type that reads it would write differently.
    pub is_canonical: bool,
    pub printing: Printing,
    /// Columns that have the same text here give equal values one tag. `None` if its values have no tags.
    pub hashes_as: Option<String>,
    /// It holds integers, UUIDs, booleans, an enum or dates.
    pub is_discrete: bool,
}

/// How a column becomes JSON.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub enum Printing {
    Json,
    /// As text, since another role could attach code to its type.
    Text,
    /// The same for each element.
    TextArray,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub enum RowSecurity {
    Off,
    /// It is on, and this role sees every row.
    Bypassed,
    Applies,
}

/// How a table's triggers compare with those that it should have.
#[derive(Clone)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub enum Triggers {
    Current,
    /// They miss no change, though they may log it as a reset.
    Outdated(Repair),
    /// They can miss changes, for this reason.
    Damaged(String, Repair),
    /// Someone has switched one off, and so is the one to switch it on.
    Disabled(String),
    /// The table has changed so that none would see every change.
    Obstructed(String),
}

/// What has to be made again.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub enum Repair {
    /// Only the triggers' function, which lets the table's writers go on.
    Function,
    Whole,
    /// All of it, for triggers that were enabled anew. Until then they miss the writes of a session in the replica role.
    Firing,
    /// All of it, for a table that has no triggers left.
    Lost,
}

/// Values by column name. Bytes are written `"\x00ff"`.
pub type Fields = BTreeMap<String, Box<RawValue>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Put {
    /// Updates first, so that columns which the value leaves out need no default.
    Upsert,
    /// The same, but gives no row for a key that someone else inserts meanwhile.
    UpsertUnlessRaced,
    /// Gives no row if the key has none. It fires a third of the triggers that an upsert does.
    Update,
    /// Gives no row if the key is taken.
    IfAbsent,
    /// The database may generate the key.
    Insert,
}

pub struct WriteBack {
    /// Takes a JSON list of `[version, codec, value, old value]`. A value over its table's cap stays out.
    pub fill: &'static str,
    /// Takes a JSON list of the versions that turned out to be no change.
    pub delete: &'static str,
}

/// Statements that give rows give each one's key and value as JSON, then its version. A row with no
/// key means that row-level security hides some.
#[doc(hidden)]
pub trait Capture: Versions {
    type Extra: Send + Sync + 'static;

    /// Gives the name of each of the user's tables.
    const TABLES: &str;
    /// Follows an expression, to test that it is in the list `$1`.
    const IS_LISTED: &str;

    /// Gives a row that says what is wrong, if the grants on flowstore's objects do not suit the table of the store `$1`.
    const WRONG_GRANT: Option<&str> = None;

    /// Where the triggers log only keys, how a transaction of ours adds the values before it commits.
    const WRITE_BACK: Option<WriteBack> = None;
    /// The triggers fire in the order of the changes, so a logged removal needs no confirming once its key has changed again.
    const LOGS_IN_ORDER: bool;
    /// Gives the document that `$1` is the hex of, where a trigger prints binary JSON so.
    const READ_BINARY_JSON: Option<&str> = None;
    /// A plain UPDATE or INSERT of one row costs less than the statement that does either.
    const PREFERS_PLAIN_PUTS: bool;
    /// Comes before a read in a transaction that could not otherwise go on to write.
    const BEFORE_READ_TO_WRITE: Option<&str> = None;

    /// Whether a repair keeps the table's writers out until it commits, so that it can raise the floor itself.
    fn keeps_writers_out(repair: Option<Repair>) -> bool;

    /// A store's table, as `describe` takes its name.
    fn table_of(home: &Home, store: &str) -> String;

    /// Begins a script that is printed for someone else to run.
    fn script_head() -> String;

    /// `None` if there is no such table. Refuses a view, say.
    fn describe<'a>(
        connection: &'a mut Self::Connection,
        home: &'a Home,
        table: &'a str,
    ) -> BoxFuture<'a, Result<Option<TableInfo<Self::Extra>>>>;

    fn examine<'a>(
        connection: &'a mut Self::Connection,
        table: &'a TableInfo<Self::Extra>,
        logging: &'a Logging,
    ) -> BoxFuture<'a, Result<Triggers>>;

    /// Creates flowstore's tables, unless that is done. Only with `is_upgrade` does it take in an older format.
    fn set_up_sql(home: &Home, is_upgrade: bool) -> String;

    /// Closes the log to roles that may not read every captured table, if this role may. Empty where there are no roles.
    fn guard_sql(_home: &Home) -> String {
        String::new()
    }

    /// Keeps DDL off the table until the transaction ends, by the strongest lock that the repair will take.
    ///
    /// A weaker one, raised later, would deadlock with a migration that has written and then alters the table.
    fn hold_sql(table: &TableInfo<Self::Extra>, repair: Option<Repair>) -> String;

    /// Creates or replaces the triggers.
    fn capture_sql(table: &TableInfo<Self::Extra>, logging: &Logging, repair: Repair) -> String;

    /// Drops what `capture_sql` made, erases what that logged, and runs `forget`. It works even if the table, or flowstore's own, are missing.
    fn undo_sql(home: &Home, store: &str, forget: &str) -> String;

    /// Turns the table's log rows into resets, which have no key, value or tag, if the SQL `condition` holds.
    /// `locking` runs either way, and keeps the table's writers out from then on.
    fn erase_sql(home: &Home, store: &str, condition: &str, locking: &str) -> String;

    /// A condition on a row of `flowstore_stores`: `Logging::in_log` has a column that is not in this JSON array, which is SQL.
    fn logs_others_sql(columns: &str) -> String;

    /// Fails with this message if the SQL `condition` holds.
    fn refuse_sql(condition: &str, message: &str) -> String;

    /// Logs that any of the store's keys may have changed.
    fn reset_sql(home: &Home, store: &str, codec: &str) -> String;

    /// An expression for a number that changes with what this role may read of the table. `store` is SQL for its name.
    fn access_sql(home: &Home, store: &str) -> String;

    /// An expression for text that changes with the table's indexes and foreign keys.
    fn indexes_sql(home: &Home, store: &str) -> String;

    /// What the trigger makes of `value` for this column's tag. `read_tag` takes it, as text.
    fn tag_sql(generation: &Generation, column: &Column, value: &str) -> String;

    fn read_tag(text: &str) -> Option<Tag>;

    /// Reads a log row's `tags`.
    fn read_footprint(text: &str) -> Option<Footprint>;

    fn literal(text: &str) -> String;

    fn select(table: &TableInfo<Self::Extra>, columns: &[&Column], keys: &[Fields]) -> Vec<Query>;

    /// The same for rows that the transaction has locked. Where it gives no versions, `versions_apart` does.
    fn select_locked(table: &TableInfo<Self::Extra>, columns: &[&Column], keys: &[Fields]) -> Vec<Query> {
        Self::select(table, columns, keys)
    }

    /// `found` has the keys of the rows that `select_locked` gave for `keys`. `None` if this role cannot tell which it has written.
    fn versions_apart(_table: &TableInfo<Self::Extra>, _keys: &[Fields], _found: Vec<String>) -> Option<Apart> {
        None
    }

    /// As `select`, with 0 for each version, so that it reads none of our tables.
    fn select_values(table: &TableInfo<Self::Extra>, columns: &[&Column], keys: &[Fields]) -> Vec<Query>;

    /// The next `PAGE` rows in key order.
    fn page(table: &TableInfo<Self::Extra>, columns: &[&Column], after: Option<&Fields>) -> Query;

    /// Every row, in any order, and with 0 for its version.
    fn scan(table: &TableInfo<Self::Extra>, columns: &[&Column]) -> Query;

    /// Gives a row if one of these tables was rewritten after the snapshot was taken, and so looks empty in it.
    fn any_rewritten(home: &Home, stores: Vec<String>) -> Option<Query>;

    /// For each of these changes whose key was logged again, gives its version, then the next change's
    /// old codec and old value, and whether that value is as a SQLite trigger wrote it.
    fn next_changes(table: &TableInfo<Self::Extra>, changes: &[(&str, Version)]) -> Query;

    /// Whether SQL sorts its values that JSON has as strings by their bytes.
    fn sorts_by_bytes(column: &Column) -> bool;

    /// False if the column surely cannot hold this value.
    fn key_type_admits(column: &Column, json: &str) -> bool;

    /// How the one value that `=` takes for this JSON prints. `None` if there may be several, or that is not known.
    fn only_match(column: &Column, json: &str) -> Option<String>;

    /// The other number that the column would keep in place of this JSON, though its type does not ask for rounding.
    fn changed_number(_column: &Column, _json: &str) -> Option<String> {
        None
    }

    /// Only converts a value to these columns' types, where that can fail.
    fn convert(columns: &[&Column], value: &Fields) -> Option<Query>;

    /// The rows that have any of these spellings of a value `by` some columns, in key order. They have no versions.
    fn select_group(table: &TableInfo<Self::Extra>, columns: &[&Column], by: &[&Column], spellings: &[Fields])
    -> Query;

    /// Locks the rows, and keeps others who lock an absent key waiting. Unless that takes in every
    /// row, gives one for each that it locked.
    fn lock_rows(table: &TableInfo<Self::Extra>, keys: &[Fields]) -> Vec<Query>;

    /// Locks the rows that exist in key order, where rows have locks of their own.
    fn lock_in_order(_table: &TableInfo<Self::Extra>, _keys: &[Fields]) -> Vec<Query> {
        Vec::new()
    }

    /// Gives a row that says why, if the session's settings would change a value of these rows.
    fn unfit_session(_table: &TableInfo<Self::Extra>, _rows: &[Fields]) -> Option<Query> {
        None
    }

    /// Writes rows that all have the same fields, and gives the `returned` columns as stored, if there are any.
    fn put(table: &TableInfo<Self::Extra>, returned: &[&Column], rows: &[Fields], how: Put) -> Vec<Query>;

    fn delete(table: &TableInfo<Self::Extra>, keys: &[Fields]) -> Vec<Query>;
}

impl<Extra> TableInfo<Extra> {
    pub fn ensure_keyed(&self) -> Result<()> {
        self.unkeyed.as_ref().map_or(Ok(()), |why| Err(cannot_capture(why)))
    }

    pub fn obstacle_to(&self, logging: &Logging) -> Option<&String> {
        self.obstacle.as_ref().or(self.obstacle_to_adoption.as_ref().filter(|_| logging.is_adopted))
    }

    pub fn ensure_adoptable(&self) -> Result<()> {
        self.ensure_keyed()?;
        self.obstacle.as_ref().or(self.obstacle_to_adoption.as_ref()).map_or(Ok(()), |why| Err(cannot_capture(why)))
    }

    pub fn ensure_trackable(&self) -> Result<()> {
        self.obstacle.as_ref().map_or(Ok(()), |why| Err(cannot_follow(why)))
    }

    /// The columns that a row gives.
    pub fn columns_of(&self, row: &Fields) -> Vec<&Column> {
        self.columns.iter().filter(|column| row.contains_key(&column.name)).collect()
    }

    /// A row's key columns alone.
    pub fn key_of(&self, row: &Fields) -> Fields {
        self.key.iter().filter_map(|column| Some((column.name.clone(), row.get(&column.name)?.clone()))).collect()
    }

    /// The key's columns and the named ones, in the table's order.
    pub fn key_and(&self, is_named: impl Fn(&str) -> bool) -> Vec<&Column> {
        self.columns.iter().filter(|column| self.is_key(column) || is_named(&column.name)).collect()
    }

    pub fn logged_columns(&self, logging: &Logging) -> Vec<&Column> {
        if !logging.is_adopted {
            return Vec::new();
        }
        self.key_and(|name| logging.wants(name))
    }

    /// The codec of a row with these columns.
    pub fn codec_of(&self, columns: &[&Column]) -> &'static str {
        if columns.len() == self.columns.len() { row::NAME } else { row::PARTIAL }
    }

    pub fn is_key(&self, column: &Column) -> bool {
        self.key.iter().any(|key| key.name == column.name)
    }

    pub fn is_set_by_put(&self, column: &Column) -> bool {
        !column.generated && !self.is_key(column)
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

    pub fn is_json(&self) -> bool {
        matches!(&*self.base_type, "json" | "jsonb")
    }

    pub fn is_json_array(&self) -> bool {
        matches!(&*self.base_type, "json[]" | "jsonb[]")
    }

    /// By the words that SQLite goes by, which PostgreSQL's text types have too.
    pub fn is_text(&self) -> bool {
        let name = self.base_type.to_lowercase();
        ["text", "char", "clob"].iter().any(|word| name.contains(word)) && !name.ends_with(']')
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

fn cannot_capture(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the table cannot be adopted: {why}"))
}

pub fn cannot_follow(why: impl std::fmt::Display) -> Error {
    Error::invalid(format!("the table cannot be adopted or tracked: {why}"))
}
