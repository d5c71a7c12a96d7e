//! A database's part in one transaction.
//!
//! The caller's own SQL, and cascades, change adopted rows that no store was told of. The process must still read
//! those once it has committed. So just before COMMIT, the transaction reads back its own log rows.
//!
//! | Stage | What happens here |
//! |---|---|
//! | `Collect` | Reads the log rows since the last collection, and gives them to stores, listeners and derived values. |
//! | `FireDeferred` | Runs deferred triggers early, so that what they write is collected too. |
//! | `Seal` | Learns the transaction's number, for the receipt. On SQLite, marks where the commit ends. |
//!
//! The invariant: when COMMIT is sent, every log row that an open cache or a listener needs has been collected. The
//! context counts the uses of its connection, so a collection is skipped only if nothing can have been written.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures::future::BoxFuture;
use tokio::sync::OwnedSemaphorePermit;

use crate::capture::{ChangeLog, complete_own, read_entry};
use crate::engine::{Access, Dialect, Query, Row, SqlTx};
use crate::hub::{Delivery, OwnChanges};
use crate::model::{Commits, LogPosition, by_store};
use crate::table::OpenStore;
use crate::tx::{Ending, Observer, Participant, Stage, Step};
use crate::{Error, Receipt, Result};

/// A transaction's number in the log, or 0, and the database's clock when that was learned.
#[derive(Clone, Copy, Default)]
pub(crate) struct LoggedAs {
    transaction: u64,
    time: u64,
}

impl LoggedAs {
    pub fn read(row: &mut Row) -> Result<Self> {
        Ok(Self { transaction: row.unsigned()?, time: row.unsigned()? })
    }

    async fn ask<DB: Dialect>(connection: &mut DB::Connection) -> Result<Self> {
        Self::read(&mut Query::new(format!("SELECT {}, {}", DB::TRANSACTION, DB::NOW)).one::<DB>(connection).await?)
    }
}

pub(crate) struct Enlistment<DB: Dialect> {
    log: Arc<ChangeLog<DB>>,
    /// This process's turn to write, on a database with a single writer.
    pub turn: Option<OwnedSemaphorePermit>,
    /// It is known to have written log rows.
    pub wrote: bool,
    pub logged_as: LoggedAs,
    /// For indexes and derived values.
    pub changes: OwnChanges,
    /// The last version that other transactions logged, if a single writer knows it.
    pub began_after: i64,
    /// The last version, and the count of the connection's uses, at the last collection.
    collected: (i64, u64),
    has_fired_deferred: bool,
}

impl<DB: Dialect> Enlistment<DB> {
    pub fn of<'t>(log: &Arc<ChangeLog<DB>>, tx: &'t mut SqlTx<'_, DB>) -> &'t mut Self {
        tx.enlist(log.runner.participant, || Self {
            log: Arc::clone(log),
            turn: None,
            wrote: false,
            logged_as: LoggedAs::default(),
            changes: OwnChanges::new(&log.hub.dependents),
            began_after: 0,
            collected: (0, 0),
            has_fired_deferred: false,
        })
    }

    /// The connection for a store's statement. A borrowed context is checked first, since outside
    /// a transaction the statement would commit by itself.
    pub async fn statement<'t>(log: &Arc<ChangeLog<DB>>, tx: &'t mut SqlTx<'_, DB>) -> Result<&'t mut DB::Connection> {
        if tx.take_unverified() {
            DB::ensure_open(tx.statement()).await?;
        }
        if !tx.is_enlisted(log.runner.participant) && !log.runner.runs(tx).await? {
            // Nothing was written, so the transaction goes on.
            tx.end_statement(Ok(()))?;
            return Err(Error::invalid("the transaction runs on another database than the store's"));
        }
        Self::of(log, tx);
        Ok(tx.statement())
    }

    /// Lets the next statements read flowstore's tables, whatever role the caller has taken.
    /// End them with `give_back_role`.
    pub async fn take_our_role(log: &Arc<ChangeLog<DB>>, tx: &mut SqlTx<'_, DB>) -> Result<Access> {
        let lent = tx.was_lent();
        let connection = Self::statement(log, tx).await?;
        let access = if lent { DB::access(connection, &log.runner.home).await? } else { Access::Direct };
        if let Access::Switch { to_ours, .. } = &access {
            DB::script(connection, to_ours.clone()).await?;
        }
        Ok(access)
    }

