use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use serde::{Deserialize, Serialize};

use super::{Blog, Post, TABLES, post, settle};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions, eventually, next};

on_each_database!(
    a_group_follows_rows_that_join_change_and_leave,
    other_processes_commits_arrive,
    several_columns_and_get_one,
    a_column_that_the_value_lacks_can_be_indexed,
    values_match_as_in_sql,
    bad_columns_and_types_are_refused_at_open,
    capacity_counts_rows_and_a_larger_group_is_not_cached,
    a_watch_gives_only_lists_that_differ,
    a_bad_row_fails_its_own_group,
);

/// It never polls, so only the route of own commits can keep it right.
async fn deaf<DB: Engine>(place: &Place<DB>) -> Database<DB> {
    place.connect_with(DatabaseOptions::new().poll_interval(PATIENCE)).await
}

async fn a_group_follows_rows_that_join_change_and_leave<DB: Engine>(place: Place<DB>) {
    place.shell(TABLES);
    let blog = Blog::open(deaf(&place).await).await;
    let Blog { db, posts, by_author, .. } = &blog;
    assert_eq!((blog.keys_of(1).await, blog.keys_of(2).await, blog.keys_of(3).await), (vec![10, 11], vec![12], vec![]));

    let untouched = by_author.get(&2).await.unwrap();
    db.auto_commit().put(posts, &9, post(1, "z", 0)).await.unwrap();
    assert_eq!(blog.keys_of(1).await, [9, 10, 11]);
    db.auto_commit().put(posts, &9, post(1, "z", 5)).await.unwrap();
    assert_eq!(by_author.get(&1).await.unwrap().iter().next(), Some((&9, &post(1, "z", 5))));
    settle(db).await;
    assert!(Arc::ptr_eq(&untouched, &by_author.get(&2).await.unwrap()));

    blog.commit("INSERT INTO users VALUES (3, 'three'); UPDATE posts SET author = 3 WHERE id IN (10, 13)").await;
    assert_eq!((blog.keys_of(1).await, blog.keys_of(3).await), (vec![9, 11], vec![10, 13]));
    blog.commit("UPDATE posts SET author = NULL WHERE id = 9; UPDATE posts SET id = 20 WHERE id = 10").await;
    assert_eq!((blog.keys_of(1).await, blog.keys_of(3).await), (vec![11], vec![13, 20]));
    db.auto_commit().remove(&blog.users, &3).await.unwrap();
    assert!(blog.keys_of(3).await.is_empty());
}

async fn other_processes_commits_arrive<DB: Engine>(place: Place<DB>) {
    let (blog, other) = (Blog::create(&place).await, Blog::open(place.connect().await).await);
    assert_eq!(blog.keys_of(2).await, [12]);
    let receipt = other.db.auto_commit().put(&other.posts, &10, post(2, "a", 1)).await.unwrap();
    blog.by_author.wait_for(&receipt, PATIENCE).await.unwrap();
    assert_eq!(blog.keys_of(2).await, [10, 12]);

    place.shell("UPDATE posts SET author = 2");
    eventually(async || blog.keys_of(2).await == [10, 11, 12, 13]).await;
    place.shell(DB::pick("DELETE FROM posts", "TRUNCATE posts"));
    eventually(async || blog.keys_of(2).await.is_empty()).await;
}

async fn several_columns_and_get_one<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let by_both = blog.posts.index::<(i64, String)>(["author", "slug"]).open().await.unwrap();
    let one = async |author: i64, slug: &str| by_both.get_one(&(author, slug.to_owned())).await;
    assert_eq!(one(2, "a").await.unwrap().as_deref(), Some(&post(2, "a", 4)));
    assert_eq!(one(2, "it's\0").await.unwrap(), None);
    assert_eq!(one(2, "b").await.unwrap(), None);
    blog.commit("UPDATE posts SET author = 2 WHERE author = 1").await;
    assert_eq!(one(2, "b").await.unwrap().as_deref(), Some(&post(2, "b", 2)));
    assert_mentions(one(2, "a").await, &["posts(author, slug)", "2 rows"]);

    let nullable = blog.posts.index::<Option<i64>>("author").open().await.unwrap();
    assert_eq!((nullable.get(&None).await.unwrap().len(), nullable.get(&Some(2)).await.unwrap().len()), (0, 3));
}

