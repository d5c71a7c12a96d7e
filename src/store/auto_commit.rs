use std::borrow::Borrow;
use std::fmt;

use futures::future::BoxFuture;

use crate::{Key, MutableFlowStore, Receipt, Result, Transaction, TxContext};

/// A transaction for exactly one write, which commits it. Each method consumes the context.
///
/// Errors and cancel safety are those of the write and of [`TxContext::commit`].
#[must_use = "nothing is written until `put` or `remove`"]
pub struct AutoCommitTxContext<C: 'static>(pub(crate) BoxFuture<'static, Result<TxContext<'static, C>>>);

impl<C: Send + 'static> AutoCommitTxContext<C> {
    /// Takes over an open transaction. Databases have `auto_commit`, which begins one.
    pub fn new(transaction: impl Transaction<Connection = C>) -> Self {
        Self(Box::pin(async { Ok(TxContext::new(transaction)) }))
    }

    /// Writes one value and commits.
    pub async fn put<K, V, Q>(self, store: &MutableFlowStore<K, V, C>, key: &Q, value: V) -> Result<Receipt>
    where
        K: Key + Borrow<Q>,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        let mut tx = self.0.await?;
        store.put(&mut tx, key, value).await?;
        tx.commit().await
    }

    /// Removes one key and commits.
    pub async fn remove<K, V, Q>(self, store: &MutableFlowStore<K, V, C>, key: &Q) -> Result<Receipt>
    where
        K: Key + Borrow<Q>,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        let mut tx = self.0.await?;
        store.remove(&mut tx, key).await?;
        tx.commit().await
    }
}

impl<C> fmt::Debug for AutoCommitTxContext<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AutoCommitTxContext").finish_non_exhaustive()
    }
}
