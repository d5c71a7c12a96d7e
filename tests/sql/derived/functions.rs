use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};
use std::time::Duration;

use flowstore::sql::Derived;
use flowstore::{Error, Health, TxContext, WhenStale};

use super::{Blog, TABLES, TOTAL, User, number, post, queries, settle, until_cached};
use crate::place::{Engine, Place, put};
use crate::streams::{PATIENCE, assert_mentions, eventually, next};

on_each_database!(
    a_result_is_dropped_only_for_what_it_read,
    sql_depends_on_the_tables_behind_it,
    a_table_need_not_be_open_and_any_column_counts,
    managed_stores_are_read_by_key,
    verify_finds_a_read_that_went_around_cx,
    a_watch_is_a_live_query,
    invalidate_and_max_age_cover_what_is_outside,
    a_stale_feed_is_handled_as_for_stores,
    a_result_of_many_keys_depends_on_their_table,
    a_restore_drops_everything,
);

/// Whether the commit made the value run again.
async fn reruns<V: Send + Sync + 'static, DB: Engine>(blog: &Blog<DB>, derived: &Derived<i64, V>, sql: &str) -> bool {
    let before = derived.get(&1).await.unwrap();
    blog.commit(sql).await;
    let at_once = derived.get(&1).await.unwrap();
    settle(&blog.db).await;
    assert!(Arc::ptr_eq(&at_once, &derived.get(&1).await.unwrap()), "the log's copy of {sql} dropped it again");
    !Arc::ptr_eq(&before, &at_once)
}

async fn a_result_is_dropped_only_for_what_it_read<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let (users, by_author) = (blog.users.clone(), blog.by_author.clone());
    let profiles = blog.db.derive("profiles", move |cx, id: i64| async move {
        Ok((cx.get(&users, &id).await?.map(|user| user.name.clone()), cx.find(&by_author, &id).await?.len()))
    });
    let counts = blog.db.derive("counts", move |cx, id: i64| async move {
        Ok(DB::number(&cx, &format!("SELECT count(*) FROM posts WHERE author = {id}")).await?)
    });
    let (profiles, counts) = (profiles.open().await.unwrap(), counts.open().await.unwrap());

    for (sql, hits_profile, hits_count) in [
        ("UPDATE users SET name = name || '!' WHERE id = 2", false, false),
        ("UPDATE users SET name = name || '!' WHERE id = 1", true, false),
        ("UPDATE posts SET score = score + 1 WHERE author = 2", false, false),
        ("INSERT INTO posts SELECT max(id) + 1, 2, '', 0 FROM posts", false, false),
        ("INSERT INTO posts SELECT max(id) + 1, 1, '', 0 FROM posts", true, true),
        ("UPDATE posts SET author = 2 WHERE id = (SELECT min(id) FROM posts WHERE author = 1)", true, true),
    ] {
        assert_eq!(
            (reruns(&blog, &profiles, sql).await, reruns(&blog, &counts, sql).await),
            (hits_profile, hits_count),
            "{sql}"
        );
    }
    assert_eq!((&*profiles.get(&1).await.unwrap(), *counts.get(&1).await.unwrap()), (&(Some("one!!".into()), 2), 2));
}

async fn sql_depends_on_the_tables_behind_it<DB: Engine>(place: Place<DB>) {
    place.shell(&format!(
        "{TABLES}; CREATE VIEW good AS SELECT * FROM posts WHERE score > 1; CREATE INDEX scores ON posts (score)"
    ));
    let blog = Blog::open(place.connect().await).await;
    let queries = queries(&blog.db).await;
    let counts = [
        "SELECT count(*) FROM posts WHERE score > 1",
        "SELECT count(*) FROM good;",
        "/* a comment */ WITH g AS (SELECT id FROM good) SELECT count(*) FROM g -- and another",
        "SELECT (SELECT count(*) FROM posts p LEFT JOIN users u ON u.id = p.author WHERE score > 1)",
    ];
    for (added, sql) in (0..).zip(counts) {
        until_cached(&queries, sql, 3 + added).await;
        blog.db.auto_commit().put(&blog.posts, &(20 + added), post(1, "", 9)).await.unwrap();
        assert_eq!(number(&queries, sql).await, 4 + added, "{sql}");
    }

    let before = queries.get(TOTAL).await.unwrap();
    blog.db.auto_commit().put(&blog.users, &3, User { name: "three".into() }).await.unwrap();
    settle(&blog.db).await;
    assert!(Arc::ptr_eq(&before, &queries.get(TOTAL).await.unwrap()));
}

