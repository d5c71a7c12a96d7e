//! Indexes and derived values: how their runs read the database. `cache/results` keeps what they give.

mod builder;
mod derived;
mod function;
mod groups;
mod index;
mod reads;
mod session;

pub use builder::DerivedBuilder;
pub use derived::Derived;
pub(crate) use function::derive;
pub use index::{Group, Index, IndexColumns};
pub use reads::Reads;
