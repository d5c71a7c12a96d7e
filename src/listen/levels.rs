//! Properties above and below those that a change lists.
//!
//! A change lists each difference once: `roles.admin` and not `roles`, or the array `cards` and not
//! `cards.limit`. A veto may ask for any of these paths, and must not miss the change.

use std::collections::BTreeMap;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use derive_where::derive_where;
use serde_json::Value;

use super::filter::{REDACTED, join};
use super::{ChangeFilter, PropertyChange, PropertyType};

/// Every path at which a change's values differ. Worked out when first asked for.
///
/// They follow from the rest of a change, so they take no part in comparing it. They are not shown, since the values
/// may be redacted ones.
#[derive_where(Debug, PartialEq)]
#[derive_where(skip_inner)]
#[derive(Clone)]
pub(super) struct Levels(Arc<Lazy>);

struct Lazy {
    /// The filter and the values before it redacted them, if it redacts. Redacted values all look alike.
    /// The filter's closures must not cost a `Change` its unwind safety: a panic leaves `differences` unset.
    unredacted: Option<AssertUnwindSafe<(ChangeFilter, [Value; 2])>>,
    differences: OnceLock<Vec<PropertyChange>>,
}

impl Levels {
    pub fn new(unredacted: Option<(ChangeFilter, [Value; 2])>) -> Self {
        Self(Arc::new(Lazy { unredacted: unredacted.map(AssertUnwindSafe), differences: OnceLock::new() }))
    }

    /// `shown` are the old and the new value, as the listener sees them.
    pub fn find(&self, path: &str, shown: [&Value; 2]) -> Option<&PropertyChange> {
        let differences = self.0.differences.get_or_init(|| {
            let (filter, values) = match self.0.unredacted.as_deref() {
                Some((filter, values)) => (filter, values.each_ref()),
                None => (&ChangeFilter::new(), shown),
            };
            let mut differences = Vec::new();
            compare_fields(filter, "", &values.map(Field::root), false, &mut differences);
            differences
        });
        differences.iter().find(|difference| difference.path == path)
    }
}

/// What one value holds at one path: nothing, a value, or one for each item of the arrays on the way.
#[derive(Default, PartialEq)]
struct Field<'a> {
    /// With their indexes in those arrays, so that a value that moves to another item is a change.
    values: Vec<(Vec<usize>, &'a Value)>,
}

impl<'a> Field<'a> {
    fn root(value: &'a Value) -> Self {
        Self { values: vec![(Vec::new(), value)] }
    }

    fn to_value(&self) -> Value {
        match self.values.as_slice() {
            [] => Value::Null,
            [(indexes, only)] if indexes.is_empty() => Value::clone(only),
            items => items.iter().map(|(_, item)| Value::clone(item)).collect(),
        }
    }
}

/// Calls `visit` with each field that is not null, in an object or in the objects of an array.
fn for_each_field<'a>(value: &'a Value, indexes: &[usize], visit: &mut impl FnMut(&'a str, &[usize], &'a Value)) {
    match value {
        Value::Object(fields) => {
            fields.iter().filter(|(_, value)| !value.is_null()).for_each(|(name, value)| visit(name, indexes, value));
        }
        Value::Array(items) => {
            for (index, item) in items.iter().enumerate().filter(|(_, item)| item.is_object() || item.is_array()) {
                for_each_field(item, &[indexes, &[index]].concat(), visit);
            }
        }
        _ => {}
    }
}

/// `hidden` tells that `parents` are redacted, or lie inside a field that is.
fn compare_fields(
    filter: &ChangeFilter,
    parent_path: &str,
    parents: &[Field<'_>; 2],
    hidden: bool,
    differences: &mut Vec<PropertyChange>,
) {
    let mut fields: BTreeMap<&str, [Field<'_>; 2]> = BTreeMap::new();
    for (side, parent) in parents.iter().enumerate() {
        for (indexes, value) in &parent.values {
            for_each_field(value, indexes, &mut |name, indexes, value| {
                fields.entry(name).or_default()[side].values.push((indexes.to_vec(), value));
            });
        }
    }
    for (name, sides) in fields.into_iter().filter(|(_, [old, new])| old != new) {
        let path = join(parent_path, name);
        compare_fields(filter, &path, &sides, hidden || filter.redacts(&path), differences);
        let [mut old, mut new] = sides.each_ref().map(Field::to_value);
        let Some(property_type) = PropertyType::of(&new).or(PropertyType::of(&old)) else { continue };
        for value in [&mut old, &mut new].into_iter().filter(|value| !value.is_null()) {
            if hidden { *value = REDACTED.into() } else { filter.redact_at(&path, value) }
        }
        differences.push(PropertyChange { path, property_type, old, new });
    }
}