async fn a_table_need_not_be_open_and_any_column_counts<DB: Engine>(place: Place<DB>) {
    place.shell(TABLES);
    place.connect().await.adopt::<i64, serde_json::Value>("posts").columns(["slug"]).install().await.unwrap();
    let db = place.connect().await;
    let queries = queries(&db).await;
    until_cached(&queries, TOTAL, 15).await;

    let raise = "UPDATE posts SET score = score + 1";
    for (tx, expected) in [(true, 19), (false, 23)] {
        let mut tx = if tx { db.begin().await.unwrap() } else { TxContext::new(db.pool().begin().await.unwrap()) };
        DB::run(tx.connection(), raise).await.unwrap();
        assert_eq!(number(&queries, TOTAL).await, expected - 4);
        tx.commit().await.unwrap();
        assert_eq!(number(&queries, TOTAL).await, expected);
    }
    place.shell(raise);
    until_cached(&queries, TOTAL, 27).await;
}

async fn managed_stores_are_read_by_key<DB: Engine>(place: Place<DB>) {
    let ((db, numbers), (other_db, other)) = (place.numbers().await, place.numbers().await);
    let store = numbers.clone();
    let doubled =
        db.derive("doubled", move |cx, key: String| async move { Ok(cx.get(&store, &key).await?.map(|n| *n * 2)) });
    let doubled = doubled.open().await.unwrap();
    assert_eq!(*doubled.get("a").await.unwrap(), None);
    put(&db, &numbers, "a", 1).await;
    settle(&db).await;
    let first = doubled.get("a").await.unwrap();
    assert_eq!(*first, Some(2));

    let mut tx = db.begin().await.unwrap();
    numbers.put(&mut tx, "b", 1).await.unwrap();
    let undone = tx.savepoint(async |tx| numbers.put(tx, "a", 9).await.and(Err::<(), _>(Error::other("undo")))).await;
    assert_mentions(undone, &["undo"]);
    tx.commit().await.unwrap();
    assert!(Arc::ptr_eq(&first, &doubled.get("a").await.unwrap()));

    doubled.wait_for(&put(&other_db, &other, "a", 2).await, PATIENCE).await.unwrap();
    assert_eq!(*doubled.get("a").await.unwrap(), Some(4));

    let foreign = db.derive("foreign", move |cx, (): ()| async move { cx.get(&other, "a").await });
    assert_mentions(foreign.open().await.unwrap().get(&()).await, &["another `Database`"]);
}

async fn verify_finds_a_read_that_went_around_cx<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let (users, pool) = (blog.users.clone(), place.connect().await.pool().clone());
    let totals = blog.db.derive("totals", move |cx, id: i64| async move {
        cx.get(&users, &id).await?;
        Ok(DB::run(&mut *pool.acquire().await?, TOTAL).await?[0][0])
    });
    let totals = totals.open().await.unwrap();
    assert_eq!(*totals.get(&1).await.unwrap(), 15);
    let clean = totals.verify(10).await.unwrap();
    assert_eq!((clean.checked(), clean.stale()), (1, &[][..]));

    blog.commit("DELETE FROM posts WHERE author = 2").await;
    assert_eq!(totals.verify(10).await.unwrap().stale(), [1]);
    assert_eq!((*totals.get(&1).await.unwrap(), totals.stats().repairs), (11, 1));
}

