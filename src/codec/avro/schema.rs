use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use apache_avro::Schema;
use apache_avro::rabin::Rabin;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::schema::{Name, ResolvedSchema};
use apache_avro::writer::datum::GenericDatumWriter;
use json_comments::StripComments;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::normalize::{Definitions, Keep, defined_name};
use super::{Compatibility, compatibility, defaults, resolve};
use crate::model::Kind;
use crate::{Error, Result};

/// A self-contained Avro schema. Cheap to clone. Displays as JSON.
#[derive(Clone)]
pub struct AvroSchema(Arc<Parsed>);

struct Parsed {
    root: Schema,
    /// `root` without logical types, by which values are resolved.
    structure: Schema,
    /// `root` as serde writes by it.
    for_writing: OnceLock<Schema>,
    named: HashMap<Name, Schema>,
    json: Value,
    /// The schema as far as it decides what bytes mean.
    meaning: Value,
    fingerprint: u64,
}

fn parse_json(files: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Vec<Value>> {
    // Java's parser allows comments, so real files have them.
    let parse =
        |text: &str| serde_json::from_reader(StripComments::new(text.trim_start_matches('\u{feff}').as_bytes()));
    let parsed = files.into_iter().map(|file| parse(file.as_ref())).collect::<Result<_, _>>();
    parsed.map_err(|error| Error::caused_by(Kind::Invalid, error).context("the schema is not JSON"))
}

fn define(files: &[Value]) -> Definitions<'_> {
    let mut definitions = Definitions::default();
    files.iter().enumerate().for_each(|(place, file)| definitions.add(file, "", place));
    definitions
}

fn invalid(error: apache_avro::Error) -> Error {
    Error::caused_by(Kind::Invalid, error).context("the schema is not valid Avro")
}

fn read_whole<T>(
    schema: &Schema,
    mut datum: &[u8],
    read: impl FnOnce(&GenericDatumReader, &mut &[u8]) -> apache_avro::AvroResult<T>,
) -> Result<T> {
    let reader = GenericDatumReader::builder(schema).build().map_err(Error::undecodable)?;
    let value = read(&reader, &mut datum).map_err(Error::undecodable)?;
    if datum.is_empty() {
        Ok(value)
    } else {
        Err(Error::undecodable(format!("{} bytes follow the datum", datum.len())))
    }
}

impl AvroSchema {
    /// Parses the texts of one or more `.avsc` files, in any order. The schema is the one that no
    /// other file refers to.
    ///
    /// # Errors
    /// A file is not Avro, a type is not defined, or no single file is the top one.
    pub fn parse(files: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let files = parse_json(files)?;
        let definitions = define(&files);
        let is_used =
            |name: &str, own: usize| definitions.references.iter().any(|(used, by)| used == name && *by != own);
        let mut tops = files
            .iter()
            .enumerate()
            .filter(|(place, file)| defined_name(file, "").is_none_or(|name| !is_used(&name, *place)));
        match (tops.next(), tops.next()) {
            (Some((_, top)), None) => Self::build(top, &definitions),
            _ => Err(Error::invalid("no single file is the top of the schema: name it with `parse_with`")),
        }
    }

    /// Parses `top`, with other files that it may refer to.
    ///
    /// # Errors
    /// A file is not Avro, or a type is not defined.
    pub fn parse_with(top: &str, includes: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let files = [parse_json([top])?, parse_json(includes)?].concat();
        Self::build(&files[0], &define(&files))
    }

    fn build<'a>(top: &'a Value, definitions: &Definitions<'a>) -> Result<Self> {
        let json = definitions.expand(top, Keep::All)?;
        let root = Schema::parse(definitions.expand(top, Keep::Parsable)?).map_err(invalid)?;
        let resolved = ResolvedSchema::new(&root).map_err(invalid)?;
        let named = resolved.get_names().iter().map(|(name, schema)| (name.clone(), Schema::clone(schema))).collect();
        // apache-avro's canonical form keeps traces of logical types, which the specification drops.
        let structure = Schema::parse(definitions.expand(top, Keep::Structure)?).map_err(invalid)?;
        let fingerprint =
            structure.fingerprint::<Rabin>().bytes.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte));
        let meaning = definitions.expand(top, Keep::Meaning)?;
        Ok(Self(Arc::new(Parsed { meaning, root, structure, for_writing: OnceLock::new(), named, json, fingerprint })))
    }

    /// The specification's 64-bit fingerprint (CRC-64-AVRO).
    pub fn fingerprint(&self) -> u64 {
        self.0.fingerprint
    }

    /// Checks that this schema may follow each of `earlier`.
    ///
    /// # Errors
    /// One that lists each break: the field's path, who would break, and the mend.
    pub fn check<'a>(&self, earlier: impl IntoIterator<Item = &'a Self>, mode: Compatibility) -> Result<()> {
        compatibility::check(self, earlier, mode, true)
    }

    /// Encodes a value as a bare datum, with no header.
    ///
    /// # Errors
    /// The value does not fit the schema.
    pub fn write<T: Serialize>(&self, value: &T) -> Result<Vec<u8>> {
        let schema = self.0.for_writing.get_or_init(|| defaults::without_miswritten(self, self.root()));
        let written = GenericDatumWriter::builder(schema).build().and_then(|writer| writer.write_ser_to_vec(value));
        written.map_err(|error| Error::caused_by(Kind::Invalid, error).context("does not fit its Avro schema"))
    }

    /// Reads a bare datum that was written with `writer`, as a store with this schema would.
    ///
    /// # Errors
    /// Undecodable, if the bytes are not such a datum or it does not resolve to this schema.
    pub fn read<T: DeserializeOwned>(&self, writer: &Self, datum: &[u8]) -> Result<T> {
        if self.means_the_same_as(writer) {
            return read_whole(self.root(), datum, |reader, bytes| reader.read_deser(bytes));
        }
        read_whole(self.root(), &self.convert(writer, datum)?, |reader, bytes| reader.read_deser(bytes))
    }

    /// Like [`read`](Self::read), without a Rust type: gives the datum as this schema writes it.
    ///
    /// # Errors
    /// As for `read`.
    pub fn convert(&self, writer: &Self, datum: &[u8]) -> Result<Vec<u8>> {
        let written = read_whole(&writer.0.structure, datum, |reader, bytes| reader.read_value(bytes))?;
        let value = resolve::resolve(written, writer, self)?;
        let datum_writer = GenericDatumWriter::builder(&self.0.structure).validate(false).build();
        datum_writer.and_then(|writer| writer.write_value_to_vec(value)).map_err(Error::undecodable)
    }

    #[cfg(feature = "confluent")]
    pub(super) fn is_identical_to(&self, other: &Self) -> bool {
        self.0.json == other.0.json
    }

    pub(super) fn means_the_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.meaning == other.0.meaning
    }

    pub(super) fn root(&self) -> &Schema {
        &self.0.root
    }

    /// The definition, if this is a reference.
    pub(super) fn follow<'a>(&'a self, schema: &'a Schema) -> &'a Schema {
        match schema {
            Schema::Ref { name } => self.0.named.get(name).unwrap_or(schema),
            _ => schema,
        }
    }
}

impl fmt::Display for AvroSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.json.fmt(f)
    }
}

impl fmt::Debug for AvroSchema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "AvroSchema({self})")
    }
}
