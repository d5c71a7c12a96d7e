//! A store's schemas, kept in its own database.

use std::sync::Arc;

use futures::future::BoxFuture;

use crate::Result;
use crate::codec::{SchemaStore, StoredSchema};
use crate::engine::{Dialect, Query, Runner};

pub(crate) struct SchemaTable<DB: Dialect> {
    pub runner: Arc<Runner<DB>>,
    pub store: Arc<str>,
}

impl<DB: Dialect> SchemaStore for SchemaTable<DB> {
    fn list(&self) -> BoxFuture<'_, Result<Vec<StoredSchema>>> {
        Box::pin(async {
            let query = Query::new("SELECT id, definition FROM flowstore_schemas WHERE store = $1 ORDER BY position");
            let query = query.bind(&*self.store);
            // A decode may hold the pool's last connection, inside a transaction.
            let rows = self.runner.apart(async |look| query.all::<DB>(look).await).await?;
            rows.into_iter().map(|mut row| Ok(StoredSchema { id: row.text()?, definition: row.text()? })).collect()
        })
    }

    fn add(&self, position: usize, schema: StoredSchema) -> BoxFuture<'_, Result<bool>> {
        let query = Query::new(
            "INSERT INTO flowstore_schemas (store, position, id, definition) VALUES ($1, $2, $3, $4) \
             ON CONFLICT DO NOTHING RETURNING position",
        );
        let query = query.bind(&*self.store).bind(position as u64).bind(schema.id).bind(schema.definition);
        Box::pin(async { Ok(!self.runner.run(query).await?.is_empty()) })
    }
}