async fn a_watch_is_a_live_query<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let totals = blog.db.derive("totals", |cx, (): ()| async move {
        let total = DB::number(&cx, TOTAL).await?;
        if total < 0 { Err(Error::other("below zero")) } else { Ok(total) }
    });
    let totals = totals.max_capacity(1).open().await.unwrap();
    let mut watch = totals.watch(&());
    assert_eq!(*next(&mut watch).await.unwrap(), 15);
    place.shell("UPDATE posts SET score = 3 - score WHERE id IN (10, 11)");
    let after_its_run = async {
        eventually(async || totals.stats().loads > 1).await;
        place.shell("UPDATE posts SET score = -1");
    };
    assert_mentions(tokio::join!(next(&mut watch), after_its_run).0, &["totals", "below zero"]);
    assert_eq!(totals.status().health(), Health::Live);
    place.shell("UPDATE posts SET score = 1");
    assert_eq!(*next(&mut watch).await.unwrap(), 4);
}

async fn invalidate_and_max_age_cover_what_is_outside<DB: Engine>(place: Place<DB>) {
    let (db, outside) = (place.connect().await, Arc::new(AtomicI64::new(0)));
    let read = move |_, _: u8| async move { Ok(outside.fetch_add(1, SeqCst)) };
    let kept = db.derive("kept", read.clone()).max_age(60 * PATIENCE).open().await.unwrap();
    let both = async || (*kept.get(&0).await.unwrap(), *kept.get(&1).await.unwrap());
    assert_eq!((both().await, both().await), ((0, 1), (0, 1)));
    kept.invalidate(&1);
    assert_eq!(both().await, (0, 2));
    kept.invalidate_all();
    assert_eq!(both().await, (3, 4));
    let stats = kept.stats();
    assert_eq!((stats.entries, stats.hits, stats.misses, stats.loads), (2, 3, 5, 5));

    let aging = db.derive("aging", read).max_age(Duration::from_millis(20)).open().await.unwrap();
    let mut watch = aging.watch(&0);
    assert_eq!((*next(&mut watch).await.unwrap(), *next(&mut watch).await.unwrap()), (5, 6));
}

async fn a_stale_feed_is_handled_as_for_stores<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let mut totals = Vec::new();
    for policy in [WhenStale::ReadThrough, WhenStale::Serve, WhenStale::Fail] {
        let total = blog.db.derive("total", |cx, (): ()| async move { Ok(DB::number(&cx, TOTAL).await?) });
        totals.push(total.when_stale(policy).open().await.unwrap());
    }
    for total in &totals {
        assert_eq!(*total.get(&()).await.unwrap(), 15);
    }
    blog.db.shutdown().await;
    place.shell("DELETE FROM posts");
    assert_eq!((*totals[0].get(&()).await.unwrap(), *totals[1].get(&()).await.unwrap()), (0, 15));
    assert!(assert_mentions(totals[2].get(&()).await, &["total", "stale"]).is_retryable());
    assert_eq!(totals[0].status().health(), Health::Ended);
}

async fn a_result_of_many_keys_depends_on_their_table<DB: Engine>(place: Place<DB>) {
    place.shell(&format!(
        "{TABLES}; WITH RECURSIVE n (i) AS (SELECT 100 UNION ALL SELECT i + 1 FROM n WHERE i < 10100) INSERT INTO posts SELECT i, 1, '', 0 FROM n"
    ));
    let blog = Blog::open(place.connect().await).await;
    let posts = blog.posts.clone();
    let sizes =
        blog.db.derive("sizes", move |cx, _: i64| async move { Ok(cx.get_many(&posts, 100..=10_100).await?.len()) });
    let sizes = sizes.open().await.unwrap();
    assert!(reruns(&blog, &sizes, "UPDATE posts SET score = 5 WHERE id = 12").await);
    assert!(!reruns(&blog, &sizes, "UPDATE users SET name = ''").await);
}

async fn a_restore_drops_everything<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let queries = queries(&blog.db).await;
    DB::back_up(&place);
    blog.commit("DELETE FROM posts").await;
    until_cached(&queries, TOTAL, 0).await;
    assert!(blog.keys_of(1).await.is_empty());
    DB::restore(&place);
    until_cached(&queries, TOTAL, 15).await;
    eventually(async || blog.by_author.get(&1).await.is_ok_and(|group| group.len() == 2)).await;
}
