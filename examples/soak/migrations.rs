//! The faults that are DDL, run as the tables' owner would.

use flowstore::sqlx::AssertSqlSafe;

use crate::faults::Fault;
use crate::oracle::{ADOPTED, new_transaction};
use crate::orders::Order;
use crate::plain_sql::PlainSql;
use crate::supervisor::Supervisor;
use crate::{Failure, retry};

impl<DB: PlainSql> Supervisor<DB> {
    pub async fn migrate(&mut self) -> Result<u64, Failure> {
        let [table, counters, history] = ["adopted", "counters", "history"].map(|part| self.settings.name(part));
        let (begin, rewrite) = match DB::NAME {
            "SQLite" => (
                "BEGIN IMMEDIATE".to_owned(),
                format!(
                    "CREATE TABLE rebuilt (id bigint PRIMARY KEY, n bigint, extra text); INSERT INTO rebuilt (id, n) SELECT id, n + 1 FROM {table};
                     DROP TABLE {table}; ALTER TABLE rebuilt RENAME TO {table}"
                ),
            ),
            _ => (format!("BEGIN; LOCK TABLE {counters}"), format!("ALTER TABLE {table} ALTER n TYPE bigint USING n + 1")),
        };
        // It changes every value, and fires no trigger.
        let (present, made_in) = (format!("store = {ADOPTED} AND present = 1"), new_transaction());
        let rewrite = format!(
            "UPDATE {counters} SET n = n + 1, made_in = {made_in} WHERE {present};
             INSERT INTO {history} SELECT * FROM {counters} WHERE {present}; {rewrite}"
        );
        let alter = |change: &str| format!("ALTER TABLE {table} {change}");
        let steps = [alter("ADD extra text"), alter("RENAME n TO m"), alter("RENAME m TO n"), rewrite.clone()];
        let pool = self.db.pool().clone();
        let run = async |step: &str| {
            let attempt = async || {
                let mut tx = pool.begin_with(AssertSqlSafe(&*begin)).await?;
                DB::run(&mut tx, step).await?;
                tx.commit().await
            };
            retry(attempt).await
        };

        self.start_writing(Fault::Migrate).await?;
        for step in &steps {
            run(step).await?;
            self.let_writers_commit().await?;
        }
        // Writes would hide a stale entry by replacing it.
        self.order(Order::Pause).await?;
        self.order(Order::Run { fault: Some(Fault::Migrate), writes: false }).await?;
        run(&format!("{rewrite}; {}", alter("DROP extra"))).await?;
        self.order(Order::Notice).await?;
        self.log_resets().await?;
        Ok(steps.len() as u64 + 1)
    }

    /// A receipt does not wait for DDL to be noticed. A snapshot logs the resets that DDL is still owed, so after one
    /// the round's marker comes behind them all.
    async fn log_resets(&mut self) -> Result<(), Failure> {
        // Making triggers again gives way to writers.
        self.pause().await?;
        retry(async || self.db.changes().with_snapshot().open().await).await.map(drop)
    }
}
