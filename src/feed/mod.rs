//! Following a feed: the dispatcher that every change passes, and how far the feed has got.

mod bypass;
mod dispatcher;
mod freshness;
mod progress;
mod source;
mod status;

use bypass::Bypass;
pub(crate) use dispatcher::Dispatcher;
pub(crate) use freshness::Freshness;
pub(crate) use progress::Progress;
#[cfg(any(feature = "nats", feature = "kafka"))]
pub(crate) use source::Signal;
pub use source::{Feed, FeedItem};
pub(crate) use status::Monitored;
pub use status::{Health, Status, WhenStale};

/// A followed commit with more changes than this is a reset, which bounds a follower's memory.
#[cfg(any(feature = "sqlite", feature = "postgres", feature = "nats", feature = "kafka"))]
pub(crate) const LARGEST_FOLLOWED_COMMIT: usize = 100_000;

/// How often a reader of a change log looks for DDL, at the least.
pub(crate) const LONGEST_DDL_DELAY: std::time::Duration = std::time::Duration::from_secs(1);
