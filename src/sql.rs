//! Stores in SQLite and PostgreSQL, through sqlx. Start at [`Database`].

pub use crate::cache::{CacheKind, CacheStatus, Explanation, Scope, TableDependency};
pub use crate::capture::{Pruned, TableCheck, TableState};
pub use crate::copy::{
    ChangeStream, Changes, LogEvent, LoggedCommit, Mirror, MirrorBuilder, MirrorIndex, MirrorSnapshot, MirrorTable,
};
pub use crate::database::{Database, DatabaseStatus, Overview};
pub use crate::engine::{DatabaseOptions, Dialect, SqlTx, StoreInfo};
pub use crate::query::{
    CacheableQuery, Derived, DerivedBuilder, Group, Index, IndexColumns, Mode, QueryCache, QueryCacheBuilder, Reads,
    StatementStats,
};
pub use crate::table::{Adopted, AdoptedStore, Managed, SqlStore};
