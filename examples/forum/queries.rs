//! The forum's reads. Each says how to compute a result, and none says when to forget it.

use std::sync::Arc;

use flowstore::sql::{Derived, Index};
use flowstore::sqlx::{self, FromRow, Sqlite};
use flowstore::{Database, Reads, Result};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct User {
    name: String,
}

#[derive(Serialize, Deserialize)]
pub struct Post {
    pub id: i64,
    author_id: i64,
    slug: String,
    title: String,
}

#[derive(Serialize, Deserialize)]
pub struct Comment {
    post_id: i64,
    author_id: i64,
    body: String,
}

#[derive(Serialize, Deserialize)]
pub struct Like {
    pub post_id: i64,
    pub user_id: i64,
}

#[derive(Serialize)]
pub struct Profile {
    user: Arc<User>,
    titles: Vec<String>,
    likes_given: i64,
}

#[derive(Serialize, FromRow)]
pub struct Headline {
    slug: String,
    title: String,
    author: String,
    likes: i64,
}

#[derive(PartialEq, Serialize)]
pub struct Reply {
    author: Option<String>,
    body: String,
}

#[derive(Clone)]
pub struct Forum {
    pub db: Database<Sqlite>,
    pub comments: flowstore::sql::AdoptedStore<i64, Comment, Sqlite>,
    pub by_slug: Index<String, i64, Post>,
    pub profiles: Derived<i64, Option<Profile>>,
    pub front_page: Derived<(), Vec<Headline>>,
    pub threads: Derived<i64, Vec<Reply>>,
}

/// Plain SQL. It depends on the three tables that it reads, which suits one result that everybody shares.
async fn front_page(cx: Reads<Sqlite>, (): ()) -> Result<Vec<Headline>> {
    let best = "SELECT slug, title, name AS author, (SELECT count(*) FROM likes WHERE post_id = posts.id) AS likes
                FROM posts JOIN users ON users.id = author_id ORDER BY likes DESC, posts.id LIMIT 20";
    Ok(sqlx::query_as(best).fetch_all(&cx).await?)
}

impl Forum {
    pub async fn open(url: &str) -> Result<Self> {
        let db = Database::<Sqlite>::connect(url).await?;
        sqlx::raw_sql(include_str!("schema.sql")).execute(db.pool()).await?;
        let users = db.adopt::<i64, User>("users").open().await?;
        let posts = db.adopt::<i64, Post>("posts").open().await?;
        let comments = db.adopt::<i64, Comment>("comments").open().await?;
        let likes = db.adopt::<(i64, i64), Like>("likes").open().await?;

        // There is one profile for each user, so it depends only on that user's rows.
        let (people, by_author) = (users.clone(), posts.index::<i64>("author_id").open().await?);
        let likes_by_user = likes.index::<i64>("user_id").open().await?;
        let profiles = db.derive("profiles", move |cx, id: i64| async move {
            let Some(user) = cx.get(&people, &id).await? else { return Ok(None) };
            let titles = cx.find(&by_author, &id).await?.iter().map(|(_, post)| post.title.clone()).collect();
            cx.narrow(&likes_by_user, &id).await?;
            let likes_given =
                sqlx::query_scalar("SELECT count(*) FROM likes WHERE user_id = $1").bind(id).fetch_one(&cx).await?;
            Ok(Some(Profile { user, titles, likes_given }))
        });

        let by_post = comments.index::<i64>("post_id").open().await?;
        let threads = db.derive("threads", move |cx, post: i64| async move {
            let mut replies = Vec::new();
            for (_, comment) in cx.find(&by_post, &post).await?.iter() {
                let author = cx.get(&users, &comment.author_id).await?.map(|user| user.name.clone());
                replies.push(Reply { author, body: comment.body.clone() });
            }
            Ok(replies)
        });

        Ok(Self {
            by_slug: posts.index("slug").open().await?,
            profiles: profiles.open().await?,
            front_page: db.derive("front_page", front_page).open().await?,
            threads: threads.open().await?,
            comments,
            db,
        })
    }
}
