//! The forum on stores and indexes, with its page joined by a derived value. It writes with the same SQL as the peers.

use std::sync::Arc;
use std::time::Duration;

use flowstore::Database;
use flowstore::sql::{AdoptedStore, Derived, Index};
use flowstore::sqlx::{PgPool, Postgres};
use serde::{Deserialize, Serialize};

use crate::forum::{self, Comment, Page, Post, ROOM, Service, Write};

#[derive(Serialize, Deserialize)]
struct User {
    name: String,
}

#[derive(Serialize, Deserialize)]
struct CommentRow {
    author_id: i64,
    body: String,
    edits: i64,
}

/// Its key says all.
#[derive(Serialize, Deserialize)]
struct Like {}

pub struct Joined {
    db: Database<Postgres>,
    in_transactions: bool,
    posts: AdoptedStore<i64, Post, Postgres>,
    by_author: Index<i64, i64, Post>,
    pages: Derived<i64, Page>,
}

impl Joined {
    pub async fn open(pool: PgPool, in_transactions: bool) -> flowstore::Result<Self> {
        let db = Database::new(pool).await?;
        let posts = db.adopt::<i64, Post>("posts").max_capacity(ROOM).open().await?;
        let by_author = posts.index("author_id").max_capacity(ROOM).open().await?;
        let users = db.adopt::<i64, User>("users").max_capacity(ROOM).open().await?;
        let likes = db.adopt::<(i64, i64), Like>("likes").open().await?;
        let likes = likes.index::<i64>("post_id").max_capacity(ROOM).open().await?;
        let comments = db.adopt::<i64, CommentRow>("comments").open().await?;
        let comments = comments.index::<i64>("post_id").max_capacity(ROOM).open().await?;
        let pages = db.derive("pages", move |cx, post: i64| async move {
            let rows = cx.find(&comments, &post).await?;
            let authors = cx.get_many(&users, rows.iter().map(|(_, row)| row.author_id)).await?;
            let comments = rows.iter().zip(authors).filter_map(|((&id, row), author)| {
                Some(Comment { id, author: author?.name.clone(), body: row.body.clone(), edits: row.edits })
            });
            let comments = comments.collect();
            let likers = cx.find(&likes, &post).await?.iter().map(|(&(_, user), _)| user).collect();
            Ok(Page { comments, likers })
        });
        let pages = pages.max_capacity(ROOM).open().await?;
        Ok(Self { db, in_transactions, posts, by_author, pages })
    }
}

impl Service for Joined {
    async fn post(&self, id: i64) -> Arc<Post> {
        self.posts.get(&id).await.unwrap().unwrap()
    }

    async fn posts_by(&self, author: i64) -> usize {
        self.by_author.get(&author).await.unwrap().len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        self.pages.get(&post).await.unwrap()
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        if !self.in_transactions {
            return write_and_catch_up(&self.db, post, write).await;
        }
        let mut tx = self.db.begin().await.unwrap();
        let written = forum::write(tx.connection(), post, write).await;
        tx.commit().await.unwrap();
        written
    }
}

pub async fn write_and_catch_up(db: &Database<Postgres>, post: i64, write: Write) -> i64 {
    let written = forum::write(db.pool(), post, write).await;
    db.catch_up(Duration::from_secs(60)).await.unwrap();
    written
}
