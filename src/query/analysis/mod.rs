//! Finds which rows a query can depend on, from its text. It is pure logic: the planner asks the server whatever it needs.
//!
//! Each use of a table is an *occurrence*. The conditions that *reach* it give *facts*, and those give it a *bound*: some of
//! its columns, each with a set of values. The invariant: taking away the rows outside a bound changes no result.
//!
//! | Step | Files |
//! |---|---|
//! | Tokens: whether it is one query, and what it calls | `words` |
//! | The tree: occurrences, and which facts reach each | `queries`, `joins`, `expressions`, with `scope` for names |
//! | What that gives | `facts` |
//! | From facts to bounds | `bounds` |

mod bounds;
mod expressions;
mod facts;
mod joins;
mod queries;
mod scope;
#[cfg(test)]
mod tests;
mod words;

pub(super) use bounds::{Bound, Bounds, Detail, Set, bind};
pub(super) use facts::{Analysis, Catalog, Field, Source, Table};
pub(super) use queries::analyze;
pub(super) use words::{Text, Words, names_in};
