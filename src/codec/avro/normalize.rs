//! Joins `.avsc` files into one self-contained schema, since `apache-avro` needs each type defined
//! before its use. It works on JSON and leaves the judging to that crate.

use std::collections::{HashMap, HashSet};

use apache_avro::schema::Alias;
use serde_json::{Map, Value};

use crate::{Error, Result};

const DEEPEST: usize = 100;
const PRIMITIVES: [&str; 8] = ["null", "boolean", "int", "long", "float", "double", "bytes", "string"];

/// Which attributes stay.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    All,
    /// All but a type's aliases that are not names. Avro allows them, `apache-avro` does not, and no writer has such a name.
    Parsable,
    /// What decides how bytes are read.
    Meaning,
    /// What the specification's fingerprint covers.
    Structure,
}

impl Keep {
    fn attribute(self, name: &str) -> bool {
        let structural = ["type", "name", "fields", "symbols", "items", "values", "size"].contains(&name);
        match self {
            Self::All | Self::Parsable => true,
            Self::Meaning => structural || ["logicalType", "precision", "scale"].contains(&name),
            Self::Structure => structural,
        }
    }
}

fn qualify(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() {
        name.trim_start_matches('.').to_owned()
    } else {
        format!("{namespace}.{name}")
    }
}

fn namespace_of(full_name: &str) -> &str {
    full_name.rsplit_once('.').map_or("", |(namespace, _)| namespace)
}

/// The full name that a schema defines, if it defines one.
pub(super) fn defined_name(schema: &Value, enclosing: &str) -> Option<String> {
    matches!(schema["type"].as_str()?, "record" | "error" | "enum" | "fixed").then_some(())?;
    Some(qualify(schema["name"].as_str()?, schema["namespace"].as_str().unwrap_or(enclosing)))
}

/// Named types by their full names.
#[derive(Default)]
pub(super) struct Definitions<'a> {
    by_name: HashMap<String, (&'a Value, String)>,
    /// Every name that was referred to, with the file that did.
    pub references: HashSet<(String, usize)>,
}

impl<'a> Definitions<'a> {
    /// Notes a file's types. Where two files define a name, the earlier wins.
    pub fn add(&mut self, schema: &'a Value, namespace: &str, file: usize) {
        match schema {
            Value::String(name) => drop(self.references.insert((qualify(name, namespace), file))),
            Value::Array(branches) => branches.iter().for_each(|branch| self.add(branch, namespace, file)),
            Value::Object(_) => {
                let name = defined_name(schema, namespace);
                if let Some(name) = &name {
                    self.by_name.entry(name.clone()).or_insert((schema, namespace.to_owned()));
                }
                let fields = schema["fields"].as_array().into_iter().flatten().map(|field| &field["type"]);
                for inner in fields.chain(["type", "items", "values"].map(|part| &schema[part])) {
                    self.add(inner, name.as_deref().map_or(namespace, namespace_of), file);
                }
            }
            _ => {}
        }
    }

    /// The schema with full names throughout, and each type defined at its first use.
    pub fn expand(&self, schema: &'a Value, keep: Keep) -> Result<Value> {
        Expansion { definitions: self, keep, defined: HashMap::new() }.expand(schema, "", 0)
    }
}

struct Expansion<'a> {
    definitions: &'a Definitions<'a>,
    keep: Keep,
    defined: HashMap<String, &'a Value>,
}

impl<'a> Expansion<'a> {
    fn expand(&mut self, schema: &'a Value, namespace: &str, depth: usize) -> Result<Value> {
        if depth > DEEPEST {
            return Err(Error::invalid(format!("the schema is nested more than {DEEPEST} deep")));
        }
        match schema {
            Value::String(kind) if ["record", "enum", "fixed"].contains(&kind.as_str()) => {
                Err(Error::invalid(format!("a type of the kind {kind:?} needs an object with a \"name\"")))
            }
            Value::String(name) if !PRIMITIVES.contains(&name.as_str()) => {
                let known = [qualify(name, namespace), name.clone()]
                    .into_iter()
                    .find_map(|name| self.definitions.by_name.get_key_value(&name));
                let (name, (definition, namespace)) = known.ok_or_else(|| {
                    Error::invalid(format!("the type {} is not defined: include its file", qualify(name, namespace)))
                })?;
                if self.defined.contains_key(name) {
                    Ok(name.as_str().into())
                } else {
                    self.expand(definition, namespace, depth)
                }
            }
            Value::Array(branches) => branches.iter().map(|branch| self.expand(branch, namespace, depth + 1)).collect(),
            Value::Object(attributes) => self.expand_object(schema, attributes, namespace, depth + 1),
            other => Ok(other.clone()),
        }
    }

    fn expand_object(
        &mut self,
        schema: &'a Value,
        attributes: &'a Map<String, Value>,
        namespace: &str,
        depth: usize,
    ) -> Result<Value> {
        let name = defined_name(schema, namespace);
        if let Some(name) = &name {
            match self.defined.insert(name.clone(), schema) {
                Some(earlier) if earlier == schema => return Ok(name.as_str().into()),
                Some(_) => return Err(Error::invalid(format!("the type {name} is defined twice, in different ways"))),
                None => {}
            }
        }
        let namespace = name.as_deref().map_or(namespace, namespace_of);
        let mut expanded = Map::new();
        for (attribute, value) in attributes {
            let value = match (attribute.as_str(), value) {
                _ if attribute == "namespace" || !self.keep.attribute(attribute) => continue,
                // A protocol's error type is a record in all but name.
                ("type", Value::String(kind)) if name.is_some() && kind == "error" => "record".into(),
                ("type", Value::String(kind)) if name.is_some() || kind == "array" || kind == "map" => value.clone(),
                ("type" | "items" | "values", inner) => self.expand(inner, namespace, depth)?,
                ("fields", Value::Array(fields)) => {
                    fields.iter().map(|field| self.expand_field(field, namespace, depth)).collect::<Result<_>>()?
                }
                ("aliases", Value::Array(aliases)) if self.keep == Keep::Parsable => {
                    let is_parsable = |alias: &&Value| alias.as_str().is_none_or(|alias| Alias::new(alias).is_ok());
                    aliases.iter().filter(is_parsable).cloned().collect()
                }
                _ => value.clone(),
            };
            expanded.insert(attribute.clone(), value);
        }
        if let Some(name) = &name {
            expanded.insert("name".into(), name.as_str().into());
            if !name.contains('.') && depth > 1 {
                expanded.insert("namespace".into(), "".into());
            }
        }
        Ok(if expanded.len() == 1 { expanded.remove("type").unwrap_or_default() } else { expanded.into() })
    }

    fn expand_field(&mut self, field: &'a Value, namespace: &str, depth: usize) -> Result<Value> {
        let mut expanded =
            field.as_object().cloned().ok_or_else(|| Error::invalid("a record's field must be an object"))?;
        expanded.retain(|attribute, _| matches!(self.keep, Keep::All | Keep::Parsable) || attribute == "name");
        if let Some(inner) = field.get("type") {
            expanded.insert("type".into(), self.expand(inner, namespace, depth)?);
        }
        Ok(expanded.into())
    }
}
