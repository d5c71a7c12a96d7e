//! Stores in SQLite and PostgreSQL, through sqlx. Start at [`Database`].

// | Module | Job |
// |---|---|
// | `database` | the handle, set-up, and what is open on it |
// | `managed`, `adopted` | the two kinds of store |
// | `derived` | indexes and derived values |
// | `mirror` | mirrors |
// | `transaction` | what a commit collects, and delivers |
// | `log` | reading, following and pruning the change log |
// | `pool` | deadlines on the caller's pool |
// | `dialect`, `postgres`, `sqlite` | what differs between databases |
mod adopted;
mod database;
mod derived;
mod dialect;
mod log;
mod managed;
mod mirror;
mod pool;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
mod transaction;

pub use adopted::{Adopted, AdoptedStore, TableCheck, TableState};
pub use database::options::DatabaseOptions;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) use database::setup::validate_name;
pub use database::status::{CacheKind, CacheStatus, DatabaseStatus};
pub use database::{Database, Overview, StoreInfo};
pub use derived::{Derived, DerivedBuilder, Group, Index, IndexColumns, Reads};
pub use dialect::Dialect;
pub use log::{ChangeStream, Changes, LogEvent, LoggedCommit, Pruned};
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) use log::{Entry, Tail, TailCommit, TailStep, Wanted, by_store, relay_lease, split_at_reset};
pub use managed::Managed;
pub use mirror::{Mirror, MirrorBuilder, MirrorIndex, MirrorSnapshot, MirrorTable};

/// A store that a [`Database`] opened.
pub type SqlStore<K, V, DB> = crate::MutableFlowStore<K, V, <DB as sqlx::Database>::Connection>;

/// A transaction on a [`Database`].
pub type SqlTx<'c, DB> = crate::TxContext<'c, <DB as sqlx::Database>::Connection>;
