//! A mirror's ordered index on a function of the row.

use std::any::Any;
use std::ops::Bound::{self, Excluded, Included, Unbounded};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use foldhash::HashMap;
use imbl::OrdMap;

use crate::{Error, Key, Result};

pub(super) type Ordered<I, K, V> = OrdMap<(I, KeyOrBound<K>), Arc<V>>;

/// Rows with one value are in key order. A range's ends sort around all of those.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum KeyOrBound<K> {
    BelowAll,
    Key(K),
    AboveAll,
}

pub(super) fn range<I: Ord, K: Ord, V>(
    index: &Ordered<I, K, V>,
    start: Bound<I>,
    end: Bound<I>,
) -> impl DoubleEndedIterator<Item = (&K, &V)> + Clone {
    let around = |bound, if_included, if_excluded| match bound {
        Included(value) => Included((value, if_included)),
        Excluded(value) => Included((value, if_excluded)),
        Unbounded => Unbounded,
    };
    let start = around(start, KeyOrBound::BelowAll, KeyOrBound::AboveAll);
    let end = around(end, KeyOrBound::AboveAll, KeyOrBound::BelowAll);
    let is_backwards = matches!((&start, &end), (Included(start), Included(end)) if start > end);
    let rows = (!is_backwards).then(|| index.range((start, end))).into_iter().flatten();
    rows.filter_map(|((_, key), row)| if let KeyOrBound::Key(key) = key { Some((key, &**row)) } else { None })
}

/// An index's working copy, whatever its values' type.
pub(crate) trait AnyIndex<K, V>: Send + Sync {
    /// With no row, removes the key.
    fn set(&mut self, key: &K, row: Option<&Arc<V>>) -> Result<()>;

    fn clear(&mut self);

    fn publish(&self) -> Box<dyn Any + Send + Sync>;
}

pub(super) struct WorkingIndex<I, K, V, F> {
    value_of: F,
    ordered: Ordered<I, K, V>,
    /// The function need not give the same again for a row that is leaving.
    values: HashMap<K, I>,
}

impl<I, K, V, F> WorkingIndex<I, K, V, F> {
    pub fn new(value_of: F) -> Self {
        Self { value_of, ordered: OrdMap::new(), values: HashMap::default() }
    }
}

impl<I, K, V, F> AnyIndex<K, V> for WorkingIndex<I, K, V, F>
where
    I: Ord + Clone + Send + Sync + 'static,
    K: Key + Ord,
    V: Send + Sync + 'static,
    F: Fn(&V) -> I + Send + Sync,
{
    fn set(&mut self, key: &K, row: Option<&Arc<V>>) -> Result<()> {
        if let Some((key, old)) = self.values.remove_entry(key) {
            self.ordered.remove(&(old, KeyOrBound::Key(key)));
        }
        let Some(row) = row else { return Ok(()) };
        let value = catch_unwind(AssertUnwindSafe(|| (self.value_of)(row)));
        let value = value.map_err(|_| Error::other("a mirror's index function panicked on this row"))?;
        self.ordered.insert((value.clone(), KeyOrBound::Key(key.clone())), Arc::clone(row));
        self.values.insert(key.clone(), value);
        Ok(())
    }

    fn clear(&mut self) {
        (self.ordered, self.values) = (OrdMap::new(), HashMap::default());
    }

    fn publish(&self) -> Box<dyn Any + Send + Sync> {
        Box::new(self.ordered.clone())
    }
}
