//! A side query has the server tag the values that bound a query's rows, in that query's snapshot.
//!
//! So no argument is decoded here. Each occurrence that a join leads from gets a *step*: a CTE of its rows within its bound.
//! The invariant: a set that is not known in full is taken out of its bound, which only widens that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use sqlx::{AssertSqlSafe, SqlSafeStr, SqlStr};

use super::survey::{Analyzed, Survey, Tracked};
use crate::Error;
use crate::cache::{Dependencies, Outline, Shape};
use crate::engine::{
    Carrier, Column, Dialect, Fetching, Generation, Sent, SideAnswer, SideQuery, Take, join, quote_name,
};
use crate::hub::Dependents;
use crate::model::Tag;
use crate::query::analysis::{Bound, Bounds, Detail, Set, Source, bind};

/// A step that has more rows gives no set.
const MOST_ROWS: usize = 10_000;
/// The most dependencies of one bound: the product of its sets' sizes.
const MOST_TAGS: usize = 1000;

/// What a side query found of its session and its plan. It is its first scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Check {
    Passed,
    OtherSession,
    /// The plan must be made again.
    Outdated,
    /// A test of a parameter for NULL came out otherwise than its argument suggested.
    Misjudged,
}

pub(crate) struct Side {
    query: SideQuery,
    alone: SqlStr,
    /// The side query followed by the rows of its query, where one statement can give both.
    with_rows: Option<(SqlStr, Carrier)>,
    /// The tables that must be in one snapshot with it, by their names in SQL.
    tables: Vec<String>,
    /// For each step, the scalars that count its rows and those of the steps that it uses.
    counts: BTreeMap<usize, BTreeSet<usize>>,
    targets: Vec<Target>,
    /// The tables that any change to drops a result.
    whole: Vec<String>,
}

/// One bound of one occurrence.
struct Target {
    /// With every column of the bound.
    outline: Outline,
    /// For each of those, where the answer has its tags.
    sets: Vec<Vec<Part>>,
    /// Those that runs have needed, each with the places of its columns.
    shapes: Mutex<Vec<(Vec<usize>, Arc<Shape>)>>,
}

#[derive(Clone, Copy)]
enum Part {
    Scalar(usize),
    /// With the occurrence whose step it is from, if any.
    List(usize, Option<usize>),
}

/// Writes a side query.
struct Writer<'s, DB: Dialect> {
    survey: &'s Survey<DB>,
    analyzed: &'s Analyzed,
    query: SideQuery,
    counts: BTreeMap<usize, BTreeSet<usize>>,
}

fn place_in(list: &mut Vec<String>, sql: String) -> usize {
    list.iter().position(|known| *known == sql).unwrap_or_else(|| {
        list.push(sql);
        list.len() - 1
    })
}

impl<'s, DB: Dialect> Writer<'s, DB> {
    /// A field of one of the catalog's tables, if that is tracked by a trigger that logs tags.
    fn column(&self, table: usize, field: usize) -> Option<(&'s Generation, &'s Column)> {
        let tracked = self.survey.tracked[table].as_ref()?;
        tracked.generation.as_ref().zip(tracked.column(&self.survey.inventory.relations[table].columns[field]))
    }

    fn fit(&self, table: usize, field: usize, value: usize) -> Option<String> {
        let Analyzed { analysis, types, .. } = self.analyzed;
        DB::fit(
            self.column(table, field)?.1,
            &analysis.values[value].sql,
            &types[value],
            analysis.values[value].is_list,
        )
    }

    /// Writes the steps of the occurrences that joins lead from.
    fn add_steps(&mut self, bounds: &Bounds) {
        let sets = bounds.iter().flat_map(|(_, bounds)| bounds).flatten();
        let sources: BTreeSet<&Source> = sets.flat_map(|(_, set)| set.sources()).collect();
        for (occurrence, bounds) in bounds {
            let fields = sources.iter().filter(|source| source.occurrence == *occurrence).map(|source| source.field);
            let fields = Vec::from_iter(fields);
            if !fields.is_empty() {
                self.add_step(*occurrence, bounds, &fields);
            }
        }
    }

