use std::sync::Arc;

use futures::future::BoxFuture;

use super::CacheWriter;
use crate::model::ParticipantId;
use crate::{Error, Key, Loaded, Result, TxContext, Version};

/// A write made in a transaction that has not committed yet.
#[derive(Debug)]
pub struct Staged<K, V> {
    pub(crate) key: K,
    pub(crate) value: Option<Arc<V>>,
    pub(crate) version: Option<Version>,
    /// The key that the caller gave, if the row is stored under another spelling.
    pub(crate) asked_as: Option<K>,
}

impl<K, V> Staged<K, V> {
    pub(crate) fn new(key: K, value: Option<Arc<V>>, version: Option<Version>) -> Self {
        Self { key, value, version, asked_as: None }
    }

    /// The same write, to a row that has this key.
    pub(crate) fn stored_as(self, key: K) -> Self
    where
        K: Eq,
    {
        Self { asked_as: Some(self.key).filter(|asked| *asked != key), key, ..self }
    }

    /// The key, as it is stored.
    pub fn key(&self) -> &K {
        &self.key
    }

    /// The value as stored, or `None` for a removal.
    pub fn value(&self) -> Option<&Arc<V>> {
        self.value.as_ref()
    }

    /// The write's version. `None` if it changed nothing, or on an adopted table, whose versions
    /// come [with the receipt](crate::FlowStore::version_in).
    pub fn version(&self) -> Option<Version> {
        self.version
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Expect {
    Anything,
    /// For a back end whose lock on an absent key does not stop every writer.
    Absent,
}

/// A store's way to write. Unlike a [`CacheWriter`] it sees the whole context, so it can enlist
/// its database. It sends statements on `tx.statement()`, and its caller ends them.
pub(crate) trait Backend<K, V, C>: Send + Sync {
    /// The keys are distinct. Answers in their order, as do the others.
    fn write<'a>(
        &'a self,
        tx: &'a mut TxContext<'_, C>,
        entries: Vec<(K, V)>,
        expect: Expect,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>>;

    fn delete<'a>(&'a self, tx: &'a mut TxContext<'_, C>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>>;

    fn lock<'a>(&'a self, tx: &'a mut TxContext<'_, C>, keys: &'a [K]) -> BoxFuture<'a, Result<Vec<Loaded<V>>>>;

    /// The keys under which these keys' locked rows are stored.
    fn stored_keys<'a>(&'a self, _tx: &'a mut TxContext<'_, C>, keys: Vec<K>) -> BoxFuture<'a, Result<Vec<K>>>
    where
        K: Key,
    {
        Box::pin(async { Ok(keys) })
    }

    fn wait_until_settled<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<()>>;

    /// Checks a borrowed context before its commit. A database that enlists does that itself.
    fn ensure_open<'a>(&'a self, _tx: &'a mut TxContext<'_, C>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// A context with no transaction, if one statement makes a whole write on this database, and a log brings it back.
    fn without_transaction(&self, _database: ParticipantId) -> Option<BoxFuture<'_, Result<TxContext<'static, C>>>> {
        None
    }

    /// Whether such a statement's error shows that it did not commit.
    fn proves_rollback(&self, _error: &Error) -> bool {
        false
    }

    /// Such a statement's outcome is unknown.
    fn may_have_written(&self) {}
}

pub(super) struct Custom<W>(pub Arc<W>);

fn ensure_one_each(answers: usize, keys: usize) -> Result<()> {
    if answers == keys {
        Ok(())
    } else {
        Err(Error::invalid(format!("the writer gave {answers} answers for {keys} keys")))
    }
}

impl<K: Key, V: Send + Sync + 'static, W: CacheWriter<K, V>> Backend<K, V, W::Connection> for Custom<W> {
    fn write<'a>(
        &'a self,
        tx: &'a mut TxContext<'_, W::Connection>,
        entries: Vec<(K, V)>,
        _: Expect,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(async move {
            let written = self.0.write_all(tx.statement(), &entries).await?;
            ensure_one_each(written.len(), entries.len())?;
            let staged = entries.into_iter().zip(written).map(|((key, value), written)| {
                Staged::new(key, Some(written.stored.unwrap_or_else(|| Arc::new(value))), Some(written.version))
            });
            Ok(staged.collect())
        })
    }

    fn delete<'a>(
        &'a self,
        tx: &'a mut TxContext<'_, W::Connection>,
        keys: Vec<K>,
    ) -> BoxFuture<'a, Result<Vec<Staged<K, V>>>> {
        Box::pin(async move {
            let versions = self.0.delete_all(tx.statement(), &keys).await?;
            ensure_one_each(versions.len(), keys.len())?;
            Ok(keys.into_iter().zip(versions).map(|(key, version)| Staged::new(key, None, version)).collect())
        })
    }

    fn lock<'a>(
        &'a self,
        tx: &'a mut TxContext<'_, W::Connection>,
        keys: &'a [K],
    ) -> BoxFuture<'a, Result<Vec<Loaded<V>>>> {
        Box::pin(async move {
            let mut found = Vec::with_capacity(keys.len());
            for key in keys {
                found.push(self.0.load_for_update(tx.statement(), key).await?);
            }
            Ok(found)
        })
    }

    fn wait_until_settled<'a>(&'a self, keys: &'a [K]) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.0.wait_until_settled(keys))
    }

    fn ensure_open<'a>(&'a self, tx: &'a mut TxContext<'_, W::Connection>) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.0.ensure_open(tx.statement()))
    }
}
