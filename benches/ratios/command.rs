//! The command's `import` and `tail`, each beside `psql`, from the start of the process.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::servers::{Server, program, run};
use crate::{compare, is_wanted};

/// Naming this benchmark too gives the same features, so no dependency is built anew.
fn build() -> PathBuf {
    let arguments = ["build", "--release", "--workspace", "--all-features", "--bin", "flowstore", "--bench", "ratios"];
    run(Command::new(env!("CARGO")).args(arguments).current_dir(env!("CARGO_MANIFEST_DIR")));
    std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join("flowstore")
}

fn millis_to_read(command: &mut Command, input: &Path) -> f64 {
    let started = Instant::now();
    run(command.stdin(File::open(input).unwrap()));
    started.elapsed().as_secs_f64() * 1e3
}

fn millis_to_print(command: &mut Command, lines: usize) -> f64 {
    let (started, mut child) = (Instant::now(), command.stdout(Stdio::piped()).spawn().unwrap());
    let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
    assert_eq!(output.by_ref().take(lines).map(Result::unwrap).count(), lines);
    let time = started.elapsed().as_secs_f64() * 1e3;
    child.kill().and_then(|()| child.wait()).unwrap();
    time
}

pub async fn all() {
    if !is_wanted("feature_import") && !is_wanted("feature_tail") {
        return;
    }
    let (binary, server, folder) = (build(), Server::postgres(true), tempfile::tempdir().unwrap());
    let url = server.postgres_url("postgres");
    let flowstore = |arguments: &[&str]| {
        let mut command = Command::new(&binary);
        command.args(["--url", &url]).args(arguments);
        command
    };
    let psql = |sql: &str| {
        let mut command = Command::new(program("psql"));
        command.args(["-XAtq", "-v", "ON_ERROR_STOP=1", &url, "-c", sql]);
        command
    };
    for rows in [100, 200_000] {
        let file = |name: &str, line: fn(usize, String) -> String| {
            let value = |row| format!(r#"{{"name":"product {row}","price":{row}}}"#);
            std::fs::write(folder.path().join(name), String::from_iter((0..rows).map(|row| line(row, value(row)))))
                .map(|()| folder.path().join(name))
                .unwrap()
        };
        let json = file("json", |key, value| format!("{{\"key\":\"{key}\",\"value\":{value}}}\n"));
        let text = file("text", |key, value| format!("{key}\t{value}\n"));
        // Each gives its time, and the name of the new store or table that it has filled.
        let new_name = || format!("t{}", fastrand::u64(..));
        let import = |name: String| (millis_to_read(&mut flowstore(&["import", &name]), &json), name);
        let copy = |name: String| {
            let sql = format!("CREATE TABLE {name} (key text PRIMARY KEY, value json); COPY {name} FROM STDIN");
            (millis_to_read(&mut psql(&sql), &text), name)
        };
        let ((_, store), (_, table)) = (import(new_name()), copy(new_name()));

        // The rows come between a reset and a `ready`.
        let tail = async || millis_to_print(&mut flowstore(&["tail", &store, "--snapshot"]), rows + 2);
        let select = async || millis_to_print(&mut psql(&format!("SELECT to_json(t) FROM {table} t")), rows);
        compare(&format!("feature_tail_vs_psql_{rows}"), "ms", 5, tail, select).await;
        let (ours, plain) = (async || import(new_name()).0, async || copy(new_name()).0);
        compare(&format!("feature_import_vs_copy_{rows}"), "ms", 5, ours, plain).await;
    }
}
