//! What a PostgreSQL table's writers could notice of the triggers.

use flowstore::sqlx::Postgres;
use serde_json::{Value, json};

use super::ITEMS;
use super::owner::adopt;
use crate::place::Engine;
use crate::plain_sql::PlainSql;
use crate::streams::next_commit;
use crate::tenants::new_role;

#[tokio::test(flavor = "multi_thread")]
async fn a_key_may_be_a_domain_over_an_enum() {
    let place = Postgres::place();
    place.shell(
        "CREATE TYPE mood AS ENUM ('calm', 'wild'); CREATE DOMAIN temper AS mood; CREATE TABLE t (id temper PRIMARY KEY, n int)",
    );
    let db = place.connect().await;
    let store = db.adopt::<String, Value>("t").open().await.unwrap();
    let mut events = store.subscribe();
    place.shell("INSERT INTO t VALUES ('calm', 1)");
    let row = json!({"id": "calm", "n": 1});
    assert_eq!(next_commit(&mut events).await, [("calm".into(), Some(row.clone()))]);
    store.invalidate_all();
    assert_eq!(store.get("calm").await.unwrap().as_deref(), Some(&row));
    assert_eq!(store.get("no such label").await.unwrap(), None);

    let mut tx = db.begin().await.unwrap();
    assert!(store.get_for_update(&mut tx, "calm").await.unwrap().is_some());
    store.put_all(&mut tx, ["calm", "wild"].map(|key| (key.into(), json!({"n": 2})))).await.unwrap();
    store.remove_all(&mut tx, ["calm".into(), "wild".into()]).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT count(*) FROM t"), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn serializable_transactions_on_rows_far_apart_do_not_conflict() {
    let place = Postgres::place();
    // Filled before it is adopted. Our tables then stay within one page, where any read of them would conflict.
    place.shell(&format!("{ITEMS}; INSERT INTO items SELECT n, '', 0 FROM generate_series(1, 5000) n; ANALYZE items"));
    let db = place.connect().await;
    let store = db.adopt::<i64, super::Item>("items").open().await.unwrap();
    for (qty, through_store) in (0..20).zip([false, true].into_iter().cycle()) {
        let mut pair = Vec::new();
        for id in [10, 4000] {
            let tx = db.pool().begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
            pair.push((id, flowstore::TxContext::new(tx)));
        }
        // Each step of one comes between two of the other's.
        for step in 0..3 {
            for (id, tx) in &mut pair {
                let statement = [
                    format!("UPDATE items SET qty = {qty} WHERE id = {id}"),
                    format!("DELETE FROM items WHERE id = {id}"),
                    format!("INSERT INTO items VALUES ({id}, '', {qty})"),
                ];
                match (through_store, step) {
                    (false, _) => drop(Postgres::run(tx.connection(), &statement[step]).await.unwrap()),
                    (true, 1) => drop(store.remove(tx, id).await.unwrap()),
                    (true, _) => drop(store.put(tx, id, super::item("", qty)).await.unwrap()),
                }
            }
        }
        for (_, tx) in pair {
            tx.commit().await.unwrap();
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn lastval_is_the_rows_id() {
    for old_values in [false, true] {
        let place = Postgres::place();
        let (writer, as_writer) = new_role(&place);
        place.shell(&format!(
            "CREATE TABLE items (id serial PRIMARY KEY); SELECT setval('items_id_seq', 500); GRANT ALL ON items, items_id_seq TO {writer}"
        ));
        adopt(&place, old_values).await;
        assert_eq!(as_writer.shell("INSERT INTO items DEFAULT VALUES; SELECT lastval()"), "501");
        assert_eq!(
            place.shell("SELECT last_value FROM flowstore_lastval"),
            "0",
            "the id must not stay for others to read"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_write_takes_no_subtransaction_id() {
    let place = Postgres::place();
    place.shell(ITEMS);
    adopt(&place, true).await;
    place.shell("INSERT INTO items (id) SELECT generate_series(1, 100)");
    assert_eq!(place.shell("SELECT count(DISTINCT xmin::text) FROM flowstore_log WHERE key IS NOT NULL"), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn what_postgres_makes_impossible() {
    let place = Postgres::place();
    place.shell(ITEMS);
    adopt(&place, false).await;
    // On the bare table this is an error, and nothing makes `lastval()` undefined again.
    place.shell("INSERT INTO items (id) VALUES (2); SELECT lastval()");
}

#[tokio::test(flavor = "multi_thread")]
async fn an_update_reaches_a_foreign_child() {
    let place = Postgres::place();
    place.shell(ITEMS);
    adopt(&place, false).await;
    place.shell(&format!(
        "CREATE EXTENSION postgres_fdw; CREATE TABLE far (LIKE items); INSERT INTO far (id) VALUES (1);
         CREATE SERVER here FOREIGN DATA WRAPPER postgres_fdw OPTIONS (host '127.0.0.1', port '{}', dbname '{}', sslmode 'disable');
         CREATE USER MAPPING FOR postgres SERVER here OPTIONS (user 'postgres');
         CREATE FOREIGN TABLE child () INHERITS (items) SERVER here OPTIONS (table_name 'far')",
        crate::place::shared_postgres().port, place.shell("SELECT current_database()")
    ));
    place.shell("UPDATE items SET qty = 1");
    assert_eq!(place.shell("SELECT qty FROM far"), "1");
}
