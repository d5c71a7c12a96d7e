//! Turns the user's keys into columns.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::rows::for_column;
use crate::codec::shape::Shape;
use crate::codec::{Json, row};
use crate::engine::patterns::is_uuid;
use crate::engine::{Column, Fields, TableInfo, join};
use crate::{Error, Result};

const A_UUID: &str = r#""0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a""#;

/// Takes one column's value, or an array for several.
pub(crate) fn fields_of(columns: &[&Column], json: &str) -> Result<Fields> {
    let parts: Option<Vec<Box<RawValue>>> = match columns.len() {
        1 => serde_json::from_str(json).ok().map(|only| vec![only]),
        _ => serde_json::from_str(json).ok(),
    };
    let parts =
        parts.filter(|parts| parts.len() == columns.len()).ok_or_else(|| wrong_shape(columns.iter().copied(), json))?;
    Ok(columns.iter().zip(parts).map(|(column, part)| (column.name.clone(), for_column(column, part))).collect())
}

fn wrong_shape<'a>(columns: impl IntoIterator<Item = &'a Column>, json: &str) -> Error {
    let columns = join(columns, ", ", |column| column.name.clone());
    Error::invalid(format!("the key must have one value for each of the columns ({columns})")).at_key(json)
}

impl<Extra> TableInfo<Extra> {
    /// The columns of a key given as JSON.
    pub(crate) fn key_fields(&self, key: &str) -> Result<Fields> {
        let fields = fields_of(&self.key.iter().collect::<Vec<_>>(), key)?;
        if fields.values().any(|part| part.get() == "null") { Err(wrong_shape(&self.key, key)) } else { Ok(fields) }
    }

    /// Whether the key's columns are certain to take it, so that a look-up cannot fail for its sake.
    pub(crate) fn surely_takes(&self, key: &Fields) -> bool {
        self.key.iter().all(|column| {
            let json = key[&column.name].get();
            match &*column.base_type {
                "smallint" | "integer" | "bigint" | "INTEGER" | "INT" | "BIGINT" => json.parse::<i64>().is_ok(),
                "text" | "character varying" => json.starts_with('"'),
                "uuid" => is_uuid(json),
                _ => false,
            }
        })
    }
}

/// JSON that the column could hold, and JSON that it could not.
fn samples(column: &Column) -> (&'static str, Option<&'static str>) {
    // SQLite's types are in capitals. Its dates and times are left out, since numbers often stand for them.
    match &*column.base_type {
        _ if column.binary => (r#""\\x0a0a0a0a0a0a4a0a8a0a0a0a0a0a0a0a""#, Some("1")),
        _ if column.is_text() => (A_UUID, Some("1")),
        "smallint" | "integer" | "bigint" | "SMALLINT" | "INT" | "INTEGER" | "BIGINT" => ("1", Some(A_UUID)),
        "uuid" | "UUID" => (A_UUID, Some("1")),
        "boolean" | "BOOL" | "BOOLEAN" => ("true", Some(A_UUID)),
        "date" => (r#""2000-01-01""#, Some("1")),
        "timestamp without time zone" => (r#""2000-01-01T00:00:00""#, Some("1")),
        "timestamp with time zone" => (r#""2000-01-01T00:00:00+00:00""#, Some("1")),
        _ => ("1", None),
    }
}

fn has_shape_of<K: DeserializeOwned>(columns: &[&Column]) -> bool {
    match (Shape::of::<K>(), columns.len()) {
        (_, 0) => false,
        (Shape::Any, _) | (Shape::Other | Shape::Struct(..), 1) => true,
        (Shape::Tuple(parts), count) => parts == count || (count == 1 && columns[0].binary),
        _ => false,
    }
}

/// A key of each column's own sample, but for one column's if `other` gives it.
fn sample_key(columns: &[&Column], other: Option<(&Column, &str)>) -> String {
    let parts = join(columns, ",", |column| match other {
        Some((replaced, json)) if replaced == *column => json.to_owned(),
        _ => samples(column).0.to_owned(),
    });
    if columns.len() == 1 { parts } else { format!("[{parts}]") }
}

/// A type may refuse a sample for a rule of its own. Only taking another type's sample proves it wrong.
fn misfit<'c, K: DeserializeOwned>(columns: &[&'c Column]) -> Option<&'c Column> {
    let decodes = |other| row::decode::<K>(sample_key(columns, other).as_bytes()).is_ok();
    // A decimal, say, reads a number too. Plain JSON tells it from an integer, which takes no quotes there.
    let is_digits = |column: &Column| {
        column.is_text() && serde_json::from_str::<K>(&sample_key(columns, Some((column, r#""1""#)))).is_ok()
    };
    let takes_wrong = |column: &'c Column| samples(column).1.is_some_and(|wrong| decodes(Some((column, wrong))));
    columns.iter().copied().find(|column| !decodes(None) && takes_wrong(column) && !is_digits(column))
}

/// Fails if `K` has the wrong shape for this primary key, or a part of it is of another type than its column.
pub(crate) fn check_type<K: DeserializeOwned>(key: &[Column]) -> Result<()> {
    let key: Vec<&Column> = key.iter().collect();
    if !has_shape_of::<K>(&key) {
        let columns = join(key, ", ", |column| column.name.clone());
        return Err(Error::invalid(format!(
            "the primary key is ({columns}): the key type must be its value, or a tuple if composite"
        )));
    }
    let cannot_hold = |column: &Column| {
        format!("the key column {:?} is of type {}, which the key type cannot hold", column.name, column.sql_type)
    };
    misfit::<K>(&key).map_or(Ok(()), |column| Err(Error::invalid(cannot_hold(column))))
}

/// The same for an index's value type.
pub(crate) fn check_index_type<I: Serialize + DeserializeOwned>(columns: &[&Column]) -> Result<()> {
    if !has_shape_of::<I>(columns) {
        return Err(Error::invalid("an index's type must be its one column's, or a tuple of its several columns'"));
    }
    // Any column reads as a `String`, but "7" is not how its users compare a number.
    let as_written = row::decode::<I>(sample_key(columns, None).as_bytes()).and_then(|sample| Json::to_text(&sample));
    let as_written = as_written.and_then(|json| fields_of(columns, &json)).unwrap_or_default();
    let is_text_for_number = |column: &&Column| {
        samples(column).1 == Some(A_UUID)
            && as_written.get(&column.name).is_some_and(|part| part.get().starts_with('"'))
    };
    let has_parts = |column: &Column| column.is_json() || column.base_type.ends_with("[]");
    let unfit = columns.iter().copied().find(|column| has_parts(column) || is_text_for_number(column));
    match unfit.or_else(|| misfit::<I>(columns)) {
        None => Ok(()),
        Some(column) => Err(Error::invalid(format!(
            "the column {:?} is of type {}, which does not fit the index's type {}",
            column.name,
            column.sql_type,
            std::any::type_name::<I>()
        ))),
    }
}
