//! What only SQLite has, and sqlx's own ways to query.

use flowstore::sqlx::{self, Row, Sqlite};
use futures::{TryFutureExt, TryStreamExt};

use super::{Blog, number, queries};
use crate::place::Engine;
use crate::streams::assert_mentions;

struct Title {
    id: i64,
    slug: String,
}

/// As a service would have written it before it had a cache.
async fn best(executor: impl sqlx::SqliteExecutor<'_>, author: i64) -> sqlx::Result<Title> {
    sqlx::query_as!(
        Title,
        r#"SELECT id AS "id!", slug AS "slug!" FROM posts WHERE author = ? ORDER BY score DESC"#,
        author
    )
    .fetch_one(executor)
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn macros_streams_and_joined_futures_work() {
    let place = Sqlite::place();
    let blog = Blog::create(&place).await;
    let users = blog.users.clone();
    let pages = blog.db.derive("pages", move |cx, author: i64| async move {
        let (Title { id, slug }, user) = tokio::try_join!(best(&cx, author).err_into(), cx.get(&users, &author))?;
        let (mut rows, mut posts) = (sqlx::query("SELECT id FROM users").fetch(&cx), 0);
        while let Some(row) = rows.try_next().await? {
            let count = sqlx::query_scalar::<_, i64>("SELECT count(*) FROM posts WHERE author = ?");
            posts += count.bind(row.get::<i64, _>(0)).fetch_one(&cx).await?;
        }
        Ok(format!("{id} {slug} {} {posts}", user.unwrap().name))
    });
    let pages = pages.open().await.unwrap();
    assert_eq!(*pages.get(&1).await.unwrap(), "11 b one 3");
    blog.commit("UPDATE posts SET author = 1").await;
    assert_eq!(*pages.get(&1).await.unwrap(), "13 c one 4");
}

#[tokio::test(flavor = "multi_thread")]
async fn only_tables_that_can_be_followed_are_cached() {
    let place = Sqlite::place();
    let blog = Blog::create(&place).await;
    place.shell("CREATE VIRTUAL TABLE words USING fts5 (text)");
    let queries = queries(&blog.db).await;
    assert_eq!(
        number(&queries, "SELECT count(*) FROM json_each('[10, 11, 99]') JOIN posts ON posts.id = value").await,
        2
    );
    assert_eq!(number(&queries, "SELECT length('; DELETE FROM posts; --') -- a; b").await, 23);
    for (table, cause) in [("words", "virtual table"), ("sqlite_schema WHERE name = ''", "sqlite_schema")] {
        assert_eq!((number(&queries, &format!("SELECT count(*) FROM {table}")).await, queries.stats().entries), (0, 2));
        assert_mentions(queries.status().last_error().cloned().map_or(Ok(()), Err), &[cause]);
    }
}
