//! Turns a field's default from JSON into a value. `apache-avro` takes the UTF-8 of a `bytes` default, where each
//! character is one byte, and gives a union inside a default the wrong branch.

use apache_avro::Schema;
use apache_avro::schema::{RecordField, SchemaKind, UnionSchema};
use apache_avro::types::Value;
use serde_json::Value as Json;

use super::AvroSchema;
use super::matching::encoding;
use super::resolve::promote;
use crate::{Error, Result};

/// A record's default is filled from its fields' defaults, which may lead back to it.
const DEEPEST: usize = 64;

pub(super) fn default_of(schema: &AvroSchema, field: &RecordField) -> Result<Value> {
    let default = field.default.as_ref().ok_or_else(|| Error::invalid("the writer lacks it, and it has no default"))?;
    as_type(schema, default, &field.schema, 0).map_err(|misfit| match misfit {
        Misfit::Type => Error::invalid("its default does not fit its type"),
        Misfit::Endless => Error::invalid(format!("its default is nested more than {DEEPEST} deep")),
    })
}

/// The type without the defaults that hold a byte above 127. `apache-avro` would write such a default as UTF-8 where a
/// value leaves the field out. Without the default, it refuses that value.
pub(super) fn without_miswritten(schema: &AvroSchema, of: &Schema) -> Schema {
    let mut copy = of.clone();
    match &mut copy {
        Schema::Array(array) => *array.items = without_miswritten(schema, &array.items),
        Schema::Map(map) => *map.types = without_miswritten(schema, &map.types),
        Schema::Union(union) => {
            let branches = union.variants().iter().map(|branch| without_miswritten(schema, branch)).collect();
            // Defaults have no part in what makes a union valid.
            if let Ok(same) = UnionSchema::new(branches) {
                *union = same;
            }
        }
        Schema::Record(record) => {
            for field in &mut record.fields {
                if default_of(schema, field).is_ok_and(|default| has_high_byte(&default)) {
                    field.default = None;
                }
                field.schema = without_miswritten(schema, &field.schema);
            }
        }
        _ => {}
    }
    copy
}

fn has_high_byte(value: &Value) -> bool {
    match value {
        Value::Bytes(bytes) | Value::Fixed(_, bytes) => !bytes.is_ascii(),
        Value::Union(_, value) => has_high_byte(value),
        Value::Array(items) => items.iter().any(has_high_byte),
        Value::Map(entries) => entries.values().any(has_high_byte),
        Value::Record(fields) => fields.iter().any(|(_, value)| has_high_byte(value)),
        _ => false,
    }
}

enum Misfit {
    /// A union tries its next branch.
    Type,
    Endless,
}

fn as_type(schema: &AvroSchema, json: &Json, of: &Schema, depth: usize) -> Result<Value, Misfit> {
    if depth > DEEPEST {
        return Err(Misfit::Endless);
    }
    let (of, inner) = (schema.follow(of), |json: &Json, of: &Schema| as_type(schema, json, of, depth + 1));
    match (json, of) {
        (_, Schema::Union(union)) => {
            let mut branches: Vec<_> = (0..).zip(union.variants()).collect();
            branches.sort_by_key(|(_, branch)| is_loose_fit(json, schema.follow(branch)));
            let mut tried = branches.into_iter().map(|(place, of)| Ok(Value::Union(place, Box::new(inner(json, of)?))));
            tried.find(|fitted| !matches!(fitted, Err(Misfit::Type))).unwrap_or(Err(Misfit::Type))
        }
        (Json::Array(items), Schema::Array(array)) => {
            items.iter().map(|item| inner(item, &array.items)).collect::<Result<_, _>>().map(Value::Array)
        }
        (Json::Object(entries), Schema::Map(map)) => {
            let entries = entries.iter().map(|(key, value)| Ok((key.clone(), inner(value, &map.types)?)));
            entries.collect::<Result<_, _>>().map(Value::Map)
        }
        (Json::Object(given), Schema::Record(record)) => {
            let fields = record.fields.iter().map(|field| {
                let json = given.get(&field.name).or(field.default.as_ref()).ok_or(Misfit::Type)?;
                Ok((field.name.clone(), inner(json, &field.schema)?))
            });
            fields.collect::<Result<_, _>>().map(Value::Record)
        }
        (_, Schema::Array(_) | Schema::Map(_) | Schema::Record(_)) => Err(Misfit::Type),
        _ => single(json, of).ok_or(Misfit::Type),
    }
}

/// Avro does not allow these, and `apache-avro` does. They come after any branch that truly fits.
fn is_loose_fit(json: &Json, branch: &Schema) -> bool {
    match (json, branch) {
        (Json::String(symbol), Schema::Enum(known)) => !known.symbols.contains(symbol),
        _ => json.is_array() && encoding(branch).0 == SchemaKind::Bytes,
    }
}

fn single(json: &Json, of: &Schema) -> Option<Value> {
    let bytes = |text: &str| text.chars().map(|byte| u8::try_from(byte).ok()).collect::<Option<Vec<u8>>>();
    let value = match (json, encoding(of).0) {
        (Json::String(text), SchemaKind::Bytes) => Value::Bytes(bytes(text)?),
        (Json::String(text), SchemaKind::Fixed) => Value::Fixed(text.chars().count(), bytes(text)?),
        _ => Value::try_from(json.clone()).ok()?,
    };
    // A logical type takes less than the type under it.
    value.clone().resolve(of).ok()?;
    promote(value, of).ok()
}
