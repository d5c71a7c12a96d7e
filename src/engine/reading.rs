//! How each dialect runs a caller's queries. Items are `pub` only because the sealed trait names them.

use std::collections::BTreeSet;
use std::time::Duration;

use derive_where::derive_where;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use sqlx::error::BoxDynError;
use sqlx::{Either, Execute, SqlStr};

use super::Query;
use crate::Result;

/// A caller's query, as sqlx would send it.
///
/// It always has arguments, so that it is prepared. PostgreSQL then refuses a second statement in it.
#[derive_where(Clone; DB::Arguments)]
pub struct Sent<DB: sqlx::Database> {
    pub sql: SqlStr,
    pub arguments: DB::Arguments,
    pub persistent: bool,
}

impl<DB: sqlx::Database> Sent<DB> {
    pub fn of<'q>(mut query: impl Execute<'q, DB>) -> sqlx::Result<Self> {
        let arguments = query.take_arguments().map_err(sqlx::Error::Encode)?;
        let persistent = query.persistent() && arguments.is_some();
        Ok(Self { sql: query.sql(), arguments: arguments.unwrap_or_default(), persistent })
    }

    /// Another text, with the same arguments.
    pub fn with_sql(&self, sql: SqlStr) -> Self
    where
        DB::Arguments: Clone,
    {
        Self { sql, arguments: self.arguments.clone(), persistent: self.persistent }
    }

    /// The same, prepared for this once.
    pub fn once(self) -> Self {
        Self { persistent: false, ..self }
    }
}

impl<DB: sqlx::Database> Execute<'_, DB> for Sent<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, BoxDynError> {
        Ok(Some(std::mem::take(&mut self.arguments)))
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// What a statement gives, as sqlx has it.
pub type Fetched<DB> = Either<<DB as sqlx::Database>::QueryResult, <DB as sqlx::Database>::Row>;
pub type Fetching<'c, DB> = BoxStream<'c, sqlx::Result<Fetched<DB>>>;

/// How many of a query's rows its caller takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Take {
    First,
    All,
}

/// A side query: the tags that a query's result depends on, and some counts. It takes the query's arguments.
#[derive(Default)]
pub struct SideQuery {
    /// Its CTEs.
    pub steps: Vec<String>,
    /// Expressions.
    pub scalars: Vec<String>,
    /// Queries of one column.
    pub lists: Vec<String>,
}

/// A side query's answer, as text.
#[derive(Default)]
pub struct SideAnswer {
    pub scalars: Vec<Option<String>>,
    pub lists: Vec<Vec<Option<String>>>,
}

/// The column in which a side query's answer comes, in rows of its own. So the query's rows gain no column.
#[derive(Clone)]
#[cfg_attr(not(feature = "postgres"), allow(dead_code))]
pub struct Carrier {
    /// Those of all the result's columns.
    pub names: Vec<String>,
    pub place: usize,
    pub sql_type: &'static str,
}

#[doc(hidden)]
pub trait Reading: sqlx::Database<Arguments: Clone + Sync> + sqlx::database::HasStatementCache {
    /// What a derived value's run keeps until it ends.
    type Run: Send + Sync + 'static;

    /// After a statement of ours has failed in a run, makes the snapshot usable again.
    const AFTER_OURS_FAILED: Option<&str> = None;

    /// Begins a read-only snapshot, in which each statement may take as long as `limit`.
    fn begin_run(connection: &mut Self::Connection, limit: Duration) -> BoxFuture<'_, Result<Self::Run>>;

    /// Stops any statement that is still running, and ends the transaction.
    fn end_run(connection: &mut Self::Connection, run: Self::Run) -> BoxFuture<'_, Result<()>>;

    /// Gives a row if one of these relations was rewritten after the snapshot was taken, and so looks empty in it.
    fn any_rewritten_of(_relations: &BTreeSet<i64>) -> Option<Query> {
        None
    }

    /// Begins a transaction that cannot write, and keeps the caller's timeouts. If it is given tables, it sees them in one
    /// snapshot, and soon gives up on any lock.
    fn begin_read(tables: &[&str]) -> String;

    /// Runs statements that take no parameters, and gives sqlx's own error.
    fn send_script(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<()>>;

    /// It may give more rows than are taken.
    fn fetch(connection: &mut Self::Connection, query: Sent<Self>, take: Take) -> Fetching<'_, Self>;

    /// Appends the arguments' types and then their values, so that two lists differ here if they do to the server.
    /// Gives the length of the types.
    fn write_arguments(arguments: &mut Self::Arguments, to: &mut Vec<u8>) -> usize;

    /// Tells of each numbered parameter whether it is NULL.
    fn are_null<'a>(
        connection: &'a mut Self::Connection,
        query: &'a Sent<Self>,
        numbers: Vec<usize>,
    ) -> BoxFuture<'a, sqlx::Result<Vec<bool>>>;

    /// Shows the bytes of each of a row's values.
    fn show_values(row: &Self::Row, see: &mut dyn FnMut(Option<&[u8]>));

    /// The side query by itself, or with a carrier, followed by the rows of that query.
    fn side_sql(side: &SideQuery, with: Option<(&Carrier, &str)>) -> String;

    /// Takes its answer from the start of the rows. `None` if they do not start with one.
    fn read_side<'a>(
        rows: &'a mut Fetching<'_, Self>,
        side: &'a SideQuery,
        carrier: Option<&'a Carrier>,
    ) -> BoxFuture<'a, sqlx::Result<Option<SideAnswer>>>;
}
