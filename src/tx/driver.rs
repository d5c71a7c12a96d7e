use std::any::Any;

use futures::future::BoxFuture;

use crate::{Error, Result};

/// How a COMMIT ended.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The database confirmed it.
    Committed,
    /// The database refused it, and nothing was written.
    RolledBack(Error),
    /// No answer came.
    Unknown(Error),
}

/// A savepoint statement, with the nesting depth (from 1) to name it by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SavepointStep {
    /// Starts a savepoint.
    Create(usize),
    /// Ends it and keeps its writes.
    Release(usize),
    /// Ends it and undoes its writes.
    Rollback(usize),
}

impl SavepointStep {
    /// The step in standard SQL. A rollback is two statements.
    pub fn sql(self) -> String {
        match self {
            Self::Create(depth) => format!("SAVEPOINT flowstore_{depth}"),
            Self::Release(depth) => format!("RELEASE SAVEPOINT flowstore_{depth}"),
            Self::Rollback(depth) => {
                format!("ROLLBACK TO SAVEPOINT flowstore_{depth}; RELEASE SAVEPOINT flowstore_{depth}")
            }
        }
    }
}

/// An open transaction of any driver, which a [`TxContext`](crate::TxContext) can own.
/// Implemented for sqlx's. Dropping it must roll it back.
pub trait Transaction: Send + Sized + 'static {
    /// The driver's connection.
    type Connection: Send + 'static;

    /// The connection that the transaction runs on.
    fn connection(&mut self) -> &mut Self::Connection;

    /// Commits. Answer [`Outcome::Unknown`] unless the database said what happened.
    fn commit(self) -> impl Future<Output = Outcome> + Send;

    /// Rolls back.
    fn rollback(self) -> impl Future<Output = Result<()>> + Send;

    /// Fails if the caller's own statements have aborted or ended the transaction. PostgreSQL
    /// needs this: it answers the COMMIT of an aborted transaction with success. By default, passes.
    fn ensure_open(&mut self) -> impl Future<Output = Result<()>> + Send {
        async { Ok(()) }
    }

    /// Runs a savepoint statement. By default, an error.
    fn savepoint(&mut self, _step: SavepointStep) -> impl Future<Output = Result<()>> + Send {
        async { Err(Error::invalid("this transaction type does not implement `savepoint`")) }
    }
}

/// [`Transaction`] behind a pointer.
pub(super) trait DynTransaction<C>: Any + Send {
    fn connection(&mut self) -> &mut C;
    fn commit(self: Box<Self>) -> BoxFuture<'static, Outcome>;
    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<()>>;
    fn ensure_open(&mut self) -> BoxFuture<'_, Result<()>>;
    fn savepoint(&mut self, step: SavepointStep) -> BoxFuture<'_, Result<()>>;
}

impl<T: Transaction> DynTransaction<T::Connection> for T {
    fn connection(&mut self) -> &mut T::Connection {
        Transaction::connection(self)
    }

    fn commit(self: Box<Self>) -> BoxFuture<'static, Outcome> {
        Box::pin(Transaction::commit(*self))
    }

    fn rollback(self: Box<Self>) -> BoxFuture<'static, Result<()>> {
        Box::pin(Transaction::rollback(*self))
    }

    fn ensure_open(&mut self) -> BoxFuture<'_, Result<()>> {
        Box::pin(Transaction::ensure_open(self))
    }

    fn savepoint(&mut self, step: SavepointStep) -> BoxFuture<'_, Result<()>> {
        Box::pin(Transaction::savepoint(self, step))
    }
}
