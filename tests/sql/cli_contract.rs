//! The released flags, environment variables, exit codes and JSON fields that the other `cli` tests do not use.
//! Scripts depend on them: add to these tests, never loosen them. Help, messages and printed SQL may change.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use flowstore::codec::Json;
use flowstore::relay::{Broker, async_nats};
use flowstore::sqlx::{Postgres, Sqlite};
use flowstore::{Health, listen::ChangeFilter};
use serde_json::{Value, json};

use crate::adopted::Person;
use crate::cli::{assert_prints, assert_says, command, interrupt, run};
use crate::log::next_logged;
use crate::place::{Engine, Place, one, shared_postgres};
use crate::servers::Server;
use crate::streams::{eventually, next_commit};

on_each_database!(writes_print_their_versions, status_and_prune_count_rows, adopt_logs_old_values_only_if_asked);

async fn writes_print_their_versions<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    assert_says(run(url, &["remove", "s", "-1"]), 2, "");
    assert_prints(run(url, &["put", "s", "-1", "-5"]), json!({"version": 1}));
    assert_prints(run(url, &["get", "s", "-1"]), json!({"value": -5, "version": 1}));

    let mut tail = command(url, &["tail", "s"]);
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines().map(|line| (0, line.unwrap()));
    assert_prints(lines.next().unwrap(), json!({"type": "ready"}));
    for (arguments, mut delta) in [
        (&["put", "s", "-1", "7"][..], json!({"type": "upsert", "key": "-1", "value": 7})),
        (&["remove", "s", "-1"], json!({"type": "removed", "key": "-1"})),
    ] {
        delta["version"] = serde_json::from_str::<Value>(&run(url, arguments).1).unwrap()["version"].take();
        assert_eq!(delta["version"].to_string(), place.shell("SELECT version FROM flowstore_entries"));
        assert_prints(lines.next().unwrap(), delta);
    }
    assert_eq!(interrupt(&mut tail), Some(0));
}

async fn status_and_prune_count_rows<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    for arguments in [&["put", "s", "a", "1"][..], &["put", "s", "b", "2"], &["remove", "s", "a"]] {
        assert_says(run(url, arguments), 0, "");
    }
    let format: i64 = place.shell("SELECT format FROM flowstore_meta").parse().unwrap();
    assert_prints(run(url, &["status"]), json!({"format": format, "log_rows": 3}));
    assert_says(run(url, &["prune"]), 2, "--older-than");
    assert_prints(run(url, &["prune", "--older-than", "7d"]), json!({"log_rows": 0, "tombstones": 0}));

    // A tombstone stays while older transactions run, such as other tests' on the same server.
    let mut pruned = [0, 0];
    eventually(async || {
        let counts: Value = serde_json::from_str(&run(url, &["prune", "--older-than", "1ms"]).1).unwrap();
        pruned[0] += counts["log_rows"].as_u64().unwrap();
        pruned[1] += counts["tombstones"].as_u64().unwrap();
        place.shell("SELECT count(*) FROM flowstore_entries") == "1"
    })
    .await;
    assert_eq!(pruned, [3, 1]);
}

async fn adopt_logs_old_values_only_if_asked<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    for (table, flags) in [("plain", &[][..]), ("audited", &["--old-values"])] {
        place.shell(&format!("CREATE TABLE {table} (id bigint PRIMARY KEY, name text, age bigint)"));
        place.shell(&format!("INSERT INTO {table} VALUES (1, 'before', 1)"));
        assert_prints(run(url, &[&["adopt", table], flags].concat()), json!({"adopted": table}));
        let db = place.connect().await;
        let mut changes = db.changes().store(table).open().await.unwrap();
        place.shell(&format!("UPDATE {table} SET name = 'after'"));

        let _describes_changes = db.adopt::<i64, Person>(table).record_old_values().open().await.unwrap();
        let set = next_logged(&mut changes).await.change_set(&ChangeFilter::new()).await;
        let old_name = set.ok().map(|set| set.updated().next().unwrap().old_value().unwrap()["name"].clone());
        assert_eq!(old_name, (table == "audited").then(|| json!("before")));
    }
    assert_prints(run(url, &["remove", "plain", "2"]), json!({"version": null}));
    assert_says(run(url, &["adopt", "plain", "--undo", "--old-values"]), 2, "");
}

#[test]
fn the_url_flag_goes_anywhere_and_wins_over_the_environment() {
    let (named, other) = (Sqlite::place(), Postgres::place());
    let long_scheme = other.url.replace("postgres://", "postgresql://");
    assert_says(run(&long_scheme, &["put", "s", "k", "1"]), 0, "");
    assert_says(run(&other.url, &["--url", &named.url, "put", "s", "k", "2"]), 0, "");
    assert_prints(run(&other.url, &["get", "s", "k", "--url", &named.url]), json!({"value": 2}));
    assert_prints(run(&other.url, &["get", "s", "k"]), json!({"value": 1}));
}

