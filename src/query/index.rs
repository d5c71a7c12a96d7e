//! What users call on an index: a look-up of an adopted table's rows by other columns than its key.

use std::borrow::Borrow;
use std::fmt;
use std::hash::Hash;
use std::ops::Deref;
use std::sync::Arc;

use derive_where::derive_where;
use futures::future::BoxFuture;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::builder::DerivedSettings;
use super::derived::until_followed;
use super::group::GroupList;
use super::groups::Groups;
use super::look_up::{LookUp, VALUES_AT_ONCE};
use super::{Derived, DerivedBuilder, Group};
use crate::cache::{CacheKind, DEFAULT_MAX_AGE, HitFinder, RunScope};
use crate::engine::Dialect;
use crate::hub::Hub;
use crate::table::{AdoptedStore, attachment_of};
use crate::{Error, Key, Result};

/// An index counts rows, and a single group may have many.
const DEFAULT_ROWS: u64 = 100_000;

/// A cached look-up of an adopted table's rows by the columns `I`, from [`AdoptedStore::index`].
///
/// It dereferences to a [`Derived`] value whose results are [`Group`]s, so it has `get`, `watch` and the rest.
/// A change patches the cached groups that its row leaves and joins, with no load.
#[derive_where(Clone)]
pub struct Index<I, K, V> {
    groups: Derived<I, Group<K, V>>,
    pub(crate) look_up: Arc<LookUp<I, K, V>>,
}

/// One column's name, or an array of several.
pub trait IndexColumns: sealed::Names {}

impl IndexColumns for &str {}
impl<const N: usize> IndexColumns for [&str; N] {}

mod sealed {
    pub trait Names {
        fn names(self) -> Vec<String>;
    }

    impl Names for &str {
        fn names(self) -> Vec<String> {
            vec![self.to_owned()]
        }
    }

    impl<const N: usize> Names for [&str; N] {
        fn names(self) -> Vec<String> {
            self.map(str::to_owned).into()
        }
    }
}

impl<K, V, DB> AdoptedStore<K, V, DB>
where
    K: Key + Serialize,
    V: Send + Sync + 'static,
    DB: Dialect,
{
    /// Starts to open a cached look-up by other columns. `I` is the column's type, or a tuple for several.
    ///
    /// It finds what SQL's `=` finds, and NULL matches nothing. The columns are logged from now on, if this role
    /// may arrange that. A miss is one query, so the table should have an SQL index on them too.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let by_slug = posts.index::<String>("slug").open().await?;
    /// assert!(by_slug.get("coffee").await?.is_empty());
    ///
    /// db.auto_commit().put(&posts, &2, Post { slug: "coffee".into() }).await?;
    /// assert_eq!(by_slug.get("coffee").await?.len(), 1);
    /// # Ok(()) }
    /// ```
    pub fn index<I: Key + Serialize + DeserializeOwned>(
        &self,
        columns: impl IndexColumns,
    ) -> DerivedBuilder<Index<I, K, V>> {
        let (store, columns) = (self.clone(), columns.names());
        DerivedBuilder::new(&format!("{}({})", self.name(), columns.join(", ")), DEFAULT_MAX_AGE, |settings| {
            open(store, columns, settings)
        })
        .max_capacity(DEFAULT_ROWS)
    }
}

async fn open<I: Key + Serialize + DeserializeOwned, K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect>(
    store: AdoptedStore<K, V, DB>,
    columns: Vec<String>,
    settings: DerivedSettings,
) -> Result<Index<I, K, V>> {
    let (log, keys) = (store.log().clone(), Arc::clone(&attachment_of(&store)?.key_source));
    let rows = store.groups::<I>(columns, settings.cache.staleness_bound()).await?;
    let index = Index::new(&log.hub, log.runner.connections(), settings, rows, keys)?;
    until_followed(&log).await.map(|()| index)
}

impl<I: Key, K: Key, V: Send + Sync + 'static> Index<I, K, V> {
    /// `keys` finds the hits on the keys of the table that `rows` reads.
    pub(crate) fn new(
        hub: &Hub,
        connections: u32,
        settings: DerivedSettings,
        rows: Arc<dyn Groups<I, K, V>>,
        keys: Arc<dyn HitFinder>,
    ) -> Result<Self> {
        let look_up = LookUp::new(hub, &settings.cache, rows, keys);
        let weigh = |_: &I, group: &Group<K, V>| u32::try_from(group.len()).unwrap_or(u32::MAX);
        let groups = Derived::new(
            hub,
            connections,
            CacheKind::Index,
            settings,
            Arc::clone(&look_up) as _,
            Some(Box::new(weigh)),
        )?;
        look_up.attach(groups.results());
        Ok(Self { groups, look_up })
    }

    /// What [`get`](Derived::get) gives for each value, in order. The groups that are missing are loaded by one statement.
    ///
    #[doc = with_posts!()]
    /// # let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let by_slug = posts.index::<String>("slug").open().await?;
    /// let groups = by_slug.get_many(["rum", "tea"].map(String::from)).await?;
    /// assert_eq!((groups[0].len(), groups[1].len(), by_slug.stats().loads), (0, 1, 1));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for `get`.
    pub fn get_many(&self, values: impl IntoIterator<Item = impl Borrow<I>>) -> BoxFuture<'_, Result<GroupList<K, V>>> {
        let values: Vec<I> = values.into_iter().map(|value| value.borrow().clone()).collect();
        Box::pin(async move {
            RunScope::refuse_read_of(|| self.name().into())?;
            let mut groups = Vec::with_capacity(values.len());
            for values in values.chunks(VALUES_AT_ONCE) {
                let _loaded = self.look_up.load_missing(self.results(), values).await;
                for value in values {
                    groups.push(self.get(value).await?);
                }
            }
            Ok(groups)
        })
    }

    /// The one row that has this value, if any.
    ///
    #[doc = with_posts!()]
    /// let posts = db.adopt::<i64, Post>("posts").open().await?;
    /// let by_slug = posts.index::<String>("slug").open().await?;
    /// assert!(by_slug.get_one("tea").await?.is_some() && by_slug.get_one("Tea").await?.is_none());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// As for [`get`](Derived::get), or several rows have the value.
    #[inline]
    pub async fn get_one<Q>(&self, value: &Q) -> Result<Option<Arc<V>>>
    where
        I: Borrow<Q>,
        Q: Hash + Eq + ToOwned<Owned = I> + ?Sized,
    {
        match &self.get(value).await?.rows[..] {
            rows @ ([] | [_]) => Ok(rows.first().map(|row| Arc::clone(&row.value))),
            several => {
                let why =
                    format!("{} rows have this value, and `get_one` expects one at most: use `get`", several.len());
                Err(Error::invalid(why).in_store(self.name()))
            }
        }
    }
}

impl<I, K, V> Deref for Index<I, K, V> {
    type Target = Derived<I, Group<K, V>>;

    fn deref(&self) -> &Self::Target {
        &self.groups
    }
}

impl<I, K, V> AsRef<Derived<I, Group<K, V>>> for Index<I, K, V> {
    fn as_ref(&self) -> &Derived<I, Group<K, V>> {
        &self.groups
    }
}

impl<I, K, V> fmt::Debug for Index<I, K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Index").field("name", &self.look_up.name).finish_non_exhaustive()
    }
}
