//! The state of a walk over a query's tree, and how it finds what a name means.

use std::collections::BTreeSet;

use foldhash::HashMap;
use sqlparser::ast::{Ident, Query};

use super::facts::{Analysis, Catalog, Fact, Outcome, Source, Term, Value, unsupported};
use crate::engine::Grammar;

/// Past either, the analysis gives up. Views and CTEs are expanded at each use, which can multiply.
const MOST_STEPS: usize = 100_000;
const DEEPEST: usize = 200;

/// A column of something in a FROM, or of a query's result.
#[derive(Clone, Default)]
pub(super) struct Column {
    /// `None` if the database makes one up.
    pub name: Option<String>,
    pub term: Option<usize>,
    /// Set if it is read straight from a table.
    pub own: Option<Source>,
    /// The name of its item in the FROM.
    pub qualifier: Option<Ident>,
    /// It stands for any number of columns, as those of a function's rows do.
    pub is_many: bool,
}

/// The columns of a FROM, or of a part of one.
#[derive(Clone, Default)]
pub(super) struct Visible {
    /// As `*` gives them.
    pub columns: Vec<Column>,
    /// Those of each item that has a name.
    pub items: Vec<(String, Vec<Column>)>,
}

/// One SELECT.
#[derive(Default)]
pub(super) struct Level {
    pub visible: Visible,
    /// The names of its results, where its other clauses may use them.
    pub aliases: Vec<String>,
    pub aggregates: bool,
    pub has_window: bool,
}

pub(super) struct Cte {
    pub name: String,
    pub columns: Vec<String>,
    pub query: Query,
    /// How many levels and CTEs its own query can see.
    pub sees: (usize, usize),
    pub is_being_expanded: bool,
    pub is_recursive: bool,
}

pub(super) struct Walk<'c> {
    pub catalog: &'c Catalog,
    pub found: Analysis,
    /// From the outermost.
    pub levels: Vec<Level>,
    pub ctes: Vec<Cte>,
    /// The walk is inside the arguments of so many aggregates.
    pub open_aggregates: usize,
    /// The names that may have meant an alias, or a column whose name is unknown.
    pub names_in_doubt: BTreeSet<String>,
    value_places: HashMap<Value, usize>,
    steps: usize,
    depth: usize,
}

impl Column {
    pub fn named(name: Option<String>) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn many() -> Self {
        Self { is_many: true, ..Self::default() }
    }
}

impl Visible {
    pub fn extend(&mut self, other: Self) {
        self.columns.extend(other.columns);
        self.items.extend(other.items);
    }
}

impl<'c> Walk<'c> {
    pub fn new(catalog: &'c Catalog) -> Self {
        let (found, levels, ctes, names_in_doubt, value_places) = Default::default();
        Self { catalog, found, levels, ctes, open_aggregates: 0, names_in_doubt, value_places, steps: 0, depth: 0 }
    }

    pub fn is_sqlite(&self) -> bool {
        self.catalog.grammar == Grammar::Sqlite
    }

    pub fn name(&self, name: &Ident) -> String {
        self.catalog.grammar.fold(&name.value, name.quote_style.is_some())
    }

    /// Goes down one node of the tree.
    pub fn descend<T>(&mut self, walk: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<T> {
        (self.steps, self.depth) = (self.steps + 1, self.depth + 1);
        if self.steps > MOST_STEPS || self.depth > DEEPEST {
            return unsupported("too many parts, or too deep a tree");
        }
        walk(self).inspect(|_| self.depth -= 1)
    }

    /// Walks with one more level in sight, and gives that back.
    pub fn within<T>(&mut self, level: Level, walk: impl FnOnce(&mut Self) -> Outcome<T>) -> Outcome<(T, Level)> {
        self.levels.push(level);
        let found = walk(self)?;
        Ok((found, self.levels.pop().unwrap_or_default()))
    }

    pub fn add_term(&mut self, term: Term) -> usize {
        self.found.terms.push(term);
        self.found.terms.len() - 1
    }

    /// The same values, but what is known of them says nothing of the rows that they came from.
    pub fn detach(&mut self, column: &mut Column) {
        column.term = column.term.map(|term| self.add_term(self.found.terms[term].clone()));
    }

    pub fn add_value(&mut self, value: Value) -> usize {
        *self.value_places.entry(value).or_insert_with_key(|value| {
            self.found.values.push(value.clone());
            self.found.values.len() - 1
        })
    }

    /// Both terms, if `=` between them can be followed.
    pub fn alike(&self, left: &Column, right: &Column) -> Option<(usize, usize)> {
        let (left, right) = left.term.zip(right.term)?;
        let [of_left, of_right] = [left, right].map(|term| &self.found.terms[term].compares_as);
        (of_left.is_some() && of_left == of_right).then_some((left, right))
    }

    /// Has a condition reach these occurrences. Its filters reach only those that no outer join fills with NULLs.
    pub fn reach(&mut self, mut fact: Fact, occurrences: impl IntoIterator<Item = usize>, never_null: &[usize]) {
        for (source, sql) in fact.take_filters() {
            if never_null.contains(&source.occurrence) {
                self.found.occurrences[source.occurrence].filters.push((source.field, sql));
            }
        }
        for occurrence in occurrences {
            self.found.occurrences[occurrence].reached_by.push(self.found.conditions.len());
        }
        self.found.conditions.push(fact);
    }

    pub fn mention<'a>(&mut self, columns: impl IntoIterator<Item = &'a Column>) {
        for source in columns.into_iter().filter_map(|column| column.own) {
            self.found.occurrences[source.occurrence].mentioned.insert(source.field);
        }
    }

