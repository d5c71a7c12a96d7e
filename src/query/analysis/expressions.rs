//! Walks expressions: which columns they mention, and which facts they give. One that is not listed ends the analysis.

use sqlparser::ast::{
    AccessExpr, BinaryOperator, Expr, Function, FunctionArg, FunctionArgExpr, FunctionArgumentClause,
    FunctionArguments, InTarget, Query, SetExpr, Subscript, TableFactor, UnaryOperator, Value as Literal,
    WindowFrameBound, WindowSpec, WindowType,
};

use super::facts::{Fact, Outcome, Value, unsupported};
use super::joins::last_of;
use super::queries::Reader;
use super::scope::{Column, Walk};
use super::words::parameter_of;
use crate::engine::is_time_type;

/// A longer list gives no fact.
const LONGEST_LIST: usize = 1000;
/// Further tests of parameters give none either.
const MOST_NULL_TESTS: usize = 32;

/// What an expression is, as far as facts go.
pub(super) enum Meaning {
    Column(Column),
    /// With its last parameter's number, if it has any.
    Value(Option<usize>),
    Condition(Fact),
    Other,
}

impl Meaning {
    pub fn into_column(self) -> Option<Column> {
        if let Self::Column(column) = self { Some(column) } else { None }
    }

    /// A function of these, which is a value if they all are.
    fn of_values(parts: Vec<Self>) -> Self {
        let last = |last: Option<usize>, part| if let Self::Value(it) = part { Some(last.max(it)) } else { None };
        parts.into_iter().try_fold(None, last).map_or(Self::Other, Self::Value)
    }
}

