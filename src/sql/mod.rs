//! Stores in SQLite and PostgreSQL, through sqlx. Start at [`Database`].

mod adopted;
mod catch_up;
mod database;
mod derived;
mod dialect;
mod driver;
mod drop_store;
mod enlistment;
mod identity;
mod in_transaction;
mod log;
mod managed;
mod mirror;
mod open_store;
mod options;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
mod query;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) mod relay_lease;
mod schemas;
mod setup;
mod shared;
#[cfg(feature = "sqlite")]
mod sqlite;
mod status;
mod transact;
mod upkeep;

pub use adopted::{Adopted, AdoptedStore, TableCheck, TableState};
pub use database::{Database, Overview, StoreInfo};
pub use derived::{Derived, DerivedBuilder, Group, Index, IndexColumns, Reads};
pub use dialect::Dialect;
pub use log::{ChangeStream, Changes, LogEvent, LoggedCommit, Pruned};
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) use log::{Entry, Tail, TailCommit, TailStep, Wanted, by_store, split_at_reset};
pub use managed::Managed;
pub use mirror::{Mirror, MirrorBuilder, MirrorIndex, MirrorSnapshot, MirrorTable};
pub use options::DatabaseOptions;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) use setup::validate_name;
pub use status::{CacheKind, CacheStatus, DatabaseStatus};

/// A store that a [`Database`] opened.
pub type SqlStore<K, V, DB> = crate::MutableFlowStore<K, V, <DB as sqlx::Database>::Connection>;

/// A transaction on a [`Database`].
pub type SqlTx<'c, DB> = crate::TxContext<'c, <DB as sqlx::Database>::Connection>;
