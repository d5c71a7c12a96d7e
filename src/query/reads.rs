//! What a derived value's function reads through.

use std::borrow::Borrow;
use std::sync::Arc;

use derive_where::derive_where;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, stream};
use sqlx::{Either, Execute, Executor, SqlStr};
use tokio::sync::MappedMutexGuard;

use super::session::{Ours, RunSession, RunTransaction};
use super::{Group, Index};
use crate::cache::Dependency;
use crate::engine::{Dialect, LOCK_TIMEOUT, OurRead, UNSUPPORTED, kind_of};
use crate::table::{attachment_of, table_of};
use crate::{Error, FlowStore, Key, Result};

/// One state of the database, given to a [derived value](crate::Database::derive)'s function.
/// The result depends on whatever is read through it.
///
/// `&Reads` is an [`sqlx::Executor`]. A query on it depends on every table that it reads. The result is cached
/// only if each is adopted. Any failure fails the run, even if the function goes on.
#[derive_where(Clone, Debug)]
#[derive_where(skip_inner(Debug))]
pub struct Reads<DB: Dialect>(pub(crate) Arc<RunSession<DB>>);

impl<DB: Dialect> Reads<DB> {
    /// A key's value, from a managed or an adopted store. The result depends on that key alone.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// # let by_slug = posts.index::<String>("slug").open().await?;
    /// let slugs = db.derive("slugs", move |cx, id: i64| async move {
    ///     Ok(cx.get(&posts, &id).await?.map(|post| post.slug.to_uppercase()))
    /// }).open().await?;
    /// assert_eq!(slugs.get(&1).await?.as_deref(), Some("TEA"));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The database's; the value does not decode; the store is another [`Database`](crate::Database)'s.
    pub async fn get<K, V, Q>(&self, store: &FlowStore<K, V>, key: &Q) -> Result<Option<Arc<V>>>
    where
        K: Key + Borrow<Q>,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = K> + ?Sized,
    {
        Ok(self.read_keys(store, &[key.to_owned()]).await?.pop().flatten())
    }

