//! A database's part in the caller's transactions.

mod access;
mod current;
mod enlistment;

pub(crate) use current::{begin_to_write, begin_with_current_caches};
pub(crate) use enlistment::{Enlistment, LoggedAs};
