//! Middleware for axum, and for any other server that takes tower layers.

mod receipts;

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use derive_where::derive_where;
use futures::future::BoxFuture;
use http::{Request, Response};
use parking_lot::RwLock;
use tokio::time::Instant;
use tower_layer::Layer;
use tower_service::Service;

use crate::Database;
use crate::engine::Dialect;

/// A layer by which each client reads its own writes, on every instance of a service. Handlers write as they always
/// did, through any pool.
///
/// After a request whose method may write, it catches this process's caches up, and gives the client a
/// [receipt](crate::Receipt), as a cookie and as the header `flowstore-receipt`. Before a request that brings either
/// back, it waits until the caches have that write. Concurrent requests share one read of the change log.
///
/// It fails no request. A cache that does not catch up within the [`timeout`](Self::timeout) is
/// [stale](crate::Health::Stale) until it has, so by default its reads go to the database. A mirror cannot do that, and
/// stays within its own staleness bound.
///
#[doc = with_posts!()]
/// use axum::{Router, routing::post};
///
/// let pool = db.pool().clone();
/// let rename = async move || sqlx::query("UPDATE posts SET slug = 'coffee'").execute(&pool).await.is_ok().to_string();
/// let app: Router = Router::new().route("/rename", post(rename)).layer(flowstore::tower::ReadYourWrites::new(&db));
/// # Ok(()) }
/// ```
#[derive_where(Clone, Debug)]
pub struct ReadYourWrites<DB: Dialect> {
    db: Database<DB>,
    timeout: Duration,
    /// When a handler that may have written was last dropped, until the caches have passed that.
    abandoned_at: Arc<RwLock<Option<Instant>>>,
}

impl<DB: Dialect> ReadYourWrites<DB> {
    /// Covers every cache of this `Database`, whenever it is opened.
    pub fn new(db: &Database<DB>) -> Self {
        Self { db: db.clone(), timeout: Duration::from_secs(1), abandoned_at: Arc::default() }
    }

    /// How long a request waits for the caches, before its handler and again after it. The default is 1 second.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    async fn serve<S, In, Out>(self, mut handler: S, request: Request<In>) -> Result<Response<Out>, S::Error>
    where
        S: Service<Request<In>, Response = Response<Out>>,
    {
        let brought = receipts::read(request.headers(), self.db.id());
        futures::join!(self.db.honour_receipts(&brought, self.timeout), self.honour_abandoned_writes());
        if request.method().is_safe() {
            return handler.call(request).await;
        }
        let is_over_tls = receipts::is_over_tls(request.uri(), request.headers());
        let unacknowledged = Unacknowledged(Some(&self.abandoned_at));
        // A handler that fails may have written first.
        let mut answer = handler.call(request).await;
        let receipt = self.db.acknowledge_writes(self.timeout).await;
        unacknowledged.dismiss();
        if let (Ok(response), Some(receipt)) = (&mut answer, receipt) {
            receipts::write(response.headers_mut(), &receipt, self.db.id(), is_over_tls);
        }
        answer
    }

    /// The client of a dropped handler got no receipt, so every request waits in its place.
    async fn honour_abandoned_writes(&self) {
        let Some(instant) = *self.abandoned_at.read() else { return };
        self.db.honour_writes_before(instant, self.timeout).await;
        self.abandoned_at.write().take_if(|latest| *latest == instant);
    }
}

/// Notes when a request is dropped halfway: by an outer timeout, a panic, or a client that left.
struct Unacknowledged<'a>(Option<&'a RwLock<Option<Instant>>>);

impl Unacknowledged<'_> {
    fn dismiss(mut self) {
        self.0 = None;
    }
}

impl Drop for Unacknowledged<'_> {
    fn drop(&mut self) {
        if let Some(mut abandoned_at) = self.0.map(RwLock::write) {
            *abandoned_at = Some(Instant::now());
        }
    }
}

impl<S, DB: Dialect> Layer<S> for ReadYourWrites<DB> {
    type Service = ReadYourWritesService<S, DB>;

    fn layer(&self, inner: S) -> Self::Service {
        ReadYourWritesService { inner, layer: self.clone() }
    }
}

/// A service inside [`ReadYourWrites`].
#[derive_where(Clone, Debug; S)]
pub struct ReadYourWritesService<S, DB: Dialect> {
    inner: S,
    layer: ReadYourWrites<DB>,
}

impl<S, DB, In, Out> Service<Request<In>> for ReadYourWritesService<S, DB>
where
    S: Service<Request<In>, Response = Response<Out>, Error: Send, Future: Send> + Clone + Send + 'static,
    DB: Dialect,
    In: Send + 'static,
    Out: Send + 'static,
{
    type Response = Response<Out>;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<Response<Out>, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The request goes to the service that was found ready, and a clone stays.
        let clone = self.inner.clone();
        Box::pin(self.layer.clone().serve(std::mem::replace(&mut self.inner, clone), request))
    }
}
