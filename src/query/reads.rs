//! What a derived value's function reads through.

use std::borrow::Borrow;
use std::sync::Arc;

use derive_where::derive_where;
use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{FutureExt, TryStreamExt};
use sqlx::{Either, Execute, Executor, SqlStr};

use super::group::GroupList;
use super::session::RunSession;
use super::{Group, Index};
use crate::cache::Dependency;
use crate::engine::{Dialect, Sent, Take};
use crate::table::{attachment_of, table_of};
use crate::{Error, FlowStore, Key, Result};

/// One state of the database, given to a [derived value](crate::Database::derive)'s function.
/// The result depends on whatever is read through it.
///
/// `&Reads` is an [`sqlx::Executor`]. A query on it depends on the rows that its SQL picks, as in a
/// [`QueryCache`](crate::sql::QueryCache). The result is cached only if its tables are tracked. Any failure fails the run, even if the function goes on.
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
            let table = table_of(store, &session.log)?;
            let found = match (session.memory_to_read()?, keys) {
                (Some(memory), _) => memory.get_many(store, keys).await,
                (None, [key]) => table.get_in(session, key).await.map(|found| vec![found]),
                (None, _) => table.get_many_in(session, keys).await,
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
    ) -> BoxFuture<'a, Result<GroupList<K, V>>> {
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
                    look_up.find_in(session, values).await?
                }
            };
            let read = &mut session.seen.lock().read;
            values.iter().zip(&groups).for_each(|(value, group)| look_up.depend_on(read, value, Some(group)));
            Ok(groups)
        };
        session.on_behalf(read).await
    }

    fn admit<I: Key, K: Key, V: Send + Sync + 'static>(&self, index: &Index<I, K, V>) -> Result<()> {
        if !Arc::ptr_eq(&index.look_up.dependents, &self.0.log.hub.dependents) {
            return Err(Error::invalid("the index was opened from another `Database`").in_store(index.look_up.table()));
        }
        Ok(())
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
        self.0.run_sql(Sent::of(query), Take::All)
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        let rows = self.0.run_sql(Sent::of(query), Take::First);
        Box::pin(rows.try_fold(None, async |first, fetched| Ok(first.or(fetched.right()))))
    }

    fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [DB::TypeInfo]) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
    where
        'c: 'e,
    {
        let prepared = async move {
            let mut turn = self.0.take_turn().await.map_err(|ended| self.0.refuse(ended))?;
            (&mut *turn.connection).prepare_with(sql, parameters).await.map_err(|error| self.0.note_failure(error))
        };
        prepared.boxed()
    }

    fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<DB>>>
    where
        'c: 'e,
    {
        Box::pin(async move {
            let mut turn = self.0.take_turn().await.map_err(|ended| self.0.refuse(ended))?;
            (&mut *turn.connection).describe(sql).await.map_err(|error| self.0.note_failure(error))
        })
    }
}
