//! Following a feed: the dispatcher that every change passes, and how far the feed has got.

mod bypass;
mod freshness;
mod hot_set;
mod load_health;
mod progress;
mod results;
mod run_scope;
mod settings;
mod status;
mod telemetry;

pub(crate) use bypass::Bypass;
pub(crate) use freshness::{Freshness, Upstreams};
pub(crate) use hot_set::{
    Bounds, Clear, DEFAULT_MAX_AGE, Epoch, Flight, HotSet, Known, MaxAge, Miss, Trust, count_ticks,
};
pub(crate) use load_health::{LoadHealth, POOL_ADVICE};
pub(crate) use progress::Progress;
pub(crate) use results::{
    Cache, Compute, Dependencies, Dependency, Graph, HitFinder, KeyHits, MOST_PARTS, Notes, Ran, watch,
};
pub(crate) use run_scope::RunScope;
pub(crate) use settings::{DEFAULT_MAX_STALENESS, validate_time};
pub(crate) use status::Monitored;
pub use status::{CacheKind, Health, Status, WhenStale};
pub use telemetry::Stats;
pub(crate) use telemetry::Telemetry;

/// A followed commit with more changes than this is a reset, which bounds a follower's memory.
pub(crate) const LARGEST_FOLLOWED_COMMIT: usize = 100_000;

/// How often a reader of a change log looks for DDL, at the least.
pub(crate) const LONGEST_DDL_DELAY: std::time::Duration = std::time::Duration::from_secs(1);
