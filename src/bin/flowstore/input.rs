//! Reads users' files.

use std::io::{BufRead, BufReader, BufWriter, Read, Seek, Write};

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tempfile::SpooledTempFile;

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

/// A key's JSON. A number that would be rounded is refused, since it would name another row.
pub fn parse_key(json: &str) -> Result<Value, Failure> {
    let key: Value = serde_json::from_str(json)?;
    match &key {
        Value::Number(number) if number.is_f64() && digits(&number.to_string()) != digits(json) => {
            return Err(format!("the key {json} would be rounded to {number}").into());
        }
        Value::Array(_) => {
            let parts: Vec<&RawValue> = serde_json::from_str(json)?;
            parts.into_iter().try_for_each(|part| parse_key(part.get()).map(drop))?;
        }
        _ => {}
    }
    Ok(key)
}

/// A number's significant digits.
fn digits(number: &str) -> String {
    let mantissa = number.chars().take_while(|c| !matches!(c, 'e' | 'E'));
    mantissa.filter(char::is_ascii_digit).collect::<String>().trim_matches('0').to_owned()
}

pub struct Line {
    pub number: usize,
    pub key: Value,
    pub value: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(expecting = r#"{"key":…,"value":…}"#)]
struct Fields<'a> {
    #[serde(borrow)]
    key: &'a RawValue,
    value: Box<RawValue>,
}

/// Checked lines, kept in a temporary file. So a bad one is found before anything is written, in flat memory.
pub struct Lines {
    file: BufReader<SpooledTempFile>,
    pub count: u64,
    /// The number of the first line whose key is not a string.
    pub first_other_key: Option<usize>,
    read: usize,
}

/// A batch ends at whichever of these it reaches first.
const BATCH_LINES: usize = 5000;
const BATCH_BYTES: usize = 8 << 20;

impl Lines {
    pub fn check(source: impl Read) -> Result<Self, Failure> {
        let (mut source, mut file) = (decoded(source), BufWriter::new(SpooledTempFile::new(BATCH_BYTES)));
        let cannot_keep =
            |error: std::io::Error| format!("cannot keep the input in {}: {error}", std::env::temp_dir().display());
        let (mut count, mut first_other_key, mut text) = (0, None, String::new());
        for number in 1.. {
            let Some(line) = read_line(&mut source, &mut text, number)? else { break };
            count += u64::from(line.is_some());
            first_other_key = first_other_key.or(line.filter(|line| !line.key.is_string()).map(|_| number));
            // Blank lines stay, so that the numbers do.
            writeln!(file, "{}", text.trim_end()).map_err(cannot_keep)?;
        }
        let mut file = file.into_inner().map_err(|error| cannot_keep(error.into_error()))?;
        file.rewind().map_err(cannot_keep)?;
        Ok(Self { file: BufReader::new(file), count, first_other_key, read: 0 })
    }

    pub fn rewind(&mut self) -> Result<(), Failure> {
        self.read = 0;
        Ok(self.file.rewind()?)
    }

    /// Empty at the end.
    pub fn next_batch(&mut self) -> Result<Vec<Line>, Failure> {
        let (mut batch, mut bytes, mut text) = (Vec::new(), 0, String::new());
        while batch.len() < BATCH_LINES && bytes < BATCH_BYTES {
            self.read += 1;
            let Some(line) = read_line(&mut self.file, &mut text, self.read)? else { break };
            bytes += line.iter().map(|_| text.len()).sum::<usize>();
            batch.extend(line);
        }
        Ok(batch)
    }
}

/// `None` at the end, and `Some(None)` for a blank line.
fn read_line(source: &mut impl BufRead, text: &mut String, number: usize) -> Result<Option<Option<Line>>, Failure> {
    text.clear();
    let read = source.take(LONGEST_TEXT).read_line(text).map_err(Failure::from).and_then(within_limit);
    if read.map_err(|failure| format!("line {number}: {failure}"))? == 0 {
        return Ok(None);
    }
    // Files joined with `cat` have a byte-order mark at each seam.
    let text = text.trim_start_matches('\u{feff}').trim();
    if text.is_empty() {
        return Ok(Some(None));
    }
    if !text.starts_with('{') {
        return Err(format!(r#"line {number}: expected one {{"key":…,"value":…}} on each line"#).into());
    }
    if text.contains("}\r{") {
        return Err(format!("line {number}: lines must end in LF or CRLF, not CR alone").into());
    }
    let Fields { key, value } = serde_json::from_str(text)
        .map_err(|error| format!("line {number}: {}", error.to_string().replace("line 1 ", "")))?;
    let key = parse_key(key.get()).map_err(|failure| format!("line {number}: {failure}"))?;
    Ok(Some(Some(Line { number, key, value })))
}
