//! The `Database` handle, which opens the other layers and wires them together.

mod catch_up;
#[cfg(test)]
mod in_memory;
mod read_your_writes;
mod retry;
mod setup;
mod status;
mod tracking;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use derive_where::derive_where;
use sqlx::Pool;

use self::setup::set_up;
use crate::capture::{ChangeLog, Pruned, TableCheck, check_tables, prune, undo, undo_sql};
use crate::copy::{Changes, MirrorBuilder};
use crate::engine::{DatabaseOptions, Dialect, Query, Runner, SqlTx, StoreInfo, StoreKind, TempFolder, connect_pool};
use crate::hub::Hub;
use crate::model::ParticipantId;
use crate::query::{Derived, DerivedBuilder, QueryCacheBuilder, Reads, derive};
use crate::schema::Inspector;
use crate::table::{Adopted, Managed, begin_to_write, begin_with_current_caches, drop_managed_store};
use crate::{AutoCommitTxContext, Key, Result, StoreBuilder};
pub use status::DatabaseStatus;

/// A SQLite or PostgreSQL database that holds stores: `Database<Sqlite>` or `Database<Postgres>`.
///
/// Clones share everything, and each store holds one. Dropping the last stops the background tasks.
#[derive_where(Clone)]
pub struct Database<DB: Dialect>(Arc<ChangeLog<DB>>);

impl<DB: Dialect> Database<DB> {
    /// Uses your pool, and creates flowstore's tables if they are missing, or upgrades them. A SQLite
    /// file is switched to WAL.
    ///
    #[doc = with_posts!()]
    /// let pool = db.pool().clone(); // Your own.
    /// let db = flowstore::Database::new(pool).await?;
    /// assert!(db.adopt::<i64, Post>("posts").open().await?.get(&1).await?.is_some());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's; a format newer than this build's; a SQLite pool that is not on a file.
    pub async fn new(pool: Pool<DB>) -> Result<Self> {
        Self::new_with(pool, DatabaseOptions::new()).await
    }

    /// [`new`](Self::new) with settings.
    pub async fn new_with(pool: Pool<DB>, options: DatabaseOptions) -> Result<Self> {
        Self::start(pool, options, None, ParticipantId::new()).await
    }

    /// Connects a pool of ten, then does as [`new`](Self::new). A SQLite file is created if
    /// missing, and `sqlite::memory:` is a temporary file.
    pub async fn connect(url: &str) -> Result<Self> {
        Self::connect_with(url, DatabaseOptions::new()).await
    }

    /// [`connect`](Self::connect) with settings.
    pub async fn connect_with(url: &str, options: DatabaseOptions) -> Result<Self> {
        let id = ParticipantId::new();
        let (pool, temp_folder) = connect_pool(url, &options, id).await?;
        Self::start(pool, options, temp_folder, id).await
    }

    async fn start(
        pool: Pool<DB>,
        options: DatabaseOptions,
        temp_folder: TempFolder,
        id: ParticipantId,
    ) -> Result<Self> {
        options.validate()?;
        let mut runner = Runner::new(pool, options, temp_folder, id);
        set_up(&mut runner).await?;
        ChangeLog::start(Inspector::new(Arc::new(runner), Hub::new())).map(Self)
    }

