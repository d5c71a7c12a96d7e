use std::borrow::Borrow;
use std::ops::Deref;
use std::sync::Arc;

use derive_where::derive_where;
use foldhash::HashMap;
use serde_json::Value;

use super::{Expect, FlowStore, Owner, Staged};
use crate::model::Kind;
use crate::{Error, Key, Loaded, Result, TxContext, Version, Versioned};

/// A store that also writes. It dereferences to its [`FlowStore`]; `C` is the driver's connection.
///
/// Writes go to the database at once, on the caller's transaction, and reach the cache and
/// subscribers when that commits.
///
/// # Errors
/// A write that is refused before it is sent (a value that does not encode, a limit, a conflict, a
/// listener's veto) leaves the transaction usable. After a failure in the database it can only
/// roll back, to a savepoint or whole.
///
/// # Cancel safety
/// If a method that takes a transaction is cancelled, that transaction can only roll back.
#[derive_where(Clone, Debug)]
pub struct MutableFlowStore<K, V, C> {
    pub(super) store: FlowStore<K, V>,
    #[derive_where(skip(Debug))]
    pub(crate) owner: Arc<Owner<K, V, C>>,
}

impl<K: Key, V: Send + Sync + 'static, C: Send + 'static> MutableFlowStore<K, V, C> {
    /// A handle that can only read.
    pub fn read_only(&self) -> FlowStore<K, V> {
        self.store.clone()
    }

    /// Creates or replaces a key's value.
    ///
    #[doc = with_scores!()]
    /// let mut tx = db.begin();
    /// scores.put(&mut tx, "bob", 1).await?;
    /// assert_eq!(scores.get("bob").await?, None);
    /// tx.commit().await?;
    /// assert_eq!(scores.get("bob").await?.as_deref(), Some(&1));
    /// # Ok(()) }
    /// ```
    pub async fn put<Q>(&self, tx: &mut TxContext<'_, C>, key: &Q, value: V) -> Result<Staged<K, V>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        only(self.write(tx, vec![(key.to_owned(), value)], Expect::Anything).await?)
    }

    /// Writes a batch, and answers once for each distinct key. Of equal keys, the last value wins.
    ///
    #[doc = with_scores!()]
    /// let mut tx = db.begin();
    /// assert_eq!(scores.put_all(&mut tx, [("bob".into(), 1), ("bob".into(), 2)]).await?.len(), 1);
    /// tx.commit().await?;
    /// assert_eq!(scores.get("bob").await?.as_deref(), Some(&2));
    /// # Ok(()) }
    /// ```
    pub async fn put_all(
        &self,
        tx: &mut TxContext<'_, C>,
        entries: impl IntoIterator<Item = (K, V)>,
    ) -> Result<Vec<Staged<K, V>>> {
        self.write(tx, distinct(entries), Expect::Anything).await
    }

