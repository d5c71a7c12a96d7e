//! `flowstore check`, `adopt` and `track`, and that looking changes nothing.

use flowstore::sqlx::Sqlite;
use serde_json::{Value, json};

use crate::cli::{assert_prints, assert_says, run};
use crate::place::{Engine, Place};

on_each_database!(
    check_tells_what_can_be_adopted_and_what_is_logged,
    check_finds_damage_and_repair_keeps_the_columns,
    track_takes_every_table_that_it_can,
    explain_tells_what_would_drop_a_querys_result,
    looking_sets_nothing_up,
    looking_does_not_upgrade,
    printed_scripts_suit_a_migration_file,
);

const USERS: &str = "CREATE TABLE users (id bigint PRIMARY KEY, name text, password text)";

fn check(url: &str, tables: &[&str]) -> (i32, Vec<Value>) {
    let (code, output) = run(url, &[&["check"], tables].concat());
    (code, output.lines().map(|line| serde_json::from_str(line).expect(line)).collect())
}

/// Every object of the database.
fn schema<DB: Engine>(place: &Place<DB>) -> String {
    place.shell(DB::pick(
        "SELECT sql FROM sqlite_schema; PRAGMA journal_mode",
        "SELECT oid, xmin FROM pg_class UNION ALL SELECT oid, xmin FROM pg_proc UNION ALL SELECT oid, xmin FROM pg_trigger ORDER BY 1",
    ))
}

