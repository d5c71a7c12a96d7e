//! Indexes and derived values.

mod as_loaded;
mod bad_input;
mod from_memory;
mod functions;
mod in_place;
mod indexes;
mod model;
mod overload;
#[cfg(feature = "postgres")]
mod postgres;
mod races;
mod schema;
mod settings;
mod sqlite;

use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::{AdoptedStore, Derived, Index};
use serde::{Deserialize, Serialize};

use crate::place::{Engine, Place};
use crate::streams::eventually;

const TABLES: &str = "
    CREATE TABLE users (id bigint PRIMARY KEY, name text NOT NULL);
    CREATE TABLE posts (id bigint PRIMARY KEY, author bigint REFERENCES users ON DELETE CASCADE, slug text, score bigint);
    INSERT INTO users VALUES (1, 'one'), (2, 'two');
    INSERT INTO posts VALUES (10, 1, 'a', 1), (11, 1, 'b', 2), (12, 2, 'a', 4), (13, NULL, 'c', 8)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct User {
    name: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Post {
    author: Option<i64>,
    slug: String,
    score: i64,
}

fn post(author: i64, slug: &str, score: i64) -> Post {
    Post { author: Some(author), slug: slug.into(), score }
}

/// One process's handles.
struct Blog<DB: Engine> {
    db: Database<DB>,
    users: AdoptedStore<i64, User, DB>,
    posts: AdoptedStore<i64, Post, DB>,
    by_author: Index<i64, i64, Post>,
}

impl<DB: Engine> Blog<DB> {
    async fn create(place: &Place<DB>) -> Self {
        place.shell(TABLES);
        Self::open(place.connect().await).await
    }

    async fn open(db: Database<DB>) -> Self {
        let (users, posts) = (db.adopt("users").open().await.unwrap(), db.adopt("posts").open().await.unwrap());
        Self { by_author: posts.index("author").open().await.unwrap(), db, users, posts }
    }

    /// Commits plain SQL as this process's own.
    async fn commit(&self, sql: &str) -> flowstore::Receipt {
        let mut tx = self.db.begin().await.unwrap();
        DB::run(tx.connection(), sql).await.unwrap();
        tx.commit().await.unwrap()
    }

    async fn keys_of(&self, author: i64) -> Vec<i64> {
        self.by_author.get(&author).await.unwrap().iter().map(|(key, _)| *key).collect()
    }
}

/// A derived value whose key is a query, and whose result is that query's number.
type Queries = Derived<String, i64>;

async fn queries<DB: Engine>(db: &Database<DB>) -> Queries {
    db.derive("queries", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await?) }).open().await.unwrap()
}

const TOTAL: &str = "SELECT CAST(coalesce(sum(score), 0) AS bigint) FROM posts";

async fn number(queries: &Queries, sql: &str) -> i64 {
    *queries.get(sql).await.unwrap()
}

/// Waits until the result is this one, and is served from the cache.
async fn until_cached(queries: &Queries, sql: &str, expected: i64) {
    eventually(async || match (queries.get(sql).await, queries.get(sql).await) {
        (Ok(first), Ok(second)) => *first == expected && Arc::ptr_eq(&first, &second),
        _ => false,
    })
    .await;
}

/// Waits until the log has brought everything so far, so that nothing old outdates a result.
async fn settle<DB: Engine>(db: &Database<DB>) {
    drop(db.store::<u8, u8>("settled").open().await.unwrap());
}
