use std::fmt;

use serde::Serialize;
use serde_json::Value;

/// One property's change. Displays as `age: 34 => 47`.
///
/// Nested objects are compared field by field, and arrays whole.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PropertyChange {
    pub(super) path: String,
    #[serde(rename = "type")]
    pub(super) property_type: PropertyType,
    pub(super) old: Value,
    pub(super) new: Value,
}

/// The type that serde gives a property.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum PropertyType {
    /// `true` or `false`.
    Boolean,
    /// A whole number.
    Integer,
    /// Any other number.
    Float,
    /// Text, and what serializes as text: dates, UUIDs, plain enums.
    String,
    /// A sequence.
    Array,
    /// A struct or map.
    Object,
}

impl PropertyType {
    pub(super) fn of(value: &Value) -> Option<Self> {
        match value {
            Value::Null => None,
            Value::Bool(_) => Some(Self::Boolean),
            Value::Number(number) if number.is_f64() => Some(Self::Float),
            Value::Number(_) => Some(Self::Integer),
            Value::String(_) => Some(Self::String),
            Value::Array(_) => Some(Self::Array),
            Value::Object(_) => Some(Self::Object),
        }
    }
}

impl PropertyChange {
    /// The field's name, or names joined by dots if nested. Empty if the value has no fields.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The type of the new value, or of the old one if the new is null.
    pub fn property_type(&self) -> PropertyType {
        self.property_type
    }

    /// The value before, or null.
    pub fn old_value(&self) -> &Value {
        &self.old
    }

    /// The value after, or null.
    pub fn new_value(&self) -> &Value {
        &self.new
    }
}

impl fmt::Display for PropertyChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.path.is_empty() {
            write!(f, "{}: ", self.path.escape_debug())?;
        }
        write!(f, "{} => {}", self.old, self.new)
    }
}
