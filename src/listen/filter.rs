use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use super::levels::Levels;
use super::{Change, ChangeKind, PropertyChange, PropertyType, RawChange};

pub(super) const REDACTED: &str = "[redacted]";

type KeyTest = Arc<dyn Fn(&Value) -> bool + Send + Sync>;
type ChangeTest = Arc<dyn Fn(&Change) -> bool + Send + Sync>;
type PathTest = Arc<dyn Fn(&str) -> bool + Send + Sync>;

/// What a listener sees. It never alters a cached value or a delta.
///
/// A field is named as `password` or `card.number`, and matches at any depth, inside arrays too.
#[derive(Clone, Default)]
#[must_use]
pub struct ChangeFilter {
    stores: Vec<String>,
    keys: Option<KeyTest>,
    changes: Vec<ChangeTest>,
    ignored: Vec<PathTest>,
    redacted: Vec<String>,
}

impl ChangeFilter {
    /// Lets everything through.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only this store, and those named by other calls.
    pub fn store(mut self, name: impl Into<String>) -> Self {
        self.stores.push(name.into());
        self
    }

    /// Only keys that pass this test.
    pub fn keys(self, test: impl Fn(&Value) -> bool + Send + Sync + 'static) -> Self {
        Self { keys: Some(Arc::new(test)), ..self }
    }

    /// Only changes that pass this test, and those of other calls. It gets each change as the
    /// listener would: net, and with fields ignored and redacted.
    pub fn changes(mut self, test: impl Fn(&Change) -> bool + Send + Sync + 'static) -> Self {
        self.changes.push(Arc::new(test));
        self
    }

    /// Leaves a field out. An update of ignored fields alone is no change.
    pub fn ignore(self, field: impl Into<String>) -> Self {
        let field = field.into();
        self.ignore_if(move |path| ends_in(path, &field))
    }

    /// Leaves out each field whose whole path, such as `card.seen_at`, passes this test.
    pub fn ignore_if(mut self, test: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.ignored.push(Arc::new(test));
        self
    }

    /// Reports that a field changed, with `"[redacted]"` for any value but null.
    pub fn redact(mut self, field: impl Into<String>) -> Self {
        self.redacted.push(field.into());
        self
    }

    pub(crate) fn admits_store(&self, store: &str) -> bool {
        self.stores.is_empty() || self.stores.iter().any(|name| name == store)
    }

    /// The change from `old` to what `last` wrote, unless it is filtered out or empty.
    pub(super) fn describe(&self, old: Option<&Value>, last: &RawChange) -> Option<Change> {
        if !self.admits_store(&last.store) || self.keys.as_ref().is_some_and(|test| !test(&last.key)) {
            return None;
        }
        let kind = match (old, &last.new) {
            (None, None) => return None,
            (None, Some(_)) => ChangeKind::Created,
            (Some(_), Some(_)) => ChangeKind::Updated,
            (Some(_), None) => ChangeKind::Deleted,
        };
        let [mut old, mut new] = [old, last.new.as_ref()].map(Option::<&Value>::cloned);
        if !self.ignored.is_empty() {
            for value in old.iter_mut().chain(&mut new) {
                edit_fields(value, "", &|path| self.ignored.iter().any(|test| test(path)), |_| false);
            }
        }
        let mut properties = Vec::new();
        self.compare("", old.as_ref().unwrap_or(&Value::Null), new.as_ref().unwrap_or(&Value::Null), &mut properties);
        let unredacted = (!self.redacted.is_empty()).then(|| {
            let redacting = Self { redacted: self.redacted.clone(), ..Self::new() };
            (redacting, [old.clone(), new.clone()].map(Option::unwrap_or_default))
        });
        let levels = Levels::new(unredacted);
        for value in old.iter_mut().chain(&mut new) {
            self.redact_at("", value);
        }
        let change =
            Change { store: Arc::clone(&last.store), kind, key: last.key.clone(), old, new, properties, levels };
        let is_empty = kind == ChangeKind::Updated && change.properties.is_empty();
        (!is_empty && self.changes.iter().all(|test| test(&change))).then_some(change)
    }

    fn compare(&self, path: &str, old: &Value, new: &Value, differences: &mut Vec<PropertyChange>) {
        if old == new {
            return;
        }
        if [old, new].iter().all(|side| side.is_object() || side.is_null()) && !self.redacts(path) {
            let fields = [old, new].into_iter().filter_map(Value::as_object).flat_map(|object| object.keys());
            let found_before = differences.len();
            for field in fields.collect::<BTreeSet<_>>() {
                self.compare(&join(path, field), &old[field], &new[field], differences);
            }
            if differences.len() > found_before {
                return;
            }
        }
        if let Some(property_type) = PropertyType::of(new).or(PropertyType::of(old)) {
            let (mut old, mut new) = (old.clone(), new.clone());
            self.redact_at(path, &mut old);
            self.redact_at(path, &mut new);
            differences.push(PropertyChange { path: path.to_owned(), property_type, old, new });
        }
    }

    pub(super) fn redacts(&self, path: &str) -> bool {
        self.redacted.iter().any(|field| ends_in(path, field))
    }

    pub(super) fn redact_at(&self, path: &str, value: &mut Value) {
        let redact = |value: &mut Value| {
            if !value.is_null() {
                *value = REDACTED.into();
            }
            true
        };
        if self.redacts(path) {
            redact(value);
        }
        if !self.redacted.is_empty() {
            edit_fields(value, path, &|path| self.redacts(path), redact);
        }
    }
}

pub(super) fn join(path: &str, field: &str) -> String {
    if path.is_empty() { field.to_owned() } else { format!("{path}.{field}") }
}

fn ends_in(path: &str, field: &str) -> bool {
    path.strip_suffix(field).is_some_and(|parent| parent.is_empty() || parent.ends_with('.'))
}

/// Calls `edit` on each matching field, and removes those for which it answers false.
fn edit_fields(value: &mut Value, path: &str, matches: &impl Fn(&str) -> bool, edit: fn(&mut Value) -> bool) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| edit_fields(item, path, matches, edit)),
        Value::Object(object) => object.retain(|field, value| {
            let path = join(path, field);
            if matches(&path) {
                return edit(value);
            }
            edit_fields(value, &path, matches, edit);
            true
        }),
        _ => {}
    }
}

impl fmt::Debug for ChangeFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ChangeFilter").field("stores", &self.stores).finish_non_exhaustive()
    }
}
