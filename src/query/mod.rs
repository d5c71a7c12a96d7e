//! The query cache, indexes and derived values: how they read the database. `cache/results` keeps what they give.
//!
//! | Job | Files |
//! |---|---|
//! | Which rows a text can depend on, by pure logic | `analysis/` |
//! | Having the server confirm that, and find those rows | `plan/` |
//! | The query cache | `cache/` |
//! | Derived values: the handle, and a run | `derived`, `builder`; `function`, `reads`, `session`, `run_sql`, `memory` |
//! | Indexes | `index`, `look_up`, `group`, `groups`, `live` |

mod analysis;
mod builder;
mod cache;
mod derived;
mod function;
mod group;
mod groups;
mod index;
mod live;
mod look_up;
mod memory;
mod plan;
mod reads;
mod run_sql;
mod session;

pub use builder::DerivedBuilder;
#[cfg(test)]
pub(crate) use builder::DerivedSettings;
pub use cache::{CacheableQuery, Mode, QueryCache, QueryCacheBuilder, StatementStats};
pub use derived::Derived;
pub(crate) use function::derive;
pub use group::Group;
#[cfg(test)]
pub(crate) use group::GroupRow;
#[cfg(test)]
pub(crate) use groups::{Groups, ValueReader};
pub use index::{Index, IndexColumns};
pub use reads::Reads;