impl Walk<'_> {
    pub(super) fn condition(&mut self, condition: &mut Expr) -> Outcome<Fact> {
        Ok(if let Meaning::Condition(fact) = self.expression(condition)? { fact } else { Fact::NONE })
    }

    pub(super) fn expressions<'e>(&mut self, all: impl IntoIterator<Item = &'e mut Expr>) -> Outcome<Vec<Meaning>> {
        all.into_iter().map(|expression| self.expression(expression)).collect()
    }

    /// Also puts it in parentheses if it is an operation, so that its printing shows how it was parsed.
    pub(super) fn expression(&mut self, expression: &mut Expr) -> Outcome<Meaning> {
        let meaning = self.descend(|walk| walk.meaning_of(expression))?;
        let stands_alone = matches!(
            expression,
            Expr::Identifier(_)
                | Expr::CompoundIdentifier(_)
                | Expr::Value(_)
                | Expr::Nested(_)
                | Expr::Function(_)
                | Expr::Subquery(_)
                | Expr::Tuple(_)
                | Expr::Array(_)
                | Expr::Rollup(_)
                | Expr::Cube(_)
                | Expr::GroupingSets(_)
        );
        if !stands_alone {
            *expression = Expr::Nested(Box::new(std::mem::replace(expression, Expr::value(Literal::Null))));
        }
        Ok(meaning)
    }

    fn meaning_of(&mut self, expression: &mut Expr) -> Outcome<Meaning> {
        let parts: Vec<&mut Expr> = match expression {
            Expr::Identifier(name) => {
                let column = self.column(std::slice::from_ref(name))?;
                if let Some(qualifier) = column.qualifier.clone() {
                    *expression = Expr::CompoundIdentifier(vec![qualifier, name.clone()]);
                }
                return Ok(Meaning::Column(column));
            }
            Expr::CompoundIdentifier(path) => return self.column(path).map(Meaning::Column),
            Expr::CompoundFieldAccess { root, access_chain } => return self.access(root, access_chain),
            Expr::Nested(inner) => return self.descend(|walk| walk.meaning_of(inner)),
            Expr::Value(literal) => {
                return match &literal.value {
                    Literal::Placeholder(name) => match parameter_of(name) {
                        Some(number) => Ok(Meaning::Value(Some(number))),
                        None => unsupported("a parameter with a name"),
                    },
                    // A server can be set to take `= NULL` for IS NULL.
                    Literal::Null => Ok(Meaning::Other),
                    _ => Ok(Meaning::Value(None)),
                };
            }
            Expr::TypedString(_) => return Ok(Meaning::Value(None)),
            Expr::UnaryOp { op: UnaryOperator::Minus, expr } => return self.function_of_values([&mut **expr]),
            Expr::Array(array) => return self.function_of_values(&mut array.elem),
            Expr::Cast { expr, data_type, .. } if !self.is_sqlite() => {
                let meaning = self.function_of_values([&mut **expr])?;
                self.note_cast(&data_type.to_string(), expr);
                return Ok(meaning);
            }
            Expr::Function(call) => return self.call(call),
            Expr::Subquery(query) => {
                // It is one of its rows, or an error if there are two. So all of them matter, whatever it is compared with.
                let mut column = self.column_of(query)?;
                self.detach(&mut column);
                return Ok(Meaning::Column(column));
            }
            _ => match self.facts_of(expression)? {
                Some(fact) => return Ok(Meaning::Condition(fact)),
                None => parts_of(expression)?,
            },
        };
        self.expressions(parts).map(|_| Meaning::Other)
    }

    fn function_of_values<'e>(&mut self, arguments: impl IntoIterator<Item = &'e mut Expr>) -> Outcome<Meaning> {
        self.expressions(arguments).map(Meaning::of_values)
    }

    /// The one column of a subquery.
    fn column_of(&mut self, query: &mut Query) -> Outcome<Column> {
        let columns = self.query(query, Reader::Other)?.columns;
        Ok(<[Column; 1]>::try_from(columns).map_or_else(|_| Column::default(), |[only]| only))
    }

    /// `None`, with nothing walked, if it is not a kind of condition that gives facts.
    fn facts_of(&mut self, condition: &mut Expr) -> Outcome<Option<Fact>> {
        use BinaryOperator::{And, Eq, Gt, GtEq, Lt, LtEq, NotEq, Or};
        Ok(Some(match condition {
            Expr::BinaryOp { left, op: And, right } => Fact::All(vec![self.condition(left)?, self.condition(right)?]),
            Expr::BinaryOp { left, op: Or, right } => Fact::Any(vec![self.condition(left)?, self.condition(right)?]),
            Expr::BinaryOp { left, op: op @ (Eq | NotEq | Lt | LtEq | Gt | GtEq), right } => {
                match (self.expression(left)?, self.expression(right)?) {
                    (Meaning::Column(left), Meaning::Column(right)) if *op == Eq => self.same(&left, &right),
                    (Meaning::Column(column), Meaning::Value(last)) => self.compare(&column, op, right, last),
                    (Meaning::Value(last), Meaning::Column(column)) if *op == Eq => {
                        self.compare(&column, op, left, last)
                    }
                    _ => Fact::NONE,
                }
            }
            Expr::In { expr, target, negated, .. } => {
                let column = self.expression(expr)?.into_column().filter(|_| !*negated).unwrap_or_default();
                match target {
                    InTarget::List(list) => self.in_list(&column, list)?,
                    InTarget::Subquery(query) => self.in_query(&column, query)?,
                    _ => return unsupported("an IN of a table"),
                }
            }
            Expr::AnyOp { left, compare_op: Eq, right, .. } => {
                let column = self.expression(left)?.into_column().unwrap_or_default();
                match &mut **right {
                    Expr::Subquery(query) => self.in_query(&column, query)?,
                    list => match self.expression(list)? {
                        Meaning::Value(last) => self.is_in(&column, vec![value(list, true, last)]),
                        _ => Fact::NONE,
                    },
                }
            }
            Expr::Exists { subquery, negated } => {
                Some(self.query(subquery, Reader::Exists)?.if_any).filter(|_| !*negated).unwrap_or(Fact::NONE)
            }
            Expr::IsNull(tested) => self.test(tested, "IS NULL")?,
            Expr::IsNotNull(tested) => self.test(tested, "IS NOT NULL")?,
            Expr::IsTrue(tested) => self.test(tested, "IS TRUE")?,
            Expr::IsFalse(tested) => self.test(tested, "IS FALSE")?,
            _ => return Ok(None),
        }))
    }

    fn same(&self, left: &Column, right: &Column) -> Fact {
        self.alike(left, right).map_or(Fact::NONE, |(left, right)| Fact::Same(left, right))
    }

    fn is_in(&mut self, column: &Column, values: Vec<Value>) -> Fact {
        let Some(term) = column.term.filter(|_| (1..=LONGEST_LIST).contains(&values.len())) else { return Fact::NONE };
        Fact::In(term, values.into_iter().map(|value| self.add_value(value)).collect())
    }

    fn compare(&mut self, column: &Column, operator: &BinaryOperator, other: &Expr, last: Option<usize>) -> Fact {
        let filter = column.own.map_or(Fact::NONE, |own| Fact::Filter(own, format!("{operator} {other}")));
        if *operator != BinaryOperator::Eq {
            return filter;
        }
        let has_tag = column.own.is_some_and(|own| {
            self.catalog.tables[self.found.occurrences[own.occurrence].table].fields[own.field].has_tag
        });
        Fact::All(vec![self.is_in(column, vec![value(other, false, last)]), if has_tag { Fact::NONE } else { filter }])
    }

    fn in_list(&mut self, column: &Column, list: &mut [Expr]) -> Outcome<Fact> {
        let meanings = self.expressions(&mut *list)?;
        let values = list.iter().zip(meanings).map(|(item, meaning)| match meaning {
            Meaning::Value(last) => Some(value(item, false, last)),
            _ => None,
        });
        Ok(values.collect::<Option<_>>().map_or(Fact::NONE, |values| self.is_in(column, values)))
    }

    fn in_query(&mut self, column: &Column, query: &mut Query) -> Outcome<Fact> {
        let other = self.column_of(query)?;
        Ok(match json_list_in(query).filter(|_| self.is_sqlite()) {
            Some(list) => self.is_in(column, vec![list]),
            None => self.same(column, &other),
        })
    }

    fn test(&mut self, tested: &mut Expr, test: &str) -> Outcome<Fact> {
        let (meaning, tests) = (self.expression(tested)?, &mut self.found.null_tests);
        Ok(match meaning {
            Meaning::Column(Column { own: Some(own), .. }) => Fact::Filter(own, test.into()),
            Meaning::Value(Some(number)) if test.ends_with("NULL") && tests.len() < MOST_NULL_TESTS => {
                tests.push((number, tested.to_string()));
                Fact::IsNull(tests.len() - 1, test == "IS NULL")
            }
            _ => Fact::NONE,
        })
    }

    /// Such as `t.list[1]` or `(t.address).city`.
    fn access(&mut self, root: &mut Expr, chain: &mut [AccessExpr]) -> Outcome<Meaning> {
        let mut chain = chain;
        match (&*root, &*chain) {
            (Expr::Identifier(item), [AccessExpr::Dot(Expr::Identifier(name)), ..]) => {
                self.column(&[item.clone(), name.clone()])?;
                chain = &mut chain[1..];
            }
            _ => drop(self.expression(root)?),
        }
        for link in chain {
            match link {
                AccessExpr::Dot(Expr::Identifier(name)) => _ = self.found.loose_names.insert(self.name(name)),
                AccessExpr::Dot(_) => return unsupported("a call after a dot"),
                AccessExpr::Subscript(Subscript::Index { index }) => drop(self.expression(index)?),
                AccessExpr::Subscript(Subscript::Slice { lower_bound, upper_bound, stride }) => {
                    self.expressions([lower_bound, upper_bound, stride].into_iter().flatten())?;
                }
            }
        }
        Ok(Meaning::Other)
    }

    fn call(&mut self, call: &mut Function) -> Outcome<Meaning> {
        let name = self.name(last_of(&call.name)?);
        let is_aggregate = call.over.is_none() && self.catalog.aggregates.contains(&name);
        if let Some(level) = self.levels.last_mut() {
            level.aggregates |= is_aggregate;
            level.has_window |= call.over.is_some();
        }
        self.open_aggregates += usize::from(is_aggregate);
        let mut arguments = Vec::new();
        match &mut call.args {
            FunctionArguments::None => {}
            FunctionArguments::Subquery(query) => drop(self.query(query, Reader::Other)?),
            FunctionArguments::List(list) => {
                arguments = self.arguments(&mut list.args)?;
                if let [FunctionArg::Unnamed(FunctionArgExpr::Expr(only))] = &list.args[..] {
                    self.note_cast(&name, only);
                }
                for clause in &mut list.clauses {
                    let FunctionArgumentClause::OrderBy(order) = clause else {
                        return unsupported("a clause in a call");
                    };
                    self.expressions(order.iter_mut().map(|item| &mut item.expr))?;
                }
            }
        }
        self.expressions(call.within_group.iter_mut().map(|item| &mut item.expr).chain(call.filter.as_deref_mut()))?;
        self.open_aggregates -= usize::from(is_aggregate);
        if let Some(WindowType::WindowSpec(window)) = &mut call.over {
            self.window(window)?;
        }
        let is_value = ["lower", "upper"].contains(&&*name) && arguments.len() == 1;
        Ok(if is_value { Meaning::of_values(arguments) } else { Meaning::Other })
    }

    pub(super) fn arguments(&mut self, arguments: &mut [FunctionArg]) -> Outcome<Vec<Meaning>> {
        let mut meanings = Vec::new();
        for argument in arguments {
            let (FunctionArg::Unnamed(arg)
            | FunctionArg::Named { arg, .. }
            | FunctionArg::ExprNamed {
                name: Expr::Identifier(_),
                arg,
                operator: sqlparser::ast::FunctionArgOperator::RightArrow,
            }) = argument
            else {
                return unsupported("a kind of argument that is not known");
            };
            meanings.push(match arg {
                FunctionArgExpr::Expr(expression) => self.expression(expression)?,
                FunctionArgExpr::QualifiedWildcard(item) => {
                    let columns = self.columns_of(item)?;
                    self.mention(&columns);
                    Meaning::Other
                }
                FunctionArgExpr::Wildcard => Meaning::Other,
                FunctionArgExpr::WildcardWithOptions(_) => return unsupported("options after *"),
            });
        }
        Ok(meanings)
    }

    pub(super) fn window(&mut self, window: &mut WindowSpec) -> Outcome<()> {
        let frame =
            window.window_frame.iter_mut().flat_map(|it| [&mut it.start_bound].into_iter().chain(&mut it.end_bound));
        let frame = frame.filter_map(|bound| match bound {
            WindowFrameBound::Preceding(rows) | WindowFrameBound::Following(rows) => rows.as_deref_mut(),
            WindowFrameBound::CurrentRow => None,
        });
        let order = window.order_by.iter_mut().map(|item| &mut item.expr);
        self.expressions(window.partition_by.iter_mut().chain(order).chain(frame)).map(drop)
    }

    fn note_cast(&mut self, to: &str, operand: &Expr) {
        let is_constant = matches!(unnested(operand), Expr::Value(_));
        if !self.is_sqlite() && is_time_type(to) && !is_constant && !self.is_time_or_number(operand) {
            self.found.parses_times = true;
        }
    }

    /// False if it may be text.
    fn is_time_or_number(&mut self, expression: &Expr) -> bool {
        match unnested(expression) {
            Expr::CompoundIdentifier(path) => self.column(path).ok().and_then(|it| it.term).is_some_and(|term| {
                let table = |occurrence: usize| &self.catalog.tables[self.found.occurrences[occurrence].table];
                self.found.terms[term].sources.iter().all(|it| table(it.occurrence).fields[it.field].is_time_or_number)
            }),
            Expr::Cast { data_type, .. } => is_time_type(&data_type.to_string()),
            Expr::TypedString(literal) => is_time_type(&literal.data_type.to_string()),
            Expr::AtTimeZone { .. } | Expr::BinaryOp { op: BinaryOperator::Plus, .. } => true,
            Expr::BinaryOp { left, op: BinaryOperator::Minus, .. } => self.is_time_or_number(left),
            Expr::Function(Function { name, args: FunctionArguments::List(list), .. }) => {
                match (&*name.to_string().to_ascii_lowercase(), &list.args[..]) {
                    ("min" | "max", [FunctionArg::Unnamed(FunctionArgExpr::Expr(only))]) => {
                        self.is_time_or_number(only)
                    }
                    (name, _) => ["date_trunc", "date_bin", "timezone", "to_timestamp", "to_date"].contains(&name),
                }
            }
            _ => false,
        }
    }
}

