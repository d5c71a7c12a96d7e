//! What a transaction reads from the caches, and what they hold once it has committed.

use crate::place::Engine;
use crate::plain_sql::PlainSql;
use crate::snapshots::items;

#[cfg(feature = "postgres")]
#[tokio::test]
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
