//! The forum's data and its SQL, which every service shares.

use std::sync::Arc;

use flowstore::sqlx::postgres::PgRow;
use flowstore::sqlx::{self, PgExecutor, PgPool, Row};
use serde::{Deserialize, Serialize};

pub const USERS: i64 = 1000;
pub const POSTS: i64 = 5000;
/// Everything fits in each cache.
pub const ROOM: u64 = 100_000;

/// Each post starts with five comments and five likes. `edits` counts a row's updates, which shows a stale read.
pub fn schema() -> String {
    format!(
        "CREATE TABLE users (id bigint PRIMARY KEY, name text NOT NULL);
         CREATE TABLE posts (id bigint PRIMARY KEY, author_id bigint NOT NULL REFERENCES users, title text NOT NULL, edits bigint NOT NULL);
         CREATE TABLE comments (id bigint PRIMARY KEY, post_id bigint NOT NULL REFERENCES posts, author_id bigint NOT NULL REFERENCES users,
                                body text NOT NULL, edits bigint NOT NULL);
         CREATE TABLE likes (post_id bigint REFERENCES posts, user_id bigint REFERENCES users, PRIMARY KEY (post_id, user_id));
         INSERT INTO users SELECT i, 'user ' || i FROM generate_series(0, {USERS} - 1) i;
         INSERT INTO posts SELECT i, i % {USERS}, 'the title of post ' || i, 0 FROM generate_series(0, {POSTS} - 1) i;
         INSERT INTO comments SELECT i, i / 5, i * 31 % {USERS}, repeat('some words ', 10), 0 FROM generate_series(0, 5 * {POSTS} - 1) i;
         INSERT INTO likes SELECT i / 5, i % 5 FROM generate_series(0, 5 * {POSTS} - 1) i;
         CREATE INDEX ON posts (author_id); CREATE INDEX ON comments (post_id); ANALYZE"
    )
}

#[derive(Serialize, Deserialize)]
pub struct Post {
    pub id: i64,
    pub author_id: i64,
    pub title: String,
    pub edits: i64,
}

#[derive(Serialize, Deserialize)]
pub struct Comment {
    pub id: i64,
    pub author: String,
    pub body: String,
    pub edits: i64,
}

/// A post's comments, with their authors' names, and who likes it.
#[derive(Serialize, Deserialize)]
pub struct Page {
    pub comments: Vec<Comment>,
    pub likers: Vec<i64>,
}

#[derive(Clone, Copy)]
pub enum Write {
    EditPost,
    EditComment(i64),
    /// Likes the post, or takes that back.
    ToggleLike(i64),
}

/// What the services differ in.
pub trait Service: Send + Sync + 'static {
    fn post(&self, id: i64) -> impl Future<Output = Arc<Post>> + Send;

    /// Gives how many there are.
    fn posts_by(&self, author: i64) -> impl Future<Output = usize> + Send;

    fn page(&self, post: i64) -> impl Future<Output = Arc<Page>> + Send;

    /// Gives what `write` does.
    fn write(&self, post: i64, write: Write) -> impl Future<Output = i64> + Send;
}

pub const POST: &str = "SELECT * FROM posts WHERE id = $1";
pub const POSTS_BY: &str = "SELECT * FROM posts WHERE author_id = $1 ORDER BY id";
pub const PAGE: &str = "SELECT c.id, name, body, edits, ARRAY(SELECT user_id FROM likes WHERE post_id = $1)
                        FROM comments c JOIN users u ON u.id = author_id WHERE post_id = $1 ORDER BY c.id";

pub fn read_post(row: PgRow) -> Post {
    Post { id: row.get(0), author_id: row.get(1), title: row.get(2), edits: row.get(3) }
}

pub async fn post(pool: &PgPool, id: i64) -> Post {
    read_post(sqlx::query(POST).bind(id).fetch_one(pool).await.unwrap())
}

pub async fn posts_by(pool: &PgPool, author: i64) -> Vec<Post> {
    sqlx::query(POSTS_BY).bind(author).map(read_post).fetch_all(pool).await.unwrap()
}

/// One statement.
pub async fn page(executor: impl PgExecutor<'_>, post: i64) -> sqlx::Result<Page> {
    let rows = sqlx::query(PAGE).bind(post).fetch_all(executor).await?;
    let comments =
        rows.iter().map(|row| Comment { id: row.get(0), author: row.get(1), body: row.get(2), edits: row.get(3) });
    Ok(Page { comments: comments.collect(), likers: rows[0].get(4) })
}

/// One statement. Gives the row's edits, or 1 if the user now likes the post.
pub async fn write(executor: impl PgExecutor<'_>, post: i64, write: Write) -> i64 {
    let query = match write {
        Write::EditPost => {
            sqlx::query_scalar("UPDATE posts SET edits = edits + 1 WHERE id = $1 RETURNING edits").bind(post)
        }
        Write::EditComment(id) => {
            sqlx::query_scalar("UPDATE comments SET edits = edits + 1 WHERE id = $1 RETURNING edits").bind(id)
        }
        Write::ToggleLike(user) => sqlx::query_scalar(
            "WITH gone AS (DELETE FROM likes WHERE (post_id, user_id) = ($1, $2) RETURNING 1)
             INSERT INTO likes SELECT $1, $2 WHERE NOT EXISTS (SELECT FROM gone) RETURNING 1::bigint",
        )
        .bind(post)
        .bind(user),
    };
    query.fetch_optional(executor).await.unwrap().unwrap_or(0)
}
