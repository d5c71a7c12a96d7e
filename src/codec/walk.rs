//! Walks a value to find what its JSON does not show: floats that JSON cannot hold, and fields that were skipped.

use serde::Serialize;
use serde::ser::{self, Error as _};
use serde_json::{Error, Result};

type Name = &'static str;

pub(super) fn ensure_finite<T: Serialize + ?Sized>(value: &T) -> Result<()> {
    value.serialize(Walk(Vec::new())).map(drop)
}

/// The fields that a struct skips on a condition. It never hears of those that are always skipped.
pub(crate) fn skipped_fields(value: &impl Serialize) -> Vec<Name> {
    value.serialize(Walk(Vec::new())).unwrap_or_default()
}

/// Holds the skipped fields of the outermost struct.
struct Walk(Vec<Name>);

macro_rules! pass {
    ($($method:ident($($argument:ty),*)),* $(,)?) => {$(
        fn $method(self, $(_: $argument),*) -> Result<Vec<Name>> {
            Ok(self.0)
        }
    )*};
}

macro_rules! enter {
    ($($method:ident($($argument:ty),*) -> $compound:ident),* $(,)?) => {$(
        type $compound = Self;

        fn $method(self, $(_: $argument),*) -> Result<Self> {
            Ok(self)
        }
    )*};
}

impl ser::Serializer for Walk {
    type Ok = Vec<Name>;
    type Error = Error;

    fn serialize_f32(self, float: f32) -> Result<Vec<Name>> {
        self.serialize_f64(float.into())
    }

    fn serialize_f64(self, float: f64) -> Result<Vec<Name>> {
        if float.is_finite() { Ok(self.0) } else { Err(Error::custom(format!("JSON has no {float}"))) }
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<Vec<Name>> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Result<Vec<Name>> {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        _: Name,
        value: &T,
    ) -> Result<Vec<Name>> {
        ensure_finite(value).map(|()| self.0)
    }

    pass! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_none(), serialize_unit(), serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name),
    }

    enter! {
        serialize_seq(Option<usize>) -> SerializeSeq,
        serialize_tuple(usize) -> SerializeTuple,
        serialize_tuple_struct(Name, usize) -> SerializeTupleStruct,
        serialize_tuple_variant(Name, u32, Name, usize) -> SerializeTupleVariant,
        serialize_map(Option<usize>) -> SerializeMap,
        serialize_struct(Name, usize) -> SerializeStruct,
        serialize_struct_variant(Name, u32, Name, usize) -> SerializeStructVariant,
    }
}

macro_rules! compound {
    ($($compound:ident { $($method:ident($($argument:ty)?)),* })*) => {$(
        impl ser::$compound for Walk {
            type Ok = Vec<Name>;
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $argument,)? value: &T) -> Result<()> {
                ensure_finite(value)
            })*

            pass! { end() }
        }
    )*};
}

compound! {
    SerializeSeq { serialize_element() }
    SerializeTuple { serialize_element() }
    SerializeTupleStruct { serialize_field() }
    SerializeTupleVariant { serialize_field() }
    SerializeMap { serialize_key(), serialize_value() }
    SerializeStructVariant { serialize_field(Name) }
}

impl ser::SerializeStruct for Walk {
    type Ok = Vec<Name>;
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(&mut self, _: Name, value: &T) -> Result<()> {
        ensure_finite(value)
    }

    fn skip_field(&mut self, name: Name) -> Result<()> {
        self.0.push(name);
        Ok(())
    }

    pass! { end() }
}
