//! The one list of what is open on a database. It keeps nothing alive.

use std::any::Any;
use std::sync::{Arc, Weak};

use foldhash::HashMap;
use tokio::time::Instant;

use super::Delivery;
use crate::Checkpoint;
use crate::cache::{Monitored, Progress};
use crate::model::Entry;

/// Something that is open on one store, and must hear of what happens to it. No method may fail or wait.
pub(crate) trait Receiver: Any + Send + Sync {
    fn store(&self) -> &str;

    /// Whether it serves the capture of an adopted table.
    fn is_of_table(&self) -> bool {
        false
    }

    /// How far it has got, if it follows the hub's events. Otherwise it gets no commit, checkpoint or end.
    fn progress(&self) -> Option<&Progress> {
        None
    }

    fn commit(self: Arc<Self>, _share: Share) -> Option<Box<dyn Delivery>> {
        None
    }

    fn checkpoint(&self, _at: &Checkpoint) {}

    fn reset(&self) {}

    fn end(&self) {}

    fn table_seen(&self, _news: &TableNews<'_>) {}

    /// Drops what is older than these entries, or with `None` everything, and tells nobody. The commits will.
    fn drop_ahead(&self, _entries: Option<&[Entry]>) {}

    /// Has everything that was read from the database read again. Subscribers have missed nothing.
    fn reread(&self) {}
}

/// One store's entries of one commit.
#[derive(Clone)]
pub(crate) struct Share {
    pub entries: Arc<[Entry]>,
    /// It committed later than this.
    pub not_before: Option<Instant>,
}

/// What a look for DDL found of one table.
pub(crate) struct TableNews<'a> {
    pub store: &'a str,
    pub looked_at: Instant,
    /// Only the layer that looked knows its type.
    pub description: &'a dyn Any,
    /// Its rows may read differently, or it has begun or ceased to be captured.
    pub has_changed: bool,
}

#[derive(Default)]
pub(super) struct Registry {
    by_store: HashMap<String, Vec<Weak<dyn Receiver>>>,
    /// Apart, so that a commit need not look through all the others.
    of_tables: Vec<Weak<dyn Receiver>>,
    /// In the order that they were opened.
    caches: Vec<Weak<dyn Monitored>>,
}

fn alive<'a, T: ?Sized + 'a>(weak: impl IntoIterator<Item = &'a Weak<T>>) -> Vec<Arc<T>> {
    weak.into_iter().filter_map(Weak::upgrade).collect()
}

/// Forgets the dead before the list grows, so that it stays in proportion to the living.
fn push<T: ?Sized>(list: &mut Vec<Weak<T>>, new: Weak<T>) {
    if list.len() == list.capacity() {
        list.retain(|other| other.strong_count() > 0);
    }
    list.push(new);
}

impl Registry {
    pub fn add(&mut self, receiver: &Arc<impl Receiver>) {
        if self.by_store.len() == self.by_store.capacity() {
            self.by_store.retain(|_, receivers| receivers.iter().any(|other| other.strong_count() > 0));
        }
        push(self.by_store.entry(receiver.store().to_owned()).or_default(), Arc::downgrade(receiver) as _);
        if receiver.is_of_table() {
            push(&mut self.of_tables, Arc::downgrade(receiver) as _);
        }
    }

    pub fn add_cache(&mut self, cache: Weak<dyn Monitored>) {
        push(&mut self.caches, cache);
    }

    pub fn all(&self) -> Vec<Arc<dyn Receiver>> {
        alive(self.by_store.values().flatten())
    }

    pub fn of_store(&self, store: &str) -> Vec<Arc<dyn Receiver>> {
        alive(self.by_store.get(store).into_iter().flatten())
    }

    pub fn of_tables(&self) -> Vec<Arc<dyn Receiver>> {
        alive(&self.of_tables)
    }

    pub fn caches(&self) -> Vec<Arc<dyn Monitored>> {
        alive(&self.caches)
    }

    pub fn stores(&self) -> Vec<String> {
        let is_open =
            |(_, receivers): &(&String, &Vec<Weak<dyn Receiver>>)| receivers.iter().any(|one| one.strong_count() > 0);
        self.by_store.iter().filter(is_open).map(|(store, _)| store.clone()).collect()
    }
}

/// Those that are of one type.
pub(crate) fn of_type<R: Receiver>(receivers: Vec<Arc<dyn Receiver>>) -> Vec<Arc<R>> {
    receivers.into_iter().filter_map(|receiver| (receiver as Arc<dyn Any + Send + Sync>).downcast().ok()).collect()
}
