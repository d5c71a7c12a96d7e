//! The one cache under stores, indexes and derived values: entries, loads in flight, settings, freshness and health.
//!
//! There are two rules for ending a load that a change has raced. A store merges the two by version, in `store/reader.rs`.
//! The result of an index or a derived value is not cached, in `results/`.
//!
//! | Job | Files |
//! |---|---|
//! | Whether a read takes an entry, or goes to the database | `reading` |
//! | What that goes by: the feed's state, and a table that it misses | `freshness`, `progress`, `bypass` |
//! | Entries, and loads in flight | `hot_set/` |
//! | Sharing runs, and what their results depend on | `results/`, `run_scope` |
//! | Settings, watches and verification | `settings`, `watching`, `verify` |
//! | Health and counters | `status`, `load_health`, `telemetry` |

mod bypass;
mod freshness;
mod hot_set;
mod load_health;
mod progress;
mod reading;
mod results;
mod run_scope;
mod settings;
mod status;
mod telemetry;
mod verify;
mod watching;

pub(crate) use freshness::Freshness;
pub(crate) use hot_set::{Clear, DEFAULT_MAX_AGE, Epoch, Flight, Known, MaxAge, Miss, Weigher};
pub(crate) use load_health::POOL_ADVICE;
pub(crate) use progress::Progress;
pub(crate) use reading::Cache;
pub(crate) use results::{
    Claim, Compute, Computed, Dependencies, Dependency, Graph, Grouping, HitFinder, KeyHits, Lead, Notes, Outline, Ran,
    Registration, Results, Shape, Turn, current_result, watch_result,
};
pub use results::{Explanation, Scope, TableDependency};
pub(crate) use run_scope::RunScope;
pub(crate) use settings::{CacheSettings, DEFAULT_MAX_STALENESS, validate_count, validate_time};
pub(crate) use status::Monitored;
pub use status::{CacheKind, CacheStatus, Health, Status, WhenStale};
pub(crate) use telemetry::Drops;
pub use telemetry::Stats;
pub(crate) use verify::Equality;
pub use verify::Verification;
pub(crate) use watching::{Sighting, Watch, keep_watching};

/// A followed commit with more changes than this is a reset, which bounds a follower's memory.
pub(crate) const LARGEST_FOLLOWED_COMMIT: usize = 100_000;

/// How often a reader of a change log looks for DDL, at the least.
pub(crate) const LONGEST_DDL_DELAY: std::time::Duration = std::time::Duration::from_secs(1);
