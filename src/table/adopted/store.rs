use std::ops::Deref;
use std::sync::Arc;

use derive_where::derive_where;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::table::AdoptedTable;
use crate::capture::{ChangeLog, Request, install};
use crate::codec::Json;
use crate::codec::format::Format;
use crate::codec::shape::Shape;
use crate::engine::{Dialect, Loads, SqlTx, is_denied};
use crate::listen::{RawChange, ToJson};
use crate::schema::{Fit, Needs, Selection, rows};
use crate::table::{SqlStore, open_store};
use crate::tx::observers;
use crate::{Key, Result, Staged, StoreBuilder, WhenStale};

/// Where a [`Database::adopt`](crate::Database::adopt) store lives: in the user's own table.
#[derive_where(Debug)]
pub struct Adopted<DB: Dialect> {
    #[derive_where(skip)]
    log: Arc<ChangeLog<DB>>,
    selection: Selection,
    cap: Option<u64>,
    sees_every_row: bool,
}

impl<DB: Dialect> Adopted<DB> {
    pub(crate) fn new(log: Arc<ChangeLog<DB>>) -> Self {
        Self { log, selection: Selection::OfValue, cap: None, sees_every_row: false }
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

    /// The columns of a value that takes any, such as a `serde_json::Value`. Only these and the key are
    /// then read and logged. By default such a value has them all, and a struct has its fields.
    pub fn columns(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.source.selection = Selection::Named(names.into_iter().map(Into::into).collect());
        self
    }

    /// Takes the adoption as it is, for the command alone: `open` changes nothing, `install` only repairs, and a
    /// value that takes any columns has those that are logged.
    #[doc(hidden)]
    pub fn as_adopted(mut self) -> Self {
        self.source.selection = Selection::Logged;
        self
    }

    /// Logs only the key of a row whose JSON is longer than this, for all of the table's stores.
    /// Readers then fetch the row. If it has changed again by then, that change is in
    /// [`Commit::unavailable`](crate::Commit::unavailable). By default, and with old values, there is no cap.
    pub fn max_logged_value(mut self, bytes: u64) -> Self {
        self.source.cap = Some(bytes);
        self
    }

    /// Allows a table with row-level security. The store then gives every row to any caller, whatever
    /// the policies say. The pool's role must own the table, or have `BYPASSRLS`.
    pub fn sees_every_row(mut self) -> Self {
        self.source.sees_every_row = true;
        self
    }

    fn request(&self, replaces: bool) -> Result<Request> {
        Ok(Request {
            needs: Needs::of::<K, V>(self.source.selection.clone(), self.source.sees_every_row)?,
            old_values: self.settings.old_values.is_some() || self.settings.listeners.is_some(),
            cap: self.source.cap,
            replaces,
        })
    }

    /// The name that the store has or would have: the table's, as the catalog spells it. Changes nothing.
    ///
    /// # Errors
    /// The database's, or the table is missing or cannot be captured.
    pub async fn store_name(self) -> Result<String> {
        let table = install::describe_keyed(&self.source.log.runner, &self.settings.cache.name).await;
        Ok(table.map_err(|error| error.in_store(&self.settings.cache.name))?.store)
    }

    /// The SQL that adopts the table, for review or for your own migrations. It also creates flowstore's
    /// tables if they are missing. Run it in one transaction. This changes nothing.
    ///
    /// # Errors
    /// The database's, or the table is missing, cannot be captured or does not fit the types.
    pub async fn sql(self) -> Result<String> {
        let (log, name) = (&self.source.log, &self.settings.cache.name);
        let table = install::describe_keyed(&log.runner, name).await.map_err(|error| error.in_store(name))?;
        install::script(&log.runner, &[table], &self.request(true)?).await
    }

    /// Adopts the table or repairs its triggers, and gives the store's name. Unlike `open`, which only
    /// adds to what is logged, this leaves just these columns and this cap. If that drops a column, the table's log
    /// rows are erased, and readers that had yet to read them get a reset.
    ///
    /// # Errors
    /// As for [`sql`](Self::sql), or the role may not create the triggers.
    pub async fn install(self) -> Result<String> {
        let (log, name, request) = (&self.source.log, &self.settings.cache.name, self.request(true));
        let installed = async {
            let table = install::describe_keyed(&log.runner, name).await?;
            install::install(&log.runner, &table, &request?).await?;
            Ok(table.store)
        };
        installed.await.map_err(|error: crate::Error| error.in_store(name))
    }

    /// Opens the store. It adopts the table if it is not yet, and has the value's columns logged if
    /// this role may. The store takes the table's name as the catalog has it.
    ///
    /// If the triggers are disabled, or are not this role's to make or repair, the store opens
    /// [uncached](crate::Health::Uncached): it reads from the database, and its writes fail.
    ///
    /// # Errors
    /// The database's; the table is missing or cannot be adopted; it does not fit the types; the change log is off.
    pub async fn open(self) -> Result<AdoptedStore<K, V, DB>> {
        let name = Arc::clone(&self.settings.cache.name);
        self.open_store().await.map_err(|error| error.in_store(&name))
    }

    async fn open_store(self) -> Result<AdoptedStore<K, V, DB>> {
        let request = self.request(false)?;
        let Self { mut settings, source: Adopted { log, selection, .. } } = self;
        settings.validate()?;
        log.runner.ensure_change_log()?;
        let table = install::describe_keyed(&log.runner, &settings.cache.name).await?;
        let installed = install::if_installed(&log.inspector, &table.store, &request).await?;
        if installed.is_none()
            && !matches!(selection, Selection::Logged)
            && let Err(error) = install::install(&log.runner, &table, &request).await
            && !install::can_do_without(&log.runner, &table.store, &request).await?
        {
            // The table's owner may adopt it later. Until then it is read from the database.
            if !is_denied(&error) || request.old_values || settings.cache.when_stale == WhenStale::Fail {
                return Err(error);
            }
            tracing::warn!(store = table.store, "this role may not adopt the table, so it is not cached");
        }
        observers::register(Arc::downgrade(&log) as _);

        settings.cache.name = table.store.as_str().into();
        settings.is_same_value = Some(is_same_row);
        let format = Arc::new(Format::new(Arc::clone(&settings.cache.name), Arc::new(Json)));
        let (columns, follows_log) = (Arc::clone(&format.columns), settings.feed.is_none());
        let fit = Arc::new(Fit::new(
            &log.inspector,
            &table.store,
            request.needs,
            columns,
            settings.cache.staleness_bound(),
            settings.cache.when_stale,
            follows_log,
        ));
        // Before it can hear of a later look.
        let plan = installed.map(|found| fit.start_from(found)).transpose()?;
        log.hub.add(&fit);
        if plan.is_none() {
            fit.look().await?;
        }

        let loads = Loads::new(&log.runner, settings.cache.load_timeout);
        let table = AdoptedTable { log: log.clone(), loads, fit, format: Arc::clone(&format) };
        let store = open_store::open(&log, settings, table.clone(), format).await?;
        table.fit.attach(Arc::downgrade(&store.owner.dispatcher) as _);
        Ok(AdoptedStore { store, table })
    }
}

/// False if it cannot be told, as when a field is not serialized. A watch then repeats a value, and misses none.
fn is_same_row<V: Serialize + DeserializeOwned>(a: &V, b: &V) -> bool {
    let fields = if let Shape::Struct(fields) = Shape::of::<V>() { fields.count } else { 0 };
    match (serde_json::to_value(a), serde_json::to_value(b)) {
        (Ok(Value::Object(a)), Ok(Value::Object(b))) => a.len() >= fields && a == b,
        _ => false,
    }
}

/// A store over a table of your own. It dereferences to a [`MutableFlowStore`](crate::MutableFlowStore).
#[derive_where(Clone, Debug)]
pub struct AdoptedStore<K, V, DB: Dialect> {
    store: SqlStore<K, V, DB>,
    #[derive_where(skip(Debug))]
    pub(crate) table: AdoptedTable<K, V, DB>,
}

impl<K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect> AdoptedStore<K, V, DB> {
    pub(crate) fn log(&self) -> &Arc<ChangeLog<DB>> {
        &self.table.log
    }

