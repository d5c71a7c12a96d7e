//! The hidden first lines of the methods' examples. Each opens a code block and `main`.

/// Gives `db`, and the store `scores`, in which "alice" has 7 and nothing is cached.
macro_rules! with_scores {
    () => {
        "```
# use futures::{StreamExt, TryStreamExt};
# #[tokio::main] async fn main() -> flowstore::Result<()> {
# let db = flowstore::memory::MemoryDatabase::new();
# let table = db.table::<String, u32>();
# let scores = flowstore::MutableFlowStore::builder(table.clone()).build()?;
# db.auto_commit().put(&scores, \"alice\", 7).await?;
# scores.invalidate_all();"
    };
}

/// Gives `db`, and its table `posts`, in which post 1 has the slug "tea".
#[cfg(any(feature = "sqlite", feature = "postgres"))]
macro_rules! with_posts {
    () => {
        "```
# use flowstore::sqlx::{self, Sqlite};
# use futures::{StreamExt, TryStreamExt};
# #[derive(serde::Serialize, serde::Deserialize)] struct Post { slug: String }
# #[tokio::main] async fn main() -> flowstore::Result<()> {
# let db = flowstore::Database::<Sqlite>::connect(\"sqlite::memory:\").await?;
# sqlx::raw_sql(\"CREATE TABLE posts (id INTEGER PRIMARY KEY, slug TEXT); INSERT INTO posts VALUES (1, 'tea')\").execute(db.pool()).await?;"
    };
}
