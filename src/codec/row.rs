//! Reads an adopted table's row, as its triggers write it in JSON, into the user's types.
//!
//! SQL has types that JSON lacks, and SQLite has fewer than Rust, so each value is read as what
//! its field asks for: `1` as a `bool`, `"\x00ff"` as bytes, JSON text as a struct, `12.50` as an
//! exact decimal.

use std::borrow::Cow;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{self, DeserializeOwned, Error as _, IntoDeserializer, Visitor};
use serde_json::value::RawValue;

use super::columns::RawRow;
use super::shape::Shape;
use crate::Error;

/// The codec of a row with all of its table's columns.
pub(crate) const NAME: &str = "row";
/// The codec of a row with only some of them.
pub(crate) const PARTIAL: &str = "row:some";

pub(crate) fn is_row(codec: &str) -> bool {
    codec == NAME || codec == PARTIAL
}

/// As in serde_json. Each level is parsed by a call of its own, so its limit does not apply.
const DEEPEST: usize = 128;

type Result<T> = serde_json::Result<T>;

pub(crate) fn decode<T: DeserializeOwned>(json: &[u8]) -> crate::Result<T> {
    let json: &RawValue = serde_json::from_slice(json).map_err(Error::undecodable)?;
    // Tracking the path costs as much as the rest, so only a row that fails is read with it.
    T::deserialize(JsonCell::new(json, 0))
        .or_else(|_| serde_path_to_error::deserialize(JsonCell::new(json, 0)).map_err(Error::undecodable))
}

/// Serde would read a column that is left out as `None`, and a map cannot tell that one is.
pub(crate) fn decode_partial<T: DeserializeOwned>(json: &[u8]) -> crate::Result<T> {
    let row = RawRow::parse(json)?;
    match Shape::of::<T>() {
        Shape::Struct(fields) => match fields.missing(|name| row.has(name)) {
            None => decode(json),
            Some(name) => Err(Error::undecodable(format!("the column {name:?} is not logged"))),
        },
        _ => Err(Error::undecodable("only some of the row's columns are logged")),
    }
}

/// An object's names and values, unparsed. Of equal names the last stays, as it does in `jsonb`.
struct RawFields<'a>(Vec<(&'a RawValue, &'a RawValue)>);

impl<'de> de::Deserialize<'de> for RawFields<'de> {
    fn deserialize<D: de::Deserializer<'de>>(object: D) -> std::result::Result<Self, D::Error> {
        object.deserialize_map(Self(Vec::with_capacity(8)))
    }
}

impl<'de> Visitor<'de> for RawFields<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: de::MapAccess<'de>>(mut self, mut fields: A) -> std::result::Result<Self, A::Error> {
        while let Some(field) = fields.next_entry()? {
            self.0.push(field);
        }
        self.0.reverse();
        self.0.sort_by_key(|(name, _)| name.get().trim_end_matches('"'));
        self.0.dedup_by_key(|(name, _)| name.get());
        Ok(self)
    }
}

struct JsonCell<'a> {
    json: Cow<'a, str>,
    depth: usize,
}

impl<'a> JsonCell<'a> {
    fn new(json: &'a RawValue, depth: usize) -> Self {
        let mut cell = Self { json: json.get().into(), depth };
        // An exponent marks a float, which SQLite prints with surplus digits to keep it exact.
        if cell.is_number()
            && cell.json.contains('e')
            && let Some(shortest) = cell.json.parse().ok().and_then(serde_json::Number::from_f64)
        {
            cell.json = shortest.to_string().into();
        }
        cell
    }

    fn is_number(&self) -> bool {
        self.json.starts_with(|first: char| first == '-' || first.is_ascii_digit())
    }

    /// A string's contents, or anything else as JSON.
    fn text(&self) -> Result<Cow<'_, str>> {
        match self.json.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
            Some(escaped) if escaped.contains('\\') => serde_json::from_str(&self.json).map(Cow::Owned),
            plain => Ok(plain.unwrap_or(&self.json).into()),
        }
    }

    fn bytes(&self) -> Option<Vec<u8>> {
        hex::decode(self.json.strip_prefix(r#""\\x"#)?.strip_suffix('"')?).ok()
    }

    fn plain(&self) -> serde_json::Deserializer<serde_json::de::IoRead<&[u8]>> {
        serde_json::Deserializer::from_reader(self.json.as_bytes())
    }

    /// An array or object, which SQLite keeps as text.
    fn visit_nested<'de, V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let (text, depth) = (self.text()?, self.depth + 1);
        if depth > DEEPEST {
            return Err(serde_json::Error::custom(format!("nested more than {DEEPEST} deep")));
        }
        match text.trim_start().chars().next() {
            Some('[') => {
                let items: Vec<&RawValue> = serde_json::from_str(&text)?;
                let items = SeqDeserializer::new(items.into_iter().map(|item| JsonCell::new(item, depth)));
                de::Deserializer::deserialize_any(items, visitor)
            }
            Some('{') => {
                // Names are cells too, so that a map's keys can be integers.
                let RawFields(fields) = serde_json::from_str(&text)?;
                let fields =
                    fields.into_iter().map(|(name, value)| (JsonCell::new(name, depth), JsonCell::new(value, depth)));
                de::Deserializer::deserialize_any(MapDeserializer::new(fields), visitor)
            }
            _ => de::Deserializer::deserialize_any(&mut self.plain(), visitor),
        }
    }
}

