use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};

use flowstore::sqlx::Sqlite;
use serde_json::{Value, json};

use crate::place::{Engine, Place};

on_each_database!(
    values_are_put_got_tailed_and_pruned,
    tail_can_start_with_a_snapshot,
    an_import_is_all_or_nothing,
    an_import_of_many_batches_is_one_commit_and_can_be_dropped,
    an_import_names_the_line_that_the_database_refuses,
    tables_are_adopted_and_released,
    keys_that_are_not_text_are_refused,
    the_printed_undo_can_be_run_by_hand
);

pub fn command(url: &str, arguments: &[&str]) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_flowstore"));
    command
        .env("DATABASE_URL", url)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// The exit code, and everything printed.
pub fn run_with(url: &str, arguments: &[&str], input: &[u8]) -> (i32, String) {
    let mut child = command(url, arguments);
    child.stdin.take().unwrap().write_all(input).unwrap();
    let output = child.wait_with_output().unwrap();
    (
        output.status.code().unwrap(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap().trim().to_owned(),
    )
}

pub fn run(url: &str, arguments: &[&str]) -> (i32, String) {
    run_with(url, arguments, b"")
}

#[track_caller]
pub fn assert_says((code, output): (i32, String), expected_code: i32, words: &str) {
    assert!(code == expected_code && output.contains(words), "exit {code}: {output}");
}

/// Fields beyond the expected ones are allowed, since a release may add some.
#[track_caller]
pub fn assert_prints((code, output): (i32, String), expected: Value) {
    let printed = serde_json::from_str(&output).is_ok_and(|actual| includes(&actual, &expected));
    assert!(code == 0 && printed, "expected {expected}, got exit {code}: {output}");
}

fn includes(actual: &Value, expected: &Value) -> bool {
    match (actual, expected) {
        (Value::Object(actual), Value::Object(expected)) => {
            expected.iter().all(|(name, expected)| actual.get(name).is_some_and(|actual| includes(actual, expected)))
        }
        (Value::Array(actual), Value::Array(expected)) => {
            actual.len() == expected.len() && actual.iter().zip(expected).all(|(a, e)| includes(a, e))
        }
        _ => actual == expected,
    }
}

/// Sends Ctrl-C, and gives the exit code.
pub fn interrupt(child: &mut Child) -> Option<i32> {
    crate::servers::run(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    child.wait().unwrap().code()
}

struct Tail(Child, std::io::Lines<BufReader<std::process::ChildStdout>>);

impl Tail {
    fn ready(url: &str, store: &str) -> Self {
        let mut child = command(url, &["tail", store]);
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut tail = Self(child, lines);
        assert_eq!(tail.next(), json!({"type": "ready"}));
        tail
    }

    /// Without its version.
    fn next(&mut self) -> Value {
        let mut line: Value = serde_json::from_str(&self.1.next().unwrap().unwrap()).unwrap();
        line.as_object_mut().unwrap().remove("version");
        line
    }
}

impl Drop for Tail {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

async fn values_are_put_got_tailed_and_pruned<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    place.shell("CREATE TABLE unrelated (id bigint)");
    assert_says(run(url, &["get", "s", "k"]), 1, "no store");
    assert_says(run(url, &["put", "s", "k", "123456789012345678901234567890.10"]), 0, "");
    assert_eq!(run(url, &["get", "s", "k"]), (0, r#"{"value":123456789012345678901234567890.10,"version":1}"#.into()));
    let mut tail = Tail::ready(url, "s");
    assert_says(run_with(url, &["put", "s", "-1", "-"], "\u{feff}{\r\n  \"a\": 1\r\n}\r\n".as_bytes()), 0, "version");
    assert_says(run(url, &["put", "s", "k", "oops"]), 2, "not JSON");
    assert_says(run(url, &["remove", "s", "k"]), 0, "");
    assert_eq!(
        [tail.next(), tail.next()],
        [json!({"type": "upsert", "key": "-1", "value": {"a": 1}}), json!({"type": "removed", "key": "k"})]
    );
    assert_eq!(run(url, &["get", "s", "k"]), (1, String::new()));
    assert_prints(run(url, &["status"]), json!({"stores": [{"name": "s", "adopted": false}], "log_rows": 3}));
    assert_says(run(url, &["prune", "--older-than", "1h"]), 0, r#""log_rows":0"#);
    assert_says(run(url, &["prune", "--older-than", "1ms"]), 0, r#""log_rows":3"#);

    // So hasty a prune may have passed the first one's cursor.
    let mut tail = Tail::ready(url, "s");
    DB::back_up(&place);
    run(url, &["put", "s", "k", "1"]);
    tail.next();
    DB::restore(&place);
    assert_eq!(tail.next(), json!({"type": "reset"}));
}

async fn keys_that_are_not_text_are_refused<DB: Engine>(place: Place<DB>) {
    let db = place.connect().await;
    db.auto_commit().put(&db.store::<i64, i64>("s").open().await.unwrap(), &1, 10).await.unwrap();
    for arguments in [&["get", "s", "1"][..], &["remove", "s", "1"], &["put", "s", "1", "2"]] {
        assert_says(run(&place.url, arguments), 2, "only text keys");
    }
    assert_eq!(place.shell("SELECT key FROM flowstore_entries"), "1");
}

async fn the_printed_undo_can_be_run_by_hand<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE t (id bigint PRIMARY KEY); CREATE TABLE other (id bigint)");
    assert_says(run(&place.url, &["adopt", "t"]), 0, "");
    let (_, undo) = run(&place.url, &["adopt", "t", "--undo", "--print"]);
    assert_says(run(&place.url, &["status"]), 0, r#""adopted":true"#);
    place.shell(&format!("BEGIN; {undo} DROP TABLE t; ALTER TABLE other RENAME TO renamed; COMMIT"));
    assert_says(run(&place.url, &["status"]), 0, r#""stores":[]"#);
}

async fn tail_can_start_with_a_snapshot<DB: Engine>(place: Place<DB>) {
    place.shell("CREATE TABLE items (id integer PRIMARY KEY, n integer); INSERT INTO items VALUES (1, 1)");
    assert_says(run(&place.url, &["adopt", "items"]), 0, "items");
    let mut tail = command(&place.url, &["tail", "items", "--snapshot"]);
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    let mut expect = |expected: &[Value]| {
        expected.iter().for_each(|line| assert_prints((0, lines.next().unwrap().unwrap()), line.clone()))
    };
    let [reset, ready] = ["reset", "ready"].map(|kind| json!({ "type": kind }));
    expect(&[reset.clone(), json!({"type": "upsert", "key": 1, "value": {"n": 1}, "version": 0}), ready.clone()]);
    place.shell("UPDATE items SET n = 2");
    expect(&[json!({"type": "upsert", "key": 1, "value": {"n": 2}})]);
    place.shell("ALTER TABLE items ADD m integer DEFAULT 3");
    expect(&[reset, json!({"type": "upsert", "key": 1, "value": {"n": 2, "m": 3}}), ready]);
    tail.kill().unwrap();
    tail.wait().unwrap();
}

async fn an_import_of_many_batches_is_one_commit_and_can_be_dropped<DB: Engine>(place: Place<DB>) {
    let (db, numbers) = place.numbers().await;
    let mut changes = db.changes().open().await.unwrap();
    let lines: String = (0..5001).map(|n| format!("{{\"key\":\"{n}\",\"value\":{n}}}\n\n")).collect();
    let too_long = format!(r#"{lines}{{"key":"{}","value":1}}"#, "k".repeat(3000));
    assert_says(run_with(&place.url, &["import", "numbers"], too_long.as_bytes()), 2, "line 10003");
    assert_prints(run_with(&place.url, &["import", "numbers"], lines.as_bytes()), json!({"imported": 5001}));
    crate::place::put(&db, &numbers, "later", 1).await;
    assert_eq!(crate::log::next_logged(&mut changes).await.deltas(&numbers).await.unwrap().deltas().len(), 5001);

    assert_prints(run(&place.url, &["drop", "numbers"]), json!({"dropped": "numbers"}));
    assert_says(run(&place.url, &["get", "numbers", "1"]), 1, "no store");
    assert_says(run(&place.url, &["drop", "numbers"]), 2, "no such store");
}

async fn an_import_is_all_or_nothing<DB: Engine>(place: Place<DB>) {
    let good = "{\"key\":\"a\",\"value\":1}\n\n";
    let long_key = format!(r#"{{"key":"{}","value":1}}"#, "k".repeat(3000));
    for bad in [
        br#"{"key":"b"}"#,
        &br#"{"key":5,"value":1}"#[..],
        b"[\"b\",1]",
        b"{\"key\":\"\xff\",\"value\":1}",
        long_key.as_bytes(),
    ] {
        assert_says(run_with(&place.url, &["import", "s"], &[good.as_bytes(), bad].concat()), 2, "line 3");
        assert_says(run(&place.url, &["get", "s", "a"]), 1, "");
    }
    assert_says(run_with(&place.url, &["import", "s"], b"{\"key\":\"a\",\"value\":1}\r{}"), 2, "CR alone");
    let utf16: Vec<u8> =
        "\u{feff}{\"value\":null,\"key\":\"ü\"}\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_says(run_with(&place.url, &["import", "s"], &utf16), 0, r#"{"imported":1}"#);
    assert_says(run(&place.url, &["get", "s", "ü"]), 0, r#"{"value":null,"#);
}

async fn an_import_names_the_line_that_the_database_refuses<DB: Engine>(place: Place<DB>) {
    place.shell(
        "CREATE TABLE items (id bigint PRIMARY KEY, qty integer NOT NULL CHECK (qty < 100), code bigint UNIQUE,
                             parent bigint REFERENCES items)",
    );
    run(&place.url, &["adopt", "items"]);
    let import = |count: usize, bad_line: usize, bad: &str| {
        let line = |n: usize| match n == bad_line {
            true => format!("{{\"key\":{n},\"value\":{bad}}}\n"),
            false => format!("{{\"key\":{n},\"value\":{{\"qty\":1,\"code\":{n},\"parent\":1}}}}\n"),
        };
        run_with(&place.url, &["import", "items"], (1..=count).map(line).collect::<String>().as_bytes())
    };
    for bad in [r#"{"qty":100,"code":0,"parent":1}"#, r#"{"qty":null,"code":0,"parent":1}"#] {
        for line in 1..=3 {
            assert_says(import(3, line, bad), 2, &format!("error: line {line}: "));
        }
    }
    // Its rival is in an earlier batch.
    assert_says(import(5003, 5002, r#"{"qty":1,"code":7,"parent":1}"#), 2, "error: line 5002: ");
    assert_eq!(place.shell("SELECT count(*) FROM items"), "0");

    let (code, output) = import(3, 2, r#"{"qty":100,"code":0,"parent":1}"#);
    assert!(code == 2 && output.matches("line").count() == 1, "{output}");
    assert_prints(import(3, 2, r#"{"qty":7.0,"code":0,"parent":1}"#), json!({"imported": 3}));
    assert_eq!(place.shell("SELECT qty FROM items WHERE id = 2"), "7");
}

async fn tables_are_adopted_and_released<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    place.shell(&run(url, &["sql"]).1);
    place.shell(
        "CREATE TABLE codes (id text PRIMARY KEY, x double precision); INSERT INTO codes VALUES ('7', 0.1);
         CREATE TABLE pairs (a bigint, b text, PRIMARY KEY (a, b))",
    );
    assert_says(run(url, &["tail", "codes"]), 2, "not adopted");
    assert_says(run(url, &["adopt", "missing"]), 2, "no such table");
    let (_, reviewed) = run(url, &["adopt", "codes", "--print"]);
    assert_says(run(url, &["status"]), 0, r#""stores":[]"#);
    place.shell(&reviewed);
    assert_says(run(url, &["adopt", "pairs"]), 0, "pairs");
    for key in ["7", "\"7\""] {
        assert_eq!(run(url, &["get", "codes", key]), (0, r#"{"value":{"id":"7","x":0.1},"version":0}"#.into()));
    }
    assert_says(run(url, &["remove", "codes", "7"]), 0, "");
    assert_says(run(url, &["put", "codes", "8", r#"{"x":2.5}"#]), 0, "");
    assert_eq!(place.shell("SELECT * FROM codes"), "8|2.5");

    let mut tail = Tail::ready(url, "pairs");
    place.shell("INSERT INTO pairs VALUES (1, 'x')");
    assert_eq!(tail.next(), json!({"type": "upsert", "key": [1, "x"], "value": {"a": 1, "b": "x"}}));
    assert_says(run(url, &["get", "pairs", r#"[1,"x"]"#]), 0, r#""b":"x""#);
    assert_says(run(url, &["get", "pairs", "1"]), 2, "(a, b)");
    assert_says(run(url, &["adopt", "pairs", "--undo"]), 0, "");
    assert_eq!(tail.next(), json!({"type": "reset"}));
}

#[test]
fn a_key_is_never_rounded() {
    let place = flowstore::sqlx::Postgres::place();
    place.shell("CREATE TABLE parts (id numeric PRIMARY KEY, n bigint)");
    run(&place.url, &["adopt", "parts"]);
    let import = |key: &str| {
        run_with(&place.url, &["import", "parts"], format!(r#"{{"key":{key},"value":{{"n":1}}}}"#).as_bytes())
    };
    for key in ["123456789012345678901234", "0.12345678901234567890123"] {
        assert_says(import(key), 2, &format!("line 1: the key {key} would be rounded"));
        run(&place.url, &["put", "parts", key, r#"{"n":1}"#]);
        assert_eq!(place.shell(&format!("DELETE FROM parts WHERE id = {key}; SELECT count(*) FROM parts")), "0");
    }
    assert_prints(import("1.25"), json!({"imported": 1}));
}

#[test]
fn no_password_is_printed() {
    let url = format!("postgres://user:hunter2@127.0.0.1:{}/db", crate::servers::free_port());
    let sqlite = Sqlite::place();
    let broker = format!("nats://user:hunter2@127.0.0.1:{}", crate::servers::free_port());
    let calls: [&[&str]; 6] = [
        &["status"],
        &["--help"],
        &[&url],
        &["status", &url],
        &["--url", "x://u:hunter2@y", "status"],
        &["--url", &sqlite.url, "relay", "--to", &broker],
    ];
    for arguments in calls {
        let (code, output) = run(&url, arguments);
        assert!(
            code == if arguments == ["--help"] { 0 } else { 2 } && !output.contains("hunter2"),
            "{arguments:?}: {output}"
        );
    }
}

#[test]
fn schema_check_exits_by_its_verdict() {
    let place = Sqlite::place();
    let (order, money) = (include_str!("../fixtures/avro/order.avsc"), include_str!("../fixtures/avro/money.avsc"));
    let write = |name: &str, text: &str| std::fs::write(place.file(name), text).map(|()| place.file(name)).unwrap();
    let (old, included) =
        (write("old", &format!("\u{feff}{}", order.replace('\n', "\r\n"))), write("money.avsc", money));
    let new = write("new", &order.replace(r#""fields": ["#, r#""fields": [{"name": "tax", "type": "int"},"#));
    let check = |arguments: &[&str]| run("", &[&["schema", "check"], arguments].concat());
    assert_says(check(&[&old, &new, "--include", &included, "--mode", "forward"]), 0, "compatible");
    assert_says(check(&[&old, &new, &new, "--include", &place.file("")]), 1, "Order.tax");
    let rescaled = write("rescaled", &money.replace(r#""scale": 2"#, r#""scale": 1"#));
    assert_says(check(&[&old, &old, "--include", &rescaled, "--include-old", &included]), 1, "Order.total.amount");
    assert_says(check(&[&old, &new]), 2, "shop.common.Money");
    assert_says(check(&[&old, &place.file("absent"), "--include", &included]), 2, "absent");
}

#[tokio::test(flavor = "multi_thread")]
async fn relay_publishes_to_nats() {
    use flowstore::relay::{Broker, async_nats};

    let (place, server) = (Sqlite::place(), crate::servers::Server::nats());
    let broker = Broker::nats(async_nats::jetstream::new(async_nats::connect(server.nats_url()).await.unwrap()));
    let (db, feed) = (place.connect().await, broker.feed("numbers", flowstore::codec::Json).await.unwrap());
    let numbers = db.store::<String, i64>("numbers").follow(feed).open().await.unwrap();
    let mut relay = command(&place.url, &["relay", "--to", &server.nats_url()]);
    crate::streams::eventually(async || numbers.status().health() == flowstore::Health::Live).await;
    let mut events = numbers.subscribe();
    run(&place.url, &["put", "numbers", "a", "1"]);
    assert_eq!(crate::streams::next_commit(&mut events).await, crate::place::one("a", 1));
    assert_eq!(interrupt(&mut relay), Some(0));
    assert_eq!(place.shell("SELECT expires_at FROM flowstore_relays"), "0", "the lease must be handed over");
}

#[test]
fn schema_check_takes_files_as_javas_tools_do() {
    let place = Sqlite::place();
    std::fs::create_dir_all(place.file("types/shop/common")).unwrap();
    let write = |name: &str, text: &str| std::fs::write(place.file(name), text).map(|()| place.file(name)).unwrap();
    write(
        "types/shop/common/failure.avsc",
        r#"/* Licence. */ {"type": "error", "name": "Failure", "fields": []} // The end."#,
    );
    let order =
        r#"{"type": "record", "name": "Order", "doc": "http://x/*", "fields": [{"name": "why", "type": "Failure"}]}"#;
    let renamed = order.replace(r#""Order""#, r#""Purchase", "aliases": ["Order"]"#);
    let check = |new: String, mode: &str| {
        let (old, new) = (write("old", &format!("// A list.\n[{order}]")), write("new", &new));
        run("", &["schema", "check", &old, &new, "--mode", mode, "--include", &place.file("types")])
    };
    assert_says(check(format!("[{order}]"), "full"), 0, "compatible");
    assert_says(check(format!("[{order}, {}]", order.replace("Order", "OrderV2")), "backward"), 0, "compatible");
    assert_says(check(format!("[{renamed}]"), "backward"), 1, "renamed from Order to Purchase");
    assert_says(check(format!("/* never closed [{order}]"), "full"), 2, "not JSON");
}