    fn add_step(&mut self, occurrence: usize, bounds: &[Bound], fields: &[usize]) {
        let found = &self.analyzed.analysis.occurrences[occurrence];
        let relation = &self.survey.inventory.relations[found.table];
        let name = |field: usize| format!("t.{}", quote_name(&relation.columns[field]));
        let columns = join(fields, ", ", |field| format!("{} AS f{field}", name(*field)));
        // Each alternative is a SELECT of its own, since an OR would keep indexes from being used.
        let rows = join(bounds, " UNION ALL ", |bound| {
            let sets = bound.iter().map(|(field, set)| self.is_in(found.table, (*field, &name(*field)), set));
            let filters = found.filters.iter().map(|(field, filter)| format!("{} {filter}", name(*field)));
            format!(
                "SELECT {columns} FROM {} AS t WHERE {}",
                relation.quoted,
                join(sets.chain(filters), " AND ", |it| it)
            )
        });
        let sources = bounds.iter().flatten().flat_map(|(_, set)| set.sources());
        let mut counts: BTreeSet<usize> =
            sources.flat_map(|source| &self.counts[&source.occurrence]).copied().collect();
        let is_small = counts.is_empty() && bounds.iter().all(|bound| self.is_key(found.table, bound));
        let limit = if is_small { String::new() } else { format!(" LIMIT {}", MOST_ROWS + 1) };
        self.query.steps.push(format!("flowstore_{occurrence} AS ({rows}{limit})"));
        if !is_small {
            counts.insert(place_in(&mut self.query.scalars, format!("(SELECT count(*) FROM flowstore_{occurrence})")));
        }
        self.counts.insert(occurrence, counts);
    }

    /// Whether a bound is a unique key, and none of its sets is a list that could be long.
    fn is_key(&self, table: usize, bound: &Bound) -> bool {
        let is_short = |set: &Set| !set.values().iter().any(|value| self.analyzed.analysis.values[*value].is_list);
        let is_bound = |field: &usize| bound.iter().any(|(bound, set)| bound == field && is_short(set));
        self.analyzed.catalog.tables[table]
            .indexes
            .iter()
            .any(|(key, is_unique)| *is_unique && key.iter().all(is_bound))
    }

    fn is_in(&self, table: usize, (field, column): (usize, &str), set: &Set) -> String {
        let values = Vec::from_iter(set.values().iter().filter_map(|value| self.fit(table, field, *value)));
        match set {
            Set::Values(only) if self.analyzed.analysis.values[only[0]].is_list => {
                DB::is_element_sql(column, &values[0])
            }
            Set::Values(_) => format!("{column} IN ({})", values.join(", ")),
            Set::Joined(sources) => {
                let select = |it: &Source| format!("SELECT f{} FROM flowstore_{}", it.field, it.occurrence);
                format!("{column} IN ({})", join(sources, " UNION ALL ", select))
            }
        }
    }

    /// Asks for a set's tags.
    fn parts_of(&mut self, table: usize, field: usize, set: &Set) -> Option<Vec<Part>> {
        let (generation, column) = self.column(table, field)?;
        let tag = |value: &str| DB::tag_sql(generation, column, value);
        let list = |tag: String, value: &str, from: String| {
            format!("SELECT DISTINCT {tag} FROM {from} WHERE {value} IS NOT NULL LIMIT {}", MOST_TAGS + 1)
        };
        let mut parts = Vec::new();
        for value in set.values() {
            let sql = self.fit(table, field, *value)?;
            parts.push(if self.analyzed.analysis.values[*value].is_list {
                let list = list(DB::tag_if_sure("value", tag("value")), "value", DB::elements_sql(&sql));
                Part::List(place_in(&mut self.query.lists, list), None)
            } else {
                Part::Scalar(place_in(&mut self.query.scalars, DB::tag_if_sure(&sql, tag(&sql))))
            });
        }
        for Source { occurrence, field } in set.sources() {
            let value = format!("f{field}");
            let mut list = list(tag(&value), &value, format!("flowstore_{occurrence}"));
            // A few rows are not worth the server's table of hashes.
            if self.counts[occurrence].is_empty() {
                list = list.replacen(" DISTINCT", "", 1);
            }
            parts.push(Part::List(place_in(&mut self.query.lists, list), Some(*occurrence)));
        }
        Some(parts)
    }

