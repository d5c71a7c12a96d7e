//! A function that reads only stores and indexes runs on what they hold, and its result is still one state of the database.

use std::sync::Arc;

use flowstore::sql::Derived;
use tokio::sync::{Semaphore, mpsc};

use super::{Blog, TOTAL, settle};
use crate::place::{Engine, Place};
use crate::streams::PATIENCE;

on_each_database!(
    a_page_is_joined_again_with_no_load_and_no_connection,
    a_cold_page_takes_one_statement_for_each_table,
    a_commit_between_two_reads_tears_no_result,
    a_load_that_is_ahead_of_the_log_tears_no_result,
    a_snapshot_reads_many_keys_and_groups_too,
);

/// Each author's name and total score.
async fn pages<DB: Engine>(blog: &Blog<DB>) -> Derived<Vec<i64>, Vec<(String, i64)>> {
    let (users, by_author) = (blog.users.clone(), blog.by_author.clone());
    let pages = blog.db.derive("pages", move |cx, authors: Vec<i64>| async move {
        let (names, posts) = (cx.get_many(&users, &authors).await?, cx.find_many(&by_author, &authors).await?);
        let names = names.iter().map(|user| user.as_ref().map_or_else(String::new, |user| user.name.clone()));
        Ok(names.zip(posts.iter().map(|posts| posts.iter().map(|(_, post)| post.score).sum())).collect())
    });
    pages.open().await.unwrap()
}

fn page(first: i64, second: i64) -> [(String, i64); 2] {
    [("one".into(), first), ("two".into(), second)]
}

async fn a_page_is_joined_again_with_no_load_and_no_connection<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let pages = pages(&blog).await;
    assert_eq!(*pages.get(&vec![1, 2]).await.unwrap(), page(3, 4));
    let mut every_connection = Vec::new();
    for _ in 0..blog.db.pool().options().get_max_connections() {
        every_connection.push(blog.db.pool().acquire().await.unwrap());
    }
    place.shell("UPDATE posts SET author = 2 WHERE id = 10");
    blog.db.catch_up(PATIENCE).await.unwrap();
    assert_eq!(*pages.get(&vec![1, 2]).await.unwrap(), page(2, 5));
}

async fn a_cold_page_takes_one_statement_for_each_table<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let found = pages(&blog).await.get(&Vec::from_iter(1..=20)).await.unwrap();
    assert_eq!((&found[..2], found.len()), (&page(3, 4)[..], 20));
    assert_eq!((blog.users.stats().loads, blog.by_author.stats().loads), (1, 1));
}

/// Reads one author's scores, and then the other's. Each attempt says when it is between the two, and waits for a permit.
/// The two always add up to 7, or it panics.
struct Gated {
    sums: Derived<(), (i64, i64)>,
    is_between: mpsc::UnboundedReceiver<()>,
    permits: Arc<Semaphore>,
}

impl Gated {
    async fn open<DB: Engine>(blog: &Blog<DB>) -> Self {
        let ((tell, is_between), permits) = (mpsc::unbounded_channel(), Arc::new(Semaphore::new(0)));
        let (gate, by_author) = (Arc::clone(&permits), blog.by_author.clone());
        let sums = blog.db.derive("sums", move |cx, (): ()| async move {
            let first = cx.find(&by_author, &1).await?.iter().map(|(_, post)| post.score).sum();
            tell.send(()).unwrap();
            drop(gate.acquire().await.unwrap());
            let second = cx.find(&by_author, &2).await?.iter().map(|(_, post)| post.score).sum();
            assert_eq!(first + second, 7);
            Ok((first, second))
        });
        Self { sums: sums.open().await.unwrap(), is_between, permits }
    }

    async fn read_around(&mut self, between: impl Future<Output = ()>) -> (i64, i64) {
        let (read, ()) = tokio::join!(self.sums.get(&()), async {
            self.is_between.recv().await.unwrap();
            between.await;
            self.permits.add_permits(1);
        });
        *read.unwrap()
    }
}

const MOVE: &str = "UPDATE posts SET author = 2 WHERE id = 10";

async fn a_commit_between_two_reads_tears_no_result<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let mut gated = Gated::open(&blog).await;
    blog.by_author.get_many([1, 2]).await.unwrap();
    settle(&blog.db).await;
    let read = gated.read_around(async {
        place.shell(MOVE);
        blog.db.catch_up(PATIENCE).await.unwrap();
    });
    assert!([(3, 4), (2, 5)].contains(&read.await));
    assert_eq!(*gated.sums.get(&()).await.unwrap(), (2, 5));
}

async fn a_load_that_is_ahead_of_the_log_tears_no_result<DB: Engine>(place: Place<DB>) {
    place.shell(super::TABLES);
    // It reads the log only when it is asked to.
    let options = flowstore::sql::DatabaseOptions::new().poll_interval(PATIENCE);
    let blog = Blog::open(place.connect_with(options).await).await;
    let mut gated = Gated::open(&blog).await;
    blog.keys_of(1).await;
    settle(&blog.db).await;
    assert!([(3, 4), (2, 5)].contains(&gated.read_around(async { drop(place.shell(MOVE)) }).await));
}

async fn a_snapshot_reads_many_keys_and_groups_too<DB: Engine>(place: Place<DB>) {
    let blog = Blog::create(&place).await;
    let (db, numbers) = crate::place::with_numbers(blog.db.clone()).await;
    crate::place::put(&db, &numbers, "a", 1).await;
    let (users, by_author) = (blog.users.clone(), blog.by_author.clone());
    let mixed = db.derive("mixed", move |cx, (): ()| async move {
        let total = DB::number(&cx, TOTAL).await?;
        let users = Vec::from_iter(cx.get_many(&users, [2, 3, 2]).await?.iter().map(Option::is_some));
        let sizes = Vec::from_iter(cx.find_many(&by_author, [1, 3, 2]).await?.iter().map(|posts| posts.len()));
        let numbers = cx.get_many(&numbers, ["b", "a", "a"].map(String::from)).await?;
        Ok((total, users, sizes, Vec::from_iter(numbers.iter().map(|number| number.as_deref().copied()))))
    });
    let mixed = mixed.open().await.unwrap();
    assert_eq!(
        *mixed.get(&()).await.unwrap(),
        (15, vec![true, false, true], vec![2, 0, 1], vec![None, Some(1), Some(1)])
    );
    blog.commit("INSERT INTO users VALUES (3, '')").await;
    assert_eq!(mixed.get(&()).await.unwrap().1, [true; 3]);
}
