//! Reading a table in key order, a page at a time.

use super::Row;
use crate::{Error, Result};

/// Rows that a scan reads at a time.
pub(crate) const PAGE: usize = 1000;

/// Where such a read stands. Each row begins with its key.
pub(crate) struct Paging {
    after: Option<String>,
    rows_in_page: usize,
}

impl Paging {
    pub fn new() -> Self {
        Self { after: None, rows_in_page: PAGE }
    }

    /// The key that the next page comes after, if any. `None` if the last page was short.
    pub fn next_page(&mut self) -> Option<Option<String>> {
        (std::mem::take(&mut self.rows_in_page) == PAGE).then(|| self.after.clone())
    }

    pub fn count(&mut self, row: &Row) -> Result<()> {
        self.rows_in_page += 1;
        // It would otherwise read one page for ever.
        if self.rows_in_page == PAGE && self.after.replace(row.clone().text()?) == self.after {
            return Err(Error::invalid("a key column holds blobs, and is not declared BLOB"));
        }
        Ok(())
    }
}
