//! Walks queries: which facts reach what is inside a SELECT, and what its result's columns pass on.
//!
//! The walk also rewrites the tree as it understood it, for the server to check.

use std::ops::Range;

use sqlparser::ast::{
    Distinct, Expr, GroupByExpr, LimitClause, NamedWindowExpr, OrderByExpr, OrderByKind, Query, Select, SelectItem,
    SelectItemQualifiedWildcardKind, SetExpr, Statement, Value as Literal, With,
};
use sqlparser::parser::Parser;

use super::expressions::Meaning;
use super::facts::{Analysis, Catalog, Fact, Outcome, Term, unsupported};
use super::scope::{Column, Cte, Level, Walk};
use super::words::{dialect, tokens_to_parse};

/// The error tells why it gave up.
pub(crate) fn analyze(sql: &str, catalog: &Catalog) -> Result<Analysis, String> {
    let mut walk = Walk::new(catalog);
    walk.statement(sql)?;
    Ok(walk.found)
}

/// What a query gives.
pub(super) struct Rows {
    pub columns: Vec<Column>,
    /// What holds if it gives any row.
    pub if_any: Fact,
}

impl Rows {
    fn of(columns: Vec<Column>) -> Self {
        Self { columns, if_any: Fact::NONE }
    }
}

/// What a SELECT has besides its FROM.
struct Clauses {
    columns: Vec<Column>,
    /// The terms that it is grouped by, if it has a GROUP BY.
    keys: Option<Vec<usize>>,
    condition: Fact,
    /// The occurrences of the subqueries in its WHERE.
    in_where: Range<usize>,
}

/// Who reads a query's rows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reader {
    Exists,
    Other,
}

