//! The forum on the query cache. Every read is the peers' own SQL.

use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::QueryCache;
use flowstore::sqlx::{self, PgPool, Postgres};

use crate::forum::{self, Comment, Page, Post, Service, Write};
use crate::ours::write_and_catch_up;

pub struct Queries(Database<Postgres>, QueryCache<Postgres>);

impl Queries {
    pub async fn open(pool: PgPool) -> flowstore::Result<Self> {
        let db = Database::new(pool).await?;
        db.track(["users", "posts", "comments", "likes"]).await?;
        let cache = db.query_cache().open().await?;
        Ok(Self(db, cache))
    }
}

impl Service for Queries {
    async fn post(&self, id: i64) -> Arc<Post> {
        self.1.fetch_one(sqlx::query(forum::POST).bind(id).map(forum::read_post)).await.unwrap()
    }

    async fn posts_by(&self, author: i64) -> usize {
        self.1.fetch_all(sqlx::query(forum::POSTS_BY).bind(author).map(forum::read_post)).await.unwrap().len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        let select = sqlx::query_as::<_, (i64, String, String, i64, Vec<i64>)>(forum::PAGE).bind(post);
        let rows = self.1.fetch_all(select).await.unwrap();
        let comments = rows.iter().map(|(id, author, body, edits, _)| Comment {
            id: *id,
            author: author.clone(),
            body: body.clone(),
            edits: *edits,
        });
        Arc::new(Page { comments: comments.collect(), likers: rows[0].4.clone() })
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        write_and_catch_up(&self.0, post, write).await
    }
}
