//! Turns the user's keys into columns.

use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::rows::for_column;
use super::{Column, Fields, TableInfo, join};
use crate::codec::row;
use crate::codec::shape::Shape;
use crate::{Error, Result};

const A_UUID: &str = r#""0a0a0a0a-0a0a-4a0a-8a0a-0a0a0a0a0a0a""#;

impl<Extra> TableInfo<Extra> {
    /// The columns of a key given as JSON.
    pub(super) fn key_fields(&self, key: &str) -> Result<Fields> {
        let parts: Option<Vec<Box<RawValue>>> = match self.key.len() {
            1 => serde_json::from_str(key).ok().map(|only| vec![only]),
            _ => serde_json::from_str(key).ok(),
        };
        let parts =
            parts.filter(|parts| parts.len() == self.key.len() && parts.iter().all(|part| part.get() != "null"));
        let parts = parts.ok_or_else(|| {
            let columns = join(&self.key, ", ", |column| column.name.clone());
            Error::invalid(format!("the key must have one value for each of the columns ({columns})")).at_key(key)
        })?;
        Ok(self.key.iter().zip(parts).map(|(column, part)| (column.name.clone(), for_column(column, part))).collect())
    }

    /// Whether SQL finds only the row whose key is spelled just so. It does not with `citext`, say, or `"007"` for 7.
    pub(super) fn matches_exactly(&self, key: &Fields) -> bool {
        self.key.iter().all(|column| {
            let json = key[&column.name].get();
            match &*column.base_type {
                "smallint" | "integer" | "bigint" | "INTEGER" | "INT" | "BIGINT" => json.parse::<i64>().is_ok(),
                "text" | "character varying" => column.compares_bytes && json.starts_with('"'),
                "uuid" => json.len() == A_UUID.len() && json.bytes().zip(A_UUID.bytes()).all(is_alike),
                _ => false,
            }
        })
    }
}

fn is_alike((byte, pattern): (u8, u8)) -> bool {
    byte == pattern || pattern.is_ascii_hexdigit() && matches!(byte, b'0'..=b'9' | b'a'..=b'f')
}

/// JSON that the column could hold, and JSON that it could not.
fn samples(column: &Column) -> (&'static str, Option<&'static str>) {
    match &*column.base_type {
        "smallint" | "integer" | "bigint" => ("1", Some(A_UUID)),
        "uuid" | "UUID" => (A_UUID, Some("1")),
        "bytea" => (r#""\\x0a0a0a0a0a0a4a0a8a0a0a0a0a0a0a0a""#, Some("1")),
        "date" => (r#""2000-01-01""#, Some("1")),
        "timestamp without time zone" => (r#""2000-01-01T00:00:00""#, Some("1")),
        "timestamp with time zone" => (r#""2000-01-01T00:00:00+00:00""#, Some("1")),
        _ => ("1", None),
    }
}

/// Fails if `K` has the wrong shape for this primary key, or a part of it is of another type than its column.
pub(super) fn check_type<K: DeserializeOwned>(key: &[Column]) -> Result<()> {
    match (Shape::of::<K>(), key.len()) {
        (Shape::Any, _) | (Shape::Other | Shape::Struct(..), 1) => {}
        (Shape::Tuple(parts), columns) if parts == columns || (columns == 1 && key[0].binary) => {}
        _ => {
            let columns = join(key, ", ", |column| column.name.clone());
            return Err(Error::invalid(format!(
                "the primary key is ({columns}): the key type must be its value, or a tuple if composite"
            )));
        }
    }
    let decodes_with = |wrong: Option<&Column>| {
        let parts = join(key, ",", |column| match samples(column) {
            (_, Some(other)) if wrong == Some(column) => other.to_owned(),
            (own, _) => own.to_owned(),
        });
        row::decode::<K>(if key.len() == 1 { parts } else { format!("[{parts}]") }.as_bytes()).is_ok()
    };
    // A type may refuse the sample for a rule of its own. Only taking another type's sample proves it wrong.
    match key.iter().find(|column| !decodes_with(None) && decodes_with(Some(column))) {
        None => Ok(()),
        Some(column) => Err(Error::invalid(format!(
            "the key column {:?} is of type {}, which the key type cannot hold",
            column.name, column.sql_type
        ))),
    }
}
