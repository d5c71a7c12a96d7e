//! Databases that must hear of a transaction that they did not begin.
//!
//! `TxContext::new(pool.begin().await?)` is told of no database, yet its statements may change an
//! adopted table that this process caches. And a listener's veto must hold whichever handle writes.

use std::any::Any;
use std::sync::{Arc, Weak};

use futures::future::BoxFuture;
use parking_lot::Mutex;

use super::TxContext;
use crate::Result;

pub(crate) trait Observer<C>: Send + Sync {
    /// Enlists in the transaction if it runs on this observer's database.
    fn join<'t>(self: Arc<Self>, tx: &'t mut TxContext<'_, C>) -> BoxFuture<'t, Result<()>>;
}

/// Each is a `Weak<dyn Observer<C>>` for some `C`.
static OBSERVERS: Mutex<Vec<Box<dyn Any + Send>>> = Mutex::new(Vec::new());

pub(crate) fn register<C: 'static>(observer: Weak<dyn Observer<C>>) {
    let mut observers = OBSERVERS.lock();
    let stays = |other: &Weak<dyn Observer<C>>| other.strong_count() > 0 && !other.ptr_eq(&observer);
    observers.retain(|other| other.downcast_ref().is_none_or(stays));
    observers.push(Box::new(observer));
}

pub(super) fn of_connection<C: 'static>() -> Vec<Arc<dyn Observer<C>>> {
    OBSERVERS.lock().iter().filter_map(|any| any.downcast_ref::<Weak<dyn Observer<C>>>()?.upgrade()).collect()
}
