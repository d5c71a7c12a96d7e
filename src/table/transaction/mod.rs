//! A database's part in the caller's transactions.

mod access;
pub(crate) mod current;
mod enlistment;

pub(crate) use enlistment::{Enlistment, LoggedAs};
