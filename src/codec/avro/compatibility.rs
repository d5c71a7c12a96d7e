use std::collections::HashSet;

use apache_avro::Schema;
use apache_avro::schema::Name;

use super::AvroSchema;
use super::defaults::default_of;
use super::matching::{branch_for, describe, renamed_to, source_of, takes, takes_every_value};
use crate::{Error, Result};

/// Who must be able to read whom. In every mode, the top record keeps its name and namespace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compatibility {
    /// New builds read old data.
    Backward,
    /// Old builds read new data.
    Forward,
    /// Both, as a rolling deploy needs.
    #[default]
    Full,
}

/// The top type's name, or in a list of schemas, each one's.
fn top_names(schema: &AvroSchema, in_lists: bool) -> Vec<&Name> {
    match schema.root() {
        Schema::Union(list) if in_lists => list.variants().iter().filter_map(Schema::name).collect(),
        top => top.name().into_iter().collect(),
    }
}

/// Without `is_new`, it leaves out the rules that some stored schemas were never held to, since their stores must open.
pub(super) fn check<'a>(
    new: &AvroSchema,
    earlier: impl IntoIterator<Item = &'a AvroSchema>,
    mode: Compatibility,
    is_new: bool,
) -> Result<()> {
    let mut breaks = Vec::new();
    for old in earlier {
        let (before, now) = (top_names(old, is_new), top_names(new, is_new));
        let (lost, gained) =
            (before.iter().find(|name| !now.contains(name)), now.iter().find(|name| !before.contains(name)));
        if let Some((was, is)) = lost.zip(gained) {
            breaks.push(format!(
                "{}: the top type was renamed from {was} to {is}, and consumers that pick their class by that name would break. \
                 Keep the name and the namespace.",
                was.name()
            ));
            continue;
        }
        let top = new.root().name().map_or("(top)", Name::name);
        for (new_reads, reader, writer, skipped_in) in
            [(true, new, old, Compatibility::Forward), (false, old, new, Compatibility::Backward)]
        {
            if mode != skipped_in {
                let mut walk = Walk { reader, writer, new_reads, is_new, seen: HashSet::new(), breaks: &mut breaks };
                walk.compare(top, reader.root(), writer.root());
            }
        }
    }
    let mut listed = HashSet::new();
    breaks.retain(|line| listed.insert(line.clone()));
    if breaks.is_empty() {
        Ok(())
    } else {
        Err(Error::invalid(format!("the schema is incompatible:\n- {}", breaks.join("\n- "))))
    }
}

struct Walk<'a> {
    reader: &'a AvroSchema,
    writer: &'a AvroSchema,
    new_reads: bool,
    is_new: bool,
    seen: HashSet<(&'a Name, &'a Name)>,
    breaks: &'a mut Vec<String>,
}

impl<'a> Walk<'a> {
    fn report(&mut self, path: &str, what: &str, mend: &str) {
        let who =
            if self.new_reads { "new builds could not read old data" } else { "old builds could not read new data" };
        self.breaks.push(format!("{path}: {what}, so {who}. {mend}."));
    }

    fn compare(&mut self, path: &str, read: &'a Schema, written: &'a Schema) {
        let (read, written) = (self.reader.follow(read), self.writer.follow(written));
        match (read, written) {
            (_, Schema::Union(union)) => union.variants().iter().for_each(|branch| self.compare(path, read, branch)),
            (Schema::Union(union), _) => match branch_for(self.reader, union.variants(), written) {
                Some((_, branch)) => self.compare(path, branch, written),
                None => self.report_type(path, read, written),
            },
            _ if !takes(read, written) => self.report_type(path, read, written),
            _ if self.is_new && !takes_every_value(read, written) => {
                let what = format!("not every {} can be read as {}", describe(written), describe(read));
                self.report(path, &what, "Keep the type, and add a new field with a default");
            }
            (Schema::Array(read), Schema::Array(written)) => {
                self.compare(&format!("{path}[]"), &read.items, &written.items)
            }
            (Schema::Map(read), Schema::Map(written)) => {
                self.compare(&format!("{path}{{}}"), &read.types, &written.types)
            }
            (Schema::Enum(read), Schema::Enum(written)) if read.default.is_none() => {
                for symbol in written.symbols.iter().filter(|symbol| !read.symbols.contains(symbol)) {
                    let (change, mend) = match self.new_reads {
                        true => ("removed", "Keep the symbol, or give the enum a default"),
                        false => ("added", "Give the enum a default, and deploy that first"),
                    };
                    self.report(
                        path,
                        &format!("the symbol {symbol} was {change} and the reader's enum has no default"),
                        mend,
                    );
                }
            }
            (Schema::Record(read), Schema::Record(written)) if self.seen.insert((&read.name, &written.name)) => {
                for field in &read.fields {
                    let path = format!("{path}.{}", field.name);
                    // Other Avro readers do not follow a rename forwards, so it still takes a default.
                    let renamed =
                        || renamed_to(field, read, written).filter(|_| self.is_new && field.default.is_some());
                    match source_of(field, written).or_else(renamed) {
                        Some(place) => self.compare(&path, &field.schema, &written.fields[place].schema),
                        None if field.default.is_some() => {
                            if self.is_new
                                && let Err(error) = default_of(self.reader, field)
                            {
                                self.report(&path, &error.to_string(), "Mend the default");
                            }
                        }
                        None if self.new_reads => self.report(
                            &path,
                            "the field is new and has no default",
                            "Give it a default, or an alias if it was renamed",
                        ),
                        None => self.report(
                            &path,
                            "the field was removed or renamed and had no default",
                            "Keep it, or give it a default and deploy that first",
                        ),
                    }
                }
            }
            _ => {}
        }
    }

    fn report_type(&mut self, path: &str, read: &Schema, written: &Schema) {
        let what = format!("{} cannot be read as {}", describe(written), describe(read));
        let renamed =
            self.new_reads && read.name().zip(written.name()).is_some_and(|(is, was)| is.name() != was.name());
        let mend = if renamed {
            "Keep the type's name, or give it the old one as an alias"
        } else {
            "Keep the type, and add a new field with a default"
        };
        self.report(path, &what, mend);
    }
}
