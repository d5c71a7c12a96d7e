//! Takes an sqlx query apart, into what it would send and how it maps rows.
//!
//! sqlx shows a query's text only to an executor, and its mapper to nobody. So the query is run on an executor that sends
//! nothing. It keeps the text and arguments, and its stream waits until it is given the rows.

use std::task::{Context, Poll, Waker};

use futures::future::BoxFuture;
use futures::stream::BoxStream;
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use sqlx::query::{Map, QueryAs, QueryScalar};
use sqlx::{Either, Execute, Executor, FromRow, IntoArguments, SqlStr};

use crate::engine::{Fetching, Sent};

/// A query that a [`QueryCache`](super::QueryCache) takes: one from `query!`, `query_as!`, `query_scalar!`, `query_as` or
/// `query_scalar`, or a `query` with a `map`. Sealed.
#[diagnostic::on_unimplemented(
    note = "a plain `sqlx::query` needs a `.map(|row| ...)`, and its rows must be `Send + Sync + 'static`"
)]
pub trait CacheableQuery<DB: sqlx::Database>: Probed<DB, <Self as CacheableQuery<DB>>::Row> {
    /// What it makes of each row.
    type Row: Send + Sync + 'static;
}

/// It has no lifetime parameter, with which a future that holds one could not be shown to be `Send`.
pub trait Probed<DB: sqlx::Database, Row>: Send + Sized {
    /// Its mapper captures something, which may change what it gives.
    const HAS_STATE: bool = false;

    fn run<'e>(self, on: &'e Probe<DB>) -> BoxStream<'e, sqlx::Result<Row>>
    where
        Self: 'e;
}

impl<'q, DB, O, A> CacheableQuery<DB> for QueryAs<'q, DB, O, A>
where
    DB: sqlx::Database,
    O: for<'r> FromRow<'r, DB::Row> + Send + Sync + Unpin + 'static,
    A: IntoArguments<DB> + 'q,
{
    type Row = O;
}

impl<'q, DB, O, A> Probed<DB, O> for QueryAs<'q, DB, O, A>
where
    DB: sqlx::Database,
    O: for<'r> FromRow<'r, DB::Row> + Send + Unpin + 'static,
    A: IntoArguments<DB> + 'q,
{
    fn run<'e>(self, on: &'e Probe<DB>) -> BoxStream<'e, sqlx::Result<O>>
    where
        Self: 'e,
    {
        self.fetch(on)
    }
}

impl<'q, DB, O, A> CacheableQuery<DB> for QueryScalar<'q, DB, O, A>
where
    DB: sqlx::Database,
    O: Send + Sync + Unpin + 'static,
    (O,): for<'r> FromRow<'r, DB::Row>,
    A: IntoArguments<DB> + 'q,
{
    type Row = O;
}

impl<'q, DB, O, A> Probed<DB, O> for QueryScalar<'q, DB, O, A>
where
    DB: sqlx::Database,
    O: Send + Unpin + 'static,
    (O,): for<'r> FromRow<'r, DB::Row>,
    A: IntoArguments<DB> + 'q,
{
    fn run<'e>(self, on: &'e Probe<DB>) -> BoxStream<'e, sqlx::Result<O>>
    where
        Self: 'e,
    {
        self.fetch(on)
    }
}

impl<'q, DB, F, O, A> CacheableQuery<DB> for Map<'q, DB, F, A>
where
    DB: sqlx::Database,
    F: FnMut(DB::Row) -> sqlx::Result<O> + Send,
    O: Send + Sync + Unpin + 'static,
    A: IntoArguments<DB> + 'q,
{
    type Row = O;
}

impl<'q, DB, F, O, A> Probed<DB, O> for Map<'q, DB, F, A>
where
    DB: sqlx::Database,
    F: FnMut(DB::Row) -> sqlx::Result<O> + Send,
    O: Send + Unpin + 'static,
    A: IntoArguments<DB> + 'q,
{
    const HAS_STATE: bool = size_of::<F>() > 0;

    fn run<'e>(self, on: &'e Probe<DB>) -> BoxStream<'e, sqlx::Result<O>>
    where
        Self: 'e,
    {
        self.fetch(on)
    }
}

#[derive_where::derive_where(Debug, Default)]
#[derive_where(skip_inner(Debug))]
pub struct Probe<DB: sqlx::Database> {
    sent: Mutex<Option<sqlx::Result<Sent<DB>>>>,
    rows: Mutex<Option<std::vec::IntoIter<DB::Row>>>,
}

/// A query that waits for its rows.
pub(super) struct Mapper<'e, DB: sqlx::Database, O> {
    probe: &'e Probe<DB>,
    stream: BoxStream<'e, sqlx::Result<O>>,
}

type Parts<'e, DB, O> = (Sent<DB>, Mapper<'e, DB, O>);

impl<DB: sqlx::Database> Probe<DB> {
    pub(super) fn take_apart<'e, Q: CacheableQuery<DB> + 'e>(
        &'e self,
        query: Q,
    ) -> sqlx::Result<Parts<'e, DB, Q::Row>> {
        let mut mapper = Mapper { probe: self, stream: query.run(self) };
        // One with a mapper goes to its executor only when it is polled.
        let _waits_for_rows = mapper.poll();
        Ok((self.sent.lock().take().unwrap_or_else(|| Err(unused()))?, mapper))
    }
}

impl<DB: sqlx::Database, O> Mapper<'_, DB, O> {
    fn poll(&mut self) -> Poll<Option<sqlx::Result<O>>> {
        self.stream.poll_next_unpin(&mut Context::from_waker(Waker::noop()))
    }

    pub fn map(&mut self, rows: Vec<DB::Row>) -> sqlx::Result<Vec<O>> {
        let mut mapped = Vec::with_capacity(rows.len());
        *self.probe.rows.lock() = Some(rows.into_iter());
        loop {
            match self.poll() {
                Poll::Ready(Some(row)) => mapped.push(row?),
                Poll::Ready(None) => return Ok(mapped),
                Poll::Pending => return Err(unused()),
            }
        }
    }
}

fn unused() -> sqlx::Error {
    sqlx::Error::Protocol("sqlx did not run a query as flowstore expects it to".into())
}

impl<'c, DB: sqlx::Database> Executor<'c> for &'c Probe<DB> {
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> Fetching<'e, DB>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        *self.sent.lock() = Some(Sent::of(query));
        // It wakes nobody, since its mapper polls it again by hand.
        let next = move |_: &mut Context<'_>| match self.rows.lock().as_mut() {
            Some(rows) => Poll::Ready(rows.next().map(|row| Ok(Either::Right(row)))),
            None => Poll::Pending,
        };
        Box::pin(stream::poll_fn(next))
    }

    fn fetch_optional<'e, 'q: 'e, E>(self, _: E) -> BoxFuture<'e, sqlx::Result<Option<DB::Row>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Box::pin(async { Err(unused()) })
    }

    fn prepare_with<'e>(self, _: SqlStr, _: &'e [DB::TypeInfo]) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
    where
        'c: 'e,
    {
        Box::pin(async { Err(unused()) })
    }

    fn describe<'e>(self, _: SqlStr) -> BoxFuture<'e, sqlx::Result<sqlx::Describe<DB>>>
    where
        'c: 'e,
    {
        Box::pin(async { Err(unused()) })
    }
}
