//! The layer by which a web client reads its own writes, through axum.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, to_bytes};
use axum::extract::Path;
use axum::http::{HeaderMap, HeaderValue, Request, StatusCode, request};
use axum::routing::{get, post};
use flowstore::sqlx::{Pool, Sqlite};
use flowstore::tower::ReadYourWrites;
use flowstore::{Database, Health, Receipt};
use futures::future::join_all;
use tokio::sync::Notify;
use tower_service::Service;

use crate::log::stopped;
use crate::place::{Engine, Place};
use crate::snapshots::{Item, items};
use crate::streams::{PATIENCE, eventually};

on_each_database!(
    a_client_reads_its_writes_on_every_instance,
    a_handler_that_fails_or_is_dropped_may_have_written,
    a_bad_receipt_costs_one_read_of_the_log_at_most,
    an_instance_with_no_cache_gives_receipts_too,
);

const RECEIPT: &str = "flowstore-receipt";

/// One process of a service. It reads the log only when the layer asks, and its caches never go stale by age.
struct Instance<DB: Engine> {
    db: Database<DB>,
    app: Router,
    has_written: Arc<Notify>,
}

impl<DB: Engine> Instance<DB> {
    async fn start(place: &Place<DB>) -> Self {
        Self::on(place.connect_with(stopped()).await, place, PATIENCE).await
    }

    async fn on(db: Database<DB>, place: &Place<DB>, timeout: Duration) -> Self {
        let bound = Duration::from_secs(3600);
        let store = db.adopt::<i64, Item>("items").max_staleness(bound).open().await.unwrap();
        let by_note = store.index::<String>("note").max_staleness(bound).open().await.unwrap();
        let sum = db.derive("sum", |cx, (): ()| async move { Ok(DB::number(&cx, "SELECT n FROM items").await?) });
        let sum = sum.max_staleness(bound).open().await.unwrap();
        let queries = db.query_cache().max_staleness(bound).open().await.unwrap();
        let read = async move || {
            let queried = DB::run_cached(&queries, "SELECT n FROM items WHERE id = 1").await.unwrap()[0][0];
            let (row, grouped) = (store.get(&1).await.unwrap().unwrap(), by_note.get_one("").await.unwrap().unwrap());
            // On a task of its own, which knows nothing of the request.
            let derived = tokio::spawn(async move { *sum.get(&()).await.unwrap() }).await.unwrap();
            serde_json::to_string(&[row.n, grouped.n, derived, queried]).unwrap()
        };
        let (app, has_written) = writer(place).await;
        let app = app.route("/", get(read)).layer(ReadYourWrites::new(&db).timeout(timeout));
        Self { db, app, has_written }
    }

    /// What every kind of cache gives, which must agree.
    async fn read(&self, headers: &[(&str, &[u8])]) -> i64 {
        let request = headers.iter().fold(Request::get("/"), |request, (name, value)| request.header(*name, *value));
        let (status, headers, body) = send(&self.app, request).await;
        assert!(status.is_success() && !headers.contains_key("set-cookie") && !headers.contains_key(RECEIPT));
        let reads: Vec<i64> = serde_json::from_slice(&body).unwrap();
        assert!(reads.iter().all(|read| *read == reads[0]), "{reads:?}");
        reads[0]
    }

    async fn write(&self, n: i64) -> HeaderMap {
        send(&self.app, Request::post(format!("/{n}/succeed"))).await.1
    }

    fn loads(&self) -> u64 {
        self.db.status().caches.iter().map(|cache| cache.stats.as_ref().unwrap().loads).sum()
    }
}

/// A route that writes through a pool which flowstore knows nothing of.
async fn writer<DB: Engine>(place: &Place<DB>) -> (Router, Arc<Notify>) {
    let (pool, has_written) = (Pool::<DB>::connect(&place.url).await.unwrap(), Arc::new(Notify::new()));
    let tell = Arc::clone(&has_written);
    let write = async move |Path((n, then)): Path<(i64, String)>| {
        DB::run(&mut pool.acquire().await.unwrap(), &format!("UPDATE items SET n = {n}")).await.unwrap();
        match &*then {
            "succeed" => (StatusCode::OK, [("set-cookie", "session=1")]),
            "fail" => (StatusCode::INTERNAL_SERVER_ERROR, [("set-cookie", "session=")]),
            _ => {
                tell.notify_one();
                std::future::pending().await
            }
        }
    };
    (Router::new().route("/{n}/{then}", post(write)), has_written)
}

async fn send(app: &Router, request: request::Builder) -> (StatusCode, HeaderMap, Vec<u8>) {
    let (head, body) = app.clone().call(request.body(Body::empty()).unwrap()).await.unwrap().into_parts();
    (head.status, head.headers, to_bytes(body, usize::MAX).await.unwrap().into())
}

