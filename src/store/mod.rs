//! `FlowStore`, which reads, and `MutableFlowStore`, which also writes.
//!
//! | Job | Files |
//! |---|---|
//! | The handles, and opening one | `consumer`, `mutable`, `builder` |
//! | What a back end implements | `loader`, `writer`, `backend` |
//! | Reading | `reader`, `scan`, `verify` |
//! | Writing, and the order of own commits | `owner`, `auto_commit`, `sequencer` |
//! | Following others' commits | `feed` or `inbox/`, and then `dispatcher` |

mod auto_commit;
mod backend;
mod builder;
mod consumer;
mod dispatcher;
mod feed;
mod for_runs;
mod inbox;
mod loader;
mod mutable;
mod owner;
#[cfg(test)]
mod races;
mod reader;
mod scan;
mod sequencer;
mod verify;
mod writer;

pub use auto_commit::AutoCommitTxContext;
pub use backend::Staged;
pub(crate) use backend::{Backend, Expect};
pub(crate) use builder::Settings;
pub use builder::{FromLoader, FromLoaderWriter, StoreBuilder};
pub use consumer::FlowStore;
pub(crate) use dispatcher::Dispatcher;
pub(crate) use feed::Signal;
pub use feed::{Feed, FeedItem};
pub(crate) use for_runs::KeyRead;
pub(crate) use inbox::Inbox;
pub use loader::CacheLoader;
pub(crate) use loader::KeyTest;
pub use mutable::MutableFlowStore;
pub(crate) use owner::Owner;
pub use writer::{CacheLoaderWriter, CacheWriter, Written};
