use std::sync::Arc;
use std::time::Duration;

use flowstore::sql::DatabaseOptions;
use flowstore::{Health, Reads, Result};
use futures::future::join_all;
use parking_lot::Mutex;

use super::{Blog, TOTAL, number, queries, until_cached};
use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, assert_mentions};

on_each_database!(
    a_table_that_is_not_adopted_is_named_and_a_swallowed_error_still_fails,
    writes_are_refused,
    reads_around_cx_fail_the_run,
    a_panic_or_a_hang_fails_its_own_readers_and_frees_its_connection,
    cx_is_useless_after_its_run,
    bad_settings_are_refused,
);

async fn a_table_that_is_not_adopted_is_named_and_a_swallowed_error_still_fails<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    place.shell("CREATE TABLE tags (id bigint PRIMARY KEY); CREATE VIEW all_tags AS SELECT * FROM tags");
    let careless =
        blog.db.derive("careless", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await.unwrap_or(-1)) });
    let careless = careless.open().await.unwrap();
    let count = "SELECT count(*) FROM all_tags";
    for (sql, table) in [("SELECT count(*) FROM flowstore_entries", "flowstore_entries"), (count, "tags")] {
        assert_eq!(number(&careless, sql).await, 0);
        assert_mentions(careless.status().last_error().cloned().map_or(Ok(()), Err), &[table, "flowstore track"]);
    }
    assert_mentions(careless.get("SELECT no_such_column FROM posts").await, &["no_such_column"]);
    assert_eq!((careless.stats().entries, careless.status().health()), (0, Health::Uncached));

    blog.db.adopt::<i64, serde_json::Value>("tags").install().await.unwrap();
    assert_eq!(number(&careless, count).await, 0);
    place.shell("INSERT INTO tags VALUES (1)");
    until_cached(&careless, count, 1).await;
}

async fn writes_are_refused<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let careless =
        blog.db.derive("careless", |cx, sql: String| async move { Ok(DB::number(&cx, &sql).await.unwrap_or(-1)) });
    let careless = careless.open().await.unwrap();
    let hidden = DB::pick(
        "WITH doomed AS (SELECT id FROM posts) DELETE FROM posts WHERE id IN doomed RETURNING id",
        "WITH gone AS (DELETE FROM posts RETURNING id) SELECT count(*) FROM gone",
    );
    for sql in ["DELETE FROM posts RETURNING id", "/* SELECT */ DROP TABLE posts", "COMMIT", "", hidden] {
        assert_mentions(careless.get(sql).await, &["careless", "read-only"]);
    }
    for sql in [
        "SELECT 1; DELETE FROM posts",
        "SELECT 1; COMMIT; DELETE FROM posts",
        "SELECT 1); DELETE FROM posts; SELECT (1",
    ] {
        assert_mentions(careless.get(sql).await, &["careless"]);
    }
    assert_eq!((careless.stats().entries, &*place.shell(TOTAL)), (0, "15"));
}

async fn reads_around_cx_fail_the_run<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let (users, by_author, other, db) =
        (blog.users.clone(), blog.by_author.clone(), queries(&blog.db).await, blog.db.clone());
    users.get(&1).await.unwrap();
    let around = blog.db.derive("around", move |_, way: u8| async move {
        match way {
            0 => drop(users.get(&1).await),
            1 => drop(users.get_many([&1]).await),
            2 => drop(users.get_cached(&1)),
            3 => drop(by_author.get_one(&2).await),
            4 => drop(other.get(TOTAL).await),
            // More than the pool has open, so that some are new.
            _ => drop(join_all((0..way).map(|_| db.pool().acquire())).await),
        }
        Ok(())
    });
    let around = around.open().await.unwrap();
    for way in 0..=6 {
        assert_mentions(around.get(&way).await, &["no dependency", "cx"]);
    }
}

async fn a_panic_or_a_hang_fails_its_own_readers_and_frees_its_connection<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let endless = DB::pick(
        "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n",
        "SELECT count(*) FROM pg_sleep(3600)",
    );
    let faulty = blog.db.derive("faulty", move |cx, (fault, _): (u8, u8)| async move {
        DB::number(&cx, TOTAL).await?;
        match fault {
            0 => panic!("on purpose"),
            1 => std::future::pending().await,
            _ => Ok(DB::number(&cx, endless).await?),
        }
    });
    let (faulty, sound) =
        (faulty.load_timeout(Duration::from_millis(500)).open().await.unwrap(), queries(&blog.db).await);
    assert_mentions(faulty.get(&(0, 0)).await, &["faulty", "panicked"]);
    for fault in [1, 2] {
        let keys = Vec::from_iter((0..20).map(|key| (fault, key)));
        sound.invalidate_all();
        let (hung, total) = tokio::join!(join_all(keys.iter().map(|key| faulty.get(key))), number(&sound, TOTAL));
        assert!(hung.into_iter().all(|read| read.unwrap_err().is_retryable()) && total == 15);
    }
    let whole_pool = tokio::time::timeout(PATIENCE, join_all((0..10).map(|_| blog.db.pool().acquire()))).await.unwrap();
    for connection in whole_pool {
        DB::run(&mut connection.unwrap(), "UPDATE posts SET score = 0").await.unwrap();
    }
    place.shell("DROP TABLE posts");
}

async fn cx_is_useless_after_its_run<DB: Engine>(place: Place<DB>) {
    let (blog, kept) = (Blog::create(&place).await, Arc::new(Mutex::new(None)));
    let keep = Arc::clone(&kept);
    let leaky = blog.db.derive("leaky", move |cx, (): ()| async move { Ok(keep.lock().replace(cx).is_none()) });
    assert!(*leaky.open().await.unwrap().get(&()).await.unwrap());
    let cx: Reads<DB> = kept.lock().take().unwrap();
    assert_mentions(cx.get(&blog.users, &1).await, &["after its run"]);
    assert!(DB::number(&cx, TOTAL).await.unwrap_err().to_string().contains("after its run"));
}

async fn bad_settings_are_refused<DB: Engine>(place: Place<DB>) {
    async fn nothing<DB: Engine>(_: Reads<DB>, (): ()) -> Result<()> {
        Ok(())
    }
    let db = place.connect().await;
    assert_mentions(db.derive("", nothing).open().await, &["name"]);
    assert_mentions(db.derive("a", nothing).load_timeout(Duration::ZERO).open().await, &["load_timeout"]);
    assert_mentions(db.derive("a", nothing).max_age(Duration::MAX).open().await, &["max_age"]);
    let db = place.connect_with(DatabaseOptions::new().change_log(false)).await;
    assert_mentions(db.derive("a", nothing).open().await, &["change log"]);
}