    /// Inserts a row, and gives its key and value as stored. `row` is any struct of columns: leave
    /// out those that the database should fill, or leave the key null.
    ///
    /// Errors and cancel safety are as for the other writes.
    ///
    #[doc = with_posts!()]
    /// let (posts, mut tx) = (db.adopt::<i64, Post>("posts").open().await?, db.begin().await?);
    /// assert_eq!(*posts.insert(&mut tx, &Post { slug: "coffee".into() }).await?.key(), 2);
    /// # Ok(()) }
    /// ```
    pub async fn insert(&self, tx: &mut SqlTx<'_, DB>, row: &impl Serialize) -> Result<Staged<K, V>> {
        let fields = rows::serialized(row).map_err(|error| error.in_store(self.name()))?;
        let info = &self.table.plan_to_write().await?.table;
        let mut fields = info.writable(fields).map_err(|error| error.in_store(self.name()))?;
        fields.retain(|name, value| value.get() != "null" || info.key.iter().all(|column| column.name != *name));
        tx.ensure_usable().await?;
        let staged = match self.store.owner.listeners.as_ref().filter(|listeners| listeners.hears_operations()) {
            None => self.table.insert(tx, fields).await,
            // Only the stored row tells its key, so it is inserted first, and taken back on a veto.
            Some(listeners) => {
                let ask =
                    |staged: &Staged<K, V>| listeners.before_write(|| self.creation(&listeners.to_json, row, staged));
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
