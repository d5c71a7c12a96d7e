//! What to ask SQL for, to find the rows that have a key or an index's value.
//!
//! SQL's `=` and Rust's `==` can disagree in two ways:
//! - SQL takes `Tea` for `tea` in a case-blind column. It finds the row, but changes name that row otherwise.
//! - A time or a UUID that is kept as text has many spellings, which its Rust type reads alike. SQL is asked for each.

use serde::Serialize;
use serde_json::value::RawValue;

use super::keys::fields_of;
use crate::Result;
use crate::codec::Json;
use crate::engine::patterns::{Time, is_uuid};
use crate::engine::{Column, Dialect, Fields, join};

/// A value of some columns, to look up.
pub(crate) struct Sought {
    /// Its own comes first. There are none if no row can have it.
    pub spellings: Vec<Fields>,
    /// SQL finds just the rows that read as this value. So a change that matters to it names it.
    pub is_exact: bool,
}

impl Sought {
    /// `read` is how the value's type reads a row's JSON for these columns.
    pub fn of<T: Serialize + Eq, DB: Dialect>(
        columns: &[&Column],
        value: &T,
        read: impl Fn(&str) -> Result<T>,
    ) -> Result<Self> {
        let own = fields_of(columns, &Json::to_text(value)?)?;
        let part = |column: &Column| own[&column.name].get();
        let reads_as_value_with = |replaced: &Column, json: &str| {
            let parts = join(columns, ",", |column| if *column == replaced { json } else { part(column) }.to_owned());
            read(&if columns.len() == 1 { parts } else { format!("[{parts}]") }).is_ok_and(|read| read == *value)
        };
        // A number does not name a text, whose digits it may have changed, unless its type reads that text.
        let can_match = |column: &&Column| match part(column) {
            "null" => false,
            json if column.is_text() && json.parse::<f64>().is_ok() => {
                reads_as_value_with(column, &format!("\"{json}\""))
            }
            json => DB::key_type_admits(column, json),
        };
        if !columns.iter().all(can_match) {
            return Ok(Self { spellings: Vec::new(), is_exact: true });
        }
        let (mut spellings, mut is_exact) = (vec![own.clone()], true);
        for column in columns {
            let mut others = if column.is_canonical { Vec::new() } else { other_spellings(part(column)) };
            others.retain(|other| other != part(column) && reads_as_value_with(column, other));
            is_exact &= DB::only_match(column, part(column)).is_some_and(|only| reads_as_value_with(column, &only));
            // A time can be kept with any offset, and those are not asked for.
            is_exact &= others.is_empty() || is_uuid(part(column));
            spellings.extend(respelled(&spellings, column, others));
        }
        Ok(Self { spellings, is_exact })
    }

    /// Whether a row may have it in another form than its own.
    pub fn may_be_respelled(&self) -> bool {
        !self.is_exact || self.spellings.len() > 1
    }
}

/// How other programs write what may be a UUID or a time.
fn other_spellings(json: &str) -> Vec<String> {
    if is_uuid(json) {
        return vec![json.to_uppercase(), format!(r#""\\x{}""#, json.replace(['"', '-'], ""))];
    }
    let Some(time) = Time::of(json) else { return Vec::new() };
    let mut all = Vec::new();
    for zone in Time::UTC.into_iter().chain([time.zone]) {
        for digits in [0, 3, 6, 9] {
            all.extend(['T', ' '].map(|between| Time { zone, ..time }.to_json(between, digits)));
        }
    }
    all.sort_unstable();
    all.dedup();
    all
}

/// Each of `spellings`, with each of `others` for this column.
fn respelled(spellings: &[Fields], column: &Column, others: Vec<String>) -> Vec<Fields> {
    let mut all = Vec::new();
    for other in others.into_iter().filter_map(|other| RawValue::from_string(other).ok()) {
        all.extend(spellings.iter().cloned().map(|mut fields| {
            fields.insert(column.name.clone(), other.clone());
            fields
        }));
    }
    all
}
