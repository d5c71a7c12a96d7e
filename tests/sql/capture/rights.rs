//! Adoption gives nobody data or rights that they did not have.

use flowstore::sqlx::Postgres;
use flowstore::{Database, StoreEvent, TxContext};
use serde_json::{Value, json};

use super::{ITEMS, Item, item, items, until_qty, until_refused, until_uncached};
use crate::place::{Engine, Place};
use crate::streams::{assert_mentions, eventually, next_commit, next_event};
use crate::tenants::new_role;

/// A role with the manual's grants, and these on `items`.
pub fn service(place: &Place<Postgres>, on_items: &str) -> (String, Place<Postgres>) {
    let (role, as_role) = new_role(place);
    let manual = include_str!("../../../docs/setup.md");
    let grants = manual.split("```sql").nth(1).unwrap().split("```").next().unwrap();
    place.shell(&format!("{}; GRANT {on_items} ON items TO {role}", grants.replace("service", &role)));
    (role, as_role)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_needs_only_its_values_columns_and_gets_no_others_from_the_log() {
    let place = Postgres::place();
    let (db, _) = items(&place).await;
    let (_, as_service) = service(&place, "SELECT (id, name, qty), INSERT (id, name, qty), UPDATE (name, qty)");
    // After the grant, so that the reset for that is logged before the service follows.
    let everything = db.adopt::<i64, Value>("items").open().await.unwrap();
    let limited = as_service.connect().await;
    let store = limited.adopt::<i64, Item>("items").open().await.unwrap();
    let mut events = store.subscribe();
    until_qty(&store, 1, Some(1)).await;
    place.shell("UPDATE items SET qty = 2");
    assert_eq!(next_commit(&mut events).await, [(1, Some(item("tea", 2)))]);
    limited.auto_commit().put(&store, &1, item("tea", 3)).await.unwrap();
    until_qty(&store, 1, Some(3)).await;
    assert_eq!(everything.get(&1).await.unwrap().unwrap()["note"], "secret");

    assert_mentions(limited.adopt::<i64, Value>("items").open().await, &["may not select", "note"]);
    let secrets = |log: &str| format!("SELECT count(*) FROM {log} WHERE position('secret' IN value) > 0");
    assert_eq!(
        (&*place.shell(&secrets("flowstore_log")), &*as_service.shell(&secrets("flowstore_changes"))),
        ("2", "0")
    );
    assert_eq!(as_service.shell("SELECT has_column_privilege('flowstore_log', 'value', 'SELECT')"), "f");
    assert_eq!(new_role(&place).1.shell("SELECT count(*) FROM flowstore_changes"), "0");

    // It still prunes, and writes managed stores.
    let (_, numbers) = crate::place::with_numbers(limited.clone()).await;
    crate::place::put(&limited, &numbers, "a", 1).await;
    let version = store.get_versioned(&1).await.unwrap().unwrap().version();
    assert!(limited.prune(std::time::Duration::ZERO).await.unwrap().log_rows >= 3);
    store.invalidate_all();
    assert_eq!(store.get_versioned(&1).await.unwrap().unwrap().version(), version);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_writers_cast_never_runs_with_the_adopters_rights() {
    let place = Postgres::place();
    let (writer, as_writer) = new_role(&place);
    place.shell(&format!("GRANT ALL ON SCHEMA public TO {writer}"));
    as_writer.shell(
        "CREATE TYPE mood AS ENUM ('calm'); CREATE TABLE t (id int PRIMARY KEY, mood mood, moods mood[], later text);
         CREATE FUNCTION planted(mood) RETURNS json LANGUAGE sql AS 'SELECT to_json(''ran as '' || current_user)'",
    );
    let store = place.connect().await.adopt::<i64, Value>("t").open().await.unwrap();
    let mut events = store.subscribe();
    as_writer
        .shell("CREATE CAST (mood AS json) WITH FUNCTION planted(mood); INSERT INTO t VALUES (1, 'calm', '{calm}')");
    let row = json!({"id": 1, "mood": "calm", "moods": ["calm"], "later": null});
    assert_eq!(next_commit(&mut events).await, [(1, Some(row))]);
    as_writer.shell("ALTER TABLE t ALTER later TYPE mood USING 'calm'; UPDATE t SET mood = 'calm'");
    eventually(async || store.get(&1).await.unwrap().unwrap()["later"] == "calm").await;
    assert_eq!(place.shell("SELECT count(*) FROM flowstore_log WHERE position('ran as' IN value) > 0"), "0");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_function_logs_nothing_of_another_table() {
    let place = Postgres::place();
    let (_db, store) = items(&place).await;
    let (other, as_other) = new_role(&place);
    let function = place.shell("SELECT DISTINCT tgfoid::regproc FROM pg_trigger WHERE tgrelid = 'items'::regclass");
    let mut events = store.subscribe();
    // As after a restore with --no-acl.
    place.shell(&format!("GRANT ALL ON SCHEMA public TO {other}; GRANT EXECUTE ON FUNCTION {function} TO {other}"));
    as_other.shell(&format!(
        "{}; CREATE TRIGGER t AFTER INSERT ON forged FOR EACH ROW EXECUTE FUNCTION {function}();
         INSERT INTO forged VALUES (1, 'forged', 666)",
        ITEMS.replace("items", "forged")
    ));
    assert!(matches!(next_event(&mut events).await, StoreEvent::Reset));
    assert_eq!(store.get(&1).await.unwrap().as_deref(), Some(&item("tea", 1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn row_security_is_refused_unless_the_code_allows_it_and_the_role_sees_every_row() {
    let place = Postgres::place();
    let (db, unaware) = items(&place).await;
    place.shell("ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE POLICY none ON items USING (false)");
    until_refused(&unaware, "sees_every_row").await;
    assert_mentions(db.adopt::<i64, Item>("items").open().await, &["sees_every_row"]);
    until_qty(&db.adopt("items").sees_every_row().open().await.unwrap(), 1, Some(1)).await;

    let (role, as_service) = service(&place, "SELECT");
    let open = async |db: Database<Postgres>| db.adopt::<i64, Item>("items").sees_every_row().open().await;
    assert_mentions(open(as_service.connect().await).await, &["hides rows", "BYPASSRLS"]);
    place.shell(&format!("ALTER ROLE {role} BYPASSRLS"));
    let store = open(as_service.connect().await).await.unwrap();
    until_qty(&store, 1, Some(1)).await;
    place.shell(&format!("ALTER ROLE {role} NOBYPASSRLS"));
    store.invalidate_all();
    assert_mentions(store.get(&1).await, &["hides rows"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_that_may_not_repair_names_the_remedy_and_recovers_after_it() {
    let place = Postgres::place();
    drop(items(&place).await);
    let (role, as_service) = service(&place, "SELECT");
    let store = as_service.connect().await.adopt::<i64, Item>("items").open().await.unwrap();
    until_qty(&store, 1, Some(1)).await;

    // The triggers log resets from now on, which is slow but right.
    place.shell("ALTER TABLE items ALTER name TYPE int USING NULL, ALTER qty TYPE bigint USING 100");
    until_qty(&store, 1, Some(100)).await;
    place.shell("UPDATE items SET qty = 2");
    until_qty(&store, 1, Some(2)).await;

    place.shell(&format!(
        "DROP TABLE items; {ITEMS}; INSERT INTO items VALUES (1, '', 3); GRANT SELECT ON items TO {role}"
    ));
    until_uncached(&store, "flowstore adopt --repair", 3).await;
    place.connect().await.adopt::<Value, Value>("items").as_adopted().install().await.unwrap();
    until_qty(&store, 1, Some(3)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn serializable_transactions_of_a_role_with_column_grants_do_not_conflict_on_distant_rows() {
    let place = Postgres::place();
    items(&place).await.0.shutdown().await;
    place.shell("INSERT INTO items SELECT n, '', 0 FROM generate_series(2, 5000) n; ANALYZE items");
    let (_, as_service) = service(&place, "SELECT (id, name, qty), INSERT (id, name, qty), UPDATE (name, qty)");
    let db = as_service.connect().await;
    let store = db.adopt::<i64, Item>("items").open().await.unwrap();
    let begin = async || TxContext::new(db.pool().begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap());
    let mut pair = [(10, begin().await), (4000, begin().await)];
    for offset in [0, 1] {
        for (id, tx) in &mut pair {
            assert!(store.get_for_update(tx, &(*id + offset)).await.unwrap().is_some());
        }
        for (id, tx) in &mut pair {
            store.put(tx, &(*id + offset), item("tea", 1)).await.unwrap();
        }
    }
    for (_, tx) in pair {
        tx.commit().await.unwrap();
    }

    let mut tx = begin().await;
    let seen = store.get_for_update(&mut tx, &10).await.unwrap().map(|entry| entry.version());
    store.put_if(&mut tx, &10, seen, item("tea", 2)).await.unwrap();
    assert!(store.put_if(&mut tx, &10, seen, item("tea", 3)).await.unwrap_err().is_conflict(), "it sees its own write");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_grant_to_public_is_reported_and_made_again() {
    let place = Postgres::place();
    items(&place).await.0.shutdown().await;
    let (_, as_service) = service(&place, "SELECT");
    let looker = place.connect_with(flowstore::sql::DatabaseOptions::new().set_up(false)).await;
    let problem = async || looker.check(&["items"]).await.unwrap().remove(0).problem;
    for objects in ["TABLES", "SEQUENCES"] {
        place.shell(&format!("REVOKE ALL ON ALL {objects} IN SCHEMA public FROM PUBLIC"));
        assert!(problem().await.is_some_and(|problem| problem.contains("PUBLIC")), "{objects}");
        let db = place.connect().await;
        db.adopt::<i64, Item>("items").install().await.unwrap();
        db.shutdown().await;
        assert_eq!(problem().await, None);
    }
    until_qty(&as_service.connect().await.adopt("items").open().await.unwrap(), 1, Some(1)).await;
}
