//! Asks a type what it expects of a deserializer.

use serde::de::{self, DeserializeOwned, Visitor};

#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("{self:?}")]
#[cfg_attr(not(any(feature = "sqlite", feature = "postgres")), expect(dead_code))]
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
        T::deserialize(Probe).err().unwrap_or(Self::Any)
    }
}

impl de::Error for Shape {
    fn custom<T: std::fmt::Display>(_: T) -> Self {
        Self::Other
    }
}

struct Probe;

impl<'de> de::Deserializer<'de> for Probe {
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
        // Refusing an empty sequence, a derived struct expects "struct Name with N elements".
        let refusal =
            visitor.visit_seq(de::value::SeqDeserializer::<_, de::value::Error>::new(std::iter::empty::<u8>()));
        let count = refusal.err().and_then(|refusal| refusal.to_string().rsplit(' ').nth(1)?.parse().ok());
        Err(Shape::Struct(StructFields { names: fields, count: count.unwrap_or(fields.len()) }))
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
