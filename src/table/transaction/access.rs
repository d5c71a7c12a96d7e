//! What a SQL transaction can do besides writing stores.

use std::borrow::Borrow;
use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::sync::Mutex;

use super::Enlistment;
use crate::cache::RunScope;
use crate::engine::{Dialect, Query, Row, Statements, attempt, sqlx_transaction};
use crate::table::open_store::stored_rows_of;
use crate::{Error, FlowStore, Key, Result, TxContext};

impl<C: sqlx::Connection<Database: Dialect> + 'static> TxContext<'_, C> {
    /// Lends the sqlx transaction, for functions that take one. As with [`connection`](Self::connection),
    /// leave the commit to this context.
    ///
    /// ```
    /// # use flowstore::{Database, sqlx::{self, Sqlite}};
    /// async fn sign_up(tx: &mut sqlx::Transaction<'_, Sqlite>) -> sqlx::Result<()> {
    ///     sqlx::query("INSERT INTO users VALUES (1)").execute(&mut **tx).await.map(drop)
    /// }
    /// # #[tokio::main] async fn main() -> flowstore::Result<()> {
    /// # let db = Database::<Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE users (id INTEGER PRIMARY KEY)").execute(db.pool()).await?;
    /// # let users = db.adopt::<i64, serde_json::Value>("users").open().await?;
    ///
    /// let mut tx = db.begin().await?;
    /// sign_up(tx.as_sqlx()?).await?;
    /// tx.commit().await?;
    /// assert!(users.get_cached(&1).flatten().is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The context is [borrowed](Self::borrowed), or holds another type of transaction.
    pub fn as_sqlx(&mut self) -> Result<&mut sqlx::Transaction<'static, C::Database>> {
        let has_none = || Error::invalid("this TxContext is borrowed, or holds no sqlx transaction: use `connection`");
        self.lend_transaction().and_then(sqlx_transaction).ok_or_else(has_none)
    }
}

impl<K: Key, V: Send + Sync + 'static> FlowStore<K, V> {
    /// A key's value as this transaction sees it, with its own writes. It reads on the transaction's
    /// connection, takes no lock, and neither reads nor fills the cache.
    ///
    /// ```
    /// # use flowstore::{Database, sqlx::Sqlite};
    /// # #[tokio::main] async fn main() -> flowstore::Result<()> {
    /// # let db = Database::<Sqlite>::connect("sqlite::memory:").await?;
    /// let scores = db.store::<String, u32>("scores").open().await?;
    /// let mut tx = db.begin().await?;
    /// scores.put(&mut tx, "alice", 7).await?;
    /// assert_eq!(scores.get_in(&mut tx, "alice").await?.as_deref(), Some(&7));
    /// assert_eq!(scores.get("alice").await?, None);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, after which the transaction can only roll back; the value does not decode; the store was
    /// not opened from a [`Database`](crate::Database), or the transaction runs on another one.
    pub async fn get_in<C, Q>(&self, tx: &mut TxContext<'_, C>, key: &Q) -> Result<Option<Arc<V>>>
    where
        C: sqlx::Connection<Database: Dialect<Connection = C>> + 'static,
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        RunScope::refuse_read_of(|| self.name().into())?;
        let (rows, key) = (stored_rows_of::<K, V, C::Database>(self)?, key.to_owned());
        tx.ensure_usable().await?;
        let found = async {
            let connection = Mutex::new(Enlistment::statement(rows.log(), tx).await?);
            let via = OnConnection::<C::Database> { connection, in_savepoint: rows.may_refuse(&key) };
            match rows.get_in(&via, &key).await {
                // The statement itself went well.
                Err(error) if error.is_undecodable() || error.is_invalid() => Ok(Err(error)),
                found => found.map(|found| Ok(found.value)),
            }
        };
        let found = found.await;
        tx.end_statement(found).flatten().map_err(|error| error.in_store(self.name()))
    }
}

struct OnConnection<'c, DB: Dialect> {
    connection: Mutex<&'c mut DB::Connection>,
    /// A key that its column refuses is absent, and must not abort the transaction.
    in_savepoint: bool,
}

impl<DB: Dialect> Statements for OnConnection<'_, DB> {
    fn all(&self, query: Query) -> BoxFuture<'_, Result<Vec<Row>>> {
        Box::pin(async move {
            let mut connection = self.connection.lock().await;
            match self.in_savepoint {
                true => attempt::<DB, _>(&mut connection, async |tx| query.all::<DB>(tx).await).await?,
                false => query.all::<DB>(&mut connection).await,
            }
        })
    }
}
