//! Makes each occurrence's bound from the facts that reach it.
//!
//! Occurrences are bound one at a time, and a join leads only from one that is bound already. So each bound takes away
//! only rows that cannot matter, given the bounds before it.

use std::collections::BTreeMap;

use super::facts::{Analysis, Catalog, Fact, Source, Table};

/// An OR that would make more alternatives is passed over.
const MOST_ALTERNATIVES: usize = 8;

/// Which facts to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Detail {
    Tables,
    Values,
    Joins,
}

/// The values that a bound field may have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Set {
    /// Places in the analysis's `values`.
    Values(Vec<usize>),
    /// Those that these fields have, within their own bounds.
    Joined(Vec<Source>),
}

impl Set {
    pub fn values(&self) -> &[usize] {
        if let Self::Values(values) = self { values } else { &[] }
    }

    pub fn sources(&self) -> &[Source] {
        if let Self::Joined(sources) = self { sources } else { &[] }
    }
}

/// Fields, each with its set. A row is inside if every one of them has a value of its set.
pub(crate) type Bound = Vec<(usize, Set)>;

/// The occurrences that are not whole, in the order that they were bound. A row matters only if it is inside one of its bounds.
pub(crate) type Bounds = Vec<(usize, Vec<Bound>)>;

/// How few rows a bound is likely to leave. The best is first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    UniqueKey,
    IndexedParameter,
    Join,
    Parameter,
    Constants,
}

/// One way for all the conditions that reach an occurrence to be true.
type Alternative<'a> = Vec<&'a Fact>;

/// What one alternative says of one field.
struct Equals {
    field: usize,
    values: Option<Vec<usize>>,
    /// The other terms that it equals.
    terms: Vec<usize>,
}

/// `nulls` has a bit for each null test that is true. `fits` tells whether a value can be tagged as a table's field is.
pub(crate) fn bind(
    analysis: &Analysis,
    catalog: &Catalog,
    (nulls, detail): (u64, Detail),
    fits: impl Fn(usize, usize, usize) -> bool,
) -> Bounds {
    let mut unbound = BTreeMap::new();
    for (place, occurrence) in analysis.occurrences.iter().enumerate().filter(|_| detail > Detail::Tables) {
        let facts = occurrence.reached_by.iter().map(|condition| &analysis.conditions[*condition]);
        let (table, fits) = (&catalog.tables[occurrence.table], |field, value| fits(occurrence.table, field, value));
        let close = |facts: &Alternative<'_>| -> Vec<Equals> {
            let tagged = occurrence.mentioned.iter().filter(|field| table.fields[**field].has_tag);
            tagged.map(|field| equals(facts, *field, occurrence.first_term + field, fits)).collect()
        };
        unbound.insert(place, all_of(facts, nulls).iter().map(close).collect::<Vec<_>>());
    }
    let mut bounds = Bounds::new();
    loop {
        let sources = if detail == Detail::Joins { &bounds[..] } else { &[] };
        let candidates = unbound.iter().filter_map(|(place, alternatives)| {
            let table = &catalog.tables[analysis.occurrences[*place].table];
            let ranked = alternatives.iter().map(|fields| bound_of(analysis, table, fields, sources));
            let (ranks, bounds): (Vec<Rank>, Vec<Bound>) = ranked.collect::<Option<Vec<_>>>()?.into_iter().unzip();
            // With no alternative a condition is never true, but an aggregate over it still gives a row.
            Some((ranks.into_iter().max()?, *place, bounds))
        });
        let Some((_, place, mut best)) = candidates.min_by_key(|(rank, place, _)| (*rank, *place)) else {
            return bounds;
        };
        best.dedup();
        unbound.remove(&place);
        bounds.push((place, best));
    }
}

fn all_of<'a>(facts: impl Iterator<Item = &'a Fact>, nulls: u64) -> Vec<Alternative<'a>> {
    facts.fold(vec![Vec::new()], |so_far, fact| {
        let next = alternatives(fact, nulls);
        if next.len() > 1 && so_far.len() * next.len() > MOST_ALTERNATIVES {
            return so_far;
        }
        so_far.iter().flat_map(|first| next.iter().map(move |second| [&first[..], second].concat())).collect()
    })
}

