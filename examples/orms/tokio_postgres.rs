//! flowstore on another driver: tokio-postgres, with no sqlx. It starts a throwaway PostgreSQL.

#[path = "../../tests/support/servers.rs"]
mod servers;

use flowstore::testkit::{self, Record};
use flowstore::{
    CacheLoader, CacheWriter, Error, Loaded, MutableFlowStore, Outcome, Result, SavepointStep, Transaction, TxContext,
    Version, Versioned, Written,
};
use futures::{Stream, TryFutureExt, stream};
use tokio_postgres::error::Severity;
use tokio_postgres::{Client, NoTls, Row};

async fn connect(url: &str) -> Result<Client> {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.map_err(Error::retryable)?;
    tokio::spawn(connection);
    Ok(client)
}

/// The driver's own transaction borrows its client, so this owns one. Dropping it closes the
/// connection, which rolls back.
struct OwnedTransaction(Client);

impl OwnedTransaction {
    async fn run(&self, sql: &str) -> Result<()> {
        self.0.batch_execute(sql).await.map_err(Error::other)
    }
}

impl Transaction for OwnedTransaction {
    type Connection = Client;

    fn connection(&mut self) -> &mut Client {
        &mut self.0
    }

    async fn commit(self) -> Outcome {
        match self.0.batch_execute("COMMIT").await {
            Ok(()) => Outcome::Committed,
            Err(error)
                if error.as_db_error().is_some_and(|refusal| refusal.parsed_severity() == Some(Severity::Error)) =>
            {
                Outcome::RolledBack(Error::other(error))
            }
            Err(error) => Outcome::Unknown(Error::other(error)),
        }
    }

    async fn rollback(self) -> Result<()> {
        self.run("ROLLBACK").await
    }

    async fn ensure_open(&mut self) -> Result<()> {
        self.run("SAVEPOINT probe; RELEASE probe").await
    }

    async fn savepoint(&mut self, step: SavepointStep) -> Result<()> {
        self.run(&step.sql()).await
    }
}

struct Notes(Client);

fn loaded(row: &Row) -> Loaded<Record> {
    match (row.get::<_, Option<String>>("text"), Version::new(row.get("version"))) {
        (Some(text), version) => Loaded::Present(Versioned::new(Record::new(text, row.get("number")), version)),
        (None, version) => Loaded::Removed(version),
    }
}

async fn upsert(client: &Client, id: &str, note: Option<&Record>) -> Result<Version> {
    let sql = "INSERT INTO notes VALUES ($1, $2, $3, 1) ON CONFLICT (id)
               DO UPDATE SET text = $2, number = $3, version = notes.version + 1 RETURNING version";
    let row = client.query_one(sql, &[&id, &note.map(|note| &note.text), &note.map(|note| note.number)]).await;
    Ok(Version::new(row.map_err(Error::other)?.get(0)))
}

impl CacheLoader<String, Record> for Notes {
    async fn load(&self, id: &String) -> Result<Loaded<Record>> {
        let row = self.0.query_opt("SELECT * FROM notes WHERE id = $1", &[id]).await.map_err(Error::other)?;
        Ok(row.as_ref().map_or(Loaded::Absent, loaded))
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<String>> + Send {
        let rows = self.0.query("SELECT id FROM notes WHERE text IS NOT NULL", &[]).map_err(Error::other);
        rows.map_ok(|rows| stream::iter(rows.into_iter().map(|row| Ok(row.get(0))))).try_flatten_stream()
    }
}

impl CacheWriter<String, Record> for Notes {
    type Connection = Client;

    async fn write(&self, client: &mut Client, id: &String, note: &Record) -> Result<Written<Record>> {
        upsert(client, id, Some(note)).await.map(Written::at)
    }

    async fn delete(&self, client: &mut Client, id: &String) -> Result<Option<Version>> {
        upsert(client, id, None).await.map(Some)
    }

    /// An upsert, since FOR UPDATE locks nothing for an absent key.
    async fn load_for_update(&self, client: &mut Client, id: &String) -> Result<Loaded<Record>> {
        let sql = "INSERT INTO notes (id, version) VALUES ($1, 0) ON CONFLICT (id) DO UPDATE SET id = $1 RETURNING *";
        Ok(loaded(&client.query_one(sql, &[id]).await.map_err(Error::other)?))
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let server = servers::Server::postgres(false);
    let url = server.postgres_url("postgres");
    let reader = connect(&url).await?;
    let table = "CREATE TABLE notes (id text PRIMARY KEY, text text, number bigint, version bigint NOT NULL)";
    reader.batch_execute(table).await.map_err(Error::other)?;

    let notes = MutableFlowStore::builder(Notes(reader)).build()?;
    let begin = async || {
        let transaction = OwnedTransaction(connect(&url).await?);
        transaction.run("BEGIN").await?;
        Ok(TxContext::new(transaction))
    };
    testkit::check_conformance(&notes, begin).await?;

    let mut tx = begin().await?;
    notes.put(&mut tx, "lost", Record::new("", 0)).await?;
    let _ignored = tx.connection().batch_execute("SELECT 1 / 0").await;
    assert!(tx.commit().await.is_err() && notes.get("lost").await?.is_none());
    println!("tokio-postgres conforms, and an aborted transaction publishes nothing");
    Ok(())
}