async fn check_tells_what_can_be_adopted_and_what_is_logged<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    place.shell(&format!("{USERS}; CREATE TABLE keyless (n bigint); CREATE TABLE plain (id bigint PRIMARY KEY)"));
    assert_says(run(url, &["adopt", "users", "--columns", "nickname"]), 2, "nickname");
    assert_says(run(url, &["adopt", "users", "--columns", "name", "--max-logged-value", "4096"]), 0, "users");

    let (code, lines) = check(url, &[]);
    let states: Vec<_> = lines.iter().map(|line| json!([line["table"], line["state"]])).collect();
    assert_eq!((code, json!(states)), (0, json!([["users", "whole"], ["keyless", "refused"], ["plain", "adoptable"]])));
    assert!(lines[1]["problem"].as_str().unwrap().contains("no primary key"));
    let logged = json!({"logged": ["id", "name"], "max_logged_value": 4096, "old_values": false, "problem": null});
    assert_prints(run(url, &["check", "USERS"]), logged.clone());
    assert_says(run(url, &["check", "nowhere"]), 2, "no such table");

    place.shell("INSERT INTO users VALUES (1, 'a', 'secret')");
    let (_, row) = run(url, &["get", "users", "1"]);
    assert!(row.contains(r#"{"id":1,"name":"a"}"#), "{row}");
    assert_prints(run(url, &["check", "users"]), logged);

    assert_says(run(url, &["adopt", "users"]), 0, "users");
    assert_prints(
        run(url, &["check", "users"]),
        json!({"logged": ["id", "name", "password"], "max_logged_value": null}),
    );
}

async fn check_finds_damage_and_repair_keeps_the_columns<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    place.shell(USERS);
    assert_says(run(url, &["adopt", "users", "--repair"]), 2, "not adopted");
    run(url, &["adopt", "users", "--columns", "name"]);
    let made_again = format!("DROP TABLE users; {USERS}");
    let disabled = DB::pick(&*made_again, "ALTER TABLE users DISABLE TRIGGER ALL");
    for (migration, words) in [(&*made_again, "triggers are missing"), (disabled, DB::pick("missing", "disabled"))] {
        place.shell(migration);
        let damaged = schema(&place);
        assert_says(run(url, &["check"]), 1, words);
        assert_eq!(schema(&place), damaged);
        assert_says(run(url, &["adopt", "users", "--repair"]), 0, "users");
        assert_prints(run(url, &["check"]), json!({"state": "whole", "logged": ["id", "name"]}));
    }
    place.shell("ALTER TABLE users ADD email text");
    assert_prints(run(url, &["check"]), json!({"state": "whole"}));
    place.shell("ALTER TABLE users RENAME name TO title");
    assert_says(run(url, &["check"]), 1, r#"column \"name\" was renamed or dropped"#);
    place.shell("ALTER TABLE users RENAME TO members");
    assert_says(run(url, &["check", "users"]), 1, "the table is gone");
}

async fn looking_sets_nothing_up<DB: Engine>(place: Place<DB>) {
    place.shell(USERS);
    let before = schema(&place);
    assert_prints(run(&place.url, &["status"]), json!({"format": 0, "stores": [], "log_rows": 0}));
    assert_prints(run(&place.url, &["check"]), json!({"table": "users", "state": "adoptable"}));
    assert_says(run(&place.url, &["adopt", "users", "--print"]), 0, "CREATE TRIGGER");
    assert_says(run(&place.url, &["adopt", "users", "--undo", "--print"]), 2, "not an adopted table");
    assert_eq!(schema(&place), before);
}

async fn track_takes_every_table_that_it_can<DB: Engine>(place: Place<DB>) {
    let url = &place.url;
    let (hard, why) =
        DB::pick(("VIRTUAL TABLE hard USING fts5(n)", "virtual"), ("UNLOGGED TABLE hard (n int)", "unlogged"));
    let elsewhere = DB::pick("", "CREATE SCHEMA other; CREATE TABLE other.t (n int)");
    place.shell(&format!("{USERS}; CREATE TABLE keyless (n bigint); CREATE {hard}; {elsewhere}"));
    let before = schema(&place);
    assert_says(run(url, &["track", "--all", "--print"]), 0, "keyless");
    assert_eq!(schema(&place), before);
    assert_says(run(url, &["track", "users", "nowhere"]), 2, "nowhere");
    assert_prints(run(url, &["status"]), json!({"tracked": []}));

    let (code, output) = run(url, &["track", "--all"]);
    let output: Value = serde_json::from_str(&output).unwrap();
    assert_eq!(
        (code, &output["tracked"], &output["refused"][0]["table"]),
        (0, &json!(["keyless", "users"]), &json!("hard"))
    );
    assert!(output["refused"][0]["problem"].as_str().unwrap().contains(why));
    assert_prints(
        run(url, &["check", "users"]),
        json!({"state": "whole", "adopted": false, "logged": [], "tagged": ["id"]}),
    );

    place.shell(DB::pick("DROP TABLE keyless; CREATE TABLE keyless (n)", "ALTER TABLE keyless DISABLE TRIGGER USER"));
    assert_says(run(url, &["check", "keyless"]), 1, "track --repair");
    assert_says(run(url, &["track", "keyless", "--repair"]), 0, "keyless");
    assert_prints(run(url, &["check", "keyless"]), json!({"state": "whole"}));

    assert_says(run(url, &["track", "users", "hard", "--undo"]), 2, "not a tracked table");
    assert_prints(run(url, &["track", "--all", "--undo"]), json!({"untracked": ["keyless", "users"]}));
    assert_prints(run(url, &["status"]), json!({"tracked": []}));
}

async fn explain_tells_what_would_drop_a_querys_result<DB: Engine>(place: Place<DB>) {
    let (url, sql) = (&place.url, "SELECT name FROM users WHERE id = $1");
    place.shell(&format!("{USERS}; CREATE TABLE loose (n bigint)"));
    assert_eq!(run(url, &["track", "users"]).0, 0);
    let by_id = json!({"table": "users", "scope": "rows", "by": ["id"]});
    assert_prints(run(url, &["explain", sql]), json!({"cached": true, "reason": null, "tables": [by_id]}));
    let whole = json!({"table": "users", "scope": "table", "by": []});
    assert_prints(run(url, &["explain", "SELECT count(*) FROM users"]), json!({"cached": true, "tables": [whole]}));
    assert_says(run(url, &["explain", "SELECT n FROM loose"]), 0, "flowstore track loose");
    assert_prints(run(url, &["explain", "DELETE FROM users"]), json!({"cached": false, "tables": []}));
    assert_says(run(url, &["explain", "SELECT nothing FROM users"]), 2, "nothing");
}

async fn looking_does_not_upgrade<DB: Engine>(place: Place<DB>) {
    crate::format1::load(&place);
    let before = schema(&place);
    assert_prints(run(&place.url, &["status"]), json!({"format": 1, "log_rows": 5}));
    let whole = json!({"table": "people", "state": "whole", "logged": ["id", "name", "age"], "old_values": true});
    assert_prints(run(&place.url, &["check"]), whole.clone());
    assert_says(run(&place.url, &["adopt", "people", "--undo", "--print"]), 0, "DROP");
    let (_, script) = run(&place.url, &["adopt", "people", "--print"]);
    assert_eq!(schema(&place), before);

    place.shell(&format!("BEGIN; {script} COMMIT"));
    assert_prints(run(&place.url, &["status"]), json!({"format": 3}));
    assert_prints(run(&place.url, &["check"]), whole);
}

async fn printed_scripts_suit_a_migration_file<DB: Engine>(place: Place<DB>) {
    place.shell(USERS);
    let (_, up) = run(&place.url, &["adopt", "users", "--columns", "name", "--print"]);
    run(&place.url, &["adopt", "users"]);
    let (_, down) = run(&place.url, &["adopt", "users", "--undo", "--print"]);

    let new = DB::place();
    for (script, state) in [(&down, "adoptable"), (&up, "whole"), (&up, "whole"), (&down, "adoptable"), (&up, "whole")]
    {
        new.shell(&format!("BEGIN; {}; {script} COMMIT", USERS.replace("TABLE", "TABLE IF NOT EXISTS")));
        assert_prints(run(&new.url, &["check"]), json!({"state": state}));
    }
    assert_says(run(&new.url, &["put", "users", "1", r#"{"name":"a"}"#]), 0, "version");
    assert_prints(run(&new.url, &["check"]), json!({"logged": ["id", "name"]}));
}

#[test]
fn reading_does_not_create_a_sqlite_file() {
    let place = Sqlite::place();
    let reads: [&[&str]; 6] = [
        &["status"],
        &["check"],
        &["get", "s", "k"],
        &["remove", "s", "k"],
        &["adopt", "t", "--print"],
        &["prune", "--older-than", "1d"],
    ];
    for arguments in reads {
        assert_says(run(&place.url, arguments), 2, "there is no database file");
    }
    assert!(!std::fs::exists(place.file("test.db")).unwrap());
}
