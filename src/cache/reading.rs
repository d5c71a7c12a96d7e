//! What a read may take from a cache, and how the cache reports on itself.

use std::borrow::Borrow;
use std::hash::Hash;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::hot_set::{Bounds, HotSet, Trust, count_ticks};
use super::load_health::LoadHealth;
use super::telemetry::Telemetry;
use super::{CacheKind, CacheSettings, CacheStatus, Freshness, Health, Known, Stats, Status, Weigher, WhenStale};
use crate::task::{StoreTasks, Task};
use crate::{Error, Key, Result, task};

pub(crate) struct Cache<K, V> {
    pub settings: CacheSettings,
    pub hot_set: HotSet<K, V>,
    /// `None` without a feed.
    pub freshness: Option<Freshness>,
    pub telemetry: Telemetry,
    pub load_health: LoadHealth,
    pub tasks: StoreTasks,
}

impl<K: Key, V: Send + Sync + 'static> Cache<K, V> {
    pub fn new(settings: CacheSettings, weigher: Option<Weigher<K, V>>, freshness: Option<Freshness>) -> Arc<Self> {
        let CacheSettings { capacity, max_age, replica_lag, .. } = settings;
        let (hot_set, telemetry) =
            (HotSet::new(Bounds { capacity, weigher, max_age, replica_lag }), Telemetry::new(&settings.name));
        Arc::new(Self {
            settings,
            hot_set,
            freshness,
            telemetry,
            load_health: LoadHealth::default(),
            tasks: StoreTasks::default(),
        })
    }

    /// Starts to count the ticks of the default maximum age, if that applies.
    pub fn start_ticking(self: &Arc<Self>) -> Result<Option<Task>> {
        let cache = Arc::clone(self);
        let ticks = self.settings.max_age.backstop().map(|age| count_ticks(age, move |now| cache.hot_set.tick(now)));
        ticks.map(task::spawn).transpose()
    }

    pub fn trust(&self) -> Trust {
        let Some(freshness) = &self.freshness else { return Trust::All };
        match freshness.age_limit() {
            _ if freshness.is_bypassed() => Trust::Nothing,
            limit if freshness.is_fresh() => limit.map_or(Trust::All, Trust::LoadedWithin),
            _ if self.settings.when_stale == WhenStale::Serve => Trust::AnyAge,
            _ => Trust::Nothing,
        }
    }

    /// Whether the feed keeps every entry up to date.
    pub fn is_trusted(&self) -> bool {
        self.trust() == Trust::All
    }

    #[inline]
    pub fn hit<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        let is_plain = self.freshness.as_ref().is_none_or(Freshness::is_plainly_fresh);
        let known = if is_plain { self.hot_set.get(key) } else { self.hit_if_trusted(key) }?;
        self.telemetry.hit();
        Some(known)
    }

    /// Not inlined: the shorter a plain hit, the more of them wait for memory at once.
    #[inline(never)]
    fn hit_if_trusted<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        self.hot_set.get_if_trusted(key, self.trust())
    }

    /// Like `hit`, but gives an entry that is due too.
    pub fn hit_at_any_age<Q: Hash + Eq + ?Sized>(&self, key: &Q) -> Option<Known<V>>
    where
        K: Borrow<Q>,
    {
        let trust = Some(self.trust()).filter(|trust| *trust != Trust::All).unwrap_or(Trust::AnyAge);
        self.hot_set.get_if_trusted(key, trust).inspect(|_| self.telemetry.hit())
    }

    /// Fails if the cache is stale, and set to fail then.
    pub fn ensure_readable(&self) -> Result<()> {
        // Where its own table is the cause, the loader's error tells more.
        let is_own_table = || self.freshness.as_ref().is_some_and(|freshness| freshness.bypass.is_set());
        if self.settings.when_stale == WhenStale::Fail && self.trust() == Trust::Nothing && !is_own_table() {
            return Err(
                Error::retryable("the feed is down or behind, so the cache may be stale").in_store(&self.settings.name)
            );
        }
        Ok(())
    }

    /// Whether a value may have changed with no new version, as it does while a table's triggers are disabled.
    pub fn is_bypassed(&self) -> bool {
        self.freshness.as_ref().is_some_and(Freshness::is_bypassed)
    }

    /// Returns when what was read at `read_at` must be read again, since the feed may not tell of a change.
    pub async fn until_in_doubt(&self, read_at: Instant) {
        let Some(freshness) = &self.freshness else { return std::future::pending().await };
        let limit = freshness.age_limit();
        if limit.is_none() && !freshness.is_bypassed() {
            match self.settings.when_stale {
                WhenStale::Serve => std::future::pending().await,
                _ => freshness.until_stale().await,
            }
        }
        // Past the limit, so that an entry loaded at `read_at` is no longer served.
        let limit = limit.unwrap_or_else(|| freshness.tightest_bound()) + Duration::from_millis(1);
        tokio::time::sleep_until(read_at + limit).await;
    }

    pub fn stats(&self) -> Stats {
        let mut stats = self.telemetry.stats();
        self.hot_set.add_to(&mut stats);
        stats
    }

    pub fn report(&self, kind: CacheKind, status: Status) -> CacheStatus {
        CacheStatus { name: self.settings.name.to_string(), kind, status, stats: Some(self.stats()) }
    }

    /// `fault` is one that only the cache's user knows of.
    pub fn status(&self, fault: Option<(Health, Error)>) -> Status {
        let feed = self.freshness.as_ref().map_or(Status::WITHOUT_FEED, Freshness::status);
        let status = fault.into_iter().fold(feed, |feed, (health, why)| feed.unless_worse(health, why));
        self.load_health.add_to(status, self.settings.load_timeout)
    }
}
