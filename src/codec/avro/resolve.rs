//! Fits a decoded value to the reader's schema. `apache-avro` does that without the writer's
//! schema, so it misses aliases and takes the first of two like records in a union. This walks
//! both schemas, and leaves each single value to that crate.

use apache_avro::Schema;
use apache_avro::schema::{RecordField, SchemaKind};
use apache_avro::types::Value;

use super::AvroSchema;
use super::matching::{branch_for, describe, is_logical, source_of, takes};
use crate::{Error, Result};

pub(super) fn resolve(value: Value, writer: &AvroSchema, reader: &AvroSchema) -> Result<Value> {
    Resolver { writer, reader }.resolve(value, writer.root(), reader.root())
}

struct Resolver<'a> {
    writer: &'a AvroSchema,
    reader: &'a AvroSchema,
}

impl Resolver<'_> {
    fn resolve(&self, value: Value, written: &Schema, read: &Schema) -> Result<Value> {
        let (written, read) = (self.writer.follow(written), self.reader.follow(read));
        let mismatch = || Error::undecodable(format!("{} cannot be read as {}", describe(written), describe(read)));
        Ok(match (value, written, read) {
            (Value::Union(place, value), Schema::Union(union), _) => {
                self.resolve(*value, union.variants().get(place as usize).ok_or_else(mismatch)?, read)?
            }
            (value, _, Schema::Union(union)) => {
                let (place, branch) = branch_for(self.reader, union.variants(), written).ok_or_else(mismatch)?;
                Value::Union(place as u32, Box::new(self.resolve(value, written, branch)?))
            }
            _ if !takes(read, written) => return Err(mismatch()),
            (Value::Record(values), Schema::Record(written), Schema::Record(read)) => {
                let sources: Vec<Option<usize>> = read.fields.iter().map(|field| source_of(field, written)).collect();
                let mut values: Vec<Value> = values.into_iter().map(|(_, value)| value).collect();
                let fields = read.fields.iter().zip(&sources).enumerate().map(|(done, (field, source))| {
                    let value = match *source {
                        // An alias can make two fields read the same one.
                        Some(place) if sources[done + 1..].contains(source) => {
                            self.resolve(values[place].clone(), &written.fields[place].schema, &field.schema)
                        }
                        Some(place) => self.resolve(
                            std::mem::replace(&mut values[place], Value::Null),
                            &written.fields[place].schema,
                            &field.schema,
                        ),
                        None => self.default_of(field),
                    };
                    Ok((field.name.clone(), value.map_err(|error| error.context(format!("field {}", field.name)))?))
                });
                Value::Record(fields.collect::<Result<_>>()?)
            }
            (Value::Array(items), Schema::Array(written), Schema::Array(read)) => Value::Array(
                items.into_iter().map(|item| self.resolve(item, &written.items, &read.items)).collect::<Result<_>>()?,
            ),
            (Value::Map(entries), Schema::Map(written), Schema::Map(read)) => {
                let entries = entries
                    .into_iter()
                    .map(|(key, value)| Ok((key, self.resolve(value, &written.types, &read.types)?)));
                Value::Map(entries.collect::<Result<_>>()?)
            }
            (value, ..) if is_logical(written) && SchemaKind::from(written) != SchemaKind::from(read) => {
                without_logical_type(value, written)?.resolve(read).map_err(Error::undecodable)?
            }
            (value, ..) => value.resolve(read).map_err(Error::undecodable)?,
        })
    }

    fn default_of(&self, field: &RecordField) -> Result<Value> {
        let default =
            field.default.as_ref().ok_or_else(|| Error::undecodable("the writer lacks it, and it has no default"))?;
        let as_type = |schema: &Schema| match (default, schema) {
            // Each character of such a default is one byte, where apache-avro would take its UTF-8.
            (serde_json::Value::String(text), Schema::Bytes) => {
                Ok(Value::Bytes(text.chars().map(|byte| byte as u8).collect()))
            }
            _ => Value::try_from(default.clone())?.resolve_with_names(schema, self.reader.named()),
        };
        let Schema::Union(union) = &field.schema else { return as_type(&field.schema).map_err(Error::undecodable) };
        let mut branches = (0..).zip(union.variants());
        let fitting = branches.find_map(|(place, branch)| Some(Value::Union(place, Box::new(as_type(branch).ok()?))));
        fitting.ok_or_else(|| Error::undecodable("its default fits no branch of its union"))
    }
}

/// The value as a reader that knows nothing of its logical type sees it.
fn without_logical_type(value: Value, written: &Schema) -> Result<Value> {
    Ok(match (value, written) {
        (Value::Date(number) | Value::TimeMillis(number), _) => Value::Int(number),
        (
            Value::TimeMicros(number)
            | Value::TimestampMillis(number)
            | Value::TimestampMicros(number)
            | Value::TimestampNanos(number)
            | Value::LocalTimestampMillis(number)
            | Value::LocalTimestampMicros(number)
            | Value::LocalTimestampNanos(number),
            _,
        ) => Value::Long(number),
        (Value::Uuid(uuid), Schema::Uuid(apache_avro::schema::UuidSchema::String)) => Value::String(uuid.to_string()),
        (Value::Uuid(uuid), _) => Value::Bytes(uuid.as_bytes().to_vec()),
        (Value::Decimal(decimal), _) => Value::Bytes(Vec::try_from(decimal).map_err(Error::undecodable)?),
        (Value::Duration(duration), _) => Value::Bytes(<[u8; 12]>::from(duration).to_vec()),
        (other, _) => other,
    })
}
