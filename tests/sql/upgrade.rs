//! From an earlier format to this one.

use std::time::Duration;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::Postgres;
use serde_json::Value;

use crate::adopted::{Person, person};
use crate::place::{Engine, Place, get, put, with_numbers};
use crate::streams::{assert_mentions, next_commit};
use crate::tenants::new_role;

#[tokio::test(flavor = "multi_thread")]
async fn a_role_without_ddl_rights_is_told_what_to_run_and_keeps_its_grants() {
    // It prunes everything, which beside other tests' transactions can reset a subscriber.
    let server = crate::servers::Server::postgres(false);
    let place = crate::postgres::on(&server);
    crate::format1::load(&place);
    let (role, as_service) = new_role(&place);
    place.shell(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON flowstore_meta, flowstore_stores, flowstore_entries, flowstore_log,
             flowstore_marks, flowstore_schemas, flowstore_relays, people TO {role};
         GRANT USAGE ON flowstore_version TO {role}"
    ));
    assert_mentions(Database::<Postgres>::connect(&as_service.url).await, &["flowstore sql"]);
    assert_eq!(place.shell("SELECT format FROM flowstore_meta"), "1");

    // This leaves the table's triggers as they were.
    place.shell(Database::<Postgres>::setup_sql());
    let (db, numbers) = with_numbers(as_service.connect().await).await;
    let people = db.adopt::<i64, Person>("people").record_old_values().open().await.unwrap();
    put(&db, &numbers, "new", 3).await;
    assert_eq!((get(&numbers, "kept").await, get(&numbers, "new").await), (Some(2), Some(3)));
    for age in [7, 8] {
        let mut events = people.subscribe();
        let receipt = db.auto_commit().put(&people, &3, person("after", age)).await.unwrap();
        assert_eq!(next_commit(&mut events).await, [(3, Some(person("after", age)))]);
        db.prune(Duration::ZERO).await.unwrap();
        people.invalidate_all();
        assert_eq!(people.get_versioned(&3).await.unwrap().map(|row| row.version()), people.version_in(&receipt, &3));
        // The second time, they are the new ones.
        place.connect().await.adopt::<Value, Value>("people").as_adopted().install().await.unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upgrade_that_fails_changes_nothing() {
    let place = Postgres::place();
    crate::format1::load(&place);
    place.shell("CREATE TABLE flowstore_changes ()");
    assert_mentions(Database::<Postgres>::connect(&place.url).await, &["flowstore_changes"]);
    assert_eq!(place.shell("SELECT format, to_regclass('flowstore_slots') FROM flowstore_meta"), "1|");
    let unchanged = place.connect_with(DatabaseOptions::new().set_up(false)).await;
    assert_mentions(unchanged.store::<String, i64>("numbers").open().await, &["older format"]);
}

/// Formats 1 and 2, each with a role that can make it.
fn earlier_formats() -> [(Place<Postgres>, String); 2] {
    [include_str!("../fixtures/format1/postgres.sql"), include_str!("../fixtures/format2/postgres.sql")].map(|dump| {
        let place = Postgres::place();
        let (owner, as_owner) = new_role(&place);
        place.shell(&format!("GRANT ALL ON SCHEMA public TO {owner}"));
        as_owner.shell(&dump.replace("UNLOGGED SEQUENCE", "SEQUENCE"));
        (place, owner)
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_role_goes_on_dumping() {
    for (place, _) in earlier_formats() {
        let (backup, as_backup) = new_role(&place);
        place.shell(&format!(
            "GRANT SELECT ON ALL TABLES IN SCHEMA public TO {backup}; GRANT SELECT ON ALL SEQUENCES IN SCHEMA public TO {backup}"
        ));
        place.shell(Database::<Postgres>::setup_sql());
        Postgres::back_up(&as_backup);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_superusers_upgrade_makes_belongs_to_the_logs_owner() {
    for (place, owner) in earlier_formats() {
        place.shell(Database::<Postgres>::setup_sql());
        let owners = "SELECT relowner::regrole FROM pg_class WHERE starts_with(relname, 'flowstore_')
            UNION SELECT proowner::regrole FROM pg_proc WHERE starts_with(proname, 'flowstore_')";
        assert_eq!(place.shell(owners), owner);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn check_tells_of_a_restored_formats_triggers_that_the_service_may_not_replace() {
    let [_, (place, _)] = earlier_formats();
    place.shell(Database::<Postgres>::setup_sql());
    let (role, as_service) = new_role(&place);
    place.shell(&format!(
        "GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}; GRANT USAGE ON flowstore_version TO {role}"
    ));
    let db = as_service.connect().await;
    let _people = db.adopt::<i64, Person>("people").open().await.unwrap();
    let problem = async || db.check(&["people"]).await.unwrap().remove(0).problem;
    crate::streams::eventually(async || problem().await.is_some()).await;
    assert!(problem().await.unwrap().contains("earlier release"));
}