impl Walk<'_> {
    /// A query by itself, or a view's definition.
    pub(super) fn statement(&mut self, sql: &str) -> Outcome<Vec<Column>> {
        let grammar = self.catalog.grammar;
        let mut parser = Parser::new(dialect(grammar)).with_tokens_with_locations(tokens_to_parse(sql, grammar)?);
        let mut statements = parser.parse_statements().map_err(|error| format!("it did not parse: {error}"))?;
        let (query, written) = match &mut statements[..] {
            [Statement::Query(query)] => (query, sql.to_owned()),
            [Statement::CreateView(view)] => (&mut view.query, format!("SELECT * FROM {}", view.name)),
            _ => return unsupported("no query"),
        };
        let columns = self.query(query, Reader::Other)?.columns;
        let printing = match &statements[..] {
            // The view's own name is the only text of its query that the server can be given.
            [Statement::CreateView(view)] => {
                let names = view.columns.iter().map(|column| column.name.to_string()).collect::<Vec<_>>().join(", ");
                let names = if names.is_empty() { names } else { format!("({names})") };
                (written, format!("WITH flowstore_view {names} AS ({}) SELECT * FROM flowstore_view", view.query))
            }
            statements => (written, statements[0].to_string()),
        };
        if !self.found.printings.contains(&printing) {
            self.found.printings.push(printing);
        }
        Ok(columns)
    }

    pub(super) fn query(&mut self, query: &mut Query, reader: Reader) -> Outcome<Rows> {
        if !query.locks.is_empty() || query.for_clause.is_some() || !query.pipe_operators.is_empty() {
            return unsupported("a clause that is not known");
        }
        let (ctes, open_aggregates) = (self.ctes.len(), self.open_aggregates);
        query.with.iter_mut().try_for_each(|with| self.define(with))?;
        let order = match query.order_by.as_mut().map(|order| &mut order.kind) {
            Some(OrderByKind::Expressions(order)) => &mut order[..],
            Some(OrderByKind::All(_)) => return unsupported("ORDER BY ALL"),
            None => &mut [],
        };
        let mut rows = self.body(&mut query.body, order, reader)?;
        let mut limits = match &mut query.limit_clause {
            Some(LimitClause::LimitOffset { limit, offset, .. }) => {
                limit.iter_mut().chain(offset.iter_mut().map(|offset| &mut offset.value)).collect()
            }
            Some(LimitClause::OffsetCommaLimit { offset, limit }) => vec![offset, limit],
            None => Vec::new(),
        };
        limits.extend(query.fetch.iter_mut().flat_map(|fetch| &mut fetch.quantity));
        self.expressions(limits)?;
        // Which rows are kept depends on all the others.
        if query.limit_clause.is_some() || query.fetch.is_some() {
            rows.columns.iter_mut().for_each(|column| self.detach(column));
        }
        self.ctes.truncate(ctes);
        self.open_aggregates = open_aggregates;
        Ok(rows)
    }

    fn define(&mut self, with: &mut With) -> Outcome<()> {
        let (first, count, see_each_other) =
            (self.ctes.len(), with.cte_tables.len(), with.recursive || self.is_sqlite());
        for (place, cte) in with.cte_tables.iter().enumerate() {
            self.ctes.push(Cte {
                name: self.name(&cte.alias.name),
                columns: cte.alias.columns.iter().map(|column| self.name(&column.name)).collect(),
                query: (*cte.query).clone(),
                sees: (self.levels.len(), first + if see_each_other { count } else { place }),
                is_being_expanded: false,
                is_recursive: false,
            });
        }
        // This walk only rewrites them. Each use has occurrences of its own.
        for (place, cte) in with.cte_tables.iter_mut().enumerate() {
            let occurrences = self.found.occurrences.len();
            self.walk_cte(first + place, &mut cte.query)?;
            self.found.occurrences.truncate(occurrences);
        }
        Ok(())
    }

    fn walk_cte(&mut self, place: usize, query: &mut Query) -> Outcome<Vec<Column>> {
        let (levels, ctes) = self.ctes[place].sees;
        self.ctes[place].is_being_expanded = true;
        let (levels, ctes) = (self.levels.split_off(levels), self.ctes.split_off(ctes));
        let rows = self.query(query, Reader::Other)?;
        self.levels.extend(levels);
        self.ctes.extend(ctes);
        self.ctes[place].is_being_expanded = false;
        Ok(rows.columns)
    }

    /// One use of a CTE.
    pub(super) fn expand(&mut self, place: usize) -> Outcome<Vec<Column>> {
        let columns = if self.ctes[place].is_being_expanded {
            self.ctes[place].is_recursive = true;
            vec![Column::many()]
        } else {
            self.walk_cte(place, &mut self.ctes[place].query.clone())?
        };
        let mut columns = renamed(columns, self.ctes[place].columns.clone());
        // A row that its reader passes over may lead to one that it takes.
        if self.ctes[place].is_recursive {
            columns.iter_mut().for_each(|column| column.term = None);
        }
        Ok(columns)
    }

    fn body(&mut self, body: &mut SetExpr, order: &mut [OrderByExpr], reader: Reader) -> Outcome<Rows> {
        self.descend(|walk| {
            let rows = match body {
                SetExpr::Select(select) => return walk.select(select, order, reader),
                SetExpr::Query(query) => walk.query(query, Reader::Other)?,
                SetExpr::SetOperation { left, right, .. } => walk.combine(left, right)?,
                SetExpr::Values(values) => {
                    walk.expressions(values.rows.iter_mut().flat_map(|row| &mut row.content))?;
                    let width = values.rows.first().map_or(0, |row| row.content.len());
                    Rows::of((1..=width).map(|number| Column::named(Some(format!("column{number}")))).collect())
                }
                _ => return unsupported("a statement that is not a SELECT"),
            };
            // The ORDER BY of a query in parentheses could name what is inside them.
            let is_result = |item: &OrderByExpr| match &item.expr {
                Expr::Identifier(name) => rows.columns.iter().any(|column| column.name == Some(walk.name(name))),
                other => matches!(other, Expr::Value(_)),
            };
            if order.iter().all(is_result) { Ok(rows) } else { unsupported("an ORDER BY of more than its results") }
        })
    }

    /// UNION, INTERSECT or EXCEPT. In each, the rows with one value owe nothing to those with another.
    fn combine(&mut self, left: &mut SetExpr, right: &mut SetExpr) -> Outcome<Rows> {
        let mut branch = |body| -> Outcome<(Vec<Column>, Range<usize>)> {
            let first = self.found.occurrences.len();
            Ok((self.body(body, &mut [], Reader::Other)?.columns, first..self.found.occurrences.len()))
        };
        let ((mut columns, of_left), (others, of_right)) = (branch(left)?, branch(right)?);
        let are_in_step = !columns.iter().chain(&others).any(|column| column.is_many);
        for (place, column) in columns.iter_mut().enumerate() {
            let pair = others.get(place).filter(|_| are_in_step).and_then(|other| self.alike(column, other));
            column.term = pair.map(|(left, right)| {
                let [first, second] = [left, right].map(|term| self.found.terms[term].clone());
                let both = self.add_term(Term { sources: [first.sources, second.sources].concat(), ..first });
                self.reach(Fact::Same(both, left), of_left.clone(), &[]);
                self.reach(Fact::Same(both, right), of_right.clone(), &[]);
                both
            });
        }
        Ok(Rows::of(columns))
    }

    fn select(&mut self, select: &mut Select, order: &mut [OrderByExpr], reader: Reader) -> Outcome<Rows> {
        if select.into.is_some() || select.qualify.is_some() || select.top.is_some() || !select.connect_by.is_empty() {
            return unsupported("a clause that is not known");
        }
        let first = self.found.occurrences.len();
        let from = self.from(&mut select.from)?;
        let (after_from, level) = (self.found.occurrences.len(), Level { visible: from.visible, ..Level::default() });
        let (Clauses { mut columns, keys, mut condition, in_where }, level) =
            self.within(level, |walk| walk.clauses(select, order, reader))?;
        let aggregates = level.aggregates || keys.is_some() || select.having.is_some();
        // An aggregate with no key gives a row whatever its WHERE says, and that row's subqueries run.
        let always_gives_row = aggregates && keys.as_ref().is_none_or(Vec::is_empty);
        let subqueries = if always_gives_row { in_where } else { after_from..self.found.occurrences.len() };
        self.reach(condition.clone(), (first..after_from).chain(subqueries), &from.never_null);

        let rows_depend_on_others = level.has_window || matches!(select.distinct, Some(Distinct::On(_)));
        for column in &mut columns {
            let is_key = keys.iter().flatten().any(|key| Some(*key) == column.term);
            if rows_depend_on_others || aggregates && !is_key {
                self.detach(column);
            }
            (column.own, column.qualifier) = (None, None);
        }
        condition.take_filters();
        Ok(Rows { columns, if_any: if aggregates { Fact::NONE } else { condition } })
    }

    fn clauses(&mut self, select: &mut Select, order: &mut [OrderByExpr], reader: Reader) -> Outcome<Clauses> {
        let GroupByExpr::Expressions(groups, _) = &mut select.group_by else { return unsupported("GROUP BY ALL") };
        // With OFFSET, DISTINCT or GROUP BY can decide whether a row is left.
        let reads_all = reader != Reader::Exists || select.distinct.is_some() || !groups.is_empty();
        let mut columns = Vec::new();
        for item in &mut select.projection {
            columns.extend(self.select_item(item, reads_all)?);
        }
        let mut aliases: Vec<String> = columns.iter().filter_map(|column| column.name.clone()).collect();
        // Only SQLite lets a WHERE use them.
        if self.is_sqlite() {
            self.levels.last_mut().into_iter().for_each(|level| level.aliases = std::mem::take(&mut aliases));
        }
        let before_where = self.found.occurrences.len();
        let condition = select.selection.as_mut().map_or(Ok(Fact::NONE), |condition| self.condition(condition))?;
        let in_where = before_where..self.found.occurrences.len();
        self.expressions(&mut select.having)?;
        for window in &mut select.named_window {
            if let NamedWindowExpr::WindowSpec(window) = &mut window.1 {
                self.window(window)?;
            }
        }
        let mut keys = Vec::new();
        for group in groups.iter_mut() {
            keys.extend(self.group_key(group, &columns)?);
        }
        let distinct_on = match &mut select.distinct {
            Some(Distinct::On(items)) => &mut items[..],
            _ => &mut [],
        };
        for item in order.iter_mut().map(|item| &mut item.expr).chain(distinct_on) {
            if self.result_named(item, &columns).is_none() {
                self.expression(item)?;
            }
        }
        Ok(Clauses { columns, keys: Some(keys).filter(|_| !groups.is_empty()), condition, in_where })
    }

    fn result_named<'a>(&self, item: &Expr, results: &'a [Column]) -> Option<&'a Column> {
        let Expr::Identifier(name) = item else { return None };
        results.iter().find(|column| column.name == Some(self.name(name)))
    }

    fn group_key(&mut self, group: &mut Expr, results: &[Column]) -> Outcome<Option<usize>> {
        if let Expr::Value(literal) = group
            && let Literal::Number(number, _) = &literal.value
        {
            let before = results.iter().take_while(|column| !column.is_many);
            return Ok(number
                .parse::<usize>()
                .ok()
                .and_then(|number| before.clone().nth(number.checked_sub(1)?)?.term));
        }
        // Unlike ORDER BY, it takes a column of the FROM before a result of the same name.
        let may_be_input = |name: String| {
            let mut inputs = self.levels.last().into_iter().flat_map(|level| &level.visible.columns);
            inputs.any(|input| input.name.as_ref().is_none_or(|input| *input == name))
        };
        match self.result_named(group, results) {
            Some(result) if !result.name.clone().is_some_and(may_be_input) => Ok(result.term),
            _ => Ok(self.expression(group)?.into_column().and_then(|column| column.term)),
        }
    }

    fn select_item(&mut self, item: &mut SelectItem, reads_all: bool) -> Outcome<Vec<Column>> {
        let (expression, name) = match item {
            SelectItem::UnnamedExpr(expression) => {
                let name = self.name_of_result(expression);
                (expression, name)
            }
            SelectItem::ExprWithAlias { expr, alias } => (expr, Some(self.name(alias))),
            SelectItem::Wildcard(_) | SelectItem::QualifiedWildcard(..) => {
                let columns = match item {
                    SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(item), _) => {
                        self.columns_of(item)?
                    }
                    SelectItem::Wildcard(_) => {
                        self.levels.last().map_or_else(Vec::new, |it| it.visible.columns.clone())
                    }
                    _ => return unsupported("the fields of an expression"),
                };
                self.mention(columns.iter().filter(|_| reads_all));
                return Ok(columns);
            }
            SelectItem::ExprWithAliases { .. } => return unsupported("several aliases"),
        };
        let term = match self.expression(expression)? {
            Meaning::Column(column) => column.term,
            _ => None,
        };
        Ok(vec![Column { term, ..Column::named(name) }])
    }

    /// The name that the database gives to a result with no alias, where that is sure.
    fn name_of_result(&self, expression: &Expr) -> Option<String> {
        match expression {
            Expr::Identifier(name) => Some(self.name(name)),
            Expr::CompoundIdentifier(path) => path.last().map(|name| self.name(name)),
            Expr::Function(call) if !self.is_sqlite() => Some(self.name(call.name.0.last()?.as_ident()?)),
            _ => None,
        }
    }
}

/// Gives the first columns these names.
pub(super) fn renamed(mut columns: Vec<Column>, names: Vec<String>) -> Vec<Column> {
    if !names.is_empty() && columns.iter().any(|column| column.is_many) {
        return names.into_iter().map(|name| Column::named(Some(name))).chain([Column::many()]).collect();
    }
    columns.iter_mut().zip(names).for_each(|(column, name)| column.name = Some(name));
    columns
}
