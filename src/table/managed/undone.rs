//! Refuses a commit whose managed writes the caller's own SQL has undone, as `ROLLBACK TO` does.
//!
//! A managed write's delta is made from its answer, and not read back. Published, it would be a value that never committed.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::capture::ChangeLog;
use crate::engine::{Dialect, Query, SqlTx};
use crate::model::ParticipantId;
use crate::table::transaction::Enlistment;
use crate::tx::{Participant, Stage, Step};
use crate::{Error, Result, Version};

/// One store's writes in one transaction, through any handle.
pub(crate) struct Undoable<DB: Dialect> {
    log: Arc<ChangeLog<DB>>,
    store: Arc<str>,
    /// Each key's text and version, in the order of writing.
    writes: Vec<(String, Version)>,
    /// How often the connection had been lent at the first write.
    lendings: u64,
}

impl<DB: Dialect> Undoable<DB> {
    pub fn record(
        log: &Arc<ChangeLog<DB>>,
        store: &Arc<str>,
        tx: &mut SqlTx<'_, DB>,
        writes: impl Iterator<Item = (String, Version)>,
    ) {
        let (id, lendings) = (ParticipantId::named((log.runner.participant, store)), tx.lendings());
        let new = || Self { log: Arc::clone(log), store: Arc::clone(store), writes: Vec::new(), lendings };
        tx.enlist(id, new).writes.extend(writes);
    }

    async fn ensure_kept(self, tx: &mut SqlTx<'_, DB>) -> Result<()> {
        if tx.lendings() == self.lendings || self.writes.is_empty() {
            return Ok(());
        }
        let mut unseen: BTreeMap<String, Version> = self.writes.into_iter().collect();
        let versions = Query::new(format!("SELECT key, version FROM ({}) AS e", DB::load_all(&self.log.runner.home)));
        let versions = versions.bind(&*self.store).bind(Vec::from_iter(unseen.keys().cloned()));
        let access = Enlistment::take_our_role(&self.log, tx).await?;
        for mut row in versions.all::<DB>(tx.statement()).await? {
            let (key, version) = (row.text()?, Version::new(row.int()?));
            if unseen.get(&key) == Some(&version) {
                unseen.remove(&key);
            }
        }
        Enlistment::<DB>::give_back_role(tx, access).await?;
        let why =
            "the write was undone by SQL on the transaction's connection: use `TxContext::savepoint` for a savepoint";
        unseen.keys().next().map_or(Ok(()), |key| Err(Error::invalid(why).in_store(&self.store).at_key(key)))
    }
}

impl<DB: Dialect> Participant<DB::Connection> for Undoable<DB> {
    fn recorded(&self) -> usize {
        self.writes.len()
    }

    fn roll_back_to(&mut self, recorded: usize) {
        self.writes.truncate(recorded);
    }

    fn step(&mut self, stage: Stage) -> Option<Step<DB::Connection>> {
        (stage == Stage::Seal).then_some(())?;
        let (log, store) = (Arc::clone(&self.log), Arc::clone(&self.store));
        let taken = Self { log, store, writes: std::mem::take(&mut self.writes), lendings: self.lendings };
        Some(Box::new(move |tx| {
            Box::pin(async move {
                let kept = taken.ensure_kept(tx).await;
                tx.end_statement(kept)
            })
        }))
    }
}