async fn a_column_that_the_value_lacks_can_be_indexed<DB: Engine>(place: Place<DB>) {
    #[derive(Serialize, Deserialize)]
    struct Score {
        score: i64,
    }
    place.shell(TABLES);
    let db = place.connect().await;
    let by_slug = db.adopt::<i64, Score>("posts").open().await.unwrap().index::<String>("slug").open().await.unwrap();
    assert_eq!((by_slug.get("a").await.unwrap().len(), by_slug.get("b").await.unwrap().len()), (2, 1));
    place.shell("UPDATE posts SET slug = 'b' WHERE id = 13");
    eventually(async || by_slug.get("b").await.unwrap().len() == 2).await;
    assert_eq!(by_slug.stats().loads, 2);
}

async fn values_match_as_in_sql<DB: Engine>(place: Place<DB>) {
    let caseless = DB::pick("text COLLATE NOCASE", "citext");
    place.shell(&format!(
        "{} CREATE TABLE tags (id bigint PRIMARY KEY, name {caseless}, uses integer); INSERT INTO tags VALUES (1, 'Rust', 1), (2, 'rust', 1)",
        DB::pick("", "CREATE EXTENSION citext;")
    ));
    let db = place.connect().await;
    let tags = db.adopt::<i64, serde_json::Value>("tags").open().await.unwrap();
    let by_name = tags.index::<String>("name").open().await.unwrap();
    assert_eq!(by_name.get("rust").await.unwrap().iter().map(|(key, _)| *key).collect::<Vec<_>>(), [1, 2]);
    assert_eq!(by_name.get("RUST").await.unwrap().len(), 2);
    assert!(tags.index::<i64>("uses").open().await.unwrap().get(&i64::MAX).await.unwrap().is_empty());
}

async fn bad_columns_and_types_are_refused_at_open<DB: Engine>(place: Place<DB>) {
    let posts = Blog::create(&place).await.posts;
    assert_mentions(posts.index::<i64>("writer").open().await, &["no column \"writer\"", "author"]);
    assert_mentions(posts.index::<i64>("author; DROP TABLE posts").open().await, &["no column"]);
    assert_mentions(posts.index::<i64>("slug").open().await, &["slug"]);
    assert_mentions(posts.index::<String>("author").open().await, &["author"]);
    assert_mentions(posts.index::<i64>(["author", "slug"]).open().await, &["tuple"]);
    assert_mentions(posts.index::<(String, i64)>(["author", "slug"]).open().await, &["author"]);
    assert_mentions(posts.index::<(i64, i64)>(["author", "author"]).open().await, &["twice"]);
    assert_mentions(posts.index::<i64>([]).open().await, &["column"]);
    assert_mentions(posts.index::<i64>("author").max_capacity(0).open().await, &["max_capacity"]);
}

async fn capacity_counts_rows_and_a_larger_group_is_not_cached<DB: Engine>(place: Place<DB>) {
    place.shell(&format!(
        "{TABLES}; WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 10300)
         INSERT INTO posts SELECT i, 2, 'x', CASE WHEN i < 300 THEN 100 + i % 10 ELSE 0 END FROM n"
    ));
    let blog = Blog::open(place.connect().await).await;
    let by_score = blog.posts.index::<i64>("score").max_capacity(50).open().await.unwrap();
    for score in 100..110 {
        assert_eq!(by_score.get(&score).await.unwrap().len(), 20);
    }
    assert_eq!(by_score.stats().entries, 2);

    for (capacity, entries) in [(10_000, 0), (1_000_000, 1)] {
        let by_score = blog.posts.index::<i64>("score").max_capacity(capacity).open().await.unwrap();
        assert_eq!((by_score.get(&0).await.unwrap().len(), by_score.stats().entries), (10_001, entries));
    }
}

async fn a_watch_gives_only_lists_that_differ<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let mut watch = blog.by_author.watch(&2);
    assert_eq!(next(&mut watch).await.unwrap().len(), 1);
    blog.commit("UPDATE posts SET score = score").await;
    let after_its_read = async {
        settle(&blog.db).await;
        place.shell("UPDATE posts SET author = 2 WHERE id = 10");
    };
    assert_eq!(tokio::join!(next(&mut watch), after_its_read).0.unwrap().len(), 2);
    drop(blog);
    assert!(futures::StreamExt::next(&mut watch).await.is_none());
}

async fn a_bad_row_fails_its_own_group<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    blog.commit("UPDATE posts SET slug = NULL WHERE id = 12").await;
    let error = assert_mentions(blog.by_author.get(&2).await, &["key 12", "slug"]);
    assert!(error.is_undecodable());
    assert_eq!((blog.keys_of(1).await, blog.by_author.status().health()), (vec![10, 11], flowstore::Health::Live));
    blog.db.auto_commit().put(&blog.posts, &12, Post { slug: "mended".into(), ..post(2, "", 0) }).await.unwrap();
    assert_eq!(blog.keys_of(2).await, [12]);
}
