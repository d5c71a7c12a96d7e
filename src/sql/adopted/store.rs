use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::install;
use super::table::Table;
use crate::codec::Json;
use crate::codec::format::Format;
use crate::listen::{RawChange, ToJson};
use crate::sql::open_store::{self, Parts};
use crate::sql::pool::Loads;
use crate::sql::{Database, Dialect, SqlStore, SqlTx};
use crate::tx::observers;
use crate::{Key, Result, Staged, StoreBuilder};

/// Where a [`Database::adopt`] store lives: in the user's own table.
#[derive(Debug)]
pub struct Adopted<DB: Dialect>(Database<DB>);

impl<DB: Dialect> Adopted<DB> {
    pub(in crate::sql) fn new(database: Database<DB>) -> Self {
        Self(database)
    }
}

impl<K, V, DB> StoreBuilder<K, V, DB::Connection, Adopted<DB>>
where
    K: Key + Serialize + DeserializeOwned,
    V: Serialize + DeserializeOwned + Send + Sync + 'static,
    DB: Dialect,
{
    /// Has the triggers log each change's old row, for
    /// [`change_set`](crate::sql::LoggedCommit::change_set). It holds until the adoption is undone.
    /// A listener turns it on too.
    pub fn record_old_values(mut self) -> Self {
        self.settings.old_values = Some(ToJson::new());
        self
    }

    fn wants_old_values(&self) -> bool {
        self.settings.old_values.is_some() || self.settings.audience.is_some()
    }

    /// The name that the store has or would have: the table's, as the catalog spells it. Changes nothing.
    ///
    /// # Errors
    /// The database's, or the table is missing or cannot be captured.
    pub async fn store_name(self) -> Result<String> {
        let table = install::describe(self.source.0.shared(), &self.settings.name).await;
        Ok(table.map_err(|error| error.in_store(&self.settings.name))?.store)
    }

    /// The SQL that [`open`](Self::open) would run on a table not yet adopted, for review or for
    /// your own migrations. Run it in one transaction. This changes nothing.
    ///
    /// # Errors
    /// The database's, or the table is missing or cannot be captured.
    pub async fn sql(self) -> Result<String> {
        let table = install::describe(self.source.0.shared(), &self.settings.name).await;
        Ok(install::adoption_sql::<DB>(
            &table.map_err(|error| error.in_store(&self.settings.name))?,
            self.wants_old_values(),
        ))
    }

    /// Opens the store, and adopts the table if it is not yet. The store takes the table's name
    /// as the catalog has it.
    ///
    /// # Errors
    /// The database's; the table cannot be captured; the table, its primary key, a column of `V`
    /// or a trigger is missing; the change log is off.
    pub async fn open(self) -> Result<AdoptedStore<K, V, DB>> {
        let old_values = self.wants_old_values();
        let Self { mut settings, source: Adopted(database) } = self;
        let (name, shared) = (Arc::clone(&settings.name), database.shared());
        let opened = async {
            settings.validate()?;
            shared.ensure_change_log()?;
            let info = install::describe(shared, &name).await?;
            info.check_types::<K, V>()?;
            install::install(shared, &info, old_values).await?;
            observers::register(Arc::downgrade(shared) as _);

            settings.name = info.store.as_str().into();
            let format = Arc::new(Format::new(Arc::clone(&settings.name), Arc::new(Json)));
            let loads = Loads::new(&database, settings.load_timeout);
            let table = Table { database: database.clone(), loads, info: Arc::new(info), format: Arc::clone(&format) };
            let parts =
                Parts { loader: Arc::new(table.clone()), backend: Box::new(table.clone()), format, adopted: true };
            Ok(AdoptedStore { store: open_store::open(&database, settings, parts).await?, table })
        };
        opened.await.map_err(|error: crate::Error| error.in_store(&name))
    }
}

/// A store over a table of your own. It dereferences to a [`MutableFlowStore`](crate::MutableFlowStore).
pub struct AdoptedStore<K, V, DB: Dialect> {
    store: SqlStore<K, V, DB>,
    table: Table<K, V, DB>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> AdoptedStore<K, V, DB> {
    /// Inserts a row, and gives its key and value as stored. `row` is any struct of columns: leave
    /// out those that the database should fill, or leave the key null.
    ///
    /// Errors and cancel safety are as for the other writes.
    pub async fn insert(&self, tx: &mut SqlTx<'_, DB>, row: &impl Serialize) -> Result<Staged<K, V>> {
        let info = &self.table.info;
        let mut fields = info.value_fields(row).map_err(|error| error.in_store(self.name()))?;
        fields.retain(|name, value| value.get() != "null" || info.key.iter().all(|column| column.name != *name));
        tx.ensure_usable().await?;
        let staged = match self.store.owner.audience.as_ref().filter(|audience| audience.hears_operations()) {
            None => self.table.insert(tx, fields).await,
            // Only the stored row tells its key, so it is inserted first, and taken back on a veto.
            Some(audience) => {
                let ask =
                    |staged: &Staged<K, V>| audience.before_write(|| self.creation(&audience.to_json, row, staged));
                self.table.insert_if(tx, fields, ask).await
            }
        };
        let staged = staged.map(|staged| vec![staged]);
        Ok(self.store.after(tx, staged, vec![None])?.remove(0))
    }

    /// The value as stored, with the given columns that it has no field for.
    fn creation(&self, to_json: &ToJson<K, V>, given: &impl Serialize, staged: &Staged<K, V>) -> Result<RawChange> {
        let mut new = serde_json::to_value(given).map_err(crate::Error::other)?;
        let stored = staged.value.as_deref().map(to_json.value).transpose()?;
        if let (Value::Object(new), Some(Value::Object(stored))) = (&mut new, stored) {
            new.extend(stored);
        }
        let (store, key) = (Arc::clone(&self.table.format.store), (to_json.key)(&staged.key)?);
        Ok(RawChange { store, key, old: None, new: Some(new) })
    }
}

impl<K, V, DB: Dialect> Deref for AdoptedStore<K, V, DB> {
    type Target = SqlStore<K, V, DB>;

    fn deref(&self) -> &Self::Target {
        &self.store
    }
}

impl<K, V, DB: Dialect> Clone for AdoptedStore<K, V, DB> {
    fn clone(&self) -> Self {
        Self { store: self.store.clone(), table: self.table.clone() }
    }
}

impl<K, V, DB: Dialect> fmt::Debug for AdoptedStore<K, V, DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AdoptedStore").field(&self.store).finish()
    }
}
