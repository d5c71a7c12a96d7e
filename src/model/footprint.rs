//! What a change tells a query's results, which need no values: which columns it changed, and which groups its row left and joined.

/// The hash of a column's value. Two values that SQL calls equal have one tag. Two that have one tag may differ.
pub(crate) type Tag = i64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Footprint {
    /// Names the trigger's list of columns, which the places below are in.
    pub generation: i64,
    /// Whether an update changed each column. `None` if a row came or went.
    pub changed: Option<Box<[bool]>>,
    /// The tagged columns of each state that the row had: after the change, and before it if that differs.
    pub rows: Vec<Box<[Tag]>>,
}
