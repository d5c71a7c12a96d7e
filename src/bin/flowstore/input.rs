//! Reads users' files.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::Failure;

/// A little more than the largest value.
const LONGEST_TEXT: u64 = 65 << 20;

/// UTF-8, or whatever a byte-order mark says.
fn decoded(source: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source))
}

fn within_limit(read: usize) -> Result<usize, Failure> {
    if read as u64 == LONGEST_TEXT { Err("it is longer than the limit of 64 MiB".into()) } else { Ok(read) }
}

pub fn read_text(source: impl Read) -> Result<String, Failure> {
    let mut text = String::new();
    within_limit(decoded(source).take(LONGEST_TEXT).read_to_string(&mut text)?)?;
    Ok(text)
}

pub struct Line {
    pub number: usize,
    pub key: Value,
    pub value: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = r#"{"key":…,"value":…}"#)]
struct Fields {
    key: Value,
    value: Box<RawValue>,
}

/// Every line, so that a bad one is found before anything is written. Blank lines are skipped.
pub fn read_lines(source: impl Read) -> Result<Vec<Line>, Failure> {
    let (mut source, mut lines) = (decoded(source), Vec::new());
    for number in 1.. {
        let mut text = String::new();
        let read =
            source.by_ref().take(LONGEST_TEXT).read_line(&mut text).map_err(Failure::from).and_then(within_limit);
        if read.map_err(|failure| format!("line {number}: {failure}"))? == 0 {
            break;
        }
        // Files joined with `cat` have a byte-order mark at each seam.
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            continue;
        }
        if !text.starts_with('{') {
            return Err(format!(r#"line {number}: expected one {{"key":…,"value":…}} on each line"#).into());
        }
        if text.contains("}\r{") {
            return Err(format!("line {number}: lines must end in LF or CRLF, not CR alone").into());
        }
        let Fields { key, value } = serde_json::from_str(text)
            .map_err(|error| format!("line {number}: {}", error.to_string().replace("line 1 ", "")))?;
        lines.push(Line { number, key, value });
    }
    Ok(lines)
}
