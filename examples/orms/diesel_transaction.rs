//! flowstore inside an ORM's closure-style transaction: diesel-async owns the commit, and we
//! report its outcome. It starts a throwaway PostgreSQL.

#[path = "../../tests/support/servers.rs"]
mod servers;

use diesel::prelude::*;
use diesel_async::{AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection};
use flowstore::{
    CacheLoader, CacheWriter, Error, Loaded, MutableFlowStore, Result, TxContext, Version, Versioned, Written,
};
use futures::StreamExt;
use tokio::sync::Mutex;

type Failure = Box<dyn std::error::Error + Send + Sync>;

diesel::table! {
    stock (id) {
        id -> Text,
        count -> Nullable<BigInt>,
        version -> BigInt,
    }
}

struct Stock(Mutex<AsyncPgConnection>);

impl CacheLoader<String, i64> for Stock {
    async fn load(&self, id: &String) -> Result<Loaded<i64>> {
        let row = stock::table.find(id).select((stock::count, stock::version)).first(&mut *self.0.lock().await).await;
        Ok(match row.optional().map_err(Error::other)? {
            Some((Some(count), version)) => Loaded::Present(Versioned::new(count, Version::new(version))),
            Some((None, version)) => Loaded::Removed(Version::new(version)),
            None => Loaded::Absent,
        })
    }
}

async fn upsert(connection: &mut AsyncPgConnection, id: &str, count: Option<i64>) -> Result<Version> {
    let insert =
        diesel::insert_into(stock::table).values((stock::id.eq(id), stock::count.eq(count), stock::version.eq(1)));
    let upsert =
        insert.on_conflict(stock::id).do_update().set((stock::count.eq(count), stock::version.eq(stock::version + 1)));
    upsert.returning(stock::version).get_result(connection).await.map(Version::new).map_err(Error::other)
}

impl CacheWriter<String, i64> for Stock {
    type Connection = AsyncPgConnection;

    async fn write(&self, connection: &mut AsyncPgConnection, id: &String, count: &i64) -> Result<Written<i64>> {
        upsert(connection, id, Some(*count)).await.map(Written::at)
    }

    async fn delete(&self, connection: &mut AsyncPgConnection, id: &String) -> Result<Option<Version>> {
        upsert(connection, id, None).await.map(Some)
    }

    async fn ensure_open(&self, connection: &mut AsyncPgConnection) -> Result<()> {
        connection.batch_execute("SELECT 1").await.map_err(Error::other)
    }
}

async fn set(
    connection: &mut AsyncPgConnection,
    store: &MutableFlowStore<String, i64, AsyncPgConnection>,
    count: i64,
) -> Result<(), Failure> {
    let committed = connection.transaction(async |connection| {
        let mut tx = TxContext::borrowed(connection);
        store.put(&mut tx, "apples", count).await?;
        if count < 0 {
            tx.rollback().await?;
            return Err(Failure::from("stock cannot be negative"));
        }
        // PostgreSQL aborts the transaction if this fails, even though the error is ignored.
        let _ = tx.connection().batch_execute(if count > 100 { "SELECT 1 / 0" } else { "SELECT 1" }).await;
        Ok(tx.prepare().await?)
    });
    // If the COMMIT fails, diesel drops the pending changes, which means "outcome unknown".
    committed.await?.committed();
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), Failure> {
    let server = servers::Server::postgres(false);
    let url = server.postgres_url("postgres");
    let mut connection = AsyncPgConnection::establish(&url).await?;
    connection.batch_execute("CREATE TABLE stock (id text PRIMARY KEY, count bigint, version bigint NOT NULL)").await?;
    let store = MutableFlowStore::builder(Stock(Mutex::new(AsyncPgConnection::establish(&url).await?))).build()?;
    let deltas = store.subscribe().deltas();

    set(&mut connection, &store, 3).await?;
    assert!(set(&mut connection, &store, -1).await.is_err());
    assert!(set(&mut connection, &store, 101).await.is_err());
    assert_eq!(store.get("apples").await?.as_deref(), Some(&3));
    store.invalidate_all();
    assert_eq!(store.get("apples").await?.as_deref(), Some(&3));
    drop(store);
    assert_eq!(deltas.count().await, 1);
    println!("diesel's commit was published, and its rollback was not");
    Ok(())
}
