//! Nobody reads from flowstore's tables what they could not read from the user's.

use std::process::Command;
use std::time::Duration;

use flowstore::sql::{DatabaseOptions, TableState};
use flowstore::sqlx::Postgres;
use serde_json::Value;

use super::rights::service;
use super::{ITEMS, Item, item, items, until_qty};
use crate::place::{Engine, Place};
use crate::servers::program;
use crate::streams::eventually;
use crate::tenants::new_role;

const PRIVATE: &str = "CREATE SCHEMA private; CREATE TABLE private.items (id text PRIMARY KEY, note text)";
const WRITE: &str = "INSERT INTO private.items VALUES ('alice', 'secret')";

/// Every column of flowstore's tables and views that this role may select, as text. Bytes are in hex.
fn all_that_it_reads(reader: &Place<Postgres>, first: &str) -> String {
    let selects = reader.shell(
        "SELECT format('SELECT %I FROM %I;', attname, relname) FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
         WHERE starts_with(relname, 'flowstore_') AND relkind IN ('r', 'v') AND attnum > 0 AND NOT attisdropped
             AND has_column_privilege(c.oid, attnum, 'SELECT')",
    );
    let commands = selects.lines().chain(["SELECT 'end'"]).flat_map(|select| [select, "-c"]);
    let mut commands: Vec<&str> = [first, "-c"].into_iter().chain(commands).collect();
    commands.pop();
    crate::servers::run(Postgres::shell(reader).args(commands))
}

fn sees_secret(reader: &Place<Postgres>) -> bool {
    all_that_it_reads(reader, "SELECT").contains(&hex::encode("secret"))
}

fn can_dump(role: &Place<Postgres>) -> bool {
    Command::new(program("pg_dump")).arg(&role.url).output().unwrap().status.success()
}