fn unnested(expression: &Expr) -> &Expr {
    if let Expr::Nested(inner) = expression { unnested(inner) } else { expression }
}

fn value(expression: &Expr, is_list: bool, last_parameter: Option<usize>) -> Value {
    Value { sql: expression.to_string(), is_list, has_parameter: last_parameter.is_some() }
}

/// The parameter of `SELECT value FROM json_each($1)`, which is how SQLite is given a list.
fn json_list_in(query: &Query) -> Option<Value> {
    let SetExpr::Select(select) = &*query.body else { return None };
    let TableFactor::Table { args: Some(call), .. } = &select.from.first()?.relation else { return None };
    let sql = call.args.first()?.to_string();
    let is_list = query.to_string().eq_ignore_ascii_case(&format!("SELECT value FROM json_each({sql})"));
    (is_list && parameter_of(&sql).is_some()).then_some(Value { sql, is_list, has_parameter: true })
}

/// The operands of an expression that gives no fact, and is no value.
fn parts_of(expression: &mut Expr) -> Outcome<Vec<&mut Expr>> {
    Ok(match expression {
        Expr::IsNotFalse(expr)
        | Expr::IsNotTrue(expr)
        | Expr::IsUnknown(expr)
        | Expr::IsNotUnknown(expr)
        | Expr::IsJson { expr, .. }
        | Expr::IsNormalized { expr, .. }
        | Expr::UnaryOp { expr, .. }
        | Expr::Cast { expr, .. }
        | Expr::Extract { expr, .. }
        | Expr::Ceil { expr, .. }
        | Expr::Floor { expr, .. }
        | Expr::Collate { expr, .. } => vec![expr],
        Expr::IsDistinctFrom(left, right)
        | Expr::IsNotDistinctFrom(left, right)
        | Expr::BinaryOp { left, right, .. }
        | Expr::AnyOp { left, right, .. }
        | Expr::AllOp { left, right, .. }
        | Expr::AtTimeZone { timestamp: left, time_zone: right }
        | Expr::Position { expr: left, r#in: right } => vec![left, right],
        Expr::Between { expr, low, high, .. } => vec![expr, low, high],
        Expr::Like { expr, pattern, escape_char, .. }
        | Expr::ILike { expr, pattern, escape_char, .. }
        | Expr::SimilarTo { expr, pattern, escape_char, .. } => {
            [&mut **expr, pattern].into_iter().chain(escape_char.as_deref_mut()).collect()
        }
        Expr::Substring { expr, substring_from, substring_for, .. } => {
            [Some(&mut **expr), substring_from.as_deref_mut(), substring_for.as_deref_mut()]
                .into_iter()
                .flatten()
                .collect()
        }
        Expr::Trim { expr, trim_what, trim_characters, .. } => trim_what
            .as_deref_mut()
            .into_iter()
            .chain([&mut **expr])
            .chain(trim_characters.iter_mut().flatten())
            .collect(),
        Expr::Overlay { expr, overlay_what, overlay_from, overlay_for } => {
            [&mut **expr, overlay_what, overlay_from].into_iter().chain(overlay_for.as_deref_mut()).collect()
        }
        Expr::Case { operand, conditions, else_result, .. } => {
            let arms = conditions.iter_mut().flat_map(|arm| [&mut arm.condition, &mut arm.result]);
            operand.as_deref_mut().into_iter().chain(arms).chain(else_result.as_deref_mut()).collect()
        }
        Expr::GroupingSets(sets) | Expr::Cube(sets) | Expr::Rollup(sets) => sets.iter_mut().flatten().collect(),
        Expr::Tuple(items) => items.iter_mut().collect(),
        Expr::Interval(interval) => vec![&mut interval.value],
        _ => return unsupported("a kind of expression that is not known"),
    })
}
