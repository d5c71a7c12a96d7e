//! Indexes and derived values: how their runs read the database. `cache/results` keeps what they give.

mod builder;
mod derived;
mod function;
mod group;
mod groups;
mod index;
mod live;
mod look_up;
mod memory;
mod reads;
mod session;

pub use builder::DerivedBuilder;
#[cfg(test)]
pub(crate) use builder::DerivedSettings;
pub use derived::Derived;
pub(crate) use function::derive;
pub use group::Group;
#[cfg(test)]
pub(crate) use group::GroupRow;
#[cfg(test)]
pub(crate) use groups::{Groups, ValueReader};
pub use index::{Index, IndexColumns};
pub use reads::Reads;