    /// Mentions each column that has this name. If more than one might, nothing is known of the one that is meant.
    pub fn pick(&mut self, columns: &[Column], name: &str) -> Option<Column> {
        let has_name = |column: &&Column| column.name.as_deref() == Some(name);
        let named: Vec<&Column> = columns.iter().filter(has_name).collect();
        self.mention(named.iter().copied());
        // PostgreSQL refuses a name that two columns have, and SQLite takes the first.
        let may_be_hidden = self.is_sqlite()
            && columns.iter().take_while(|it| !has_name(it)).any(|it| it.name.is_none() && !it.is_many);
        match named[..] {
            [] => None,
            [only] if !may_be_hidden => Some(only.clone()),
            _ => Some(Column::default()),
        }
    }

    /// An aggregate belongs to the level of its arguments, which may be an outer one.
    fn note_use_of(&mut self, level: usize) {
        self.levels[level].aggregates |= self.open_aggregates > 0;
    }

    /// The columns of the nearest item with this name.
    pub fn item(&mut self, name: &str) -> Option<Vec<Column>> {
        let of_level = |(place, level): (usize, &Level)| {
            let items = level.visible.items.iter().filter(|(item, _)| item == name);
            items.map(|(_, columns)| columns.clone()).reduce(|a, b| [a, b].concat()).map(|columns| (place, columns))
        };
        let (level, columns) = self.levels.iter().enumerate().rev().find_map(of_level)?;
        self.note_use_of(level);
        Some(columns)
    }

    /// Finds and mentions the column that a name means.
    pub fn column(&mut self, path: &[Ident]) -> Outcome<Column> {
        let unresolved = || format!("the name {} was not resolved", path.last().map_or("", |name| &name.value));
        match path {
            [name] => self.unqualified(&self.name(name)).ok_or_else(unresolved),
            [.., item, name] => {
                let (columns, name) = (self.item(&self.name(item)).ok_or_else(unresolved)?, self.name(name));
                match self.pick(&columns, &name) {
                    // Two items of one name are told apart by their schemas.
                    Some(_) if path.len() > 2 => unsupported("a column with its schema's name"),
                    Some(column) => Ok(column),
                    None if columns.iter().all(|column| column.name.is_some()) => Err(unresolved()),
                    None => {
                        self.found.loose_names.insert(name);
                        Ok(Column::default())
                    }
                }
            }
            [] => Err(unresolved()),
        }
    }

    fn unqualified(&mut self, name: &str) -> Option<Column> {
        // Set once a level has columns whose names are unknown. The name may then mean one of those.
        let mut is_in_doubt = false;
        for level in (0..self.levels.len()).rev() {
            let columns = std::mem::take(&mut self.levels[level].visible.columns);
            let (found, has_unnamed) = (self.pick(&columns, name), columns.iter().any(|column| column.name.is_none()));
            self.levels[level].visible.columns = columns;
            if found.is_some() || has_unnamed {
                self.note_use_of(level);
            }
            if found.is_some() {
                return found.map(|column| if is_in_doubt { Column::default() } else { column });
            }
            // SQLite tries a table's rowid before an alias or an outer column, and no field stands for that.
            if self.is_sqlite() && ["rowid", "_rowid_", "oid"].contains(&name) {
                return None;
            }
            is_in_doubt |= has_unnamed || self.levels[level].aliases.iter().any(|alias| alias == name);
            if is_in_doubt {
                self.names_in_doubt.insert(name.to_owned());
            }
        }
        // PostgreSQL takes an item's name for its whole row.
        let row = self.item(name);
        self.mention(row.iter().flatten());
        (is_in_doubt || row.is_some()).then(Column::default)
    }
}
