//! The forum example, over HTTP.

#[path = "../../examples/forum/queries.rs"]
mod queries;
#[path = "../../examples/forum/routes.rs"]
mod routes;

use flowstore::sqlx::Sqlite;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use crate::place::Engine;
use crate::streams::{PATIENCE, eventually};

#[tokio::test(flavor = "multi_thread")]
async fn every_page_follows_its_own_writes_and_a_shells() {
    let (place, listener) = (Sqlite::place(), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let (address, forum) = (listener.local_addr().unwrap(), queries::Forum::open(&place.url).await.unwrap());
    tokio::spawn(axum::serve(listener, routes::routes(forum.clone())).into_future());
    let send = async |request: &str, body: &str| {
        let mut stream = TcpStream::connect(address).await.unwrap();
        let request = format!(
            "{request} HTTP/1.0\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).await.map(|()| BufReader::new(stream)).unwrap()
    };
    let says = async |request: &str, body: &str, words: &str| {
        let mut answer = String::new();
        send(request, body).await.read_to_string(&mut answer).await.unwrap();
        answer.contains(words)
    };
    let mut thread = send("GET /posts/hello/thread", "").await.lines();
    let mut thread_says = async |words: &str| {
        let found = async { while !thread.next_line().await.unwrap().unwrap().contains(words) {} };
        tokio::time::timeout(PATIENCE, found).await.unwrap();
    };
    thread_says(r#"[{"author":"bob","body":"Welcome"}]"#).await;

    assert!(says("GET /", "", r#"[{"slug":"hello""#).await && says("GET /users/1", "", r#""likes_given":0"#).await);
    assert!(says("POST /likes", r#"{"post_id": 2, "user_id": 1}"#, "201").await);
    assert!(says("GET /", "", r#"[{"slug":"tea""#).await && says("GET /users/1", "", r#""likes_given":1"#).await);
    assert!(says("POST /comments", r#"{"post_id": 1, "author_id": 1, "body": "Thanks"}"#, "201").await);
    thread_says("Thanks").await;
    assert!(says("POST /comments", r#"{"post_id": 9, "author_id": 1, "body": ""}"#, "422").await);
    assert!(says("GET /posts/coffee", "", "404").await && says("GET /users/9", "", "404").await);

    place.shell("UPDATE users SET name = 'robert' WHERE id = 2; UPDATE posts SET slug = 'coffee' WHERE id = 2");
    thread_says("robert").await;
    eventually(async || says("GET /posts/coffee", "", "On tea").await && says("GET /", "", "robert").await).await;
    assert!(says("GET /health", "", r#"{"health":"live""#).await);

    // Alice's profile does not show Bob's likes.
    assert!(
        says("GET /users/1", "", "alice").await && says("POST /likes", r#"{"post_id": 1, "user_id": 2}"#, "201").await
    );
    let loads = forum.cache.stats().loads;
    assert!(says("GET /users/1", "", "alice").await && forum.cache.stats().loads == loads);
    assert!(says("GET /statements", "", r#""drops":{"likes":1"#).await);
}