    /// `None` if its table's trigger logs no tags.
    fn target(&mut self, occurrence: usize, tracked: &Tracked<DB>, bound: &Bound) -> Option<Target> {
        let (found, generation) = (&self.analyzed.analysis.occurrences[occurrence], tracked.generation.as_ref()?);
        let names = &self.survey.inventory.relations[found.table].columns;
        let mentioned = found.mentioned.iter().map(|field| {
            (names[*field].clone(), tracked.column(&names[*field]).and_then(|column| generation.place_of(column)))
        });
        let (mut columns, mut sets) = (Vec::new(), Vec::new());
        for (field, set) in bound {
            columns.push((names[*field].clone(), generation.tag_place_of(tracked.column(&names[*field])?)?));
            sets.push(self.parts_of(found.table, *field, set)?);
        }
        let (table, generation, width) = (tracked.table.store.clone(), generation.id(), generation.columns.len());
        let outline = Outline { table, generation, width, bound: columns, mentioned: mentioned.collect() };
        Some(Target { outline, sets, shapes: Mutex::default() })
    }
}

impl Side {
    /// `nulls` has a bit for each of the analysis's null tests that is true.
    pub(super) fn new<DB: Dialect>(survey: &Survey<DB>, (nulls, detail): (u64, Detail), may_carry: bool) -> Self {
        let tests = survey.analyzed.iter().filter(|_| detail > Detail::Tables).flat_map(|it| &it.analysis.null_tests);
        let tests = join(tests.enumerate(), "", |(place, (_, sql))| {
            format!(" WHEN {}({sql} IS NULL) THEN 3", if nulls >> place & 1 == 1 { "NOT " } else { "" })
        });
        let check = format!(
            "CASE WHEN {} <> {} THEN 1 WHEN NOT ({}) THEN 2{tests} ELSE 0 END",
            DB::SESSION,
            DB::literal(&survey.session),
            DB::is_unchanged_sql(&survey.inventory)
        );
        let mut query = SideQuery { scalars: vec![check], ..SideQuery::default() };
        let relations = || survey.inventory.relations.iter().zip(&survey.tracked);
        let (mut counts, mut targets, mut whole) = (BTreeMap::new(), Vec::new(), Vec::new());
        if let Some(analyzed) = &survey.analyzed {
            let mut writer = Writer { survey, analyzed, query, counts };
            let fits = |table, field, value| writer.fit(table, field, value).is_some();
            let bounds = bind(&analyzed.analysis, &analyzed.catalog, (nulls, detail), fits);
            writer.add_steps(&bounds);
            for (place, occurrence) in analyzed.analysis.occurrences.iter().enumerate() {
                let Some(tracked) = &survey.tracked[occurrence.table] else { continue };
                let unbound = vec![Bound::new()];
                for bound in bounds.iter().find(|it| it.0 == place).map_or(&unbound, |it| &it.1) {
                    match writer.target(place, tracked, bound) {
                        Some(target) => targets.push(target),
                        None => whole.push(tracked.table.store.clone()),
                    }
                }
            }
            (query, counts) = (writer.query, writer.counts);
        } else {
            whole.extend(
                relations().filter(|it| it.0.is_read).filter_map(|it| Some(it.1.as_ref()?.table.store.clone())),
            );
        }
        let text = |with| AssertSqlSafe(Arc::<str>::from(DB::side_sql(&query, with) + &survey.mark)).into_sql_str();
        // One of booleans takes a row for each bit.
        let carrier =
            survey.carrier.as_ref().filter(|it| may_carry && (it.sql_type != "bool" || query.lists.is_empty()));
        let with_rows = carrier.map(|carrier| (text(Some((carrier, &survey.statement))), carrier.clone()));
        let needs_snapshot = with_rows.is_none() && !query.steps.is_empty();
        let tables = relations().filter(|it| needs_snapshot && !it.0.stores.is_empty()).map(|it| it.0.quoted.clone());
        Self { alone: text(None), with_rows, tables: tables.collect(), query, counts, targets, whole }
    }

    /// The tables that it and its query must see in one snapshot. None if that takes no transaction.
    pub fn snapshot_of(&self) -> Vec<&str> {
        self.tables.iter().map(String::as_str).collect()
    }

    /// Runs it alone.
    pub async fn ask<DB: Dialect>(
        &self,
        connection: &mut DB::Connection,
        query: &Sent<DB>,
    ) -> crate::Result<SideAnswer> {
        let mut rows = DB::fetch(connection, query.with_sql(self.alone.clone()), Take::All);
        let answer = DB::read_side(&mut rows, &self.query, None).await?;
        while rows.try_next().await?.is_some() {}
        answer.ok_or_else(unreadable)
    }

