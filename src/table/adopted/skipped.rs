//! Finds the values of the fields that serde leaves out, so that a `put` stores the whole value.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::unchanged::{Before, reread_with};
use crate::codec::row;
use crate::codec::walk::skipped_fields;
use crate::engine::Fields;
use crate::schema::{Plan, rows};
use crate::{Error, Result};

/// What `skip_serializing_if` commonly tests for.
const EMPTY_VALUES: [&str; 6] = ["null", "[]", "{}", "\"\"", "0", "false"];

/// The value's fields, with those that it skipped for being empty.
pub(crate) fn whole<V: Serialize + DeserializeOwned, Extra>(value: &V, plan: &Plan<Extra>) -> Result<Fields> {
    let mut fields = rows::serialized(value)?;
    let Some(expected) = plan.fields.filter(|expected| fields.len() < expected.count) else { return Ok(fields) };
    let skipped = skipped_fields(value);
    let left_out = plan.columns().into_iter().filter(|column| {
        expected.names.contains(&&*column.name)
            && !column.generated
            && !plan.table.is_key(column)
            && !fields.contains_key(&column.name)
    });
    for column in left_out.collect::<Vec<_>>() {
        let empty = skipped.contains(&&*column.name).then(|| empty_value::<V>(&fields, &column.name)).flatten();
        let unknown = format!(
            "the value does not serialize its field {:?}, so the column would keep its old value: serialize it, or take it out of the type",
            column.name
        );
        fields.insert(column.name.clone(), empty.ok_or_else(|| Error::invalid(unknown))?);
    }
    Ok(fields)
}

/// The same for a type that does not list its fields, as with `flatten`. It has skipped a field if it gives that
/// for the stored row, and stops giving it once the column is empty. A map never stops.
pub(crate) fn add_unlisted<V: Serialize + DeserializeOwned>(fields: &mut Fields, name: &str, before: &Before) {
    if fields.contains_key(name) || !before.reread.contains_key(name) {
        return;
    }
    for empty in EMPTY_VALUES.into_iter().filter_map(|empty| RawValue::from_string(empty.into()).ok()) {
        match reread_with::<V>(&before.stored, name, &empty).map(|mut reread| reread.remove(name)) {
            Some(None) => {
                fields.insert(name.into(), empty);
                return;
            }
            // It would have given a null, had it meant one.
            Some(Some(given)) if given.get() == "null" => return,
            _ => {}
        }
    }
}

/// The one that the field reads, and then skips again.
fn empty_value<V: Serialize + DeserializeOwned>(fields: &Fields, name: &str) -> Option<Box<RawValue>> {
    EMPTY_VALUES.into_iter().filter_map(|empty| RawValue::from_string(empty.into()).ok()).find(|empty| {
        let mut fields = fields.clone();
        fields.insert(name.into(), empty.clone());
        let value = serde_json::to_vec(&fields).ok().and_then(|json| row::decode::<V>(&json).ok());
        value.is_some_and(|value| skipped_fields(&value).contains(&name))
    })
}