// Parts of the phrases of rust_decimal, uuid and chrono. The test below pins each.
const DECIMAL: &str = "decimal";
const UUID: &str = "UUID";
const TIMESTAMP: &str = "date and time";
const WITH_ZONE: &str = "RFC 3339";

/// Serde tells a deserializer nothing of the wanted type but this phrase. It is how decimals,
/// UUIDs and timestamps are told from other types that ask for a string or for anything.
fn wanted<'de>(visitor: &impl Visitor<'de>) -> String {
    (visitor as &dyn de::Expected).to_string()
}

macro_rules! numbers {
    ($($method:ident => $visit:ident),* $(,)?) => {$(
        fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
            match self.text()?.parse() {
                Ok(number) => visitor.$visit(number),
                Err(_) => self.plain().$method(visitor),
            }
        }
    )*};
}

macro_rules! same_as {
    ($($method:ident($($argument:ty),*) => $other:ident),* $(,)?) => {$(
        fn $method<V: Visitor<'de>>(self, $(_: $argument,)* visitor: V) -> Result<V::Value> {
            self.$other(visitor)
        }
    )*};
}

impl<'de> de::Deserializer<'de> for JsonCell<'_> {
    type Error = serde_json::Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.is_number() && wanted(&visitor).to_lowercase().contains(DECIMAL) {
            visitor.visit_str(&self.json)
        } else {
            self.plain().deserialize_any(visitor)
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &*self.json {
            "0" | "1" => visitor.visit_bool(self.json == "1"),
            _ => self.plain().deserialize_bool(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.json == "null" {
            return self.plain().deserialize_string(visitor);
        }
        let (mut text, wanted) = (self.text()?.into_owned(), wanted(&visitor));
        if wanted.contains(UUID)
            && let Some(bytes) = self.bytes()
        {
            return visitor.visit_bytes(&bytes);
        }
        // SQLite's own timestamps have a space for the `T`, and are in UTC without saying so.
        if wanted.contains(TIMESTAMP) && text.get(10..11).is_some_and(|between| between == " " || between == "T") {
            text.replace_range(10..11, "T");
            if wanted.contains(WITH_ZONE) && !text[11..].contains(['Z', 'z', '+', '-']) {
                text.push('Z');
            }
        }
        visitor.visit_string(text)
    }

    fn deserialize_byte_buf<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.bytes() {
            Some(bytes) => visitor.visit_byte_buf(bytes),
            None => self.plain().deserialize_byte_buf(visitor),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.bytes() {
            Some(bytes) => SeqDeserializer::new(bytes.into_iter()).deserialize_any(visitor),
            None => self.visit_nested(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.json == "null" { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        // serde_json marks its own types, such as `RawValue`, with a `$`.
        if name.starts_with('$') {
            self.plain().deserialize_newtype_struct(name, visitor)
        } else {
            visitor.visit_newtype_struct(self)
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        if self.json.starts_with("\"{") {
            self.json = self.text()?.into_owned().into();
        }
        self.plain().deserialize_enum(name, variants, visitor)
    }

    fn deserialize_identifier<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_str(&self.text()?)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    numbers! {
        deserialize_i8 => visit_i8, deserialize_i16 => visit_i16, deserialize_i32 => visit_i32,
        deserialize_i64 => visit_i64, deserialize_i128 => visit_i128, deserialize_u8 => visit_u8,
        deserialize_u16 => visit_u16, deserialize_u32 => visit_u32, deserialize_u64 => visit_u64,
        deserialize_u128 => visit_u128, deserialize_f32 => visit_f32, deserialize_f64 => visit_f64,
    }

    same_as! {
        deserialize_char() => deserialize_string,
        deserialize_str() => deserialize_string,
        deserialize_bytes() => deserialize_byte_buf,
        deserialize_unit() => deserialize_any,
        deserialize_unit_struct(&'static str) => deserialize_any,
        deserialize_tuple(usize) => deserialize_seq,
        deserialize_tuple_struct(&'static str, usize) => deserialize_seq,
        deserialize_map() => visit_nested,
        deserialize_struct(&'static str, &'static [&'static str]) => visit_nested,
    }
}

impl IntoDeserializer<'_, serde_json::Error> for JsonCell<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_crates_still_say_the_phrases_that_tell_their_types() {
        fn phrase<T: DeserializeOwned>() -> String {
            serde_json::from_str::<T>("true").err().unwrap().to_string()
        }
        let (naive, zoned) = (phrase::<chrono::NaiveDateTime>(), phrase::<chrono::DateTime<chrono::Utc>>());
        assert!(
            phrase::<rust_decimal::Decimal>().to_lowercase().contains(DECIMAL),
            "rust_decimal no longer says {DECIMAL:?}"
        );
        assert!(phrase::<uuid::Uuid>().contains(UUID), "uuid no longer says {UUID:?}");
        assert!(naive.contains(TIMESTAMP) && zoned.contains(TIMESTAMP), "chrono no longer says {TIMESTAMP:?}");
        assert!(
            zoned.contains(WITH_ZONE) && !naive.contains(WITH_ZONE),
            "chrono no longer says {WITH_ZONE:?} for a zone alone"
        );
    }
}
