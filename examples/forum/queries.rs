//! The forum's reads. Each says how to compute a result, and none says when to forget it.

use std::sync::Arc;

use flowstore::sql::{Derived, QueryCache};
use flowstore::sqlx::{self, FromRow, Sqlite};
use flowstore::{Database, Reads, Result};
use serde::Serialize;

#[derive(Serialize, FromRow)]
pub struct Post {
    slug: String,
    pub id: i64,
    title: String,
    author: String,
    likes: i64,
}

#[derive(Serialize, FromRow)]
pub struct Profile {
    name: String,
    posts: i64,
    likes_given: i64,
}

#[derive(PartialEq, Serialize, FromRow)]
pub struct Reply {
    author: String,
    body: String,
}

#[derive(Clone)]
pub struct Forum {
    pub db: Database<Sqlite>,
    pub cache: QueryCache<Sqlite>,
    /// A derived value, since those can be watched.
    pub threads: Derived<i64, Vec<Reply>>,
}

async fn thread(cx: Reads<Sqlite>, post: i64) -> Result<Vec<Reply>> {
    let replies = "SELECT name AS author, body FROM comments JOIN users ON users.id = author_id
                   WHERE post_id = $1 ORDER BY comments.id";
    Ok(sqlx::query_as(replies).bind(post).fetch_all(&cx).await?)
}

impl Forum {
    pub async fn open(url: &str) -> Result<Self> {
        let db = Database::<Sqlite>::connect(url).await?;
        sqlx::raw_sql(include_str!("schema.sql")).execute(db.pool()).await?;
        db.track(["users", "posts", "comments", "likes"]).await?;
        Ok(Self { cache: db.query_cache().open().await?, threads: db.derive("threads", thread).open().await?, db })
    }

    /// Any post or like may change it, which suits one result that everybody shares.
    pub async fn front_page(&self) -> sqlx::Result<Arc<[Post]>> {
        let best = "SELECT posts.id, slug, title, name AS author, (SELECT count(*) FROM likes WHERE post_id = posts.id) AS likes
                    FROM posts JOIN users ON users.id = author_id ORDER BY likes DESC, posts.id LIMIT 20";
        self.cache.fetch_all(sqlx::query_as(best)).await
    }

    /// Only this post, its author's name and its own likes drop it.
    pub async fn post(&self, slug: &str) -> sqlx::Result<Arc<Post>> {
        let post = "SELECT posts.id, slug, title, name AS author, (SELECT count(*) FROM likes WHERE post_id = posts.id) AS likes
                    FROM posts JOIN users ON users.id = author_id WHERE slug = $1";
        self.cache.fetch_one(sqlx::query_as(post).bind(slug)).await
    }

    pub async fn profile(&self, user: i64) -> sqlx::Result<Arc<Profile>> {
        let profile = "SELECT name, (SELECT count(*) FROM posts WHERE author_id = users.id) AS posts,
                           (SELECT count(*) FROM likes WHERE user_id = users.id) AS likes_given
                       FROM users WHERE id = $1";
        self.cache.fetch_one(sqlx::query_as(profile).bind(user)).await
    }
}
