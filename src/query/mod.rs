//! Indexes and derived values: how their runs read the database. `cache/results` keeps what they give.

mod builder;
mod derived;
mod function;
mod groups;
mod index;
mod reads;
mod session;

pub use builder::DerivedBuilder;
#[cfg(test)]
pub(crate) use builder::DerivedSettings;
pub use derived::Derived;
pub(crate) use function::derive;
#[cfg(test)]
pub(crate) use groups::{GroupRows, Groups};
pub use index::{Group, Index, IndexColumns};
pub use reads::Reads;