#[test]
fn a_table_with_row_security_is_adopted_only_with_its_flag() {
    let place = Postgres::place();
    place.shell("CREATE TABLE notes (id bigint PRIMARY KEY); ALTER TABLE notes ENABLE ROW LEVEL SECURITY");
    assert_says(run(&place.url, &["adopt", "notes"]), 2, "row-level security");
    assert_prints(run(&place.url, &["adopt", "notes", "--sees-every-row"]), json!({"adopted": "notes"}));
}

#[test]
fn sql_does_not_connect() {
    let place = Sqlite::place();
    assert_says(run(&place.url, &["sql"]), 0, "flowstore_log");
    assert!(!std::fs::exists(place.file("test.db")).unwrap());
    assert_says(run(&format!("postgres://127.0.0.1:{}/db", crate::servers::free_port()), &["sql"]), 0, "flowstore_log");
}

#[test]
fn mistakes_exit_with_2_and_help_with_0() {
    let flowstore = || Command::new(env!("CARGO_BIN_EXE_flowstore"));
    for arguments in [&["status"][..], &["--no-such-flag"], &["get", "s"], &["schema", "check", "one.avsc"]] {
        let output = flowstore().env_remove("DATABASE_URL").args(arguments).output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(2), &b""[..]), "{arguments:?}");
    }
    for flag in ["--help", "-h", "help"] {
        assert_says(run("", &[flag]), 0, "status");
    }
    for flag in ["--version", "-V"] {
        assert_says(run("", &[flag]), 0, env!("CARGO_PKG_VERSION"));
    }
    // As after `| head`.
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(flowstore().args(["--url", "sqlite:", "sql"]).stdout(writer).status().unwrap().code(), Some(0));
}

#[test]
fn transaction_pooler_works_through_pgbouncer() {
    let (place, port) = (Postgres::place(), shared_postgres().port);
    let bouncer = Server::pgbouncer(port);
    let url = place.url.replace(&format!(":{port}/"), &format!(":{}/", bouncer.port));
    assert_says(run(&url, &["--transaction-pooler", "put", "s", "k", "1"]), 0, "");
    assert_prints(run(&url, &["get", "s", "k", "--transaction-pooler"]), json!({"value": 1}));
}

#[test]
fn each_mode_of_schema_check_has_its_direction() {
    let place = Sqlite::place();
    let [narrow, wide] = ["int", "long"].map(|kind| {
        let schema = json!({"type": "record", "name": "R", "fields": [{"name": "n", "type": kind}]});
        std::fs::write(place.file(kind), schema.to_string()).unwrap();
        place.file(kind)
    });
    let modes: [&[&str]; 4] = [&["--mode", "backward"], &["--mode", "forward"], &["--mode", "full"], &[]];
    let codes = |old: &str, new: &str| modes.map(|mode| run("", &[&["schema", "check", old, new], mode].concat()).0);
    assert_eq!(codes(&narrow, &wide), [0, 1, 1, 1]);
    assert_eq!(codes(&wide, &narrow), [1, 0, 1, 1]);
    assert_eq!(codes(&wide, &wide), [0, 0, 0, 0]);
}

#[tokio::test(flavor = "multi_thread")]
async fn relay_takes_its_stores_prefix_name_and_broker() {
    let (place, server) = (Sqlite::place(), Server::nats());
    let jetstream = async_nats::jetstream::new(async_nats::connect(server.nats_url()).await.unwrap());
    let (db, broker) = (place.connect().await, Broker::nats(jetstream.clone()).prefix("shop").unwrap());
    let mut stores = Vec::new();
    for name in ["first", "second"] {
        stores.push(db.store::<String, i64>(name).follow(broker.feed(name, Json).await.unwrap()).open().await.unwrap());
    }
    run(&place.url, &["put", "left-out", "a", "0"]);
    let mut relay = tokio::process::Command::new(env!("CARGO_BIN_EXE_flowstore"));
    relay.args(["--url", &place.url, "relay", "--store", "first", "--store", "second"]);
    relay.args(["--prefix", "shop", "--name", "night"]).env("FLOWSTORE_BROKER_URL", server.nats_url());
    let _relay = relay.stdin(Stdio::null()).kill_on_drop(true).spawn().unwrap();

    for store in &stores {
        eventually(async || store.status().health() == Health::Live).await;
        let mut events = store.subscribe();
        run(&place.url, &["put", "left-out", "a", "1"]);
        run(&place.url, &["put", store.name(), "a", "1"]);
        assert_eq!(next_commit(&mut events).await, one("a", 1));
    }
    assert!(jetstream.stream_by_subject("shop.first").await.is_ok());
    assert!(jetstream.stream_by_subject("shop.left-out").await.is_err());
    assert_eq!(place.shell("SELECT name FROM flowstore_relays"), "night");
}