    pub async fn give_back_role(tx: &mut SqlTx<'_, DB>, access: Access) -> Result<()> {
        let Access::Switch { back, .. } = access else { return Ok(()) };
        DB::script(tx.statement(), back).await
    }

    async fn collect(log: &Arc<ChangeLog<DB>>, tx: &mut SqlTx<'_, DB>) -> Result<()> {
        let (mut above, uses) = Self::of(log, tx).collected;
        if uses == tx.uses() || !tx.may_fire_triggers {
            return Ok(());
        }
        let (stores, wants_every_table) =
            (OpenStore::<DB::Connection>::adopted(&log.hub), log.hub.dependents.wants_every_table().is_some());
        if stores.is_empty() && !wants_every_table && !Self::others_need_values(log, tx).await? {
            return Ok(());
        }
        let access = Self::take_our_role(log, tx).await?;
        if matches!(access, Access::Denied) {
            // To this database the caller is any other client, whose writes the log brings.
            return Ok(());
        }
        if !DB::LOG_NAMES_TRANSACTIONS {
            // Our own read comes first, so that it cannot take in a later commit.
            LoggedAs::ask::<DB>(tx.statement()).await?;
            let committed = log.runner.beside(None, async |outside| LoggedAs::ask::<DB>(outside).await).await?;
            let committed = committed.transaction.cast_signed();
            above = above.max(committed);
            Self::of(log, tx).began_after = committed;
        }
        let names: Vec<String> = stores.iter().map(|store| store.name.to_string()).collect();
        let own = DB::own_entries(&log.runner.home, above, names.clone(), wants_every_table);
        let (mut entries, mut logged_as) = (Vec::new(), None);
        for mut row in own.all::<DB>(tx.statement()).await? {
            logged_as = Some(LoggedAs::read(&mut row)?);
            let mut entry = read_entry::<DB>(&mut row)?;
            if DB::WRITE_BACK.is_none() && !names.iter().any(|name| name == entry.store()) {
                entry.withhold_values();
            }
            entries.push(entry);
        }
        let last = entries.last().map_or(above, |entry| entry.version().get());
        complete_own(&log.inspector, tx.statement(), &mut entries).await?;
        Self::give_back_role(tx, access).await?;
        let uses = tx.uses();
        let enlistment = Self::of(log, tx);
        enlistment.collected = (last, uses);
        if let Some(logged_as) = logged_as {
            (enlistment.wrote, enlistment.logged_as) = (true, logged_as);
        }
        for entries in by_store(entries) {
            for store in stores.iter().filter(|store| *store.name == *entries[0].store()) {
                store.recorder.capture(tx, &entries).await?;
            }
            Self::of(log, tx).changes.add(entries);
        }
        Ok(())
    }

    /// Where triggers log only keys, readers get this commit by itself only if it adds the values.
    async fn others_need_values(log: &Arc<ChangeLog<DB>>, tx: &mut SqlTx<'_, DB>) -> Result<bool> {
        if DB::WRITE_BACK.is_none() || !log.runner.options.change_log || !log.runner.is_set_up {
            return Ok(false);
        }
        let any_adopted = Query::new("SELECT 1 FROM flowstore_stores WHERE kind = 'adopted' LIMIT 1");
        Ok(any_adopted.optional::<DB>(Self::statement(log, tx).await?).await?.is_some())
    }

    /// Whether deferred triggers may yet write a table that this process caches.
    fn awaits_deferred(&self) -> bool {
        DB::FIRE_DEFERRED.is_some() && !self.has_fired_deferred && self.log.caches_tables()
    }

    /// Otherwise a deferred trigger would write an adopted table after the last collection.
    async fn fire_deferred(log: &Arc<ChangeLog<DB>>, tx: &mut SqlTx<'_, DB>) -> Result<()> {
        let Some(sql) = DB::FIRE_DEFERRED.filter(|_| tx.may_fire_triggers) else { return Ok(()) };
        DB::script(Self::statement(log, tx).await?, sql.into()).await
    }

