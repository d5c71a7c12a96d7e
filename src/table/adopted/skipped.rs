//! Finds the values of the fields that serde leaves out, so that a `put` stores the whole value.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde::ser::{self, Error as _, Impossible};
use serde_json::value::RawValue;

use super::unchanged::{Before, reread_with};
use crate::codec::row;
use crate::engine::Fields;
use crate::schema::{Plan, rows};
use crate::{Error, Result};

/// What `skip_serializing_if` commonly tests for.
const EMPTY_VALUES: [&str; 6] = ["null", "[]", "{}", "\"\"", "0", "false"];

/// The value's fields, with those that it skipped for being empty.
pub(crate) fn whole<V: Serialize + DeserializeOwned, Extra>(value: &V, plan: &Plan<Extra>) -> Result<Fields> {
    let mut fields = rows::serialized(value)?;
    let Some(expected) = plan.fields.filter(|expected| fields.len() < expected.count) else { return Ok(fields) };
    let skipped = value.serialize(Skipped(Vec::new())).unwrap_or_default();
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
        value.and_then(|value| value.serialize(Skipped(Vec::new())).ok()).is_some_and(|skipped| skipped.contains(&name))
    })
}

/// Gives the fields that a struct skips on a condition. It never hears of those that are always skipped.
struct Skipped(Vec<Name>);

type Name = &'static str;
type Answer<T = Vec<Name>> = serde_json::Result<T>;

macro_rules! refuse {
    ($($method:ident($($argument:ty),*) $(-> $compound:ident)?),* $(,)?) => {$(
        $(type $compound = Impossible<Vec<Name>, serde_json::Error>;)?

        fn $method(self, $(_: $argument),*) -> Answer<$(Self::$compound)?> {
            Err(serde_json::Error::custom("not a struct"))
        }
    )*};
}

impl ser::Serializer for Skipped {
    type Ok = Vec<Name>;
    type Error = serde_json::Error;
    type SerializeStruct = Self;

    fn serialize_struct(self, _: Name, _: usize) -> Answer<Self> {
        Ok(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Answer {
        value.serialize(self)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Answer {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(self, _: Name, _: u32, _: Name, _: &T) -> Answer {
        self.serialize_unit()
    }

    refuse! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_f32(f32),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_f64(f64),
        serialize_none(), serialize_unit(), serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name),
        serialize_seq(Option<usize>) -> SerializeSeq,
        serialize_tuple(usize) -> SerializeTuple,
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct,
        serialize_tuple_variant(Name, u32, Name, usize) -> SerializeTupleVariant,
        serialize_map(Option<usize>) -> SerializeMap,
        serialize_struct_variant(Name, u32, Name, usize) -> SerializeStructVariant,
    }
}

impl ser::SerializeStruct for Skipped {
    type Ok = Vec<Name>;
    type Error = serde_json::Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, _: Name, _: &T) -> Answer<()> {
        Ok(())
    }

    fn skip_field(&mut self, name: Name) -> Answer<()> {
        self.0.push(name);
        Ok(())
    }

    fn end(self) -> Answer {
        Ok(self.0)
    }
}
