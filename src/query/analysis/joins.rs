//! Walks a FROM: its occurrences, and which sides of a join an ON reaches.

use sqlparser::ast::{Ident, Join, JoinConstraint, JoinOperator, ObjectName, TableAlias, TableFactor, TableWithJoins};

use super::facts::{Fact, Occurrence, Outcome, Source, Term, unsupported};
use super::queries::{Reader, renamed};
use super::scope::{Column, Level, Visible, Walk};

/// A query that uses more tables is not analyzed.
const MOST_OCCURRENCES: usize = 64;

/// A FROM, or a part of one.
#[derive(Default)]
pub(super) struct Joined {
    pub visible: Visible,
    /// The tables that it reads directly, and that none of its outer joins fills with NULLs.
    pub never_null: Vec<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Inner,
    Left,
    Right,
    Full,
}

impl Walk<'_> {
    pub(super) fn from(&mut self, from: &mut [TableWithJoins]) -> Outcome<Joined> {
        let (first, mut all) = (self.found.occurrences.len(), Joined::default());
        for item in from {
            if self.is_sqlite() {
                // To SQLite a comma is a join like any other, so the joins after it take in all that is before it.
                let next = self.factor(&mut item.relation, &all.visible)?;
                all.visible.extend(next.visible);
                all.never_null.extend(next.never_null);
                all = item
                    .joins
                    .iter_mut()
                    .try_fold(all, |left, join| self.join(left, first, join, &Visible::default()))?;
            } else {
                let next = self.joins(item, &all.visible)?;
                all.visible.extend(next.visible);
                all.never_null.extend(next.never_null);
            }
        }
        // SQLite lets an ON, or a function's arguments, name a column of a table that comes later.
        if self.is_sqlite() {
            let is_in_doubt = |name: &String| self.names_in_doubt.contains(name);
            let meant =
                Vec::from_iter(all.visible.columns.iter().filter(|it| it.name.as_ref().is_some_and(is_in_doubt)));
            self.mention(meant);
        }
        Ok(all)
    }

    /// `earlier` is what a LATERAL item can see.
    fn joins(&mut self, item: &mut TableWithJoins, earlier: &Visible) -> Outcome<Joined> {
        let first = self.found.occurrences.len();
        let left = self.factor(&mut item.relation, earlier)?;
        item.joins.iter_mut().try_fold(left, |left, join| self.join(left, first, join, earlier))
    }

    /// `first` is the left side's first occurrence.
    fn join(&mut self, left: Joined, first: usize, join: &mut Join, earlier: &Visible) -> Outcome<Joined> {
        let (kind, constraint) = match &mut join.join_operator {
            JoinOperator::Join(on) | JoinOperator::Inner(on) | JoinOperator::CrossJoin(on) => (Kind::Inner, on),
            JoinOperator::Left(on) | JoinOperator::LeftOuter(on) => (Kind::Left, on),
            JoinOperator::Right(on) | JoinOperator::RightOuter(on) => (Kind::Right, on),
            JoinOperator::FullOuter(on) => (Kind::Full, on),
            _ => return unsupported("a kind of join that is not known"),
        };
        let (middle, mut earlier) = (self.found.occurrences.len(), earlier.clone());
        earlier.extend(left.visible.clone());
        let right = self.factor(&mut join.relation, &earlier)?;
        let (end, mut both) = (self.found.occurrences.len(), left.visible.clone());
        both.extend(right.visible.clone());

        let sides = [&left.visible.columns[..], &right.visible.columns[..]];
        let fact = match constraint {
            JoinConstraint::None => Fact::NONE,
            JoinConstraint::On(condition) => {
                let level = Level { visible: both.clone(), ..Level::default() };
                self.within(level, |walk| walk.condition(condition))?.0
            }
            JoinConstraint::Using(names) => {
                let names = names.iter().map(|name| Ok(self.name(last_of(name)?))).collect::<Outcome<_>>()?;
                self.merge(sides, names, kind, &mut both.columns)?
            }
            JoinConstraint::Natural if both.columns.iter().all(|column| column.name.is_some()) => {
                let names = sides[0].iter().filter(|left| sides[1].iter().any(|right| right.name == left.name));
                self.merge(sides, names.filter_map(|column| column.name.clone()).collect(), kind, &mut both.columns)?
            }
            _ => return unsupported("a join whose columns are not known"),
        };
        // An outer join keeps the rows of one side whatever its ON says.
        let (reached, filtered, never_null) = match kind {
            Kind::Inner => {
                let both = [left.never_null, right.never_null].concat();
                (first..end, both.clone(), both)
            }
            Kind::Left => (middle..end, right.never_null, left.never_null),
            Kind::Right => (first..middle, left.never_null, right.never_null),
            Kind::Full => (end..end, Vec::new(), Vec::new()),
        };
        self.reach(fact, reached.chain(end..self.found.occurrences.len()), &filtered);
        Ok(Joined { visible: both, never_null })
    }

    /// USING: makes one column of each pair, and gives the facts.
    fn merge(&mut self, sides: [&[Column]; 2], names: Vec<String>, kind: Kind, all: &mut Vec<Column>) -> Outcome<Fact> {
        let (mut facts, mut merged) = (Vec::new(), Vec::new());
        for name in &names {
            let [Some(left), Some(right)] = sides.map(|side| self.pick(side, name)) else {
                return unsupported("a join whose columns are not known");
            };
            let pair = self.alike(&left, &right);
            facts.extend(pair.map(|(left, right)| Fact::Same(left, right)));
            let term = pair.and_then(|(left, right)| match kind {
                Kind::Inner | Kind::Left => Some(left),
                Kind::Right => Some(right),
                Kind::Full => None,
            });
            merged.push(Column { term, ..Column::named(Some(name.clone())) });
        }
        let merged_for = |column: &Column| merged.iter().find(|merged| merged.name == column.name);
        let rest = |side: &[Column]| side.iter().filter(|it| merged_for(it).is_none()).cloned().collect::<Vec<_>>();
        // SQLite leaves each where the left one was, and PostgreSQL puts them first.
        *all = match self.is_sqlite() {
            true => sides[0].iter().map(|it| merged_for(it).unwrap_or(it).clone()).chain(rest(sides[1])).collect(),
            false => [merged.clone(), rest(sides[0]), rest(sides[1])].concat(),
        };
        Ok(Fact::All(facts))
    }

    fn factor(&mut self, factor: &mut TableFactor, earlier: &Visible) -> Outcome<Joined> {
        if let TableFactor::NestedJoin { table_with_joins, alias: None } = factor {
            return self.descend(|walk| walk.joins(table_with_joins, earlier));
        }
        let lateral = || Level { visible: earlier.clone(), ..Level::default() };
        let mut never_null = Vec::new();
        let (columns, name, alias) = self.descend(|walk| {
            Ok(match factor {
                TableFactor::Table { name, alias, args: None, sample: None, .. } => {
                    let columns = walk.named(name)?;
                    never_null.extend(columns.first().and_then(|column| Some(column.own?.occurrence)));
                    (columns, Some(last_of(name)?.clone()), &*alias)
                }
                TableFactor::Derived { lateral: is_lateral, subquery, alias, sample: None } => {
                    let level = if *is_lateral { lateral() } else { Level::default() };
                    (walk.within(level, |walk| walk.query(subquery, Reader::Other))?.0.columns, None, &*alias)
                }
                TableFactor::Table { name, alias, args: Some(call), sample: None, .. } => {
                    walk.within(lateral(), |walk| walk.arguments(&mut call.args))?;
                    (vec![Column::many()], Some(last_of(name)?.clone()), &*alias)
                }
                TableFactor::Function { name, args, alias, .. } => {
                    walk.within(lateral(), |walk| walk.arguments(args))?;
                    (vec![Column::many()], Some(last_of(name)?.clone()), &*alias)
                }
                TableFactor::UNNEST { array_exprs, alias, .. } => {
                    walk.within(lateral(), |walk| walk.expressions(array_exprs))?;
                    (vec![Column::many()], Some(Ident::new("unnest")), &*alias)
                }
                _ => return unsupported("an item in FROM that is not known"),
            })
        })?;
        let name = alias.as_ref().map(|alias| alias.name.clone()).or(name);
        Ok(Joined { visible: self.as_item(columns, name, alias.as_ref()), never_null })
    }

    fn as_item(&self, columns: Vec<Column>, name: Option<Ident>, alias: Option<&TableAlias>) -> Visible {
        let names = alias.iter().flat_map(|alias| &alias.columns).map(|column| self.name(&column.name));
        let mut columns = renamed(columns, names.collect());
        columns.iter_mut().for_each(|column| column.qualifier.clone_from(&name));
        Visible { items: name.iter().map(|name| (self.name(name), columns.clone())).collect(), columns }
    }

    /// One use of a CTE, a view or a table.
    fn named(&mut self, path: &ObjectName) -> Outcome<Vec<Column>> {
        let name = self.name(last_of(path)?);
        let schema = path.0.iter().rev().nth(1).and_then(|schema| schema.as_ident()).map(|schema| self.name(schema));
        if let Some(cte) = self.ctes.iter().rposition(|cte| cte.name == name).filter(|_| schema.is_none()) {
            return self.expand(cte);
        }
        let (place, table) = (self.catalog.tables.iter().enumerate())
            .find(|(_, it)| it.name == name && schema.as_ref().map_or(it.is_visible, |schema| *schema == it.schema))
            .ok_or_else(|| format!("the table {name} was not resolved"))?;
        self.found.named.insert(place);
        if let Some(definition) = &table.definition {
            let outside = (std::mem::take(&mut self.levels), std::mem::take(&mut self.ctes));
            let columns = self.statement(definition)?;
            (self.levels, self.ctes) = outside;
            return Ok(renamed(columns, table.fields.iter().map(|field| field.name.clone()).collect()));
        }
        let occurrence = self.found.occurrences.len();
        // SQLite takes TRUE for a column, if there is one of that name.
        if occurrence == MOST_OCCURRENCES || table.fields.iter().any(|field| ["true", "false"].contains(&&*field.name))
        {
            return unsupported("too many tables, or a column with a literal's name");
        }
        let (mentioned, filters, reached_by) = Default::default();
        let first_term = self.found.terms.len();
        self.found.occurrences.push(Occurrence { table: place, mentioned, filters, first_term, reached_by });
        let columns = table.fields.iter().enumerate().map(|(place, field)| {
            let source = Source { occurrence, field: place };
            let term = self.add_term(Term { sources: vec![source], compares_as: field.compares_as.clone() });
            Column { term: Some(term), own: Some(source), ..Column::named(Some(field.name.clone())) }
        });
        Ok(columns.collect())
    }

    /// Those of `item.*`.
    pub(super) fn columns_of(&mut self, item: &ObjectName) -> Outcome<Vec<Column>> {
        self.item(&self.name(last_of(item)?)).ok_or_else(|| format!("{item}.* was not resolved"))
    }
}

pub(super) fn last_of(path: &ObjectName) -> Outcome<&Ident> {
    path.0.last().and_then(|name| name.as_ident()).map_or_else(|| unsupported("a name that is computed"), Ok)
}