/// The layer's cookie as a browser sends it back, and then its attributes.
fn cookie(headers: &HeaderMap) -> Vec<&str> {
    headers.get_all("set-cookie").iter().next_back().unwrap().to_str().unwrap().split("; ").collect()
}

/// A receipt of the same database, for a commit that will never be made.
fn from_the_future(real: &HeaderValue) -> String {
    format!("r2.{}.{1}.{1}", real.to_str().unwrap().split('.').nth(1).unwrap(), i64::MAX)
}

async fn a_client_reads_its_writes_on_every_instance<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    let (here, there) = (Instance::start(&place).await, Instance::start(&place).await);
    assert_eq!((here.read(&[]).await, there.read(&[]).await), (1, 1));
    for n in 2..20 {
        let answer = here.write(n).await;
        assert_eq!((here.read(&[]).await, there.read(&[]).await), (n, n - 1), "only the receipt tells the other");
        let cookies = [b"theme=caf\xe9; ", cookie(&answer)[0].as_bytes(), b"; session=1"].concat();
        let brought = if n % 2 == 0 { ("cookie", &cookies[..]) } else { (RECEIPT, answer[RECEIPT].as_bytes()) };
        assert_eq!(there.read(&[brought]).await, n);
    }

    let receipt = &here.write(20).await[RECEIPT];
    there.db.wait_for(&receipt.to_str().unwrap().parse::<Receipt>().unwrap(), PATIENCE).await.unwrap();
    assert_eq!((here.read(&[]).await, there.read(&[]).await), (20, 20));
    let loads = here.loads() + there.loads();
    place.shell("UPDATE items SET n = 21");
    for instance in [&here, &there] {
        assert_eq!(instance.read(&[(RECEIPT, receipt.as_bytes())]).await, 20, "a receipt that is passed costs nothing");
    }
    assert_eq!(here.loads() + there.loads(), loads);
}

async fn a_handler_that_fails_or_is_dropped_may_have_written<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    let (here, there) = (Instance::start(&place).await, Instance::start(&place).await);
    assert_eq!((here.read(&[]).await, there.read(&[]).await), (1, 1));
    let (status, answer, _) = send(&here.app, Request::post("/2/fail")).await;
    assert!(status.is_server_error());
    assert_eq!((here.read(&[]).await, there.read(&[(RECEIPT, answer[RECEIPT].as_bytes())]).await), (2, 2));

    tokio::select! {
        _ = send(&here.app, Request::post("/3/hang")) => unreachable!(),
        () = here.has_written.notified() => {}
    }
    assert_eq!(here.read(&[]).await, 3);
}

async fn a_bad_receipt_costs_one_read_of_the_log_at_most<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    let instance = Instance::on(place.connect_with(stopped()).await, &place, Duration::MAX).await;
    let answer = instance.write(2).await;
    assert_eq!(instance.read(&[]).await, 2);
    place.shell("UPDATE items SET n = 3");
    let (name, _) = cookie(&answer)[0].split_once('=').unwrap();
    let (long, dots) = (format!("r2.1.{}.1", "9".repeat(100_000)), ".".repeat(100_000));
    for bad in [&b""[..], b"r2", b"tea", b"r3.-1.2.3", b"\xff\xfe", b"r2.1.1.1", long.as_bytes(), dots.as_bytes()] {
        let cookie = [name.as_bytes(), b"=", bad].concat();
        assert_eq!(instance.read(&[(RECEIPT, bad), ("cookie", &cookie)]).await, 2, "the log was not read");
    }
    let future = from_the_future(&answer[RECEIPT]);
    let brought = [(RECEIPT, future.as_bytes())];
    let read = tokio::time::timeout(PATIENCE, instance.read(&brought)).await;
    assert_eq!((read, instance.db.status().health), (Ok(3), Health::Live));
}