    /// What [`get`](Self::get) gives for each key, in order. The keys that are not in memory are read by one statement.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let found = db.derive("found", move |cx, last: i64| async move {
    ///     Ok(cx.get_many(&posts, 1..=last).await?.iter().flatten().count())
    /// });
    /// assert_eq!(*found.open().await?.get(&3).await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `get`.
    pub fn get_many<'a, K: Key, V: Send + Sync + 'static>(
        &'a self,
        store: &'a FlowStore<K, V>,
        keys: impl IntoIterator<Item = impl Borrow<K>>,
    ) -> BoxFuture<'a, Result<Vec<Option<Arc<V>>>>> {
        let keys: Vec<K> = keys.into_iter().map(|key| key.borrow().clone()).collect();
        Box::pin(async move { self.read_keys(store, &keys).await })
    }

    async fn read_keys<K: Key, V: Send + Sync + 'static>(
        &self,
        store: &FlowStore<K, V>,
        keys: &[K],
    ) -> Result<Vec<Option<Arc<V>>>> {
        let (session, name) = (&*self.0, store.name());
        let read = async {
            let (table, snapshot) = (table_of(store, &session.log)?, Ours(session, OurRead::MustNotCount));
            let found = match (session.memory_to_read()?, keys) {
                (Some(memory), _) => memory.get_many(store, keys).await,
                (None, [key]) => table.get_in(&snapshot, key).await.map(|found| vec![found]),
                (None, _) => table.get_many_in(&snapshot, keys).await,
            };
            let (found, source) = (found.map_err(|error| error.in_store(name))?, &attachment_of(store)?.key_source);
            session.seen.lock().read.add_parts(source, keys.iter().map(|key| Dependency::key(name, key)));
            if found.iter().any(|found| !found.is_exact) {
                session.seen.lock().read.add(Dependency::table(name));
            }
            if table.is_adopted() && session.from_memory.is_none() {
                session.has_read_adopted(name);
                if found.iter().any(|found| found.value.is_none()) {
                    session.may_have_missed_rows_of(name);
                }
            }
            Ok(found.into_iter().map(|found| found.value).collect())
        };
        session.on_behalf(read).await
    }

    /// The rows that have this value. The result depends on that group alone.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// # let by_slug = posts.index::<String>("slug").open().await?;
    /// let uses = db.derive("uses", move |cx, slug: String| async move { Ok(cx.find(&by_slug, &slug).await?.len()) });
    /// assert_eq!(*uses.open().await?.get("tea").await?, 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub async fn find<I, K, V, Q>(&self, index: &Index<I, K, V>, value: &Q) -> Result<Arc<Group<K, V>>>
    where
        I: Key + Borrow<Q>,
        K: Key,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = I> + ?Sized,
    {
        Ok(self.read_groups(index, &[value.to_owned()]).await?.remove(0))
    }

    /// What [`find`](Self::find) gives for each value, in order. The groups that are not in memory are read by one statement.
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub fn find_many<'a, I: Key, K: Key, V: Send + Sync + 'static>(
        &'a self,
        index: &'a Index<I, K, V>,
        values: impl IntoIterator<Item = impl Borrow<I>>,
    ) -> BoxFuture<'a, Result<Vec<Arc<Group<K, V>>>>> {
        let values: Vec<I> = values.into_iter().map(|value| value.borrow().clone()).collect();
        Box::pin(async move { self.read_groups(index, &values).await })
    }

    async fn read_groups<I: Key, K: Key, V: Send + Sync + 'static>(
        &self,
        index: &Index<I, K, V>,
        values: &[I],
    ) -> Result<Vec<Arc<Group<K, V>>>> {
        let (session, look_up) = (&*self.0, &index.look_up);
        let read = async {
            self.admit(index)?;
            let groups = match session.memory_to_read()? {
                Some(memory) => memory.find_many(index, values).await?,
                None => {
                    session.has_read_adopted(look_up.table());
                    session.may_have_missed_rows_of(look_up.table());
                    look_up.find_in(&Ours(session, OurRead::MustNotCount), values).await?
                }
            };
            let read = &mut session.seen.lock().read;
            values.iter().zip(&groups).for_each(|(value, group)| look_up.depend_on(read, value, Some(group)));
            Ok(groups)
        };
        session.on_behalf(read).await
    }

    /// Gives your word that this run's SQL reads only this group of the index's table. The result then
    /// depends on the group, and not on the whole table. Call it once for each group.
    ///
    /// If the SQL reads other rows, changes to those are missed. [`verify`](super::Derived::verify) finds that.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// # let by_slug = posts.index::<String>("slug").open().await?;
    /// let uses = db.derive("uses", move |cx, slug: String| async move {
    ///     cx.narrow(&by_slug, &slug).await?;
    ///     Ok(sqlx::query_scalar::<_, i64>("SELECT count(*) FROM posts WHERE slug = $1").bind(slug).fetch_one(&cx).await?)
    /// }).open().await?;
    /// uses.get("tea").await?;
    /// db.auto_commit().put(&posts, &2, Post { slug: "coffee".into() }).await?;
    /// assert_eq!((*uses.get("tea").await?, uses.stats().loads), (1, 1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Self::get).
    pub async fn narrow<I, K, V, Q>(&self, index: &Index<I, K, V>, value: &Q) -> Result<()>
    where
        I: Key + Borrow<Q>,
        K: Key,
        V: Send + Sync + 'static,
        Q: ToOwned<Owned = I> + ?Sized,
    {
        let (session, look_up, value) = (&*self.0, &index.look_up, value.to_owned());
        let read = async {
            self.admit(index)?;
            let group =
                look_up.find_in(&Ours(session, OurRead::MayCount), std::slice::from_ref(&value)).await?.remove(0);
            let read = &mut session.seen.lock().read;
            look_up.depend_on(read, &value, Some(&group));
            read.narrow(look_up.table());
            Ok(())
        };
        session.on_behalf(read).await
    }

    fn admit<I: Key, K: Key, V: Send + Sync + 'static>(&self, index: &Index<I, K, V>) -> Result<()> {
        if !Arc::ptr_eq(&index.look_up.dependents, &self.0.log.hub.dependents) {
            return Err(Error::invalid("the index was opened from another `Database`").in_store(index.look_up.table()));
        }
        Ok(())
    }

    fn refuse(&self, refusal: Error) -> sqlx::Error {
        sqlx::Error::Configuration(self.0.scope.fail(refusal).into())
    }

    fn note_failure(&self, error: sqlx::Error) -> sqlx::Error {
        match error.as_database_error().and_then(|refusal| refusal.code()).as_deref() {
            Some(UNSUPPORTED) => self.0.seen.lock().has_outdated_statement = true,
            Some(LOCK_TIMEOUT) => self.0.seen.lock().has_met_lock = true,
            _ => {}
        }
        self.0.scope.fail(Error::new(kind_of(&error), error.to_string()));
        error
    }

    /// Takes the connection, and has the dialect look at the query.
    async fn begin<'q>(
        &self,
        mut query: impl Execute<'q, DB>,
    ) -> sqlx::Result<(MappedMutexGuard<'_, RunTransaction<DB>>, Checked<DB>)> {
        let arguments = query.take_arguments().map_err(|error| self.note_failure(sqlx::Error::Encode(error)))?;
        let (persistent, sql) = (query.persistent() && arguments.is_some(), query.sql());
        let checked = async {
            ensure_only_reads(sql.as_str())?;
            let mut turn = self.0.take_turn().await?;
            self.0.seen.lock().has_queries = true;
            let RunTransaction { connection, run } = &mut *turn;
            let sql = DB::before_theirs(connection, run, &self.0.memory, sql).await?;
            Ok((turn, Checked { sql, arguments: arguments.unwrap_or_default(), persistent }))
        };
        checked.await.map_err(|refusal| self.refuse(refusal))
    }
}

