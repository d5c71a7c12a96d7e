//! How each dialect learns which tables a run's SQL has read. Items are `pub` only because the sealed trait names them.

use std::time::Duration;

use futures::future::BoxFuture;
use sqlx::SqlStr;

use super::{Dialect, Home, Query};
use crate::Result;

/// What the database's views and functions are like.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Catalog {
    /// Changes with any of them.
    pub fingerprint: String,
    /// Some function may have its result folded into a cached plan.
    pub has_folded_reads: bool,
    /// Some function catches errors, which drops the locks of what it had read.
    pub has_caught_reads: bool,
}

impl Catalog {
    pub(crate) async fn read<DB: Dialect>(connection: &mut DB::Connection) -> Result<Self> {
        let mut row = Query::new(DB::CATALOG).one::<DB>(connection).await?;
        Ok(Self { fingerprint: row.text()?, has_folded_reads: row.flag()?, has_caught_reads: row.flag()? })
    }
}

/// Something that a query read.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum TableRead {
    /// By its store's name, and then each table that it is a partition of. Any one of them may be adopted.
    Named(Vec<String>),
    /// What no trigger can capture, in words.
    Uncapturable(&'static str),
}

/// Whether a statement of ours may count among the function's queries.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OurRead {
    MustNotCount,
    /// Its table is narrowed, so counting it adds no dependency.
    MayCount,
}

#[doc(hidden)]
pub trait ReadTracking: sqlx::Database + sqlx::database::HasStatementCache {
    /// What a run keeps between its statements.
    type Run: Send + Sync + 'static;
    /// What all of one derived value's runs share.
    type Memory: Default + Send + Sync + 'static;

    /// Gives the fields of a `Catalog`.
    const CATALOG: &str;

    /// After a statement of ours has failed, makes the snapshot usable again.
    const AFTER_OURS_FAILED: Option<&str> = None;

    /// Begins a read-only snapshot, in which each statement may take as long as `limit`.
    fn begin_run(
        connection: &mut Self::Connection,
        catalog: Catalog,
        limit: Duration,
    ) -> BoxFuture<'_, Result<Self::Run>>;

    /// Before a statement of ours, whose failure must not end the snapshot.
    fn before_ours<'a>(
        connection: &'a mut Self::Connection,
        run: &'a mut Self::Run,
        read: OurRead,
    ) -> BoxFuture<'a, Result<()>>;

    /// Before a query of the function's. Gives the SQL to send, or refuses it.
    fn before_theirs<'a>(
        connection: &'a mut Self::Connection,
        run: &'a mut Self::Run,
        memory: &'a Self::Memory,
        sql: SqlStr,
    ) -> BoxFuture<'a, Result<SqlStr>>;

    /// The tables that the function's queries read. `None` if one of those, or of the `stores` that we read,
    /// was rewritten after the snapshot, and so looked empty.
    fn tables_read<'a>(
        connection: &'a mut Self::Connection,
        run: &'a mut Self::Run,
        home: &'a Home,
        stores: Vec<String>,
    ) -> BoxFuture<'a, Result<Option<Vec<TableRead>>>>;

    /// Stops any statement that is still running, and ends the transaction.
    fn end_run(connection: &mut Self::Connection, run: Self::Run) -> BoxFuture<'_, Result<()>>;
}
