//! One published state of a mirror, and the typed handles that read it.

use std::any::Any;
use std::borrow::Borrow;
use std::fmt;
use std::marker::PhantomData;
use std::ops::RangeBounds;
use std::sync::Arc;

use derive_where::derive_where;

use super::index;
use super::index::Ordered;
use super::table::Rows;
use crate::model::ParticipantId;

/// Each of a mirror's tables and indexes, as the database had them at one moment. It never changes.
///
/// Cheap to clone, and holding it delays nobody.
///
/// # Panics
/// Each method does, if given another mirror's handle.
#[derive(Clone)]
pub struct MirrorSnapshot(pub(super) Arc<MirrorState>);

pub(super) struct MirrorState {
    pub mirror: ParticipantId,
    /// For each table, its rows and then its indexes.
    pub tables: Vec<Vec<Box<dyn Any + Send + Sync>>>,
}

/// Where one map is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Address {
    pub mirror: ParticipantId,
    pub table: usize,
    pub map: usize,
}

impl Address {
    #[inline]
    #[track_caller]
    pub fn ensure_in(self, mirror: ParticipantId) {
        assert!(self.mirror == mirror, "the handle belongs to another mirror");
    }
}

/// Names one of a mirror's tables, from [`MirrorBuilder::table`](super::MirrorBuilder::table).
#[derive_where(Clone, Copy, Debug)]
pub struct MirrorTable<K, V>(pub(super) Address, pub(super) PhantomData<fn() -> (K, V)>);

/// Names one of a mirror's indexes, from [`MirrorBuilder::index`](super::MirrorBuilder::index).
#[derive_where(Clone, Copy, Debug)]
pub struct MirrorIndex<I, K, V>(pub(super) MirrorTable<K, V>, pub(super) PhantomData<fn() -> I>);

impl<K, V> MirrorTable<K, V> {
    pub(crate) fn new(mirror: ParticipantId, table: usize) -> Self {
        Self(Address { mirror, table, map: 0 }, PhantomData)
    }
}

impl MirrorSnapshot {
    #[inline]
    #[track_caller]
    fn map<M: 'static>(&self, address: Address) -> &M {
        address.ensure_in(self.0.mirror);
        self.0.tables[address.table][address.map].downcast_ref().expect("a handle has the types of its map")
    }

    /// The row with this key.
    #[inline]
    #[track_caller]
    pub fn get<K, V: 'static, Q: Ord + ?Sized>(&self, table: &MirrorTable<K, V>, key: &Q) -> Option<&V>
    where
        K: Ord + Borrow<Q> + 'static,
    {
        self.map::<Rows<K, V>>(table.0).get(key).map(|row| &**row)
    }

    /// Every row, in the order of their keys.
    #[track_caller]
    pub fn iter<'a, K: Ord + 'static, V: 'static>(
        &'a self,
        table: &MirrorTable<K, V>,
    ) -> impl DoubleEndedIterator<Item = (&'a K, &'a V)> + ExactSizeIterator + Clone + use<'a, K, V> {
        self.map::<Rows<K, V>>(table.0).iter().map(|(key, row)| (key, &**row))
    }

    /// The rows whose index values are in the range, by value and then by key. `x..=x` gives those that have `x`.
    #[track_caller]
    pub fn range<'a, I, K, V: 'static, R: RangeBounds<I>>(
        &'a self,
        index: &MirrorIndex<I, K, V>,
        range: R,
    ) -> impl DoubleEndedIterator<Item = (&'a K, &'a V)> + Clone + use<'a, I, K, V, R>
    where
        I: Ord + Clone + 'static,
        K: Ord + 'static,
    {
        index::range(self.map::<Ordered<I, K, V>>(index.0.0), range.start_bound().cloned(), range.end_bound().cloned())
    }
}

impl fmt::Debug for MirrorSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MirrorSnapshot").field("tables", &self.0.tables.len()).finish_non_exhaustive()
    }
}
