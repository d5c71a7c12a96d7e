//! The columns that a result reads, or that a change changed, as bits. The change matters only if they share one.

/// Every result has this bit, and so does a change in which a row came or went.
pub(super) const WHOLE_ROW: u64 = 1;
/// Every update has this bit, and so does a result that reads a column which the trigger does not know.
const UNKNOWN_COLUMN: u64 = 2;
/// The columns' own bits come after those two.
const FIRST_COLUMN: usize = 2;

/// The first 64 bits stand apart, so that most tables take no allocation.
#[derive(Default)]
pub(super) struct ColumnSet {
    first: u64,
    rest: Vec<u64>,
}

impl ColumnSet {
    pub fn whole_row() -> Self {
        Self { first: WHOLE_ROW, rest: Vec::new() }
    }

    /// Takes each column's place, if the trigger knows it.
    pub fn read(places: impl Iterator<Item = Option<usize>>) -> Self {
        let mut set = Self::whole_row();
        for place in places {
            match place {
                Some(place) => set.insert(place),
                None => set.first |= UNKNOWN_COLUMN,
            }
        }
        set
    }

    /// Takes whether an update changed each column.
    pub fn changed(flags: &[bool]) -> Self {
        let mut set = Self { first: UNKNOWN_COLUMN, rest: Vec::new() };
        (0..flags.len()).filter(|place| flags[*place]).for_each(|place| set.insert(place));
        set
    }

    pub fn add(&mut self, other: &Self) {
        other.words().for_each(|(number, bits)| *self.word(number) |= bits);
    }

    /// The number and the bits of each word that has any.
    pub fn words(&self) -> impl Iterator<Item = (usize, u64)> {
        std::iter::once(&self.first).chain(&self.rest).copied().enumerate().filter(|(_, bits)| *bits != 0)
    }

    fn insert(&mut self, place: usize) {
        let bit = FIRST_COLUMN + place;
        *self.word(bit / 64) |= 1 << (bit % 64);
    }

    fn word(&mut self, number: usize) -> &mut u64 {
        let Some(place) = number.checked_sub(1) else { return &mut self.first };
        self.rest.resize(self.rest.len().max(number), 0);
        &mut self.rest[place]
    }
}
