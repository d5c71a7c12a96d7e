//! What is open, and the route by which events reach it.

mod dependents;
pub(crate) mod route;
mod source;

pub(crate) use dependents::{Interest, OwnChanges, Receiver};
pub(crate) use route::Delivery;
pub(crate) use source::{EventSource, Retrying};
