//! What the analysis takes, and what it gives.

use std::collections::BTreeSet;

use crate::engine::Grammar;

/// What a text may name. Names are as the grammar folds them.
pub(crate) struct Catalog {
    pub grammar: Grammar,
    pub tables: Vec<Table>,
    /// The functions that aggregate.
    pub aggregates: BTreeSet<String>,
}

/// A table or a view.
#[derive(Clone, Default)]
pub(crate) struct Table {
    pub schema: String,
    pub name: String,
    /// Its name alone finds it.
    pub is_visible: bool,
    pub fields: Vec<Field>,
    /// Each index's fields, and whether it is unique.
    pub indexes: Vec<(Vec<usize>, bool)>,
    /// A view's query, or the statement that creates it.
    pub definition: Option<String>,
}

#[derive(Clone, Default)]
pub(crate) struct Field {
    pub name: String,
    /// Where two fields have the same, `=` between them is the one that each has by itself, and their tags agree.
    pub compares_as: Option<String>,
    pub has_tag: bool,
    /// It cannot hold text.
    pub is_time_or_number: bool,
}

#[derive(Default)]
pub(crate) struct Analysis {
    pub occurrences: Vec<Occurrence>,
    pub(super) terms: Vec<Term>,
    pub(super) conditions: Vec<Fact>,
    pub values: Vec<Value>,
    /// Each `$n IS NULL`: the parameter's number, and the SQL that is tested.
    pub null_tests: Vec<(usize, String)>,
    /// The query and each view's, as written and as understood. The server must make the same of both.
    pub printings: Vec<(String, String)>,
    /// Every table and view that it names.
    pub named: BTreeSet<usize>,
    /// Names after a dot that may be calls, as `a.total` is of `total(a)`.
    pub loose_names: BTreeSet<String>,
    /// It makes a time of text that could be "now".
    pub parses_times: bool,
}

/// One use of a table.
pub(crate) struct Occurrence {
    pub table: usize,
    pub mentioned: BTreeSet<usize>,
    /// Its rows matter only where these hold. Each is a field, and the SQL that follows it.
    pub filters: Vec<(usize, String)>,
    /// Each field's term is this plus its place.
    pub(super) first_term: usize,
    /// The conditions that reach it.
    pub(super) reached_by: Vec<usize>,
}

/// A field of an occurrence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Source {
    pub occurrence: usize,
    pub field: usize,
}

/// A column that facts can be about: a table's, or a subquery's that passes on those of tables.
#[derive(Clone)]
pub(super) struct Term {
    /// Each of its values but NULL is in one of these.
    pub sources: Vec<Source>,
    pub compares_as: Option<String>,
}

/// An expression of parameters and literals alone.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Value {
    pub sql: String,
    /// It stands for its elements.
    pub is_list: bool,
    pub has_parameter: bool,
}

/// What holds whenever a condition is true.
#[derive(Clone)]
pub(super) enum Fact {
    All(Vec<Fact>),
    Any(Vec<Fact>),
    /// A term equals one of these values.
    In(usize, Vec<usize>),
    /// Two terms are equal.
    Same(usize, usize),
    /// One of the null tests comes out so.
    IsNull(usize, bool),
    Filter(Source, String),
}

impl Fact {
    pub const NONE: Self = Self::All(Vec::new());

    /// Takes out the filters that hold whatever else does. Those inside an OR are never used.
    pub fn take_filters(&mut self) -> Vec<(Source, String)> {
        match self {
            Self::All(facts) => facts.iter_mut().flat_map(Self::take_filters).collect(),
            Self::Filter(source, sql) => {
                let filter = (*source, std::mem::take(sql));
                *self = Self::NONE;
                vec![filter]
            }
            _ => Vec::new(),
        }
    }
}

/// Why the analysis gave up.
pub(super) type Outcome<T> = Result<T, String>;

pub(super) fn unsupported<T>(what: &str) -> Outcome<T> {
    Err(format!("it has {what}"))
}