async fn an_instance_with_no_cache_gives_receipts_too<DB: Engine>(place: Place<DB>) {
    items(&place, 1).await;
    let reader = Instance::start(&place).await;
    assert_eq!(reader.read(&[]).await, 1);
    let layer = ReadYourWrites::new(&place.connect_with(stopped()).await).timeout(PATIENCE);
    let (_, answer, _) = send(&writer(&place).await.0.layer(layer), Request::post("/2/succeed")).await;
    reader.db.wait_for(&answer[RECEIPT].to_str().unwrap().parse().unwrap(), PATIENCE).await.unwrap();
    assert_eq!(reader.read(&[]).await, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_cookie_is_safe_and_is_secure_only_over_tls() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let instance = Instance::start(&place).await;
    let answer = instance.write(2).await;
    assert_eq!(cookie(&answer)[1..], ["HttpOnly", "SameSite=Lax", "Path=/", "Max-Age=60"]);
    assert!(answer["set-cookie"] == "session=1" && answer["cache-control"] == "private");

    let with = |name, value| Request::post("/2/succeed").header(name, value);
    for (request, is_secure) in [
        (Request::post("https://localhost/2/succeed"), true),
        (with("x-forwarded-proto", "https, http"), true),
        (with("forwarded", "for=_hidden;Proto=\"https\""), true),
        (with("origin", "https://localhost"), true),
        (with("x-forwarded-proto", "http"), false),
        (with("origin", "http://localhost:3000"), false),
    ] {
        assert_eq!(cookie(&send(&instance.app, request).await.1).contains(&"Secure"), is_secure);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_mirror_is_waited_for() {
    let place = Sqlite::place();
    items(&place, 1).await;
    let instance = Instance::start(&place).await;
    let mut builder = instance.db.mirror().max_staleness(PATIENCE);
    let table = builder.table(&instance.db.adopt::<i64, Item>("items").open().await.unwrap());
    let mirror = builder.open().await.unwrap();
    instance.write(2).await;
    assert_eq!(mirror.snapshot().unwrap().get(&table, &1).unwrap().n, 2);
}

#[cfg(feature = "postgres")]
mod through_a_proxy {
    use std::sync::atomic::Ordering::SeqCst;

    use flowstore::sqlx::Postgres;

    use super::*;
    use crate::place::shared_postgres;
    use crate::proxy::{self, Proxy};

    async fn start(place: &Place<Postgres>, timeout: Duration) -> (Instance<Postgres>, Arc<Proxy>) {
        let (port, proxy) = proxy::start(shared_postgres().port).await;
        let url = place.url.replace(&format!(":{}/", shared_postgres().port), &format!(":{port}/"));
        let db = Database::connect_with(&url, stopped().retention(None).patience(10 * PATIENCE)).await.unwrap();
        (Instance::on(db, place, timeout).await, proxy)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn while_the_feed_is_down_requests_read_from_the_database() {
        let place = Postgres::place();
        items(&place, 1).await;
        let (healthy, (cut_off, proxy)) =
            (Instance::start(&place).await, start(&place, Duration::from_millis(50)).await);
        assert_eq!((healthy.read(&[]).await, cut_off.read(&[]).await), (1, 1));
        // The feed's connection is the only one that sends this.
        let silenced = proxy.silence_after("BEGIN");
        assert!(cut_off.db.catch_up(Duration::ZERO).await.is_err());
        silenced.await;

        let answer = healthy.write(2).await;
        assert_eq!(cut_off.read(&[]).await, 1);
        assert_eq!(cut_off.read(&[(RECEIPT, answer[RECEIPT].as_bytes())]).await, 2);
        let status = &cut_off.db.status().caches[0].status;
        assert!(status.health() == Health::Stale && status.last_error().unwrap().to_string().contains("own write"));

        let answer = cut_off.write(3).await;
        assert_eq!((cut_off.read(&[]).await, healthy.read(&[(RECEIPT, answer[RECEIPT].as_bytes())]).await), (3, 3));

        proxy.close_silent();
        eventually(async || cut_off.db.status().health == Health::Live).await;
        assert_eq!(cut_off.read(&[]).await, 3);
    }

    /// On one thread, so that every request of the flood has come before the log is read.
    #[tokio::test]
    async fn a_flood_shares_one_read_of_the_log_and_a_write_needs_no_more() {
        let place = Postgres::place();
        items(&place, 1).await;
        let (instance, proxy) = start(&place, PATIENCE).await;
        let future = from_the_future(&instance.write(2).await[RECEIPT]);
        instance.read(&[]).await;
        let brought = [(RECEIPT, future.as_bytes())];
        let before = proxy.received.load(SeqCst);
        instance.read(&brought).await;
        let one_read = proxy.received.load(SeqCst) - before;
        join_all((0..200).map(|_| instance.read(&brought))).await;
        let flood = proxy.received.load(SeqCst) - before - one_read;
        // A read may come with a look for DDL.
        assert!(flood < 30 * one_read, "{flood} bytes, where one read takes {one_read}");

        let _whole_pool = join_all((0..10).map(|_| instance.db.pool().acquire())).await;
        let receipt = instance.write(3).await[RECEIPT].to_str().unwrap().parse().unwrap();
        instance.db.wait_for(&receipt, Duration::ZERO).await.unwrap();
    }
}
