//! Asks a type what it expects of a deserializer.

use std::cell::Cell;

use serde::de::{self, DeserializeOwned, IntoDeserializer, Visitor};

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{self:?}")]
pub(crate) enum Shape {
    Struct(StructFields),
    Tuple(usize),
    /// It takes whatever it is given.
    Any,
    Other,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct StructFields {
    /// Aliases too.
    pub names: &'static [&'static str],
    /// How many fields the names stand for.
    pub count: usize,
}

impl StructFields {
    /// A field that is not there under any of its names.
    pub fn missing(&self, is_there: impl Fn(&str) -> bool) -> Option<&'static str> {
        let found = self.names.iter().filter(|name| is_there(name)).count();
        self.names.iter().copied().find(|name| found < self.count && !is_there(name))
    }
}

impl Shape {
    pub fn of<T: DeserializeOwned>() -> Self {
        match T::deserialize(Probe(None)).err().unwrap_or(Self::Any) {
            Self::Struct(StructFields { names, .. }) => {
                let count = (0..names.len() as u64).filter(|index| has_field::<T>(*index)).count();
                // A hand-written type may know its fields only by name.
                Self::Struct(StructFields { names, count: if count == 0 { names.len() } else { count } })
            }
            other => other,
        }
    }
}

/// A derived struct takes a field by its index too, and ignores one past its last.
fn has_field<T: DeserializeOwned>(index: u64) -> bool {
    let is_read = Cell::new(false);
    let _ = T::deserialize(Probe(Some((index, FieldValue(&is_read)))));
    is_read.get()
}

/// Notes that it was asked for, and not ignored.
struct FieldValue<'a>(&'a Cell<bool>);

impl<'de> de::Deserializer<'de> for FieldValue<'_> {
    type Error = Shape;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        self.0.set(true);
        Err(Shape::Other)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Other)
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct enum identifier
    }
}

impl IntoDeserializer<'_, Shape> for FieldValue<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl de::Error for Shape {
    fn custom<T: std::fmt::Display>(_: T) -> Self {
        Self::Other
    }
}

/// With a field, offers a struct only that one.
struct Probe<'a>(Option<(u64, FieldValue<'a>)>);

impl<'de> de::Deserializer<'de> for Probe<'_> {
    type Error = Shape;

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Any)
    }

    fn deserialize_str<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Other)
    }

    fn deserialize_string<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Other)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Other)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Other)
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, parts: usize, _: V) -> Result<V::Value, Shape> {
        Err(Shape::Tuple(parts))
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Shape> {
        match self.0 {
            Some(field) => visitor.visit_map(de::value::MapDeserializer::new(std::iter::once(field))),
            None => Err(Shape::Struct(StructFields { names: fields, count: fields.len() })),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &str, visitor: V) -> Result<V::Value, Shape> {
        // serde_json marks its own types, such as `RawValue`, with a `$`.
        if name.starts_with('$') { Err(Shape::Any) } else { visitor.visit_newtype_struct(self) }
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf option unit unit_struct seq
        tuple_struct map enum identifier ignored_any
    }
}
