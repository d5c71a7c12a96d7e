//! The query cache and derived values on SQLite, against the bare query, for a small result and a large one.

use flowstore::sqlx::{self, Sqlite, query::QueryAs, sqlite::SqliteArguments};

use crate::adopted::run;
use crate::{compare, is_wanted, micros_each};

fn comments_on(post: i64) -> QueryAs<'static, Sqlite, (i64, String), SqliteArguments> {
    sqlx::query_as("SELECT c.id, name FROM comments c JOIN users u ON u.id = user_id WHERE post_id = $1").bind(post)
}

pub async fn all() {
    if !is_wanted("feature_") {
        return;
    }
    let (_folder, db) = crate::sqlite().await;
    // Each post has as many comments as its number says.
    let schema = "CREATE TABLE users (id INTEGER PRIMARY KEY, name TEXT);
        CREATE TABLE comments (id INTEGER PRIMARY KEY, post_id INTEGER, user_id INTEGER); CREATE INDEX by_post ON comments (post_id);
        WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 5010) INSERT INTO users SELECT i, 'user ' || i FROM n;
        INSERT INTO comments SELECT id, iif(id <= 10, 10, 5000), id FROM users";
    run(&db, schema).await;
    db.track(["users", "comments"]).await.unwrap();
    let cache = db.query_cache().open().await.unwrap();
    let derived = db.derive("comments", |cx, post| async move { Ok(comments_on(post).fetch_all(&cx).await?) });
    let derived = derived.open().await.unwrap();
    for post in [10, 5000] {
        let check = |rows: usize| assert_eq!(rows as i64, post);
        let bare =
            async || micros_each(20, async || check(comments_on(post).fetch_all(db.pool()).await.unwrap().len())).await;
        let read = async || check(cache.fetch_all(comments_on(post)).await.unwrap().len());
        let hits = async || micros_each(20_000, &read).await;
        let miss = async || {
            cache.invalidate_all();
            read().await;
            // A hit, so that its misses go on being cached.
            read().await;
        };
        let run = async || {
            derived.invalidate(&post);
            check(derived.get(&post).await.unwrap().len());
        };
        let (misses, runs) = (async || micros_each(20, &miss).await, async || micros_each(20, &run).await);
        compare(&format!("feature_sqlite_hit_vs_bare_{post}"), "µs", 5, hits, &bare).await;
        compare(&format!("feature_sqlite_miss_vs_bare_{post}"), "µs", 5, misses, &bare).await;
        compare(&format!("feature_sqlite_run_vs_bare_{post}"), "µs", 5, runs, &bare).await;
    }
}
