//! A change patches an index's groups, and costs no load.

use std::time::Duration;

use serde_json::Value;

use super::{Blog, Post, settle};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, eventually};

on_each_database!(
    rows_join_leave_and_change_with_no_load,
    a_large_group_is_loaded_once,
    commits_in_a_row_cost_no_load,
    a_row_joins_at_its_place_in_sqls_order,
    a_column_that_the_store_lacks_changes_no_group,
    missing_groups_are_loaded_by_one_statement,
    a_patched_group_still_expires_and_can_be_invalidated,
    a_writer_never_reads_an_older_change_of_its_row,
);

async fn rows_join_leave_and_change_with_no_load<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    settle(&blog.db).await;
    let scores = async |author| {
        Vec::from_iter(blog.by_author.get(&author).await.unwrap().iter().map(|(key, post)| (*key, post.score)))
    };
    assert_eq!((scores(1).await, scores(2).await), (vec![(10, 1), (11, 2)], vec![(12, 4)]));
    let writes = [
        ("INSERT INTO posts VALUES (9, 1, '', 0)", vec![(9, 0), (10, 1), (11, 2)], vec![(12, 4)]),
        ("UPDATE posts SET author = 2, score = 7 WHERE id = 10", vec![(9, 0), (11, 2)], vec![(10, 7), (12, 4)]),
        ("UPDATE posts SET id = 20, score = 3 WHERE id = 9", vec![(11, 2), (20, 3)], vec![(10, 7), (12, 4)]),
        ("UPDATE posts SET author = 3 - author WHERE id IN (11, 12)", vec![(12, 4), (20, 3)], vec![(10, 7), (11, 2)]),
        (
            "UPDATE posts SET author = NULL WHERE id = 12; DELETE FROM posts WHERE id = 20",
            vec![],
            vec![(10, 7), (11, 2)],
        ),
    ];
    for (number, (write, first, second)) in writes.into_iter().enumerate() {
        if number % 2 == 0 {
            place.shell(&format!("BEGIN; {write}; COMMIT"));
        } else {
            blog.commit(write).await;
        }
        blog.db.catch_up(PATIENCE).await.unwrap();
        assert!(blog.by_author.get_cached(&1).is_some() && blog.by_author.get_cached(&2).is_some(), "{write}");
        assert_eq!((scores(1).await, scores(2).await), (first, second), "{write}");
    }
    assert_eq!(blog.by_author.stats().loads, 2);
}

async fn commits_in_a_row_cost_no_load<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    settle(&blog.db).await;
    blog.by_author.get(&2).await.unwrap();
    for _ in 0..20 {
        blog.commit("UPDATE posts SET score = score + 1 WHERE id = 12").await;
    }
    blog.db.catch_up(PATIENCE).await.unwrap();
    let group = blog.by_author.get(&2).await.unwrap();
    assert_eq!((group.iter().next().unwrap().1.score, blog.by_author.stats().loads), (24, 1));
}

async fn a_large_group_is_loaded_once<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    place.shell(
        "WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 11098) INSERT INTO posts SELECT i, 2, '', 0 FROM n",
    );
    let index = blog.by_author.clone();
    let counts =
        blog.db.derive("counts", move |cx, author: i64| async move { Ok(cx.find(&index, &author).await?.len()) });
    let counts = counts.open().await.unwrap();
    for (write, expected) in [
        ("SELECT 1", 11_000),
        ("DELETE FROM posts WHERE id = 100", 10_999),
        ("UPDATE posts SET author = 2 WHERE id < 100", 11_002),
    ] {
        place.shell(write);
        blog.db.catch_up(PATIENCE).await.unwrap();
        assert_eq!((*counts.get(&2).await.unwrap(), blog.by_author.get(&2).await.unwrap().len()), (expected, expected));
    }
    assert_eq!(blog.by_author.stats().loads, 1);

    // A count goes on following a group that the index no longer keeps.
    blog.by_author.invalidate(&2);
    place.shell("DELETE FROM posts WHERE id = 101");
    blog.db.catch_up(PATIENCE).await.unwrap();
    assert_eq!(*counts.get(&2).await.unwrap(), 11_001);
}

