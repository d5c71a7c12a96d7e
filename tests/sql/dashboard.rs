//! The dashboard example: its start, and its routes over HTTP.

#[allow(dead_code, reason = "its `main` is not called")]
#[path = "../../examples/dashboard/main.rs"]
mod example;

use std::net::SocketAddr;
use std::path::Path;

use flowstore::sqlx::Sqlite;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;

use crate::place::{Engine, Place};
use crate::streams::{PATIENCE, eventually_sees};

on_each_database!(two_dashboards_follow_each_other_and_a_shell, it_shows_what_the_query_cache_does);

struct Dashboard(SocketAddr);

impl Dashboard {
    async fn start(url: &str) -> Self {
        let (listener, routes) = example::start("0", url).await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(axum::serve(listener, routes).into_future());
        Self(address)
    }

    async fn send(&self, request: &str, body: &str) -> BufReader<TcpStream> {
        let mut stream = TcpStream::connect(self.0).await.unwrap();
        let head = format!("{request} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}", body.len());
        stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).await.unwrap();
        BufReader::new(stream)
    }

    /// The status and the body.
    async fn ask(&self, request: &str, body: &str) -> (u16, String) {
        let mut answer = String::new();
        self.send(request, body).await.read_to_string(&mut answer).await.unwrap();
        (answer.split(' ').nth(1).unwrap().parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.into())
    }

    async fn adjust(&self, name: &str, quantity: i32) -> (u16, String) {
        self.ask("POST /items", &json!({"name": name, "quantity": quantity}).to_string()).await
    }
}

/// Reads messages until one has an event that passes the test.
async fn until(messages: &mut Lines<BufReader<TcpStream>>, test: impl Fn(&Value) -> bool) {
    let has_it = |data: &str| serde_json::from_str::<Vec<Value>>(data).unwrap().iter().any(&test);
    let found =
        async { while !messages.next_line().await.unwrap().unwrap().strip_prefix("data:").is_some_and(has_it) {} };
    tokio::time::timeout(PATIENCE, found).await.unwrap();
}

async fn two_dashboards_follow_each_other_and_a_shell<DB: Engine>(place: Place<DB>) {
    let (here, there) = (Dashboard::start(&place.url).await, Dashboard::start(&place.url).await);
    assert!(here.ask("GET /", "").await.1.contains("<title>flowstore dashboard"));
    let mut events = there.send("GET /events", "").await.lines();
    until(&mut events, |event| event["type"] == "ready").await;

    assert_eq!(here.adjust(" <b>tea ", 3).await.0, 200);
    until(&mut events, |event| event["key"] == "<b>tea" && event["value"]["quantity"] == 3).await;
    assert_eq!(there.adjust("<b>tea", -4).await, (422, "There are only 3.".into()));
    assert_eq!((there.adjust("<b>tea", i32::MAX).await.0, there.adjust(" ", 1).await.0), (422, 422));

    place.shell("UPDATE items SET quantity = 5");
    until(&mut events, |event| event["value"]["quantity"] == 5).await;
    assert!(there.ask("GET /items?name=%3Cb%3Etea", "").await.1.contains(r#""quantity":5"#));
    assert_eq!(here.adjust("<b>tea", -5).await.0, 200);
    until(&mut events, |event| event["type"] == "removed").await;
    until(&mut events, |event| event["health"] == "live").await;
}

async fn it_shows_what_the_query_cache_does<DB: Engine>(place: Place<DB>) {
    let dashboard = Dashboard::start(&place.url).await;
    let summary = async || serde_json::from_str::<Value>(&dashboard.ask("GET /summary?name=tea", "").await.1).unwrap();
    let of = |summary: &Value, words: &str| {
        let mut statements = summary["statements"].as_array().unwrap().iter();
        statements.find(|statement| statement["sql"].as_str().unwrap().contains(words)).unwrap().clone()
    };
    dashboard.adjust("tea", 3).await;
    eventually_sees(summary, |summary| of(summary, "name =")["hits"] != 0 && of(summary, "sum")["hits"] != 0).await;
    dashboard.adjust("rice", 4).await;
    let summary = summary().await;
    assert_eq!((&summary["total"], &summary["held"]), (&json!(7), &json!(3)));
    assert!(of(&summary, "sum")["drops"]["items"].as_u64() >= Some(1), "{summary}");
    assert!(summary["dropped_by"].to_string().contains("items: rows by name"), "{summary}");
    let clock = of(&summary, "TIMESTAMP");
    assert!(clock["hits"] == 0 && clock["reason"].is_string(), "{summary}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_does_not_decode_is_named_so_that_the_page_can_look_again() {
    let place = Sqlite::place();
    let dashboard = Dashboard::start(&place.url).await;
    place.shell("INSERT INTO items VALUES ('tea', 'some')");
    let mut events = dashboard.send("GET /events", "").await.lines();
    until(&mut events, |event| event["type"] == "undecodable" && event["key"] == "\"tea\"").await;
    assert_eq!(dashboard.ask("GET /items?name=tea", "").await.0, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_fails_says_why_in_a_sentence() {
    let (place, running) = (Sqlite::place(), Dashboard::start("sqlite::memory:").await);
    let why = async |port: &str, url: &str| example::start(port, url).await.unwrap_err();
    assert_eq!(why("abc", &place.url).await, r#"PORT must be a number up to 65535, and is "abc""#);
    let taken = running.0.port().to_string();
    assert!(why(&taken, &place.url).await.starts_with(&format!("cannot listen on port {taken}: ")));
    assert!(!Path::new(&place.file("test.db")).exists());
    let in_no_folder = format!("sqlite:{}", place.file("missing/test.db"));
    assert!(why("0", &in_no_folder).await.starts_with("cannot open DATABASE_URL: cannot connect"));
}
