//! A replica that is behind by up to `LAG`.

use std::collections::VecDeque;
use std::time::Duration;

use flowstore::memory::{MemoryDatabase, MemoryTable};
use flowstore::{CacheWriter, Transaction};
use tokio::time::Instant;

use crate::rig::Delta;

pub const LAG: Duration = Duration::from_millis(100);

pub struct Replica {
    db: MemoryDatabase,
    pub table: MemoryTable<u32, i64>,
    /// The commits that it lacks, each with its deadline.
    behind: VecDeque<(Instant, Delta)>,
}

impl Replica {
    pub fn new() -> Self {
        let db = MemoryDatabase::new();
        Self { table: db.table(), db, behind: VecDeque::new() }
    }

    pub fn send(&mut self, delta: Delta) {
        self.behind.push_back((Instant::now() + LAG, delta));
    }

    pub fn lacks(&self, key: u32) -> bool {
        self.behind.iter().any(|(_, delta)| *delta.key() == key)
    }

    /// Applies what it must have by then.
    pub async fn catch_up_for(&mut self, then: Instant) {
        while let Some((_, delta)) = self.behind.pop_front_if(|(deadline, _)| *deadline <= then) {
            let (mut connection, mut version) = (self.db.transaction(), None);
            // Writing again draws the versions that the primary's rollbacks used up.
            while version < Some(delta.version()) {
                version = match delta.value() {
                    Some(value) => {
                        self.table.write(&mut connection, delta.key(), value).await.unwrap();
                        let written = self.table.load_for_update(&mut connection, delta.key()).await.unwrap();
                        let flowstore::Loaded::Present(entry) = written else { panic!("the write is missing") };
                        Some(entry.version())
                    }
                    None => self.table.delete(&mut connection, delta.key()).await.unwrap(),
                };
            }
            connection.commit().await;
        }
    }
}