async fn a_row_joins_at_its_place_in_sqls_order<DB: Engine>(place: Place<DB>) {
    let blind = DB::pick("text COLLATE NOCASE", "text COLLATE \"und-x-icu\"");
    for (table, key) in [("plain", "text"), ("blind", blind)] {
        place.shell(&format!(
            "CREATE TABLE {table} (n bigint, id {key}, grp bigint, PRIMARY KEY (n, id)); INSERT INTO {table} VALUES (2, 'a', 1), (2, 'c', 1)"
        ));
        let db = place.connect().await;
        let index =
            db.adopt::<(i64, String), Value>(table).open().await.unwrap().index::<i64>("grp").open().await.unwrap();
        index.get(&1).await.unwrap();
        place.shell(&format!("INSERT INTO {table} VALUES (2, 'B', 1), (10, 'A', 1), (-1, 'é', 1)"));
        db.catch_up(PATIENCE).await.unwrap();
        let keys = Vec::from_iter(index.get(&1).await.unwrap().iter().map(|((_, id), _)| id.clone())).join("\n");
        assert_eq!(keys, place.shell(&format!("SELECT id FROM {table} ORDER BY n, id")));
    }
}

async fn a_column_that_the_store_lacks_changes_no_group<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE posts (id bigint PRIMARY KEY, author bigint, seen bigint, slug text, score bigint); INSERT INTO posts VALUES (1, 1, 0, 'é\"', 0)");
    let db = place.connect().await;
    let _logs_every_column = db.adopt::<i64, Value>("posts").open().await.unwrap();
    let index = db.adopt::<i64, Post>("posts").open().await.unwrap().index::<i64>("author").open().await.unwrap();
    let before = index.get(&1).await.unwrap();
    place.shell("UPDATE posts SET seen = 1");
    db.catch_up(PATIENCE).await.unwrap();
    assert!(std::sync::Arc::ptr_eq(&before, &index.get(&1).await.unwrap()));
}

async fn missing_groups_are_loaded_by_one_statement<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let index = blog.posts.index::<(i64, String)>(["author", "slug"]).open().await.unwrap();
    // The statement also finds (1, "a"), which was not asked for.
    let values = [(1, "b"), (2, "a"), (7, "a"), (1, "b")].map(|(author, slug)| (author, slug.to_owned()));
    for _ in 0..2 {
        let groups = index.get_many(&values).await.unwrap();
        let keys = Vec::from_iter(groups.iter().map(|group| Vec::from_iter(group.iter().map(|(key, _)| *key))));
        assert_eq!((keys, index.stats().loads), (vec![vec![11], vec![12], vec![], vec![11]], 1));
    }
    place.shell("UPDATE posts SET slug = 'b' WHERE id = 10");
    blog.db.catch_up(PATIENCE).await.unwrap();
    assert_eq!((index.get(&values[0]).await.unwrap().len(), index.stats().loads), (2, 1));
}

async fn a_patched_group_still_expires_and_can_be_invalidated<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let brief = blog.posts.index::<i64>("author").max_age(Duration::from_millis(300)).open().await.unwrap();
    eventually(async || {
        blog.commit("UPDATE posts SET score = score + 1 WHERE id = 10").await;
        brief.get(&1).await.is_ok() && brief.stats().loads > 1
    })
    .await;

    settle(&blog.db).await;
    let held = blog.by_author.get(&1).await.unwrap();
    blog.by_author.invalidate(&1);
    assert_eq!((blog.by_author.get(&1).await.unwrap(), blog.by_author.stats().loads), (held, 2));
}

async fn a_writer_never_reads_an_older_change_of_its_row<DB: Engine>(place: Place<DB>) {
    let (blog, other) = (Blog::create(&place).await, Blog::open(place.connect().await).await);
    for _ in 0..30 {
        blog.keys_of(2).await;
        other.commit("UPDATE posts SET author = 2 WHERE id = 13").await;
        blog.commit("UPDATE posts SET author = NULL WHERE id = 13").await;
        for _ in 0..3 {
            assert_eq!(blog.keys_of(2).await, [12]);
            tokio::task::yield_now().await;
        }
    }
}