    /// The SQL that creates flowstore's tables or upgrades older ones, for teams that run their own
    /// migrations. Run it in one transaction. Running it twice is harmless.
    pub fn setup_sql() -> &'static str {
        DB::setup_sql()
    }

    /// The pool, for your own queries.
    pub fn pool(&self) -> &Pool<DB> {
        &self.0.runner.pool
    }

    /// Starts to open a store that flowstore keeps in its own tables. A name is any 1 to 255 bytes
    /// without NUL. A key may take 2 KiB as JSON, and a value 64 MiB encoded.
    ///
    #[doc = with_posts!()]
    /// let sizes = db.store::<String, u32>("sizes").max_capacity(1000).open().await?;
    /// db.auto_commit().put(&sizes, "tea", 3).await?;
    /// assert_eq!(sizes.get("tea").await?.as_deref(), Some(&3));
    /// # Ok(()) }
    /// ```
    pub fn store<K: Key, V: Send + Sync + 'static>(
        &self,
        name: &str,
    ) -> StoreBuilder<K, V, DB::Connection, Managed<DB>> {
        StoreBuilder::new(name, Managed::new(Arc::clone(&self.0)))
    }

    /// Starts to open a store over a table of your own, named as in SQL. `K` is the primary key, a
    /// tuple if composite, and `V`'s fields are columns. Triggers are added if it has none yet.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// assert_eq!(posts.get(&1).await?.unwrap().slug, "tea");
    /// # Ok(()) }
    /// ```
    pub fn adopt<K: Key, V: Send + Sync + 'static>(
        &self,
        table: &str,
    ) -> StoreBuilder<K, V, DB::Connection, Adopted<DB>> {
        StoreBuilder::new(table, Adopted::new(Arc::clone(&self.0)))
    }

    /// Starts to open a [cache of sqlx queries](crate::sql::QueryCache). It caches those whose tables are [tracked](Self::track).
    pub fn query_cache(&self) -> QueryCacheBuilder<DB> {
        QueryCacheBuilder::new(Arc::clone(&self.0))
    }

    /// Starts to open a cached function of the database. Whatever the function reads through its
    /// [`Reads`] is found, and a result is dropped when any of that changes.
    ///
    /// Each run is one read-only snapshot. A query on a captured pool is outside it, and is not followed.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let counts = db.derive("slug_counts", |cx, slug: String| async move {
    ///     let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM posts WHERE slug = $1");
    ///     Ok(count.bind(slug).fetch_one(&cx).await?)
    /// }).open().await?;
    /// assert_eq!(*counts.get("coffee").await?, 0);
    ///
    /// db.auto_commit().put(&posts, &2, Post { slug: "coffee".into() }).await?;
    /// assert_eq!(*counts.get("coffee").await?, 1);
    /// # Ok(()) }
    /// ```
    pub fn derive<K, V, F, Fut>(&self, name: &str, function: F) -> DerivedBuilder<Derived<K, V>>
    where
        K: Key,
        V: Send + Sync + 'static,
        F: FnOnce(Reads<DB>, K) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output = Result<V>> + Send + 'static,
    {
        derive(Arc::clone(&self.0), name, function)
    }

    /// Starts to open a copy in memory of whole tables, which agree with each other and are read with no `await`.
    ///
    #[doc = with_posts!()]
    /// let store = db.store::<String, u32>("prices").open().await?;
    /// let mut builder = db.mirror();
    /// let prices = builder.table(&store);
    /// let by_price = builder.index(&prices, |price| *price);
    /// let mirror = builder.open().await?;
    ///
    /// let receipt = db.auto_commit().put(&store, "basic", 12).await?;
    /// mirror.wait_for(&receipt, std::time::Duration::from_secs(5)).await?;
    ///
    /// let now = mirror.snapshot()?;
    /// assert_eq!(now.get(&prices, "basic"), Some(&12));
    /// assert_eq!((now.range(&by_price, 10..50).count(), now.range(&by_price, 50..).count()), (1, 0));
    /// # Ok(()) }
    /// ```
    pub fn mirror(&self) -> MirrorBuilder<DB> {
        MirrorBuilder::new(Arc::clone(&self.0))
    }

    /// Deletes a managed store, with its entries and schemas. Handles that are open on it, in any process,
    /// get a reset and then read it as empty. Their writes fail until someone opens it again.
    ///
    #[doc = with_posts!()]
    /// let scores = db.store::<String, u32>("scores").open().await?;
    /// db.auto_commit().put(&scores, "alice", 7).await?;
    /// db.drop_store("scores").await?;
    /// assert!(db.stores().await?.is_empty() && scores.get("alice").await?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's; there is no such store; it is an adopted table, for which there is
    /// [`undo_adoption`](Self::undo_adoption). It waits a minute for open transactions that have written a managed store.
    pub async fn drop_store(&self, name: &str) -> Result<()> {
        drop_managed_store(&self.0, name).await
    }

    /// Removes what adoption added and logged. The table stays tracked if [`track`](Self::track) has named it. Stores still open on it get a
    /// reset. They then read from the database, and their writes fail.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// db.undo_adoption("posts").await?;
    /// assert!(posts.get(&1).await?.is_some() && posts.status().health() == flowstore::Health::Uncached);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, or the table is not adopted.
    pub async fn undo_adoption(&self, table: &str) -> Result<()> {
        undo(&self.0.inspector, table, StoreKind::Adopted).await
    }

    /// The SQL that [`undo_adoption`](Self::undo_adoption) would run, for your own migrations. Run
    /// it in one transaction. This changes nothing.
    ///
    /// # Errors
    /// The database's, or the table is not adopted.
    pub async fn undo_adoption_sql(&self, table: &str) -> Result<String> {
        undo_sql(&self.0.runner, table, StoreKind::Adopted).await
    }

    /// Begins a transaction. On SQLite it takes the write lock at once, and every cache but a mirror then has all
    /// that has committed.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let mut tx = db.begin().await?;
    /// sqlx::query("UPDATE posts SET slug = 'coffee'").execute(tx.connection()).await?;
    /// tx.commit().await?;
    /// assert_eq!(posts.get_cached(&1).flatten().unwrap().slug, "coffee");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's. Waiting too long for a connection or the lock is retryable.
    pub async fn begin(&self) -> Result<SqlTx<'static, DB>> {
        begin_with_current_caches(&self.0).await
    }

    /// A transaction for one write. On PostgreSQL, for a managed store with no listener, it is one statement.
    pub fn auto_commit(&self) -> AutoCommitTxContext<DB::Connection> {
        let log = Arc::clone(&self.0);
        AutoCommitTxContext::beginning(Some(self.0.runner.participant), async move { begin_to_write(&log).await })
    }

    /// Starts to open a resumable stream of whole commits.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let mut changes = db.changes().store("posts").open().await?;
    /// sqlx::query("DELETE FROM posts").execute(db.pool()).await?;
    /// while let Some(event) = changes.try_next().await? {
    ///     if let flowstore::sql::LogEvent::Commit(commit) = event {
    ///         assert!(commit.deltas(&posts).await?.deltas()[0].value().is_none());
    ///         break;
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn changes(&self) -> Changes<DB> {
        Changes::new(Arc::clone(&self.0))
    }

    /// Deletes log rows and tombstones that had committed this long ago, as far as is known: age
    /// is counted from when a pruning or a [`shutdown`](Self::shutdown) first saw them.
    /// A follower that had not read them gets a reset.
    ///
    #[doc = with_posts!()]
    /// db.auto_commit().put(&db.store::<u8, u8>("sizes").open().await?, &1, 1).await?;
    /// assert_eq!(db.prune(std::time::Duration::ZERO).await?.log_rows, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's. It is safe to cancel or repeat.
    pub async fn prune(&self, older_than: Duration) -> Result<Pruned> {
        self.0.runner.ensure_set_up()?;
        prune(&self.0.runner, older_than).await
    }

    /// The database's stores and the size of its log.
    ///
    #[doc = with_posts!()]
    /// db.store::<u8, u8>("sizes").open().await?;
    /// assert_eq!(db.overview().await?.stores[0].name, "sizes");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's.
    pub async fn overview(&self) -> Result<Overview> {
        let runner = &self.0.runner;
        let Some(format) = runner.format().await? else {
            return Ok(Overview { format: 0, stores: Vec::new(), tracked: Vec::new(), log_rows: 0 });
        };
        let counts = runner.run(Query::new("SELECT count(*) FROM flowstore_log")).await?;
        let log_rows = counts.into_iter().map(|mut count| count.unsigned()).sum::<Result<u64>>()?;
        let tracked = runner.registered().await?.into_iter().filter(|(_, kind)| *kind == StoreKind::Tracked);
        Ok(Overview {
            format,
            stores: self.stores().await?,
            tracked: tracked.map(|(name, _)| name).collect(),
            log_rows,
        })
    }

    /// The stores in the database, by name.
    ///
    /// # Errors
    /// The database's.
    pub async fn stores(&self) -> Result<Vec<StoreInfo>> {
        self.0.runner.stores().await
    }

    /// Tells of each named table, or with no names of all, whether it can be adopted or tracked, what it
    /// logs, and whether its capture is whole. This changes nothing.
    ///
    #[doc = with_posts!()]
    /// assert_eq!(db.check(&["posts"]).await?[0].state, flowstore::sql::TableState::Adoptable);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, or a named table is neither there nor captured.
    pub async fn check(&self, tables: &[&str]) -> Result<Vec<TableCheck>> {
        check_tables(&self.0.runner, tables).await
    }

    /// Stops the background tasks, and ends the streams of the stores that follow the log once
    /// they have what was committed. Their reads then bypass the cache. The pool stays open.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// db.shutdown().await;
    /// assert_eq!(posts.status().health(), flowstore::Health::Ended);
    /// # Ok(()) }
    /// ```
    pub async fn shutdown(&self) {
        self.0.shut_down().await;
    }
}

/// What a database holds.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Overview {
    /// The version of flowstore's tables, or 0 if there are none.
    pub format: i64,
    /// The stores, by name.
    pub stores: Vec<StoreInfo>,
    /// The tables that are tracked and not adopted, by name.
    pub tracked: Vec<String>,
    /// The rows in the change log.
    pub log_rows: u64,
}

impl<DB: Dialect> fmt::Debug for Database<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Database").field("dialect", &DB::NAME).finish_non_exhaustive()
    }
}

#[cfg(any(feature = "nats", feature = "kafka"))]
impl<DB: Dialect> crate::relay::Relay<DB> {
    /// A relay of every store.
    pub fn new(database: &Database<DB>, broker: &crate::relay::Broker) -> Self {
        Self::of_log(&database.0, broker)
    }
}
