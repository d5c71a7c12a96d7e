//! Fits a decoded value to the reader's schema. `apache-avro` does that without the writer's
//! schema, so it misses aliases and takes the first of two like records in a union. This walks
//! both schemas, and leaves each single value to that crate.
//!
//! Values here have no logical types: a UUID is its text, and a decimal its bytes. So a field whose type has not
//! changed keeps its bytes.

use apache_avro::schema::{SchemaKind, UuidSchema};
use apache_avro::types::Value;
use apache_avro::{AvroResult, Schema, Uuid};

use super::AvroSchema;
use super::defaults::default_of;
use super::matching::{branch_for, describe, encoding, is_logical, renamed_to, source_of, takes};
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
                let source = |field| source_of(field, written).or_else(|| renamed_to(field, read, written));
                let sources: Vec<Option<usize>> = read.fields.iter().map(source).collect();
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
                        None => default_of(self.reader, field).map_err(Error::undecodable),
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
            (Value::String(text), Schema::Uuid(_), Schema::Uuid(UuidSchema::Bytes)) => {
                Value::Bytes(Uuid::try_parse(&text).map_err(Error::undecodable)?.into_bytes().into())
            }
            (Value::Bytes(bytes), Schema::Uuid(_), Schema::Uuid(UuidSchema::String)) => {
                Value::String(Uuid::from_slice(&bytes).map_err(Error::undecodable)?.to_string())
            }
            (value, ..) => {
                let value = promote(value, read).map_err(Error::undecodable)?;
                if is_logical(read) && !is_logical(written) {
                    // Its writer never meant it as a UUID, say, so it may be none.
                    value.clone().resolve(read).map_err(Error::undecodable)?;
                }
                value
            }
        })
    }
}

/// A single value, as the type that lies under this one holds it.
pub(super) fn promote(value: Value, to: &Schema) -> AvroResult<Value> {
    match encoding(to).0 {
        SchemaKind::Int => value.resolve(&Schema::Int),
        SchemaKind::Long => value.resolve(&Schema::Long),
        SchemaKind::Bytes => value.resolve(&Schema::Bytes),
        SchemaKind::String => value.resolve(&Schema::String),
        SchemaKind::Fixed if matches!(value, Value::Fixed(size, _) if size == encoding(to).1) => Ok(value),
        _ => value.resolve(to),
    }
}
