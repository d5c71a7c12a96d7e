//! Reading and writing stores: managed ones, and adopted tables.

mod adopted;
mod managed;
mod open_store;
mod recorder;
mod transaction;

pub use adopted::{Adopted, AdoptedStore};
pub(crate) use adopted::{ensure_not_hidden, none_hidden, select_group};
pub use managed::Managed;
pub(crate) use managed::drop_managed_store;
pub use open_store::SqlStore;
pub(crate) use open_store::{attachment_of, table_of};
pub(crate) use recorder::OpenStore;
pub(crate) use transaction::{begin_to_write, begin_with_current_caches};
