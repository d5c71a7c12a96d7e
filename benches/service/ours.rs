//! The forum on flowstore, in three ways. Each writes with the same SQL as the peers.

use std::sync::Arc;
use std::time::Duration;

use flowstore::Database;
use flowstore::sql::{AdoptedStore, Derived, Index};
use flowstore::sqlx::{PgPool, Postgres};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::forum::{self, Comment, Page, Post, ROOM, Service, Write};

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    /// A page is the peers' query, as a derived value. A write runs in a `TxContext`.
    Derived,
    /// The same, but a write commits by itself, and `catch_up` follows.
    CatchUp,
    /// Each request joins its page from cached groups and rows, so a page is not one snapshot.
    Indexes,
}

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

type Likes = Index<i64, (i64, i64), Value>;

enum Pages {
    Derived(Derived<i64, Page>),
    Joined { users: AdoptedStore<i64, User, Postgres>, comments: Index<i64, i64, CommentRow>, likes: Likes },
}

pub struct Flowstore {
    db: Database<Postgres>,
    style: Style,
    posts: AdoptedStore<i64, Post, Postgres>,
    by_author: Index<i64, i64, Post>,
    pages: Pages,
}

impl Flowstore {
    pub async fn open(pool: PgPool, style: Style) -> flowstore::Result<Self> {
        let db = Database::new(pool).await?;
        let posts = db.adopt::<i64, Post>("posts").max_capacity(ROOM).open().await?;
        let by_author = posts.index("author_id").max_capacity(ROOM).open().await?;
        let users = db.adopt("users").max_capacity(ROOM).open().await?;
        let likes: Likes = db.adopt("likes").open().await?.index("post_id").max_capacity(ROOM).open().await?;
        let pages = if style == Style::Indexes {
            let comments = db.adopt("comments").open().await?.index("post_id").max_capacity(ROOM).open().await?;
            Pages::Joined { users, comments, likes }
        } else {
            let comments = db.adopt::<i64, Value>("comments").columns(["post_id"]).open().await?;
            let comments = comments.index::<i64>("post_id").open().await?;
            let pages = db.derive("pages", move |cx, post: i64| async move {
                cx.narrow(&comments, &post).await?;
                cx.narrow(&likes, &post).await?;
                Ok(forum::page(&cx, post).await?)
            });
            Pages::Derived(pages.max_capacity(ROOM).open().await?)
        };
        Ok(Self { db, style, posts, by_author, pages })
    }
}

impl Service for Flowstore {
    async fn post(&self, id: i64) -> Arc<Post> {
        self.posts.get(&id).await.unwrap().unwrap()
    }

    async fn posts_by(&self, author: i64) -> usize {
        self.by_author.get(&author).await.unwrap().len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        let (users, rows, likes) = match &self.pages {
            Pages::Derived(pages) => return pages.get(&post).await.unwrap(),
            Pages::Joined { users, comments, likes } => (users, comments.get(&post).await.unwrap(), likes),
        };
        let mut comments = Vec::new();
        for (&id, row) in rows.iter() {
            let author = users.get(&row.author_id).await.unwrap().unwrap().name.clone();
            comments.push(Comment { id, author, body: row.body.clone(), edits: row.edits });
        }
        let likers = likes.get(&post).await.unwrap().iter().map(|(&(_, user), _)| user).collect();
        Arc::new(Page { comments, likers })
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        if self.style == Style::CatchUp {
            let written = forum::write(self.db.pool(), post, write).await;
            self.db.catch_up(Duration::from_secs(60)).await.unwrap();
            return written;
        }
        let mut tx = self.db.begin().await.unwrap();
        let written = forum::write(tx.connection(), post, write).await;
        tx.commit().await.unwrap();
        written
    }
}