#[tokio::test(flavor = "multi_thread")]
async fn default_privileges_show_no_rows_and_a_backup_role_goes_on_dumping() {
    let place = Postgres::place();
    let [(analyst, as_analyst), (backup, as_backup)] = [new_role(&place), new_role(&place)];
    // The backup role has its rights on `public` from the analyst's role alone.
    place.shell(&format!(
        "{PRIVATE}; GRANT {analyst} TO {backup};
         GRANT USAGE ON SCHEMA private TO {backup}; GRANT SELECT ON private.items TO {backup};
         ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO {analyst};
         ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT SELECT ON SEQUENCES TO {analyst}"
    ));
    assert!(can_dump(&as_backup));
    let looker = place.connect_with(DatabaseOptions::new().set_up(false)).await;
    place.shell(&looker.adopt::<Value, Value>("private.items").sql().await.unwrap());
    place.shell(WRITE);
    assert!(sees_secret(&as_backup) && !sees_secret(&as_analyst));
    assert!(can_dump(&as_backup));
    // With these it could give the rows another table's name, or read them in a trigger of its own.
    let rights = "SELECT has_column_privilege('flowstore_log', 'store', 'UPDATE'), has_table_privilege('flowstore_log', 'TRIGGER')";
    assert_eq!(as_analyst.shell(rights), "f|f");

    let _store = place.connect().await.adopt::<String, Value>("private.items").open().await.unwrap();
    place.shell(&format!("GRANT USAGE ON SCHEMA private TO {analyst}; GRANT SELECT ON private.items TO {analyst}"));
    eventually(async || can_dump(&as_analyst)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_role_from_which_a_policy_hides_rows_finds_none_in_the_log() {
    let place = Postgres::place();
    let [(reader, as_reader), (backup, as_backup)] = [new_role(&place), new_role(&place)];
    place.shell(&format!("{ITEMS}; ALTER TABLE items ENABLE ROW LEVEL SECURITY; ALTER ROLE {backup} BYPASSRLS"));
    let db = place.connect().await;
    let store = db.adopt::<i64, Value>("items").sees_every_row().open().await.unwrap();
    place.shell("INSERT INTO items VALUES (1, 'tea', 1, 'secret')");
    let mut grants = vec!["GRANT SELECT ON ALL TABLES IN SCHEMA public TO"];
    grants.extend((!place.is_postgres_before(14)).then_some("GRANT pg_read_all_data TO"));
    for grant in grants {
        place.shell(&format!("{grant} {reader}, {backup}; GRANT SELECT ON ALL SEQUENCES IN SCHEMA public TO {backup}"));
        eventually(async || db.check(&["items"]).await.unwrap()[0].state == TableState::Whole).await;
        assert!(!sees_secret(&as_reader));
        assert!(sees_secret(&as_backup) && can_dump(&as_backup));
    }
    place.shell("UPDATE items SET qty = 2");
    eventually(async || store.get(&1).await.unwrap().is_some_and(|row| row["qty"] == 2)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn check_reports_a_leak_that_its_role_may_not_close() {
    let place = Postgres::place();
    items(&place).await.0.shutdown().await;
    let ((_, as_service), (analyst, _)) = (service(&place, "SELECT"), new_role(&place));
    let db = as_service.connect().await;
    until_qty(&db.adopt("items").open().await.unwrap(), 1, Some(1)).await;
    place.shell(&format!("GRANT SELECT ON flowstore_log TO {analyst}"));
    let check = db.check(&["items"]).await.unwrap().remove(0);
    assert!(check.state == TableState::Damaged && check.problem.unwrap().contains(&analyst));
    place.connect().await.adopt::<Value, Value>("items").as_adopted().install().await.unwrap();
    assert_eq!(db.check(&["items"]).await.unwrap()[0].state, TableState::Whole);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_cannot_test_a_guess_at_a_closed_tables_key() {
    // It prunes everything.
    let server = crate::servers::Server::postgres(false);
    let place = crate::postgres::on(&server);
    let (db, _) = items(&place).await;
    place.shell(PRIVATE);
    let closed = db.adopt::<String, Value>("private.items").open().await.unwrap();
    let (_, as_service) = service(&place, "SELECT");
    let mut tx = db.begin().await.unwrap();
    closed.get_for_update(&mut tx, "bob").await.unwrap();
    tx.commit().await.unwrap();
    place.shell(WRITE);
    let guesses = place.shell(
        r#"SELECT sha256('"alice"'), hashtextextended('"alice"', hashtext('private.items')), hashtextextended('{"id":"bob"}', 0)"#,
    );
    let assert_no_guess_shows = || {
        let seen = all_that_it_reads(&as_service, "SELECT");
        guesses.trim_start_matches("\\x").split('|').for_each(|guess| assert!(!seen.contains(guess), "{guess}"));
    };
    assert_no_guess_shows();
    let version = closed.get_versioned("alice").await.unwrap().unwrap().version();
    assert!(as_service.connect().await.prune(Duration::ZERO).await.unwrap().log_rows > 0);
    assert_no_guess_shows();
    closed.invalidate_all();
    assert_eq!(closed.get_versioned("alice").await.unwrap().unwrap().version(), version);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_service_reads_no_rows_of_a_closed_schema_whatever_it_names_its_own_tables() {
    let place = Postgres::place();
    let (db, store) = items(&place).await;
    place.shell(PRIVATE);
    db.adopt::<String, Value>("private.items").install().await.unwrap();
    let (role, as_service) = service(&place, "SELECT");
    place.shell(WRITE);
    let disguise = "CREATE TEMP TABLE pg_class AS SELECT * FROM pg_catalog.pg_class;
        UPDATE pg_class SET oid = (SELECT oid FROM pg_catalog.pg_class WHERE relname = 'flowstore_meta') WHERE relname = 'items'";
    assert!(!all_that_it_reads(&as_service, disguise).contains(&hex::encode("secret")));
    place.shell(&format!("GRANT SELECT ON private.items TO {role}"));
    assert!(!sees_secret(&as_service));
    place.shell(&format!("GRANT USAGE ON SCHEMA private TO {role}"));
    assert!(sees_secret(&as_service));
    assert_eq!(store.get(&1).await.unwrap().as_deref(), Some::<&Item>(&item("tea", 1)));
}

/// What a service whose role owns the log does each second.
fn guard(place: &Place<Postgres>) {
    place.shell("SELECT flowstore_guard('public')");
}

/// Adopts `private.items`, and leaves a secret in the log. No service is left running.
async fn log_a_secret(place: &Place<Postgres>) {
    let db = place.connect().await;
    db.adopt::<String, Value>("private.items").install().await.unwrap();
    db.shutdown().await;
    place.shell(WRITE);
}

fn let_read(place: &Place<Postgres>, schemas: &str, role: &str) {
    place.shell(&format!(
        "GRANT USAGE ON SCHEMA {schemas} TO {role}; GRANT SELECT ON ALL TABLES IN SCHEMA {schemas} TO {role};
         GRANT SELECT ON ALL SEQUENCES IN SCHEMA {schemas} TO {role}"
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_that_is_renamed_or_dropped_opens_the_log_to_nobody() {
    for (ddl, is_kept) in [("ALTER TABLE private.items RENAME TO old", true), ("DROP TABLE private.items", false)] {
        let place = Postgres::place();
        let [(analyst, as_analyst), (backup, as_backup), (late, as_late)] = [(); 3].map(|()| new_role(&place));
        place.shell(PRIVATE);
        log_a_secret(&place).await;
        let_read(&place, "public", &analyst);
        let_read(&place, "public, private", &backup);
        guard(&place);
        place.shell(ddl);
        let_read(&place, "public", &late);
        guard(&place);
        assert!(!sees_secret(&as_analyst) && can_dump(&as_backup), "{ddl}");
        // Once the table is dropped, it reads all that is left, as a backup role does.
        assert_eq!(sees_secret(&as_late), !is_kept);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_readers_of_a_table_that_takes_anothers_name_get_none_of_its_rows() {
    for ddl in ["ALTER TABLE private.items RENAME TO old", "DROP TABLE private.items"] {
        let place = Postgres::place();
        place.shell(&format!("{ITEMS}; {PRIVATE}"));
        log_a_secret(&place).await;
        let [(service, as_service), (analyst, as_analyst)] = [service(&place, "SELECT"), new_role(&place)];
        let_read(&place, "public", &analyst);
        guard(&place);
        place.shell(&format!(
            "{ddl}; CREATE TABLE private.items (id text PRIMARY KEY, note text);
             GRANT USAGE ON SCHEMA private TO {service}, {analyst}; GRANT SELECT ON private.items TO {service}, {analyst}"
        ));
        guard(&place);
        assert!(!sees_secret(&as_service) && !sees_secret(&as_analyst), "{ddl}");
        place.connect().await.adopt::<String, Value>("private.items").install().await.unwrap();
        assert!(!sees_secret(&as_service) && !sees_secret(&as_analyst), "{ddl}");
        place.shell(WRITE);
        assert!(sees_secret(&as_service) && sees_secret(&as_analyst), "{ddl}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn row_security_stays_off_while_every_member_of_pg_read_all_data_may_read() {
    // Roles belong to the whole server.
    let server = crate::servers::Server::postgres(false);
    let place = crate::postgres::on(&server);
    if place.is_postgres_before(14) {
        return;
    }
    place.shell(&format!(
        "{ITEMS}; ALTER TABLE items ENABLE ROW LEVEL SECURITY; CREATE ROLE backup BYPASSRLS IN ROLE pg_read_all_data"
    ));
    place.connect().await.track(["items"]).await.unwrap();
    let is_on = || place.shell("SELECT relrowsecurity FROM pg_class WHERE relname = 'flowstore_log'") == "t";
    assert!(!is_on());
    // It could read the log after `SET ROLE`.
    place.shell("CREATE ROLE reader NOINHERIT IN ROLE pg_read_all_data");
    guard(&place);
    assert!(is_on());
    place.shell("DROP TABLE items");
    guard(&place);
    assert!(is_on(), "the table's rows are still in the log");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_groups_members_are_left_with_no_grants_of_their_own() {
    let place = Postgres::place();
    let [(staff, _), (trusted, _), (member, _), (backup, as_backup)] = [(); 4].map(|()| new_role(&place));
    place.shell(&format!(
        "{PRIVATE}; CREATE TABLE private.other (); GRANT {staff}, {trusted} TO {member}, {backup};
         GRANT USAGE ON SCHEMA private TO {trusted}; GRANT SELECT ON private.items TO {trusted};
         GRANT SELECT ON private.other TO {backup}"
    ));
    log_a_secret(&place).await;
    let_read(&place, "public", &staff);
    guard(&place);
    place.shell(&format!("DROP ROLE {member}"));
    assert!(can_dump(&as_backup));
    place.shell(&format!("REVOKE {staff} FROM {backup}; REVOKE ALL ON private.other FROM {backup}"));
    guard(&place);
    place.shell(&format!("DROP ROLE {backup}; CREATE ROLE {member} IN ROLE {staff}"));
    let_read(&place, "private", &staff);
    guard(&place);
    assert_eq!(place.shell(&format!("SELECT has_table_privilege('{member}', 'flowstore_log', 'SELECT')")), "t");
    place.shell(&format!("DROP ROLE {member}"));
}
