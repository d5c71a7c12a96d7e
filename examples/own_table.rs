//! A hand-written loader and writer over a table of your own, checked by the conformance suite.
//! `Database::adopt` needs no such code; this is the way for other databases and drivers.

use flowstore::sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode};
use flowstore::sqlx::{self, SqliteConnection, SqliteExecutor, SqlitePool};
use flowstore::testkit::{self, Record};
use flowstore::{CacheLoader, CacheWriter, Loaded, MutableFlowStore, Result, TxContext, Version, Versioned, Written};
use futures::{Stream, TryStreamExt};

/// A removed note keeps its row, so that its versions go on rising.
const SCHEMA: &str = "CREATE TABLE notes (id TEXT PRIMARY KEY, text TEXT, number INTEGER, version INTEGER NOT NULL)";

struct Notes(SqlitePool);

async fn read(executor: impl SqliteExecutor<'_>, id: &str) -> Result<Loaded<Record>> {
    let row = sqlx::query_as("SELECT text, number, version FROM notes WHERE id = ?").bind(id).fetch_optional(executor);
    Ok(match row.await? {
        Some::<(Option<String>, _, _)>((Some(text), Some(number), version)) => {
            Loaded::Present(Versioned::new(Record::new(text, number), Version::new(version)))
        }
        Some((_, _, version)) => Loaded::Removed(Version::new(version)),
        None => Loaded::Absent,
    })
}

async fn upsert(connection: &mut SqliteConnection, id: &str, note: Option<&Record>) -> Result<Version> {
    let upsert = sqlx::query_scalar(
        "INSERT INTO notes VALUES (?, ?, ?, 1) ON CONFLICT (id)
         DO UPDATE SET text = excluded.text, number = excluded.number, version = version + 1 RETURNING version",
    );
    let upsert = upsert.bind(id).bind(note.map(|note| &note.text)).bind(note.map(|note| note.number));
    Ok(Version::new(upsert.fetch_one(connection).await?))
}

impl CacheLoader<String, Record> for Notes {
    async fn load(&self, id: &String) -> Result<Loaded<Record>> {
        read(&self.0, id).await
    }

    fn load_all_keys(&self) -> impl Stream<Item = Result<String>> + Send {
        sqlx::query_scalar("SELECT id FROM notes WHERE text IS NOT NULL").fetch(&self.0).err_into()
    }
}

impl CacheWriter<String, Record> for Notes {
    type Connection = SqliteConnection;

    async fn write(&self, connection: &mut SqliteConnection, id: &String, note: &Record) -> Result<Written<Record>> {
        upsert(connection, id, Some(note)).await.map(Written::at)
    }

    async fn delete(&self, connection: &mut SqliteConnection, id: &String) -> Result<Option<Version>> {
        upsert(connection, id, None).await.map(Some)
    }

    /// BEGIN IMMEDIATE has locked the whole database already.
    async fn load_for_update(&self, connection: &mut SqliteConnection, id: &String) -> Result<Loaded<Record>> {
        read(connection, id).await
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = tempfile::tempdir()?;
    let file = SqliteConnectOptions::new().filename(folder.path().join("notes.db")).create_if_missing(true);
    let pool = SqlitePool::connect_with(file.journal_mode(SqliteJournalMode::Wal)).await?;
    sqlx::query(SCHEMA).execute(&pool).await?;

    let notes = MutableFlowStore::builder(Notes(pool.clone())).name("notes").build()?;
    let begin = async || Ok(TxContext::new(pool.begin_with("BEGIN IMMEDIATE").await?));
    testkit::check_conformance(&notes, begin).await?;

    let mut tx = begin().await?;
    notes.put(&mut tx, "hello", Record::new("world", 1)).await?;
    tx.commit().await?;
    println!("the table conforms, and holds {:?}", notes.get_versioned("hello").await?);
    Ok(())
}