    /// Writes only if the key is at the `expected` version, or with `None`, has no value.
    /// Otherwise the error [`is_conflict`](Error::is_conflict).
    ///
    #[doc = with_scores!()]
    /// let (seen, mut tx) = (scores.get_versioned("alice").await?.map(|entry| entry.version()), db.begin());
    /// scores.put_if(&mut tx, "alice", seen, 8).await?;
    /// assert!(scores.put_if(&mut tx, "alice", seen, 9).await.unwrap_err().is_conflict());
    /// # Ok(()) }
    /// ```
    pub async fn put_if<Q>(
        &self,
        tx: &mut TxContext<'_, C>,
        key: &Q,
        expected: Option<Version>,
        value: V,
    ) -> Result<Staged<K, V>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.compare(tx, key.to_owned(), expected).await?;
        let expect = if expected.is_none() { Expect::Absent } else { Expect::Anything };
        only(self.write(tx, vec![(key.to_owned(), value)], expect).await?)
    }

    /// Removes a key. It need not have a value.
    pub async fn remove<Q>(&self, tx: &mut TxContext<'_, C>, key: &Q) -> Result<Staged<K, V>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        only(self.delete(tx, vec![key.to_owned()]).await?)
    }

    /// Removes a batch, and answers once for each distinct key.
    pub async fn remove_all(
        &self,
        tx: &mut TxContext<'_, C>,
        keys: impl IntoIterator<Item = K>,
    ) -> Result<Vec<Staged<K, V>>> {
        let keys = distinct(keys.into_iter().map(|key| (key, ())));
        self.delete(tx, keys.into_iter().map(|(key, ())| key).collect()).await
    }

    /// Removes a key only if it is at the `expected` version. Otherwise the error
    /// [`is_conflict`](Error::is_conflict).
    pub async fn remove_if<Q>(&self, tx: &mut TxContext<'_, C>, key: &Q, expected: Version) -> Result<Staged<K, V>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        self.compare(tx, key.to_owned(), Some(expected)).await?;
        self.remove(tx, key).await
    }

    /// Locks a key until the transaction ends, even an absent one, and reads it as this
    /// transaction sees it, with its own writes.
    ///
    /// In an adopted PostgreSQL table, an absent key's lock does not stop a plain insert: write
    /// it with [`put_if`](Self::put_if).
    ///
    #[doc = with_scores!()]
    /// let mut tx = db.begin();
    /// let score = **scores.get_for_update(&mut tx, "alice").await?.unwrap().value();
    /// scores.put(&mut tx, "alice", score + 1).await?;
    /// assert_eq!(**scores.get_for_update(&mut tx, "alice").await?.unwrap().value(), 8);
    /// # Ok(()) }
    /// ```
    pub async fn get_for_update<Q>(&self, tx: &mut TxContext<'_, C>, key: &Q) -> Result<Option<Versioned<V>>>
    where
        K: Borrow<Q>,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        only(self.lock(tx, &[key.to_owned()]).await?)?.into_entry().map_err(|error| error.in_store(self.name()))
    }

    async fn compare(&self, tx: &mut TxContext<'_, C>, key: K, expected: Option<Version>) -> Result<()> {
        let found = self.get_for_update::<K>(tx, &key).await?.map(|entry| entry.version);
        if found == expected {
            return Ok(());
        }
        let [expected, found] = [expected, found].map(|at| at.map_or("no value".into(), |at| format!("version {at}")));
        Err(Error::new(Kind::Conflict, format!("expected {expected}, found {found}")).in_store(self.name()))
    }

    async fn lock(&self, tx: &mut TxContext<'_, C>, keys: &[K]) -> Result<Vec<Loaded<V>>> {
        tx.ensure_usable().await?;
        let found = self.owner.backend.lock(tx, keys).await;
        tx.end_statement(found.map_err(|error| error.in_store(self.name())))
    }

    async fn write(
        &self,
        tx: &mut TxContext<'_, C>,
        entries: Vec<(K, V)>,
        expect: Expect,
    ) -> Result<Vec<Staged<K, V>>> {
        let old = self.before(tx, entries.iter().map(|(key, value)| (key, Some(value))).collect()).await?;
        let staged =
            if entries.is_empty() { Ok(Vec::new()) } else { self.owner.backend.write(tx, entries, expect).await };
        self.after(tx, staged, old)
    }

    async fn delete(&self, tx: &mut TxContext<'_, C>, keys: Vec<K>) -> Result<Vec<Staged<K, V>>> {
        let old = self.before(tx, keys.iter().map(|key| (key, None)).collect()).await?;
        let staged = if keys.is_empty() { Ok(Vec::new()) } else { self.owner.backend.delete(tx, keys).await };
        self.after(tx, staged, old)
    }

    /// If anyone listens, reads the old values and lets them refuse.
    async fn before(&self, tx: &mut TxContext<'_, C>, writes: Vec<(&K, Option<&V>)>) -> Result<Vec<Option<Value>>> {
        tx.ensure_usable().await?;
        let Some(listeners) = self.owner.listeners.as_ref().filter(|_| !writes.is_empty()) else {
            return Ok(Vec::new());
        };
        let mut keys: Vec<K> = writes.iter().map(|(key, _)| K::clone(key)).collect();
        let found = self.lock(tx, &keys).await?;
        // A veto that goes by the key must not be passed by another spelling. A bad row does not tell its own.
        if found.iter().any(|found| matches!(found, Loaded::Respelled(_) | Loaded::Failed(_))) {
            let stored = self.owner.backend.stored_keys(tx, keys).await;
            keys = tx.end_statement(stored.map_err(|error| error.in_store(self.name())))?;
        }
        let old_values = keys.iter().zip(writes).zip(found).map(|((key, (_, new)), found)| {
            let old = match found.into_entry() {
                Ok(old) => old.map(|old| (listeners.to_json.value)(&old.value)).transpose()?,
                // A bad row must stay replaceable.
                Err(error) if error.is_undecodable() => Some(Value::Null),
                Err(error) => return Err(error),
            };
            listeners.before_write(|| self.owner.describe(listeners, key, old.clone(), new))?;
            Ok(old)
        });
        old_values.collect()
    }

    pub(crate) fn after(
        &self,
        tx: &mut TxContext<'_, C>,
        staged: Result<Vec<Staged<K, V>>>,
        old: Vec<Option<Value>>,
    ) -> Result<Vec<Staged<K, V>>> {
        let staged = tx.end_statement(staged.map_err(|error| error.in_store(self.name())))?;
        self.owner.record(tx, &staged, old)?;
        Ok(staged)
    }
}

fn only<T>(mut answers: Vec<T>) -> Result<T> {
    answers.pop().ok_or_else(|| Error::invalid("the database gave no answer for the key"))
}

/// Keeps each key's first place and last value.
fn distinct<K: Key, V>(entries: impl IntoIterator<Item = (K, V)>) -> Vec<(K, V)> {
    let mut places: HashMap<K, usize> = HashMap::default();
    let mut kept: Vec<(K, V)> = Vec::new();
    for (key, value) in entries {
        let place = *places.entry(key.clone()).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(entry) => entry.1 = value,
            None => kept.push((key, value)),
        }
    }
    kept
}

impl<K, V, C> Deref for MutableFlowStore<K, V, C> {
    type Target = FlowStore<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.store
    }
}
