//! Turns the user's keys and values into columns.

use serde::Serialize;
use serde::de::{self, DeserializeOwned, Visitor};
use serde_json::value::{RawValue, to_raw_value};

use super::{Column, Fields, TableInfo, join};
use crate::codec::Json;
use crate::{Error, Result};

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

    /// The columns to write for a value.
    pub(super) fn value_fields(&self, value: &impl Serialize) -> Result<Fields> {
        let fields: Fields = serde_json::from_str(&Json::to_text(value)?)
            .map_err(|_| Error::invalid("a row must serialize as a struct or map of columns"))?;
        let mut writable = Fields::new();
        for (name, value) in fields {
            let column = self.column(&name)?;
            if !column.generated {
                writable.insert(name, for_column(column, value));
            }
        }
        Ok(writable)
    }

    fn column(&self, name: &str) -> Result<&Column> {
        let missing = || Error::invalid(format!("the table has no column {name:?}"));
        self.columns.iter().find(|column| column.name == name).ok_or_else(missing)
    }

    /// Fails if `V` needs a column which the table lacks, or it or `K` has the wrong shape.
    pub(super) fn check_types<K: DeserializeOwned, V: DeserializeOwned>(&self) -> Result<()> {
        let row = Shape::of::<V>();
        if matches!(row, Shape::Other | Shape::Tuple(_)) {
            return Err(Error::invalid("the value type must be a struct or map of columns"));
        }
        if let Shape::Struct(fields, count) = row {
            // Serde lists a field's aliases too, but says how many fields there really are.
            let absent: Vec<&str> = fields.iter().copied().filter(|name| self.column(name).is_err()).collect();
            if fields.len() - absent.len() < count.unwrap_or(fields.len()) {
                absent.iter().try_for_each(|name| self.column(name).map(drop))?;
            }
        }
        match (Shape::of::<K>(), self.key.len()) {
            (Shape::Any, _) | (Shape::Other | Shape::Struct(..), 1) => Ok(()),
            (Shape::Tuple(parts), columns) if parts == columns || (columns == 1 && self.key[0].binary) => Ok(()),
            _ => {
                let columns = join(&self.key, ", ", |column| column.name.clone());
                Err(Error::invalid(format!(
                    "the primary key is ({columns}): the key type must be its value, or a tuple if composite"
                )))
            }
        }
    }
}

/// Serde gives bytes as an array of numbers, and a UUID as text.
fn for_column(column: &Column, value: Box<RawValue>) -> Box<RawValue> {
    let as_uuid = || {
        let text: &str = serde_json::from_str(value.get()).ok().filter(|text: &&str| text.len() == 36)?;
        hex::decode(text.replace('-', "")).ok().filter(|bytes| bytes.len() == 16)
    };
    let bytes = column.binary.then(|| serde_json::from_str::<Vec<u8>>(value.get()).ok().or_else(as_uuid)).flatten();
    bytes.and_then(|bytes| to_raw_value(&format!("\\x{}", hex::encode(bytes))).ok()).unwrap_or(value)
}

/// What a type asks a deserializer for.
#[derive(Debug, thiserror::Error)]
#[error("{self:?}")]
enum Shape {
    /// The names that it accepts, and how many fields they stand for.
    Struct(&'static [&'static str], Option<usize>),
    Tuple(usize),
    /// It takes whatever it is given.
    Any,
    Other,
}

impl Shape {
    fn of<T: DeserializeOwned>() -> Self {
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
        Err(Shape::Struct(fields, count))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char bytes byte_buf option unit unit_struct newtype_struct seq
        tuple_struct map enum identifier ignored_any
    }
}