/// Keeps out what would end the snapshot or hide a read, such as COMMIT, and names a write before the database does.
fn ensure_only_reads(sql: &str) -> Result<()> {
    let mut rest = sql;
    loop {
        rest = rest.trim_start_matches(|char: char| char.is_whitespace() || char == '(');
        let comment = [("--", "\n"), ("/*", "*/")]
            .into_iter()
            .find_map(|(open, close)| rest.strip_prefix(open)?.split_once(close));
        let Some((_, after)) = comment else { break };
        rest = after;
    }
    let word = rest.split(|char: char| !char.is_ascii_alphabetic()).next().unwrap_or_default();
    match ["SELECT", "WITH", "VALUES", "TABLE"].iter().any(|query| word.eq_ignore_ascii_case(query)) {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "a derived value's function is read-only, and may not write or run this: {sql:.200}"
        ))),
    }
}

/// It always has arguments, so that it is prepared. PostgreSQL then refuses a second statement in it.
struct Checked<DB: sqlx::Database> {
    sql: SqlStr,
    arguments: DB::Arguments,
    persistent: bool,
}

impl<DB: sqlx::Database> Execute<'_, DB> for Checked<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, sqlx::error::BoxDynError> {
        Ok(Some(std::mem::take(&mut self.arguments)))
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

impl<'c, DB: Dialect> Executor<'c> for &'c Reads<DB>
where
    for<'e> &'e mut DB::Connection: Executor<'e, Database = DB>,
{
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Either<DB::QueryResult, DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        // All rows are read first. Otherwise a query inside a loop over them would wait for itself.
        let all = async move {
            let (mut turn, query) = self.begin(query).await?;
            let all: sqlx::Result<Vec<_>> = (&mut *turn.connection).fetch_many(query).try_collect().await;
            all.map_err(|error| self.note_failure(error))
        };
        all.map_ok(|all| stream::iter(all).map(Ok)).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(async move {
            let (mut turn, query) = self.begin(query).await?;
            (&mut *turn.connection).fetch_optional(query).await.map_err(|error| self.note_failure(error))
        })
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [DB::TypeInfo]) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
    where
        'c: 'e,
    {
        let prepared = async move {
            let mut turn = self.0.take_turn().await.map_err(|ended| self.refuse(ended))?;
            (&mut *turn.connection).prepare_with(sql, parameters).await.map_err(|error| self.note_failure(error))
        };
        prepared.boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<DB>>>
    where
        'c: 'e,
    {
        Box::pin(async move {
            let mut turn = self.0.take_turn().await.map_err(|ended| self.refuse(ended))?;
            (&mut *turn.connection).describe(sql).await.map_err(|error| self.note_failure(error))
        })
    }
}