    async fn seal(log: &Arc<ChangeLog<DB>>, tx: &mut SqlTx<'_, DB>) -> Result<()> {
        let lent = tx.was_lent();
        let Self { wrote, logged_as, began_after, .. } = *Self::of(log, tx);
        let connection = Self::statement(log, tx).await?;
        let logged_as = match DB::SEAL {
            _ if !log.runner.options.change_log => LoggedAs::default(),
            Some(seal) if wrote => {
                let seal = Query::new(format!("{seal}; SELECT {}, {}", DB::TRANSACTION, DB::NOW));
                LoggedAs::read(&mut seal.bind(began_after).one::<DB>(connection).await?)?
            }
            _ if lent && logged_as.transaction == 0 => LoggedAs::ask::<DB>(connection).await?,
            _ => logged_as,
        };
        Self::of(log, tx).logged_as = logged_as;
        Ok(())
    }
}

impl<DB: Dialect> ChangeLog<DB> {
    /// Whether plain SQL may change what this process caches.
    fn caches_tables(&self) -> bool {
        self.hub.dependents.is_open() || !self.hub.of_tables().is_empty()
    }

    fn has_listened_table(&self) -> bool {
        OpenStore::<DB::Connection>::adopted(&self.hub).iter().any(|store| store.is_listened)
    }
}

impl<DB: Dialect> Participant<DB::Connection> for Enlistment<DB> {
    fn recorded(&self) -> usize {
        self.changes.count()
    }

    fn roll_back_to(&mut self, recorded: usize) {
        self.changes.roll_back_to(recorded);
    }

    fn step(&mut self, stage: Stage) -> Option<Step<DB::Connection>> {
        let has_work = match stage {
            // With no listener to hear it first, one collection after the deferred triggers will do.
            Stage::Collect => self.log.has_listened_table() || !self.awaits_deferred(),
            Stage::Listen => false,
            Stage::FireDeferred => {
                self.has_fired_deferred |= !self.awaits_deferred();
                !std::mem::replace(&mut self.has_fired_deferred, true)
            }
            Stage::Seal => true,
        };
        let log = has_work.then(|| Arc::clone(&self.log))?;
        Some(Box::new(move |tx| {
            Box::pin(async move {
                let done = match stage {
                    Stage::Seal => Self::seal(&log, tx).await,
                    Stage::FireDeferred => Self::fire_deferred(&log, tx).await,
                    Stage::Collect | Stage::Listen => Self::collect(&log, tx).await,
                };
                tx.end_statement(done)
            })
        }))
    }

    fn finish(&mut self, ending: Ending, receipt: &mut Receipt) -> Option<Box<dyn Delivery>> {
        self.turn = None;
        let LoggedAs { transaction, time } = self.logged_as;
        let database = self.log.runner.database_id.load(Ordering::Relaxed);
        // Of two handles on one log, only one may have learned the number. Of two logs, the written one counts.
        let is_better = |known: LogPosition| match known.commits {
            Commits::Of(known_transaction) if known.database == database => known_transaction <= transaction,
            _ => self.wrote,
        };
        if self.log.runner.options.change_log && receipt.position.is_none_or(is_better) {
            let time = if transaction == 0 { 0 } else { time };
            receipt.position = Some(LogPosition { database, commits: Commits::Of(transaction), time });
        }
        let may_have_logged = ending != Ending::RolledBack && transaction != 0;
        let delivery =
            || (self.changes.take_delivery(ending == Ending::Committed), Arc::clone(&self.log.runner.wakeups));
        may_have_logged.then(delivery).map(|delivery| Box::new(delivery) as _)
    }
}

impl<DB: Dialect> Observer<DB::Connection> for ChangeLog<DB> {
    fn join<'t>(self: Arc<Self>, tx: &'t mut SqlTx<'_, DB>) -> BoxFuture<'t, Result<()>> {
        Box::pin(async move {
            // Without listeners at stake, a handle that began the transaction is its only one.
            let is_unclaimed = tx.was_lent() && !tx.has_database && self.caches_tables();
            if tx.is_enlisted(self.runner.participant) || !(is_unclaimed || self.has_listened_table()) {
                return Ok(());
            }
            tx.ensure_usable().await?;
            let is_ours = self.runner.runs(tx).await;
            if tx.end_statement(is_ours)? {
                Enlistment::of(&self, tx);
            }
            Ok(())
        })
    }
}
