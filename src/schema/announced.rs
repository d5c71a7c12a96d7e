//! What the hub was last told of each captured table.
//!
//! Looks for DDL overlap, and may end in any order. The invariant: none replaces what a look that began later has found.

use foldhash::HashMap;
use tokio::time::Instant;

#[derive_where::derive_where(Default)]
pub(super) struct Announced<T> {
    tables: HashMap<String, (T, Instant)>,
    /// The last look that found a table no longer captured. One for all, so that such tables take no memory.
    last_loss: Option<Instant>,
}

impl<T: Clone> Announced<T> {
    pub fn get(&self, store: &str) -> Option<T> {
        self.tables.get(store).map(|(found, _)| found.clone())
    }

    pub fn stores(&self) -> impl Iterator<Item = &String> {
        self.tables.keys()
    }

    /// Takes what a look found, which is `None` if the table is not captured. Gives what was known before.
    pub fn note(&mut self, store: &str, found: Option<T>, looked_at: Instant) -> Option<T> {
        let (before, known_at) = self.tables.get(store).cloned().unzip();
        if known_at.or(self.last_loss) <= Some(looked_at) {
            match found {
                Some(found) => _ = self.tables.insert(store.to_owned(), (found, looked_at)),
                None if self.tables.remove(store).is_some() => self.last_loss = self.last_loss.max(Some(looked_at)),
                None => {}
            }
        }
        before
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_look_that_ends_late_replaces_nothing() {
        let (mut announced, start) = (Announced::default(), Instant::now());
        let mut after = |second, found| {
            announced.note("posts", found, start + Duration::from_secs(second));
            announced.get("posts")
        };
        assert_eq!(after(2, Some("disabled")), Some("disabled"));
        assert_eq!([after(1, Some("whole")), after(1, None)], [Some("disabled"); 2]);
        assert_eq!([after(4, None), after(3, Some("whole"))], [None; 2]);
        assert_eq!(after(5, Some("whole")), Some("whole"));
    }
}
