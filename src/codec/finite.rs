//! Finds floats that JSON cannot hold.

use serde::Serialize;
use serde::ser::{self, Error as _};
use serde_json::{Error, Result};

pub(super) fn check<T: Serialize + ?Sized>(value: &T) -> Result<()> {
    value.serialize(Finite)
}

struct Finite;

macro_rules! pass {
    ($($method:ident($($argument:ty),*)),* $(,)?) => {$(
        fn $method(self, $(_: $argument),*) -> Result<()> {
            Ok(())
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

macro_rules! descend {
    ($($method:ident($($argument:ty),*)),* $(,)?) => {$(
        fn $method<T: Serialize + ?Sized>(self, $(_: $argument,)* value: &T) -> Result<()> {
            check(value)
        }
    )*};
}

type Name = &'static str;

impl ser::Serializer for Finite {
    type Ok = ();
    type Error = Error;

    fn serialize_f32(self, float: f32) -> Result<()> {
        self.serialize_f64(float.into())
    }

    fn serialize_f64(self, float: f64) -> Result<()> {
        if float.is_finite() { Ok(()) } else { Err(Error::custom(format!("JSON has no {float}"))) }
    }

    pass! {
        serialize_bool(bool), serialize_char(char), serialize_str(&str), serialize_bytes(&[u8]),
        serialize_i8(i8), serialize_i16(i16), serialize_i32(i32), serialize_i64(i64), serialize_i128(i128),
        serialize_u8(u8), serialize_u16(u16), serialize_u32(u32), serialize_u64(u64), serialize_u128(u128),
        serialize_none(), serialize_unit(), serialize_unit_struct(Name), serialize_unit_variant(Name, u32, Name),
    }

    descend! { serialize_some(), serialize_newtype_struct(Name), serialize_newtype_variant(Name, u32, Name) }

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
        impl ser::$compound for Finite {
            type Ok = ();
            type Error = Error;

            $(fn $method<T: Serialize + ?Sized>(&mut self, $(_: $argument,)? value: &T) -> Result<()> {
                check(value)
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
    SerializeStruct { serialize_field(Name) }
    SerializeStructVariant { serialize_field(Name) }
}
