//! How a query's result depends on a table's rows, and which results a change hits.
//!
//! A dependency is the hash of a grouping and one tag for each of its bound columns, with the columns that are read. A change
//! hits those of its row as it was, and as it is, with the columns that it changed. So its cost grows with a table's
//! groupings, which are few, and not with the queries.
//!
//! The invariant: a change whose tags cannot be trusted hits all of the grouping's results.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;
use tokio::time::Instant;

use super::Dependency;
use super::columns::ColumnSet;
use crate::model::{Footprint, Tag};

/// A commit that changes more rows of a table hits all the results that read one of its columns.
const MOST_CHANGES: usize = 10_000;

/// A table, the columns that bound the rows that matter, and the columns that are read.
#[derive(Clone)]
pub(crate) struct Outline {
    pub table: String,
    /// The trigger's list of columns, which the places are in.
    pub generation: i64,
    /// How many columns that has.
    pub width: usize,
    /// Each one's name, and its place among a row's tags.
    pub bound: Vec<(String, usize)>,
    /// Each one's name, and its place among the changed columns. One with no place counts as changed.
    pub mentioned: Vec<(String, Option<usize>)>,
}

/// A table's rows, told apart by some of their columns. Changes are matched with it for as long as anything holds it.
pub(crate) struct Grouping {
    id: u64,
    generation: i64,
    width: usize,
    /// The bound columns' places among a row's tags.
    places: Vec<usize>,
    /// Commits that were applied before this were not matched with it.
    pub(super) since: Instant,
}

/// An outline with its grouping.
pub(crate) struct Shape {
    pub outline: Outline,
    pub(super) grouping: Arc<Grouping>,
    read: ColumnSet,
}

impl Outline {
    fn places(&self) -> Vec<usize> {
        self.bound.iter().map(|(_, place)| *place).collect()
    }
}

impl Shape {
    pub fn new(outline: Outline, grouping: Arc<Grouping>) -> Self {
        Self { read: ColumnSet::read(outline.mentioned.iter().map(|(_, place)| *place)), outline, grouping }
    }

    /// Takes a tag for each bound column. With none it stands for any row, which each of its results depends on too.
    pub(super) fn rows(&self, tags: impl Iterator<Item = Tag>) -> impl Iterator<Item = Dependency> {
        Dependency::rows(self.grouping.id, tags, &self.read)
    }
}

impl Grouping {
    pub fn of(outline: &Outline) -> Self {
        let (generation, places) = (outline.generation, outline.places());
        let id = FixedState::default().hash_one((&outline.table, generation, &places));
        Self { id, generation, width: outline.width, places, since: Instant::now() }
    }

    /// Takes an outline of its table.
    pub fn is_that_of(&self, outline: &Outline) -> bool {
        self.generation == outline.generation && self.places == outline.places()
    }

    /// Takes every change that one commit made to its table.
    pub fn add_hits(&self, changes: &[Option<&Footprint>], hits: &mut Vec<Dependency>) {
        let mut in_any_row = ColumnSet::default();
        for change in changes {
            let Some(change) = change.filter(|change| change.generation == self.generation) else {
                in_any_row.add(&ColumnSet::whole_row());
                break;
            };
            let changed = match change.changed.as_deref() {
                Some(changed) if changed.len() == self.width => ColumnSet::changed(changed),
                _ => ColumnSet::whole_row(),
            };
            let lacks_tag =
                change.rows.is_empty() || change.rows.iter().any(|row| self.places.iter().any(|it| *it >= row.len()));
            if self.places.is_empty() || lacks_tag || changes.len() > MOST_CHANGES {
                in_any_row.add(&changed);
                continue;
            }
            for row in &change.rows {
                hits.extend(Dependency::rows(self.id, self.places.iter().map(|place| row[*place]), &changed));
            }
        }
        hits.extend(Dependency::rows(self.id, std::iter::empty(), &in_any_row));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::{Dependencies, Graph};

    /// Takes each result's group, and the place of the one column that it reads. Tells which of them a change outdates.
    fn outdated<const N: usize>(results: [(Tag, Option<usize>); N], change: &Footprint) -> [bool; N] {
        let outline = |place| Outline {
            table: "items".into(),
            generation: 7,
            width: 200,
            bound: vec![("group".into(), 1)],
            mentioned: vec![("column".into(), place)],
        };
        let (graph, grouping) = (Arc::<Graph>::default(), Arc::new(Grouping::of(&outline(None))));
        let read = |(group, place)| {
            let mut read = Dependencies::default();
            read.add_rows(&Arc::new(Shape::new(outline(place), Arc::clone(&grouping))), &[&[group]]);
            read
        };
        let cached = results.map(|result| graph.start_notes().register(read(result), |_| {}));
        let (running, mut hits) = (graph.start_notes(), Vec::new());
        grouping.add_hits(&[Some(change)], &mut hits);
        graph.hit(&hits);
        let outdated = cached.each_ref().map(|result| result.is_outdated());
        assert_eq!(results.map(|result| !running.is_clean(&read(result))), outdated, "a run is hit as a result is");
        outdated
    }

    fn update(column: usize, rows: &[&[Tag]]) -> Footprint {
        let changed = Some((0..200).map(|place| place == column).collect());
        Footprint { generation: 7, changed, rows: rows.iter().map(|row| Box::from(*row)).collect() }
    }

    #[test]
    fn a_change_hits_its_old_and_new_rows() {
        let results = [5, 6, 7].map(|group| (group, Some(1)));
        assert_eq!(outdated(results, &Footprint { changed: None, ..update(0, &[&[1, 5]]) }), [true, false, false]);
        assert_eq!(outdated(results, &update(1, &[&[1, 5], &[1, 6]])), [true, true, false]);
    }

    #[test]
    fn an_update_hits_only_those_who_read_its_column_however_wide_the_table() {
        let results: [_; 200] = std::array::from_fn(|place| (5, Some(place)));
        for column in [0, 1, 61, 62, 63, 64, 125, 126, 199] {
            assert_eq!(outdated(results, &update(column, &[&[1, 5]])), std::array::from_fn(|place| place == column));
        }
        assert_eq!(outdated([(5, None), (6, None)], &update(100, &[&[1, 5]])), [true, false]);
    }

    #[test]
    fn what_cannot_be_trusted_of_a_change_spares_nothing() {
        let (results, change) = ([(5, Some(1)), (5, Some(150)), (6, Some(1)), (6, Some(150))], update(1, &[&[1, 5]]));
        assert_eq!(outdated(results, &Footprint { generation: 8, ..change.clone() }), [true; 4]);
        assert_eq!(
            outdated(results, &Footprint { changed: Some([false].into()), ..change }),
            [true, true, false, false]
        );
        assert_eq!(outdated(results, &update(1, &[&[1]])), [true, false, true, false]);
    }
}
