//! A writer's transactions, which keep the oracle too.

use flowstore::sql::{SqlStore, SqlTx};
use flowstore::{Database, Error, Receipt, Result, TxContext};
use futures::FutureExt;

use crate::oracle::{ADOPTED, Count, MAY_MERGE, Slot, new_transaction, plain_update, record_write};
use crate::orders::report;
use crate::plain_sql::PlainSql;
use crate::{KEYS, Settings};

/// A transaction's timeouts are its caller's to set. With none, a silent one would keep its locks for good.
pub const LIMIT_SILENCE: &str = "SET LOCAL idle_in_transaction_session_timeout = '3s'";

/// Begins a transaction that flowstore knows nothing of.
pub fn plain_begin<DB: PlainSql>() -> &'static str {
    if DB::NAME == "SQLite" { "BEGIN IMMEDIATE" } else { "BEGIN" }
}

pub struct Writer<'a, DB: PlainSql> {
    pub db: &'a Database<DB>,
    pub stores: &'a [SqlStore<i64, Count, DB>; 2],
    pub settings: &'a Settings,
    pub random: fastrand::Rng,
    pub may_go_silent: bool,
}

impl<DB: PlainSql> Writer<'_, DB> {
    async fn write(&mut self, tx: &mut SqlTx<'_, DB>, (store, id): Slot, made_in: i64) -> Result<()> {
        let record = record_write(self.settings, (store, id), self.random.u8(..3) == 0, made_in);
        let [n, present] = DB::run(tx.connection(), &record).await?[0][..] else {
            return Err(Error::other("no counter"));
        };
        let adopted = self.settings.name("adopted");
        let plain_sql = match present {
            0 => format!("DELETE FROM {adopted} WHERE id = {id}"),
            _ => format!("INSERT INTO {adopted} (id, n) VALUES ({id}, {n}) ON CONFLICT (id) DO UPDATE SET n = {n}"),
        };
        match present {
            _ if store == ADOPTED && self.random.bool() => drop(DB::run(tx.connection(), &plain_sql).await?),
            0 => drop(self.stores[store].remove(tx, &id).await?),
            _ => drop(self.stores[store].put(tx, &id, Count { n }).await?),
        }
        Ok(())
    }

    async fn write_all(&mut self, tx: &mut SqlTx<'_, DB>, slots: &[Slot]) -> Result<()> {
        if self.may_go_silent {
            DB::run(tx.connection(), LIMIT_SILENCE).await?;
        }
        let made_in = new_transaction();
        for slot in slots {
            self.write(tx, *slot, made_in).await?;
        }
        Ok(())
    }

    /// An ordinary transaction, on one key.
    pub async fn commit_one(&mut self) -> Result<Receipt> {
        let slot = (self.random.usize(..2), self.random.i64(0..KEYS));
        let mut tx = self.db.begin().await?;
        self.write_all(&mut tx, &[slot]).await?;
        tx.commit().await
    }

    /// One transaction, ended in one of several ways. Gives a receipt if it is known to have committed.
    pub async fn transact(&mut self) -> Result<Option<(Receipt, Vec<Slot>)>> {
        let mut slots: Vec<Slot> =
            (0..self.random.u8(1..4)).map(|_| (self.random.usize(..2), self.random.i64(0..KEYS))).collect();
        slots.sort_unstable();
        slots.dedup();
        let ending = self.random.u8(..20);
        if ending == 0 {
            return self.cut_connection(&slots).await.map(|()| None);
        }
        if ending >= 17 {
            return self.write_as_outsider(slots[0].1).await.map(|()| None);
        }
        let mut tx = self.db.begin().await?;
        self.write_all(&mut tx, &slots).await?;
        match ending {
            1 => tx.rollback().await.map(|()| None),
            2 => {
                report("cancelled commits", u64::from(tx.commit().now_or_never().is_none()));
                Ok(None)
            }
            _ => Ok(Some((tx.commit().await?, slots))),
        }
    }

    /// As another program would. On SQLite the value is not logged, and is often overwritten before a reader fetches
    /// it. That must cost none of the commits around it.
    async fn write_as_outsider(&self, id: i64) -> Result<()> {
        let made_in = if DB::NAME == "SQLite" { MAY_MERGE } else { new_transaction() };
        let mut tx = self.db.pool().begin_with(plain_begin::<DB>()).await?;
        if self.may_go_silent {
            DB::run(&mut tx, LIMIT_SILENCE).await?;
        }
        DB::run(&mut tx, &plain_update(self.settings, &format!("id = {id}"), made_in)).await?;
        tx.commit().await?;
        report("outside commits", 1);
        Ok(())
    }

    /// Loses the connection just before or just after COMMIT, so that the outcome is unknown.
    async fn cut_connection(&mut self, slots: &[Slot]) -> Result<()> {
        let mut connection = self.db.pool().acquire().await?.detach();
        DB::run(&mut connection, plain_begin::<DB>()).await?;
        let mut tx = TxContext::borrowed(&mut connection);
        self.write_all(&mut tx, slots).await?;
        let _unreported = tx.prepare().await?;
        if self.random.bool() {
            DB::run(&mut connection, "COMMIT").await?;
        }
        report("cut connections", 1);
        Ok(())
    }
}
