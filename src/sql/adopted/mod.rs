//! Stores over the user's own tables. Triggers log each change, and keep each row's version in
//! `flowstore_entries`.

mod capture;
mod install;
mod rows;
mod store;
mod table;

pub use capture::{Capture, Column, Fields, Put, TableInfo};
pub(super) use capture::{cannot_capture, join, missing_trigger, object_name};
pub(super) use install::{undo, undo_sql};
pub use store::{Adopted, AdoptedStore};
