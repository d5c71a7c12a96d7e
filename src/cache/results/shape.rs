//! How a query's result depends on a table's rows, and which results a change hits.
//!
//! A dependency is the hash of a shape and one tag for each of its bound columns. A change hits those of its row as it was,
//! and as it is. The invariant: a change whose tags cannot be trusted hits all of the shape's results.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;
use tokio::time::Instant;

use super::Dependency;
use crate::model::{Footprint, Tag};

/// A commit that changes more rows of a table hits all the results of each shape that it concerns.
const MOST_CHANGES: usize = 10_000;

/// A table, the columns that bound the rows that matter, and the columns that are read.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Outline {
    pub table: String,
    /// The trigger's list of columns, which the places are in.
    pub generation: i64,
    /// Each one's name, and its place among a row's tags.
    pub bound: Vec<(String, usize)>,
    /// Each one's name, and its place among the changed columns. One with no place counts as changed.
    pub mentioned: Vec<(String, Option<usize>)>,
}

/// An outline that changes are matched with, for as long as anything holds it.
pub(crate) struct Shape {
    pub outline: Outline,
    id: u64,
    /// Commits that were applied before this were not matched with it.
    pub(super) since: Instant,
}

impl Shape {
    pub fn new(outline: Outline) -> Self {
        Self { id: FixedState::default().hash_one(&outline), outline, since: Instant::now() }
    }

    /// Each of its results has this.
    pub(super) fn any_row(&self) -> Dependency {
        Dependency::rows(self.id, [])
    }

    /// Takes a tag for each bound column.
    pub(super) fn rows(&self, tags: impl IntoIterator<Item = Tag>) -> Dependency {
        Dependency::rows(self.id, tags)
    }

    /// Takes every change that one commit made to its table.
    pub fn add_hits(&self, changes: &[Option<&Footprint>], hits: &mut Vec<Dependency>) {
        let Outline { generation, bound, mentioned, .. } = &self.outline;
        for change in changes {
            let Some(change) = change.filter(|change| change.generation == *generation) else {
                return hits.push(self.any_row());
            };
            let is_changed =
                |changed: &[bool], place: Option<usize>| place.and_then(|it| changed.get(it)) != Some(&false);
            if change.changed.as_ref().is_some_and(|changed| !mentioned.iter().any(|it| is_changed(changed, it.1))) {
                continue;
            }
            let lacks_tag =
                change.rows.is_empty() || change.rows.iter().any(|row| bound.iter().any(|it| it.1 >= row.len()));
            if bound.is_empty() || lacks_tag || changes.len() > MOST_CHANGES {
                return hits.push(self.any_row());
            }
            hits.extend(change.rows.iter().map(|row| self.rows(bound.iter().map(|(_, place)| row[*place]))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_hits_its_old_and_new_rows_unless_nothing_that_is_read_has_changed() {
        let (bound, mentioned) = (vec![("group".into(), 1)], vec![("group".into(), Some(1))]);
        let shape = Shape::new(Outline { table: "items".into(), generation: 7, bound, mentioned });
        let hits = |generation, changed: Option<[bool; 3]>, rows: &[&[Tag]]| {
            let (changed, rows) = (changed.map(Box::from), rows.iter().map(|row| Box::from(*row)).collect());
            let mut hits = Vec::new();
            shape.add_hits(&[Some(&Footprint { generation, changed, rows })], &mut hits);
            hits
        };
        assert!(hits(7, None, &[&[1, 5]]) == [shape.rows([5])]);
        assert!(hits(7, Some([false, true, false]), &[&[1, 5], &[1, 6]]) == [shape.rows([5]), shape.rows([6])]);
        assert!(hits(7, Some([true, false, true]), &[&[1, 5]]).is_empty());
        assert!(hits(8, Some([false; 3]), &[&[1, 5]]) == [shape.any_row()]);
        assert!(hits(7, None, &[&[1]]) == [shape.any_row()]);
    }
}
