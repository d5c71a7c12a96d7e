//! The columns that a table's trigger was made for.
//!
//! A role may lack the right to make a trigger again after DDL. So each change names its trigger's generation, and the
//! invariant is this: a column that the generation does not know as it is now counts as changed, and has no tag.

use std::hash::Hasher;

use serde::{Deserialize, Serialize};

use super::{Column, TableInfo};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Generation {
    /// Makes this table's tags differ from those of the same values elsewhere.
    pub seed: u32,
    pub columns: Vec<KnownColumn>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KnownColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub base_type: String,
    /// Its `Column::hashes_as`, if it is tagged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tag: Option<String>,
}

impl Generation {
    /// Tags the columns that queries are likely to look rows up by. A virtual column is left out, since a trigger cannot read it.
    pub fn of<Extra>(table: &TableInfo<Extra>, seed: u32) -> Self {
        let is_indexed = |column: &Column| table.indexes.iter().any(|index| index.columns.contains(&column.name));
        let known = |column: &Column| KnownColumn {
            name: column.name.clone(),
            base_type: column.base_type.clone(),
            tag: column.hashes_as.clone().filter(|_| column.is_discrete || is_indexed(column)),
        };
        Self { seed, columns: table.columns.iter().filter(|column| !column.is_virtual).map(known).collect() }
    }

    /// The same in every release.
    pub fn id(&self) -> i64 {
        let mut hash = fnv::FnvHasher::default();
        hash.write(&serde_json::to_vec(self).unwrap_or_default());
        (hash.finish() >> 12).cast_signed()
    }

    pub fn tagged(&self) -> impl Iterator<Item = &KnownColumn> {
        self.columns.iter().filter(|column| column.tag.is_some())
    }

    /// Its place in `Footprint::changed`.
    pub fn place_of(&self, column: &Column) -> Option<usize> {
        self.columns.iter().position(|known| known.is(column))
    }

    /// Its place in each of `Footprint::rows`.
    pub fn tag_place_of(&self, column: &Column) -> Option<usize> {
        self.tagged().position(|known| known.is(column) && known.tag == column.hashes_as)
    }
}

impl KnownColumn {
    fn is(&self, column: &Column) -> bool {
        (&self.name, &self.base_type) == (&column.name, &column.base_type) && !column.is_virtual
    }
}