    /// Runs it, and begins to run its query, which `bare` is. An error here may be of either.
    pub async fn send<'c, DB: Dialect>(
        &self,
        connection: &'c mut DB::Connection,
        bare: Sent<DB>,
        take: Take,
    ) -> crate::Result<(SideAnswer, Fetching<'c, DB>)> {
        let Some((sql, carrier)) = &self.with_rows else {
            let answer = self.ask(connection, &bare).await?;
            // Not before it is polled, since the check may show that it should not run.
            let rows = futures::stream::once(async move { DB::fetch(connection, bare, take) });
            return Ok((answer, Box::pin(rows.flatten())));
        };
        let mut rows = DB::fetch(connection, Sent { sql: sql.clone(), ..bare }, Take::All);
        let answer = DB::read_side(&mut rows, &self.query, Some(carrier)).await?;
        Ok((answer.ok_or_else(unreadable)?, rows))
    }

    /// Ends what `send` began, if the query is running.
    pub async fn abandon<DB: Dialect>(&self, mut rows: Fetching<'_, DB>) -> sqlx::Result<()> {
        while self.with_rows.is_some() && rows.try_next().await?.is_some() {}
        Ok(())
    }

    pub(super) fn check(answer: &SideAnswer) -> Check {
        match answer.scalars[0].as_deref() {
            Some("0") => Check::Passed,
            Some("1") => Check::OtherSession,
            Some("2") => Check::Outdated,
            _ => Check::Misjudged,
        }
    }

    /// If it has steps, tells whether they led to too many rows for any bound to be the better for them.
    pub(super) fn add_rows<DB: Dialect>(
        &self,
        answer: Option<&SideAnswer>,
        dependents: &Dependents,
        read: &mut Dependencies,
    ) -> Option<bool> {
        self.whole.iter().for_each(|table| read.add_table(table));
        let mut has_used_step = false;
        for target in &self.targets {
            let tags = |parts: &[Part]| answer.map_or(Some(vec![0]), |answer| self.tags_of::<DB>(parts, answer));
            let known = target.sets.iter().enumerate().filter_map(|(place, parts)| Some((place, tags(parts)?)));
            let mut known: Vec<(usize, Vec<Tag>)> = known.collect();
            while known.iter().fold(1_usize, |product, (_, tags)| product.saturating_mul(tags.len())) > MOST_TAGS {
                let largest = (0..known.len()).max_by_key(|place| known[*place].1.len());
                known.remove(largest.unwrap_or_default());
            }
            if known.len() < target.sets.len() {
                read.note(&format!("a set of values in {} is too large, or is not known", target.outline.table));
            }
            let mut parts = known.iter().flat_map(|(place, _)| &target.sets[*place]);
            has_used_step |= parts.any(|part| matches!(part, Part::List(_, Some(_))));
            let shape = target.shape(known.iter().map(|(place, _)| *place).collect(), dependents);
            read.add_rows(&shape, &Vec::from_iter(known.iter().map(|(_, tags)| &tags[..])));
        }
        (answer.is_some() && !self.query.steps.is_empty()).then_some(!has_used_step)
    }

    /// `None` if the set is not known in full.
    fn tags_of<DB: Dialect>(&self, parts: &[Part], answer: &SideAnswer) -> Option<Vec<Tag>> {
        let is_whole = |count: &usize| {
            answer.scalars[*count].as_ref().and_then(|it| it.parse().ok()).is_some_and(|it: usize| it <= MOST_ROWS)
        };
        let mut tags = Vec::new();
        for part in parts {
            let texts = match part {
                Part::Scalar(place) => std::slice::from_ref(&answer.scalars[*place]),
                Part::List(_, Some(step)) if !self.counts[step].iter().all(is_whole) => return None,
                Part::List(place, _) => Some(&answer.lists[*place][..]).filter(|list| list.len() <= MOST_TAGS)?,
            };
            for text in texts {
                tags.push(DB::read_tag(text.as_ref()?)?);
            }
        }
        tags.sort_unstable();
        tags.dedup();
        Some(tags)
    }
}

fn unreadable() -> Error {
    Error::invalid("a side query's answer did not come first")
}

impl Target {
    /// Its shape by some of its columns.
    fn shape(&self, places: Vec<usize>, dependents: &Dependents) -> Arc<Shape> {
        let mut shapes = self.shapes.lock();
        if let Some((_, shape)) = shapes.iter().find(|(known, _)| *known == places) {
            return Arc::clone(shape);
        }
        let bound = places.iter().map(|place| self.outline.bound[*place].clone()).collect();
        let shape = dependents.shape(Outline { bound, ..self.outline.clone() });
        shapes.push((places, Arc::clone(&shape)));
        shape
    }
}
