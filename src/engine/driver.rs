//! sqlx's transactions and errors, in this crate's terms.

use super::Dialect;
use crate::model::{DatabaseCode, Kind, causes};
use crate::{Error, Outcome, Result, SavepointStep, Transaction};
use std::borrow::Cow;

impl<DB: Dialect> Transaction for sqlx::Transaction<'static, DB> {
    type Connection = DB::Connection;

    fn connection(&mut self) -> &mut DB::Connection {
        self
    }

    async fn commit(self) -> Outcome {
        outcome_of::<DB>(sqlx::Transaction::commit(self).await)
    }

    async fn rollback(self) -> Result<()> {
        Ok(sqlx::Transaction::rollback(self).await?)
    }

    async fn ensure_open(&mut self) -> Result<()> {
        DB::ensure_open(self).await
    }

    async fn savepoint(&mut self, step: SavepointStep) -> Result<()> {
        // Not sqlx's nested `begin`: cancelling that rolls back the outer transaction.
        DB::script(self, step.sql()).await
    }
}

pub(crate) fn outcome_of<DB: Dialect>(commit: sqlx::Result<()>) -> Outcome {
    let Err(error) = commit else { return Outcome::Committed };
    let code = driver_code(&error);
    if code.is_some_and(|code| DB::proves_rollback(&code)) {
        Outcome::RolledBack(error.into())
    } else {
        Outcome::Unknown(error.into())
    }
}

pub(crate) fn transaction_ended() -> Error {
    Error::invalid("the transaction has already been aborted or ended, by an earlier statement on its connection")
}

pub(crate) const LOCK_TIMEOUT: &str = "55P03";
pub(crate) const UNSUPPORTED: &str = "0A000";

/// The database's own code for an error: an SQLSTATE, or SQLite's number.
pub(crate) fn code_of(error: &Error) -> Option<String> {
    driver_code(error.downcast_ref()?).map(Cow::into_owned)
}

/// The same for sqlx's own error.
pub(crate) fn driver_code(error: &sqlx::Error) -> Option<Cow<'_, str>> {
    error.as_database_error()?.code()
}

/// Whether the database ended a transaction for a deadlock or a serialization failure.
pub(crate) fn is_lost_race(error: &(dyn std::error::Error + 'static)) -> bool {
    let is_unknown = causes(error).any(|cause| cause.downcast_ref().is_some_and(Error::is_outcome_unknown));
    let code = causes(error).find_map(|cause| match cause.downcast_ref() {
        Some(DatabaseCode(code)) => Some(code.into()),
        None => driver_code(cause.downcast_ref()?),
    });
    // SQLite's is BUSY_SNAPSHOT.
    !is_unknown && code.is_some_and(|code| ["40001", "40P01", "517"].contains(&&*code))
}

pub(crate) fn is_lock_timeout(error: &Error) -> bool {
    code_of(error).is_some_and(|code| code == LOCK_TIMEOUT)
}

/// Whether the role lacks a right, or the connection may only read.
pub(crate) fn is_denied(error: &Error) -> bool {
    // SQLite's is READONLY.
    code_of(error).is_some_and(|code| ["42501", "25006", "8"].contains(&&*code))
}

/// Whether the server's timeout for a lock or a statement ended it.
pub(crate) fn is_timeout(error: &Error) -> bool {
    is_lock_timeout(error) || is_cancelled(error)
}

/// Whether a type or a constraint refused a value.
pub(crate) fn is_bad_data(error: &Error) -> bool {
    code_of(error).is_some_and(|code| code.len() == 5 && ["22", "23"].contains(&&code[..2]))
}

/// Whether PostgreSQL cannot do that, as with an upsert under a rule, or a cached plan whose result type has changed.
pub(crate) fn is_unsupported(error: &Error) -> bool {
    code_of(error).is_some_and(|code| code == UNSUPPORTED)
}

/// Whether the statement was cancelled or timed out. That cannot happen once it commits.
pub(crate) fn is_cancelled(error: &Error) -> bool {
    code_of(error).is_some_and(|code| code == "57014")
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let kind = kind_of(&error);
        let Some(refusal) = error.as_database_error() else { return Self::caused_by(kind, error) };
        // sqlx adds a line of PostgreSQL's own source, which users take for a line of theirs.
        let message = format!("error returned from database: {}", refusal.message());
        let code = refusal.code().map(String::from);
        Self::caused_by(kind, error).refused(message, code)
    }
}

pub(crate) fn kind_of(error: &sqlx::Error) -> Kind {
    let may_pass = match error {
        sqlx::Error::Io(_) | sqlx::Error::PoolTimedOut | sqlx::Error::WorkerCrashed => true,
        sqlx::Error::Database(refusal) => refusal.code().is_some_and(|code| code_may_pass(&code)),
        _ => false,
    };
    if may_pass { Kind::Retryable } else { Kind::Other }
}

fn code_may_pass(code: &str) -> bool {
    if code.len() == 5 {
        // SQLSTATE: lost connection, serialization or deadlock, shutdown, no free slot, and the
        // timeouts of a lock, a statement, an idle transaction and a whole one.
        ["08", "40", "57P", "53300", "55P03", "57014", "25P03", "25P04"].iter().any(|class| code.starts_with(class))
    } else {
        // SQLite: BUSY or LOCKED, with any extension.
        code.parse::<u32>().is_ok_and(|code| matches!(code & 0xff, 5 | 6))
    }
}

/// A standby's snapshots do not list the running transactions, so readers would skip their commits.
pub(crate) fn standby_refused() -> Error {
    Error::retryable("the server is a standby, which cannot tell what has committed: connect to the primary")
}