fn alternatives(fact: &Fact, nulls: u64) -> Vec<Alternative<'_>> {
    match fact {
        Fact::All(facts) => all_of(facts.iter(), nulls),
        Fact::Any(facts) => {
            let any: Vec<_> = facts.iter().flat_map(|fact| alternatives(fact, nulls)).collect();
            if any.len() > MOST_ALTERNATIVES || any.iter().any(Vec::is_empty) { vec![Vec::new()] } else { any }
        }
        Fact::IsNull(test, is_null) if (nulls >> test & 1 == 1) != *is_null => Vec::new(),
        Fact::IsNull(..) | Fact::Filter(..) => vec![Vec::new()],
        Fact::In(..) | Fact::Same(..) => vec![vec![fact]],
    }
}

/// Closes one field's term under equality.
fn equals(facts: &Alternative<'_>, field: usize, term: usize, fits: impl Fn(usize, usize) -> bool) -> Equals {
    let (mut terms, mut next) = (vec![term], 0);
    while let Some(known) = terms.get(next).copied() {
        for fact in facts {
            if let Fact::Same(left, right) = **fact
                && let Some(other) = [(left, right), (right, left)].into_iter().find(|pair| pair.0 == known)
                && !terms.contains(&other.1)
            {
                terms.push(other.1);
            }
        }
        next += 1;
    }
    let sets = facts.iter().filter_map(|fact| match fact {
        Fact::In(term, values) if terms.contains(term) && values.iter().all(|value| fits(field, *value)) => {
            Some(values)
        }
        _ => None,
    });
    Equals { field, values: sets.min_by_key(|values| values.len()).cloned(), terms: terms.split_off(1) }
}

/// One alternative's bound: each field that equals values, and one that joins, unless those are a unique key.
fn bound_of(
    analysis: &Analysis,
    table: &Table,
    fields: &[Equals],
    bound: &[(usize, Vec<Bound>)],
) -> Option<(Rank, Bound)> {
    let by_value = || fields.iter().filter_map(|it| Some((it.field, it.values.as_ref()?)));
    let is_unique_with = |more: Option<usize>| {
        let is_bound = |field: &usize| more == Some(*field) || by_value().any(|(bound, _)| bound == *field);
        table.indexes.iter().any(|(fields, is_unique)| *is_unique && fields.iter().all(is_bound))
    };
    let leads_index = |field: usize| table.indexes.iter().any(|(fields, _)| fields.first() == Some(&field));
    let mut chosen: Bound = by_value().map(|(field, values)| (field, Set::Values(values.clone()))).collect();
    if is_unique_with(None) {
        return Some((Rank::UniqueKey, chosen));
    }
    let joins =
        fields.iter().filter(|it| it.values.is_none()).flat_map(|it| it.terms.iter().map(|term| (it.field, term)));
    let joins = joins.filter_map(|(field, term)| {
        let sources = &analysis.terms[*term].sources;
        let turn = |source: &Source| bound.iter().position(|(occurrence, _)| *occurrence == source.occurrence);
        let last_turn = sources.iter().map(turn).collect::<Option<Vec<_>>>()?.into_iter().max()?;
        Some(((!is_unique_with(Some(field)), !leads_index(field), last_turn), field, sources))
    });
    let join = joins.min_by_key(|(preference, ..)| *preference);
    let ranks =
        by_value().map(|(field, values)| match values.iter().any(|value| analysis.values[*value].has_parameter) {
            true if leads_index(field) => Rank::IndexedParameter,
            true => Rank::Parameter,
            false => Rank::Constants,
        });
    let rank = ranks.chain(join.map(|_| Rank::Join)).min()?;
    chosen.extend(join.map(|(_, field, sources)| (field, Set::Joined(sources.clone()))));
    chosen.sort_by_key(|(field, _)| *field);
    Some((rank, chosen))
}
