//! Keeps a full-text index of an adopted table in a file of its own, and survives being killed.
//!
//! With no arguments it shows that: it edits articles, kills the indexer again and again, and then compares.
//! `search_index SOURCE_URL INDEX_URL` runs the indexer alone.

use std::error::Error;
use std::time::Duration;

use flowstore::sql::LogEvent;
use flowstore::sqlx::sqlite::SqliteConnectOptions;
use flowstore::sqlx::{self, Connection, Sqlite, SqliteConnection};
use flowstore::{Cursor, Database};
use futures::StreamExt;
use serde::{Deserialize, Serialize};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

#[derive(Serialize, Deserialize)]
struct Article {
    body: String,
}

async fn open_index(url: &str) -> Outcome<SqliteConnection> {
    let options = url.parse::<SqliteConnectOptions>()?.create_if_missing(true).pragma("journal_mode", "WAL");
    let mut index = SqliteConnection::connect_with(&options).await?;
    let tables = "CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5 (body); CREATE TABLE IF NOT EXISTS place (id PRIMARY KEY, cursor)";
    sqlx::raw_sql(tables).execute(&mut index).await?;
    Ok(index)
}

/// Each event and its cursor are saved in one transaction. So the index is always what its cursor says.
async fn keep_index(source: &str, index: &str) -> Outcome {
    let (db, mut index) = (Database::<Sqlite>::connect(source).await?, open_index(index).await?);
    let articles = db.adopt::<i64, Article>("articles").open().await?;
    let saved: Option<String> = sqlx::query_scalar("SELECT cursor FROM place").fetch_optional(&mut index).await?;
    let saved: Option<Cursor> = saved.map(|text| text.parse()).transpose()?;

    let mut changes = db.changes().store("articles").with_snapshot().after(saved).open().await?;
    while let Some(event) = changes.next().await {
        // After an error the stream retries by itself.
        let Ok(event) = event.inspect_err(|error| eprintln!("{error}")) else { continue };
        let mut tx = index.begin_with("BEGIN IMMEDIATE").await?;
        match &event {
            LogEvent::Reset(_) => _ = sqlx::query("DELETE FROM words").execute(&mut *tx).await?,
            LogEvent::Commit(commit) => {
                for delta in commit.deltas(&articles).await?.deltas() {
                    let change = match delta.value() {
                        Some(article) => {
                            sqlx::query("REPLACE INTO words (body, rowid) VALUES (?, ?)").bind(&article.body)
                        }
                        None => sqlx::query("DELETE FROM words WHERE rowid = ?"),
                    };
                    change.bind(delta.key()).execute(&mut *tx).await?;
                }
            }
            _ => {}
        }
        sqlx::query("REPLACE INTO place VALUES (1, ?)").bind(event.cursor().to_string()).execute(&mut *tx).await?;
        tx.commit().await?;
    }
    Ok(())
}

async fn demonstrate() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [source, index_url] =
        ["source.db", "index.db"].map(|file| format!("sqlite:{}", folder.path().join(file).display()));
    let (db, mut index) = (Database::<Sqlite>::connect(&source).await?, open_index(&index_url).await?);
    let fill = "CREATE TABLE articles (id INTEGER PRIMARY KEY, body TEXT NOT NULL);
                WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000) INSERT INTO articles SELECT i, 'tea' FROM n";
    sqlx::raw_sql(fill).execute(db.pool()).await?;
    db.adopt::<i64, Article>("articles").install().await?;

    let start = || {
        tokio::process::Command::new(std::env::current_exe()?).args([&source, &index_url]).kill_on_drop(true).spawn()
    };
    let mut indexer = start()?;
    for round in 1..=5 {
        for step in 0..20 {
            let edit =
                "UPDATE articles SET body = 'tea and coffee' WHERE id = $1; DELETE FROM articles WHERE id = $1 + 500";
            sqlx::query(edit).bind(round * 20 + step).execute(db.pool()).await?;
            tokio::time::sleep(Duration::from_millis(5 * round as u64)).await;
        }
        indexer.kill().await?;
        indexer = start()?;
        println!("killed the indexer, and started another");
    }

    let articles: Vec<(i64, String)> =
        sqlx::query_as("SELECT id, body FROM articles ORDER BY id").fetch_all(db.pool()).await?;
    let caught_up = async {
        while sqlx::query_as::<_, (i64, String)>("SELECT rowid, body FROM words ORDER BY rowid")
            .fetch_all(&mut index)
            .await?
            != articles
        {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Outcome::Ok(())
    };
    tokio::time::timeout(Duration::from_secs(60), caught_up).await??;
    let found: i64 =
        sqlx::query_scalar("SELECT count(*) FROM words WHERE words MATCH 'coffee'").fetch_one(&mut index).await?;
    println!("the index has all {} articles, and {found} of them mention coffee", articles.len());
    assert_eq!((articles.len(), found), (900, 100));
    Ok(())
}

#[tokio::main]
async fn main() -> Outcome {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => demonstrate().await,
        [source, index] => keep_index(source, index).await,
        _ => Err("usage: search_index [SOURCE_URL INDEX_URL]".into()),
    }
}
