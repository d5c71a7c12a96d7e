//! Looking up an adopted table's rows by other columns than its key.
//!
//! A group depends on its value and on the keys of its rows. A row that joins it hits the value,
//! and one that changes or leaves hits its key. So no old values are needed. Where SQL takes other spellings
//! for the value too, a row that joins may name any of them, so the group depends on the whole table.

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
use super::groups::{GroupRows, Groups, value_in};
use super::{Derived, DerivedBuilder};
use crate::cache::{CacheKind, Compute, DEFAULT_MAX_AGE, Dependencies, Dependency, HitFinder, MOST_PARTS, Ran, Turn};
use crate::engine::{Dialect, Statements};
use crate::hub::{Dependents, Hub};
use crate::model::{Kind, RawDelta, RawValue};
use crate::table::{AdoptedStore, attachment_of};
use crate::{Error, Health, Key, Result};

/// A cached look-up of an adopted table's rows by the columns `I`, from [`AdoptedStore::index`].
///
/// It dereferences to a [`Derived`] value whose results are [`Group`]s, so it has `get`, `watch` and the rest.
#[derive_where(Clone)]
pub struct Index<I, K, V> {
    groups: Derived<I, Group<K, V>>,
    pub(crate) look_up: Arc<LookUp<I, K, V>>,
}

/// The rows that have one value of an [`Index`], in the order of their keys.
///
/// Two are equal if their rows were stored alike.
pub struct Group<K, V>(GroupRows<K, V>);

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
    }
}

async fn open<I: Key + Serialize + DeserializeOwned, K: Key + Serialize, V: Send + Sync + 'static, DB: Dialect>(
    store: AdoptedStore<K, V, DB>,
    columns: Vec<String>,
    settings: DerivedSettings,
) -> Result<Index<I, K, V>> {
    let (log, keys) = (store.log().clone(), Arc::clone(&attachment_of(&store)?.key_source));
    let rows = store.groups::<I>(columns.clone(), settings.cache.staleness_bound()).await?;
    let index = Index::new(&log.hub, log.runner.connections(), settings, columns, rows, keys)?;
    until_followed(&log).await.map(|()| index)
}

impl<I: Key, K: Key, V: Send + Sync + 'static> Index<I, K, V> {
    /// `keys` finds the hits on the keys of the table that `rows` reads.
    pub(crate) fn new(
        hub: &Hub,
        connections: u32,
        settings: DerivedSettings,
        columns: Vec<String>,
        rows: Box<dyn Groups<I, K, V>>,
        keys: Arc<dyn HitFinder>,
    ) -> Result<Self>
    where
        I: DeserializeOwned,
    {
        let name = Arc::clone(&settings.cache.name);
        let values: Arc<dyn HitFinder> =
            Arc::new(GroupHits::<I> { table: keys.table().into(), index: Arc::clone(&name), columns, read: value_in });
        hub.dependents.add_source(&values);
        let look_up = Arc::new(LookUp { name, dependents: Arc::clone(&hub.dependents), rows, keys, values });
        let weigh = |_: &I, group: &Group<K, V>| u32::try_from(group.len()).unwrap_or(u32::MAX);
        let groups = Derived::new(
            hub,
            connections,
            CacheKind::Index,
            settings,
            Arc::clone(&look_up) as _,
            Some(Box::new(weigh)),
        )?;
        Ok(Self { groups, look_up })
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
        match &self.get(value).await?.0.rows[..] {
            rows @ ([] | [_]) => Ok(rows.first().map(|(_, row)| Arc::clone(row))),
            several => {
                let why =
                    format!("{} rows have this value, and `get_one` expects one at most: use `get`", several.len());
                Err(Error::invalid(why).in_store(self.name()))
            }
        }
    }
}

impl<K, V> Group<K, V> {
    /// How many rows it has.
    pub fn len(&self) -> usize {
        self.0.rows.len()
    }

    /// Whether no row has the value.
    pub fn is_empty(&self) -> bool {
        self.0.rows.is_empty()
    }

    /// Each row, with its key.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&K, &V)> + ExactSizeIterator + Clone {
        self.0.rows.iter().map(|(key, row)| (key, &**row))
    }
}

/// Reads groups, and tells what they depend on.
pub(crate) struct LookUp<I, K, V> {
    name: Arc<str>,
    /// Those of its database.
    pub dependents: Arc<Dependents>,
    rows: Box<dyn Groups<I, K, V>>,
    keys: Arc<dyn HitFinder>,
    values: Arc<dyn HitFinder>,
}

impl<I: Key, K: Key, V> LookUp<I, K, V> {
    pub fn table(&self) -> &str {
        self.keys.table()
    }

    /// `group` is `None` if it could not be read.
    pub fn depend_on(&self, read: &mut Dependencies, value: &I, group: Option<&Group<K, V>>) {
        let keys = group.into_iter().flat_map(Group::iter).map(|(key, _)| Dependency::key(self.table(), key));
        read.add_parts(&self.keys, keys);
        read.add_parts(&self.values, [Dependency::group(&self.name, value), Dependency::any_group(&self.name)]);
        if group.is_none_or(|group| !group.0.is_exact) {
            read.add(Dependency::table(self.table()));
        }
    }

    pub async fn find_in(&self, snapshot: &dyn Statements, value: &I) -> Result<Group<K, V>> {
        self.rows.load_in(snapshot, value).await.map(Group).map_err(|error| error.in_store(&self.name))
    }
}

impl<I: Key, K: Key, V: Send + Sync + 'static> Compute<I, Group<K, V>> for LookUp<I, K, V> {
    // One statement is one snapshot.
    fn run<'a>(&'a self, value: &'a I, _: &'a mut Turn<'_>) -> BoxFuture<'a, Result<Option<Ran<Group<K, V>>>>> {
        Box::pin(async move {
            // Asked first. If capture breaks after this, the run hears of that as a reset.
            let unfollowed = self.rows.bypass().map(|(_, cause)| cause);
            let mut read = Dependencies::default();
            let group = match self.rows.load(value).await {
                // These are about this value, or one of its rows.
                Err(error) if !matches!(error.kind(), Kind::Invalid | Kind::Undecodable) => return Err(error),
                group => group.map(Group),
            };
            self.depend_on(&mut read, value, group.as_ref().ok());
            let may_be_cached = group.as_ref().is_ok_and(|group| group.len() <= MOST_PARTS);
            Ok(Some(Ran { value: group, read, may_be_cached, unfollowed }))
        })
    }

    fn bypass(&self) -> Option<(Health, Error)> {
        self.rows.bypass()
    }
}

struct GroupHits<I> {
    table: Box<str>,
    index: Arc<str>,
    columns: Vec<String>,
    read: fn(&[u8], &[String]) -> Result<Option<I>>,
}

impl<I: Key> HitFinder for GroupHits<I> {
    fn table(&self) -> &str {
        &self.table
    }

    fn hit_by(&self, change: &RawDelta) -> Option<Dependency> {
        let value = match &change.value {
            RawValue::Removed => return None,
            RawValue::Withheld => None,
            RawValue::Bytes(row) => (self.read)(row, &self.columns).ok(),
        };
        match value {
            Some(value) => value.map(|value| Dependency::group(&self.index, &value)),
            None => Some(Dependency::any_group(&self.index)),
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

impl<K, V> PartialEq for Group<K, V> {
    fn eq(&self, other: &Self) -> bool {
        self.0.digest == other.0.digest
    }
}

impl<K: fmt::Debug, V: fmt::Debug> fmt::Debug for Group<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}
