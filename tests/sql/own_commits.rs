//! What a transaction reads from the caches, and what they hold once it has committed.

use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Sqlite;
use flowstore::{Database, Error};

use crate::log::stopped;
use crate::place::{Engine, Place, get, put, with_numbers};
use crate::plain_sql::PlainSql;
use crate::snapshots::{Item, items};
use crate::streams::assert_mentions;

on_each_database!(a_write_that_the_callers_own_savepoint_undid_is_not_published);

async fn a_write_that_the_callers_own_savepoint_undid_is_not_published<DB: Engine>(place: Place<DB>) {
    for change_log in [true, false] {
        let (db, numbers) = with_numbers(place.connect_with(DatabaseOptions::new().change_log(change_log)).await).await;
        put(&db, &numbers, "a", 1).await;
        for ending in ["ROLLBACK TO mine", "ROLLBACK; BEGIN"] {
            let mut tx = db.begin().await.unwrap();
            DB::run(tx.connection(), "SAVEPOINT mine").await.unwrap();
            numbers.put(&mut tx, "a", 2).await.unwrap();
            DB::run(tx.connection(), ending).await.unwrap();
            // On SQLite this draws the version of the write that was undone.
            numbers.put(&mut tx, "b", 2).await.unwrap();
            assert_mentions(tx.commit().await, &["numbers", "\"a\"", "undone", "savepoint"]);
            assert_eq!((get(&numbers, "a").await, get(&numbers, "b").await), (Some(1), None));
        }

        let mut tx = db.begin().await.unwrap();
        numbers.put(&mut tx, "a", 3).await.unwrap();
        let undone = tx.savepoint(async |tx| numbers.put(tx, "a", 4).await.and(Err::<(), _>(Error::other("no")))).await;
        DB::run(tx.connection(), "SAVEPOINT mine; ROLLBACK TO mine").await.unwrap();
        tx.commit().await.unwrap();
        assert_eq!((undone.is_err(), get(&numbers, "a").await), (true, Some(3)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn with_sqlites_write_lock_held_a_plain_get_is_current() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let open = async || {
        let (db, numbers) = with_numbers(place.connect_with(stopped()).await).await;
        let adopted = db.adopt::<i64, Item>("items").max_staleness(crate::streams::PATIENCE).open().await.unwrap();
        let total = |cx, ()| async move { Ok(Sqlite::number(&cx, "SELECT sum(n) FROM items").await?) };
        (db.derive("total", total).open().await.unwrap(), db, numbers, adopted)
    };
    let processes = [open().await, open().await];
    for (turn, (total, db, numbers, adopted)) in (0..20).zip(processes.iter().cycle()) {
        let add_one = async |db: &Database<Sqlite>| {
            let mut tx = db.begin().await?;
            let (count, n) = (get(numbers, "count").await.unwrap_or(0), adopted.get(&1).await?.unwrap().n);
            assert_eq!((count, n, *total.get(&()).await?), (turn, turn + 1, turn + 1));
            numbers.put(&mut tx, "count", count + 1).await?;
            adopted.put(&mut tx, &1, Item { n: n + 1 }).await?;
            tx.commit().await
        };
        add_one(db).await.unwrap();
        total.get(&()).await.unwrap();
    }
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread")]
async fn what_a_deferred_trigger_wrote_is_cached_when_the_commit_returns() {
    use flowstore::sqlx::Postgres;

    let place = Postgres::place();
    let (db, totals) = items(&place, 1).await;
    place.shell(
        "CREATE TABLE orders (n bigint);
         CREATE FUNCTION add_up() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN UPDATE items SET n = n + NEW.n; RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER later AFTER INSERT ON orders INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION add_up()",
    );
    for total in 1..5 {
        assert_eq!(totals.get(&1).await.unwrap().unwrap().n, total);
        let mut tx = db.begin().await.unwrap();
        Postgres::run(tx.connection(), "INSERT INTO orders VALUES (1)").await.unwrap();
        let receipt = tx.commit().await.unwrap();
        assert_eq!(totals.get(&1).await.unwrap().unwrap().n, total + 1);
        assert!(totals.version_in(&receipt, &1).is_some(), "the log brought it, and not the commit");
    }
}
