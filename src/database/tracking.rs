//! Tracking tables, so that queries on them can be cached.

use super::Database;
use crate::Result;
use crate::capture::{Tracking, track, track_sql, undo, undo_sql};
use crate::engine::{Dialect, StoreKind};

fn names(tables: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    tables.into_iter().map(|table| table.as_ref().to_owned()).collect()
}

impl<DB: Dialect> Database<DB> {
    /// Adds triggers to these tables, named as in SQL, so that queries on them can be cached. A table needs no primary key.
    /// On PostgreSQL none of its values is logged, and on SQLite only those of the columns that rows are looked up by.
    ///
    /// It is harmless to repeat, and then needs no right to the tables. An adopted table is tracked already.
    ///
    #[doc = with_posts!()]
    /// db.track(["posts"]).await?;
    /// assert_eq!(db.check(&["posts"]).await?[0].state, flowstore::sql::TableState::Whole);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's, or the role may not create the triggers. If a table is missing or cannot be tracked, none is changed.
    pub fn track(&self, tables: impl IntoIterator<Item = impl AsRef<str>>) -> impl Future<Output = Result<()>> + Send {
        let tables = names(tables);
        async move { track(&self.0.inspector, &tables, Tracking { repairs: false }).await }
    }

    /// Like `track`, for the command alone: it also makes disabled triggers again, and fails if it cannot.
    #[doc(hidden)]
    pub async fn repair_tracking(&self, tables: &[String]) -> Result<()> {
        track(&self.0.inspector, tables, Tracking { repairs: true }).await
    }

    /// The SQL that tracks these tables, for review or for your own migrations. It also creates flowstore's tables if
    /// they are missing. Run it in one transaction. This changes nothing.
    ///
    /// # Errors
    /// The database's, or a table is missing or cannot be tracked.
    pub fn track_sql(
        &self,
        tables: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> impl Future<Output = Result<String>> + Send {
        let tables = names(tables);
        async move { track_sql(&self.0.runner, &tables).await }
    }

    /// Removes a table's triggers, and what they have logged. Queries on it then go to the database.
    ///
    /// # Errors
    /// The database's; the table is not tracked; it is adopted, for which there is [`undo_adoption`](Self::undo_adoption).
    pub async fn undo_tracking(&self, table: &str) -> Result<()> {
        undo(&self.0.inspector, table, StoreKind::Tracked).await
    }

    /// The SQL that [`undo_tracking`](Self::undo_tracking) would run. Run it in one transaction. This changes nothing.
    ///
    /// # Errors
    /// As for `undo_tracking`.
    pub async fn undo_tracking_sql(&self, table: &str) -> Result<String> {
        undo_sql(&self.0.runner, table, StoreKind::Tracked).await
    }
}
