//! Partitioned tables.

use flowstore::sqlx::Postgres;

use super::{Item, item, until_qty};
use crate::place::{Engine, sql};
use crate::plain_sql::PlainSql;
use crate::streams::{eventually, next_commit};

#[tokio::test(flavor = "multi_thread")]
async fn writes_to_partitions_moved_rows_and_changes_of_partitions_are_followed() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10);
         CREATE TABLE middle PARTITION OF items FOR VALUES FROM (10) TO (20) PARTITION BY HASH (id);
         CREATE TABLE all_of_middle PARTITION OF middle FOR VALUES WITH (MODULUS 1, REMAINDER 0);
         CREATE TABLE high (qty int, name text, id int NOT NULL); INSERT INTO high VALUES (5, 'high', 25)",
    );
    let db = place.connect().await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    let mut events = store.subscribe();
    place.shell("INSERT INTO low VALUES (1, 'a', 1)");
    assert_eq!(next_commit(&mut events).await, [(1, Some(item("a", 1)))]);
    place.shell("UPDATE items SET id = 11");
    assert_eq!(next_commit(&mut events).await, [(1, None), (11, Some(item("a", 1)))]);
    db.auto_commit().put(&store, &2, item("b", 2)).await.unwrap();
    assert_eq!(next_commit(&mut events).await, [(2, Some(item("b", 2)))]);

    let steps = [
        ("ALTER TABLE items ATTACH PARTITION high FOR VALUES FROM (20) TO (30)", 25, None, Some(5)),
        ("UPDATE high SET qty = 6", 25, Some(5), Some(6)),
        ("TRUNCATE all_of_middle", 11, Some(1), None),
        ("ALTER TABLE items DETACH PARTITION high; UPDATE high SET qty = 7", 25, Some(6), None),
        ("CREATE TABLE rest PARTITION OF items DEFAULT; INSERT INTO rest VALUES (99, '', 9)", 99, None, Some(9)),
        (
            "ALTER TABLE items DETACH PARTITION rest; UPDATE rest SET qty = 8; ALTER TABLE items ATTACH PARTITION rest DEFAULT",
            99,
            Some(9),
            Some(8),
        ),
        ("DROP TABLE low", 2, Some(2), None),
    ];
    for (statements, id, before, after) in steps {
        until_qty(&store, id, before).await;
        place.shell(statements);
        until_qty(&store, id, after).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_becomes_a_partition_hears_of_writes_through_its_parent() {
    let place = Postgres::place();
    let (_db, store) = super::items(&place).await;
    place.shell(
        "CREATE TABLE parent (LIKE items) PARTITION BY RANGE (id); ALTER TABLE parent ATTACH PARTITION items DEFAULT;
         UPDATE parent SET qty = 2",
    );
    until_qty(&store, 1, Some(2)).await;
    place.shell("UPDATE parent SET qty = 3");
    until_qty(&store, 1, Some(3)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_partitions_rows_go_while_its_concurrent_detach_waits() {
    let place = Postgres::place();
    if place.is_postgres_before(14) {
        return;
    }
    place.shell(
        "CREATE TABLE items (id int PRIMARY KEY, name text, qty int) PARTITION BY RANGE (id);
         CREATE TABLE low PARTITION OF items FOR VALUES FROM (0) TO (10);
         CREATE TABLE rest PARTITION OF items FOR VALUES FROM (10) TO (30) PARTITION BY RANGE (id);
         CREATE TABLE high PARTITION OF rest FOR VALUES FROM (20) TO (30);
         INSERT INTO items VALUES (1, '', 1), (21, '', 21)",
    );
    let db = place.connect().await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    for (parent, partition, id) in [("items", "low", 1), ("rest", "high", 21)] {
        // No reset for the last step may be left to come.
        place.shell(&format!("UPDATE items SET qty = 0 WHERE id = {id}"));
        let locked = async || store.get_for_update(&mut db.begin().await.unwrap(), &id).await.unwrap();
        eventually(async || locked().await == store.get_versioned(&id).await.unwrap()).await;
        let mut reader = db.pool().begin().await.unwrap();
        Postgres::run(&mut reader, "SELECT count(*) FROM items").await.unwrap();
        let detach = format!("ALTER TABLE {parent} DETACH PARTITION {partition} CONCURRENTLY");
        tokio::join!(sql(&db, &detach), async {
            until_qty(&store, id, None).await;
            reader.commit().await.unwrap();
        });
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_owner_adds_partitions_to_a_table_that_another_role_tracked() {
    let place = Postgres::place();
    let [(owner, as_owner), (heir, as_heir)] = [(); 2].map(|()| crate::tenants::new_role(&place));
    place.shell(&format!("GRANT ALL ON SCHEMA public TO {owner}, {heir}"));
    as_owner.shell("CREATE TABLE items (id int PRIMARY KEY, name text, qty int) PARTITION BY LIST (id)");
    let db = place.connect().await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    as_owner.shell("CREATE TABLE one PARTITION OF items FOR VALUES IN (1); INSERT INTO items VALUES (1, '', 1)");
    until_qty(&store, 1, Some(1)).await;

    db.adopt::<i64, Item>("items").install().await.unwrap();
    place.shell(&format!("ALTER TABLE items OWNER TO {heir}"));
    db.adopt::<i64, Item>("items").install().await.unwrap();
    as_heir.shell("CREATE TABLE two (LIKE items); ALTER TABLE items ATTACH PARTITION two FOR VALUES IN (2)");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_can_have_the_triggers_of_several() {
    let place = Postgres::place();
    place.shell(
        "CREATE TABLE items (id int) PARTITION BY LIST (id); CREATE TABLE one PARTITION OF items FOR VALUES IN (1);
         CREATE TABLE staging (id int); CREATE TABLE old (id int)",
    );
    let db = place.connect().await;
    db.track(["items", "staging", "old", "one"]).await.unwrap();
    place.shell("ALTER TABLE items ATTACH PARTITION staging FOR VALUES IN (2); ALTER TABLE old RENAME TO new");
    db.track(["new"]).await.unwrap();
    for (table, id) in [("one", 1), ("staging", 2), ("new", 3), ("items", 1)] {
        let count = super::cached(&db, &format!("SELECT count(*) FROM {table}")).await;
        let before = *count.get(&()).await.unwrap();
        place.shell(&format!("INSERT INTO {table} VALUES ({id})"));
        eventually(async || *count.get(&()).await.unwrap() == before + 1).await;
    }
}
