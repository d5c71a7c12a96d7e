//! What each dialect tells of a caller's query, so that it can be planned. Items are `pub` only because the sealed trait names them.

use std::collections::BTreeSet;

use futures::future::BoxFuture;

use super::reading::{Carrier, Reading, Sent};
use super::{Column, Home, Query};
use crate::Result;

#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(all(feature = "postgres", feature = "sqlite")), allow(dead_code))]
pub enum Grammar {
    Postgres,
    Sqlite,
}

impl Grammar {
    /// Two names mean the same thing if they fold alike.
    pub fn fold(self, name: &str, is_quoted: bool) -> String {
        if is_quoted && self == Self::Postgres { name.to_owned() } else { name.to_ascii_lowercase() }
    }
}

/// All that a query and its views may call, by their tokens. Names are folded.
#[derive(Default)]
pub struct Calls {
    /// The names before a parenthesis.
    pub functions: BTreeSet<String>,
    /// The names that may be calls of a function with one argument, as `a.total` is.
    pub fields: BTreeSet<String>,
    /// The words with no quotes that stand where an expression could.
    pub keywords: BTreeSet<String>,
    pub names: BTreeSet<String>,
    /// The names that stand where a cast's type could.
    pub cast_to: BTreeSet<String>,
    pub literals: Vec<String>,
    /// Its operators, run together.
    pub symbols: String,
}

impl Calls {
    pub fn extend(&mut self, other: Self) {
        self.functions.extend(other.functions);
        self.keywords.extend(other.keywords);
        self.names.extend(other.names);
        self.cast_to.extend(other.cast_to);
        self.literals.extend(other.literals);
        self.symbols += &other.symbols;
    }
}

/// Why a result may change with no change in the log. The worst is last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum GapKind {
    /// It reads the clock, or a relation that is not followed.
    Unfollowed,
    /// It runs code that may read or write anything.
    Opaque,
    /// It may depend on who asks.
    Private,
    /// It writes or locks.
    Writes,
}

#[derive(Clone, Debug)]
pub struct Gap {
    pub kind: GapKind,
    pub why: String,
}

impl GapKind {
    pub fn because(self, why: impl Into<String>) -> Gap {
        Gap { kind: self, why: why.into() }
    }
}

/// A table, a view or the like.
#[derive(Clone, Default)]
pub struct Relation {
    /// The database's number for it.
    pub id: i64,
    pub schema: String,
    pub name: String,
    /// Its name in SQL.
    pub quoted: String,
    /// Its name alone finds it.
    pub is_visible: bool,
    /// The server says that the query reads it. Otherwise the text only has its name.
    pub is_read: bool,
    pub columns: Vec<String>,
    /// A view's query, or the statement that creates it.
    pub definition: Option<String>,
    /// A plain table's name as a store, and then that of each table that it is a partition of. Any one may be tracked.
    pub stores: Vec<String>,
}

/// What the server makes of a query, without running it.
#[derive(Default)]
pub struct Inventory {
    pub relations: Vec<Relation>,
    pub gaps: Vec<Gap>,
    pub parameter_types: Vec<String>,
    /// Changes with any DDL, where one number does.
    pub schema_version: i64,
}

/// What the catalog says of some `Calls`.
#[derive(Default)]
pub struct Verdict {
    pub gaps: Vec<Gap>,
    pub aggregates: BTreeSet<String>,
    /// A function that may read tables claims not to, so a prepared statement would keep what it gave once.
    pub may_be_folded: bool,
}

/// Its statements run between `BEGIN_PLANNING` and a ROLLBACK, or in a run's transaction.
#[doc(hidden)]
pub trait Planning: Reading {
    const GRAMMAR: Grammar;
    const BEGIN_PLANNING: &str;
    /// A query cannot be planned in a transaction that has read other tables.
    const PLANS_APART: bool;
    /// A cast of the text "now" to a time reads the clock.
    const CASTS_READ_THE_CLOCK: bool;
    /// An expression for all that a session's answers depend on, in words.
    const SESSION: &str;

