//! A database's part in the caller's transactions.

mod access;
pub(super) mod current;
pub(super) mod enlistment;
pub(super) mod identity;
mod retry;
