//! An audit trail down to the property, written in the same transaction as the change.

use flowstore::listen::{ChangeFilter, ChangeSet, ChangeSetListener, Listener};
use flowstore::sqlx::{self, Sqlite, SqliteConnection};
use flowstore::{Database, Result, TxContext};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
struct User {
    name: String,
    age: u32,
    password: String,
}

struct Audit;

impl ChangeSetListener<SqliteConnection> for Audit {
    async fn before_commit(&self, tx: &mut TxContext<'_, SqliteConnection>, changes: &ChangeSet) -> Result<()> {
        let actor = changes.metadata("actor").unwrap_or("unknown");
        for change in changes.changes() {
            for property in change.properties() {
                let line = format!("{:?} {} {} by {actor}: {property}", change.kind(), change.store(), change.key());
                sqlx::query("INSERT INTO audit VALUES (?)").bind(line).execute(tx.connection()).await?;
            }
        }
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let db = Database::<Sqlite>::connect("sqlite::memory:").await?;
    let tables = "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT, age INTEGER, password TEXT); CREATE TABLE audit (line TEXT)";
    sqlx::raw_sql(tables).execute(db.pool()).await?;
    let audit = Listener::change_sets(Audit).filter(ChangeFilter::new().redact("password"));
    let users = db.adopt::<i64, User>("users").listen(&audit).open().await?;

    let mut tx = db.begin().await?;
    tx.set_metadata("actor", "signup");
    let id = *users.insert(&mut tx, &User { name: "alice".into(), age: 34, password: "secret".into() }).await?.key();
    tx.commit().await?;

    // Plain SQL is heard as well.
    let mut tx = db.begin().await?;
    tx.set_metadata("actor", "admin");
    sqlx::query("UPDATE users SET age = age + 13").execute(tx.connection()).await?;
    tx.commit().await?;

    db.auto_commit().remove(&users, &id).await?;

    let lines: Vec<String> = sqlx::query_scalar("SELECT line FROM audit ORDER BY rowid").fetch_all(db.pool()).await?;
    println!("{}", lines.join("\n"));
    assert_eq!((lines.len(), lines[3].as_str()), (7, "Updated users 1 by admin: age: 34 => 47"));
    Ok(())
}
