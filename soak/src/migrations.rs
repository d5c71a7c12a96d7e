//! The faults that are DDL, run as the tables' owner would. No migration may fail, so none is tried again.

use std::time::Duration;

use flowstore::Database;
use flowstore::sqlx::{self, Connection, SqliteConnection};

use crate::faults::Fault;
use crate::oracle::{ADOPTED, Count, Truth, contents_of, new_transaction, plain_update};
use crate::orders::Order;
use crate::plain_sql::PlainSql;
use crate::supervisor::Supervisor;
use crate::writes::plain_begin;
use crate::{Failure, ledger, retry};

/// Time for mirrors to reload, and then for PostgreSQL to have checked their wait for a deadlock. One that comes later
/// is then found by the migration, which dies of it. On a machine too slow for that, the round only proves less.
const SLOW_STEP: Duration = Duration::from_secs(3);

impl<DB: PlainSql> Supervisor<DB> {
    pub async fn migrate(&mut self) -> Result<u64, Failure> {
        let [table, counters, history] = ["adopted", "counters", "history"].map(|part| self.settings.name(part));
        let rewrite = match DB::NAME {
            "SQLite" => format!(
                "CREATE TABLE rebuilt (id bigint PRIMARY KEY, n bigint, extra text); INSERT INTO rebuilt (id, n) SELECT id, n + 1 FROM {table};
                 DROP TABLE {table}; ALTER TABLE rebuilt RENAME TO {table}"
            ),
            _ => format!("ALTER TABLE {table} ALTER n TYPE bigint USING n + 1"),
        };
        // It changes every value, and fires no trigger.
        let (present, made_in) = (format!("store = {ADOPTED} AND present = 1"), new_transaction());
        let rewrite = format!(
            "UPDATE {counters} SET n = n + 1, made_in = {made_in} WHERE {present};
             INSERT INTO {history} SELECT * FROM {counters} WHERE {present}; {rewrite}"
        );
        let alter = |change: &str| format!("ALTER TABLE {table} {change}");
        let steps = [alter("ADD extra text"), alter("RENAME n TO m"), alter("RENAME m TO n"), rewrite.clone()];

        self.start_writing(Fault::Migrate).await?;
        for step in &steps {
            self.run_migration(&[step]).await?;
            self.let_writers_commit().await?;
        }
        // Writes would hide a stale entry by replacing it.
        self.order(Order::Pause).await?;
        self.order(Order::Run { fault: Some(Fault::Migrate), writes: false }).await?;
        self.run_migration(&[&format!("{rewrite}; {}", alter("DROP extra"))]).await?;
        self.order(Order::Notice).await?;
        self.log_resets().await?;
        Ok(steps.len() as u64 + 1)
    }

    /// The first migration has every mirror and derived value read the teams and then the members. The second takes
    /// those in the other order.
    pub async fn migrate_slowly(&mut self) -> Result<(), Failure> {
        let [teams, members] = ledger::table_names(&self.settings);
        let alter = |table: &str, change: &str| format!("ALTER TABLE {table} {change}");
        self.order(Order::Run { fault: Some(Fault::SlowMigrate), writes: false }).await?;
        self.run_migration(&[&alter(&teams, "ADD extra text")]).await?;
        self.run_migration(&[&alter(&members, "ADD extra text"), &alter(&teams, "DROP extra")]).await?;
        self.run_migration(&[&alter(&members, "DROP extra")]).await?;
        self.log_resets().await
    }

