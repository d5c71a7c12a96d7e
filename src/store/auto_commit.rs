//! One write and its commit.
//!
//! Where the back end allows, that is one statement, with no BEGIN or COMMIT. The statement then commits before
//! its version is known. So the key is pinned before it is sent, and a newer change that arrives meanwhile wins.

use std::borrow::Borrow;

use derive_where::derive_where;
use futures::future::BoxFuture;

use super::{MutableFlowStore, Owner};
use crate::model::{Kind, ParticipantId};
use crate::tx::finish_on_drop;
use crate::{Key, Receipt, Result, Transaction, TxContext};

/// A transaction for exactly one write, which commits it. Each method consumes the context.
///
/// Errors and cancel safety are those of the write and of [`TxContext::commit`]. A write that is cancelled
/// may still commit.
#[derive_where(Debug)]
#[derive_where(skip_inner(Debug))]
#[must_use = "nothing is written until `put` or `remove`"]
pub struct AutoCommitTxContext<C: 'static> {
    begin: BoxFuture<'static, Result<TxContext<'static, C>>>,
    /// The database that made it, if one did.
    database: Option<ParticipantId>,
}

impl<C: Send + 'static> AutoCommitTxContext<C> {
    /// Takes over an open transaction. Databases have `auto_commit`, which begins one.
    pub fn new(transaction: impl Transaction<Connection = C>) -> Self {
        Self::beginning(None, async { Ok(TxContext::new(transaction)) })
    }

    pub(crate) fn beginning(
        database: Option<ParticipantId>,
        begin: impl Future<Output = Result<TxContext<'static, C>>> + Send + 'static,
    ) -> Self {
        Self { begin: Box::pin(begin), database }
    }

    /// Writes one value and commits.
    ///
    #[doc = with_scores!()]
    /// db.auto_commit().put(&scores, "bob", 1).await?;
    /// assert_eq!(scores.get("bob").await?.as_deref(), Some(&1));
    /// # Ok(()) }
    /// ```
    pub async fn put<K, V, Q>(self, store: &MutableFlowStore<K, V, C>, key: &Q, value: V) -> Result<Receipt>
    where
        K: Key + Borrow<Q>,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.write(store, key.to_owned(), Some(value)).await
    }

    /// Removes one key and commits.
    pub async fn remove<K, V, Q>(self, store: &MutableFlowStore<K, V, C>, key: &Q) -> Result<Receipt>
    where
        K: Key + Borrow<Q>,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.write(store, key.to_owned(), None).await
    }

    async fn write<K: Key, V: Send + Sync + 'static>(
        self,
        store: &MutableFlowStore<K, V, C>,
        key: K,
        value: Option<V>,
    ) -> Result<Receipt> {
        // Listeners need a transaction, in which to read the old value and to refuse.
        let database = self.database.filter(|_| store.owner.listeners.is_none());
        if let Some(connect) = database.and_then(|database| store.owner.backend.without_transaction(database)) {
            return finish_on_drop(write_in_one_statement(connect.await?, store.clone(), key, value)).await;
        }
        let mut tx = self.begin.await?;
        put_or_remove(&mut tx, store, &key, value).await?;
        tx.commit().await
    }
}

async fn put_or_remove<K: Key, V: Send + Sync + 'static, C: Send + 'static>(
    tx: &mut TxContext<'_, C>,
    store: &MutableFlowStore<K, V, C>,
    key: &K,
    value: Option<V>,
) -> Result<()> {
    match value {
        Some(value) => store.put(tx, key, value).await.map(drop),
        None => store.remove(tx, key).await.map(drop),
    }
}

async fn write_in_one_statement<K: Key, V: Send + Sync + 'static, C: Send + 'static>(
    mut tx: TxContext<'static, C>,
    store: MutableFlowStore<K, V, C>,
    key: K,
    value: Option<V>,
) -> Result<Receipt> {
    let mut pinned = PinnedKey::new(&store.owner, &key);
    let written = put_or_remove(&mut tx, &store, &key, value).await;
    pinned.is_outcome_known = tx.failure().is_none_or(|failure| store.owner.backend.proves_rollback(failure));
    match written {
        Ok(()) => tx.commit().await,
        Err(error) if pinned.is_outcome_known => Err(error),
        Err(error) => {
            tracing::warn!("the outcome of a commit is unknown");
            Err(error.with_kind(Kind::OutcomeUnknown).context("the outcome of the commit is unknown"))
        }
    }
}

/// If the outcome is still unknown when this is dropped, the key is read again. The log brings a write that lands later.
struct PinnedKey<'a, K: Key, V: Send + Sync + 'static, C> {
    owner: &'a Owner<K, V, C>,
    key: &'a K,
    is_outcome_known: bool,
}

impl<'a, K: Key, V: Send + Sync + 'static, C> PinnedKey<'a, K, V, C> {
    fn new(owner: &'a Owner<K, V, C>, key: &'a K) -> Self {
        owner.dispatcher.cache.hot_set.pin(key);
        Self { owner, key, is_outcome_known: false }
    }
}

impl<K: Key, V: Send + Sync + 'static, C> Drop for PinnedKey<'_, K, V, C> {
    fn drop(&mut self) {
        self.owner.dispatcher.cache.hot_set.unpin(self.key, None);
        if !self.is_outcome_known {
            self.owner.backend.may_have_written();
            self.owner.dispatcher.invalidate(self.key);
        }
    }
}
