//! One store's counters: for `stats`, and for the `metrics` crate.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

/// A store's counts since it was opened.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Keys in the hot set now, counting those cached as absent.
    pub entries: u64,
    /// Reads answered from the hot set.
    pub hits: u64,
    /// Reads that started or joined a load.
    pub misses: u64,
    /// Calls to the loader for reads.
    pub loads: u64,
    /// Those calls that failed, timed out or panicked.
    pub load_errors: u64,
    /// Entries dropped for size or age.
    pub evictions: u64,
    /// Deltas no newer than the cached entry. An owner's commits count when its feed echoes them.
    pub rejected_deltas: u64,
    /// Times that a subscriber or view fell behind its buffer.
    pub subscriber_lags: u64,
    /// Times that the feed had a gap, so that the hot set was cleared.
    pub resets: u64,
    /// Stale entries that `verify` found and dropped.
    pub repairs: u64,
    /// How many results each table's changes have dropped. A store has none.
    pub drops: BTreeMap<String, u64>,
}

/// Counts dropped results by the table that changed.
#[derive(Default)]
pub(crate) struct Drops(Mutex<BTreeMap<String, u64>>);

impl Drops {
    pub fn add(&self, table: &str) {
        let mut counts = self.0.lock();
        match counts.get_mut(table) {
            Some(count) => *count += 1,
            None => _ = counts.insert(table.to_owned(), 1),
        }
    }

    pub fn counts(&self) -> BTreeMap<String, u64> {
        self.0.lock().clone()
    }
}

pub(crate) struct Telemetry {
    pub misses: Counter,
    pub loads: Counter,
    pub load_errors: Counter,
    pub rejected_deltas: Counter,
    pub subscriber_lags: Counter,
    pub resets: Counter,
    pub repairs: Counter,
    drops: Drops,
    #[cfg(feature = "metrics")]
    store: std::sync::Arc<str>,
    #[cfg(feature = "metrics")]
    hits: metrics::Counter,
    #[cfg(feature = "metrics")]
    load_time: metrics::Histogram,
    #[cfg(feature = "metrics")]
    feed_delay: metrics::Histogram,
}

pub(crate) struct Counter {
    count: AtomicU64,
    #[cfg(feature = "metrics")]
    exported: metrics::Counter,
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Counter {
    fn new(name: &'static str, store: &str) -> Self {
        Self {
            count: AtomicU64::new(0),
            #[cfg(feature = "metrics")]
            exported: metrics::counter!(name, "store" => store.to_owned()),
        }
    }

    pub fn add(&self, count: u64) {
        self.count.fetch_add(count, Relaxed);
        #[cfg(feature = "metrics")]
        self.exported.increment(count);
    }
}

#[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
impl Telemetry {
    pub fn new(store: &str) -> Self {
        Self {
            misses: Counter::new("flowstore_misses_total", store),
            loads: Counter::new("flowstore_loads_total", store),
            load_errors: Counter::new("flowstore_load_errors_total", store),
            rejected_deltas: Counter::new("flowstore_rejected_deltas_total", store),
            subscriber_lags: Counter::new("flowstore_subscriber_lags_total", store),
            resets: Counter::new("flowstore_resets_total", store),
            repairs: Counter::new("flowstore_repairs_total", store),
            drops: Drops::default(),
            #[cfg(feature = "metrics")]
            store: store.into(),
            #[cfg(feature = "metrics")]
            hits: metrics::counter!("flowstore_hits_total", "store" => store.to_owned()),
            #[cfg(feature = "metrics")]
            load_time: metrics::histogram!("flowstore_load_seconds", "store" => store.to_owned()),
            #[cfg(feature = "metrics")]
            feed_delay: metrics::histogram!("flowstore_feed_delay_seconds", "store" => store.to_owned()),
        }
    }

    /// For `stats` the hot set counts hits, under a lock that it holds anyway.
    #[inline]
    pub fn hit(&self) {
        #[cfg(feature = "metrics")]
        self.hits.increment(1);
    }

    pub fn dropped_by(&self, table: &str) {
        self.drops.add(table);
        #[cfg(feature = "metrics")]
        metrics::counter!("flowstore_drops_total", "store" => self.store.clone(), "table" => table.to_owned())
            .increment(1);
    }

    pub fn loaded_in(&self, time: Duration) {
        self.loads.add(1);
        #[cfg(feature = "metrics")]
        self.load_time.record(time);
    }

    pub fn feed_delayed_by(&self, delay: Duration) {
        #[cfg(feature = "metrics")]
        self.feed_delay.record(delay);
    }

    pub fn stats(&self) -> Stats {
        Stats {
            misses: self.misses.count.load(Relaxed),
            loads: self.loads.count.load(Relaxed),
            load_errors: self.load_errors.count.load(Relaxed),
            rejected_deltas: self.rejected_deltas.count.load(Relaxed),
            subscriber_lags: self.subscriber_lags.count.load(Relaxed),
            resets: self.resets.count.load(Relaxed),
            repairs: self.repairs.count.load(Relaxed),
            drops: self.drops.counts(),
            ..Stats::default()
        }
    }
}
