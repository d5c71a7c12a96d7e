//! The columns that a store over an adopted table takes from a logged row.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::value::RawValue;

pub(crate) struct Columns {
    pub names: Vec<String>,
    /// The value would take any column that it is given, and its loads give only these.
    pub drops_others: bool,
}

/// Serde borrows a `Cow` only where it is asked to.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize, serde::Serialize)]
struct Name<'a>(#[serde(borrow)] Cow<'a, str>);

type Row<'a> = BTreeMap<Name<'a>, &'a RawValue>;

impl Columns {
    fn are_among(&self, row: &Row<'_>) -> bool {
        self.names.iter().all(|name| row.contains_key(&Name(name.into())))
    }

    pub fn are_in(&self, json: &[u8]) -> bool {
        serde_json::from_slice(json).map_or(true, |row| self.are_among(&row))
    }

    /// The row to decode, or `None` if it lacks a column. Bad JSON is left for the decoder to name.
    pub fn take_from<'a>(&self, json: &'a [u8]) -> Option<Cow<'a, [u8]>> {
        let Ok(mut row) = serde_json::from_slice::<Row<'_>>(json) else { return Some(json.into()) };
        if !self.are_among(&row) {
            return None;
        }
        if !self.drops_others || row.len() == self.names.len() {
            return Some(json.into());
        }
        row.retain(|name, _| self.names.iter().any(|wanted| *wanted == name.0));
        serde_json::to_vec(&row).ok().map(Cow::Owned)
    }
}
