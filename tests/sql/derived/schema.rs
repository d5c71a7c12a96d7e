//! Indexes and derived values follow DDL.

use flowstore::Health;

use super::{Blog, TOTAL, queries, until_cached};
use crate::place::{Engine, Place};
use crate::streams::eventually;

on_each_database!(
    an_index_names_its_lost_column_and_recovers,
    a_result_follows_a_rewrite_and_a_changed_view,
    a_table_that_loses_its_adoption_is_no_longer_cached,
);

async fn an_index_names_its_lost_column_and_recovers<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    place.shell("ALTER TABLE posts ADD topic bigint DEFAULT 7");
    let by_topic = blog.posts.index::<i64>("topic").open().await.unwrap();
    assert_eq!(by_topic.get(&7).await.unwrap().len(), 4);

    place.shell("ALTER TABLE posts RENAME topic TO theme; UPDATE posts SET theme = 8 WHERE id = 10");
    eventually(async || by_topic.get(&7).await.is_err_and(|error| error.to_string().contains("no column \"topic\"")))
        .await;
    assert_ne!(by_topic.status().health(), Health::Live);
    eventually(async || blog.by_author.get(&1).await.is_ok_and(|group| group.len() == 2)).await;

    place.shell("ALTER TABLE posts RENAME theme TO topic");
    eventually(async || by_topic.get(&7).await.is_ok_and(|group| group.len() == 3)).await;
    place.shell("UPDATE posts SET topic = 7");
    eventually(async || by_topic.get(&7).await.is_ok_and(|group| group.len() == 4)).await;
    assert_eq!(by_topic.status().health(), Health::Live);
}

async fn a_result_follows_a_rewrite_and_a_changed_view<DB: Engine>(place: Place<DB>) {
    let db = Blog::create(&place).await.db;
    place.shell("CREATE VIEW good AS SELECT * FROM posts WHERE score > 1");
    let (queries, good, any) = (queries(&db).await, "SELECT count(*) FROM good", "SELECT * FROM users ORDER BY id");
    until_cached(&queries, good, 3).await;
    place.shell("BEGIN; DROP VIEW good; CREATE VIEW good AS SELECT * FROM posts WHERE score > 4; COMMIT");
    until_cached(&queries, good, 1).await;

    until_cached(&queries, TOTAL, 15).await;
    place.shell(DB::pick(
        "DROP VIEW good; BEGIN; CREATE TABLE new (id bigint PRIMARY KEY, score bigint); INSERT INTO new SELECT id, score * 2 FROM posts;
         DROP TABLE posts; ALTER TABLE new RENAME TO posts; COMMIT",
        "DROP VIEW good; ALTER TABLE posts ALTER score TYPE bigint USING score * 2",
    ));
    until_cached(&queries, TOTAL, 30).await;

    // Its statement was prepared for fewer columns.
    until_cached(&queries, any, 1).await;
    place.shell("ALTER TABLE users ADD note text");
    for _ in 0..10 {
        queries.invalidate_all();
        assert_eq!(*queries.get(any).await.unwrap(), 1);
    }
}

async fn a_table_that_loses_its_adoption_is_no_longer_cached<DB: Engine>(place: Place<DB>) {
    let db = Blog::create(&place).await.db;
    let queries = queries(&db).await;
    until_cached(&queries, TOTAL, 15).await;
    place.connect().await.undo_adoption("posts").await.unwrap();
    eventually(async || *queries.get(TOTAL).await.unwrap() == 15 && queries.status().health() == Health::Uncached)
        .await;
    place.shell("DELETE FROM posts");
    assert_eq!(*queries.get(TOTAL).await.unwrap(), 0);
}
