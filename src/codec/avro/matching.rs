//! Which part of a reader's schema takes which part of a writer's. The check and the resolution
//! both go by these rules, so that what passes the one also reads.

use apache_avro::Schema;
use apache_avro::schema::{DecimalSchema, InnerDecimalSchema, RecordField, RecordSchema, SchemaKind, UuidSchema};

use super::AvroSchema;

/// How a type is written, with its size if fixed.
pub(super) fn encoding(schema: &Schema) -> (SchemaKind, usize) {
    match schema {
        Schema::Fixed(fixed)
        | Schema::Duration(fixed)
        | Schema::Uuid(UuidSchema::Fixed(fixed))
        | Schema::Decimal(DecimalSchema { inner: InnerDecimalSchema::Fixed(fixed), .. }) => {
            (SchemaKind::Fixed, fixed.size)
        }
        Schema::Decimal(_) | Schema::BigDecimal | Schema::Uuid(UuidSchema::Bytes) => (SchemaKind::Bytes, 0),
        Schema::Uuid(UuidSchema::String) => (SchemaKind::String, 0),
        Schema::Date | Schema::TimeMillis => (SchemaKind::Int, 0),
        Schema::TimeMicros
        | Schema::TimestampMillis
        | Schema::TimestampMicros
        | Schema::TimestampNanos
        | Schema::LocalTimestampMillis
        | Schema::LocalTimestampMicros
        | Schema::LocalTimestampNanos => (SchemaKind::Long, 0),
        other => (other.into(), 0),
    }
}

pub(super) fn is_logical(schema: &Schema) -> bool {
    encoding(schema).0 != SchemaKind::from(schema)
}

/// Whether the reader's type takes the writer's, without looking inside either. Neither is a
/// reference or a union.
pub(super) fn takes(reader: &Schema, writer: &Schema) -> bool {
    use SchemaKind::{Bytes, Double, Float, Int, Long, String};
    let ((read_as, read_size), (written_as, written_size)) = (encoding(reader), encoding(writer));
    let promotes = matches!(
        (written_as, read_as),
        (Int, Long | Float | Double) | (Long, Float | Double) | (Float, Double) | (String, Bytes) | (Bytes, String)
    );
    let same_name = reader.name().zip(writer.name()).is_none_or(|(read, written)| {
        read.name() == written.name()
            || reader.aliases().into_iter().flatten().any(|alias| alias.name() == written.name())
    });
    // The same number in another unit or scale would be read as another value.
    let same_meaning = match (reader, writer) {
        (Schema::Decimal(read), Schema::Decimal(written)) => {
            read.scale == written.scale && read.precision >= written.precision
        }
        _ => !is_logical(reader) || !is_logical(writer) || SchemaKind::from(reader) == SchemaKind::from(writer),
    };
    (promotes || (read_as, read_size) == (written_as, written_size)) && same_name && same_meaning
}

/// Whether the reader's type, which [`takes`] the writer's, takes each of its values too.
pub(super) fn takes_every_value(reader: &Schema, writer: &Schema) -> bool {
    match reader {
        Schema::String => encoding(writer).0 == SchemaKind::String,
        Schema::Uuid(UuidSchema::String | UuidSchema::Bytes) | Schema::Decimal(_) | Schema::BigDecimal => {
            is_logical(writer)
        }
        _ => true,
    }
}

/// The branch of the reader's union for the writer's type: the same type if it has it, else the
/// first that takes it.
pub(super) fn branch_for<'a>(
    reader: &'a AvroSchema,
    branches: &'a [Schema],
    writer: &Schema,
) -> Option<(usize, &'a Schema)> {
    let fitting =
        branches.iter().map(|branch| reader.follow(branch)).enumerate().filter(|(_, branch)| takes(branch, writer));
    let short_name = |schema: &Schema| schema.name().map(|name| name.name().to_owned());
    fitting.min_by_key(|(_, branch)| {
        (branch.name() != writer.name(), short_name(branch) != short_name(writer), encoding(branch) != encoding(writer))
    })
}

/// The place of the writer's field that fills this one: by name, else by an alias.
pub(super) fn source_of(field: &RecordField, writer: &RecordSchema) -> Option<usize> {
    std::iter::once(&field.name)
        .chain(&field.aliases)
        .find_map(|name| writer.fields.iter().position(|other| other.name == *name))
}

/// The place of the writer's field that this one was renamed to, by the writer's aliases. The specification goes only
/// by the reader's, so an old build would see its default, and write that back over the value.
pub(super) fn renamed_to(field: &RecordField, reader: &RecordSchema, writer: &RecordSchema) -> Option<usize> {
    let place = writer.fields.iter().position(|other| other.aliases.contains(&field.name))?;
    reader.fields.iter().all(|other| source_of(other, writer) != Some(place)).then_some(place)
}

pub(super) fn describe(schema: &Schema) -> std::string::String {
    match (schema, schema.name()) {
        (Schema::Decimal(decimal), _) => format!("decimal({}, {})", decimal.precision, decimal.scale),
        (Schema::Fixed(fixed), _) => format!("{} (fixed, {} bytes)", fixed.name, fixed.size),
        (_, Some(name)) => name.to_string(),
        (Schema::Array(_), _) => "array".into(),
        (Schema::Map(_), _) => "map".into(),
        (Schema::Union(union), _) => {
            format!("[{}]", union.variants().iter().map(describe).collect::<Vec<_>>().join(", "))
        }
        _ => {
            let json = serde_json::json!(schema);
            json["logicalType"].as_str().or(json.as_str()).unwrap_or_default().into()
        }
    }
}
