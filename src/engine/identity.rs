//! Whether a transaction that someone else began runs on this database.
//!
//! The id in `flowstore_meta` cannot tell: copies of a database, such as tenants made from one
//! template, share it. So connections are compared by their address, as `Sql::ADDRESS` gives it.

use std::sync::atomic::Ordering;

use super::{Dialect, Query, Runner, SqlTx, identify};
use crate::{Error, Result};

pub(crate) async fn address_of<DB: Dialect>(connection: &mut DB::Connection) -> Result<String> {
    let first = Query::new(DB::ADDRESS).all::<DB>(connection).await?.into_iter().next();
    let mut row = first.ok_or_else(|| Error::invalid("the database did not tell its address"))?;
    let parts = (0..row.0.len()).map(|_| Ok(row.optional_text()?.unwrap_or_default()));
    Ok(parts.collect::<Result<Vec<_>>>()?.join("/"))
}

impl<DB: Dialect> Runner<DB> {
    /// The caller ends the statement.
    pub(crate) async fn runs(&self, tx: &mut SqlTx<'_, DB>) -> Result<bool> {
        let theirs = match tx.address.clone() {
            Some(known) => known,
            None => address_of::<DB>(tx.statement()).await?,
        };
        tx.address = Some(theirs.clone());
        if let Some(&is_ours) = self.addresses.lock().get(&theirs) {
            return Ok(is_ours);
        }
        // Another database, or ours after a restart or a restore.
        let is_ours = match identify::<DB>(tx.statement()).await? {
            Some(id) if id != self.database_id.load(Ordering::Relaxed) => false,
            Some(_) => self.address().await? == theirs,
            // Our server being down must not fail transactions on a database that has none of our tables.
            None => match self.address().await {
                Ok(ours) => ours == theirs,
                Err(_) => return Ok(false),
            },
        };
        self.addresses.lock().insert(theirs, is_ours);
        Ok(is_ours)
    }

    async fn address(&self) -> Result<String> {
        self.apart(async |look| address_of::<DB>(look).await).await
    }
}
