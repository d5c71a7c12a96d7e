//! Turns the user's values into columns.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::codec::Json;
use crate::engine::{Column, Fields, TableInfo};
use crate::{Error, Result};

/// A value's fields, as serde writes them.
pub(crate) fn serialized(value: &impl Serialize) -> Result<Fields> {
    serde_json::from_str(&Json::to_text(value)?)
        .map_err(|_| Error::invalid("a row must serialize as a struct or map of columns"))
}

impl<Extra> TableInfo<Extra> {
    /// The columns to insert for the fields of any struct.
    pub(crate) fn writable(&self, mut fields: Fields) -> Result<Fields> {
        // SQLite's programs write a document as text.
        for column in self.columns.iter().filter(|column| column.sql_type.starts_with("JSON")) {
            if let Some(document) = fields.get(&column.name).and_then(|field| document_in(column, field)) {
                fields.insert(column.name.clone(), document);
            }
        }
        self.columns_for(fields)
    }

    /// The columns to write for these fields.
    pub(crate) fn columns_for(&self, fields: Fields) -> Result<Fields> {
        let mut writable = Fields::new();
        for (name, value) in fields {
            let missing = || Error::invalid(format!("the table has no column {name:?}"));
            let column = self.columns.iter().find(|column| column.name == name).ok_or_else(missing)?;
            if !column.generated {
                writable.insert(name, for_column(column, whole_numbers(column, value)));
            }
        }
        Ok(writable)
    }
}

/// A value as the dialects' statements take it.
pub(crate) fn for_column(column: &Column, value: Box<RawValue>) -> Box<RawValue> {
    let converted = match &*column.base_type {
        _ if column.is_json() => json_text(column, &value),
        // As text, or PostgreSQL would take a document that is a list for one more dimension.
        _ if column.is_json_array() => {
            map_elements(&value, &|item| (item.get() != "null").then(|| string(item.get()))?)
        }
        "bytea[]" => map_elements(&value, &bytes_text),
        _ if column.binary => bytes_text(&value),
        _ => None,
    };
    converted.unwrap_or(value)
}

fn string(text: &str) -> Option<Box<RawValue>> {
    to_raw_value(text).ok()
}

/// Converts an array's elements. A list that `convert` does not take is a further dimension.
fn map_elements(array: &RawValue, convert: &impl Fn(&RawValue) -> Option<Box<RawValue>>) -> Option<Box<RawValue>> {
    let items: Vec<Box<RawValue>> = serde_json::from_str(array.get()).ok()?;
    let items = items.into_iter().map(|item| convert(&item).or_else(|| map_elements(&item, convert)).unwrap_or(item));
    to_raw_value(&items.collect::<Vec<_>>()).ok()
}

/// JSON travels as text, so that its `null` can be told from SQL's.
fn json_text(column: &Column, value: &RawValue) -> Option<Box<RawValue>> {
    (column.not_null || value.get() != "null").then(|| string(value.get()))?
}

/// The array or object whose text this string is, in a JSON column.
pub(crate) fn document_in(column: &Column, value: &RawValue) -> Option<Box<RawValue>> {
    let text: String = column.is_json().then(|| serde_json::from_str(value.get()).ok())??;
    text.starts_with(['{', '[']).then(|| RawValue::from_string(text).ok())?
}

pub(crate) fn number_refused(column: &Column) -> Error {
    let (name, sql_type, better) =
        (&column.name, &column.sql_type, if column.is_json() { "JSON TEXT" } else { "TEXT" });
    Error::invalid(format!(
        "the column {name:?} of type {sql_type} would keep another number than this one: declare it {better}"
    ))
}

/// Serde gives bytes as an array of numbers, and a UUID as text.
fn bytes_text(value: &RawValue) -> Option<Box<RawValue>> {
    let as_uuid = || {
        let text: &str = serde_json::from_str(value.get()).ok().filter(|text: &&str| text.len() == 36)?;
        hex::decode(text.replace('-', "")).ok().filter(|bytes| bytes.len() == 16)
    };
    let bytes = serde_json::from_str::<Vec<u8>>(value.get()).ok().or_else(as_uuid)?;
    string(&format!("\\x{}", hex::encode(bytes)))
}

/// PostgreSQL refuses `7.0` for an integer, though JSON has only one kind of number.
fn whole_numbers(column: &Column, value: Box<RawValue>) -> Box<RawValue> {
    let is_integer = matches!(column.base_type.trim_end_matches("[]"), "smallint" | "integer" | "bigint");
    let converted = is_integer.then(|| whole_number(&value).or_else(|| map_elements(&value, &whole_number)));
    converted.flatten().unwrap_or(value)
}

fn whole_number(value: &RawValue) -> Option<Box<RawValue>> {
    let json = Some(value.get()).filter(|json| json.contains(['.', 'e', 'E']))?;
    let digits = match json.split_once('.') {
        // Not through a float, which would round a long one.
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole.to_owned(),
        _ => json.parse::<f64>().ok().filter(|number| number.fract() == 0.0)?.to_string(),
    };
    RawValue::from_string(digits).ok()
}

/// Splits rows into runs that one statement can write: of the same columns, and at most `largest` bytes
/// as JSON. A row that is larger still goes alone.
pub(crate) fn pieces(rows: &[Fields], largest: usize) -> Vec<&[Fields]> {
    let size = |row: &Fields| row.iter().map(|(name, value)| name.len() + value.get().len() + 6).sum::<usize>();
    let mut filled = rows.first().map_or(0, size);
    let goes_on = |last: &Fields, next: &Fields| {
        let fits = filled + size(next) <= largest && last.keys().eq(next.keys());
        filled = size(next) + if fits { filled } else { 0 };
        fits
    };
    rows.chunk_by(goes_on).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of rows in each piece, for rows of one column with a text of each length.
    fn split(rows: &[(&str, usize)], largest: usize) -> Vec<usize> {
        let row =
            |(name, length): &(&str, usize)| serialized(&serde_json::json!({*name: "x".repeat(*length)})).unwrap();
        let rows: Vec<Fields> = rows.iter().map(row).collect();
        let pieces = pieces(&rows, largest);
        assert!(pieces.iter().all(|piece| piece.len() == 1 || serde_json::to_vec(piece).unwrap().len() <= largest));
        pieces.iter().map(|piece| piece.len()).collect()
    }

    #[test]
    fn a_batch_is_split_by_bytes_and_by_columns() {
        assert_eq!(split(&[("a", 400); 5], 1000), [2, 2, 1]);
        assert_eq!(split(&[("a", 1), ("a", 2000), ("a", 1), ("a", 1)], 1000), [1, 1, 2]);
        assert_eq!(split(&[("a", 400), ("b", 400), ("b", 400)], 1000), [1, 2]);
        assert_eq!(split(&[("a", 0); 200], 1000), [111, 89], "names and punctuation count");
    }
}
