//! Roles, settings and schemas that a PostgreSQL transaction may take.

use flowstore::sqlx::Postgres;
use flowstore::{Database, TxContext};

use crate::adopted::{Person, people, person};
use crate::place::{Engine, Place, get};
use crate::plain_sql::PlainSql;
use crate::postgres::on;
use crate::servers::Server;
use crate::streams::{PATIENCE, assert_mentions, eventually};

/// Roles belong to the whole server, so each gets a name of its own.
pub fn new_role(place: &Place<Postgres>) -> (String, Place<Postgres>) {
    let role = format!("role_{}", fastrand::u32(..));
    place.shell(&format!("CREATE ROLE {role} LOGIN"));
    let url = place.url.replace("postgres@", &format!("{role}@"));
    (role, Place::at(url, tempfile::tempdir().unwrap()))
}

#[tokio::test(flavor = "multi_thread")]
async fn a_transaction_commits_whatever_it_has_set() {
    let place = Postgres::place();
    let ((db, numbers), (app, _)) = (place.numbers().await, new_role(&place));
    let store = people(&db).await;
    db.auto_commit().put(&store, &1, person("a", 0)).await.unwrap();
    place.shell(&format!(
        "GRANT ALL ON people TO {app}; CREATE TABLE witness (who text); GRANT ALL ON witness TO {app};
         CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
             AS 'BEGIN INSERT INTO public.witness VALUES (current_user); RETURN NULL; END';
         CREATE CONSTRAINT TRIGGER later AFTER UPDATE ON people INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()"
    ));
    let settings = [
        (format!("SET LOCAL ROLE {app}"), &*app),
        (format!("SET LOCAL SESSION AUTHORIZATION {app}"), &app),
        ("SET LOCAL search_path = nowhere; SET LOCAL timezone = 'Asia/Tokyo'".into(), "postgres"),
    ];
    let cases = settings.iter().flat_map(|setting| [(setting, true), (setting, false)]);
    for (age, (&(ref setting, who), is_ours)) in (1..).zip(cases) {
        let mut tx = if is_ours { db.begin().await.unwrap() } else { TxContext::new(db.pool().begin().await.unwrap()) };
        Postgres::run(tx.connection(), &format!("{setting}; UPDATE public.people SET age = {age}")).await.unwrap();
        if who == "postgres" {
            numbers.put(&mut tx, "a", age).await.unwrap();
        }
        let receipt = tx.commit().await.unwrap();
        assert!(store.version_in(&receipt, &1).is_some(), "{setting}");
        assert_eq!(store.get(&1).await.unwrap().unwrap().age, age);
        assert_eq!(place.shell("DELETE FROM witness RETURNING who"), who, "the caller's role must be given back");
    }
    assert_eq!(get(&numbers, "a").await, Some(6));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_that_may_not_insert_updates_a_row_after_others_have_inserted() {
    let place = Postgres::place();
    let (db, (editor, _)) = (place.connect().await, new_role(&place));
    let store = people(&db).await;
    place.shell(&format!("GRANT SELECT, UPDATE ON people TO {editor}"));
    db.auto_commit().put(&store, &1, person("a", 0)).await.unwrap();
    db.catch_up(PATIENCE).await.unwrap();
    store.invalidate_all();
    let mut tx = db.begin().await.unwrap();
    Postgres::run(tx.connection(), &format!("SET LOCAL ROLE {editor}")).await.unwrap();
    store.put(&mut tx, &1, person("a", 1)).await.unwrap();
    tx.commit().await.unwrap();
    assert_eq!(place.shell("SELECT age FROM people"), "1");
}

#[tokio::test(flavor = "multi_thread")]
async fn tables_of_one_name_in_several_schemas_are_several_stores() {
    let place = Postgres::place();
    let db = place.connect().await;
    let mut stores = Vec::new();
    for tenant in ["a", "b"] {
        place.shell(&format!(
            "CREATE SCHEMA {tenant}; CREATE TABLE {tenant}.people (id int PRIMARY KEY, name text, age int)"
        ));
        stores.push(db.adopt::<i64, Person>(&format!("{tenant}.people")).open().await.unwrap());
    }
    let mut tx = db.begin().await.unwrap();
    Postgres::run(tx.connection(), "SET LOCAL search_path = a; INSERT INTO people VALUES (1, 'a', 1)").await.unwrap();
    stores[1].put_if(&mut tx, &1, None, person("b", 2)).await.unwrap();
    tx.commit().await.unwrap();
    for (store, expected) in stores.iter().zip([person("a", 1), person("b", 2)]) {
        assert_eq!(store.get(&1).await.unwrap().as_deref(), Some(&expected));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn set_up_does_not_stop_logical_replication() {
    let (source, target) = (Server::postgres_with(&["wal_level=logical"]), Server::postgres(false));
    let (source, target) = (on(&source), on(&target));
    let table = "CREATE TABLE people (id int PRIMARY KEY, name text, age int)";
    source.shell(&format!("{table}; CREATE PUBLICATION everything FOR ALL TABLES"));
    target.shell(table);
    target.shell(&format!("CREATE SUBSCRIPTION copy CONNECTION '{}' PUBLICATION everything", source.url));
    assert_mentions(Database::<Postgres>::connect(&source.url).await, &["everything", "flowstore sql"]);
    assert_eq!(source.shell("SELECT count(*) FROM pg_class WHERE relname LIKE 'flowstore%'"), "0");

    // The remedy. The subscriber's store follows what the apply worker writes.
    let copied = target.connect().await.adopt::<i64, Person>("people").open().await.unwrap();
    source.shell(Database::<Postgres>::setup_sql());
    let db = source.connect().await;
    let original = db.adopt::<i64, Person>("people").open().await.unwrap();
    for age in [1, 2] {
        db.auto_commit().put(&original, &1, person("a", age)).await.unwrap();
        eventually(async || copied.get(&1).await.unwrap().is_some_and(|person| person.age == age)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn adoption_lets_writers_pass_while_it_waits_for_a_long_transaction() {
    let place = Postgres::place();
    let db = place.connect().await;
    place.shell("CREATE TABLE t (id int PRIMARY KEY, name text, age int)");
    let mut long = db.pool().begin().await.unwrap();
    Postgres::run(&mut long, "INSERT INTO t VALUES (1, 'long', 1)").await.unwrap();
    let others = async {
        crate::postgres_tables::until_waiting(&db, 1).await;
        let write = crate::place::sql(&db, "INSERT INTO t VALUES (2, 'passes', 2)");
        tokio::time::timeout(PATIENCE, write).await.expect("the write queued behind the adoption");
        long.commit().await.unwrap();
    };
    let (adopted, ()) = tokio::join!(db.adopt::<i64, Person>("t").open(), others);
    assert_eq!(adopted.unwrap().warm().await.unwrap(), 2);
}
