//! A transaction from [`Database::begin`](crate::Database::begin).
//!
//! Its statements have the caller's timeouts. When the caller gives up on one, this frees the
//! connection's place in the pool, even if the connection is silent.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::time::Duration;

use sqlx_core::transaction::TransactionManager;

use super::driver::outcome_of;
use super::pool::{acquire, roll_back_or_close};
use super::{Dialect, Pooled, Runner, close_silent, within};
use crate::task::Runtime;
use crate::{Outcome, Result, SavepointStep, Transaction, TxContext};

/// A transaction on a [`Database`](crate::Database).
pub type SqlTx<'c, DB> = TxContext<'c, <DB as sqlx::Database>::Connection>;

pub(crate) async fn begin_on_pool<DB: Dialect>(runner: &Arc<Runner<DB>>) -> Result<SqlTx<'static, DB>> {
    let begun = sqlx::Transaction::begin(acquire(&runner.pool).await?, Some(sqlx::SqlStr::from_static(DB::BEGIN)));
    if !DB::CAN_GO_SILENT {
        return Ok(TxContext::new(begun.await?));
    }
    let patience = runner.options.patience;
    let open = within(patience, async { Ok(begun.await?) }).await.inspect_err(|_| close_silent(&runner.pool))?;
    Ok(TxContext::new(Guarded {
        open: Some(open),
        runner: Arc::downgrade(runner),
        patience,
        runtime: Runtime::current(),
    }))
}

/// A context whose one statement commits by itself.
pub(crate) async fn without_transaction<DB: Dialect>(runner: &Runner<DB>) -> Result<SqlTx<'static, DB>> {
    Ok(TxContext::new(NoTransaction(Pooled::acquire(&runner.pool).await?)))
}

struct NoTransaction<DB: Dialect>(Pooled<DB>);

impl<DB: Dialect> Transaction for NoTransaction<DB> {
    type Connection = DB::Connection;

    fn connection(&mut self) -> &mut DB::Connection {
        &mut self.0
    }

    async fn commit(self) -> Outcome {
        Outcome::Committed
    }

    async fn rollback(self) -> Result<()> {
        Ok(())
    }
}

/// The sqlx transaction inside one that a `TxContext` owns.
pub(crate) fn sqlx_transaction<DB: Dialect>(owned: &mut dyn Any) -> Option<&mut sqlx::Transaction<'static, DB>> {
    if owned.is::<Guarded<DB>>() { owned.downcast_mut().map(Guarded::open) } else { owned.downcast_mut() }
}

struct Guarded<DB: Dialect> {
    /// `None` only once it has ended.
    open: Option<sqlx::Transaction<'static, DB>>,
    runner: Weak<Runner<DB>>,
    patience: Duration,
    runtime: Runtime,
}

impl<DB: Dialect> Guarded<DB> {
    fn open(&mut self) -> &mut sqlx::Transaction<'static, DB> {
        self.open.as_mut().expect("only methods that consume the transaction end it")
    }
}

// sqlx's own `commit` and `rollback` would take the connection with them if they were dropped midway.
impl<DB: Dialect> Transaction for Guarded<DB> {
    type Connection = DB::Connection;

    fn connection(&mut self) -> &mut DB::Connection {
        self.open()
    }

    async fn commit(mut self) -> Outcome {
        let committed = DB::TransactionManager::commit(self.open()).await;
        self.open = None;
        outcome_of::<DB>(committed)
    }

    async fn rollback(mut self) -> Result<()> {
        DB::TransactionManager::rollback(self.open()).await?;
        self.open = None;
        Ok(())
    }

    async fn ensure_open(&mut self) -> Result<()> {
        self.open().ensure_open().await
    }

    async fn savepoint(&mut self, step: SavepointStep) -> Result<()> {
        self.open().savepoint(step).await
    }
}

impl<DB: Dialect> Drop for Guarded<DB> {
    fn drop(&mut self) {
        if let Some(open) = self.open.take() {
            self.runtime.detach(roll_back_or_close(open, Weak::clone(&self.runner), self.patience));
        }
    }
}