    /// As for a bulk load. SQLite cannot disable a trigger, and those that are dropped there the children make again.
    pub async fn disable_triggers(&mut self) -> Result<(), Failure> {
        let ([teams, members], adopted) = (ledger::table_names(&self.settings), self.settings.name("adopted"));
        let tables = [adopted, teams, members];
        let switch =
            |how: &str| tables.each_ref().map(|table| format!("ALTER TABLE {table} {how} TRIGGER USER;")).concat();
        let (disable, enable) = match DB::NAME {
            "SQLite" => (self.drop_sqlite_triggers_sql(&tables).await?, None),
            _ => (switch("DISABLE"), Some(switch("ENABLE"))),
        };

        self.start_writing(Fault::DisableTriggers).await?;
        self.load_in_bulk(&disable).await?;
        self.let_writers_commit().await?;

        // Writes would hide a stale entry by replacing it.
        self.order(Order::Pause).await?;
        self.order(Order::Run { fault: Some(Fault::DisableTriggers), writes: false }).await?;
        self.load_in_bulk(if enable.is_some() { "" } else { &disable }).await?;
        self.read_as_new_process().await?;
        self.order(Order::Notice).await?;

        self.order(Order::Pause).await?;
        self.start_writing(Fault::DisableTriggers).await?;
        if let Some(enable) = enable {
            self.run_migration(&[&enable]).await?;
            self.let_writers_commit().await?;
        }
        self.log_resets().await
    }

    async fn drop_sqlite_triggers_sql(&self, tables: &[String; 3]) -> Result<String, Failure> {
        let list = "SELECT group_concat('DROP TRIGGER IF EXISTS ' || name || ';', '') FROM sqlite_schema
                    WHERE type = 'trigger' AND tbl_name IN ($1, $2, $3)";
        let list = tables.iter().fold(sqlx::query_scalar(list), |list, table| list.bind(table));
        Ok(list.fetch_one(&mut SqliteConnection::connect(&self.settings.url).await?).await?)
    }

    /// Changes every row of the adopted tables. A subscriber hears none of that, so it is owed a reset.
    async fn load_in_bulk(&self, first: &str) -> Result<(), Failure> {
        let adopted = plain_update(&self.settings, "true", new_transaction());
        self.run_migration(&[&format!("{first} {adopted}; {}", ledger::update_every_row(&self.settings))]).await
    }

    async fn read_as_new_process(&self) -> Result<(), Failure> {
        let db = Database::<DB>::connect(&self.settings.url).await?;
        let store = db.adopt::<i64, Count>(&self.settings.name("adopted")).open().await?;
        let stale = Truth::read(&db, &self.settings).await?[ADOPTED].stale_keys_in(&contents_of(&store).await?);
        self.tally.lock().add("stale keys", stale);
        Ok(())
    }

    /// Runs steps in one transaction, with `SLOW_STEP` between them.
    async fn run_migration(&self, steps: &[&str]) -> Result<(), Failure> {
        // SQLite's lock is not fair, so the soak's own writers can keep this out for long.
        let mut tx = retry(async || self.db.pool().begin_with(plain_begin::<DB>()).await).await?;
        let migration = async {
            let counters = self.settings.name("counters");
            let first = match DB::NAME {
                // `ALTER` alone goes by the schema that its connection last read, which a query brings up to date.
                "SQLite" => format!("SELECT count(*) FROM {counters}"),
                // Every writer begins with this table. So only a transaction of flowstore's own can deadlock with this.
                _ => format!("LOCK TABLE {counters}"),
            };
            DB::run(&mut tx, &first).await?;
            for (number, step) in steps.iter().enumerate() {
                if number > 0 {
                    tokio::time::sleep(SLOW_STEP).await;
                }
                DB::run(&mut tx, step).await?;
            }
            tx.commit().await
        };
        Ok(migration.await.inspect_err(|_| self.tally.lock().add("failed migrations", 1))?)
    }

    /// A receipt does not wait for DDL to be noticed. A snapshot logs the resets that DDL is still owed, so after one
    /// the round's marker comes behind them all.
    async fn log_resets(&mut self) -> Result<(), Failure> {
        // Making triggers again gives way to writers.
        self.pause().await?;
        retry(async || self.db.changes().with_snapshot().open().await).await.map(drop)
    }
}
