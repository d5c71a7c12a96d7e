//! One mirrored table's working copy.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;

use futures::future::BoxFuture;
use imbl::OrdMap;

use super::index::AnyIndex;
use crate::codec::format::{Age, Format};
use crate::model::{RawDelta, RawValue};
use crate::{Error, Key, Result};

pub(super) type Rows<K, V> = OrdMap<K, Arc<V>>;

/// A table's working copy, whatever its types.
pub(crate) trait AnyTable: Any + Send + Sync {
    fn store(&self) -> &str;

    /// Fails if the store is another database's, or its table does not fit its types.
    fn ensure_fits(&self) -> Result<()>;

    /// Fails only for a cause that may pass. A bad row is kept as its error.
    fn apply<'a>(&'a mut self, changes: &'a [&'a RawDelta]) -> BoxFuture<'a, Result<()>>;

    fn len(&self) -> usize;

    fn clear(&mut self);

    /// Clones of its rows and indexes, or else the error of a bad row.
    fn publish(&self) -> Result<Vec<Box<dyn Any + Send + Sync>>>;
}

pub(crate) struct WorkingTable<K, V> {
    store: Arc<str>,
    /// An error unless the store is a database's.
    format: Result<Arc<Format<K, V>>>,
    ensure_fits: Box<dyn Fn() -> Result<()> + Send + Sync>,
    rows: Rows<K, V>,
    pub indexes: Vec<Box<dyn AnyIndex<K, V>>>,
    bad_rows: BTreeMap<K, Error>,
    /// By the text of each key that does not decode.
    bad_keys: BTreeMap<String, Error>,
}

impl<K: Key + Ord, V: Send + Sync + 'static> WorkingTable<K, V> {
    pub fn new(
        store: &str,
        format: Result<Arc<Format<K, V>>>,
        ensure_fits: impl Fn() -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let (rows, indexes, bad_rows, bad_keys) = Default::default();
        Self { store: store.into(), format, ensure_fits: Box::new(ensure_fits), rows, indexes, bad_rows, bad_keys }
    }

    fn set(&mut self, key: K, row: Option<Result<V>>, key_text: &str) {
        let (row, mut failure) = match row.transpose() {
            Ok(row) => (row.map(Arc::new), None),
            Err(error) => (None, Some(error)),
        };
        for index in &mut self.indexes {
            failure = index.set(&key, row.as_ref()).err().or(failure);
        }
        match failure {
            Some(error) => self.bad_rows.insert(key.clone(), error.in_store(&self.store).at_key(key_text)),
            None => self.bad_rows.remove(&key),
        };
        match row {
            Some(row) => self.rows.insert(key, row),
            None => self.rows.remove(&key),
        };
    }
}

impl<K: Key + Ord, V: Send + Sync + 'static> AnyTable for WorkingTable<K, V> {
    fn store(&self) -> &str {
        &self.store
    }

    fn ensure_fits(&self) -> Result<()> {
        (self.ensure_fits)()
    }

    fn apply<'a>(&'a mut self, changes: &'a [&'a RawDelta]) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let format = self.format.clone()?;
            for RawDelta { key: text, codec, value, .. } in changes {
                let row = match value {
                    RawValue::Removed => None,
                    RawValue::Withheld => continue,
                    RawValue::Bytes(bytes) => match format.logged_value(text, codec, bytes, Age::Past).await {
                        Some(Err(passing)) if !passing.is_undecodable() => return Err(passing),
                        Some(row) => Some(row),
                        None => {
                            return Err(Error::retryable("the table's columns have changed").in_store(&format.store));
                        }
                    },
                };
                match format.key(text, codec) {
                    Ok(key) => self.set(key, row, text),
                    Err(error) if row.is_some() => _ = self.bad_keys.insert(text.clone(), error),
                    Err(_) => _ = self.bad_keys.remove(text),
                }
                tokio::task::consume_budget().await;
            }
            Ok(())
        })
    }

    fn len(&self) -> usize {
        self.rows.len() + self.bad_rows.len() + self.bad_keys.len()
    }

    fn clear(&mut self) {
        (self.rows, self.bad_rows, self.bad_keys) = Default::default();
        self.indexes.iter_mut().for_each(|index| index.clear());
    }

    fn publish(&self) -> Result<Vec<Box<dyn Any + Send + Sync>>> {
        match self.bad_rows.values().chain(self.bad_keys.values()).next() {
            Some(error) => Err(error.clone()),
            None => Ok([Box::new(self.rows.clone()) as _]
                .into_iter()
                .chain(self.indexes.iter().map(|index| index.publish()))
                .collect()),
        }
    }
}
