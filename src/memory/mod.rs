//! An in-memory back end with real transactions, for unit tests.
//!
//! ```
//! use flowstore::MutableFlowStore;
//! use flowstore::memory::MemoryDatabase;
//!
//! # #[tokio::main] async fn main() -> flowstore::Result<()> {
//! let db = MemoryDatabase::new();
//! let scores = MutableFlowStore::builder(db.table::<String, u32>()).build()?;
//!
//! let mut tx = db.begin();
//! scores.put(&mut tx, "alice", 7).await?;
//! tx.rollback().await?;
//! assert_eq!(scores.get("alice").await?, None);
//! # Ok(()) }
//! ```

mod database;
mod table;

pub use database::{MemoryConnection, MemoryDatabase};
pub use table::MemoryTable;
