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
mod derived;
mod function;
mod groups;
mod index;
mod reads;
mod session;

pub use builder::DerivedBuilder;
pub(crate) use builder::Settings;
pub use derived::Derived;
pub(crate) use function::derive;
pub use index::{Group, Index, IndexColumns};
pub use reads::Reads;