    /// `names_in` gives the names in a view's definition.
    fn inventory<'a>(
        connection: &'a mut Self::Connection,
        home: &'a Home,
        query: Sent<Self>,
        names_in: fn(&str, Grammar) -> Vec<String>,
    ) -> BoxFuture<'a, Result<Inventory>>;

    /// Whether a text that we cannot see into would write, where `begin_read` does not stop that.
    fn would_write<'a>(_connection: &'a mut Self::Connection, _sql: &'a str) -> BoxFuture<'a, bool> {
        Box::pin(async { false })
    }

    /// Gives each of these names with a text that changes whenever what it means does, but for a table's own DDL.
    fn definitions(names: Vec<String>) -> Query;

    /// Lists what is not known to be safe.
    fn judge<'a>(
        connection: &'a mut Self::Connection,
        inventory: &'a Inventory,
        calls: &'a Calls,
    ) -> BoxFuture<'a, Result<Verdict>>;

    /// What the server compiles a query to, whatever its arguments. `None` if it refuses the query.
    fn program<'a>(
        connection: &'a mut Self::Connection,
        inventory: &'a Inventory,
        sql: &'a str,
    ) -> BoxFuture<'a, Result<Option<String>>>;

    /// The type of each expression, as `fit` takes it. Each comes with whether it stands for its elements.
    fn types_of<'a>(
        connection: &'a mut Self::Connection,
        inventory: &'a Inventory,
        values: Vec<(&'a str, bool)>,
    ) -> BoxFuture<'a, Result<Option<Vec<String>>>>;

    /// The column of a query's result in which its side query can come too, if there is one.
    fn carrier<'a>(
        _connection: &'a mut Self::Connection,
        _inventory: &'a Inventory,
        _sql: &'a str,
    ) -> BoxFuture<'a, Result<Option<Carrier>>> {
        Box::pin(async { Ok(None) })
    }

    /// An expression that is true for as long as the query's names mean what they did.
    fn is_unchanged_sql(inventory: &Inventory) -> String;

    /// Where two columns have the same, `=` between them is the one that each has by itself, and their tags agree.
    fn compares_as(column: &Column) -> Option<String>;

    /// The value in a form that equals at least the same rows, and has their tag. `None` if it has no such form.
    fn fit(column: &Column, value: &str, its_type: &str, is_list: bool) -> Option<String>;

    /// An item for a FROM, whose column `value` has the elements of a list.
    fn elements_sql(list: &str) -> String;

    /// An expression that tests a column for the elements of a list.
    fn is_element_sql(column: &str, list: &str) -> String;

    /// `tag` of a value, or NULL if the rows that equal that value may have another.
    fn tag_if_sure(_value: &str, tag: String) -> String {
        tag
    }
}

/// The words that PostgreSQL reads as a time.
pub const NOW: [&str; 4] = ["now", "today", "tomorrow", "yesterday"];

/// Whether some text among these bytes could be read as the present time.
pub fn may_mean_now(bytes: &[u8]) -> bool {
    NOW.iter().any(|word| bytes.windows(word.len()).any(|part| part.eq_ignore_ascii_case(word.as_bytes())))
}

/// The gap of a query that may read text as a time.
pub fn may_parse_time() -> Gap {
    GapKind::Unfollowed.because("it may cast text to a time, which reads the clock for 'now'")
}

/// Whether text can be read as this type by the clock.
pub fn is_time_type(name: &str) -> bool {
    let types =
        "date time timetz timestamp timestamptz daterange tsrange tstzrange datemultirange tsmultirange tstzmultirange";
    let mut words = name.split(|char: char| !char.is_ascii_alphabetic());
    words.any(|word| is_among(&word.to_ascii_lowercase(), types))
}

/// Whether a name is one of a list's words.
pub fn is_among(name: &str, list: &str) -> bool {
    list.split_ascii_whitespace().any(|word| word == name)
}
