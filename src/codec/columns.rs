//! Picks columns out of an adopted table's row, with no decoding.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use crate::{Error, Result};

/// Serde borrows a `Cow` only where it is asked to.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

/// Each column's JSON.
pub(crate) struct RawRow<'a>(BTreeMap<Name<'a>, &'a RawValue>);

impl<'a> RawRow<'a> {
    pub fn parse(json: &'a [u8]) -> Result<Self> {
        serde_json::from_slice(json).map(Self).map_err(Error::undecodable)
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(&Name(name.into()))
    }

    fn column(&self, name: &'a str) -> Result<&'a str> {
        let json = self.0.get(&Name(name.into())).ok_or_else(|| Error::undecodable("a column is missing"));
        json.map(|&json| json.get())
    }

    /// One column's JSON, or an array of several. `None` if one is NULL.
    pub fn value_of(&self, names: &'a [String]) -> Result<Option<Cow<'a, str>>> {
        match &names.iter().map(|name| self.column(name)).collect::<Result<Vec<_>>>()?[..] {
            parts if parts.contains(&"null") => Ok(None),
            [only] => Ok(Some(Cow::Borrowed(only))),
            several => Ok(Some(format!("[{}]", several.join(",")).into())),
        }
    }

    /// The row with just these columns, as a load prints it.
    pub fn only(&self, names: impl Iterator<Item = &'a str>) -> Result<Vec<u8>> {
        let fields = names.map(|name| Ok([&Value::from(name).to_string(), ":", self.column(name)?].concat()));
        Ok(["{", &fields.collect::<Result<Vec<_>>>()?.join(","), "}"].concat().into())
    }
}

/// The columns that a store takes from a logged row.
pub(crate) struct Columns {
    pub names: Vec<String>,
    /// The value would take any column that it is given, and its loads give only these.
    pub drops_others: bool,
}

impl Columns {
    fn are_among(&self, row: &RawRow<'_>) -> bool {
        self.names.iter().all(|name| row.has(name))
    }

    pub fn are_in(&self, json: &[u8]) -> bool {
        RawRow::parse(json).map_or(true, |row| self.are_among(&row))
    }

    /// The row to decode, or `None` if it lacks a column. Bad JSON is left for the decoder to name.
    pub fn take_from<'a>(&self, json: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let Ok(row) = RawRow::parse(json) else { return Some(json.into()) };
        if !self.are_among(&row) {
            return None;
        }
        if !self.drops_others || row.0.len() == self.names.len() {
            return Some(json.into());
        }
        row.only(self.names.iter().map(String::as_str)).ok().map(Cow::Owned)
    }
}
