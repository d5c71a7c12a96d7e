//! Indexes and derived values: cached results that know what they read.
//!
//! One mechanism serves both. A *run* computes a result in one database snapshot, and lists its
//! *dependencies*: keys, groups and tables. Each commit is turned into the dependencies that it
//! *hits*. A result is served until one of its own is hit.
//!
//! | Job | Modules |
//! |---|---|
//! | What a result depends on, and what a commit hits | `dependency` |
//! | Matching the two, with no race | `graph` |
//! | Bringing commits and DDL to the graph | `receiver` |
//! | Caching results, one run for a key at a time | `cache`, `runs`, `unfollowed`, `watch` |
//! | Running the user's function | `function`, `reads`, `session`, and each dialect's `ReadTracking` |
//! | The public handles | `handle`, `builder`, `index` |

mod builder;
mod cache;
mod dependency;
mod function;
mod graph;
mod handle;
mod index;
mod reads;
mod receiver;
mod runs;
mod session;
mod tracking;
mod unfollowed;
mod watch;

pub use builder::DerivedBuilder;
pub(super) use dependency::{KeySource, Source};
pub(super) use function::derive;
pub use handle::Derived;
pub use index::{Group, Index, IndexColumns};
pub use reads::Reads;
pub(super) use receiver::{OwnChanges, Receiver};
pub use tracking::{Catalog, OurRead, ReadTracking, TableRead};
