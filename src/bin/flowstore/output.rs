use std::fmt::Display;
use std::io::{BufWriter, Write};

use serde::Serialize;

use crate::Failure;

pub fn print_line(line: impl Display) -> Result<(), Failure> {
    let mut stdout = std::io::stdout().lock();
    writeln!(stdout, "{line}")?;
    Ok(stdout.flush()?)
}

pub fn print_json(value: &impl Serialize) -> Result<(), Failure> {
    print_json_lines([value])
}

/// Flushes once, at the end.
pub fn print_json_lines(values: impl IntoIterator<Item = impl Serialize>) -> Result<(), Failure> {
    let mut stdout = BufWriter::new(std::io::stdout().lock());
    for value in values {
        let mut line = serde_json::to_vec(&value)?;
        // Stored JSON is passed on as it is, and a line break in it can only be white space.
        line.retain(|byte| !matches!(byte, b'\n' | b'\r'));
        line.push(b'\n');
        stdout.write_all(&line)?;
    }
    Ok(stdout.flush()?)
}

/// Prints to standard error, with no password from the arguments in it.
pub fn complain(message: impl Display) {
    let mut message = message.to_string();
    for argument in std::env::args_os().map(|argument| argument.to_string_lossy().into_owned()) {
        let credentials = argument.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
        if let Some((credentials, _)) = credentials {
            message = message.replace(&format!("{credentials}@"), "***@");
        }
        if let Some((_, password)) = argument.split_once("password=") {
            message = message.replace(&format!("password={password}"), "password=***");
        }
    }
    let _ = writeln!(std::io::stderr(), "{message}");
}
